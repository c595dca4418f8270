//! The integer kernel in NEON. A register holds one quarter of a group.

use std::arch::aarch64::*;
use std::mem::transmute;

use super::portable::{Input, Line};
use crate::tensor::host::hardware::widen_eight;

/// Unpacks the quarters of a group.
#[inline]
#[target_feature(enable = "neon")]
fn quarters<const BITS: usize>(codes: &[u8]) -> [int16x8_t; 4] {
    // SAFETY: the slice has the 16 bytes.
    let load = |at: usize| vreinterpretq_s16_u8(unsafe { vld1q_u8(codes[at..at + 16].as_ptr()) });
    let first = load(0);
    if BITS == 8 {
        let second = load(16);
        let low = |x| vshrq_n_s16::<8>(vshlq_n_s16::<8>(x));
        return [low(first), vshrq_n_s16::<8>(first), low(second), vshrq_n_s16::<8>(second)];
    }
    let top = |x| vshrq_n_s16::<12>(x);
    [
        top(vshlq_n_s16::<12>(first)),
        top(vshlq_n_s16::<4>(first)),
        top(vshlq_n_s16::<8>(first)),
        top(first),
    ]
}

/// Multiplies `x` by each line.
#[target_feature(enable = "neon")]
pub fn dots<const BITS: usize>(x: Input, lines: &[Line; 4]) -> [f32; 4] {
    let mut sums = vdupq_n_f32(0.0);
    for (group, (integers, &x_scale)) in x.groups.iter().zip(x.scales).enumerate() {
        let mut dots = [vdupq_n_s32(0); 4];
        for (dot, line) in dots.iter_mut().zip(lines) {
            let codes = quarters::<BITS>(&line.codes[group * 4 * BITS..][..4 * BITS]);
            for (codes, integers) in codes.into_iter().zip(integers) {
                // SAFETY: a quarter has eight integers.
                let integers = unsafe { vld1q_s16(integers.as_ptr()) };
                *dot = vmlal_s16(*dot, vget_low_s16(codes), vget_low_s16(integers));
                *dot = vmlal_high_s16(*dot, codes, integers);
            }
        }
        let totals = vpaddq_s32(vpaddq_s32(dots[0], dots[1]), vpaddq_s32(dots[2], dots[3]));
        let scales = widen_eight(std::array::from_fn(|j| lines[j % 4].scales[group]));
        // SAFETY: there are more than four scales.
        let scales = unsafe { vld1q_f32(scales.as_ptr()) };
        sums = vfmaq_n_f32(sums, vmulq_f32(vcvtq_f32_s32(totals), scales), x_scale);
    }
    // SAFETY: a register has the layout of its lanes.
    unsafe { transmute::<float32x4_t, [f32; 4]>(sums) }
}
