//! Matrix products.
//!
//! This file and `linear_op.rs` have the ops. They take their operands from `quantize.rs`, and
//! describe each product as a [`Gemm`]. `dispatch.rs` runs that on `cpu.rs`, `cuda.rs` or
//! `hopper.rs`. `fp8/` has the linear layers that really multiply in FP8. On a GPU, a convolution
//! is a `Gemm` too, whose left operand is the [`Windows`] of images. `grouped.rs` has the op of a
//! mixture's experts.

mod affine;
mod cpu;
mod cuda;
mod direct;
mod dispatch;
mod epilogue;
pub(crate) mod fp8;
mod gemm;
mod grouped;
mod hopper;
pub(crate) mod layout;
mod linear_op;
pub(crate) mod microkernel;
pub(super) mod pack;
mod plan;
mod prefetch;
mod quantize;
mod schedule;
pub(crate) mod tile;
pub(super) mod vector;
mod windows;

use SumOver::{Columns, Rows};
pub use affine::{Affine, linear, mlp};
pub(super) use gemm::Epilogue;
pub(crate) use gemm::{Fp8Factors, Gemm};
pub(crate) use grouped::{Groups, Stack, grouped_linear};
use layout::operand;
pub(super) use quantize::{Quantized, SumOver};
pub(super) use windows::Windows;

use super::{CAST_ADVICE, require_float};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Input, Op};
use crate::base::error::require;
use crate::base::shape;
use crate::{Error, Part, Result, Tensor};

impl Tensor {
    /// Multiplies matrices of `[…, m, k]` and `[…, k, n]`, whose leading axes broadcast.
    ///
    /// Transposed views need no copy. 16-bit inputs accumulate in FP32, and are rounded once.
    ///
    /// ```
    /// use halfstep::{Device, Tensor};
    ///
    /// let x = Tensor::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2], Device::Cpu)?;
    /// assert_eq!(x.matmul(&x.t()?)?.to_vec::<f32>()?, [5.0, 11.0, 11.0, 25.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        let misfit = || Error::op("matmul", format!("cannot multiply {self:?} by {other:?}"));
        let (a_batch, &[m, k]) = self.shape().split_last_chunk().ok_or_else(misfit)?;
        let (b_batch, &[depth, n]) = other.shape().split_last_chunk().ok_or_else(misfit)?;
        let batch = shape::broadcast(a_batch, b_batch).filter(|_| k == depth).ok_or_else(misfit)?;
        if b_batch.is_empty() {
            return linear(self, &other.t()?, None);
        }
        let full = |rows, columns| [&batch[..], &[rows, columns]].concat();
        let stack = |x: &Self, rows, columns| {
            x.broadcast_to(&full(rows, columns))?.reshape(&[batch.iter().product(), rows, columns])
        };
        let product = || autograd::apply(Matmul, &[&stack(self, m, k)?, &stack(other, k, n)?]);
        // A stack of products between activations is what attention is when it is written by hand.
        let is_attention = self.owner().is_none() && other.owner().is_none();
        if is_attention { Part::Attention.run(product) } else { product() }?.reshape(&full(m, n))
    }
}

/// Fails unless `weight` is a matrix whose rows are as long as those of `x`.
pub(super) fn require_weight(op: &'static str, x: &Tensor, weight: &Tensor) -> Result<()> {
    let fits = weight.rank() == 2 && x.shape().last() == weight.shape().last();
    require!(fits, op, "the input {x:?} does not fit the weight {weight:?}");
    Ok(())
}

pub(super) fn require_same_dtype(a: &Tensor, b: &Tensor) -> Result<()> {
    require_float("matmul", a)?;
    let left = a.dtype();
    let right = b.dtype();
    require!(left == right, "matmul", "cannot multiply {left} by {right}; {CAST_ADVICE}");
    Ok(())
}

/// Computes `a`·`b` + `earlier` as the gradient of `input`. The kernel writes it in the input's
/// dtype and order, so a transposed weight's gradient is contiguous once it is transposed back.
fn gradient(a: &Tensor, b: &Tensor, input: &Input, earlier: Option<Tensor>) -> Result<Tensor> {
    gradient_of(Gemm::new(a, b), input, earlier)
}

/// Does what [`gradient`] does, for the product `gemm`.
fn gradient_of(gemm: Gemm, input: &Input, earlier: Option<Tensor>) -> Result<Tensor> {
    let Gemm { a, b, fp8, .. } = gemm;
    let dtype = if input.dtype == gemm.dtype() { input.dtype } else { input.dtype.wide() };
    let shape = [a.shape()[0], a.shape()[1], b.shape()[2]];
    let earlier = earlier.map(|x| x.cast(dtype)?.reshaped(&shape)).transpose()?;
    let product = |gemm: Gemm, earlier: Option<Tensor>| {
        let earlier = earlier.map(|x| x.aligned()).transpose()?;
        Gemm { epilogue: Epilogue::add(earlier.as_ref()), ..gemm }.run(dtype)
    };
    let result = match input.strides[..] {
        [.., 1, last] if last != 1 => {
            let fp8 = fp8.map(|x| Fp8Factors { a: x.b, b: x.a, ..x });
            let transposed = Gemm { a: &b.t()?, b: &a.t()?, fp8, ..gemm };
            product(transposed, earlier.map(|x| x.t()).transpose()?)?.t()?
        }
        _ => product(gemm, earlier)?,
    };
    result.reshaped(&input.shape)
}

/// The op that multiplies `[batch, m, k]` by `[batch, k, n]`.
struct Matmul;

impl Op for Matmul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn cast(&self, _input: usize) -> Cast {
        Cast::Autocast
    }

    fn quantizes_operands(&self) -> bool {
        true
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let a = Quantized::input(0, inputs, context, Columns, operand)?;
        let b = Quantized::input(1, inputs, context, Rows, operand)?;
        a.require_same_dtype(&b)?;
        context.save_for(1, &a.values);
        context.save_for(0, &b.values);
        let product = Gemm::new(&a.left(Columns)?, &b.right(Rows)?).run(a.dtype())?;
        product.cast(context.result_dtype(a.dtype()))
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let g = Quantized::gradient(grad, context, operand)?;
        Ok(vec![
            context.gradient(0, |a| {
                let b = Quantized::saved(1, 1, context, Rows)?;
                gradient(&g.left(Columns)?, &b.right(Columns)?, a, None)
            })?,
            context.gradient(1, |b| {
                let a = Quantized::saved(0, 0, context, Columns)?;
                gradient(&a.mixed()?.left(Rows)?, &g.mixed()?.right(Rows)?, b, None)
            })?,
        ])
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let transposed = |i| context.input(i, context.saved(i)?)?.t();
        Ok(vec![
            context.gradient(0, |_| grad.matmul(&transposed(1)?))?,
            context.gradient(1, |_| transposed(0)?.matmul(grad))?,
        ])
    }
}
