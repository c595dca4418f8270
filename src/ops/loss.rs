//! Losses that compare a prediction with a target of the same shape. They are computed in FP32 or
//! wider.

use super::pointwise::Binary;
use super::pointwise::Derivative::{Of, OfBoth, One};
use super::require_float;
use crate::base::error::require;
use crate::device::math::{Real, greater, lesser, sigmoid};
use crate::tensor::map::function;
use crate::{Result, Tensor};

static HUBER: Binary = Binary::new(
    &function!("huber", |x, delta| if x.abs() <= delta {
        0.5 * x * x
    } else {
        delta * (x.abs() - 0.5 * delta)
    }),
    OfBoth(
        &function!("huber_grad", |grad, x, delta| grad * lesser(greater(x, -delta), delta)),
        |grad, x, delta| grad * x.maximum((-delta)?)?.minimum(delta),
    ),
    One,
);
static BCE: Binary = Binary::new(
    &function!("bce", |x, y| greater(x, 0.0) - x * y + (-x.abs()).exponential().ln_1p()),
    OfBoth(&function!("bce_logit_grad", |grad, x, y| grad * (sigmoid(x).0 - y)), |grad, x, y| {
        grad * (x.sigmoid()? - y)
    }),
    Of(0, &function!("bce_target_grad", |grad, x| -grad * x), |grad, x| -grad * x),
);

/// What a [`Loss`] or a [`CrossEntropy`](super::CrossEntropy) does with its terms, as `reduction=`
/// says in PyTorch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// The result is the mean of the terms, or 0 if there are none.
    #[default]
    Mean,
    /// The result is the sum of the terms.
    Sum,
    /// The result is the sum of the terms divided by the size of their first axis.
    BatchMean,
    /// The result is the terms themselves.
    None,
}

impl Reduction {
    pub(super) fn apply(self, terms: Tensor) -> Result<Tensor> {
        match self {
            Self::None => Ok(terms),
            Self::Mean if !terms.is_empty() => terms.mean(..),
            Self::Mean | Self::Sum => terms.sum(..),
            Self::BatchMean => {
                terms.sum(..)? / terms.shape().first().map_or(1, |&size| size.max(1))
            }
        }
    }
}

/// A loss with a term for each element, and the [`Reduction`] of those terms. It is like PyTorch's
/// `nn.MSELoss` and its kin, while [`mse_loss`] and the other functions have the default reduction.
///
/// ```
/// use halfstep::ops::{Loss, Reduction};
/// use halfstep::{Device, Tensor};
///
/// let prediction = Tensor::from_slice(&[1.0f32, 5.0], &[2], Device::Cpu)?;
/// let target = Tensor::from_slice(&[1.0f32, 2.0], &[2], Device::Cpu)?;
/// let terms = Loss::mse().reduction(Reduction::None).apply(&prediction, &target)?;
/// assert_eq!(terms.to_vec::<f32>()?, [0.0, 9.0]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Loss {
    kind: Kind,
    reduction: Reduction,
}

#[derive(Clone, Debug)]
enum Kind {
    Mse,
    L1,
    Huber { delta: f64 },
    Bce { pos_weight: Option<Tensor> },
    KlDiv { log_target: bool },
}

impl Loss {
    fn mean_of(kind: Kind) -> Self {
        Self { kind, reduction: Reduction::Mean }
    }

    /// Makes the loss of [`mse_loss`].
    pub fn mse() -> Self {
        Self::mean_of(Kind::Mse)
    }

    /// Makes the loss of [`l1_loss`].
    pub fn l1() -> Self {
        Self::mean_of(Kind::L1)
    }

    /// Makes the loss of [`huber_loss`].
    pub fn huber(delta: f64) -> Self {
        Self::mean_of(Kind::Huber { delta })
    }

    /// Makes the loss of [`bce_with_logits`].
    pub fn bce_with_logits() -> Self {
        Self::mean_of(Kind::Bce { pos_weight: None })
    }

    /// Makes the loss of [`bce_with_logits`], with the part for a positive target multiplied by
    /// `pos_weight`. That broadcasts to the logits, so a vector has a weight for each class.
    pub fn bce_with_pos_weight(pos_weight: &Tensor) -> Self {
        Self::mean_of(Kind::Bce { pos_weight: Some(pos_weight.clone()) })
    }

    /// Makes the loss of [`kl_div`], whose reduction is [`Reduction::BatchMean`].
    pub fn kl_div() -> Self {
        Self { kind: Kind::KlDiv { log_target: false }, reduction: Reduction::BatchMean }
    }

