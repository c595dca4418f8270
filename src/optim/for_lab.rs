//! What the lab asks of an optimizer: statistics of a step, and a stand-in that replays one.

use super::{Optimizer, Sgd, StatsLevel, StepReport};
use crate::tensor::observer::Wait;
use crate::{LossScale, Precision};

impl Optimizer {
    /// Makes the next step collect statistics at `level`, for [`Optimizer::take_report`]. From now
    /// on the caller, and not the optimizer, warns of a precision that no op uses.
    pub(crate) fn start_report(&mut self, level: StatsLevel) {
        self.is_observed = true;
        self.stats_level = level;
        // Earlier waits for other ranks do not count toward that step.
        Wait::OtherRanks.take();
    }

    /// Turns off the warning about a precision that no op uses, for a check of the update alone.
    #[cfg(feature = "check")]
    pub(crate) fn without_autocast(mut self) -> Self {
        self.uses_precision = Some(true);
        self
    }

    /// Returns the statistics of the latest step, and stops collecting them.
    pub(crate) fn take_report(&mut self) -> StepReport {
        self.stats_level = StatsLevel::Off;
        std::mem::take(&mut self.report)
    }

    /// Whether the forward pass of the first step ran no op in this optimizer's precision.
    pub(crate) fn precision_is_unused(&self) -> bool {
        self.uses_precision == Some(false)
    }

    /// Returns an optimizer of the same parameters that collects gradients and updates nothing. The
    /// lab replays a step with it. Given a loss scale it has this optimizer's precision, and
    /// otherwise FP32.
    pub(crate) fn grads_only(&self, loss_scale: Option<f64>) -> Self {
        let groups = self.groups.without_state();
        let amax_history = self.amax_history.clone();
        Self {
            groups,
            amax_history,
            parallel: self.parallel.for_replay(),
            sums_losses: self.sums_losses,
            stats_level: StatsLevel::GradsOnly,
            ..Self::new([], Sgd::new(0.0))
        }
        .precision(if loss_scale.is_some() { self.precision } else { Precision::FP32 })
        .loss_scale(LossScale::Static(loss_scale.unwrap_or(1.0)))
    }

    /// Whether any parameter is sharded. All ranks must then replay a step together, and a replay gives
    /// each of them the same loss and the same sharded gradients.
    pub(crate) fn has_sharded_weights(&self) -> bool {
        self.parallel.has_sharded_weights()
    }

    /// Whether the first step emulated a format in any product. Even on FP8 tensor cores, a
    /// convolution does.
    pub(crate) fn emulates(&self) -> bool {
        self.emulates
    }
}
