use super::step::{CHUNK, Entry, Fused, Settings, State, chunks};
use crate::Tensor;
use crate::device::simd::vectorized;
use crate::device::{math, parallel, scratch};

fn read(state: &Tensor) -> State {
    bytemuck::cast_slice(state.host().slice::<f32>(0, state.len()))[0]
}

/// Calls `task` with each chunk's number, entry, offset and gradients, and a buffer as long.
fn each_chunk(entries: &[Entry], task: impl Fn(usize, &Entry, usize, &[f32], &mut [f32]) + Sync) {
    let chunks = chunks(entries);
    parallel(chunks.len(), |i| {
        let chunk = chunks.start + i;
        let entry = &entries[entries.partition_point(|entry| entry.end_chunk() <= chunk)];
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
pub(super) fn squares(entries: &[Entry], state: &Tensor, out: &Tensor) {
    let scale = read(state).loss_scale;
    each_chunk(
        entries,
        #[inline(always)]
        |chunk, _, _, grad, unscaled| {
            unscaled.iter_mut().zip(grad).for_each(|(unscaled, grad)| *unscaled = grad / scale);
            // SAFETY: each task has its own element.
            unsafe { out.host().slice_mut(chunk, 1)[0] = math::dot(unscaled, unscaled) };
        },
    );
}

pub(super) fn decide(settings: &Settings, squares: &Tensor, loss: &Tensor, state: &Tensor) {
    let mut decided = read(state);
    decided.decide(
        settings,
        math::sum(squares.host().slice(0, squares.len())),
        loss.host().slice(0, 1)[0],
    );
    // SAFETY: only the optimizer refers to its state.
    unsafe { state.host().write::<f32>(0, bytemuck::cast_slice(&[decided])) };
}

pub(super) fn update(entries: &[Entry], rule: &Fused, state: &Tensor, rate: &Tensor) {
    let (s, rate) = (read(state), rate.host().slice::<f32>(0, 1)[0]);
    if s.skipped != 0 {
        return;
    }
    each_chunk(
        entries,
        #[inline(always)]
        |_, entry, at, grad, weights| {
            let (s, Fused { moments, betas, gaps, epsilon }, decay) = (s, *rule, entry.decay);
            // SAFETY: each task has its own chunk of tensors that nothing else refers to.
            let moment = |i| unsafe {
                entry.moments.host().slice_mut::<f32>(i * entry.grad.len() + at, grad.len())
            };
            entry.weight.host().read(at, weights);
            let pairs =
                weights.iter_mut().zip(grad.iter().map(|grad| grad / s.used_scale * s.factor));
            match moments {
                0 => pairs.for_each(|(w, g)| *w -= rate * (g + decay * *w)),
                1 => {
                    for ((w, g), m) in pairs.zip(moment(0)) {
                        *m = betas[0] * *m + (g + decay * *w);
                        *w -= rate * *m;
                    }
                }
                _ => {
                    // 1 − βⁿ, without the cancellation of forming the power first.
                    let count = (s.updates - entry.missed) as f32;
                    let corrections = gaps.map(|gap| -(count * (-gap).ln_1p()).exp_m1());
                    let (step, shrink) = (rate / corrections[0], 1.0 - rate * decay);
                    let correct = corrections[1].recip();
                    for ((w, g), (m, v)) in pairs.zip(moment(0).iter_mut().zip(moment(1))) {
                        let (first, second) =
                            (betas[0] * *m + gaps[0] * g, betas[1] * *v + gaps[1] * g * g);
                        (*m, *v, *w) = (
                            first,
                            second,
                            *w * shrink - step * first / ((second * correct).sqrt() + epsilon),
                        );
                    }
                }
            }
            for tensor in entry.copy.iter().chain([&entry.weight]) {
                // SAFETY: as above.
                unsafe { tensor.host().write(at, weights) };
            }
        },
    );
}
