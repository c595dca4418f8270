//! The CPU's matrix-vector kernel for floats. Each stored value is read once into a register, and
//! multiplied there by a few rows of the input. Every sum has the same order, however many rows there
//! are.

use std::ops::Range;

use super::lanes::{BF16, CODES_4, CODES_8, F16, Lanes, PLAIN, with_lanes};
use super::tasks::{self, PREFETCH_BYTES, STREAMS};
use super::{Packed, Problem, WeightLayout, integer};
use crate::device::math::{self, Real};
use crate::device::simd::{self, vectorized};
use crate::device::{parallel_ranges, scratch, threads};
use crate::{DType, Tensor};

const GROUP: usize = Packed::GROUP;
/// The number of input rows whose sums are in registers together.
const ROWS: usize = 3;

pub(super) fn multiply(problem: &Problem) {
    match problem.weight {
        WeightLayout::Packed(packed) if problem.x.dtype().has_16_bits() => {
            integer::multiply(problem, packed)
        }
        _ => with_lanes!(problem.out.dtype(), multiply_in(problem)),
    }
}

pub(super) fn unpack(packed: &Packed, out: &Tensor) {
    with_lanes!(out.dtype(), unpack_in(packed, out));
}

fn multiply_in<C: Real, V: Lanes<C>>(problem: &Problem) {
    let outputs = problem.out.shape()[1];
    let width = match problem.weight {
        WeightLayout::Columns(_) => outputs.div_ceil(threads()).next_multiple_of(32).min(2048),
        _ => tasks::streamed_width(problem),
    };
    let multiply = match problem.weight {
        WeightLayout::Columns(_) => by_columns,
        WeightLayout::Packed(packed) if packed.bits() == 8 => by_rows::<C, V, CODES_8>,
        WeightLayout::Packed(_) => by_rows::<C, V, CODES_4>,
        WeightLayout::Rows(weight) => match weight.dtype() {
            DType::BF16 => by_rows::<C, V, BF16>,
            DType::F16 => by_rows::<C, V, F16>,
            _ => by_rows::<C, V, PLAIN>,
        },
    };
    tasks::run(problem, width, |rows, own, sums| multiply(problem, rows, own, sums));
}

/// The number of bytes in a group of values with this storage.
const fn group_bytes<C>(stored: u8) -> usize {
    match stored {
        PLAIN => GROUP * size_of::<C>(),
        BF16 | F16 => GROUP * 2,
        CODES_8 => GROUP,
        _ => GROUP / 2,
    }
}

/// Computes the outputs `own` for a weight that has a contiguous row for each output.
fn by_rows<C: Real, V: Lanes<C>, const STORED: u8>(
    problem: &Problem,
    rows: Range<usize>,
    own: Range<usize>,
    sums: &mut [C],
) {
    let inputs = problem.x.shape()[1];
    let (values, scales) = problem.weight.parts();
    // A packed row is padded to whole groups, and a dense one may have a tail.
    let groups = scales.map_or(inputs / GROUP, |scales| scales.shape()[1]);
    let padded = inputs.max(1).next_multiple_of(GROUP);
    let step = sums.len() / rows.len();
    let host = values.host();
    let stride = values.strides()[0] * values.dtype().size();
    let bytes = groups * group_bytes::<C>(STORED);
    let lengths = [rows.len() * padded, own.len() * groups, inputs.saturating_sub(groups * GROUP)];
    scratch(lengths, |[x, wide_scales, tail]: [&mut [C]; 3]| {
        x.chunks_exact_mut(padded).for_each(|line| line[inputs..].fill(C::zero()));
        problem.x.host().read_rows(rows.start * inputs, inputs, [rows.len(), inputs], x, padded);
        scales.inspect(|scales| scales.host().read(own.start * groups, wide_scales));
        // SAFETY: `with_lanes` chose the register, and `dots` gets whole groups.
        unsafe {
            V::enabled(
                #[inline(always)]
                || {
                    for outputs in tasks::streams(own.len()) {
                        let lines = tasks::each_of(
                            #[inline(always)]
                            |stream| {
                                let i = outputs[stream];
                                let line = host.slice::<u8>((own.start + i) * stride, bytes);
                                (line, &wide_scales[i * groups..][..groups])
                            },
                        );
                        let mut store = |row: usize, totals: [C; STREAMS]| {
                            outputs.iter().zip(totals).for_each(|(i, x)| sums[row * step + i] = x);
                        };
                        let whole = rows.len() / ROWS * ROWS;
                        for first in (0..whole).step_by(ROWS) {
                            let all =
                                dots::<C, V, STORED, ROWS>(&x[first * padded..], padded, lines);
                            (first..).zip(all).for_each(|(row, totals)| store(row, totals));
                        }
                        for row in whole..rows.len() {
                            store(
                                row,
                                dots::<C, V, STORED, 1>(&x[row * padded..], padded, lines)[0],
                            );
                        }
                    }
                },
            );
        }
        for (i, output) in own.enumerate().take_while(|_| inputs > groups * GROUP) {
            host.read(output * values.strides()[0] + groups * GROUP, tail);
            for (row, x) in x.chunks_exact(padded).enumerate() {
                sums[row * step + i] += math::dot(&x[groups * GROUP..inputs], tail);
            }
        }
    });
}

