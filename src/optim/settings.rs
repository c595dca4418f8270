//! The settings of an [`Optimizer`], and the text by which ranks and checkpoints compare them.

use super::{Optimizer, Schedule};
use crate::checkpoint::contents::Settings;
use crate::{DType, LossScale, Parameter, Precision, Result};

impl Optimizer {
    /// Sets the schedule that multiplies every group's learning rate.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Sets a group's base learning rate, which the schedule still multiplies.
    ///
    /// ```
    /// # use halfstep::optim::{Optimizer, Sgd};
    /// # let w = halfstep::Parameter::new(&halfstep::Tensor::randn(&[], halfstep::Device::Cpu)?)?;
    /// let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.1));
    /// optimizer.set_lr(0, 0.01)?;
    /// optimizer.backward(&w.value())?;
    /// assert_eq!(optimizer.step()?.lr, 0.01);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn set_lr(&mut self, group: usize, lr: f64) -> Result<()> {
        self.groups.set_lr(group, lr)
    }

    /// Clips the global norm of the unscaled gradients to this value. 0 turns clipping off.
    pub fn clip_norm(self, clip_norm: f64) -> Self {
        Self { clip_norm, ..self }
    }

    /// Sets whether a step uses the sum of the losses that `backward` was given, as PyTorch does, and
    /// not their mean. [Ranks](crate::ranks) are averaged either way.
    ///
    /// ```
    /// # use halfstep::optim::{Optimizer, Sgd};
    /// # let w = halfstep::Parameter::new(&halfstep::Tensor::randn(&[], halfstep::Device::Cpu)?)?;
    /// let mut optimizer = Optimizer::new([w.clone()], Sgd::new(0.1)).sum_losses(true);
    /// for slope in [1.0, 3.0] {
    ///     optimizer.backward(&(w.value() * slope)?)?;
    /// }
    /// assert_eq!(optimizer.step()?.grad_norm, 4.0);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn sum_losses(self, sums_losses: bool) -> Self {
        Self { sums_losses, ..self }
    }

    /// Sets the recipe, which governs [`autocast`](Self::autocast), the loss scale, and the formats
    /// of the weights and the moments.
    ///
    /// A recipe without master weights rounds the parameters at the first forward pass. In 16 bits
    /// they then take half the memory, and outside their autocast they still read as FP32.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.scaler.set_default(precision.loss_scale);
        if precision != self.precision && !self.is_grads_only() {
            self.amax_history.take();
        }
        Self { precision, ..self }
    }

    /// Exempts the modules of these parameters from the recipe. The ops that belong to those
    /// modules run in FP32 under any autocast, and their weights and moments stay FP32.
    /// [`Module::parameters_matching`](crate::nn::Module::parameters_matching) finds parameters by
    /// path.
    pub fn keep_fp32(mut self, parameters: impl IntoIterator<Item = Parameter>) -> Self {
        parameters.into_iter().for_each(|parameter| self.groups.keep_in_fp32(&parameter));
        self.announce_kept();
        self
    }

    /// Of several optimizers of one model, the latest to be set up or used says what stays in FP32.
    /// The lab's stand-in has no say.
    pub(super) fn announce_kept(&self) {
        if !self.is_grads_only() {
            self.groups.announce_kept();
        }
    }

    /// Sets whether the optimizer's state is kept in pinned host memory. Each parameter's state is
    /// then copied to the GPU while the parameter before it is updated. Offloading changes no bit
    /// of a result, and on the CPU it is an error.
    pub fn offload(mut self, offloads: bool) -> Self {
        self.groups.set_offload(offloads);
        self
    }

    /// Sets whether each [rank](crate::ranks) keeps and updates only its shard of every parameter's
    /// state and summed gradient, as in ZeRO. Set it before the first step. It needs built-in rules,
    /// and weights and moments whose formats are not scaled. An optimizer of
    /// [sharded weights](crate::nn::shard_weights) always does this.
    pub fn shard(mut self, shards: bool) -> Self {
        self.parallel.set_sharding(shards);
        self
    }

    /// Sets the dtype in which gradients travel between [ranks](crate::ranks): F32, or BF16 for half
    /// the bytes.
    pub fn reduce_dtype(mut self, dtype: DType) -> Self {
        self.parallel.set_reduce_dtype(dtype);
        self
    }

    /// Overrides the recipe's loss scale. Set it before the first forward pass.
    pub fn loss_scale(mut self, loss_scale: LossScale) -> Self {
        self.scaler.set_override(loss_scale);
        self
    }

    /// The settings that all ranks, and a resumed run, must share. Checkpoints store these names
    /// and values and compare them as text, so their wording can never change.
    pub(super) fn settings(&self) -> Settings {
        let own = [
            ("precision", self.recipe().to_string()),
            ("clip norm", self.clip_norm.to_string()),
            ("count of parameters kept in FP32", self.groups.indices_in_fp32().len().to_string()),
        ];
        let own = own.map(|(name, value)| (format!("the optimizer's {name}"), value));
        let rules = self.groups.rules().iter().enumerate().map(|(i, rule)| {
            let value = format!("{}, decay {}", rule.inner.stored_name(), rule.weight_decay);
            (format!("the rule of group {i}"), value)
        });
        let summing = ("the optimizer's reduction of losses".to_owned(), "sum".to_owned());
        rules.chain(own).chain(self.sums_losses.then_some(summing)).collect()
    }
}
