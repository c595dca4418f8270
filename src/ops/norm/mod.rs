//! Layer norm and RMS norm. RMS norm is layer norm without the mean and the bias, and group norm
//! is a layer norm of each group.

mod cpu;
mod cuda;

use super::matmul::fp8::quantizer::Pass;
use super::{keep, require_float, rows_and_width, widened};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::base::error::require;
use crate::tensor::Context;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::{DType, Result, Rounding, Tensor};

/// Gives the last axis of `x` mean 0 and variance 1, then multiplies by `weight` and adds `bias`.
/// It computes in FP32 or wider. The result has the dtype of `x`, or FP32 under autocast.
///
/// ```
/// use halfstep::{DType, Device, Tensor, ops};
///
/// let x = Tensor::from_slice(&[1.0f32, 5.0], &[1, 2], Device::Cpu)?;
/// let weight = Tensor::ones(&[2], DType::F32, Device::Cpu)?;
/// let bias = Tensor::zeros(&[2], DType::F32, Device::Cpu)?;
/// assert_eq!(ops::layer_norm(&x, &weight, &bias, 0.0)?.to_vec::<f32>()?, [-1.0, 1.0]);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn layer_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, epsilon: f64) -> Result<Tensor> {
    normalize(&[x, weight, bias], epsilon, 0.0, false)
}

/// Divides the last axis of `x` by its root mean square, then multiplies by `weight`. Dtypes are as
/// in [`layer_norm`].
///
/// ```
/// use halfstep::{DType, Device, Tensor, ops};
///
/// let x = Tensor::from_slice(&[4.0f32, -4.0], &[1, 2], Device::Cpu)?;
/// let weight = Tensor::ones(&[2], DType::F32, Device::Cpu)?;
/// assert_eq!(ops::rms_norm(&x, &weight, 0.0)?.to_vec::<f32>()?, [1.0, -1.0]);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn rms_norm(x: &Tensor, weight: &Tensor, epsilon: f64) -> Result<Tensor> {
    normalize(&[x, weight], epsilon, 0.0, false)
}

/// Gives each of `groups` groups of channels of `x`, which is `[batch, channels, …]`, mean 0 and
/// variance 1. Then it multiplies by `weight` and adds `bias`, both of `[channels]`. Dtypes are as in
/// [`layer_norm`].
pub fn group_norm(
    x: &Tensor,
    groups: usize,
    weight: &Tensor,
    bias: &Tensor,
    epsilon: f64,
) -> Result<Tensor> {
    const NAME: &str = "group_norm";
    let channels = weight.len();
    let fits = x.shape().get(1..2) == Some(weight.shape()) && bias.shape() == weight.shape();
    require!(fits, NAME, "{x:?} is not [batch, channels, …] for {weight:?} and {bias:?}");
    require_groups(groups, channels)?;
    let batch = x.shape()[0];
    let rest = x.shape()[2..].iter().product::<usize>();
    let width = channels / groups * rest;
    widened(NAME, x, |x| {
        let filled = |value| Tensor::full(value, &[width], x.dtype(), x.device());
        let rows = x.reshape(&[batch, groups, width])?;
        let standard = layer_norm(&rows, &filled(1.0)?, &filled(0.0)?, epsilon)?;
        let scaled = (standard.reshape(&[batch, channels, rest])? * weight.unsqueeze(1))?;
        (scaled + bias.unsqueeze(1))?.reshape(x.shape())
    })
}

pub(crate) fn require_groups(groups: usize, channels: usize) -> Result<()> {
    let divides = groups > 0 && channels.is_multiple_of(groups);
    require!(divides, "group_norm", "{groups} groups do not divide {channels} channels");
    Ok(())
}

/// Computes layer norm if `inputs` is `[x, weight, bias]`, or RMS norm if it is `[x, weight]`.
/// `offset` is added to the weight. Under autocast, `rounded` asks for a result in the autocast precision, which spares the next
/// matmul a cast.
pub(crate) fn normalize(
    inputs: &[&Tensor],
    epsilon: f64,
    offset: f64,
    rounded: bool,
) -> Result<Tensor> {
    let dtype = result_dtype(inputs[0], rounded);
    let fp8 = match Context::current().autocast.filter(|_| rounded) {
        Some(recipe) if inputs[0].device().runs_in_fp8(recipe)? => Some(recipe.forward),
        _ => None,
    };
    autograd::apply(Norm { centered: inputs.len() == 3, epsilon, offset, dtype, fp8 }, inputs)
}

