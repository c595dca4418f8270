//! The CPU's matrix-vector kernel. Each stored value is read once into a register, and multiplied
//! there by a few rows of the input. Every sum has the same order, however many rows there are.

use std::ops::Range;

use super::lanes::{BF16, CODES_4, CODES_8, F16, Lanes, PLAIN};
use super::{Packed, Problem, WeightLayout};
use crate::device::math::{self, Real};
use crate::device::simd::{self, Level, vectorized};
use crate::device::{parallel, parallel_ranges, scratch, threads};
#[cfg(target_arch = "x86_64")]
use crate::ops::matmul::vector::x86::{Avx2, Avx512};
use crate::{DType, Tensor};

const GROUP: usize = Packed::GROUP;
/// The number of outputs whose sums are in registers together.
const TOGETHER: usize = 4;
/// The number of input rows whose sums are in registers together.
const ROWS: usize = 3;
/// How many bytes beyond the current outputs the weight is prefetched.
const PREFETCH_BYTES: usize = 2048;

/// Calls `function::<C, V>`, where `C` is the type in which a dtype is computed, and `V` is the
/// processor's widest register of `C`.
macro_rules! with_lanes {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match ($dtype, simd::level()) {
            (DType::F64, _) => $function::<f64, [f64; 4]>($($argument),*),
            #[cfg(target_arch = "x86_64")]
            (_, Level::Avx512) => $function::<f32, Avx512>($($argument),*),
            #[cfg(target_arch = "x86_64")]
            (_, Level::Avx2) => $function::<f32, Avx2>($($argument),*),
            _ => $function::<f32, [f32; 4]>($($argument),*),
        }
    };
}

pub(super) fn multiply(problem: &Problem) {
    with_lanes!(problem.out.dtype(), multiply_in(problem));
}

pub(super) fn unpack(packed: &Packed, out: &Tensor) {
    with_lanes!(out.dtype(), unpack_in(packed, out));
}

