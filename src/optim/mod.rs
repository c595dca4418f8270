//! The optimizer, with its update rules, loss scaling and learning-rate schedules.
//!
//! An [`Optimizer`] does the work of PyTorch's optimizer, `GradScaler`, `clip_grad_norm_`,
//! scheduler and `DistributedDataParallel` in one step. Its update rule is [`AdamW`], [`Muon`],
//! [`Sgd`] or [one of your own](Rule::custom). [`Captured`] replays a whole step as a CUDA graph.
//!
//! ```
//! use halfstep::optim::{Optimizer, Sgd};
//! use halfstep::{Device, Parameter, Tensor};
//!
//! let w = Parameter::new(&Tensor::from_slice(&[3f32], &[], Device::Cpu)?)?;
//! let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.25));
//! optimizer.backward(&(w.value() * w.value())?)?; // The gradient of w² is 6.
//! optimizer.step()?;
//! assert_eq!(w.value().item()?, 1.5);
//! # Ok::<(), halfstep::Error>(())
//! ```
//!
//! # The path of a step through the source
//!
//! `Optimizer`, in this module's `mod.rs` and `stages.rs`, only calls the stages in order. Its four parts do the
//! work.
//!
//! | Stage | Method | File |
//! |---|---|---|
//! | 1. Run backward from the scaled loss, and add up the gradients | `GradBuffers::accumulate` | `gradients.rs` |
//! | 2. Sum the gradients over the ranks, if there are several | `DataParallel::reduce` | `parallel/` |
//! | 3. Take their norm, and decide whether to skip and how much to clip | `GradScaler::decide` | `scaler.rs` |
//! | 4. Run the rules that are written as tensor ops | `ParamGroups::run_unfused_rules` | `groups.rs`, `rules/` |
//! | 5. Update the weights of the other rules, one kernel for each group | `ParamGroups::launch_fused_rules` | `groups.rs`, `fused/` |
//! | 6. Gather the updated weights, if only the optimizer is sharded | `parallel::gather_weights` | `parallel/` |
//! | 7. Read the decision back to the host | `GradScaler::update` | `scaler.rs` |
//! | 8. Store the weights that no kernel has written, and collect statistics | `ParamGroups::finish_updates` | `groups.rs`, `update.rs` |
//!
//! A parameter has no `.grad` as in PyTorch: `autograd::backward::run` hands each gradient to a
//! closure in `accumulate`. The arithmetic of AdamW and SGD is `apply_rule` in `fused/cpu.rs`, and
//! `kernels/optimizer.cu` on a GPU. Muon has two such kernels, which `fused/muon.rs` launches.
//! A *recipe* is a [`Precision`], and *the lab* is [`crate::lab`].
//!
//! Stage 1 is [`Optimizer::backward`], and the rest are [`Optimizer::step`]. With fused rules, the
//! decision of stage 3 stays on the device until stage 7, so a CUDA graph can hold stages 1 to 5.

mod captured;
mod delayed;
mod described;
mod for_lab;
mod fused;
mod gradients;
mod groups;
mod moved;
mod parallel;
mod param_state;
mod rules;
mod scaler;
mod schedule;
mod settings;
mod stages;
mod stats;
mod stored;
mod update;

use std::collections::HashSet;
use std::io::Write;
use std::sync::{Arc, OnceLock};

pub use captured::Captured;
pub(crate) use fused::packing::MIN_PACKED_LEN;
use gradients::GradBuffers;
use groups::ParamGroups;
use parallel::DataParallel;
use rules::not_negative;
pub use rules::{AdamW, Muon, Rule, Sgd, Update};
use scaler::GradScaler;
pub(crate) use scaler::MAX_SKIPS;
pub use schedule::Schedule;
pub(crate) use stats::{CommStats, StatsLevel, StepReport, UpdateStats, WeightChange};