/// Returns the dtype that [`normalize`] gives `x`.
pub(super) fn result_dtype(x: &Tensor, rounded: bool) -> DType {
    let dtype = x.dtype();
    if rounded {
        Context::current().dtype(Cast::Autocast, dtype)
    } else {
        Context::unrounded(dtype)
    }
}

/// Divides the last axis of `x` by its root mean square, from other ops. If `is_centered`, the mean is
/// subtracted first.
fn standardized(x: &Tensor, is_centered: bool, epsilon: f64) -> Result<Tensor> {
    let x = if is_centered { (x - x.mean(keep(-1))?)? } else { x.clone() };
    &x / ((&x * &x)?.mean(keep(-1))? + epsilon)?.sqrt()?
}

struct Norm {
    centered: bool,
    epsilon: f64,
    offset: f64,
    dtype: DType,
    /// How a GPU will quantize the result for the next matmul, if it will.
    fp8: Option<Rounding>,
}

/// Prepares to measure a result of the kernel, if FP8 will need that result's amax.
fn amax_pass(rounding: Option<Rounding>, x: &Tensor) -> Result<Option<Pass>> {
    rounding.map_or(Ok(None), |rounding| Pass::for_amax(rounding, x.device()))
}

/// The tensors that the kernels of both passes read. All are laid out [in packs](Tensor::in_packs).
struct Problem<'a> {
    x: &'a Tensor,
    weight: &'a Tensor,
    /// This `[rows, 2]` tensor has each row's mean, and 1/√(variance + ε).
    stats: &'a Tensor,
    /// A GPU's kernel that holds its rows raises this to the largest magnitude in its result.
    amax: Option<&'a Tensor>,
    rows: usize,
    width: usize,
    /// Whether the mean is subtracted, as it is in layer norm.
    centered: bool,
}

/// The tensors that only the backward pass has.
struct GradTensors<'a> {
    grad: &'a Tensor,
    /// The gradient that `x` already has from the residual stream. The kernel adds it to `dx`.
    earlier: Option<&'a Tensor>,
    dx: &'a Tensor,
    /// This tensor takes a copy of `dx` in 16 bits. Only a GPU's kernel can write one.
    rounded: Option<&'a Tensor>,
    /// This `[chunks, 2, width]` tensor takes the gradients of the weight and the bias from each
    /// chunk of rows. On a GPU there may be a third row, for the column sums of `rounded`, or of
    /// `dx` if there is no `rounded`.
    partial: &'a Tensor,
}

