//! A few rows of the weight at a time are widened into the first-level cache, where every row of the
//! input meets them. So one loop serves all dtypes and both packings.

use std::ops::Range;

use super::{Factor, Packed, Problem};
use crate::Tensor;
use crate::device::math::{self, Number, Real};
use crate::device::simd::vectorized;
use crate::device::{parallel, parallel_ranges, scratch, threads};

const GROUP: usize = Packed::GROUP;
/// Outputs whose sums are in registers together, and outputs in a task.
const TOGETHER: usize = 4;
const TASK: usize = 32;

pub(super) fn product<C: Real>(job: &Problem) {
    let (rows, outputs) = (job.x.shape()[0], job.out.shape()[1]);
    // Long runs suit the prefetcher. No sum's order depends on this.
    let step = match job.weight {
        Factor::Columns(_) => outputs.div_ceil(threads()).next_multiple_of(TASK).min(2048),
        _ => TASK,
    };
    parallel(outputs.div_ceil(step), |task| {
        let own = task * step..outputs.min((task + 1) * step);
        scratch([rows * step, own.len()], |[sums, terms]: [&mut [C]; 2]| {
            vectorized(
                #[inline(always)]
                || match job.weight {
                    Factor::Columns(weight) => by_columns(job.x, weight, own.clone(), sums),
                    _ => by_rows(job.x, job.weight, own.clone(), sums),
                },
            );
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

fn by_rows<C: Real>(x: &Tensor, weight: Factor, own: Range<usize>, sums: &mut [C]) {
    let (rows, inputs) = (x.shape()[0], x.shape()[1]);
    let padded = inputs.max(1).next_multiple_of(GROUP);
    let lengths = [rows * padded, TOGETHER * padded, TASK * padded / GROUP];
    scratch(lengths, |[wide_x, lines, scales]: [&mut [C]; 3]| {
        for all in [&mut *wide_x, &mut *lines] {
            all.chunks_exact_mut(padded).for_each(|line| line[inputs..].fill(C::zero()));
        }
        x.host().read_rows((0, inputs), [rows, inputs], (wide_x, padded));
        let groups = inputs.div_ceil(GROUP);
        if let Factor::Packed(packed) = weight {
            packed.scales().host().read(own.start * groups, &mut scales[..own.len() * groups]);
        }
        vectorized(
            #[inline(always)]
            || {
                for first in (0..own.len()).step_by(TOGETHER) {
                    for (i, line) in (first..own.len()).zip(lines.chunks_exact_mut(padded)) {
                        let output = own.start + i;
                        match weight {
                            Factor::Packed(packed) => {
                                unpack_row(packed, output, &scales[i * groups..][..groups], line);
                            }
                            Factor::Rows(weight) | Factor::Columns(weight) => {
                                let (host, stride) = (weight.host(), weight.strides()[0]);
                                host.prefetch((output + TOGETHER) * stride, inputs);
                                host.read(output * stride, &mut line[..inputs]);
                            }
                        }
                    }
                    for (x, sums) in wide_x.chunks_exact(padded).zip(sums.chunks_exact_mut(TASK)) {
                        sums[first..][..TOGETHER].copy_from_slice(&dots(x, lines));
                    }
                }
            },
        );
    });
}

/// Of `x` with each of the lines.
#[inline(always)]
fn dots<C: Real>(x: &[C], lines: &[C]) -> [C; TOGETHER] {
    let (x, lines) = (x.as_chunks::<16>().0, lines.as_chunks::<16>().0);
    let lines: [_; TOGETHER] = std::array::from_fn(|j| &lines[j * x.len()..][..x.len()]);
    let mut lanes = [[C::zero(); 16]; TOGETHER];
    for (p, x) in x.iter().enumerate() {
        for j in 0..TOGETHER {
            for i in 0..16 {
                lanes[j][i] += x[i] * lines[j][p][i];
            }
        }
    }
    // Hidden from the optimizer, as in `math::fold`.
    let mut lanes = std::hint::black_box(lanes);
    for lanes in &mut lanes {
        for width in [8, 4, 2, 1] {
            for i in 0..width {
                lanes[i] += lanes[i + width];
            }
        }
    }
    std::array::from_fn(|j| lanes[j][0])
}

#[inline(always)]
fn by_columns<C: Real>(x: &Tensor, weight: &Tensor, own: Range<usize>, sums: &mut [C]) {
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

/// Fills a whole group of `into` for each of the row's `scales`.
#[inline(always)]
fn unpack_row<C: Real>(packed: &Packed, row: usize, scales: &[C], into: &mut [C]) {
    let (host, bytes) = (packed.codes().host(), scales.len() * GROUP * packed.bits() / 8);
    host.prefetch((row + 4 * TOGETHER) * bytes, bytes);
    let codes = host.slice::<i8>(row * bytes, bytes);
    let groups = into.as_chunks_mut::<GROUP>().0.iter_mut().zip(scales);
    if packed.bits() == 8 {
        for ((into, &scale), &codes) in groups.zip(codes.as_chunks::<GROUP>().0) {
            *into = std::array::from_fn(|i| <C as Number>::of(codes[i]) * scale);
        }
    } else {
        for ((into, &scale), &codes) in groups.zip(codes.as_chunks::<{ GROUP / 2 }>().0) {
            for i in 0..GROUP / 2 {
                let both = i32::from(codes[i]);
                into[i] = <C as Number>::of(both << 28 >> 28) * scale;
                into[i + GROUP / 2] = <C as Number>::of(both >> 4) * scale;
            }
        }
    }
}

pub(super) fn unpack<C: Real>(packed: &Packed, out: &Tensor) {
    let ([rows, columns], groups) = (packed.shape(), packed.scales().shape()[1]);
    parallel_ranges(rows, columns, |own| {
        scratch([groups * GROUP, groups], |[line, scales]: [&mut [C]; 2]| {
            for row in own {
                packed.scales().host().read(row * groups, scales);
                vectorized(
                    #[inline(always)]
                    || unpack_row(packed, row, scales, line),
                );
                // SAFETY: each task has its own rows.
                unsafe { out.host().write(row * columns, &line[..columns]) };
            }
        });
    });
}
