//! The optimizer: everything that mixed precision adds to a step, around any update rules.

use std::collections::HashSet;

use bytemuck::Zeroable;

use super::gradients::Sums;
use super::rule::{Kind, not_negative, positive};
use super::step::{self, Entry, Settings, State};
use super::{Rule, Schedule, Update};
use crate::autograd::Mode;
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

/// What [`Optimizer::step`] did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The weighted mean of the losses given to `backward`.
    pub loss: f64,
    /// The norm of all gradients, unscaled and before clipping.
    pub grad_norm: f64,
    /// The first group's learning rate, as the schedule gave it.
    pub lr: f64,
    /// The loss scale that this step's backward passes used.
    pub loss_scale: f64,
    /// Whether a gradient was not finite, so that no weight, moment or schedule moved.
    pub skipped: bool,
}

/// Groups of parameters, each with its update [`Rule`], which share their gradients' loss scale,
/// clipping and schedule, and skip a step together.
///
/// Call [`backward`](Self::backward) once per micro-batch, and then [`step`](Self::step). A
/// parameter that got no gradient is left alone.
///
/// ```
/// use halfstep::nn::{Layer, Linear, Module};
/// use halfstep::optim::{AdamW, Optimizer, Schedule, Sgd};
/// use halfstep::{Device, Precision, Tensor};
///
/// let (body, head) = (Linear::new(4, 8, Device::Cpu)?, Linear::new(8, 1, Device::Cpu)?);
/// let mut optimizer = Optimizer::new(head.parameters(), AdamW::new(1e-3))
///     .group(body.parameters(), Sgd::new(0.01).momentum(0.9))
///     .schedule(Schedule::cosine(100).warmup(10))
///     .clip_norm(1.0)
///     .precision(Precision::Bf16);
/// let x = Tensor::randn(&[16, 4], Device::Cpu)?;
/// let loss = optimizer.autocast(|| head.forward(&body.forward(&x)?)?.norm(..))?;
/// optimizer.backward(&loss)?;
/// assert!(!optimizer.step()?.skipped);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub struct Optimizer {
    /// In the order of their groups.
    slots: Vec<Slot>,
    rules: Vec<Rule>,
    schedule: Schedule,
    clip_norm: f64,
    precision: Precision,
    loss_scale: Option<LossScale>,
    sums: Option<Sums>,
    /// The state on the device, from the first backward pass on, and as last read back.
    state: Option<(Tensor, State)>,
    skips_in_a_row: u32,
}

struct Slot {
    parameter: Parameter,
    group: usize,
    /// The rule's tensors, from the parameter's first gradient on.
    state: Vec<Tensor>,
    updates: u32,
}

impl Optimizer {
    /// An optimizer with one group, in FP32, at a constant rate and with no clipping.
    pub fn new(parameters: impl IntoIterator<Item = Parameter>, rule: impl Into<Rule>) -> Self {
        let empty = Self {
            slots: Vec::new(),
            rules: Vec::new(),
            schedule: Schedule::constant(),
            clip_norm: 0.0,
            precision: Precision::Fp32,
            loss_scale: None,
            sums: None,
            state: None,
            skips_in_a_row: 0,
        };
        empty.group(parameters, rule)
    }

    /// Adds a group. Groups are numbered from 0. A parameter listed twice in one counts once, and
    /// one that is in two groups is an error.
    pub fn group(
        mut self,
        parameters: impl IntoIterator<Item = Parameter>,
        rule: impl Into<Rule>,
    ) -> Self {
        let (mut seen, group) = (HashSet::new(), self.rules.len());
        let distinct = parameters.into_iter().filter(|parameter| seen.insert(parameter.id()));
        self.slots.extend(distinct.map(|parameter| Slot {
            parameter,
            group,
            state: Vec::new(),
            updates: 0,
        }));
        self.rules.push(rule.into());
        self.sums.iter_mut().for_each(|sums| sums.gradients.resize(self.slots.len(), None));
        self
    }

    /// How every group's learning rate changes.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Sets a group's full learning rate, which the schedule still multiplies.
    pub fn set_lr(&mut self, group: usize, lr: f64) -> Result<()> {
        not_negative("the learning rate", lr)?;
        require!(
            group < self.rules.len(),
            "set_lr",
            "there is no group {group} among {}",
            self.rules.len()
        );
        self.rules[group].lr = lr;
        Ok(())
    }

    /// The bytes of the moments, and of custom rules' state.
    pub fn state_bytes(&self) -> usize {
        self.slots.iter().flat_map(|slot| &slot.state).map(|x| x.len() * x.dtype().size()).sum()
    }

    /// The most that the norm of all gradients may be, after unscaling; 0 is no limit.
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
        self.rules.iter().try_for_each(Rule::check)?;
        not_negative("the clip norm", self.clip_norm)?;
        positive("the loss scale", self.first_scale())?;
        let (mut seen, mut device) = (HashSet::new(), None);
        for Slot { parameter, .. } in &self.slots {
            let value = parameter.value();
            let fits = value.device() == *device.get_or_insert(value.device())
                && value.dtype() != DType::F64;
            require!(
                fits,
                "optimizer",
                "parameters must be FP32 or 16-bit, and on one device: {value:?}"
            );
            require!(seen.insert(parameter.id()), "optimizer", "{parameter:?} is in two groups");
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
        let mut sums = self.sums.take().unwrap_or_else(|| Sums::new(self.slots.len()));
        let leaves: Vec<_> = self.slots.iter().map(|slot| &*slot.parameter.leaf).collect();
        sums.add(loss, &scale, weight, &leaves)?;
        self.sums = Some(sums);
        Ok(())
    }

