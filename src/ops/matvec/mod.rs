//! Multiplies a few rows by a dense or packed weight, as generating text does. BLAS calls this
//! GEMV.

mod cpu;
mod cuda;
mod integer;
pub(super) mod lanes;
mod packed;
mod tasks;

pub use packed::Packed;

use super::rows_and_width;
use crate::base::error::require;
use crate::tensor::launch::Kernel;
use crate::{DType, Device, Result, Tensor};

/// How a weight is stored. The last axis of a dense weight is contiguous.
#[derive(Clone, Copy)]
enum WeightLayout<'a> {
    /// The tensor is `[outputs, inputs]`.
    Rows(&'a Tensor),
    /// The tensor is `[inputs, outputs]`.
    Columns(&'a Tensor),
    Packed(&'a Packed),
}

impl<'a> WeightLayout<'a> {
    /// Returns the values or the codes, and the scales if there are any.
    fn parts(self) -> (&'a Tensor, Option<&'a Tensor>) {
        match self {
            Self::Rows(x) | Self::Columns(x) => (x, None),
            Self::Packed(x) => (x.codes(), Some(x.scales())),
        }
    }
}

/// The tensors of `out` = `x`·weightᵀ + `bias` + `residual`. On the CPU, all but the weight are
/// contiguous. On a GPU, `x` and a dense weight are as [`cuda::operand`] returns them, and the
/// residual has [aligned](Tensor::aligned) rows.
struct Problem<'a> {
    /// The input is `[rows, inputs]`.
    x: &'a Tensor,
    weight: WeightLayout<'a>,
    bias: Option<&'a Tensor>,
    /// The residual is `[1, rows, outputs]`.
    residual: Option<&'a Tensor>,
    /// If the weight's rows are those of a stack of matrices, this has the index of each row's matrix.
    chosen: Option<&'a Tensor>,
    /// The output is `[rows, outputs]`.
    out: &'a Tensor,
}

impl Packed {
    /// Whether the matrix-vector kernel is faster than the matmul on any number of rows, if the
    /// weight is packed and the input has this dtype.
    pub(crate) fn suits_many_rows(dtype: DType, device: Device) -> bool {
        device == Device::Cpu && dtype.has_16_bits() && integer::outruns_matmul()
    }

    /// Returns the matrix's values in `dtype`. FP32 holds them exactly.
    pub fn unpack(&self, dtype: DType) -> Result<Tensor> {
        require!(dtype.is_float(), "packed", "it unpacks to floats, not to {dtype}");
        let out = Tensor::empty_aligned(&self.shape(), dtype, self.codes().device())?;
        let inputs = &[self.codes(), self.scales()];
        Kernel { name: "unpack", inputs, outputs: &[&out], flops: out.len() }
            .launch(|| cpu::unpack(self, &out), |gpu| cuda::unpack(gpu, self, &out))?;
        Ok(out)
    }
}

/// Computes `x`·weightᵀ + `bias` + `residual` in `dtype`, for `x` of `[1, rows, inputs]`. If
/// `packed` is given, it takes the place of `weight`.
pub(super) fn multiply(
    x: &Tensor,
    weight: &Tensor,
    packed: Option<&Packed>,
    bias: Option<&Tensor>,
    residual: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    let out = x.new_empty(&[x.shape()[1], weight.shape()[0]], dtype)?;
    write(x, weight, packed, [bias, residual, None], &out).map(|()| out)
}

/// Does what [`multiply`] does with a stack of matrices of `outputs` rows, of which each row of `x`
/// takes the one that `chosen` names. A dense `weight` is `[matrices, outputs, inputs]`.
pub(super) fn multiply_chosen(
    x: &Tensor,
    weight: &Tensor,
    packed: Option<&Packed>,
    outputs: usize,
    chosen: &Tensor,
    residual: Option<&Tensor>,
) -> Result<Tensor> {
    let out = x.new_empty(&[chosen.len(), outputs], x.dtype())?;
    let chosen = chosen.dense(DType::I64)?;
    let residual = residual.map(|residual| residual.unsqueeze(0)).transpose()?;
    let shape = rows_and_width("matvec", weight)?;
    let rows = weight.to_contiguous()?.reshaped(&shape)?;
    write(x, &rows, packed, [None, residual.as_ref(), Some(&chosen)], &out).map(|()| out)
}

/// Lays the tensors of a [`Problem`] out for the kernels, and runs it.
fn write(
    x: &Tensor,
    weight: &Tensor,
    packed: Option<&Packed>,
    [bias, residual, chosen]: [Option<&Tensor>; 3],
    out: &Tensor,
) -> Result<()> {
    let gpu = x.device().gpu()?;
    let operand = |x: Tensor| gpu.map_or_else(|| Ok(x.clone()), |gpu| cuda::operand(gpu, &x));
    let x = &operand(x.to_contiguous()?.reshaped(&x.shape()[1..])?)?;
    let residual = residual
        .map(|x| if gpu.is_some() { x.aligned() } else { x.to_contiguous() })
        .transpose()?;
    let is_transposed = matches!(weight.strides(), [1, stride] if *stride != 1);
    let stored = &match (packed, weight.strides()) {
        (Some(packed), _) => packed.codes().clone(),
        _ if is_transposed => operand(weight.t()?)?,
        (_, [_, 1]) => operand(weight.detach())?,
        _ => operand(weight.copied(weight.dtype())?)?,
    };
    let dense =
        if is_transposed { WeightLayout::Columns(stored) } else { WeightLayout::Rows(stored) };
    let weight = packed.map_or(dense, WeightLayout::Packed);
    let problem = &Problem { x, weight, bias, residual: residual.as_ref(), chosen, out };
    let flops = 2 * out.len() * x.shape()[1];
    // Of a stack, each row reads only one matrix.
    let read = &match chosen {
        Some(_) => stored.narrow(0, 0, out.len().min(stored.shape()[0]))?,
        None => stored.clone(),
    };
    Kernel { name: "matvec", inputs: &[x, read], outputs: &[out], flops }
        .launch(|| cpu::multiply(problem), |gpu| cuda::multiply(gpu, problem))
}
