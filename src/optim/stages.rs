//! The stages of [`Optimizer::step`], in their order. A captured step runs the same ones.

use super::gradients::GradSums;
use super::update::QueuedStep;
use super::{Optimizer, StatsLevel, Step, UpdateStats, in_optimizer_phase, not_negative, parallel};
use crate::base::error::require;
use crate::{Result, Tensor};

impl Optimizer {
    /// Each group's learning rate in the next update.
    pub(super) fn rates(&self) -> Result<Vec<f64>> {
        let factor = self.schedule.factor(u64::from(self.scaler.latest().updates) + 1);
        let rates = Vec::from_iter(self.groups.rules().iter().map(|rule| rule.lr * factor));
        rates.iter().try_for_each(|&rate| not_negative("the scheduled learning rate", rate))?;
        Ok(rates)
    }

    /// Takes the gradients out of their buffers, and sums them over the ranks if there are several.
    pub(super) fn reduce_gradients(&mut self, rates: &[f64]) -> Result<GradSums> {
        let buffers = self.gradients.take().expect("a backward pass came before");
        if !self.is_distributed() {
            return Ok(buffers.into_sums());
        }
        let (mut sums, comm) =
            in_optimizer_phase(|| self.parallel.reduce(buffers, &self.groups, rates))?;
        self.report.comm = Some(comm);
        let is_shown = matches!(self.stats_level, StatsLevel::Detail | StatsLevel::GradsOnly);
        if is_shown && self.has_sharded_weights() {
            let mean = |shard: &Tensor, shape: &[usize]| {
                Ok(Tensor::from_shard(&in_optimizer_phase(|| shard / sums.weight)?, shape))
            };
            let pairs = sums.gradients.iter().zip(self.groups.params());
            let means = pairs.map(|(sum, param)| {
                sum.as_ref().map(|x| mean(x, param.parameter.stored().shape())).transpose()
            });
            sums.local = means.collect::<Result<_>>()?;
        }
        Ok(sums)
    }

    /// Runs the first half of a step, which queues its kernels. A CUDA graph can record this half,
    /// and that is why the kernels read their learning rates from `rates_on_device`.
    pub(super) fn queue_step(
        &mut self,
        sums: GradSums,
        rates: &[f64],
        rates_on_device: &Tensor,
    ) -> Result<QueuedStep> {
        in_optimizer_phase(|| self.advance_amax_history())?;
        let Self { groups, scaler, parallel, .. } = self;
        let GradSums { gradients, loss, weight, local } = sums;
        let loss = loss.expect("some micro-batch had a weight");
        in_optimizer_phase(|| {
            let entries = groups.entries(gradients, scaler);
            let shards = parallel.copy_shards(groups, &entries)?;
            // Memory is allocated before anything changes, so that running out of it does no harm.
            groups.allocate_state(&entries)?;
            let mut queued = QueuedStep::new(
                &entries,
                local,
                self.stats_level,
                self.rounding_rng,
                loss.device(),
            )?;
            scaler.decide(&entries, &loss, weight, self.clip_norm, parallel.is_sharded())?;
            groups
                .run_unfused_rules(&entries, &mut queued, scaler, rates)
                .inspect_err(|_| scaler.undo_decision())?;
            groups.launch_fused_rules(entries, &mut queued, scaler, rates_on_device)?;
            parallel::gather_weights(groups, shards)?;
            Ok(queued)
        })
    }

    /// Runs the second half of a step, which waits for the device and then works on the host.
    pub(super) fn finish_step(&mut self, queued: &QueuedStep, rates: &[f64]) -> Result<Step> {
        let decision = self.scaler.update()?;
        self.report.updates = in_optimizer_phase(|| {
            self.groups.finish_updates(queued, decision, self.parallel.is_sharded())
        })?;
        if let Some(comm) = &mut self.report.comm {
            comm.after = parallel::take_waited_ms();
        }
        Ok(Step {
            loss: decision.loss.into(),
            grad_norm: decision.grad_norm.into(),
            lr: rates[0],
            loss_scale: decision.used_scale.into(),
            skipped: decision.is_skipped(),
        })
    }

    /// Ends a step that changes no weight. A [grads-only](Self::grads_only) optimizer puts its
    /// gradients in the report.
    pub(super) fn step_without_update(&mut self, sums: GradSums, lr: f64) -> Result<Step> {
        if self.is_grads_only() {
            require!(
                self.report.updates.is_none(),
                "step",
                "a step that the lab may replay must step only once"
            );
            let gradients = if self.has_sharded_weights() { sums.local } else { sums.gradients };
            let pairs = self.groups.params().iter().zip(gradients);
            let stats = pairs.map(|(param, gradient)| UpdateStats::new(&param.parameter, gradient));
            self.report.updates = Some(stats.collect());
        }
        let loss = sums.loss.map_or(Ok(0.0), |sum| sum.item().map(|sum| sum / sums.weight))?;
        let loss_scale = self.scaler.latest().loss_scale.into();
        Ok(Step { loss, grad_norm: 0.0, lr, loss_scale, skipped: false })
    }
}
