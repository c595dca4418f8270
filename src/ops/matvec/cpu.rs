//! Each stored value goes from memory to a register, where a few rows of the input meet it. Every sum
//! has one order, however many rows there are.

use std::ops::Range;

use super::lanes::{BF16, CODES_4, CODES_8, F16, Lanes, PLAIN};
use super::{Factor, Packed, Problem};
use crate::device::math::{self, Real};
use crate::device::simd::{self, Level, vectorized};
use crate::device::{parallel, parallel_ranges, scratch, threads};
#[cfg(target_arch = "x86_64")]
use crate::ops::matmul::x86::{Avx2, Avx512};
use crate::{DType, Tensor};

const GROUP: usize = Packed::GROUP;
/// The outputs, and the rows of the input, whose sums are in registers together.
const TOGETHER: usize = 4;
const ROWS: usize = 3;
/// How far ahead the weight is fetched, in bytes beyond the outputs in hand.
const AHEAD: usize = 2048;

/// Calls `function::<C, V>` with the type of a dtype's arithmetic and the processor's widest register of it.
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

pub(super) fn product(job: &Problem) {
    with_lanes!(job.out.dtype(), product_in(job));
}

pub(super) fn unpack(packed: &Packed, out: &Tensor) {
    with_lanes!(out.dtype(), unpack_in(packed, out));
}

fn product_in<C: Real, V: Lanes<C>>(job: &Problem) {
    let (rows, outputs) = (job.x.shape()[0], job.out.shape()[1]);
    // Long runs suit the prefetcher. No sum's order depends on this.
    let step = match job.weight {
        Factor::Columns(_) => outputs.div_ceil(threads()).next_multiple_of(32).min(2048),
        _ => outputs.div_ceil(3 * threads()).next_multiple_of(16).min(256),
    };
    parallel(outputs.div_ceil(step), |task| {
        let own = task * step..outputs.min((task + 1) * step);
        scratch([rows * step, own.len()], |[sums, terms]: [&mut [C]; 2]| {
            let multiply = match job.weight {
                Factor::Columns(_) => by_columns,
                Factor::Packed(packed) if packed.bits() == 8 => by_rows::<C, V, CODES_8>,
                Factor::Packed(_) => by_rows::<C, V, CODES_4>,
                Factor::Rows(weight) => match weight.dtype() {
                    DType::BF16 => by_rows::<C, V, BF16>,
                    DType::F16 => by_rows::<C, V, F16>,
                    _ => by_rows::<C, V, PLAIN>,
                },
            };
            multiply(job, own.clone(), sums);
            for (row, sums) in sums.chunks_exact_mut(step).enumerate() {
                let (sums, at) = (&mut sums[..own.len()], row * outputs + own.start);
                job.bias.inspect(|bias| math::add(sums, bias.host().view(own.start, terms)));
                job.residual.inspect(|x| math::add(sums, x.host().view(at, terms)));
                // SAFETY: each task has its own outputs.
                unsafe { job.out.host().write(at, sums) };
            }
        });
    });
}

/// The bytes of a group.
const fn group_bytes<C>(stored: u8) -> usize {
    match stored {
        PLAIN => GROUP * size_of::<C>(),
        BF16 | F16 => GROUP * 2,
        CODES_8 => GROUP,
        _ => GROUP / 2,
    }
}

fn by_rows<C: Real, V: Lanes<C>, const STORED: u8>(
    job: &Problem,
    own: Range<usize>,
    sums: &mut [C],
) {
    let (rows, inputs) = (job.x.shape()[0], job.x.shape()[1]);
    let (values, scales) = job.weight.parts();
    // A packed row is padded to whole groups, and a dense one may have a tail.
    let groups = scales.map_or(inputs / GROUP, |scales| scales.shape()[1]);
    let (padded, step) = (inputs.max(1).next_multiple_of(GROUP), sums.len() / rows);
    let (host, stride) = (values.host(), values.strides()[0] * values.dtype().size());
    let lengths = [rows * padded, own.len() * groups, inputs.saturating_sub(groups * GROUP)];
    scratch(lengths, |[x, wide_scales, tail]: [&mut [C]; 3]| {
        x.chunks_exact_mut(padded).for_each(|line| line[inputs..].fill(C::zero()));
        job.x.host().read_rows((0, inputs), [rows, inputs], (x, padded));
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
                        // The next task's.
                        if let Some(scales) = scales {
                            scales.host().prefetch((own.end + first) * groups, TOGETHER * groups);
                        }
                        let ahead = TOGETHER * stride + AHEAD;
                        let sums = (&mut sums[first..], step);
                        all_dots::<C, V, STORED>(rows, (x, padded), (lines, ahead), sums);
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

/// An output's stored groups, and a scale for each, which only packed ones use.
type Line<'a, C> = (&'a [u8], &'a [C]);

/// Of every row of `x` with each line: [`ROWS`] at a time, and then the rest one by one.
#[inline(always)]
unsafe fn all_dots<C: Real, V: Lanes<C>, const STORED: u8>(
    rows: usize,
    (x, padded): (&[C], usize),
    lines: ([Line<C>; TOGETHER], usize),
    (sums, step): (&mut [C], usize),
) {
    let whole = rows / ROWS * ROWS;
    // SAFETY: the caller promises the instructions and the lines' lengths.
    unsafe {
        for row in (0..whole).step_by(ROWS) {
            let (x, sums) = (&x[row * padded..], &mut sums[row * step..]);
            dots::<C, V, STORED, ROWS>((x, padded), lines, (sums, step));
        }
        for row in whole..rows {
            let (x, sums) = (&x[row * padded..], &mut sums[row * step..]);
            dots::<C, V, STORED, 1>((x, padded), lines, (sums, step));
        }
    }
}

/// Of `N` rows of `x` with each line.
#[inline(always)]
unsafe fn dots<C: Real, V: Lanes<C>, const STORED: u8, const N: usize>(
    (x, padded): (&[C], usize),
    (lines, ahead): ([Line<C>; TOGETHER], usize),
    (sums, step): (&mut [C], usize),
) {
    let groups = lines[0].1.len();
    assert!((N - 1) * padded + groups * GROUP <= x.len());
    // SAFETY: the caller promises the instructions and the lines' lengths, and `x` is checked above.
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

fn by_columns<C: Real>(job: &Problem, own: Range<usize>, sums: &mut [C]) {
    let (x, (weight, _)) = (job.x, job.weight.parts());
    let (inputs, step, stride) = (x.shape()[1], sums.len() / x.shape()[0], weight.strides()[0]);
    sums.fill(C::zero());
    scratch([x.len(), own.len()], |[wide_x, line]: [&mut [C]; 2]| {
        let (x, weight) = (x.host().view(0, wide_x), weight.host());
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
    let ([rows, columns], groups) = (packed.shape(), packed.scales().shape()[1]);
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
