//! Losses that compare a prediction with a target of the same shape. Each gives the mean over all
//! elements, in FP32 or wider.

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

/// Returns the mean of the `terms` that are computed from the widened prediction. The shapes do not
/// broadcast, because that is nearly always a mistake here, as in `[n, 1]` against `[n]`.
fn mean(
    op: &'static str,
    prediction: &Tensor,
    target: &Tensor,
    terms: impl FnOnce(Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    require_float(op, prediction)?;
    let alike = prediction.shape() == target.shape() && prediction.device() == target.device();
    require!(
        alike,
        op,
        "the prediction {prediction:?} and the target {target:?} differ in shape or device"
    );
    let terms = terms(prediction.to_dtype(prediction.dtype().wide())?)?;
    if terms.is_empty() { terms.sum(..) } else { terms.mean(..) }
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
    mean("mse_loss", prediction, target, |x| (x - target).and_then(|error| &error * &error))
}

/// Computes the mean absolute error, with shapes and dtypes as in [`mse_loss`].
pub fn l1_loss(prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
    mean("l1_loss", prediction, target, |x| (x - target)?.abs())
}

/// Computes the mean Huber loss, which is half the squared error up to `delta` and linear beyond
/// that. Shapes and dtypes are as in [`mse_loss`].
pub fn huber_loss(prediction: &Tensor, target: &Tensor, delta: f64) -> Result<Tensor> {
    require!(delta > 0.0, "huber_loss", "delta must be positive, not {delta}");
    mean("huber_loss", prediction, target, |x| HUBER.apply((x - target)?, delta))
}

/// Computes the mean binary cross entropy of sigmoid(`logits`) against targets from 0 to 1, with
/// shapes and dtypes as in [`mse_loss`].
pub fn bce_with_logits(logits: &Tensor, target: &Tensor) -> Result<Tensor> {
    mean("bce_with_logits", logits, target, |x| BCE.apply(x, target))
}
