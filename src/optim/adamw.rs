//! AdamW, with everything that mixed precision adds to a step.

use std::collections::HashSet;

use bytemuck::Zeroable;

use super::Schedule;
use super::gradients::Sums;
use super::step::{Entry, Job, Settings, State};
use crate::autograd::backward::passes_through;
use crate::error::require;
use crate::{DType, Error, Parameter, Phase, Precision, Result, Tensor};

/// After this many skipped steps in a row, training has failed. A dynamic scale falls from its
/// ceiling to its floor in fewer.
const MOST_SKIPS: u32 = 50;

/// What the loss is multiplied by before the backward pass, to lift small FP16 gradients into range.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum LossScale {
    /// Starts at 2¹⁶. It halves on an overflow, down to 2⁻¹⁴, and doubles after 2,000 clean steps,
    /// up to 2²⁴.
    Dynamic,
    /// A fixed positive factor. 1 is no scaling.
    Static(f64),
}

/// What [`AdamW::step`] did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The weighted mean of the losses given to `backward`.
    pub loss: f64,
    /// The norm of all gradients, unscaled and before clipping.
    pub grad_norm: f64,
    /// The learning rate that the schedule gave.
    pub lr: f64,
    /// The loss scale that this step's backward passes used.
    pub loss_scale: f64,
    /// Whether a gradient was not finite, so that no weight, moment or schedule moved.
    pub skipped: bool,
}

/// Adam with decoupled weight decay, which owns its gradients and its loss scale.
///
/// Call [`backward`](Self::backward) once per micro-batch, and then [`step`](Self::step). A
/// parameter that got no gradient is left alone. See the [crate's example](crate).
pub struct AdamW {
    parameters: Vec<Parameter>,
    lr: f64,
    schedule: Schedule,
    betas: [f64; 2],
    epsilon: f64,
    weight_decay: f64,
    clip_norm: f64,
    precision: Precision,
    loss_scale: Option<LossScale>,
    /// Each parameter's, from its first update on.
    moments: Vec<Option<Tensor>>,
    sums: Option<Sums>,
    /// The state on the device, from the first backward pass on, and as last read back.
    state: Option<(Tensor, State)>,
    skips_in_a_row: u32,
}

impl AdamW {
    /// An optimizer with PyTorch's defaults, in FP32. A parameter listed twice counts once.
    pub fn new(parameters: impl IntoIterator<Item = Parameter>) -> Self {
        let mut seen = HashSet::new();
        let parameters: Vec<_> = parameters.into_iter().filter(|p| seen.insert(p.id())).collect();
        Self {
            moments: vec![None; parameters.len()],
            parameters,
            lr: 1e-3,
            schedule: Schedule::constant(),
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay: 0.01,
            clip_norm: 0.0,
            precision: Precision::Fp32,
            loss_scale: None,
            sums: None,
            state: None,
            skips_in_a_row: 0,
        }
    }

    /// The full learning rate (0.001).
    pub fn lr(self, lr: f64) -> Self {
        Self { lr, ..self }
    }

    /// How the learning rate changes (constant).
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// The decay of the first and second moments (0.9, 0.999).
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// What is added to the root of the second moment (1e-8).
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The decay of parameters with two or more axes; biases and norms have none (0.01).
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// The most that the norm of all gradients may be, after unscaling; 0 is no limit (0).
    pub fn clip_norm(self, clip_norm: f64) -> Self {
        Self { clip_norm, ..self }
    }

    /// The precision of [`autocast`](Self::autocast). FP16 brings dynamic loss scaling.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Overrides the loss scale that the precision brings. Set it before the first backward pass.
    pub fn loss_scale(self, loss_scale: LossScale) -> Self {
        Self { loss_scale: Some(loss_scale), ..self }
    }

    /// Runs a forward pass in this optimizer's precision.
    pub fn autocast<R>(&self, forward: impl FnOnce() -> R) -> R {
        crate::autocast(self.precision, forward)
    }

    fn scaling(&self) -> Option<LossScale> {
        self.loss_scale.or((self.precision == Precision::Fp16).then_some(LossScale::Dynamic))
    }

    fn first_scale(&self) -> f64 {
        match self.scaling() {
            Some(LossScale::Dynamic) => 65536.0,
            Some(LossScale::Static(scale)) => scale,
            None => 1.0,
        }
    }

    /// Fails if a setting is out of range, or if the last 50 steps were all skipped. `backward`
    /// checks this itself; call it to find out sooner.
    pub fn check(&self) -> Result<()> {
        let (least, most) = (f64::from(f32::MIN_POSITIVE), f64::from(f32::MAX));
        for (name, value, range, words) in [
            ("the learning rate", self.lr, 0.0..most, "0 or more, and finite in FP32"),
            ("the weight decay", self.weight_decay, 0.0..most, "0 or more, and finite in FP32"),
            ("the clip norm", self.clip_norm, 0.0..most, "0 or more, and finite in FP32"),
            ("the first beta", self.betas[0], 0.0..1.0, "at least 0 and below 1"),
            ("the second beta", self.betas[1], 0.0..1.0, "at least 0 and below 1"),
            ("epsilon", self.epsilon, least..most, "positive and finite in FP32"),
            ("the loss scale", self.first_scale(), least..most, "positive and finite in FP32"),
        ] {
            if !range.contains(&value) {
                return Err(Error::Setting(format!("{name} must be {words}, not {value:?}")));
            }
        }
        let Some((_, state)) = self.state.as_ref().filter(|_| self.skips_in_a_row >= MOST_SKIPS)
        else {
            return Ok(());
        };
        let cure = match self.scaling() {
            Some(LossScale::Static(_)) => "lower the loss scale or the learning rate",
            Some(LossScale::Dynamic) => {
                "the scale is at its floor; lower the learning rate, or use bf16"
            }
            None => "lower the learning rate, and check the data",
        };
        Err(Error::Diverged(format!(
            "{MOST_SKIPS} steps in a row had a non-finite gradient, the last at a loss scale of {}: {cure}",
            state.loss_scale
        )))
    }