    fn first_state(&self) -> Result<(Tensor, State)> {
        require!(!self.slots.is_empty(), "optimizer", "there are no parameters to train");
        let device = self.slots[0].parameter.value().device();
        let state = State { loss_scale: self.first_scale() as f32, ..Zeroable::zeroed() };
        let words: &[f32] = bytemuck::cast_slice(std::slice::from_ref(&state));
        Ok((Tensor::from_slice(words, &[words.len()], device)?, state))
    }

    /// Unscales the gradients, checks and clips them, updates the weights and their 16-bit copies
    /// or skips the update, adjusts the loss scale, and clears the gradients.
    pub fn step(&mut self) -> Result<Step> {
        self.check()?;
        let (Some(sums), Some((state, before))) = (self.sums.take(), self.state.clone()) else {
            return Err(Error::op(
                "step",
                "there are no gradients; call backward before each step",
            ));
        };
        let share = self.schedule.factor(u64::from(before.updates) + 1);
        let rates: Vec<f64> = self.rules.iter().map(|rule| rule.lr * share).collect();
        rates.iter().try_for_each(|&rate| not_negative("the scheduled learning rate", rate))?;
        let (lr, loss_scale) = (rates[0], before.loss_scale.into());
        let Some(loss) = &sums.loss else {
            // Every micro-batch had weight 0.
            return Ok(Step { loss: 0.0, grad_norm: 0.0, lr, loss_scale, skipped: false });
        };
        let after = Phase::Optimizer.during(|| {
            let after = self.run_kernels(&sums, loss, &state, before.updates, &rates)?;
            self.state = Some((state, after));
            if after.skipped == 0 {
                Mode::PLAIN.during(|| self.finish_update(&sums, &after, &rates))?;
            }
            Ok::<_, Error>(after)
        })?;
        let skipped = after.skipped != 0;
        self.skips_in_a_row = if skipped { self.skips_in_a_row + 1 } else { 0 };
        Ok(Step {
            loss: after.loss.into(),
            grad_norm: after.grad_norm.into(),
            lr,
            loss_scale,
            skipped,
        })
    }

    /// Decides on the step, runs the fused rules, and reads the state back.
    fn run_kernels(
        &mut self,
        sums: &Sums,
        loss: &Tensor,
        state: &Tensor,
        updates: u32,
        rates: &[f64],
    ) -> Result<State> {
        let settings = Settings {
            clip: self.clip_norm as f32,
            batches: sums.batches as f32,
            growth_interval: if self.scaling() == Some(LossScale::Dynamic) { 2000 } else { 0 },
            least_scale: 2f32.powi(-14),
            greatest_scale: 2f32.powi(24),
        };
        let (mut entries, mut groups, mut locks) = (Vec::<Entry>::new(), Vec::new(), Vec::new());
        for (slot, grad) in self.slots.iter_mut().zip(&sums.gradients) {
            let Some(grad) = grad.clone().filter(|grad| !grad.is_empty()) else { continue };
            let rule = &self.rules[slot.group];
            let (weight, copy, moments) = if let Kind::Fused(fused) = &rule.kind {
                if slot.state.is_empty() {
                    slot.state.push(Tensor::zeros(
                        &[fused.moments as usize, grad.len()],
                        DType::F32,
                        grad.device(),
                    )?);
                }
                let mut lock = slot.parameter.write();
                let (copy, weight) = (lock.tensor.unshare()?, lock.tensor.clone());
                locks.push(lock);
                (weight, copy, slot.state[0].clone())
            } else {
                // Only the gradient of a custom rule's entry is ever read.
                (grad.clone(), None, grad.clone())
            };
            let decay = if weight.rank() >= 2 { rule.weight_decay as f32 } else { 0.0 };
            let (missed, first_chunk) = (updates - slot.updates, step::chunks(&entries).end);
            entries.push(Entry { weight, copy, grad, moments, decay, missed, first_chunk });
            groups.push(slot.group);
        }
        let rates: Vec<f32> = rates.iter().map(|&rate| rate as f32).collect();
        let rates = Tensor::from_slice(&rates, &[rates.len()], state.device())?;
        step::decide(&entries, &settings, state, loss)?;
        for (group, rule) in self.rules.iter().enumerate() {
            if let Kind::Fused(fused) = &rule.kind {
                let own =
                    groups.partition_point(|&g| g < group)..groups.partition_point(|&g| g <= group);
                step::update(&entries[own], fused, state, &rates.narrow(0, group, 1)?)?;
            }
        }
        Ok(bytemuck::cast_slice(&state.to_vec::<f32>()?)[0])
    }

    /// Counts an update that was not skipped, and runs the custom rules.
    fn finish_update(&mut self, sums: &Sums, state: &State, rates: &[f64]) -> Result<()> {
        let updated = self.slots.iter_mut().zip(&sums.gradients);
        let mut updated: Vec<_> =
            updated.filter_map(|(slot, sum)| Some((slot, sum.as_ref()?))).collect();
        updated.iter_mut().for_each(|(slot, _)| slot.updates += 1);
        for (slot, sum) in updated {
            if let Kind::Custom(rule) = &self.rules[slot.group].kind {
                let (weight, grad) = (
                    &slot.parameter.value().detach(),
                    &((sum / state.used_scale)? * state.factor)?,
                );
                let update = Update {
                    weight,
                    grad,
                    state: &mut slot.state,
                    lr: rates[slot.group],
                    count: slot.updates,
                };
                slot.parameter.set(&rule(update)?)?;
            }
        }
        Ok(())
    }
}
