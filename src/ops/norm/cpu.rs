use super::{Backward, Rows};
use crate::Tensor;
use crate::device::math::{self, Real};
use crate::device::simd::vectorized;
use crate::device::{parallel, parallel_ranges, scratch};

/// Rows whose terms of the weight and bias gradients are summed together.
pub(super) const CHUNK: usize = 32;

impl Rows<'_> {
    #[inline(always)]
    fn mean<C: Real>(&self, row: &[C]) -> C {
        if self.centred { math::sum(row) / C::of(self.width) } else { C::zero() }
    }
}

pub(super) fn forward<C: Real>(job: &Rows, bias: Option<&Tensor>, epsilon: f64, out: &Tensor) {
    let (width, x, stats, out) = (job.width, job.x.host(), job.stats.host(), out.host());
    let (weight, bias) =
        (job.weight.host().slice::<C>(0, width), bias.map(|bias| bias.host().slice::<C>(0, width)));
    parallel_ranges(job.rows, width, |rows| {
        scratch([width; 3], |[buffer, centred, results]: [&mut [C]; 3]| {
            vectorized(
                #[inline(always)]
                || {
                    for row in rows {
                        let x = x.view(row * width, buffer);
                        // The variance comes from centred values, so a large mean cancels nothing.
                        let mean = job.mean(x);
                        centred.iter_mut().zip(x).for_each(|(centred, &x)| *centred = x - mean);
                        let variance = math::dot(centred, centred) / C::of(width);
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
                                        .zip(&*centred)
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

pub(super) fn backward<C: Real>(job: &Rows, pass: &Backward) {
    let &Backward { grad, earlier, dx, partial, .. } = pass;
    let (width, x, grad, dx) = (job.width, job.x.host(), grad.host(), dx.host());
    let weight = job.weight.host().slice::<C>(0, width);
    let stats = job.stats.host().slice::<C>(0, 2 * job.rows);
    parallel(job.rows.div_ceil(CHUNK), |chunk| {
        // SAFETY: each task has its own chunk.
        let sums = unsafe { partial.host().slice_mut::<C>(chunk * 2 * width, 2 * width) };
        sums.fill(C::zero());
        let (dweight, dbias) = sums.split_at_mut(width);
        scratch([width; 4], |[x_buffer, grad_buffer, normal, weighted]: [&mut [C]; 4]| {
            vectorized(
                #[inline(always)]
                || {
                    for row in chunk * CHUNK..job.rows.min((chunk + 1) * CHUNK) {
                        let (x, grad) =
                            (x.view(row * width, x_buffer), grad.view(row * width, grad_buffer));
                        let (mean, scale) = (stats[2 * row], stats[2 * row + 1]);
                        normal.iter_mut().zip(x).for_each(|(y, &x)| *y = (x - mean) * scale);
                        weighted
                            .iter_mut()
                            .zip(grad)
                            .zip(weight)
                            .for_each(|((y, &g), &w)| *y = g * w);
                        dweight
                            .iter_mut()
                            .zip(grad)
                            .zip(&*normal)
                            .for_each(|((y, &g), &n)| *y += g * n);
                        math::add(dbias, grad);
                        let shift = job.mean(weighted);
                        let tilt = math::dot(weighted, normal) / C::of(width);
                        for (g, &normal) in weighted.iter_mut().zip(&*normal) {
                            *g = (*g - shift - normal * tilt) * scale;
                        }
                        if let Some(earlier) = earlier {
                            math::add(weighted, earlier.host().view(row * width, normal));
                        }
                        // SAFETY: each task has its own rows.
                        unsafe { dx.write(row * width, weighted) };
                    }
                },
            );
        });
    });
}