impl Op for Norm {
    fn name(&self) -> &'static str {
        if self.centered { "layer_norm" } else { "rms_norm" }
    }

    fn cast(&self, input: usize) -> Cast {
        if input == 0 { Cast::Keep } else { Cast::Widen }
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let name = self.name();
        let x = &inputs[0];
        let epsilon = self.epsilon;
        require_float(name, x)?;
        let [rows, width] = rows_and_width(name, x)?;
        let wide = x.dtype().wide();
        for vector in &inputs[1..] {
            let fits = vector.shape() == [width] && vector.dtype() == wide;
            require!(fits, name, "a weight or bias of {vector:?} does not fit {x:?}");
        }
        require!(epsilon >= 0.0 && epsilon.is_finite(), name, "epsilon cannot be {epsilon}");
        let x = &x.in_packs()?;
        // The backward passes see only this sum, whose derivative by the weight is 1.
        let weight =
            if self.offset == 0.0 { inputs[1].clone() } else { (&inputs[1] + self.offset)? };
        let weight = &weight.in_packs()?;
        let bias = inputs.get(2).map(Tensor::in_packs).transpose()?;
        let bias = bias.as_ref();
        let out = x.empty_like(self.dtype)?;
        let stats = &x.new_empty(&[rows, 2], wide)?;
        let problem =
            Problem { x, weight, stats, amax: None, rows, width, centered: self.centered };
        let fp8 = self.fp8.filter(|_| cuda::Plan::new(&problem, out.dtype()).holds_rows);
        let pass = amax_pass(fp8, x)?;
        let problem = Problem { amax: pass.as_ref().and_then(|x| x.measured.as_ref()), ..problem };
        Kernel { name, inputs: &[x, weight], outputs: &[&out], flops: 8 * x.len() }.launch(
            || with_real!(wide, cpu::forward(&problem, bias, epsilon, &out)),
            |gpu| cuda::forward(gpu, &problem, bias, epsilon, &out),
        )?;
        if let Some(pass) = pass {
            pass.keep(&out.reshaped(&[1, rows, width])?);
        }
        context.save_all(&[x, weight, stats]);
        Ok(out)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let [x, weight, stats] = context.saved_all()?;
        let [rows, width] = rows_and_width(self.name(), x)?;
        let wide = stats.dtype();
        let problem =
            Problem { x, weight, stats, amax: None, rows, width, centered: self.centered };
        let grad = &grad.in_packs()?;
        let earlier = context.take_earlier(0).map(|sum| sum.in_packs()).transpose()?;
        let earlier = earlier.as_ref();
        let dx = x.empty_like(x.dtype())?;

        // The linear layer that made x will round dx, and sum its columns for a bias. A kernel that
        // holds dx in registers does both on the way.
        let plan = x.is_cuda().then(|| cuda::Plan::backward(&problem, grad, earlier));
        let next = context.inputs[0].gradient_use();
        let next_dtype = next.dtype.filter(|_| plan.is_some_and(|plan| plan.holds_rows));
        let narrower = next_dtype.filter(|dtype| dtype.has_16_bits() && x.dtype() == DType::F32);
        let rounded = narrower.map(|dtype| x.empty_like(dtype)).transpose()?;
        // When the watcher runs this op a second time, every new tensor is widened to FP32.
        let rounded = rounded.as_ref().filter(|rounded| rounded.dtype().has_16_bits());
        let last = rounded.unwrap_or(&dx);
        let sums_columns = next.column_sums && next_dtype == Some(last.dtype());
        let is_quantized = next_dtype.is_some() && next.fp8_orders != [false; 2];
        let round = context.inputs[0].gradient_round().filter(|_| is_quantized);
        let pass = amax_pass(round.map(|round| round.rounding), x)?;
        let problem = Problem { amax: pass.as_ref().and_then(|x| x.measured.as_ref()), ..problem };

        let chunks = rows.div_ceil(plan.map_or(cpu::CHUNK, |plan| plan.chunk));
        let sums = 2 + usize::from(sums_columns);
        let partial = &x.new_empty(&[chunks, sums, width], wide)?;
        let tensors = GradTensors { grad, earlier, dx: &dx, rounded, partial };
        let inputs: &Vec<_> = &[grad, x].into_iter().chain(earlier).collect();
        let outputs: &Vec<_> = &[&dx, partial].into_iter().chain(rounded).collect();
        Kernel { name: "norm_grad", inputs, outputs, flops: 12 * x.len() }.launch(
            || with_real!(wide, cpu::backward(&problem, &tensors)),
            |gpu| cuda::backward(gpu, &problem, &tensors),
        )?;

        let totals = partial.sum(0)?;
        if sums_columns {
            last.keep_column_sums(&totals.narrow(0, 2, 1)?);
        }
        if let Some(pass) = pass {
            pass.keep(&dx.reshaped(&[1, rows, width])?);
        }
        if let Some(rounded) = rounded {
            dx.keep_copy(rounded);
        }
        Ok(vec![Some(dx), Some(totals.narrow(0, 0, 1)?), Some(totals.narrow(0, 1, 1)?)])
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let [x, weight] = context.saved_all()?;
        context.composed(grad, &[Some(x), Some(weight), None], |inputs| {
            let scaled = standardized(&inputs[0], self.centered, self.epsilon)? * &inputs[1];
            if self.centered { scaled + &inputs[2] } else { scaled }
        })
    }
}
