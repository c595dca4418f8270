use super::step::{CHUNK, DRAWS, Entry, Fused, Job, Settings, State, chunks};
use crate::device::simd::vectorized;
use crate::device::{math, parallel, scratch};
use crate::tensor::round::Rounder;
use crate::{DType, Tensor};

fn read(state: &Tensor) -> State {
    bytemuck::cast_slice(state.host().slice::<f32>(0, state.len()))[0]
}

/// Calls `task` with each chunk's number, entry, offset and gradients, and buffers as long.
fn each_chunk<const N: usize>(
    entries: &[Entry],
    task: impl Fn(usize, &Entry, usize, &[f32], [&mut [f32]; N]) + Sync,
) {
    let chunks = chunks(entries);
    parallel(chunks.len(), |i| {
        let chunk = chunks.start + i;
        let entry = &entries[entries.partition_point(|entry| entry.end_chunk() <= chunk)];
        let at = (chunk - entry.first_chunk) * CHUNK;
        let grad = entry.grad.host().slice(at, CHUNK.min(entry.grad.len() - at));
        scratch([grad.len(); N], |buffers| {
            vectorized(
                #[inline(always)]
                || task(chunk, entry, at, grad, buffers),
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
        |chunk, _, _, grad, [unscaled]| {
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

pub(super) fn update(job: &Job) {
    let (s, rate) = (read(job.state), job.rate.host().slice::<f32>(0, 1)[0]);
    if s.skipped != 0 {
        return;
    }
    let [of_weights, of_moments] = job.rounders().map(|x| x.after(DRAWS * u64::from(s.updates)));
    each_chunk(
        job.entries,
        #[inline(always)]
        |chunk, entry, at, grad, [weights, deltas, first, second]| {
            let (host, count) = (entry.moments.host(), job.rule.moments as usize);
            let in_place = entry.moments.dtype() == DType::F32;
            let mut moments = [first, second];
            for (i, moment) in moments.iter_mut().enumerate().take(count) {
                if in_place {
                    // SAFETY: each task has its own chunk of tensors that nothing else refers to.
                    *moment = unsafe { host.slice_mut(i * entry.grad.len() + at, grad.len()) };
                } else {
                    host.read(i * entry.grad.len() + at, moment);
                }
            }
            entry.weight.host().read(at, weights);
            intend((job.rule, entry, s, rate), [weights, grad], &mut moments, deltas);
            for (i, moment) in moments.iter_mut().enumerate().take(count) {
                if !entry.roundings[1].is_exact() {
                    of_moments.after(i as u64).round(chunk * CHUNK, moment);
                }
                if !in_place {
                    // SAFETY: as above.
                    unsafe { host.write(i * entry.grad.len() + at, moment) };
                }
            }
            if entry.roundings[0].is_exact() && entry.carry.is_none() && job.books.totals.is_none()
            {
                math::add(weights, deltas);
            } else {
                add_rounded(job, (chunk, entry, at), &of_weights, weights, deltas);
            }
            for tensor in entry.copy.iter().chain([&entry.weight]) {
                // SAFETY: as above.
                unsafe { tensor.host().write(at, weights) };
            }
        },
    );
}

/// Moves the moments, and fills `deltas` with the update that the rule asks for.
#[inline(always)]
fn intend(
    (rule, entry, s, rate): (&Fused, &Entry, State, f32),
    [weights, grad]: [&[f32]; 2],
    [first, second]: &mut [&mut [f32]; 2],
    deltas: &mut [f32],
) {
    let (Fused { moments, betas, gaps, epsilon }, decay) = (*rule, entry.decay);
    let grad = grad.iter().map(|grad| grad / s.used_scale * s.factor);
    let elements = deltas.iter_mut().zip(weights.iter().zip(grad));
    match moments {
        0 => {
            for (delta, (w, g)) in elements {
                *delta = -rate * (g + decay * w);
            }
        }
        1 => {
            for ((delta, (w, g)), m) in elements.zip(first.iter_mut()) {
                *m = betas[0] * *m + (g + decay * w);
                *delta = -rate * *m;
            }
        }
        _ => {
            // 1 − βⁿ, without the cancellation of forming the power first.
            let count = (s.updates - entry.missed) as f32;
            let corrections = gaps.map(|gap| -(count * (-gap).ln_1p()).exp_m1());
            let (step, correct) = (rate / corrections[0], corrections[1].recip());
            for ((delta, (w, g)), (m, v)) in elements.zip(first.iter_mut().zip(second.iter_mut())) {
                let (first, second) =
                    (betas[0] * *m + gaps[0] * g, betas[1] * *v + gaps[1] * g * g);
                let descent = step * first / ((second * correct).sqrt() + epsilon);
                (*m, *v, *delta) = (first, second, -(rate * decay * w + descent));
            }
        }
    }
}

/// Adds `deltas` to `weights` as the recipe rounds them, and keeps the books.
#[inline(always)]
fn add_rounded(
    job: &Job,
    (chunk, entry, at): (usize, &Entry, usize),
    rounder: &Rounder,
    weights: &mut [f32],
    deltas: &[f32],
) {
    // Few enough to stay in the nearest cache.
    const RUN: usize = 512;
    let mut moved = [0.0; 2];
    for (run, (weights, deltas)) in weights.chunks_mut(RUN).zip(deltas.chunks(RUN)).enumerate() {
        let (len, at, place) = (weights.len(), at + run * RUN, chunk * CHUNK + run * RUN);
        let mut buffers = [[0.0; RUN]; 3];
        let [carry, new, achieved] = buffers.each_mut().map(|buffer| &mut buffer[..len]);
        entry.carry.iter().for_each(|stored| stored.host().read(at, carry));
        for i in 0..len {
            new[i] = weights[i] + (deltas[i] + carry[i]);
        }
        if !entry.roundings[0].is_exact() {
            rounder.round(place, new);
        }
        for i in 0..len {
            (achieved[i], weights[i]) = (new[i] - weights[i], new[i]);
        }
        if let Some(stored) = &entry.carry {
            for i in 0..len {
                let left = rounder.lattice.round((deltas[i] + carry[i]) - achieved[i], None);
                (achieved[i], carry[i]) = (achieved[i] + (left - carry[i]), left);
            }
            // SAFETY: each task has its own chunk of every output.
            unsafe { stored.host().write(at, carry) };
        }
        if job.books.totals.is_some() {
            let along = |delta: f32, achieved: f32| if delta < 0.0 { -achieved } else { achieved };
            moved[0] += math::fold(deltas, deltas, 0.0, |delta, _| delta.abs(), |a, b| a + b);
            moved[1] += math::fold(deltas, achieved, 0.0, along, |a, b| a + b);
        }
        for (tensor, values) in job.books.changes.iter().flatten().zip([deltas, achieved]) {
            // SAFETY: as above.
            unsafe { tensor.host().write(place, values) };
        }
    }
    if let Some(totals) = &job.books.totals {
        // SAFETY: as above.
        unsafe { totals.host().write(2 * chunk, &moved) };
    }
}
