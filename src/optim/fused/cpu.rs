//! The optimizer's kernels on the CPU. Each task takes one chunk of one parameter.

use super::packing::{COUNTS, Codebook};
use super::{
    CHUNK, DRAWS, Entry, FusedKernel, FusedRule, FusedUpdate, RuleArgs, StatsBuffers, StepSettings,
    StepState, chunks,
};
use crate::device::simd::vectorized;
use crate::device::{math, parallel, scratch};
use crate::tensor::round::Rounder;
use crate::{DType, MomentBits, Tensor};

#[derive(Clone, Copy)]
struct Chunk<'a> {
    /// The chunk's number among all chunks of the step.
    number: usize,
    entry: &'a Entry,
    /// The position of the chunk's first element in its parameter.
    offset: usize,
    grad: &'a [f32],
}

fn read(state: &Tensor) -> StepState {
    bytemuck::cast_slice(state.host().slice::<f32>(0, state.len()))[0]
}

/// Calls `task` in parallel with each chunk, and with `N` scratch buffers of the chunk's length.
fn each_chunk<const N: usize>(entries: &[Entry], task: impl Fn(Chunk, [&mut [f32]; N]) + Sync) {
    let chunks = chunks(entries);
    parallel(chunks.len(), |i| {
        let number = chunks.start + i;
        let entry = &entries[entries.partition_point(|entry| entry.chunks.end <= number)];
        let offset = (number - entry.chunks.start) * CHUNK;
        let grad = entry.grad.host().slice(offset, CHUNK.min(entry.len.saturating_sub(offset)));
        scratch([grad.len(); N], |buffers| {
            vectorized(
                #[inline(always)]
                || task(Chunk { number, entry, offset, grad }, buffers),
            );
        });
    });
}

/// Writes each chunk's sum of squared gradients to `out`. The gradients are unscaled before they
/// are squared, so that no loss scale makes the squares overflow.
pub fn squares(entries: &[Entry], state: &Tensor, out: &Tensor) {
    let scale = read(state).loss_scale;
    each_chunk(
        entries,
        #[inline(always)]
        |chunk, [unscaled]| {
            unscaled.iter_mut().zip(chunk.grad).for_each(|(out, grad)| *out = grad / scale);
            // SAFETY: each task writes its own element.
            unsafe { out.host().slice_mut(chunk.number, 1)[0] = math::dot(unscaled, unscaled) };
        },
    );
}

pub fn decide(settings: &StepSettings, squares: &Tensor, loss: &Tensor, state: &Tensor) {
    let mut decided = read(state);
    decided.decide(
        settings,
        math::sum(squares.host().slice(0, squares.len())),
        loss.host().slice(0, 1)[0],
    );
    // SAFETY: only the optimizer refers to its state.
    unsafe { state.host().write::<f32>(0, bytemuck::cast_slice(&[decided])) };
}

