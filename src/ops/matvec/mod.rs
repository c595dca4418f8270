//! A few rows times a weight that is dense or packed, as in generating text.

mod cpu;
mod cuda;
mod lanes;
mod packed;

pub use packed::Packed;

use crate::tensor::launch::Kernel;
use crate::{DType, Result, Tensor};

/// The weight, with the last axis of a dense one contiguous.
#[derive(Clone, Copy)]
enum Factor<'a> {
    /// `[outputs, inputs]`.
    Rows(&'a Tensor),
    /// `[inputs, outputs]`.
    Columns(&'a Tensor),
    Packed(&'a Packed),
}

impl<'a> Factor<'a> {
    /// The values or the codes, and any scales.
    fn parts(self) -> (&'a Tensor, Option<&'a Tensor>) {
        match self {
            Self::Rows(x) | Self::Columns(x) => (x, None),
            Self::Packed(x) => (x.codes(), Some(x.scales())),
        }
    }
}

/// `x`·weightᵀ + `bias` + `residual`. On the CPU, all but the weight are contiguous.
/// On a GPU, `x` and a dense weight are as [`cuda::operand`] gives them, and the residual
/// has [aligned](Tensor::aligned) rows.
struct Problem<'a> {
    /// `[rows, inputs]`.
    x: &'a Tensor,
    weight: Factor<'a>,
    bias: Option<&'a Tensor>,
    /// `[1, rows, outputs]`.
    residual: Option<&'a Tensor>,
    /// `[rows, outputs]`.
    out: &'a Tensor,
}

/// `x` of `[1, rows, inputs]` times the transpose of `weight`, or of `packed` if that is given, in `dtype`.
pub(super) fn product(
    x: &Tensor,
    (weight, packed): (&Tensor, Option<&Packed>),
    [bias, residual]: [Option<&Tensor>; 2],
    dtype: DType,
) -> Result<Tensor> {
    let gpu = x.device().gpu()?;
    let operand = |x: Tensor| gpu.map_or_else(|| Ok(x.clone()), |gpu| cuda::operand(gpu, &x));
    let x = &operand(x.dense(x.dtype())?.reshaped(&x.shape()[1..])?)?;
    let residual = residual.map(|x| if gpu.is_some() { x.aligned() } else { x.dense(x.dtype()) });
    let residual = residual.transpose()?;
    let out = &Tensor::empty(&[x.shape()[0], weight.shape()[0]], dtype, x.device())?;
    let (stored, factor): (Tensor, fn(_) -> _) = match (packed, weight.strides()) {
        (Some(packed), _) => (packed.codes().clone(), Factor::Rows),
        (_, [_, 1]) => (operand(weight.detach())?, Factor::Rows),
        (_, [1, _]) => (operand(weight.t()?)?, Factor::Columns),
        _ => (operand(weight.copied(weight.dtype())?)?, Factor::Rows),
    };
    let weight = packed.map_or(factor(&stored), Factor::Packed);
    let problem = &Problem { x, weight, bias, residual: residual.as_ref(), out };
    let flops = 2 * out.len() * x.shape()[1];
    Kernel { name: "matvec", inputs: &[x, &stored], outputs: &[out], flops }
        .launch(|| cpu::product(problem), |gpu| cuda::product(gpu, problem))?;
    Ok(out.clone())
}
