//! Reads stored values, such as a weight's, straight into registers, at each SIMD level.

use half::{bf16, f16};

use super::Packed;
use crate::device::math::{Number, Real};
use crate::ops::matmul::vector::Vector;
use crate::tensor::host::widen_bf16;

// These constants say how values are stored. `PLAIN` values have the type in which they are
// computed.
pub(crate) const PLAIN: u8 = 0;
pub(crate) const BF16: u8 = 1;
pub(crate) const F16: u8 = 2;
pub(crate) const CODES_8: u8 = 3;
pub(crate) const CODES_4: u8 = 4;

const HALF: usize = Packed::GROUP / 2;

/// Calls `function::<C, V>`, where `C` is the type in which a dtype is computed, and `V` is the
/// processor's widest register of `C`.
macro_rules! with_lanes {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {{
        use $crate::device::simd::{Level, level};
        use $crate::ops::matmul::vector;
        match ($dtype, level()) {
            ($crate::DType::F64, _) => $function::<f64, [f64; 4]>($($argument),*),
            #[cfg(target_arch = "x86_64")]
            (_, Level::Avx512) => $function::<f32, vector::x86::Avx512>($($argument),*),
            #[cfg(target_arch = "x86_64")]
            (_, Level::Avx2) => $function::<f32, vector::x86::Avx2>($($argument),*),
            #[cfg(target_arch = "aarch64")]
            (_, Level::Neon) => $function::<f32, vector::arm::Neon>($($argument),*),
            _ => $function::<f32, [f32; 4]>($($argument),*),
        }
    }};
}
pub(crate) use with_lanes;

/// A SIMD register that can load a weight's values from each kind of storage.
pub(crate) trait Lanes<C: Real>: Vector<C> {
    const LANES: usize = size_of::<Self>() / size_of::<C>();

    /// Runs `body` with this register's instructions, which the processor must have. All that it
    /// calls must be `#[inline(always)]`.
    unsafe fn enabled(body: impl FnOnce());

    /// Loads one register of values, from the index `first` on, out of those at `group`. Codes must
    /// be a whole group, and no scale is applied to them.
    unsafe fn read<const STORED: u8>(group: *const u8, first: usize) -> Self;

    /// Loads values as [`read`](Self::read) does, and multiplies them by `scale` if they are
    /// packed.
    #[inline(always)]
    unsafe fn scaled<const STORED: u8>(group: *const u8, first: usize, scale: *const C) -> Self {
        // SAFETY: the caller promises the instructions, a whole group and its scale.
        unsafe {
            match STORED {
                CODES_4 => Self::scaled_4(group, first, *scale),
                CODES_8 => Self::read::<CODES_8>(group, first).times(*scale),
                _ => Self::read::<STORED>(group, first),
            }
        }
    }

    #[inline(always)]
    unsafe fn scaled_4(group: *const u8, first: usize, scale: C) -> Self {
        // SAFETY: the caller promises the instructions and a whole group.
        unsafe { Self::read::<CODES_4>(group, first).times(scale) }
    }

    #[inline(always)]
    unsafe fn times(self, scale: C) -> Self {
        // SAFETY: the caller promises the instructions.
        unsafe { Self::splat(C::zero()).plus_product(self, Self::splat(scale)) }
    }

    /// The sum of the lanes.
    #[inline(always)]
    unsafe fn total(self) -> C {
        // SAFETY: a register has the layout of an array of its lanes.
        let lanes = unsafe { std::slice::from_raw_parts((&raw const self).cast(), Self::LANES) };
        lanes.iter().fold(C::zero(), |sum, &x: &C| sum + x)
    }
}

impl<C: Real, const N: usize> Lanes<C> for [C; N] {
    unsafe fn enabled(body: impl FnOnce()) {
        body()
    }

