//! The optimizer: everything that mixed precision adds to a step, around any update rules.

use std::collections::HashSet;
use std::io::Write;
use std::sync::{Arc, OnceLock};

use bytemuck::Zeroable;

use super::gradients::Sums;
use super::rule::{not_negative, positive};
use super::slot::Slot;
use super::step::State;
use super::team::{CommStats, Team, align};
use super::update::updating;
use super::{Rule, Schedule, Sgd, StatsLevel, UpdateStats};
use crate::autograd::backward::{passes_through, ran_in};
use crate::base::error::require;
use crate::device::is_dry;
use crate::tensor::Context;
use crate::tensor::observer::Wait;
use crate::tensor::pinned::{PinnedTensor, require_gpu};
use crate::tensor::random::RoundingRng;
use crate::{DType, Device, Error, LossScale, Parameter, Precision, Result, Tensor, ranks};

/// After this many skipped steps in a row, training has failed. A dynamic scale falls from its
/// ceiling to its floor in fewer.
pub(crate) const MOST_SKIPS: u32 = 50;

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
/// Among [ranks], each parameter takes rank 0's value as it joins a group, and a step is that of the
/// micro-batches of all ranks.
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
///     .precision(Precision::BF16);
/// let x = Tensor::randn(&[16, 4], Device::Cpu)?;
/// let loss = optimizer.autocast(|| head.forward(&body.forward(&x)?)?.norm(..))?;
/// optimizer.backward(&loss)?;
/// assert!(!optimizer.step()?.skipped);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[must_use]
pub struct Optimizer {
    /// In the order of their groups.
    pub(super) slots: Vec<Slot>,
    pub(super) rules: Vec<Rule>,
    schedule: Schedule,
    pub(super) clip_norm: f64,
    precision: Precision,
    loss_scale: Option<LossScale>,
    /// The parameters of the modules that stay in FP32.
    pub(super) kept: Option<Arc<HashSet<u64>>>,
    pub(super) dice: RoundingRng,
    pub(super) offloads: bool,
    pub(super) team: Team,
    /// Of the latest step among ranks.
    pub(super) meeting: Option<CommStats>,
    pub(super) sums: Option<Sums>,
    /// The [`State`] on the device, from the first pass on.
    pub(super) state: OnceLock<Tensor>,
    /// The same, as the latest step read it back.
    pub(super) latest: Option<State>,
    pub(super) skips_in_a_row: u32,
    pub(super) audit: StatsLevel,
    /// Of the latest step, if it was audited.
    pub(super) accounts: Option<Vec<UpdateStats>>,
    /// Whether the first forward pass ran in the recipe's format, once there has been one.
    uses_precision: Option<bool>,
    /// Whether a [`Run`](crate::lab::Run) takes the steps, and so gives the warnings.
    is_observed: bool,
}

debug_with!([] Optimizer, rules, schedule, clip_norm, precision);