    /// Adds the gradients of `loss` for this optimizer's parameters, and for no others. After
    /// several calls, `step` uses their mean.
    pub fn backward(&mut self, loss: &Tensor) -> Result<()> {
        self.backward_weighted(loss, 1.0)
    }

    /// As [`backward`](Self::backward), for micro-batches of unequal size: `step` uses the mean
    /// under these weights, such as the number of targets in each. If a pass fails, the gradients
    /// since the last step are dropped.
    pub fn backward_weighted(&mut self, loss: &Tensor, weight: f64) -> Result<()> {
        self.check()?;
        require!(loss.len() == 1, "backward", "the loss must have one element, not be {loss:?}");
        require!(weight >= 0.0 && weight.is_finite(), "backward", "the weight cannot be {weight}");
        require!(
            self.scaling().is_some() || !passes_through(loss, DType::F16),
            "backward",
            "FP16 gradients underflow without loss scaling: give the optimizer \
             precision(Precision::Fp16), or loss_scale(LossScale::Static(1.0)) to go without"
        );
        let (state, _) = match &self.state {
            Some(state) => state,
            None => self.state.insert(self.first_state()?),
        };
        let scale = state.view(state.layout.narrow(0, 0, 1));
        let mut sums = self.sums.take().unwrap_or_else(|| Sums::new(self.parameters.len()));
        sums.add(loss, &scale, weight, &self.parameters)?;
        self.sums = Some(sums);
        Ok(())
    }

    fn first_state(&self) -> Result<(Tensor, State)> {
        let values: Vec<_> = self.parameters.iter().map(Parameter::value).collect();
        require!(!values.is_empty(), "adamw", "there are no parameters to train");
        let device = values[0].device();
        for value in &values {
            let fits = value.device() == device && value.dtype() != DType::F64;
            require!(
                fits,
                "adamw",
                "parameters must be FP32 or 16-bit, and all on {device}: {value:?}"
            );
        }
        let state = State { loss_scale: self.first_scale() as f32, ..Zeroable::zeroed() };
        let words: &[f32] = bytemuck::cast_slice(std::slice::from_ref(&state));
        Ok((Tensor::from_slice(words, &[words.len()], device)?, state))
    }

    /// Unscales the gradients, checks and clips them, updates the weights and their 16-bit copies
    /// or skips the update, adjusts the loss scale, and clears the gradients.
    pub fn step(&mut self) -> Result<Step> {
        let dynamic = self.scaling() == Some(LossScale::Dynamic);
        let (Some(sums), Some((state, known))) = (self.sums.take(), &mut self.state) else {
            return Err(Error::op(
                "step",
                "there are no gradients; call backward before each step",
            ));
        };
        let lr = self.lr * self.schedule.factor(u64::from(known.updates) + 1);
        let loss_scale = known.loss_scale.into();
        let Some(loss) = &sums.loss else {
            // Every micro-batch had weight 0.
            return Ok(Step { loss: 0.0, grad_norm: 0.0, lr, loss_scale, skipped: false });
        };
        let settings = Settings {
            betas: self.betas.map(|beta| beta as f32),
            gaps: self.betas.map(|beta| (1.0 - beta) as f32),
            epsilon: self.epsilon as f32,
            clip: self.clip_norm as f32,
            batches: sums.batches as f32,
            growth_interval: if dynamic { 2000 } else { 0 },
            least_scale: 2f32.powi(-14),
            greatest_scale: 2f32.powi(24),
        };
        *known = Phase::Optimizer.during(|| {
            let (mut entries, mut locks) = (Vec::<Entry>::new(), Vec::new());
            let slots = self.parameters.iter().zip(&mut self.moments).zip(sums.gradients);
            for ((parameter, moments), grad) in slots {
                let Some(grad) = grad.filter(|grad| !grad.is_empty()) else { continue };
                let moments = match moments {
                    Some(moments) => moments.clone(),
                    None => moments
                        .insert(Tensor::zeros(&[2, grad.len()], DType::F32, grad.device())?)
                        .clone(),
                };
                let mut lock = parameter.write();
                let (copy, weight) = (lock.tensor.unshare()?, lock.tensor.clone());
                let decay = if weight.rank() >= 2 { self.weight_decay as f32 } else { 0.0 };
                let first_chunk = entries.last().map_or(0, Entry::end_chunk);
                entries.push(Entry { weight, copy, grad, moments, decay, first_chunk });
                locks.push(lock);
            }
            let rate = &Tensor::from_slice(&[lr as f32], &[], state.device())?;
            Job { entries: &entries, settings, state, loss, rate }.run()
        })?;
        let skipped = known.skipped != 0;
        self.skips_in_a_row = if skipped { self.skips_in_a_row + 1 } else { 0 };
        Ok(Step {
            loss: known.loss.into(),
            grad_norm: known.grad_norm.into(),
            lr,
            loss_scale,
            skipped,
        })
    }
}
