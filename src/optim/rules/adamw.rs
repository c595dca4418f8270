//! AdamW. Its arithmetic is in `fused/cpu.rs` and `kernels/optimizer.cu`.

use super::{Rule, UpdateRule, fraction, positive};
use crate::Result;
use crate::optim::fused::{FusedKernel, FusedRule, RuleArgs};

/// Adam with decoupled weight decay. One kernel updates a whole group. The defaults are PyTorch's.
///
/// ```
/// use halfstep::optim::{AdamW, Optimizer};
/// use halfstep::{Device, Parameter, Tensor};
///
/// let w = Parameter::new(&Tensor::from_slice(&[1f32], &[], Device::Cpu)?)?;
/// let mut optimizer = Optimizer::new([w.clone()], AdamW::new(0.1).betas(0.9, 0.95));
/// optimizer.backward(&(w.value() * 1000.0)?)?;
/// optimizer.step()?;
/// // Adam's first update is as long as the learning rate, however large the gradient is.
/// assert!((w.value().item()? - 0.9).abs() < 1e-6);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct AdamW {
    lr: f64,
    betas: [f64; 2],
    epsilon: f64,
    weight_decay: f64,
}

impl AdamW {
    /// Creates the rule with this learning rate.
    pub fn new(lr: f64) -> Self {
        Self { lr, betas: [0.9, 0.999], epsilon: 1e-8, weight_decay: 0.01 }
    }

    /// Sets the decay rates of the first and second moments. The defaults are 0.9 and 0.999.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// Sets the number that is added to the square root of the second moment. The default is 1e-8.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets the weight decay, which is 0.01 by default. Only parameters with two or more axes
    /// decay, so biases and norms do not.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

impl UpdateRule for AdamW {
    fn stored_name(&self) -> String {
        let betas = self.betas.map(|beta| beta as f32);
        format!("2 moments, betas {betas:?}, epsilon {:e}", self.epsilon as f32)
    }

    fn description(&self) -> String {
        format!("AdamW (betas {}, {}; epsilon {:e})", self.betas[0], self.betas[1], self.epsilon)
    }

    fn check(&self) -> Result<()> {
        positive("epsilon", self.epsilon)?;
        fraction("the first beta", self.betas[0])?;
        fraction("the second beta", self.betas[1])
    }

    fn fused(&self) -> Option<FusedRule> {
        let args = RuleArgs {
            moments: 2,
            betas: self.betas.map(|beta| beta as f32),
            one_minus_betas: self.betas.map(|beta| (1.0 - beta) as f32),
            epsilon: self.epsilon as f32,
        };
        Some(FusedRule { kernel: FusedKernel::AdamW, args })
    }
}

impl From<AdamW> for Rule {
    fn from(rule: AdamW) -> Self {
        Self { lr: rule.lr, weight_decay: rule.weight_decay, inner: Box::new(rule) }
    }
}
