//! The kernels of a step, and the state that they keep on the device, so that the host need not
//! wait between the overflow check and the update. `kernels/optimizer.cu` mirrors the types.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::stats::StatsBuffers;
use super::{cpu, cuda};
use crate::tensor::launch::Kernel;
use crate::tensor::random::RoundingRng;
use crate::tensor::round::{Round, Rounder};
use crate::{DType, Format, Result, Rounding, Tensor, ranks};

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
    pub carry: Option<Tensor>,
    /// Of the weight and of the moments. Neither is scaled.
    pub roundings: [Rounding; 2],
    pub decay: f32,
    /// Updates in which this parameter had no gradient, which Adam's corrections leave out.
    pub missed: u32,
    /// How many chunks the entries before this one have.
    pub first_chunk: usize,
}

impl Entry {
    /// An entry of which only the gradient may be read.
    pub fn of(grad: Tensor) -> Self {
        Self {
            weight: grad.clone(),
            copy: None,
            moments: grad.clone(),
            grad,
            carry: None,
            roundings: [Format::FP32.into(); 2],
            decay: 0.0,
            missed: 0,
            first_chunk: 0,
        }
    }

    pub fn end_chunk(&self) -> usize {
        self.first_chunk + self.weight.len().div_ceil(CHUNK)
    }
}

/// The numbers of the chunks of consecutive entries.
pub(super) fn chunks(entries: &[Entry]) -> Range<usize> {
    entries.first().map_or(0, |entry| entry.first_chunk)..entries.last().map_or(0, Entry::end_chunk)
}

/// Takes the norm of all gradients, and leaves in `state` whether and how to update. Where the entries
/// are pieces, every rank sums the squares of all, and so decides alike.
pub(super) fn decide(
    entries: &[Entry],
    settings: &Settings,
    state: &Tensor,
    loss: &Tensor,
    are_pieces: bool,
) -> Result<()> {
    let squares = &Tensor::empty(&[chunks(entries).len()], DType::F32, state.device())?;
    let grads: Vec<_> = entries.iter().map(|entry| &entry.grad).collect();
    let flops = grads.iter().map(|grad| 3 * grad.len()).sum();
    Kernel { name: "grad_squares", inputs: &grads, outputs: &[squares], flops }.launch(
        || cpu::squares(entries, state, squares),
        |gpu| cuda::squares(gpu, entries, state, squares),
    )?;
    let squares =
        &if are_pieces { ranks::all_gather(squares)?.dense(DType::F32)? } else { squares.clone() };
    Kernel { name: "decide_step", inputs: &[squares], outputs: &[state], flops: squares.len() }
        .launch(
            || cpu::decide(settings, squares, loss, state),
            |gpu| cuda::decide(gpu, settings, squares, loss, state),
        )
}

/// An update takes this many draws: for the weights, and for each moment.
pub(super) const DRAWS: u64 = 3;

/// The update of some entries by one rule, unless `state` says to skip.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub entries: &'a [Entry],
    pub rule: &'a Fused,
    pub state: &'a Tensor,
    pub rate: &'a Tensor,
    /// Those of update 0. The count is on the device, so that a graph draws anew.
    pub dice: RoundingRng,
    pub books: &'a StatsBuffers,
}

impl Job<'_> {
    /// Of the weights and of the moments.
    pub fn rounders(&self) -> [Rounder; 2] {
        [0, 1]
            .map(|i| Round::with(self.entries[0].roundings[i], self.dice.after(i as u64)).rounder())
    }

    pub fn run(self) -> Result<()> {
        let mut alike = self.entries.chunk_by(|a, b| a.roundings == b.roundings);
        alike.try_for_each(|entries| Self { entries, ..self }.launch())
    }

    fn launch(self) -> Result<()> {
        let entries = self.entries.iter();
        let updated =
            entries.clone().flat_map(|x| [&x.weight, &x.moments].into_iter().chain(&x.carry));
        let inputs: &Vec<_> = &updated.clone().chain(entries.clone().map(|x| &x.grad)).collect();
        let outputs: &Vec<_> = &updated.chain(entries.clone().flat_map(|x| &x.copy)).collect();
        let (name, per_element) = if self.rule.moments == 2 { ("adamw", 15) } else { ("sgd", 8) };
        let flops = entries.map(|entry| per_element * entry.grad.len()).sum();
        Kernel { name, inputs, outputs, flops }
            .launch(|| cpu::update(&self), |gpu| cuda::update(gpu, name, &self))
    }
}
