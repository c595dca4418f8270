//! How a group of parameters follows its gradients.

use std::ops::Range;

use super::step::Fused;
use crate::{Error, Result, Tensor};

/// Adam with decoupled weight decay, fused for a whole group. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct AdamW {
    lr: f64,
    betas: [f64; 2],
    epsilon: f64,
    weight_decay: f64,
}

impl AdamW {
    /// The rule at this learning rate.
    pub fn new(lr: f64) -> Self {
        Self { lr, betas: [0.9, 0.999], epsilon: 1e-8, weight_decay: 0.01 }
    }

    /// The decay of the first and second moments (0.9, 0.999).
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// What is added to the root of the second moment (1e-8).
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The decay of parameters with two or more axes; biases and norms have none (0.01).
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

/// Stochastic gradient descent as PyTorch has it, fused for a whole group.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sgd {
    lr: f64,
    momentum: f64,
    weight_decay: f64,
}

impl Sgd {
    /// The rule at this learning rate, with no momentum and no decay.
    pub fn new(lr: f64) -> Self {
        Self { lr, momentum: 0.0, weight_decay: 0.0 }
    }

    /// The share of the last update's direction that the next one keeps.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// The multiple of each parameter of two or more axes that is added to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

/// What a [custom rule](Rule::custom) is given for one parameter.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update<'a> {
    /// The parameter's value.
    pub weight: &'a Tensor,
    /// Its gradient in FP32: averaged over micro-batches, unscaled, clipped and finite.
    pub grad: &'a Tensor,
    /// The rule's own tensors for this parameter, such as moments. They start empty.
    pub state: &'a mut Vec<Tensor>,
    /// The learning rate that the schedule gives.
    pub lr: f64,
    /// How many updates this parameter has had, with this one.
    pub count: u32,
}

type Custom = dyn Fn(Update) -> Result<Tensor> + Send;

pub(super) enum Kind {
    Fused(Fused),
    Custom(Box<Custom>),
}

/// An update rule with its learning rate: [`AdamW`], [`Sgd`], or your own.
pub struct Rule {
    pub(super) lr: f64,
    pub(super) weight_decay: f64,
    pub(super) kind: Kind,
    /// Settings that must be at least 0 and below 1, and epsilon, as they were given.
    shares: Vec<(&'static str, f64)>,
    epsilon: Option<f64>,
}

debug_with!([] Rule, lr, weight_decay);

impl From<AdamW> for Rule {
    fn from(AdamW { lr, betas, epsilon, weight_decay }: AdamW) -> Self {
        let gaps = betas.map(|beta| (1.0 - beta) as f32);
        let kind = Kind::Fused(Fused {
            moments: 2,
            betas: betas.map(|beta| beta as f32),
            gaps,
            epsilon: epsilon as f32,
        });
        let shares = vec![("the first beta", betas[0]), ("the second beta", betas[1])];
        Self { lr, weight_decay, kind, shares, epsilon: Some(epsilon) }
    }
}

impl From<Sgd> for Rule {
    fn from(Sgd { lr, momentum, weight_decay }: Sgd) -> Self {
        let fused = Fused {
            moments: (momentum != 0.0).into(),
            betas: [momentum as f32, 0.0],
            ..bytemuck::Zeroable::zeroed()
        };
        Self {
            lr,
            weight_decay,
            kind: Kind::Fused(fused),
            shares: vec![("the momentum", momentum)],
            epsilon: None,
        }
    }
}

/// Fails unless a setting is 0 or more, and finite in FP32.
pub(super) fn not_negative(name: &str, value: f64) -> Result<()> {
    within(name, value, 0.0..f32::MAX.into(), "0 or more, and finite in FP32")
}

/// Fails unless a setting is a positive, normal number in FP32.
pub(super) fn positive(name: &str, value: f64) -> Result<()> {
    within(name, value, f32::MIN_POSITIVE.into()..f32::MAX.into(), "positive and finite in FP32")
}

fn within(name: &str, value: f64, range: Range<f64>, words: &str) -> Result<()> {
    if range.contains(&value) {
        Ok(())
    } else {
        Err(Error::Setting(format!("{name} must be {words}, not {value:?}")))
    }
}

impl Rule {
    /// A rule of your own, which returns a parameter's new value. Loss scaling, skipped steps,
    /// clipping and the schedule are still done for you. If the rule fails for any parameter, or
    /// gives a value that is not finite, the step is an error and changes nothing.
    ///
    /// ```
    /// use halfstep::optim::Rule;
    ///
    /// let sign_descent = Rule::custom(0.01, |update| {
    ///     update.weight - update.grad.gt(0)?.if_else(update.lr, -update.lr)?
    /// });
    /// ```
    pub fn custom(lr: f64, update: impl Fn(Update) -> Result<Tensor> + Send + 'static) -> Self {
        Self {
            lr,
            weight_decay: 0.0,
            kind: Kind::Custom(Box::new(update)),
            shares: Vec::new(),
            epsilon: None,
        }
    }

    pub(super) fn fused(&self) -> Option<&Fused> {
        if let Kind::Fused(fused) = &self.kind { Some(fused) } else { None }
    }

    pub(super) fn check(&self) -> Result<()> {
        not_negative("the learning rate", self.lr)?;
        not_negative("the weight decay", self.weight_decay)?;
        self.epsilon.map_or(Ok(()), |epsilon| positive("epsilon", epsilon))?;
        self.shares
            .iter()
            .try_for_each(|&(name, share)| within(name, share, 0.0..1.0, "at least 0 and below 1"))
    }
}
