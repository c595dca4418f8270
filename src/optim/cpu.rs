use super::step::{CHUNK, Entry, Job, State};
use crate::Tensor;
use crate::device::math;
use crate::device::simd::vectorized;
use crate::device::{parallel, scratch};

fn state(job: &Job) -> State {
    bytemuck::cast_slice(job.state.host().slice::<f32>(0, job.state.len()))[0]
}

/// Calls `task` with each chunk's number, entry, offset and gradients, and a buffer as long.
fn each_chunk(job: &Job, task: impl Fn(usize, &Entry, usize, &[f32], &mut [f32]) + Sync) {
    parallel(job.entries.last().map_or(0, Entry::end_chunk), |chunk| {
        let entry = &job.entries[job.entries.partition_point(|entry| entry.end_chunk() <= chunk)];
        let at = (chunk - entry.first_chunk) * CHUNK;
        let grad = entry.grad.host().slice(at, CHUNK.min(entry.grad.len() - at));
        scratch([grad.len()], |[buffer]| {
            vectorized(
                #[inline(always)]
                || task(chunk, entry, at, grad, buffer),
            );
        });
    });
}

/// Gradients are unscaled before they are squared, so that no scale overflows the squares.
pub(super) fn squares(job: &Job, out: &Tensor) {
    let divisor = state(job).loss_scale * job.settings.batches;
    each_chunk(
        job,
        #[inline(always)]
        |chunk, _, _, grad, unscaled| {
            unscaled.iter_mut().zip(grad).for_each(|(unscaled, grad)| *unscaled = grad / divisor);
            // SAFETY: each task has its own element.
            unsafe { out.host().slice_mut(chunk, 1)[0] = math::dot(unscaled, unscaled) };
        },
    );
}

pub(super) fn decide(job: &Job, squares: &Tensor) {
    let squares = math::sum(squares.host().slice(0, squares.len()));
    let [loss, rate] = [job.loss, job.rate].map(|number| number.host().slice(0, 1)[0]);
    let mut state = state(job);
    state.decide(&job.settings, squares, loss, rate);
    // SAFETY: only the optimizer refers to its state.
    unsafe { job.state.host().write::<f32>(0, bytemuck::cast_slice(&[state])) };
}

pub(super) fn update(job: &Job) {
    let (s, rate) = (state(job), job.rate.host().slice::<f32>(0, 1)[0]);
    if s.skipped != 0 {
        return;
    }
    each_chunk(
        job,
        #[inline(always)]
        |_, entry, at, grad, weights| {
            let (s, settings, shrink) = (s, job.settings, 1.0 - rate * entry.decay);
            // SAFETY: each task has its own chunk of tensors that nothing else refers to.
            let moment =
                |first| unsafe { entry.moments.host().slice_mut::<f32>(first + at, grad.len()) };
            entry.weight.host().read(at, weights);
            let moments = moment(0).iter_mut().zip(moment(entry.grad.len()));
            for ((w, grad), (m, v)) in weights.iter_mut().zip(grad).zip(moments) {
                let g = grad / s.divisor * s.clip_factor;
                let first = settings.betas[0] * *m + settings.gaps[0] * g;
                let second = settings.betas[1] * *v + settings.gaps[1] * g * g;
                let spread = (second * s.second_correction).sqrt() + settings.epsilon;
                (*m, *v, *w) = (first, second, *w * shrink - s.step_size * first / spread);
            }
            for tensor in entry.copy.iter().chain([&entry.weight]) {
                // SAFETY: as above.
                unsafe { tensor.host().write(at, weights) };
            }
        },
    );
}
