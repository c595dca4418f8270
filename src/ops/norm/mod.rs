//! Layer norm, and RMS norm, which is the same without the mean and the bias.

mod cpu;
mod cuda;

use super::{require_float, rows_and_width};
use crate::autograd::{self, Cast, Forward, Gradients, Mode, Op, Regime};
use crate::error::require;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::{DType, Result, Tensor};

/// Rows whose terms of the weight and bias gradients are summed together.
const CHUNK: usize = 32;

/// Gives the last axis of `x` mean 0 and variance 1, then multiplies by `weight` and adds `bias`.
/// It computes in FP32 or wider. The result has the dtype of `x`, or FP32 under autocast.
pub fn layer_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, epsilon: f64) -> Result<Tensor> {
    normalise(&[x, weight, bias], epsilon, false)
}

/// Divides the last axis of `x` by its root mean square, then multiplies by `weight`. Dtypes are as
/// in [`layer_norm`].
pub fn rms_norm(x: &Tensor, weight: &Tensor, epsilon: f64) -> Result<Tensor> {
    normalise(&[x, weight], epsilon, false)
}

/// Layer norm of `[x, weight, bias]`, or RMS norm of `[x, weight]`. Under autocast, a `rounded`
/// result has the autocast precision.
pub(crate) fn normalise(inputs: &[&Tensor], epsilon: f64, rounded: bool) -> Result<Tensor> {
    let (mode, dtype) = (Mode::current(), inputs[0].dtype());
    // The matmul that follows may be one that is kept in FP32.
    let rounded = rounded && Regime::current().kept.is_none();
    let dtype = if rounded { mode.dtype(Cast::Autocast, dtype) } else { mode.unrounded(dtype) };
    autograd::apply(Norm { centred: inputs.len() == 3, epsilon, dtype }, inputs)
}

struct Norm {
    centred: bool,
    epsilon: f64,
    dtype: DType,
}

/// What both passes read, all contiguous.
struct Rows<'a> {
    x: &'a Tensor,
    weight: &'a Tensor,
    /// `[rows, 2]`: each row's mean, and 1/√(variance + ε).
    stats: &'a Tensor,
    rows: usize,
    width: usize,
    /// If not, the mean counts as 0.
    centred: bool,
}

/// The rest of the backward pass's tensors.
struct Backward<'a> {
    grad: &'a Tensor,
    /// What `x` has from the residual stream, to add to `dx`.
    earlier: Option<&'a Tensor>,
    dx: &'a Tensor,
    /// `[chunks, 2, width]`: the weight's and the bias's gradient from each chunk.
    partial: &'a Tensor,
}

impl Op for Norm {
    fn name(&self) -> &'static str {
        if self.centred { "layer_norm" } else { "rms_norm" }
    }

    fn cast(&self, input: usize) -> Cast {
        if input == 0 { Cast::Keep } else { Cast::Widen }
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let (name, x, epsilon) = (self.name(), &inputs[0], self.epsilon);
        require_float(name, x)?;
        let ([rows, width], wide) = (rows_and_width(name, x)?, x.dtype().wide());
        for vector in &inputs[1..] {
            let fits = vector.shape() == [width] && vector.dtype() == wide;
            require!(fits, name, "a weight or bias of {vector:?} does not fit {x:?}");
        }
        require!(epsilon >= 0.0 && epsilon.is_finite(), name, "epsilon cannot be {epsilon}");
        let (x, weight) = (&x.dense(x.dtype())?, &inputs[1].dense(wide)?);
        let bias = inputs.get(2).map(|bias| bias.dense(wide)).transpose()?;
        let bias = bias.as_ref();
        let (out, stats) =
            (x.empty_like(self.dtype)?, &Tensor::empty(&[rows, 2], wide, x.device())?);
        let job = Rows { x, weight, stats, rows, width, centred: self.centred };
        Kernel { name, inputs: &[x, weight], outputs: &[&out], flops: 8 * x.len() }.launch(
            || with_real!(wide, cpu::forward(&job, bias, epsilon, &out)),
            |gpu| cuda::forward(gpu, &job, bias, epsilon, &out),
        )?;
        [x, weight, stats].into_iter().for_each(|tensor| context.save(tensor));
        Ok(out)
    }

    fn backward(&self, grad: &Tensor, context: &autograd::Backward) -> Result<Gradients> {
        let [x, weight, stats] = context.saved_all()?;
        let ([rows, width], wide) = (rows_and_width(self.name(), x)?, stats.dtype());
        let (grad, dx) = (&grad.dense(grad.dtype())?, x.empty_like(x.dtype())?);
        let partial = &Tensor::empty(&[rows.div_ceil(CHUNK), 2, width], wide, x.device())?;
        let (job, flops) =
            (Rows { x, weight, stats, rows, width, centred: self.centred }, 12 * x.len());
        let earlier = context.take_earlier(0).map(|sum| sum.dense(sum.dtype())).transpose()?;
        let pass = Backward { grad, earlier: earlier.as_ref(), dx: &dx, partial };
        let inputs: &Vec<_> = &[grad, x].into_iter().chain(&earlier).collect();
        Kernel { name: "norm_grad", inputs, outputs: &[&dx, partial], flops }.launch(
            || with_real!(wide, cpu::backward(&job, &pass)),
            |gpu| cuda::backward(gpu, &job, &pass),
        )?;
        let both = partial.sum(0)?;
        Ok(vec![Some(dx), Some(both.narrow(0, 0, 1)?), Some(both.narrow(0, 1, 1)?)])
    }
}