    #[inline(always)]
    unsafe fn read<const STORED: u8>(group: *const u8, first: usize) -> Self {
        // SAFETY: the caller promises the values, and `first` is a multiple of the lanes.
        unsafe {
            let halves = group.cast::<[u16; N]>();
            let bytes = group.cast::<[i8; N]>();
            let up = if first < HALF { 4 } else { 0 };
            match STORED {
                PLAIN => *group.cast::<Self>().add(first / N),
                BF16 => {
                    (*halves.add(first / N)).map(|x| Number::of(widen_bf16(bf16::from_bits(x))))
                }
                F16 => {
                    (*halves.add(first / N)).map(|x| Number::of(f16::from_bits(x).to_f32_const()))
                }
                CODES_8 => (*bytes.add(first / N)).map(Number::of),
                _ => (*bytes.add(first % HALF / N)).map(|x| Number::of(x << up >> 4)),
            }
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use super::*;
    use crate::ops::matmul::vector::arm::Neon;
    use crate::tensor::host::hardware::widen_eight;

    impl Lanes<f32> for Neon {
        unsafe fn enabled(body: impl FnOnce()) {
            body()
        }

        #[inline(always)]
        unsafe fn read<const STORED: u8>(group: *const u8, first: usize) -> Self {
            // SAFETY: every 64-bit ARM processor has NEON, and the caller promises the values.
            unsafe {
                let bytes = |at: usize| vld1_s8(group.add(at).cast());
                let floats = |codes: int8x8_t| {
                    let codes = vmovl_s8(codes);
                    [vmovl_s16(vget_low_s16(codes)), vmovl_high_s16(codes)]
                        .map(|x| vcvtq_f32_s32(x))
                };
                Self(match STORED {
                    PLAIN => [0, 4].map(|i| vld1q_f32(group.cast::<f32>().add(first + i))),
                    BF16 => [0, 4]
                        .map(|i| vld1_u16(group.cast::<u16>().add(first + i)))
                        .map(|x| vreinterpretq_f32_u32(vshll_n_u16::<16>(x))),
                    F16 => {
                        let wide = widen_eight(*group.cast::<f16>().add(first).cast());
                        [0, 4].map(|i| vld1q_f32(wide.as_ptr().add(i)))
                    }
                    CODES_8 => floats(bytes(first)),
                    _ if first < HALF => floats(vshr_n_s8::<4>(vshl_n_s8::<4>(bytes(first)))),
                    _ => floats(vshr_n_s8::<4>(bytes(first - HALF))),
                })
            }
        }

        #[inline(always)]
        unsafe fn total(self) -> f32 {
            // SAFETY: every 64-bit ARM processor has NEON.
            unsafe { vaddvq_f32(vaddq_f32(self.0[0], self.0[1])) }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::*;
    use crate::ops::matmul::vector::x86::{Avx2, Avx512};

    macro_rules! lanes {
        (
            $name:ident, $features:literal, |$sums:ident| $total:expr,
            floats: $load:ident, $from_bits:ident, $from_i32:ident, $from_f16:ident,
            integers: $load_i8:ident, $from_i8:ident, $from_u16:ident, $left:ident, $right:ident
            $(, $more:item)?
        ) => {
            impl Lanes<f32> for $name {
                $($more)?

                #[target_feature(enable = $features)]
                unsafe fn enabled(body: impl FnOnce()) {
                    body()
                }

                #[inline(always)]
                unsafe fn read<const STORED: u8>(group: *const u8, first: usize) -> Self {
                    // SAFETY: the caller promises the instructions and a whole group.
                    unsafe {
                        let at = |byte: usize| group.add(byte);
                        Self(match STORED {
                            PLAIN => $load(at(4 * first).cast()),
                            BF16 => $from_bits($left::<16>($from_u16(unaligned(at(2 * first))))),
                            F16 => $from_f16(unaligned(at(2 * first))),
                            CODES_8 => $from_i32($from_i8($load_i8(at(first).cast()))),
                            _ => {
                                let both = $from_i8($load_i8(at(first % HALF).cast()));
                                $from_i32(if first < HALF {
                                    $right::<28>($left::<28>(both))
                                } else {
                                    $right::<4>(both)
                                })
                            }
                        })
                    }
                }

                #[inline(always)]
                unsafe fn total(self) -> f32 {
                    let $sums = self.0;
                    // SAFETY: the caller promises the instructions.
                    unsafe { $total }
                }
            }
        };
    }

    #[inline(always)]
    unsafe fn unaligned<T>(at: *const u8) -> T {
        // SAFETY: the caller promises the bytes.
        unsafe { at.cast::<T>().read_unaligned() }
    }

    lanes!(
        Avx2, "avx2,fma,f16c",
        |sums| {
            let four = _mm_add_ps(_mm256_castps256_ps128(sums), _mm256_extractf128_ps::<1>(sums));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        },
        floats: _mm256_loadu_ps, _mm256_castsi256_ps, _mm256_cvtepi32_ps, _mm256_cvtph_ps,
        integers: _mm_loadl_epi64, _mm256_cvtepi8_epi32, _mm256_cvtepu16_epi32,
            _mm256_slli_epi32, _mm256_srai_epi32
    );
    lanes!(
        Avx512, "avx512f,avx512bw,avx512dq,avx512vl",
        |sums| _mm512_reduce_add_ps(sums),
        floats: _mm512_loadu_ps, _mm512_castsi512_ps, _mm512_cvtepi32_ps, _mm512_cvtph_ps,
        integers: _mm_loadu_si128, _mm512_cvtepi8_epi32, _mm512_cvtepu16_epi32,
            _mm512_slli_epi32, _mm512_srai_epi32,
        /// One register holds all sixteen values that a code can stand for, so a permutation looks
        /// them up.
        #[inline(always)]
        unsafe fn scaled_4(group: *const u8, first: usize, scale: f32) -> Self {
            let codes: [f32; 16] = std::array::from_fn(|i| f32::from((i as i8) << 4 >> 4));
            // SAFETY: the caller promises the instructions and a whole group.
            unsafe {
                let both = _mm512_cvtepu8_epi32(unaligned(group));
                let own = if first < HALF { both } else { _mm512_srli_epi32::<4>(both) };
                let values = Self(_mm512_loadu_ps(codes.as_ptr())).times(scale);
                Self(_mm512_permutexvar_ps(own, values.0))
            }
        }
    );
}
