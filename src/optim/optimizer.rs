//! The optimizer: everything that mixed precision adds to a step, around any update rules.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;

use bytemuck::Zeroable;

use super::gradients::Sums;
use super::rule::{Kind, not_negative, positive};
use super::step::{self, Entry, Settings, State};
use super::{Rule, Schedule, Update};
use crate::autograd::backward::passes_through;
use crate::autograd::{Mode, expecting};
use crate::error::require;
use crate::tensor::Role;
use crate::{DType, Device, Error, Parameter, Phase, Precision, Result, Tensor};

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
    /// The [`State`] on the device, from the first pass on.
    state: OnceLock<Tensor>,
    /// The same, as the latest step read it back.
    latest: Option<State>,
    skips_in_a_row: u32,
}

struct Slot {
    parameter: Parameter,
    group: usize,
    /// The rule's tensors, from the parameter's first gradient on.
    state: Vec<Tensor>,
    updates: u32,
}

/// A step whose kernels have been queued.
pub(super) struct Queued {
    /// The slots that had a gradient.
    updated: Vec<usize>,
    /// Of those with a custom rule, the place and the gradient.
    custom: Vec<(usize, Tensor)>,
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
            state: OnceLock::new(),
            latest: None,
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

    /// Overrides the loss scale that the precision brings. Set it before the first forward pass.
    pub fn loss_scale(self, loss_scale: LossScale) -> Self {
        Self { loss_scale: Some(loss_scale), ..self }
    }

