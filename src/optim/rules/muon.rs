//! Muon's settings. `fused/muon.rs` runs its update.

use super::{Rule, UpdateRule, fraction};
use crate::base::error::require;
use crate::optim::fused::{FusedKernel, FusedRule, RuleArgs};
use crate::{Parameter, Result};

/// Muon, which moves a matrix along its Nesterov momentum after making that nearly orthogonal.
///
/// It is `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, so it takes the learning rate and
/// the weight decay that suit AdamW. A parameter must be a matrix, or a stack of `[count, rows,
/// columns]` whose matrices are each updated alone. Give embeddings, the head, norms and biases to
/// [`AdamW`](super::AdamW), in a second group.
///
/// ```
/// use halfstep::models::{Gpt, GptConfig, LanguageModel};
/// use halfstep::optim::{AdamW, Muon, Optimizer};
/// use halfstep::{Device, Tensor};
///
/// let model = Gpt::new(&GptConfig::new(50, 32, 2, 2, 16), Device::Cpu)?;
/// let (matrices, others) = model.partition_parameters();
/// let mut optimizer = Optimizer::new(matrices, Muon::new(5e-3)).group(others, AdamW::new(5e-3));
/// let ids = Tensor::from_slice(&[7i64, 8, 9], &[1, 3], Device::Cpu)?;
/// optimizer.backward(&model.loss(&ids, &ids)?)?;
/// let before = optimizer.step()?.loss;
/// assert!(model.loss(&ids, &ids)?.item()? < before);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Muon {
    lr: f64,
    momentum: f64,
    weight_decay: f64,
}

impl Muon {
    /// Creates the rule with this learning rate.
    pub fn new(lr: f64) -> Self {
        Self { lr, momentum: 0.95, weight_decay: 0.1 }
    }

    /// Sets the decay rate of the gradients' moving average. The default is 0.95.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Sets the decoupled weight decay, which is 0.1 by default.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

impl UpdateRule for Muon {
    fn stored_name(&self) -> String {
        format!("Muon (momentum {})", self.momentum)
    }

    fn check(&self) -> Result<()> {
        fraction("the momentum", self.momentum)
    }

    fn check_parameter(&self, parameter: &Parameter) -> Result<()> {
        require!(
            matches!(parameter.stored().rank(), 2 | 3),
            "optimizer",
            "Muon updates only matrices and stacks of them; put {parameter:?} in a group with AdamW"
        );
        Ok(())
    }

    fn fused(&self) -> Option<FusedRule> {
        let args = RuleArgs {
            moments: 1,
            betas: [self.momentum as f32, 0.0],
            one_minus_betas: [(1.0 - self.momentum) as f32, 0.0],
            epsilon: 0.0,
        };
        Some(FusedRule { kernel: FusedKernel::Nesterov, args })
    }
}

impl From<Muon> for Rule {
    fn from(rule: Muon) -> Self {
        Self { lr: rule.lr, weight_decay: rule.weight_decay, inner: Box::new(rule) }
    }
}
