//! SGD. Its arithmetic is in `fused/cpu.rs` and `kernels/optimizer.cu`.

use super::{Rule, UpdateRule, fraction};
use crate::Result;
use crate::optim::fused::{FusedKernel, FusedRule, RuleArgs};

/// Stochastic gradient descent, as PyTorch defines it. One kernel updates a whole group.
///
/// ```
/// use halfstep::optim::{Optimizer, Sgd};
/// use halfstep::{Device, Parameter, Tensor};
///
/// let w = Parameter::new(&Tensor::from_slice(&[0f32], &[], Device::Cpu)?)?;
/// let mut optimizer = Optimizer::new([w.clone()], Sgd::new(1.0).momentum(0.5));
/// for _ in 0..2 {
///     optimizer.backward(&w.value())?; // The gradient is 1.
///     optimizer.step()?;
/// }
/// assert_eq!(w.value().item()?, -1.0 - 1.5);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sgd {
    lr: f64,
    momentum: f64,
    weight_decay: f64,
}

impl Sgd {
    /// Creates the rule with this learning rate, no momentum and no weight decay.
    pub fn new(lr: f64) -> Self {
        Self { lr, momentum: 0.0, weight_decay: 0.0 }
    }

    /// Sets the momentum, which is the fraction of the last update's direction that the next one
    /// keeps.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Sets the multiple of a parameter that is added to its gradient. Only parameters with two or
    /// more axes decay, so biases and norms do not.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// The number of momentum buffers for each parameter, which is 0 or 1.
    fn buffers(&self) -> u32 {
        (self.momentum != 0.0).into()
    }
}

impl UpdateRule for Sgd {
    fn stored_name(&self) -> String {
        format!("{} moments, betas [{:?}, 0.0], epsilon 0e0", self.buffers(), self.momentum as f32)
    }

    fn description(&self) -> String {
        format!("SGD (momentum {})", self.momentum)
    }

    fn check(&self) -> Result<()> {
        fraction("the momentum", self.momentum)
    }

    fn fused(&self) -> Option<FusedRule> {
        let betas = [self.momentum as f32, 0.0];
        let args = RuleArgs { moments: self.buffers(), betas, ..Default::default() };
        let kernel = if self.momentum == 0.0 { FusedKernel::Sgd } else { FusedKernel::SgdMomentum };
        Some(FusedRule { kernel, args })
    }
}

impl From<Sgd> for Rule {
    fn from(rule: Sgd) -> Self {
        Self { lr: rule.lr, weight_decay: rule.weight_decay, inner: Box::new(rule) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::optim::AdamW;

    #[test]
    fn stored_names_are_those_of_released_checkpoints() {
        assert_eq!(Sgd::new(1.0).stored_name(), "0 moments, betas [0.0, 0.0], epsilon 0e0");
        assert_eq!(
            Sgd::new(1.0).momentum(0.9).stored_name(),
            "1 moments, betas [0.9, 0.0], epsilon 0e0"
        );
        assert_eq!(AdamW::new(1.0).stored_name(), "2 moments, betas [0.9, 0.999], epsilon 1e-8");
    }
}
