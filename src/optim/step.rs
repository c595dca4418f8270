//! The kernels of a step, and the state that they keep on the device, so that the host need not
//! wait between the overflow check and the update. `kernels/optimizer.cu` mirrors the types.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{cpu, cuda};
use crate::tensor::launch::Kernel;
use crate::{DType, Result, Tensor};

/// Elements in one task or block. Each chunk's squares are summed first, and then the chunks.
pub(super) const CHUNK: usize = 8192;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct State {
    pub loss_scale: f32,
    /// Since the scale last changed.
    pub clean_steps: u32,
    pub updates: u32,
    // The rest is about the latest step.
    pub skipped: u32,
    pub loss: f32,
    pub grad_norm: f32,
    /// A true, clipped gradient is a summed one ÷ the scale that was used × this factor. The two
    /// stay apart, since their quotient could leave FP32's range.
    pub used_scale: f32,
    pub factor: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Settings {
    pub clip: f32,
    /// The summed weights of the micro-batches.
    pub batches: f32,
    /// 0 for a static scale.
    pub growth_interval: u32,
    pub least_scale: f32,
    pub greatest_scale: f32,
}

/// A built-in rule.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Fused {
    /// 2 for AdamW, and 1 or 0 for SGD with or without momentum.
    pub moments: u32,
    pub betas: [f32; 2],
    /// 1 − β, which FP32 would lose digits of.
    pub gaps: [f32; 2],
    pub epsilon: f32,
}

impl State {
    /// Decides, from the squared norm, whether and how to update, and adjusts the loss scale.
    pub fn decide(&mut self, settings: &Settings, squares: f32, loss: f32) {
        self.loss = loss / settings.batches;
        self.grad_norm = squares.sqrt() / settings.batches;
        self.used_scale = self.loss_scale;
        let clipped = settings.clip > 0.0 && self.grad_norm > settings.clip;
        self.factor = if clipped { settings.clip / self.grad_norm } else { 1.0 } / settings.batches;
        let skipped = !self.grad_norm.is_finite();
        self.skipped = skipped.into();
        self.updates += u32::from(!skipped);
        self.clean_steps = if skipped { 0 } else { self.clean_steps + 1 };
        if settings.growth_interval != 0 && skipped {
            self.loss_scale = settings.least_scale.max(self.loss_scale / 2.0);
        } else if settings.growth_interval != 0 && self.clean_steps == settings.growth_interval {
            self.loss_scale = settings.greatest_scale.min(self.loss_scale * 2.0);
            self.clean_steps = 0;
        }
    }
}

/// A parameter's contiguous tensors. Nothing else refers to those that the update writes.
pub(super) struct Entry {
    pub weight: Tensor,
    /// The weight's 16-bit copy, if it has one.
    pub copy: Option<Tensor>,
    pub grad: Tensor,
    /// `[moments, len]`.
    pub moments: Tensor,
    pub decay: f32,
    /// Updates in which this parameter had no gradient, which Adam's corrections leave out.
    pub missed: u32,
    /// How many chunks the entries before this one have.
    pub first_chunk: usize,
}

impl Entry {
    pub fn end_chunk(&self) -> usize {
        self.first_chunk + self.weight.len().div_ceil(CHUNK)
    }
}

/// The numbers of the chunks of consecutive entries.
pub(super) fn chunks(entries: &[Entry]) -> Range<usize> {
    entries.first().map_or(0, |entry| entry.first_chunk)..entries.last().map_or(0, Entry::end_chunk)
}

/// Takes the norm of all gradients, and leaves in `state` whether and how to update.
pub(super) fn decide(
    entries: &[Entry],
    settings: &Settings,
    state: &Tensor,
    loss: &Tensor,
) -> Result<()> {
    let squares = &Tensor::empty(&[chunks(entries).len()], DType::F32, state.device())?;
    let grads: Vec<_> = entries.iter().map(|entry| &entry.grad).collect();
    let flops = grads.iter().map(|grad| 3 * grad.len()).sum();
    Kernel { name: "grad_squares", inputs: &grads, outputs: &[squares], flops }.launch(
        || cpu::squares(entries, state, squares),
        |gpu| cuda::squares(gpu, entries, state, squares),
    )?;
    Kernel { name: "decide_step", inputs: &[squares], outputs: &[state], flops: squares.len() }
        .launch(
            || cpu::decide(settings, squares, loss, state),
            |gpu| cuda::decide(gpu, settings, squares, loss, state),
        )
}

/// Updates one group's entries at the learning rate in `rate`, unless `state` says to skip.
pub(super) fn update(entries: &[Entry], rule: &Fused, state: &Tensor, rate: &Tensor) -> Result<()> {
    let updated = entries.iter().flat_map(|entry| [&entry.weight, &entry.moments]);
    let inputs: &Vec<_> = &updated.clone().chain(entries.iter().map(|entry| &entry.grad)).collect();
    let outputs: &Vec<_> = &updated.chain(entries.iter().flat_map(|entry| &entry.copy)).collect();
    let (name, per_element) = if rule.moments == 2 { ("adamw", 15) } else { ("sgd", 8) };
    let flops = entries.iter().map(|entry| per_element * entry.grad.len()).sum();
    Kernel { name, inputs, outputs, flops }.launch(
        || cpu::update(entries, rule, state, rate),
        |gpu| cuda::update(gpu, name, entries, rule, state, rate),
    )
}