pub fn update(launch: &FusedUpdate) {
    let FusedUpdate { entries, rule, stats, .. } = *launch;
    let state = read(launch.state);
    if state.is_skipped() {
        return;
    }
    let rate = launch.rate.host().slice(0, 1)[0];
    let draws = DRAWS * u64::from(state.updates);
    let weight_rounder = launch.rounder(entries[0].roundings.weight, draws);
    let moments_rounder = launch.rounder(entries[0].roundings.moments, draws + 1);
    let count = rule.args.moments as usize;
    each_chunk(
        entries,
        #[inline(always)]
        |chunk, [weights, deltas, first, second]| {
            let Chunk { number, entry, offset, grad } = chunk;
            let stored = entry.moments.host();
            let in_place = entry.moments.dtype() == DType::F32;
            let mut moments = [first, second];
            for (i, moment) in moments.iter_mut().enumerate().take(count) {
                let start = i * entry.grad.len() + offset;
                if in_place {
                    // SAFETY: each task has its own chunk of a tensor that nothing else refers to.
                    *moment = unsafe { stored.slice_mut(start, grad.len()) };
                } else if let Some(bits) = entry.packing {
                    unpack(chunk, bits, i, moment);
                } else {
                    stored.read(start, moment);
                }
            }
            entry.weight.host().read(offset, weights);
            apply_rule(rule, chunk, state, rate, weights, &mut moments, deltas);
            for (i, moment) in moments.iter_mut().enumerate().take(count) {
                if let Some(bits) = entry.packing {
                    pack(chunk, bits, i, moment, stats);
                    continue;
                }
                if !entry.roundings.moments.is_exact() {
                    moments_rounder.after(i as u64).round(number * CHUNK, moment);
                }
                if !in_place {
                    // SAFETY: each task has its own chunk of a tensor that nothing else refers to.
                    unsafe { stored.write(i * entry.grad.len() + offset, moment) };
                }
            }
            let is_exact = entry.roundings.weight.is_exact() && entry.compensation.is_none();
            if is_exact && stats.totals.is_none() {
                math::add(weights, deltas);
            } else {
                add_rounded(chunk, stats, &weight_rounder, weights, deltas);
            }
            for tensor in entry.copy.iter().chain([&entry.weight]) {
                // SAFETY: each task has its own chunk of a tensor that nothing else refers to.
                unsafe { tensor.host().write(offset, weights) };
            }
        },
    );
}

/// Returns where each of the chunk's records of moment number `moment` starts, with its length.
fn records(chunk: Chunk, bits: MomentBits, moment: usize) -> impl Iterator<Item = (usize, usize)> {
    let [first, count, len] = bits.shape(chunk.entry.moments.shape()[1], chunk.offset);
    (first..).map(move |block| ((block * count + moment) * len, len))
}

/// Fills `values` with the chunk's part of a packed moment.
#[inline(always)]
fn unpack(chunk: Chunk, bits: MomentBits, moment: usize, values: &mut [f32]) {
    let table = Codebook::of(bits, moment);
    let stored = chunk.entry.moments.host();
    for (block, (start, len)) in values.chunks_mut(bits.block()).zip(records(chunk, bits, moment)) {
        table.unpack(stored.slice(start, len), block);
    }
}

/// Stores `values` as the chunk's part of a packed moment, and counts them if `stats` asks for it.
#[inline(always)]
fn pack(chunk: Chunk, bits: MomentBits, moment: usize, values: &[f32], stats: &StatsBuffers) {
    let table = Codebook::of(bits, moment);
    let stored = chunk.entry.moments.host();
    for (block, (start, len)) in values.chunks(bits.block()).zip(records(chunk, bits, moment)) {
        // SAFETY: a chunk is whole blocks, so each task has its own records.
        table.pack(block, unsafe { stored.slice_mut(start, len) });
        if let Some(counts) = &stats.packing {
            let row = 2 * chunk.number + moment;
            // SAFETY: each task has its own rows of the counts.
            table.count(block, unsafe { counts.host().slice_mut(row * COUNTS, COUNTS) });
        }
    }
}