use crate::autograd::backward::{passes_through, ran_in, was_emulated};
use crate::autograd::require_trainable;
use crate::base::error::require;
use crate::device::is_dry;
use crate::tensor::Context;
use crate::tensor::map::{Function, function};
use crate::tensor::observer::Wait;
use crate::tensor::random::RoundingRng;
use crate::tensor::round::history::AmaxHistory;
use crate::{DType, Device, Parameter, Phase, Precision, Result, Tensor, ranks};

/// The kernel that weights a gradient, both to accumulate it and to put it in a bucket.
static ADD_SCALED: Function<3> = function!("add_scaled", |sum, x, factor| sum + x * factor);

/// What [`Optimizer::step`] did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The weighted mean of the losses given to `backward`, or [their sum](Optimizer::sum_losses).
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

/// An optimizer for groups of parameters, each with its own update [`Rule`]. The groups share one
/// loss scale, one clip norm and one schedule, and they skip a step together.
///
/// Call [`backward`](Self::backward) once per micro-batch, and then [`step`](Self::step). There is
/// no `zero_grad`, because `step` clears the gradients. A parameter that got no gradient is left
/// alone.
///
/// With several [ranks], each parameter takes rank 0's value as it joins a group, and a step uses
/// the micro-batches of all ranks.
///
/// ```
/// use halfstep::nn::{Layer, Linear, Module};
/// use halfstep::optim::{AdamW, Optimizer, Schedule, Sgd};
/// use halfstep::{Device, Precision, Tensor};
///
/// let body = Linear::new(4, 8, Device::Cpu)?;
/// let head = Linear::new(8, 1, Device::Cpu)?;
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
    groups: ParamGroups,
    scaler: GradScaler,
    /// The gradients since the last step. This is `None` until the step's first backward pass.
    gradients: Option<GradBuffers>,
    parallel: DataParallel,
    schedule: Schedule,
    clip_norm: f64,
    /// Whether a step uses the sum of its backward passes, and not their mean.
    sums_losses: bool,
    precision: Precision,
    /// The random stream from which updates take their stochastic roundings.
    rounding_rng: RoundingRng,
    /// The state of delayed scaling, from the first forward pass of a recipe that has it.
    amax_history: OnceLock<Arc<AmaxHistory>>,
    /// How much the next step reports to the lab. It is `Off` in ordinary training.
    stats_level: StatsLevel,
    /// The statistics of the latest step, until the lab takes them.
    report: StepReport,
    /// Whether the first forward pass ran in the recipe's format, once there has been one.
    uses_precision: Option<bool>,
    /// Whether the first forward pass emulated a format in any of its products.
    emulates: bool,
    /// Whether a [`Run`](crate::lab::Run) takes the steps, in which case it gives the warnings.
    is_observed: bool,
}

debug_with!([] Optimizer, groups, schedule, clip_norm, precision);

/// Runs part of a step in the optimizer's phase, with no autocast and no autograd.
fn in_optimizer_phase<R>(work: impl FnOnce() -> R) -> R {
    Context { phase: Phase::Optimizer, module: None, ..Context::internal() }.enter(work)
}

impl Optimizer {
    /// Creates an optimizer with one group, in FP32, at a constant rate and with no clipping.
    pub fn new(parameters: impl IntoIterator<Item = Parameter>, rule: impl Into<Rule>) -> Self {
        let empty = Self {
            groups: ParamGroups::default(),
            scaler: GradScaler::default(),
            gradients: None,
            parallel: DataParallel::new(),
            schedule: Schedule::constant(),
            clip_norm: 0.0,
            sums_losses: false,
            precision: Precision::FP32,
            rounding_rng: RoundingRng::series(),
            amax_history: OnceLock::new(),
            stats_level: StatsLevel::Off,
            report: StepReport::default(),
            uses_precision: None,
            emulates: false,
            is_observed: false,
        };
        empty.group(parameters, rule)
    }

