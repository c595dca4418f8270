use super::Rows;
use crate::Tensor;
use crate::device::math::{self, Real};
use crate::device::simd::vectorized;
use crate::device::{parallel_ranges, scratch};

/// Calls `each` with a row's number, and its target and a copy of its logits if it counts.
#[inline(always)]
fn for_rows<C: Real>(job: &Rows, each: impl Fn(usize, Option<usize>, &mut [C]) + Sync) {
    let targets = job.targets.host().slice::<i64>(0, job.rows());
    parallel_ranges(job.rows(), job.classes(), |rows| {
        scratch([job.classes()], |[logits]: [&mut [C]; 1]| {
            for row in rows {
                let target = usize::try_from(targets[row]).ok();
                if target.is_some() {
                    job.logits.host().read(row * job.logits.strides()[0], logits);
                }
                vectorized(
                    #[inline(always)]
                    || each(row, target, logits),
                );
            }
        });
    });
}

pub(super) fn forward<C: Real>(job: &Rows, terms: &Tensor) {
    for_rows::<C>(
        job,
        #[inline(always)]
        |row, target, logits| {
            let (mut loss, mut counted, mut stats) = (C::zero(), C::zero(), [C::zero(); 2]);
            if let Some(target) = target {
                let (mut chosen, most) = (logits[target], math::max(logits));
                if job.loss.smoothing > 0.0 {
                    let mean = math::sum(logits) / C::of(job.classes());
                    chosen =
                        chosen * C::of(1.0 - job.loss.smoothing) + mean * C::of(job.loss.smoothing);
                }
                math::exponentiate(logits, most);
                let sum = math::sum(logits);
                (loss, counted, stats) = (most - chosen + sum.ln(), C::one(), [most, sum.recip()]);
                if job.loss.z_loss > 0.0 {
                    loss += C::of(job.loss.z_loss) * (most + sum.ln()).powi(2);
                }
            }
            // SAFETY: each task has its own rows of both outputs.
            unsafe {
                terms.host().slice_mut(row, 1)[0] = loss;
                terms.host().slice_mut(terms.strides()[0] + row, 1)[0] = counted;
                job.stats.host().slice_mut(2 * row, 2).copy_from_slice(&stats);
            }
        },
    );
}

pub(super) fn backward<C: Real>(job: &Rows, share: &Tensor, out: &Tensor) {
    let (share, stats) =
        (share.host().slice::<C>(0, 1)[0], job.stats.host().slice::<C>(0, 2 * job.rows()));
    for_rows::<C>(
        job,
        #[inline(always)]
        |row, target, values| {
            if let Some(target) = target {
                let (most, inverse) = (stats[2 * row], stats[2 * row + 1]);
                let push = C::of(2.0 * job.loss.z_loss) * (most - inverse.ln());
                math::exponentiate(values, most);
                math::scale(values, inverse * (C::one() + push));
                values[target] -= C::of(1.0 - job.loss.smoothing);
                let even = C::of(job.loss.smoothing / job.classes() as f64);
                values.iter_mut().for_each(|x| *x = (*x - even) * share);
            } else {
                values.fill(C::zero());
            }
            // SAFETY: each task has its own rows.
            unsafe { out.host().write(row * out.strides()[0], values) };
        },
    );
}