/// Updates the moments, and fills `deltas` with the change of the weights that the rule asks for.
#[inline(always)]
fn apply_rule(
    rule: FusedRule,
    chunk: Chunk,
    state: StepState,
    rate: f32,
    weights: &[f32],
    moments: &mut [&mut [f32]; 2],
    deltas: &mut [f32],
) {
    let RuleArgs { betas, one_minus_betas, epsilon, .. } = rule.args;
    let [first, second] = moments;
    let decay = chunk.entry.decay;
    let grad = chunk.grad.iter().map(|grad| grad / state.used_scale * state.factor);
    let elements = deltas.iter_mut().zip(weights.iter().zip(grad));
    match rule.kernel {
        FusedKernel::Sgd => {
            for (delta, (w, g)) in elements {
                *delta = -rate * (g + decay * w);
            }
        }
        FusedKernel::SgdMomentum => {
            for ((delta, (w, g)), m) in elements.zip(first.iter_mut()) {
                *m = betas[0] * *m + (g + decay * w);
                *delta = -rate * *m;
            }
        }
        FusedKernel::Nesterov => {
            for ((delta, (_, g)), m) in elements.zip(first.iter_mut()) {
                *m = betas[0] * *m + one_minus_betas[0] * g;
                *delta = betas[0] * *m + one_minus_betas[0] * g;
            }
        }
        FusedKernel::Descent => {
            for ((delta, (w, _)), direction) in elements.zip(chunk.grad) {
                *delta = -rate * (direction + decay * w);
            }
        }
        FusedKernel::AdamW => {
            // The bias corrections are 1 − βⁿ. Forming the power first would lose digits to
            // cancellation.
            let count = (state.updates - chunk.entry.missed_updates) as f32;
            let corrections = one_minus_betas.map(|x| -(count * (-x).ln_1p()).exp_m1());
            let step_size = rate / corrections[0];
            let second_correction = corrections[1].recip();
            for ((delta, (w, g)), (m, v)) in elements.zip(first.iter_mut().zip(second.iter_mut())) {
                let new_m = betas[0] * *m + one_minus_betas[0] * g;
                let new_v = betas[1] * *v + one_minus_betas[1] * g * g;
                let descent = step_size * new_m / ((new_v * second_correction).sqrt() + epsilon);
                *delta = -(rate * decay * w + descent);
                *m = new_m;
                *v = new_v;
            }
        }
    }
}

/// Adds `deltas` to `weights` with the recipe's rounding and Kahan summation, and writes the
/// statistics.
#[inline(always)]
fn add_rounded(
    chunk: Chunk,
    stats: &StatsBuffers,
    rounder: &Rounder,
    weights: &mut [f32],
    deltas: &[f32],
) {
    // A tile of this many elements stays in the L1 cache.
    const TILE: usize = 512;
    let entry = chunk.entry;
    let mut asked = 0.0;
    let mut moved = 0.0;
    for (tile, (weights, deltas)) in weights.chunks_mut(TILE).zip(deltas.chunks(TILE)).enumerate() {
        let len = weights.len();
        let in_parameter = chunk.offset + tile * TILE;
        let in_step = chunk.number * CHUNK + tile * TILE;
        let mut buffers = [[0.0; TILE]; 3];
        let [compensation, new, achieved] = buffers.each_mut().map(|buffer| &mut buffer[..len]);
        entry.compensation.iter().for_each(|stored| stored.host().read(in_parameter, compensation));
        for i in 0..len {
            new[i] = weights[i] + (deltas[i] + compensation[i]);
        }
        if !entry.roundings.weight.is_exact() {
            rounder.round(in_step, new);
        }
        for i in 0..len {
            achieved[i] = new[i] - weights[i];
            weights[i] = new[i];
        }
        if let Some(stored) = &entry.compensation {
            for i in 0..len {
                let lost = (deltas[i] + compensation[i]) - achieved[i];
                let remainder = rounder.params.round(lost, None);
                achieved[i] += remainder - compensation[i];
                compensation[i] = remainder;
            }
            // SAFETY: each task has its own chunk of every output.
            unsafe { stored.host().write(in_parameter, compensation) };
        }
        if stats.totals.is_some() {
            let along = |delta: f32, achieved: f32| if delta < 0.0 { -achieved } else { achieved };
            asked += math::fold(deltas, deltas, 0.0, |delta, _| delta.abs(), |a, b| a + b);
            moved += math::fold(deltas, achieved, 0.0, along, |a, b| a + b);
        }
        for (tensor, values) in stats.intended.iter().chain(&stats.achieved).zip([deltas, achieved])
        {
            // SAFETY: each task has its own chunk of every output.
            unsafe { tensor.host().write(in_step, values) };
        }
    }
    if let Some(totals) = &stats.totals {
        // SAFETY: each task has its own row of the totals.
        unsafe { totals.host().write(2 * chunk.number, &[asked, moved]) };
    }
}
