//! The CPU's kernel for a packed weight and a BF16 or FP16 input, which multiplies integers.
//!
//! Each group of 32 inputs is rounded to 16-bit integers with a power of two as their scale. That
//! keeps every BF16 value that is within a factor of 128 of the group's largest, and moves any other
//! by at most 2⁻¹⁵ of the largest, so an outlier does not wipe out its neighbors. A group's dot product
//! is exact, and the groups are scaled and summed in order. So a result has the same bits at every
//! SIMD level, and with any number of rows.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use half::f16;
use portable::{GROUP, Input, Line, Quarters};

use super::lanes::Lanes;
use super::tasks::{self, STREAMS, each_of};
use super::{Packed, Problem};
use crate::Tensor;
use crate::device::simd::{self, Level, vectorized};
use crate::device::{parallel_ranges, scratch};
#[cfg(target_arch = "aarch64")]
use crate::ops::matmul::vector::arm::Neon;
#[cfg(target_arch = "x86_64")]
use crate::ops::matmul::vector::x86::Avx2;

/// Whether this kernel is faster than the matmul even on many rows. With AVX-512, floats have
/// registers that are twice as wide, and NEON multiplies as many floats at a time as it does integers.
pub(super) fn outruns_matmul() -> bool {
    simd::level() == Level::Avx2
}

/// The rounded input and the weight, each with `groups` groups in a row.
#[derive(Clone, Copy)]
struct Factors<'a> {
    x: Input<'a>,
    weight: Line<'a>,
    groups: usize,
}

pub(super) fn multiply(problem: &Problem, packed: &Packed) {
    let groups = packed.scales().shape()[1];
    let count = problem.x.shape()[0] * groups;
    let weight = Line {
        codes: packed.codes().host().slice(0, packed.codes().len()),
        scales: packed.scales().host().slice::<f16>(0, packed.scales().len()),
    };
    scratch([count * GROUP / 2, count], |[integers, scales]: [&mut [f32]; 2]| {
        let integers = bytemuck::cast_slice_mut(integers);
        round(problem.x, integers, scales);
        let factors = Factors { x: Input { groups: integers, scales }, weight, groups };
        match packed.bits() {
            8 => factors.multiply::<8>(problem),
            _ => factors.multiply::<4>(problem),
        }
    });
}

/// Rounds the rows of `x`, each of which is padded with zeros to whole groups.
fn round(x: &Tensor, integers: &mut [Quarters], scales: &mut [f32]) {
    let inputs = x.shape()[1];
    let groups = inputs.div_ceil(GROUP);
    let rows = integers.chunks_mut(groups.max(1)).zip(scales.chunks_mut(groups.max(1)));
    let rows: smallvec::SmallVec<[_; 16]> = rows.map(parking_lot::Mutex::new).collect();
    parallel_ranges(rows.len(), inputs, |own| {
        scratch([groups * GROUP], |[values]: [&mut [f32]; 1]| {
            values[inputs..].fill(0.0);
            for row in own {
                x.host().read(row * inputs, &mut values[..inputs]);
                let (integers, scales) = &mut *rows[row].lock();
                vectorized(
                    #[inline(always)]
                    || {
                        let groups = values.as_chunks().0.iter().zip(&mut **integers);
                        for ((values, into), scale) in groups.zip(&mut **scales) {
                            *scale = portable::round(values, into);
                        }
                    },
                );
            }
        });
    });
}

impl Factors<'_> {
    #[inline(always)]
    fn input(&self, row: usize) -> Input<'_> {
        let own = row * self.groups..(row + 1) * self.groups;
        Input { groups: &self.x.groups[own.clone()], scales: &self.x.scales[own] }
    }

    #[inline(always)]
    fn line<const BITS: usize>(&self, output: usize) -> Line<'_> {
        let bytes = self.groups * 4 * BITS;
        Line {
            codes: &self.weight.codes[output * bytes..][..bytes],
            scales: &self.weight.scales[output * self.groups..][..self.groups],
        }
    }

    fn multiply<const BITS: usize>(&self, problem: &Problem) {
        // SAFETY: the processor has the instructions of the level.
        unsafe {
            match simd::level() {
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 | Level::Avx512 => {
                    if problem.x.shape()[0] >= avx2::TILE[0] && problem.chosen.is_none() {
                        return self.in_tiles::<BITS>(problem);
                    }
                    self.in_streams::<BITS, Avx2>(
                        problem,
                        #[inline(always)]
                        |x, lines| avx2::dots::<BITS>(x, lines),
                    )
                }
                #[cfg(target_arch = "aarch64")]
                Level::Neon => {
                    self.in_streams::<BITS, Neon>(problem, |x, lines| neon::dots::<BITS>(x, lines))
                }
                _ => self.in_streams::<BITS, [f32; 4]>(problem, portable::dots::<BITS>),
            }
        }
    }

    /// Multiplies one row at a time by `dots`, with the instructions of `V`, which the processor must
    /// have.
    unsafe fn in_streams<const BITS: usize, V: Lanes<f32>>(
        self,
        problem: &Problem,
        dots: impl Fn(Input, &[Line; STREAMS]) -> [f32; STREAMS] + Sync,
    ) {
        let width = tasks::streamed_width(problem);
        // SAFETY: the caller promises the instructions.
        tasks::run(problem, width, move |rows, own, sums| unsafe {
            V::enabled(
                #[inline(always)]
                || {
                    for outputs in tasks::streams(own.len()) {
                        let lines = each_of(
                            #[inline(always)]
                            |j| self.line::<BITS>(own.start + outputs[j]),
                        );
                        for row in rows.clone() {
                            let sums = &mut sums[(row - rows.start) * width..];
                            for (&i, total) in outputs.iter().zip(dots(self.input(row), &lines)) {
                                sums[i] = total;
                            }
                        }
                    }
                },
            );
        });
    }

    /// Unpacks the weights of a tile's outputs once for all the rows of a task. The processor must
    /// have AVX2.
    #[cfg(target_arch = "x86_64")]
    unsafe fn in_tiles<const BITS: usize>(&self, problem: &Problem) {
        const WIDTH: usize = 2 * avx2::TILE[1];
        tasks::run(problem, WIDTH, |rows, own, sums| {
            scratch([self.groups], |[panel]| {
                for left in own.clone().step_by(avx2::TILE[1]) {
                    // The last output and the last row stand in for those past the end.
                    let lines = each_of(
                        #[inline(always)]
                        |j| self.line::<BITS>((left + j).min(own.end - 1)),
                    );
                    // SAFETY: the caller promises the instructions.
                    unsafe { avx2::unpack::<BITS>(&lines, panel) };
                    for top in rows.clone().step_by(avx2::TILE[0]) {
                        let inputs = each_of(
                            #[inline(always)]
                            |i| self.input((top + i).min(rows.end - 1)),
                        );
                        // SAFETY: the caller promises the instructions.
                        let tile = unsafe { avx2::tile(&inputs, panel) };
                        let sums = sums.chunks_exact_mut(WIDTH).skip(top - rows.start);
                        for (sums, totals) in sums.zip(tile) {
                            sums[left - own.start..][..totals.len()].copy_from_slice(&totals);
                        }
                    }
                }
            });
        });
    }
}
