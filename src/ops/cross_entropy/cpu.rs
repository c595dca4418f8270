//! The CPU kernels of cross entropy.

use super::{CrossEntropy, Problem};
use crate::Tensor;
use crate::device::math::{self, Real};
use crate::device::simd::vectorized;
use crate::device::{parallel_ranges, scratch};

/// Calls `each` with the index of each row. Unless the row is ignored, `each` also gets its target
/// and a copy of its logits.
#[inline(always)]
fn for_rows<C: Real>(problem: &Problem, each: impl Fn(usize, Option<usize>, &mut [C]) + Sync) {
    let targets = problem.targets.host().slice::<i64>(0, problem.rows());
    parallel_ranges(problem.rows(), problem.classes(), |rows| {
        scratch([problem.classes()], |[logits]: [&mut [C]; 1]| {
            for row in rows {
                let target = usize::try_from(targets[row]).ok();
                if target.is_some() {
                    problem.logits.host().read(row * problem.logits.strides()[0], logits);
                }
                vectorized(
                    #[inline(always)]
                    || each(row, target, logits),
                );
            }
        });
    });
}

pub(super) fn forward<C: Real>(problem: &Problem, terms: &Tensor) {
    let CrossEntropy { smoothing, z_loss, .. } = problem.loss;
    for_rows::<C>(
        problem,
        #[inline(always)]
        |row, target, logits| {
            let mut loss = C::zero();
            let mut counted = C::zero();
            let mut stats = [C::zero(); 2];
            if let Some(target) = target {
                let mut chosen = logits[target];
                let max = math::max(logits);
                if smoothing > 0.0 {
                    let mean = math::sum(logits) / C::of(problem.classes());
                    chosen = chosen * C::of(1.0 - smoothing) + mean * C::of(smoothing);
                }
                math::exponentiate(logits, max);
                let sum = math::sum(logits);
                loss = max - chosen + sum.ln();
                counted = C::one();
                stats = [max, sum.recip()];
                if z_loss > 0.0 {
                    loss += C::of(z_loss) * (max + sum.ln()).powi(2);
                }
            }
            // SAFETY: each task has its own rows of both outputs.
            unsafe {
                terms.host().slice_mut(row, 1)[0] = loss;
                terms.host().slice_mut(terms.strides()[0] + row, 1)[0] = counted;
                problem.stats.host().slice_mut(2 * row, 2).copy_from_slice(&stats);
            }
        },
    );
}

pub(super) fn backward<C: Real>(problem: &Problem, row_scale: &Tensor, out: &Tensor) {
    let CrossEntropy { smoothing, z_loss, .. } = problem.loss;
    let row_scale = row_scale.host().slice::<C>(0, 1)[0];
    let stats = problem.stats.host().slice::<C>(0, 2 * problem.rows());
    for_rows::<C>(
        problem,
        #[inline(always)]
        |row, target, values| {
            if let Some(target) = target {
                let max = stats[2 * row];
                let inverse = stats[2 * row + 1];
                let z_loss_factor = C::of(2.0 * z_loss) * (max - inverse.ln());
                math::exponentiate(values, max);
                math::scale(values, inverse * (C::one() + z_loss_factor));
                values[target] -= C::of(1.0 - smoothing);
                let even = C::of(smoothing / problem.classes() as f64);
                values.iter_mut().for_each(|x| *x = (*x - even) * row_scale);
            } else {
                values.fill(C::zero());
            }
            // SAFETY: each task has its own rows.
            unsafe { out.host().write(row * out.strides()[0], values) };
        },
    );
}
