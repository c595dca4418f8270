//! The CPU kernels of layer norm and RMS norm.

use super::{GradTensors, Problem};
use crate::Tensor;
use crate::device::math::{self, Real};
use crate::device::simd::vectorized;
use crate::device::{parallel, parallel_ranges, scratch};

/// The number of rows over which one task sums the gradients of the weight and the bias.
pub(super) const CHUNK: usize = 32;

impl Problem<'_> {
    #[inline(always)]
    fn mean<C: Real>(&self, row: &[C]) -> C {
        if self.centered { math::sum(row) / C::of(self.width) } else { C::zero() }
    }
}

pub(super) fn forward<C: Real>(
    problem: &Problem,
    bias: Option<&Tensor>,
    epsilon: f64,
    out: &Tensor,
) {
    let width = problem.width;
    let x = problem.x.host();
    let stats = problem.stats.host();
    let out = out.host();
    let weight = problem.weight.host().slice::<C>(0, width);
    let bias = bias.map(|bias| bias.host().slice::<C>(0, width));
    parallel_ranges(problem.rows, width, |rows| {
        scratch([width; 3], |[buffer, centered, results]: [&mut [C]; 3]| {
            vectorized(
                #[inline(always)]
                || {
                    for row in rows {
                        out.prefetch_later_output(row * width, width);
                        let x = x.view(row * width, buffer);
                        // The variance comes from centered values, so a large mean costs no
                        // precision.
                        let mean = problem.mean(x);
                        centered.iter_mut().zip(x).for_each(|(centered, &x)| *centered = x - mean);
                        let variance = math::dot(centered, centered) / C::of(width);
                        let scale = (variance + C::of(epsilon)).sqrt().recip();
                        // SAFETY: each task has its own rows of both outputs.
                        unsafe {
                            stats.slice_mut(2 * row, 2).copy_from_slice(&[mean, scale]);
                            out.fill(
                                row * width,
                                results,
                                #[inline(always)]
                                |y| {
                                    y.iter_mut()
                                        .zip(&*centered)
                                        .zip(weight)
                                        .for_each(|((y, &x), &w)| *y = x * scale * w);
                                    math::add(y, bias.unwrap_or_default());
                                },
                            );
                        }
                    }
                },
            );
        });
    });
}

pub(super) fn backward<C: Real>(problem: &Problem, tensors: &GradTensors) {
    let &GradTensors { grad, earlier, dx, partial, .. } = tensors;
    let width = problem.width;
    let x = problem.x.host();
    let grad = grad.host();
    let dx = dx.host();
    let weight = problem.weight.host().slice::<C>(0, width);
    let stats = problem.stats.host().slice::<C>(0, 2 * problem.rows);
    parallel(problem.rows.div_ceil(CHUNK), |chunk| {
        // SAFETY: each task has its own chunk.
        let sums = unsafe { partial.host().slice_mut::<C>(chunk * 2 * width, 2 * width) };
        sums.fill(C::zero());
        let (dweight, dbias) = sums.split_at_mut(width);
        scratch([width; 4], |[x_buffer, grad_buffer, normalized, weighted]: [&mut [C]; 4]| {
            vectorized(
                #[inline(always)]
                || {
                    for row in chunk * CHUNK..problem.rows.min((chunk + 1) * CHUNK) {
                        dx.prefetch_later_output(row * width, width);
                        let x = x.view(row * width, x_buffer);
                        let grad = grad.view(row * width, grad_buffer);
                        let mean = stats[2 * row];
                        let scale = stats[2 * row + 1];
                        normalized.iter_mut().zip(x).for_each(|(y, &x)| *y = (x - mean) * scale);
                        weighted
                            .iter_mut()
                            .zip(grad)
                            .zip(weight)
                            .for_each(|((y, &g), &w)| *y = g * w);
                        dweight
                            .iter_mut()
                            .zip(grad)
                            .zip(&*normalized)
                            .for_each(|((y, &g), &n)| *y += g * n);
                        math::add(dbias, grad);
                        let mean_grad = problem.mean(weighted);
                        let projection = math::dot(weighted, normalized) / C::of(width);
                        for (g, &normalized) in weighted.iter_mut().zip(&*normalized) {
                            *g = (*g - mean_grad - normalized * projection) * scale;
                        }
                        if let Some(earlier) = earlier {
                            math::add(weighted, earlier.host().view(row * width, normalized));
                        }
                        // SAFETY: each task has its own rows.
                        unsafe { dx.write(row * width, weighted) };
                    }
                },
            );
        });
    });
}
