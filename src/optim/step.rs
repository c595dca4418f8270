//! The kernels of a step, and the state that they keep on the device, so that the host need not
//! wait between the overflow check and the update. `kernels/adamw.cu` mirrors the types.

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
    /// What turns summed, scaled gradients into true ones.
    pub divisor: f32,
    pub clip_factor: f32,
    /// The rate with the first moment's bias correction.
    pub step_size: f32,
    pub second_correction: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Settings {
    pub betas: [f32; 2],
    /// 1 − β, which FP32 would lose digits of.
    pub gaps: [f32; 2],
    pub epsilon: f32,
    pub clip: f32,
    /// The summed weights of the micro-batches.
    pub batches: f32,
    /// 0 for a static scale.
    pub growth_interval: u32,
    pub least_scale: f32,
    pub greatest_scale: f32,
}

impl State {
    /// Decides, from the squared norm, whether and how to update, and adjusts the loss scale.
    pub fn decide(&mut self, settings: &Settings, squares: f32, loss: f32, rate: f32) {
        self.loss = loss / settings.batches;
        self.grad_norm = squares.sqrt();
        self.divisor = self.loss_scale * settings.batches;
        let skipped = !self.grad_norm.is_finite();
        self.skipped = skipped.into();
        self.clean_steps = if skipped { 0 } else { self.clean_steps + 1 };
        if !skipped {
            self.updates += 1;
            let clipped = settings.clip > 0.0 && self.grad_norm > settings.clip;
            self.clip_factor = if clipped { settings.clip / self.grad_norm } else { 1.0 };
            // 1 − βⁿ, without the cancellation of forming the power first.
            let corrections =
                settings.gaps.map(|gap| -(self.updates as f32 * (-gap).ln_1p()).exp_m1());
            self.step_size = rate / corrections[0];
            self.second_correction = corrections[1].recip();
        }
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
    /// `[2, len]`.
    pub moments: Tensor,
    pub decay: f32,
    /// How many chunks the entries before this one have.
    pub first_chunk: usize,
}

impl Entry {
    pub fn end_chunk(&self) -> usize {
        self.first_chunk + self.weight.len().div_ceil(CHUNK)
    }
}

/// Everything that a step's kernels touch.
pub(super) struct Job<'a> {
    pub entries: &'a [Entry],
    pub settings: Settings,
    pub state: &'a Tensor,
    pub loss: &'a Tensor,
    pub rate: &'a Tensor,
}

impl Job<'_> {
    /// Runs the step, and reads the state back.
    pub fn run(&self) -> Result<State> {
        let chunks = self.entries.last().map_or(0, Entry::end_chunk);
        let squares = &Tensor::empty(&[chunks], DType::F32, self.state.device())?;
        let grads: Vec<_> = self.entries.iter().map(|entry| &entry.grad).collect();
        let len: usize = grads.iter().map(|grad| grad.len()).sum();
        Kernel { name: "adamw_squares", inputs: &grads, outputs: &[squares], flops: 3 * len }
            .launch(|| cpu::squares(self, squares), |gpu| cuda::squares(gpu, self, squares))?;
        Kernel { name: "adamw_decide", inputs: &[squares], outputs: &[self.state], flops: chunks }
            .launch(|| cpu::decide(self, squares), |gpu| cuda::decide(gpu, self, squares))?;
        let updated = self.entries.iter().flat_map(|entry| [&entry.weight, &entry.moments]);
        let inputs: &Vec<_> = &updated.clone().chain(grads).collect();
        let outputs: &Vec<_> =
            &updated.chain(self.entries.iter().flat_map(|entry| &entry.copy)).collect();
        Kernel { name: "adamw_update", inputs, outputs, flops: 15 * len }
            .launch(|| cpu::update(self), |gpu| cuda::update(gpu, self))?;
        Ok(bytemuck::cast_slice(&self.state.to_vec::<f32>()?)[0])
    }
}
