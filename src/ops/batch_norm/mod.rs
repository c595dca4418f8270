//! Batch norm in training mode. The only large tensor that it saves is its input.
//!
//! It is built from two elementwise functions and sums, except for images on the CPU, where the
//! kernels of `cpu.rs` make fewer passes over memory.

mod cpu;

use super::keep;
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::tensor::Context;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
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

/// Whether `x` takes the kernels of `cpu.rs`, which copy a channel a plane at a time.
fn is_fused(x: &Tensor) -> bool {
    !x.is_cuda() && x.shape()[2] >= 4
}

/// Launches a kernel of `cpu.rs`, whose first input is as large as x.
fn launch(
    name: &'static str,
    inputs: &[&Tensor],
    outputs: &[&Tensor],
    run: impl FnOnce(),
) -> Result<()> {
    Kernel { name, inputs, outputs, flops: 4 * inputs[0].len() }
        .launch(run, |_| unreachable!("a GPU takes the elementwise functions"))
}

/// Returns the mean and the variance of each channel.
fn statistics(x: &Tensor) -> Result<[Tensor; 2]> {
    let wide = x.dtype().wide();
    if !is_fused(x) {
        let mean_of_x = mean(x)?;
        let variance = mean(&CENTERED_PRODUCT.to(wide, [x, &mean_of_x, x, &mean_of_x])?)?;
        return Ok([mean_of_x, variance]);
    }
    let x = &x.to_contiguous()?;
    let mean = x.new_empty(&[1, x.shape()[1], 1], wide)?;
    let variance = mean.empty_like(wide)?;
    let results = [&mean, &variance];
    launch("batch_statistics", &[x], &results, || with_real!(wide, cpu::statistics(x, results)))?;
    Ok([mean, variance])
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
    let [mean_of_x, variance] = statistics(x)?;
    let scale = (1.0 / (&variance + epsilon)?.sqrt()?)?;
    let op = BatchNorm { epsilon, dtype: Context::unrounded(x.dtype()) };
    Ok([autograd::apply(op, &[x, weight, bias, &mean_of_x, &scale])?, mean_of_x, variance])
}

/// The op of batch norm. Its inputs are x, the weight, the bias, the mean and 1/√(variance + ε).
struct BatchNorm {
    epsilon: f64,
    /// The dtype of the result.
    dtype: DType,
}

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
        context.save_all(&[x, mean, scale, gain, weight]);
        if !is_fused(x) {
            return STANDARDIZE.to(self.dtype, [x, mean, gain, bias]);
        }
        let x = &x.to_contiguous()?;
        let out = x.empty_like(self.dtype)?;
        launch(self.name(), &[x], &[&out], || {
            with_real!(x.dtype(), cpu::standardize(x, [mean, gain, bias], &out));
        })?;
        Ok(out)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let count = (grad.shape()[0] * grad.shape()[2]) as f64;
        let gradients = if is_fused(grad) { fused_gradients } else { composed_gradients };
        let (dx, [projection, mean_grad]) = gradients(grad, context)?;
        Ok(vec![dx, Some((projection * count)?), Some((mean_grad * count)?)])
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let [x, .., weight] = context.saved_all::<5>()?;
        context.composed(grad, &[Some(x), Some(weight), None], |inputs| {
            let centered = (&inputs[0] - inputs[0].mean(keep([0, 2]))?)?;
            let variance = (&centered * &centered)?.mean(keep([0, 2]))?;
            (centered * (&inputs[1] / (variance + self.epsilon)?.sqrt()?)?)? + &inputs[2]
        })
    }
}

/// The gradient of x, if it is wanted, and each channel's mean gradient of the weight and the bias.
type MeanGradients = (Option<Tensor>, [Tensor; 2]);

fn composed_gradients(grad: &Tensor, context: &Backward) -> Result<MeanGradients> {
    let [x, mean_of_x, scale, gain] = context.saved_all()?;
    let wide = x.dtype().wide();
    let products =
        CENTERED_PRODUCT.to(wide, [x.into(), mean_of_x.into(), grad.into(), Input::Number(0.0)])?;
    let mean_grad = mean(grad)?;
    let projection = (mean(&products)? * scale)?;
    drop(products);
    let dx = context.gradient(0, |input| {
        // This part of the gradient would only move the mean and the variance, so it is subtracted.
        let through_statistics =
            STANDARDIZE.to(wide, [x, mean_of_x, &(&projection * scale)?, &mean_grad])?;
        STANDARDIZE.to(
            input.dtype,
            [grad.into(), (&through_statistics).into(), gain.into(), Input::Number(0.0)],
        )
    })?;
    Ok((dx, [projection, mean_grad]))
}

fn fused_gradients(grad: &Tensor, context: &Backward) -> Result<MeanGradients> {
    let [x, mean, scale, gain] = context.saved_all()?;
    let inputs = [&grad.to_contiguous()?, &x.to_contiguous()?];
    let dx = context.gradient(0, |input| x.empty_like(input.dtype))?;
    let means = [mean.empty_like(mean.dtype())?, mean.empty_like(mean.dtype())?];
    let outputs: Vec<_> = means.iter().chain(&dx).collect();
    launch("batch_norm_grad", &inputs, &outputs, || {
        let vectors = [mean, scale, gain];
        with_real!(x.dtype(), cpu::gradients(inputs, vectors, dx.as_ref(), means.each_ref()));
    })?;
    Ok((dx, means))
}