fn multiply_in<C: Real, V: Lanes<C>>(problem: &Problem) {
    let all_rows = problem.x.shape()[0];
    let outputs = problem.out.shape()[1];
    // A task takes all the rows, unless each has chosen a matrix of its own.
    let chosen = problem.chosen.map(|ids| ids.host().slice::<i64>(0, all_rows));
    let rows = if chosen.is_some() { 1 } else { all_rows };
    // Long runs of outputs suit the hardware prefetcher. No sum's order depends on this step.
    let step = match problem.weight {
        WeightLayout::Columns(_) => outputs.div_ceil(threads()).next_multiple_of(32).min(2048),
        _ => outputs.div_ceil(3 * threads()).next_multiple_of(16).min(256),
    };
    let runs = outputs.div_ceil(step);
    parallel(all_rows / rows * runs, |task| {
        let first_row = task / runs;
        let own = task % runs * step..outputs.min((task % runs + 1) * step);
        let skipped = chosen.map_or(0, |ids| ids[first_row] as usize * outputs);
        let x = &problem.x.view(problem.x.layout.narrow(0, first_row, rows));
        scratch([rows * step, own.len()], |[sums, terms]: [&mut [C]; 2]| {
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
            multiply(&Problem { x, ..*problem }, skipped + own.start..skipped + own.end, sums);
            for (row, sums) in sums.chunks_exact_mut(step).enumerate() {
                let sums = &mut sums[..own.len()];
                let at = (first_row + row) * outputs + own.start;
                problem.bias.inspect(|bias| math::add(sums, bias.host().view(own.start, terms)));
                problem.residual.inspect(|x| math::add(sums, x.host().view(at, terms)));
                // SAFETY: each task has its own outputs.
                unsafe { problem.out.host().write(at, sums) };
            }
        });
    });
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
    own: Range<usize>,
    sums: &mut [C],
) {
    let rows = problem.x.shape()[0];
    let inputs = problem.x.shape()[1];
    let (values, scales) = problem.weight.parts();
    // A packed row is padded to whole groups, and a dense one may have a tail.
    let groups = scales.map_or(inputs / GROUP, |scales| scales.shape()[1]);
    let padded = inputs.max(1).next_multiple_of(GROUP);
    let step = sums.len() / rows;
    let host = values.host();
    let stride = values.strides()[0] * values.dtype().size();
    let lengths = [rows * padded, own.len() * groups, inputs.saturating_sub(groups * GROUP)];
    scratch(lengths, |[x, wide_scales, tail]: [&mut [C]; 3]| {
        x.chunks_exact_mut(padded).for_each(|line| line[inputs..].fill(C::zero()));
        problem.x.host().read_rows(0, inputs, [rows, inputs], x, padded);
        scales.inspect(|scales| scales.host().read(own.start * groups, wide_scales));
        // SAFETY: `with_lanes` chose the register, and `dots` gets whole groups.
        unsafe {
            V::enabled(
                #[inline(always)]
                || {
                    for first in (0..own.len()).step_by(TOGETHER) {
                        let lines: [_; TOGETHER] = std::array::from_fn(|j| {
                            let i = (first + j).min(own.len() - 1);
                            let bytes = groups * group_bytes::<C>(STORED);
                            let line = host.slice::<u8>((own.start + i) * stride, bytes);
                            (line, &wide_scales[i * groups..][..groups])
                        });
                        // These scales are prefetched for the next task.
                        if let Some(scales) = scales {
                            scales.host().prefetch((own.end + first) * groups, TOGETHER * groups);
                        }
                        let ahead = TOGETHER * stride + PREFETCH_BYTES;
                        all_dots::<C, V, STORED>(
                            rows,
                            x,
                            padded,
                            lines,
                            ahead,
                            &mut sums[first..],
                            step,
                        );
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

/// Takes the dot product of every row of `x` with each line: [`ROWS`] rows at a time, and then the
/// rest one by one. The rows of `x` are `padded` apart, and those of `sums` are `step` apart.
#[inline(always)]
unsafe fn all_dots<C: Real, V: Lanes<C>, const STORED: u8>(
    rows: usize,
    x: &[C],
    padded: usize,
    lines: [Line<C>; TOGETHER],
    ahead: usize,
    sums: &mut [C],
    step: usize,
) {
    let whole = rows / ROWS * ROWS;
    // SAFETY: the caller promises the instructions and the lines' lengths.
    unsafe {
        for row in (0..whole).step_by(ROWS) {
            dots::<C, V, STORED, ROWS>(
                &x[row * padded..],
                padded,
                lines,
                ahead,
                &mut sums[row * step..],
                step,
            );
        }
        for row in whole..rows {
            dots::<C, V, STORED, 1>(
                &x[row * padded..],
                padded,
                lines,
                ahead,
                &mut sums[row * step..],
                step,
            );
        }
    }
}

/// Takes the dot product of `N` rows of `x` with each line, and prefetches `ahead` bytes further
/// on.
#[inline(always)]
unsafe fn dots<C: Real, V: Lanes<C>, const STORED: u8, const N: usize>(
    x: &[C],
    padded: usize,
    lines: [Line<C>; TOGETHER],
    ahead: usize,
    sums: &mut [C],
    step: usize,
) {
    let groups = lines[0].1.len();
    assert!((N - 1) * padded + groups * GROUP <= x.len());
    // SAFETY: the caller promises the instructions and the lines' lengths, and `x` is checked
    // above.
    unsafe {
        let mut lanes = [[V::splat(C::zero()); TOGETHER]; N];
        for group in 0..groups {
            for (j, (line, scales)) in lines.iter().enumerate() {
                let at = line.as_ptr().add(group * group_bytes::<C>(STORED));
                (0..group_bytes::<C>(STORED))
                    .step_by(64)
                    .for_each(|byte| simd::prefetch(at.wrapping_add(ahead + byte)));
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
        for (row, lanes) in lanes.iter().enumerate() {
            for (j, lanes) in lanes.iter().enumerate() {
                sums[row * step + j] = lanes.total();
            }
        }
    }
}

/// Computes the outputs `own` for a weight that has a contiguous row for each input.
fn by_columns<C: Real>(problem: &Problem, own: Range<usize>, sums: &mut [C]) {
    let x = problem.x;
    let (weight, _) = problem.weight.parts();
    let inputs = x.shape()[1];
    let step = sums.len() / x.shape()[0];
    let stride = weight.strides()[0];
    sums.fill(C::zero());
    scratch([x.len(), own.len()], |[wide_x, line]: [&mut [C]; 2]| {
        let x = x.host().view(0, wide_x);
        let weight = weight.host();
        vectorized(
            #[inline(always)]
            || {
                for input in 0..inputs {
                    weight.prefetch((input + TOGETHER) * stride + own.start, own.len());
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
