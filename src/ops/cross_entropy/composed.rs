//! Cross entropy as a composition of other ops. It serves the settings that the fused kernels lack,
//! and their second derivatives.

use super::CrossEntropy;
use crate::ops::Reduction;
use crate::{Result, Tensor};

impl CrossEntropy {
    /// Computes the loss of `logits`, whose classes are on the last axis. The caller has checked the
    /// `targets` and the classes' `weights`.
    pub(super) fn composed(
        self,
        logits: &Tensor,
        targets: &Tensor,
        weights: Option<&Tensor>,
    ) -> Result<Tensor> {
        let mut logits = logits.to_dtype(logits.dtype().wide())?;
        if !targets.dtype().is_float() {
            // An ignored row gets a gradient of 0, even if its logits are not finite.
            logits = targets.ge(0)?.unsqueeze(-1)?.if_else(logits, 0)?;
        }
        let z_losses = (self.z_loss > 0.0).then(|| logits.logsumexp(-1)?.pow(2)? * self.z_loss);
        self.of_log_probabilities(&logits.log_softmax(-1)?, targets, weights, z_losses.transpose()?)
    }

    /// Computes the loss from the log-softmax of the logits, and adds each row's z-loss.
    pub(super) fn of_log_probabilities(
        self,
        logs: &Tensor,
        targets: &Tensor,
        weights: Option<&Tensor>,
        z_losses: Option<Tensor>,
    ) -> Result<Tensor> {
        let classes = logs.shape()[logs.rank() - 1];
        let weighted = weights.map_or_else(|| Ok(logs.clone()), |weights| logs * weights)?;
        // A row's share is what it adds to the divisor of the mean.
        let (mut losses, counted, shares) = if targets.dtype().is_float() {
            let losses = (-(&weighted * targets)?.sum(-1)?)?;
            let shares = losses.ones_like()?;
            (losses, None, shares)
        } else {
            let all = Tensor::arange(0..classes as i64, logs.device())?;
            let is_target = targets.unsqueeze(-1)?.eq(all)?;
            let counted = targets.ge(0)?;
            let shares = match weights {
                Some(weights) => is_target.if_else(weights.to_dtype(logs.dtype())?, 0)?.sum(-1)?,
                None => counted.to_dtype(logs.dtype())?,
            };
            ((-is_target.if_else(&weighted, 0)?.sum(-1)?)?, Some(counted), shares)
        };
        if self.smoothing > 0.0 {
            let even = (weighted.sum(-1)? * (-self.smoothing / classes.max(1) as f64))?;
            losses = (losses * (1.0 - self.smoothing) + even)?;
        }
        if let Some(z_losses) = z_losses {
            losses = (losses + z_losses * &shares)?;
        }
        if let Some(counted) = counted {
            losses = counted.if_else(losses, 0)?;
        }
        if self.reduction != Reduction::Mean {
            return self.reduction.apply(losses);
        }
        let divisor = shares.sum(..)?;
        losses.sum(..)? / divisor.eq(0)?.if_else(1, divisor)?
    }
}
