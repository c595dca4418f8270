//! Batch norm in training mode, built from two elementwise functions and sums. The only large
//! tensor that it saves is its input.

use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::tensor::Context;
use crate::tensor::map::{Function, Input, function};
use crate::tensor::reduce::{ReduceOp, reduce};
use crate::{DType, Result, Tensor};

static CENTERED_PRODUCT: Function<4> =
    function!("centered_product", |a, b, c, d| (a - b) * (c - d));
static STANDARDIZE: Function<4> =
    function!("standardize", |x, mean, scale, bias| (x - mean) * scale + bias);

/// Returns the mean of each channel of `[batch, channels, rest]`, as `[1, channels, 1]`.
fn mean(x: &Tensor) -> Result<Tensor> {
    let count = (x.shape()[0] * x.shape()[2]) as f64;
    reduce(x, ReduceOp::Sum(count), |axis| axis != 1, x.dtype().wide())
}

/// Normalizes each channel of `x`, which is `[batch, channels, rest]`, by its own mean and
/// variance. Returns the result, the mean and the variance. Those two, `weight` and `bias` are
/// `[1, channels, 1]`.
pub(crate) fn batch_norm(
    x: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    epsilon: f64,
) -> Result<[Tensor; 3]> {
    let mean_of_x = mean(x)?;
    let squares = [x, &mean_of_x, x, &mean_of_x];
    let variance = mean(&CENTERED_PRODUCT.to(x.dtype().wide(), squares)?)?;
    let scale = (1.0 / (&variance + epsilon)?.sqrt()?)?;
    let op = BatchNorm(Context::unrounded(x.dtype()));
    Ok([autograd::apply(op, &[x, weight, bias, &mean_of_x, &scale])?, mean_of_x, variance])
}

/// The op of batch norm, which holds the result's dtype. Its inputs are x, the weight, the bias,
/// the mean and 1/√(variance + ε).
struct BatchNorm(DType);

impl Op for BatchNorm {
    fn name(&self) -> &'static str {
        "batch_norm"
    }

    fn cast(&self, input: usize) -> Cast {
        if input == 0 { Cast::Keep } else { Cast::Widen }
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let [x, weight, bias, mean, scale] = inputs else { unreachable!("five inputs") };
        let gain = &(weight * scale)?;
        context.save_all(&[x, mean, scale, gain]);
        STANDARDIZE.to(self.0, [x, mean, gain, bias])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let [x, mean_of_x, scale, gain] = context.saved_all()?;
        let wide = x.dtype().wide();
        let count = (x.shape()[0] * x.shape()[2]) as f64;
        let products = CENTERED_PRODUCT
            .to(wide, [x.into(), mean_of_x.into(), grad.into(), Input::Number(0.0)])?;
        let mean_grad = &mean(grad)?;
        let projection = &(mean(&products)? * scale)?;
        drop(products);
        let dx = context.gradient(0, |input| {
            // This part of the gradient would only move the mean and the variance, so it is
            // subtracted.
            let through_statistics =
                STANDARDIZE.to(wide, [x, mean_of_x, &(projection * scale)?, mean_grad])?;
            STANDARDIZE.to(
                input.dtype,
                [grad.into(), (&through_statistics).into(), gain.into(), Input::Number(0.0)],
            )
        })?;
        Ok(vec![dx, Some((projection * count)?), Some((mean_grad * count)?)])
    }
}
