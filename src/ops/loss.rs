//! Losses that compare a prediction with a target of the same shape. Each gives the mean over all
//! elements, in FP32 or wider.

use super::pointwise::{Binary, Gives, Slope};
use super::require_float;
use crate::base::error::require;
use crate::device::math::{Real, greater, lesser, sigmoid};
use crate::tensor::map::function;
use crate::{Result, Tensor};

static HUBER: Binary = Binary {
    value: &function!("huber", |x, delta| if x.abs() <= delta {
        0.5 * x * x
    } else {
        delta * (x.abs() - 0.5 * delta)
    }),
    slopes: [
        Slope::OfBoth(
            &function!("huber_grad", |grad, x, delta| grad * lesser(greater(x, -delta), delta)),
            [0, 1],
        ),
        Slope::One,
    ],
    gives: Gives::Same,
};
static BCE: Binary = Binary {
    value: &function!("bce", |x, y| greater(x, 0.0) - x * y + (-x.abs()).exponential().ln_1p()),
    slopes: [
        Slope::OfBoth(&function!("bce_logit_grad", |grad, x, y| grad * (sigmoid(x).0 - y)), [0, 1]),
        Slope::Of(&function!("bce_target_grad", |grad, x| -grad * x), 0),
    ],
    gives: Gives::Same,
};

/// The mean of `terms` of the widened prediction. A broadcast here is nearly always a mistake, as
/// in `[n, 1]` against `[n]`, so there is none.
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

/// The mean squared error. The shapes must be equal, and the result is FP32 or wider.
pub fn mse_loss(prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
    mean("mse_loss", prediction, target, |x| (x - target).and_then(|error| &error * &error))
}

/// The mean absolute error, with shapes and dtypes as in [`mse_loss`].
pub fn l1_loss(prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
    mean("l1_loss", prediction, target, |x| (x - target)?.abs())
}

/// The mean of half the squared error up to `delta`, and a straight line beyond, with shapes and
/// dtypes as in [`mse_loss`].
pub fn huber_loss(prediction: &Tensor, target: &Tensor, delta: f64) -> Result<Tensor> {
    require!(delta > 0.0, "huber_loss", "delta must be positive, not {delta}");
    mean("huber_loss", prediction, target, |x| HUBER.apply((x - target)?, delta))
}

/// The mean binary cross entropy of sigmoid(`logits`) against targets from 0 to 1, with shapes and
/// dtypes as in [`mse_loss`].
pub fn bce_with_logits(logits: &Tensor, target: &Tensor) -> Result<Tensor> {
    mean("bce_with_logits", logits, target, |x| BCE.apply(x, target))
}
