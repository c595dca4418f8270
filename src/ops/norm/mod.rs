//! Layer norm, and RMS norm, which is the same without the mean and the bias.

mod cpu;
mod cuda;

use super::{require_float, rows_and_width};
use crate::autograd::{self, Cast, Forward, Gradients, Op};
use crate::base::error::require;
use crate::tensor::Context;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::{DType, Device, Result, Tensor};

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
    let (mode, dtype) = (Context::current(), inputs[0].dtype());
    // The matmul that follows may be one that is kept in FP32.
    let rounded = rounded && mode.kept_in_fp32.is_none();
    let dtype = if rounded { mode.dtype(Cast::Autocast, dtype) } else { Context::unrounded(dtype) };
    autograd::apply(Norm { centred: inputs.len() == 3, epsilon, dtype }, inputs)
}

struct Norm {
    centred: bool,
    epsilon: f64,
    dtype: DType,
}

/// What both passes read, all [in packs](Tensor::in_packs).
#[derive(Clone, Copy)]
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
    /// A place for `dx` in 16 bits. Only a GPU's kernel takes one.
    rounded: Option<&'a Tensor>,
    /// `[chunks, 2, width]`: the weight's and the bias's gradient from each chunk. On a GPU there
    /// may be a third row, for the column sums of `rounded`, or of `dx` if there is no `rounded`.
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
        let (x, weight) = (&x.in_packs()?, &inputs[1].in_packs()?);
        let bias = inputs.get(2).map(Tensor::in_packs).transpose()?;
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
        let job = Rows { x, weight, stats, rows, width, centred: self.centred };
        let grad = &grad.in_packs()?;
        let earlier = context.take_earlier(0).map(|sum| sum.in_packs()).transpose()?;
        let earlier = earlier.as_ref();
        let dx = x.empty_like(x.dtype())?;

        // The linear layer that made x will round dx, and sum its columns for a bias. A kernel that
        // holds dx in registers does both on the way.
        let plan = (x.device() != Device::Cpu).then(|| cuda::Plan::backward(&job, grad, earlier));
        let next = context.inputs[0].gradient_use();
        let next_dtype = next.dtype.filter(|_| plan.is_some_and(cuda::Plan::holds_rows));
        let narrower = next_dtype.filter(|dtype| dtype.has_16_bits() && x.dtype() == DType::F32);
        let rounded = narrower.map(|dtype| x.empty_like(dtype)).transpose()?;
        // In the watcher's second run, no new tensor has 16 bits.
        let rounded = rounded.as_ref().filter(|rounded| rounded.dtype().has_16_bits());
        let last = rounded.unwrap_or(&dx);
        let sums_columns = next.column_sums && next_dtype == Some(last.dtype());

        let chunks = rows.div_ceil(plan.map_or(cpu::CHUNK, |plan| plan.chunk));
        let sums = 2 + usize::from(sums_columns);
        let partial = &Tensor::empty(&[chunks, sums, width], wide, x.device())?;
        let pass = Backward { grad, earlier, dx: &dx, rounded, partial };
        let inputs: &Vec<_> = &[grad, x].into_iter().chain(earlier).collect();
        let outputs: &Vec<_> = &[&dx, partial].into_iter().chain(rounded).collect();
        Kernel { name: "norm_grad", inputs, outputs, flops: 12 * x.len() }.launch(
            || with_real!(wide, cpu::backward(&job, &pass)),
            |gpu| cuda::backward(gpu, &job, &pass),
        )?;

        let totals = partial.sum(0)?;
        if sums_columns {
            last.keep_column_sums(&totals.narrow(0, 2, 1)?);
        }
        if let Some(rounded) = rounded {
            dx.keep_copy(rounded);
        }
        Ok(vec![Some(dx), Some(totals.narrow(0, 0, 1)?), Some(totals.narrow(0, 1, 1)?)])
    }
}