    /// Adds a group. Groups are numbered from 0. A parameter that is listed twice in one group
    /// counts once, and a parameter that is in two groups is an error.
    pub fn group(
        mut self,
        parameters: impl IntoIterator<Item = Parameter>,
        rule: impl Into<Rule>,
    ) -> Self {
        let mut seen = HashSet::new();
        let distinct = Vec::from_iter(parameters.into_iter().filter(|x| seen.insert(x.id())));
        self.parallel.register(&distinct);
        self.groups.add(distinct, rule.into());
        self.announce_kept();
        self.amax_history.take();
        self.gradients.iter_mut().for_each(|buffers| buffers.resize(self.groups.params().len()));
        self
    }

    /// The size in bytes of the rules' state, such as moments, and of any Kahan compensation.
    pub fn state_bytes(&self) -> usize {
        self.groups.params().iter().map(|x| x.state_bytes()).sum()
    }

    /// The size in bytes of the moments of the built-in rules, once every parameter that is not frozen
    /// has been updated. Unlike [`state_bytes`](Self::state_bytes), it is known before the first
    /// step, and covers the shards of all ranks, as a checkpoint does.
    ///
    /// ```
    /// # use halfstep::optim::{AdamW, Optimizer};
    /// # use halfstep::{Device, Parameter, Tensor};
    /// let w = Parameter::new(&Tensor::randn(&[64, 64], Device::Cpu)?)?;
    /// let optimizer = Optimizer::new([w], AdamW::new(0.01));
    /// assert_eq!(optimizer.moment_bytes(), 2 * 4096 * 4);
    /// // Each block of 256 values also has a scale of 4 bytes.
    /// let optimizer = optimizer.precision("bf16+moments=8bit".parse()?);
    /// assert_eq!(optimizer.moment_bytes(), 2 * (4096 + 16 * 4));
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn moment_bytes(&self) -> usize {
        self.groups.moment_bytes(self.precision)
    }