    /// Makes the loss of [`kl_div`] for a target of log-probabilities, as `log_target=True` does.
    pub fn kl_div_log_target() -> Self {
        Self { kind: Kind::KlDiv { log_target: true }, ..Self::kl_div() }
    }

    /// Sets what is done with the terms.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// Computes the loss, in FP32 or wider. The shapes do not broadcast, because that is nearly
    /// always a mistake here, as in `[n, 1]` against `[n]`.
    pub fn apply(&self, prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
        let op = self.kind.name();
        require_float(op, prediction)?;
        let alike = prediction.shape() == target.shape() && prediction.device() == target.device();
        require!(
            alike,
            op,
            "the prediction {prediction:?} and the target {target:?} differ in shape or device"
        );
        let prediction = prediction.to_dtype(prediction.dtype().wide())?;
        self.reduction.apply(self.kind.terms(prediction, target)?)
    }
}

impl Kind {
    fn name(&self) -> &'static str {
        match self {
            Self::Mse => "mse_loss",
            Self::L1 => "l1_loss",
            Self::Huber { .. } => "huber_loss",
            Self::Bce { .. } => "bce_with_logits",
            Self::KlDiv { .. } => "kl_div",
        }
    }

    /// Computes each element's term from the widened prediction `x`.
    fn terms(&self, x: Tensor, target: &Tensor) -> Result<Tensor> {
        let wide_target = || target.to_dtype(target.dtype().promote(x.dtype()));
        match *self {
            Self::Mse => (x - target).and_then(|error| &error * &error),
            Self::L1 => (x - target)?.abs(),
            Self::Huber { delta } => {
                require!(delta > 0.0, self.name(), "delta must be positive, not {delta}");
                HUBER.apply((x - target)?, delta)
            }
            Self::Bce { pos_weight: None } => BCE.apply(x, target),
            Self::Bce { pos_weight: Some(ref weight) } => {
                let fits = weight.layout.broadcast_to(x.shape()).is_some();
                require!(
                    fits && weight.device() == x.device(),
                    self.name(),
                    "the pos_weight {weight:?} does not fit the logits {x:?}"
                );
                let target = wide_target()?;
                let positive = (&target * weight * (-&x)?.softplus()?)?;
                positive + (1.0 - target) * x.softplus()?
            }
            Self::KlDiv { log_target: true } => {
                let logs = wide_target()?;
                let target = logs.exp()?;
                let is_absent = target.eq(0)?;
                target * is_absent.if_else(0, (logs - x)?)?
            }
            Self::KlDiv { log_target: false } => {
                let target = wide_target()?;
                let is_absent = target.eq(0)?;
                let logs = is_absent.if_else(1, &target)?.log()?;
                target * is_absent.if_else(0, (logs - x)?)?
            }
        }
    }
}

/// Computes the mean squared error. The shapes must be equal, and the result is FP32 or wider.
///
/// ```
/// use halfstep::{Device, Tensor, ops};
///
/// let prediction = Tensor::from_slice(&[1.0f32, 5.0], &[2], Device::Cpu)?;
/// let target = Tensor::from_slice(&[1.0f32, 2.0], &[2], Device::Cpu)?;
/// assert_eq!(ops::mse_loss(&prediction, &target)?.item()?, 4.5);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn mse_loss(prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
    Loss::mse().apply(prediction, target)
}

/// Computes the mean absolute error, with shapes and dtypes as in [`mse_loss`].
pub fn l1_loss(prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
    Loss::l1().apply(prediction, target)
}

/// Computes the mean Huber loss, which is half the squared error up to `delta` and linear beyond
/// that. Shapes and dtypes are as in [`mse_loss`].
pub fn huber_loss(prediction: &Tensor, target: &Tensor, delta: f64) -> Result<Tensor> {
    Loss::huber(delta).apply(prediction, target)
}

/// Computes the mean binary cross entropy of sigmoid(`logits`) against targets from 0 to 1, with
/// shapes and dtypes as in [`mse_loss`].
pub fn bce_with_logits(logits: &Tensor, target: &Tensor) -> Result<Tensor> {
    Loss::bce_with_logits().apply(logits, target)
}

/// Computes the Kullback–Leibler divergence Σ `target`·(log `target` − `log_probabilities`), divided
/// by the size of the first axis. A target of 0 adds nothing. Shapes and dtypes are as in
/// [`mse_loss`].
///
/// This is PyTorch's `reduction="batchmean"`. Its default, the mean over all elements, is smaller
/// than the divergence by a factor of the number of classes; [`Loss::kl_div`] can give that too.
pub fn kl_div(log_probabilities: &Tensor, target: &Tensor) -> Result<Tensor> {
    Loss::kl_div().apply(log_probabilities, target)
}
