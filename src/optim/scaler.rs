//! Loss scaling, and the decision to clip or skip a step.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::fused::{Entry, StepSettings, StepState, chunks, cpu, cuda};
use super::rules::positive;
use crate::tensor::launch::Kernel;
use crate::{DType, Device, Error, LossScale, Result, Tensor, ranks};

/// After this many skipped steps in a row, training has failed. A dynamic scale needs fewer skips
/// to fall from its ceiling to its floor.
pub const MAX_SKIPS: u32 = 50;

/// The loss scale and the count of updates. Like PyTorch's `GradScaler`, it skips a step whose
/// gradients are not finite. It also clips, because both decisions follow from one norm.
///
/// The kernels keep the current [`StepState`] on the device, and the host reads it once per step.
#[derive(Default)]
pub struct GradScaler {
    /// The loss scale that the recipe asks for.
    default: Option<LossScale>,
    /// The loss scale that the user has set, which takes precedence.
    overridden: Option<LossScale>,
    /// The state on the device. It is made from [`Self::latest`] when the scale is first needed.
    on_device: OnceLock<Tensor>,
    /// The state as the latest step read it back.
    on_host: Option<StepState>,
    skips_in_a_row: u32,
}

/// The scaler's keys in a checkpoint.
#[derive(Serialize, Deserialize)]
pub struct SavedScaler {
    /// The format stores the loss scale, the steps since it changed and the updates as one array.
    /// It is `None` before the first step.
    counts: Option<(f32, u32, u32)>,
    skips_in_a_row: u32,
}

impl GradScaler {
    pub fn set_default(&mut self, mode: Option<LossScale>) {
        self.default = mode;
    }

    pub fn set_override(&mut self, mode: LossScale) {
        self.overridden = Some(mode);
    }

    /// The kind of loss scaling that is in use, if any.
    pub fn mode(&self) -> Option<LossScale> {
        self.overridden.or(self.default)
    }

    fn initial_scale(&self) -> f64 {
        match self.mode() {
            Some(LossScale::Dynamic) => 65536.0,
            Some(LossScale::Static(scale)) => scale,
            None => 1.0,
        }
    }

    /// The state that the latest step left, or the initial state. This does not wait for the
    /// device.
    pub fn latest(&self) -> StepState {
        let loss_scale = self.initial_scale() as f32;
        self.on_host.unwrap_or(StepState { loss_scale, ..Default::default() })
    }

    /// Fails if the scale is out of range, or if too many steps in a row were skipped.
    pub fn check(&self) -> Result<()> {
        positive("the loss scale", self.initial_scale())?;
        if self.skips_in_a_row < MAX_SKIPS {
            return Ok(());
        }
        let StepState { updates, loss_scale, .. } = self.latest();
        let cure = match (updates, self.mode()) {
            // Before the first update, the learning rate cannot be the cause.
            (0, Some(LossScale::Static(scale))) if scale > 1.0 => "lower the loss scale",
            (0, Some(LossScale::Dynamic)) => {
                "the scale is at its floor; use bf16, and check the data"
            }
            (0, _) => "use a format of more range, and check the data",
            (_, Some(LossScale::Static(_))) => "lower the loss scale or the learning rate",
            (_, Some(LossScale::Dynamic)) => {
                "the scale is at its floor; lower the learning rate, or use bf16"
            }
            (_, None) => "lower the learning rate, and check the data",
        };
        Err(Error::Diverged(format!(
            "{MAX_SKIPS} steps in a row had a non-finite gradient, the last at a loss scale of \
             {loss_scale}: {cure}"
        )))
    }

    /// Whether the latest loss was not finite, or too many steps in a row were skipped.
    pub fn has_diverged(&self) -> bool {
        !self.latest().loss.is_finite() || self.skips_in_a_row >= MAX_SKIPS
    }

    /// Returns the loss scale as a view of the state on the device. The first call puts the state
    /// on the device that `device` returns.
    pub fn scale(&self, device: impl FnOnce() -> Result<Device>) -> Result<Tensor> {
        if self.on_device.get().is_none() {
            let words: [f32; size_of::<StepState>() / 4] = bytemuck::cast(self.latest());
            _ = self.on_device.set(Tensor::from_slice(&words, &[words.len()], device()?)?);
        }
        Ok(self.state().view(self.state().layout.narrow(0, 0, 1)))
    }

    /// The [`StepState`] on the device, for the kernels of a step.
    pub fn state(&self) -> &Tensor {
        self.on_device.get().expect("a backward pass has asked for the scale")
    }

    pub fn state_if_made(&self) -> Option<&Tensor> {
        self.on_device.get()
    }

    pub fn state_address(&self) -> Option<u64> {
        self.on_device.get().map(Tensor::address)
    }

    /// Queues the kernels that take the gradients' norm, decide whether to skip and how much to
    /// clip, and adjust the scale. `loss` is a weighted sum, and `weight` is the sum of its
    /// weights.
    pub fn decide(
        &self,
        entries: &[Entry],
        loss: &Tensor,
        weight: f64,
        clip_norm: f64,
        is_sharded: bool,
    ) -> Result<()> {
        let state = self.state();
        let squares = &Tensor::empty(&[chunks(entries).len()], DType::F32, state.device())?;
        let grads = Vec::from_iter(entries.iter().map(|entry| &entry.grad));
        let flops = grads.iter().map(|grad| 3 * grad.len()).sum();
        Kernel { name: "grad_squares", inputs: &grads, outputs: &[squares], flops }.launch(
            || cpu::squares(entries, state, squares),
            |gpu| cuda::squares(gpu, entries, state, squares),
        )?;
        // If the gradients are shards, every rank sums the squares of all ranks, so that all decide
        // alike.
        let squares =
            if is_sharded { &ranks::all_gather(squares)?.dense(DType::F32)? } else { squares };
        let settings = &StepSettings {
            clip_norm: clip_norm as f32,
            total_weight: weight as f32,
            growth_interval: if self.mode() == Some(LossScale::Dynamic) { 2000 } else { 0 },
            min_scale: 2f32.powi(-14),
            max_scale: 2f32.powi(24),
        };
        Kernel { name: "decide_step", inputs: &[squares], outputs: &[state], flops: squares.len() }
            .launch(
                || cpu::decide(settings, squares, loss, state),
                |gpu| cuda::decide(gpu, settings, squares, loss, state),
            )
    }

    /// Waits for the device, and returns the decision that it has made.
    pub fn read_decision(&self) -> Result<StepState> {
        Ok(bytemuck::cast_slice(&self.state().to_vec::<f32>()?)[0])
    }

    /// Discards the state on the device after a failed step. It is made again from the host's copy.
    pub fn undo_decision(&mut self) {
        self.on_device.take();
    }

    /// Reads the decision back at the end of a step, and makes it the latest state.
    pub fn update(&mut self) -> Result<StepState> {
        let decision = self.read_decision()?;
        self.on_host = Some(decision);
        self.skips_in_a_row = if decision.is_skipped() { self.skips_in_a_row + 1 } else { 0 };
        Ok(decision)
    }

    pub fn save(&self) -> SavedScaler {
        let counts = self.on_host.map(|x| (x.loss_scale, x.clean_steps, x.updates));
        SavedScaler { counts, skips_in_a_row: self.skips_in_a_row }
    }

    pub fn restore(&mut self, saved: SavedScaler) {
        self.on_host = saved.counts.map(|(loss_scale, clean_steps, updates)| StepState {
            loss_scale,
            clean_steps,
            updates,
            ..Default::default()
        });
        self.skips_in_a_row = saved.skips_in_a_row;
        self.on_device.take();
    }
}