impl Optimizer {
    /// An optimizer with one group, in FP32, at a constant rate and with no clipping.
    pub fn new(parameters: impl IntoIterator<Item = Parameter>, rule: impl Into<Rule>) -> Self {
        let empty = Self {
            slots: Vec::new(),
            rules: Vec::new(),
            schedule: Schedule::constant(),
            clip_norm: 0.0,
            precision: Precision::FP32,
            loss_scale: None,
            kept: None,
            dice: RoundingRng::series(),
            offloads: false,
            audit: StatsLevel::Off,
            accounts: None,
            uses_precision: None,
            is_observed: false,
            team: Team::default(),
            meeting: None,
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
        let distinct = Vec::from_iter(parameters.into_iter().filter(|x| seen.insert(x.id())));
        self.team.failure =
            self.team.failure.or_else(|| align(&distinct).err().map(|x| x.to_string()));
        self.slots.extend(distinct.into_iter().map(|parameter| Slot::new(parameter, group)));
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
        self.require_same_run()?;
        not_negative("the learning rate", lr)?;
        let groups = self.rules.len();
        require!(group < groups, "set_lr", "there is no group {group} among {groups}");
        self.rules[group].lr = lr;
        Ok(())
    }

    /// The bytes of the moments, of custom rules' state, and of the carries of Kahan summation.
    pub fn state_bytes(&self) -> usize {
        let tensors = self.slots.iter().flat_map(|slot| slot.state.iter().chain(&slot.carry));
        let parked =
            self.slots.iter().flat_map(|slot| &slot.parked).map(PinnedTensor::len_in_bytes);
        tensors.map(|x| x.len() * x.dtype().size()).chain(parked).sum()
    }

    /// The most that the norm of all gradients may be, after unscaling; 0 is no limit.
    pub fn clip_norm(self, clip_norm: f64) -> Self {
        Self { clip_norm, ..self }
    }

    /// The recipe of [`autocast`](Self::autocast), the loss scale, the weights and the moments.
    ///
    /// One without master weights rounds the parameters at the first forward pass. In 16 bits they
    /// then take half the memory, and outside their autocast still read as FP32.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Exempts modules from the recipe: the ops that read these parameters run in FP32, as do those
    /// that follow up to the next parameter, and their weights and moments stay FP32.
    /// [`Module::parameters_matching`](crate::nn::Module::parameters_matching) finds them by path.
    pub fn keep_fp32(mut self, parameters: impl IntoIterator<Item = Parameter>) -> Self {
        for parameter in parameters {
            Arc::make_mut(self.kept.get_or_insert_default()).insert(parameter.id());
        }
        self
    }

    /// Whether to keep its state in pinned host memory. Each parameter's is then copied in for its update,
    /// while the one before is updated. It changes no bit, and on the CPU is an error.
    pub fn offload(self, offloads: bool) -> Self {
        Self { offloads, ..self }
    }

    /// Whether each [rank](crate::ranks) keeps and updates only its part of every parameter's state and summed gradient.
    /// Set it before the first step. It takes AdamW or SGD, and weights and moments that are not scaled.
    pub fn shard(mut self, shards: bool) -> Self {
        self.team.shards = shards;
        self
    }

    /// The dtype in which gradients go between [ranks]: F32, or BF16 for half the bytes.
    pub fn reduce_dtype(mut self, dtype: DType) -> Self {
        self.team.wire = dtype;
        self
    }

    /// Overrides the loss scale that the precision brings. Set it before the first forward pass.
    pub fn loss_scale(self, loss_scale: LossScale) -> Self {
        Self { loss_scale: Some(loss_scale), ..self }
    }

    /// Runs a forward pass in this optimizer's precision.
    pub fn autocast<R>(&self, forward: impl FnOnce() -> R) -> R {
        // A failure comes up again in `backward`.
        let loss_scale = self.adopt().ok().and(self.scaling()).and_then(|_| self.scale().ok());
        let loss_scale = loss_scale.map(Arc::new);
        Context { loss_scale, kept_in_fp32: self.kept.clone(), ..Context::current() }
            .enter(|| crate::autocast(self.precision, forward))
    }

    /// Has the next step collect statistics at `level`, for [`Optimizer::take_report`]. From now on
    /// the caller, and not the optimizer, warns of a precision that no op uses.
    pub(crate) fn start_report(&mut self, level: StatsLevel) {
        self.is_observed = true;
        self.audit = level;
    }

    /// Gives up what the latest step collected, and stops collecting.
    pub(crate) fn take_report(&mut self) -> super::StepReport {
        self.audit = StatsLevel::Off;
        super::StepReport { updates: self.accounts.take(), comm: self.meeting.take() }
    }

    /// Whether the forward pass of the first step ran no op in this optimizer's precision.
    pub(crate) fn precision_is_unused(&self) -> bool {
        self.uses_precision == Some(false)
    }

    /// Whether it stays in FP32.
    pub(super) fn is_kept(&self, slot: &Slot) -> bool {
        self.kept.as_ref().is_some_and(|kept| kept.contains(&slot.parameter.id()))
    }

    pub(super) fn scaling(&self) -> Option<LossScale> {
        self.loss_scale.or(self.precision.loss_scale)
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
        self.require_same_run()?;
        self.team.failure.as_ref().map_or(Ok(()), |why| Err(Error::ranks(why)))?;
        let Team { shards, wire, .. } = self.team;
        require!(
            [DType::F32, DType::BF16].contains(&wire),
            "optimizer",
            "gradients are reduced in f32 or bf16, not in {wire}"
        );
        let is_scaled = self.precision.moments.scaled
            || self.precision.weights.rounding().is_some_and(|x| x.scaled);
        require!(
            !shards || !is_scaled && !self.has_custom_rule(),
            "optimizer",
            "a custom rule, or scaled weights or moments, need whole tensors and so cannot be sharded"
        );
        self.rules.iter().try_for_each(Rule::check)?;
        not_negative("the clip norm", self.clip_norm)?;
        positive("the loss scale", self.first_scale())?;
        let (mut seen, mut device) = (HashSet::new(), None);
        for Slot { parameter, .. } in &self.slots {
            let value = parameter.stored();
            let fits = value.device() == *device.get_or_insert(value.device())
                && value.dtype() != DType::F64;
            require!(
                fits,
                "optimizer",
                "parameters must be FP32 or 16-bit, and on one device: {value:?}"
            );
            require!(seen.insert(parameter.id()), "optimizer", "{parameter:?} is in two groups");
        }
        device.filter(|_| self.offloads).map(require_gpu).transpose()?;
        let Some(state) = self.latest.filter(|_| self.skips_in_a_row >= MOST_SKIPS) else {
            return Ok(());
        };
        let cure = match self.scaling() {
            // The learning rate has had no part in it.
            Some(LossScale::Static(scale)) if state.updates == 0 && scale > 1.0 => {
                "lower the loss scale"
            }
            Some(LossScale::Dynamic) if state.updates == 0 => {
                "the scale is at its floor; use bf16, and check the data"
            }
            _ if state.updates == 0 => "use a format of more range, and check the data",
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
        require!(
            self.audit == StatsLevel::GradsOnly || !Context::current().replaying,
            "backward",
            "a step that the lab may replay can use only the optimizer that its closure is given"
        );
        self.adopt()?;
        require!(loss.len() == 1, "backward", "the loss must have one element, not be {loss:?}");
        require!(weight >= 0.0 && weight.is_finite(), "backward", "the weight cannot be {weight}");
        require!(
            self.scaling().is_some() || !passes_through(loss, DType::F16),
            "backward",
            "FP16 gradients underflow without loss scaling: give the optimizer \
             precision(Precision::FP16), or loss_scale(LossScale::Static(1.0)) to go without"
        );
        self.note_precision(loss);
        let scale = self.scale()?;
        let is_shared = self.is_shared();
        if is_shared && self.sums.is_none() {
            self.agree()?;
            Wait::OtherRanks.take();
        }
        let is_watched = is_shared && self.audit == StatsLevel::Detail;
        let mut sums = self.sums.take().unwrap_or_else(|| Sums::new(self.slots.len(), is_watched));
        let is_last = is_shared && sums.passes + 1 == self.team.passes;
        let round = is_last.then(|| self.round(&sums)).transpose()?;
        let leaves: Vec<_> = self.slots.iter().map(|slot| &*slot.parameter.leaf).collect();
        sums.add(loss, &scale, weight, &leaves, round)?;
        self.sums = Some(sums);
        Ok(())
    }

    /// Warns, once, if the recipe's format had no part in the first forward pass.
    fn note_precision(&mut self, loss: &Tensor) {
        if self.uses_precision.is_some() || self.audit == StatsLevel::GradsOnly {
            return;
        }
        let Precision { forward, backward, .. } = self.precision;
        let is_used = forward.is_exact() && backward.is_exact() || ran_in(loss, self.precision);
        self.uses_precision = Some(is_used);
        if !is_used && !self.is_observed && ranks::rank() == 0 && !is_dry() {
            _ = writeln!(
                std::io::stderr(),
                "warning: the optimizer's precision is {}, but no op of the forward pass ran in it; wrap that pass in optimizer.autocast",
                self.precision
            );
        }
    }

    /// Fails for a real optimizer inside a dry run, and for a dry run's optimizer outside it.
    fn require_same_run(&self) -> Result<()> {
        self.slots.first().map_or(Ok(()), |slot| slot.parameter.stored().require_same_run())
    }

    pub(crate) fn device(&self) -> Result<Device> {
        require!(!self.slots.is_empty(), "optimizer", "there are no parameters to train");
        Ok(self.slots[0].parameter.stored().device())
    }

    pub(super) fn before(&self) -> State {
        self.latest.unwrap_or(State { loss_scale: self.first_scale() as f32, ..Zeroable::zeroed() })
    }

    pub(super) fn state(&self) -> Result<&Tensor> {
        if let Some(state) = self.state.get() {
            return Ok(state);
        }
        self.require_same_run()?;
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
        require!(
            self.sums.is_some(),
            "step",
            "there are no gradients; call backward before each step"
        );
        let rates = self.rates()?;
        if self.audit == StatsLevel::GradsOnly {
            return self.rehearse(rates[0]);
        } else if let Some(own) = self.sums.take_if(|_| ranks::is_joined()) {
            self.sums = Some(updating(|| self.exchange(own, &rates))?);
        }
        if self.sums.as_ref().is_some_and(|sums| sums.loss.is_none()) {
            // Every micro-batch had weight 0.
            self.sums = None;
            return Ok(self.step_without_update(0.0, rates[0]));
        }
        let on_device: Vec<f32> = rates.iter().map(|&rate| rate as f32).collect();
        let on_device = Tensor::from_slice(&on_device, &[rates.len()], self.device()?)?;
        let queued = self.queue_step(&on_device)?;
        self.finish_step(&queued, &rates)
    }

    pub(super) fn step_without_update(&self, loss: f64, lr: f64) -> Step {
        let loss_scale = self.before().loss_scale.into();
        Step { loss, grad_norm: 0.0, lr, loss_scale, skipped: false }
    }

    /// Each group's learning rate in the next update.
    pub(super) fn rates(&self) -> Result<Vec<f64>> {
        let share = self.schedule.factor(u64::from(self.before().updates) + 1);
        let rates: Vec<f64> = self.rules.iter().map(|rule| rule.lr * share).collect();
        rates.iter().try_for_each(|&rate| not_negative("the scheduled learning rate", rate))?;
        Ok(rates)
    }
}

/// What the lab asks.
impl Optimizer {
    /// An optimizer of the same parameters whose step changes nothing, to replay a step with: in FP32,
    /// or in this one's precision at a given loss scale.
    pub(crate) fn grads_only(&self, loss_scale: Option<f64>) -> Self {
        let slots = self.slots.iter().map(|slot| Slot::new(slot.parameter.clone(), slot.group));
        Self {
            slots: slots.collect(),
            rules: self.rules.iter().map(|rule| Sgd::new(rule.lr).into()).collect(),
            precision: if loss_scale.is_some() { self.precision } else { Precision::FP32 },
            loss_scale: Some(LossScale::Static(loss_scale.unwrap_or(1.0))),
            kept: self.kept.clone(),
            audit: StatsLevel::GradsOnly,
            ..Self::new([], Sgd::new(0.0))
        }
    }

    /// Stores the parameters as the recipe says, unless they are already.
    pub(crate) fn adopt(&self) -> Result<()> {
        let adopt = |slot: &Slot| {
            slot.adopt(if self.is_kept(slot) { Precision::FP32 } else { self.precision })
        };
        if self.audit == StatsLevel::GradsOnly {
            Ok(())
        } else {
            self.slots.iter().try_for_each(adopt)
        }
    }

    /// The recipe, with the loss scale that is in use.
    pub(crate) fn recipe(&self) -> Precision {
        Precision { loss_scale: self.scaling(), ..self.precision }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.sums.is_none()
    }

    pub(crate) fn has_updated(&self) -> bool {
        self.before().updates > 0
    }

    pub(crate) fn drop_gradients(&mut self) {
        if self.require_same_run().is_ok() {
            self.sums = None;
        }
    }
}