    /// Runs a forward pass in this optimizer's precision.
    ///
    /// ```
    /// # use halfstep::nn::{Layer, Linear, Module};
    /// # use halfstep::optim::{AdamW, Optimizer};
    /// # use halfstep::{DType, Device, Precision, Tensor};
    /// let model = Linear::new(4, 2, Device::Cpu)?;
    /// let optimizer =
    ///     Optimizer::new(model.parameters(), AdamW::new(0.01)).precision(Precision::FP16);
    /// let x = Tensor::randn(&[8, 4], Device::Cpu)?;
    /// assert_eq!(optimizer.autocast(|| model.forward(&x))?.dtype(), DType::F16);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn autocast<R>(&self, forward: impl FnOnce() -> R) -> R {
        // Errors are ignored here, because `backward` meets them again and reports them.
        if self.require_unmoved().is_err() {
            return crate::autocast(self.precision, forward);
        }
        let scale =
            self.apply_recipe().ok().and(self.scaler.mode()).and_then(|_| self.scale().ok());
        self.announce_kept();
        let kept_in_fp32 = self.groups.kept_in_fp32().cloned();
        let amax_history = self.amax_history().ok().flatten().cloned();
        Context {
            loss_scale: scale.map(Arc::new),
            kept_in_fp32,
            amax_history,
            ..Context::current()
        }
        .enter(|| crate::autocast(self.precision, forward))
    }

    /// Fails if a setting is out of range, or if the last 50 steps were all skipped. `backward`
    /// checks this itself; call it to find out sooner.
    pub fn check(&self) -> Result<()> {
        self.groups.require_same_run()?;
        self.require_unmoved()?;
        self.parallel.check(&self.groups, self.precision)?;
        self.groups.check(self.precision)?;
        self.precision.check()?;
        not_negative("the clip norm", self.clip_norm)?;
        self.scaler.check()
    }

    /// Adds the gradients of `loss` for this optimizer's parameters, and for no others. After
    /// several calls, `step` uses their mean, so there is no need to divide the loss. For their
    /// sum, see [`sum_losses`](Self::sum_losses).
    ///
    /// ```
    /// # use halfstep::optim::{Optimizer, Sgd};
    /// # let w = halfstep::Parameter::new(&halfstep::Tensor::randn(&[], halfstep::Device::Cpu)?)?;
    /// let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.1));
    /// for slope in [1.0, 3.0] {
    ///     optimizer.backward(&(w.value() * slope)?)?;
    /// }
    /// assert_eq!(optimizer.step()?.grad_norm, 2.0);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn backward(&mut self, loss: &Tensor) -> Result<()> {
        self.backward_weighted(loss, 1.0)
    }

    /// Runs [`backward`](Self::backward) for one of several micro-batches of unequal size. `step`
    /// uses the mean under these weights, which are usually the numbers of targets. If a backward
    /// pass fails, the gradients since the last step are dropped.
    ///
    /// ```
    /// # use halfstep::optim::{Optimizer, Sgd};
    /// # let w = halfstep::Parameter::new(&halfstep::Tensor::randn(&[], halfstep::Device::Cpu)?)?;
    /// let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.1));
    /// optimizer.backward_weighted(&(w.value() * 1.0)?, 30.0)?; // This loss covers 30 tokens.
    /// optimizer.backward_weighted(&(w.value() * 5.0)?, 10.0)?;
    /// assert!((optimizer.step()?.grad_norm - 2.0).abs() < 1e-6);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn backward_weighted(&mut self, loss: &Tensor, weight: f64) -> Result<()> {
        self.check()?;
        require!(
            self.is_grads_only() || !Context::read(|context| context.replaying),
            "backward",
            "a step that the lab may replay can use only the optimizer that its closure is given"
        );
        if !self.is_grads_only() {
            let params = self.groups.params();
            require_trainable(loss, |id| params.iter().any(|x| x.parameter.id() == id))?;
        }
        self.apply_recipe()?;
        self.amax_history()?;
        require!(loss.len() == 1, "backward", "the loss must have one element, not be {loss:?}");
        require!(weight >= 0.0 && weight.is_finite(), "backward", "the weight cannot be {weight}");
        require!(
            self.scaler.mode().is_some() || !passes_through(loss, DType::F16),
            "backward",
            "FP16 gradients underflow without loss scaling: add +loss-scale=dynamic to the recipe, \
             or give the optimizer precision(Precision::FP16), or \
             loss_scale(LossScale::Static(1.0)) to go without"
        );
        self.inspect_first_pass(loss);

        let scale = self.scale()?;
        let mut buffers = self.gradients.take().map_or_else(|| self.begin_step(), Ok)?;
        let buckets = || self.parallel.buckets_of_pass(loss, &buffers, &self.groups);
        let buckets = self.is_distributed().then(buckets).flatten();
        buffers.accumulate(loss, &scale, weight, &self.groups, buckets)?;
        self.gradients = Some(buffers);
        Ok(())
    }

    /// Makes the empty buffers for a step's first backward pass. Before the very first one, the
    /// ranks check that they have the same settings, and take rank 0's stream of roundings.
    fn begin_step(&mut self) -> Result<GradBuffers> {
        let mut reducer = None;
        if self.is_distributed() {
            if self.parallel.must_compare_settings() {
                self.parallel.compare_settings(&self.groups, self.settings())?;
                self.rounding_rng = ranks::gather(&self.rounding_rng)?[0];
                // The wait for the other ranks to start does not count toward the first step.
                Wait::OtherRanks.take();
            }
            reducer = Some(self.parallel.reducer(self.device()?));
        }
        let is_watched = self.is_distributed() && self.stats_level == StatsLevel::Detail;
        let keeps_local = is_watched && !self.has_sharded_weights();
        Ok(GradBuffers::new(self.groups.params().len(), keeps_local, self.sums_losses, reducer))
    }

    /// Notes how the first forward pass ran, and warns if none of its ops ran in the recipe's format.
    fn inspect_first_pass(&mut self, loss: &Tensor) {
        if self.uses_precision.is_some() || self.is_grads_only() {
            return;
        }
        let Precision { forward, backward, .. } = self.precision;
        let is_used = forward.is_exact() && backward.is_exact() || ran_in(loss, self.precision);
        self.uses_precision = Some(is_used);
        self.emulates = was_emulated(loss);
        if !is_used && !self.is_observed && ranks::rank() == 0 && !is_dry() {
            _ = writeln!(
                std::io::stderr(),
                "warning: the optimizer's precision is {}, but no op of the forward pass ran in it; \
                 wrap that pass in optimizer.autocast",
                self.precision
            );
        }
    }

    /// Unscales and clips the gradients, updates the weights and their 16-bit copies, adjusts the
    /// loss scale, and clears the gradients. If a gradient is not finite, the update is skipped.
    ///
    /// ```
    /// # use halfstep::optim::{Optimizer, Sgd};
    /// # use halfstep::Precision;
    /// # let w = halfstep::Parameter::new(&halfstep::Tensor::randn(&[], halfstep::Device::Cpu)?)?;
    /// let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.1)).precision(Precision::FP16);
    /// optimizer.backward(&(w.value() * f64::INFINITY)?)?;
    /// let first = optimizer.step()?;
    /// assert!(first.skipped);
    ///
    /// optimizer.backward(&w.value())?;
    /// assert_eq!(optimizer.step()?.loss_scale, first.loss_scale / 2.0);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn step(&mut self) -> Result<Step> {
        self.check()?;
        require!(!self.is_idle(), "step", "there are no gradients; call backward before each step");
        let rates = self.rates()?;
        let sums = self.reduce_gradients(&rates)?;
        // The lab's replays update nothing, and there is no loss if every micro-batch had the weight 0.
        if self.is_grads_only() || sums.loss.is_none() {
            return self.step_without_update(sums, rates[0]);
        }
        let in_fp32 = Vec::from_iter(rates.iter().map(|&rate| rate as f32));
        let rates_on_device = Tensor::from_slice(&in_fp32, &[rates.len()], self.device()?)?;
        let queued = self.queue_step(sums, &rates, &rates_on_device)?;
        self.finish_step(&queued, &rates)
    }

    /// The loss scale, as a tensor on the parameters' device.
    fn scale(&self) -> Result<Tensor> {
        self.scaler.scale(|| self.groups.require_same_run().and(self.device()))
    }

    /// Whether this is the [stand-in](Self::grads_only) with which the lab replays a step.
    fn is_grads_only(&self) -> bool {
        self.stats_level == StatsLevel::GradsOnly
    }

    /// Whether gradients are summed over ranks. The lab replays a step on each rank separately,
    /// unless the weights are sharded.
    fn is_distributed(&self) -> bool {
        ranks::is_joined() && !self.is_grads_only() || self.has_sharded_weights()
    }

    /// Converts the parameters to the recipe's weight format, unless that has been done.
    pub(crate) fn apply_recipe(&self) -> Result<()> {
        if self.is_grads_only() { Ok(()) } else { self.groups.apply_recipe(self.precision) }
    }

    pub(crate) fn device(&self) -> Result<Device> {
        self.groups.device()
    }

    /// The recipe, with the loss scale that is in use.
    pub(crate) fn recipe(&self) -> Precision {
        Precision { loss_scale: self.scaler.mode(), ..self.precision }
    }

    /// Whether the optimizer is between steps, and so holds no gradients.
    pub(crate) fn is_idle(&self) -> bool {
        self.gradients.is_none()
    }

    pub(crate) fn keeps_in_fp32(&self, parameter: &Parameter) -> bool {
        self.groups.is_kept_in_fp32(parameter)
    }

    pub(crate) fn has_updated(&self) -> bool {
        self.scaler.latest().updates > 0
    }

    /// Drops the gradients since the last step. A dry run cannot drop those of a real optimizer.
    pub(crate) fn drop_gradients(&mut self) {
        self.gradients.take_if(|_| self.groups.require_same_run().is_ok());
    }
}