/// The stored groups of one output, and a scale for each group, which only a packed weight uses.
type Line<'a, C> = (&'a [u8], &'a [C]);

/// Takes the dot product of `N` rows of `x`, which are `padded` apart, with each line.
#[inline(always)]
unsafe fn dots<C: Real, V: Lanes<C>, const STORED: u8, const N: usize>(
    x: &[C],
    padded: usize,
    lines: [Line<C>; STREAMS],
) -> [[C; STREAMS]; N] {
    let groups = lines[0].1.len();
    assert!((N - 1) * padded + groups * GROUP <= x.len());
    // SAFETY: the caller promises the instructions and the lines' lengths, and `x` is checked
    // above.
    unsafe {
        let mut lanes = [[V::splat(C::zero()); STREAMS]; N];
        for group in 0..groups {
            for (j, (line, scales)) in lines.iter().enumerate() {
                let at = line.as_ptr().add(group * group_bytes::<C>(STORED));
                (0..group_bytes::<C>(STORED))
                    .step_by(64)
                    .for_each(|byte| simd::prefetch(at.wrapping_add(PREFETCH_BYTES + byte)));
                for part in 0..GROUP / V::LANES {
                    let weights =
                        V::scaled::<STORED>(at, part * V::LANES, scales.as_ptr().add(group));
                    for (row, lanes) in lanes.iter_mut().enumerate() {
                        let x = x.as_ptr().add(row * padded + group * GROUP).cast();
                        lanes[j] =
                            lanes[j].plus_product(weights, V::read::<PLAIN>(x, part * V::LANES));
                    }
                }
            }
        }
        let mut totals = [[C::zero(); STREAMS]; N];
        for (total, lanes) in totals.as_flattened_mut().iter_mut().zip(lanes.as_flattened()) {
            *total = lanes.total();
        }
        totals
    }
}

/// Computes the outputs `own` for a weight that has a contiguous row for each input.
fn by_columns<C: Real>(problem: &Problem, rows: Range<usize>, own: Range<usize>, sums: &mut [C]) {
    /// How many of the weight's rows ahead it is prefetched.
    const AHEAD: usize = 4;
    let (weight, _) = problem.weight.parts();
    let inputs = problem.x.shape()[1];
    let step = sums.len() / rows.len();
    let stride = weight.strides()[0];
    sums.fill(C::zero());
    scratch([rows.len() * inputs, own.len()], |[wide_x, line]: [&mut [C]; 2]| {
        let x = problem.x.host().view(rows.start * inputs, wide_x);
        let weight = weight.host();
        vectorized(
            #[inline(always)]
            || {
                for input in 0..inputs {
                    weight.prefetch((input + AHEAD) * stride + own.start, own.len());
                    let line = weight.view(input * stride + own.start, line);
                    for (row, sums) in sums.chunks_exact_mut(step).enumerate() {
                        math::add_times(sums, line, x[row * inputs + input]);
                    }
                }
            },
        );
    });
}

/// Fills `line` from groups of `bytes` codes, each with its scale.
#[inline(always)]
unsafe fn unpack_row<C: Real, V: Lanes<C>>(
    codes: &[u8],
    bytes: usize,
    scales: &[C],
    line: &mut [C],
) {
    let groups = line.chunks_exact_mut(GROUP).zip(codes.chunks_exact(bytes));
    for ((into, codes), scale) in groups.zip(scales) {
        for part in 0..GROUP / V::LANES {
            // SAFETY: the caller promises the instructions, and the chunks are whole groups.
            unsafe {
                let values = match bytes {
                    GROUP => V::scaled::<CODES_8>(codes.as_ptr(), part * V::LANES, scale),
                    _ => V::scaled::<CODES_4>(codes.as_ptr(), part * V::LANES, scale),
                };
                into.as_mut_ptr().cast::<V>().add(part).write_unaligned(values);
            }
        }
    }
}

fn unpack_in<C: Real, V: Lanes<C>>(packed: &Packed, out: &Tensor) {
    let [rows, columns] = packed.shape();
    let groups = packed.scales().shape()[1];
    let bytes = GROUP * packed.bits() / 8;
    parallel_ranges(rows, columns, |own| {
        scratch([groups * GROUP, groups], |[line, scales]: [&mut [C]; 2]| {
            for row in own {
                packed.scales().host().read(row * groups, scales);
                let codes = packed.codes().host().slice::<u8>(row * groups * bytes, groups * bytes);
                // SAFETY: `with_lanes` chose the register, and each task has its own rows.
                unsafe {
                    V::enabled(
                        #[inline(always)]
                        || unpack_row::<C, V>(codes, bytes, scales, line),
                    );
                    out.host().write(row * columns, &line[..columns]);
                }
            }
        });
    });
}