    /// Runs a forward pass in this optimizer's precision.
    pub fn autocast<R>(&self, forward: impl FnOnce() -> R) -> R {
        // A failure comes up again in `backward`.
        let scale = self.scaling().and_then(|_| self.scale().ok());
        expecting(scale, || crate::autocast(self.precision, forward))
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
        let Some(state) = self.latest.filter(|_| self.skips_in_a_row >= MOST_SKIPS) else {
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
        let scale = self.scale()?;
        let mut sums = self.sums.take().unwrap_or_else(|| Sums::new(self.slots.len()));
        let leaves: Vec<_> = self.slots.iter().map(|slot| &*slot.parameter.leaf).collect();
        sums.add(loss, &scale, weight, &leaves)?;
        self.sums = Some(sums);
        Ok(())
    }

    pub(super) fn device(&self) -> Result<Device> {
        require!(!self.slots.is_empty(), "optimizer", "there are no parameters to train");
        Ok(self.slots[0].parameter.value().device())
    }

    fn before(&self) -> State {
        self.latest.unwrap_or(State { loss_scale: self.first_scale() as f32, ..Zeroable::zeroed() })
    }

    fn state(&self) -> Result<&Tensor> {
        if let Some(state) = self.state.get() {
            return Ok(state);
        }
        let words: [f32; size_of::<State>() / 4] = bytemuck::cast(self.before());
        let state = Tensor::from_slice(&words, &[words.len()], self.device()?)?;
        Ok(self.state.get_or_init(|| state))
    }

    /// The loss scale, on the device.
    fn scale(&self) -> Result<Tensor> {
        self.state().map(|state| state.view(state.layout.narrow(0, 0, 1)))
    }

    /// Unscales the gradients, checks and clips them, updates the weights and their 16-bit copies
    /// or skips the update, adjusts the loss scale, and clears the gradients.
    pub fn step(&mut self) -> Result<Step> {
        self.check()?;
        let Some(sums) = &self.sums else {
            return Err(Error::op(
                "step",
                "there are no gradients; call backward before each step",
            ));
        };
        let rates = self.rates()?;
        if sums.loss.is_none() {
            // Every micro-batch had weight 0.
            let (lr, loss_scale) = (rates[0], self.before().loss_scale.into());
            self.sums = None;
            return Ok(Step { loss: 0.0, grad_norm: 0.0, lr, loss_scale, skipped: false });
        }
        let on_device: Vec<f32> = rates.iter().map(|&rate| rate as f32).collect();
        let on_device = Tensor::from_slice(&on_device, &[rates.len()], self.device()?)?;
        let queued = self.queue_step(&on_device)?;
        self.finish_step(&queued, &rates)
    }

    /// Each group's learning rate in the next update.
    pub(super) fn rates(&self) -> Result<Vec<f64>> {
        let share = self.schedule.factor(u64::from(self.before().updates) + 1);
        let rates: Vec<f64> = self.rules.iter().map(|rule| rule.lr * share).collect();
        rates.iter().try_for_each(|&rate| not_negative("the scheduled learning rate", rate))?;
        Ok(rates)
    }

    /// Queues the kernels that decide on the step and run the fused rules.
    pub(super) fn queue_step(&mut self, rates: &Tensor) -> Result<Queued> {
        let (state, updates) = (self.state()?.clone(), self.before().updates);
        let Some(Sums { gradients, loss: Some(loss), batches, .. }) = self.sums.take() else {
            unreachable!("a backward pass came before")
        };
        let settings = Settings {
            clip: self.clip_norm as f32,
            batches: batches as f32,
            growth_interval: if self.scaling() == Some(LossScale::Dynamic) { 2000 } else { 0 },
            least_scale: 2f32.powi(-14),
            greatest_scale: 2f32.powi(24),
        };
        let mut queued = Queued { updated: Vec::new(), custom: Vec::new() };
        let (mut entries, mut groups, mut locks) = (Vec::<Entry>::new(), Vec::new(), Vec::new());
        for (place, (slot, grad)) in self.slots.iter_mut().zip(gradients).enumerate() {
            let Some(grad) = grad.filter(|grad| !grad.is_empty()) else { continue };
            let rule = &self.rules[slot.group];
            let (weight, copy, moments) = if let Kind::Fused(fused) = &rule.kind {
                if slot.state.is_empty() {
                    let shape = [fused.moments as usize, grad.len()];
                    let zeros = || Tensor::zeros(&shape, DType::F32, grad.device());
                    slot.state.push(Phase::Optimizer.during(zeros)?.with_role(Role::Optimizer));
                }
                let mut lock = slot.parameter.write();
                let (copy, weight) = (lock.tensor.unshare()?, lock.tensor.clone());
                locks.push(lock);
                (weight, copy, slot.state[0].clone())
            } else {
                queued.custom.push((place, grad.clone()));
                // Only the gradient of a custom rule's entry is ever read.
                (grad.clone(), None, grad.clone())
            };
            let decay = if weight.rank() >= 2 { rule.weight_decay as f32 } else { 0.0 };
            let (missed, first_chunk) = (updates - slot.updates, step::chunks(&entries).end);
            entries.push(Entry { weight, copy, grad, moments, decay, missed, first_chunk });
            groups.push(slot.group);
            queued.updated.push(place);
        }
        Phase::Optimizer.during(|| {
            step::decide(&entries, &settings, &state, &loss)?;
            for (group, rule) in self.rules.iter().enumerate() {
                if let Kind::Fused(fused) = &rule.kind {
                    let [start, end] = [0, 1].map(|i| groups.partition_point(|&g| g < group + i));
                    step::update(&entries[start..end], fused, &state, &rates.narrow(0, group, 1)?)?;
                }
            }
            Ok(queued)
        })
    }

    /// Reads the decision back, counts an update that was not skipped, and runs the custom rules.
    pub(super) fn finish_step(&mut self, queued: &Queued, rates: &[f64]) -> Result<Step> {
        let state: State = bytemuck::cast_slice(&self.state()?.to_vec::<f32>()?)[0];
        let skipped = self.latest.insert(state).skipped != 0;
        self.skips_in_a_row = if skipped { self.skips_in_a_row + 1 } else { 0 };
        if !skipped {
            queued.updated.iter().for_each(|&place| self.slots[place].updates += 1);
            let mut custom = queued.custom.iter();
            let run = || custom.try_for_each(|(place, sum)| self.run_rule(*place, sum, rates));
            Phase::Optimizer.during(|| Mode::PLAIN.during(run))?;
        }
        let [loss, grad_norm, loss_scale] =
            [state.loss, state.grad_norm, state.used_scale].map(f64::from);
        Ok(Step { loss, grad_norm, lr: rates[0], loss_scale, skipped })
    }

    fn run_rule(&mut self, place: usize, sum: &Tensor, rates: &[f64]) -> Result<()> {
        let (State { used_scale, factor, .. }, slot) = (self.before(), &mut self.slots[place]);
        let Kind::Custom(rule) = &self.rules[slot.group].kind else { unreachable!("custom") };
        let (weight, grad) = (&slot.parameter.value().detach(), &((sum / used_scale)? * factor)?);
        let (lr, count) = (rates[slot.group], slot.updates);
        slot.parameter.set(&rule(Update { weight, grad, state: &mut slot.state, lr, count })?)?;
        slot.state.iter().for_each(|tensor| _ = tensor.clone().with_role(Role::Optimizer));
        Ok(())
    }
}

/// What a [`Captured`](super::Captured) step asks.
impl Optimizer {
    pub(super) fn is_idle(&self) -> bool {
        self.sums.is_none()
    }

    pub(super) fn drop_gradients(&mut self) {
        self.sums = None;
    }

    pub(super) fn has_custom_rule(&self) -> bool {
        self.rules.iter().any(|rule| matches!(rule.kind, Kind::Custom(_)))
    }

    /// Hashes all that reaches the kernels by value.
    pub(super) fn hash_settings(&self, hasher: &mut impl Hasher) {
        let dynamic = self.scaling().map(|scaling| scaling == LossScale::Dynamic);
        (self.precision, self.clip_norm.to_bits(), dynamic).hash(hasher);
        for rule in &self.rules {
            let fused = if let Kind::Fused(fused) = &rule.kind { Some(fused) } else { None };
            (fused.map(bytemuck::bytes_of), rule.weight_decay.to_bits()).hash(hasher);
        }
        self.slots.iter().for_each(|slot| (slot.parameter.id(), slot.group).hash(hasher));
    }

    /// A hash of where the state and the moments lie, and of the updates that the parameters of a
    /// step have missed.
    pub(super) fn places(&self, queued: &Queued) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.state.get().map(Tensor::address).hash(&mut hasher);
        for slot in queued.updated.iter().map(|&place| &self.slots[place]) {
            let missed = self.before().updates - slot.updates;
            (slot.state.first().map(Tensor::address), missed).hash(&mut hasher);
        }
        hasher.finish()
    }
}
