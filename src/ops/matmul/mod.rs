//! Matrix products.

mod cpu;
mod cuda;
pub(super) mod tile;

use super::{require_float, rows_and_width};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::error::require;
use crate::shape::{self, Dims};
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::tensor::map;
use crate::{DType, Error, Result, Tensor};

impl Tensor {
    /// The product of `[…, m, k]` and `[…, k, n]`, whose leading axes broadcast.
    ///
    /// Transposed views need no copy. 16-bit inputs accumulate in FP32, and round once.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        let misfit = || Error::op("matmul", format!("cannot multiply {self:?} by {other:?}"));
        let (a_batch, &[m, k]) = self.shape().split_last_chunk().ok_or_else(misfit)?;
        let (b_batch, &[depth, n]) = other.shape().split_last_chunk().ok_or_else(misfit)?;
        let batch = shape::broadcast(a_batch, b_batch).filter(|_| k == depth).ok_or_else(misfit)?;
        if b_batch.is_empty() {
            return affine(self, other, None);
        }
        let full = |matrix: [usize; 2]| batch.iter().copied().chain(matrix).collect::<Dims>();
        let stack = |x: &Self, [rows, columns]: [usize; 2]| {
            let whole = x.broadcast_to(&full([rows, columns]))?;
            whole.reshape(&[batch.iter().product(), rows, columns])
        };
        autograd::apply(Matmul, &[&stack(self, [m, k])?, &stack(other, [k, n])?])?
            .reshape(&full([m, n]))
    }
}

/// `x`·`weight`ᵀ + `bias`, for `x` of `[…, inputs]` and `weight` of `[outputs, inputs]`.
/// The bias is added to the FP32 accumulator.
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let fits = weight.rank() == 2 && x.shape().last() == weight.shape().last();
    require!(fits, "linear", "the input {x:?} does not fit the weight {weight:?}");
    affine(x, &weight.t()?, bias)
}

/// `x`·`matrix` + `bias`, for `matrix` of `[inputs, outputs]`.
pub(crate) fn affine(x: &Tensor, matrix: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let ([m, k], [depth, n]) = (rows_and_width("linear", x)?, matrix.dims()?);
    require!(k == depth, "linear", "the input {x:?} does not fit the weight {matrix:?}");
    let (a, b) = (x.reshape(&[1, m, k])?, matrix.reshape(&[1, k, n])?);
    let out = match bias {
        Some(bias) => autograd::apply(Matmul, &[&a, &b, bias])?,
        None => autograd::apply(Matmul, &[&a, &b])?,
    };
    out.reshape(&x.shape()[..x.rank() - 1].iter().copied().chain([n]).collect::<Dims>())
}

/// `[batch, m, k]` times `[batch, k, n]`, plus an optional bias of `[n]`.
struct Matmul;

impl Op for Matmul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn cast(&self, input: usize) -> Cast {
        if input < 2 { Cast::Autocast } else { Cast::Widen }
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let (name, a, b) = (self.name(), &inputs[0], &inputs[1]);
        require_float(name, a)?;
        let (left, right) = (a.dtype(), b.dtype());
        require!(
            left == right,
            name,
            "cannot multiply {left} by {right}; cast one, or use autocast"
        );
        let bias = inputs.get(2).map(|bias| {
            let (n, wide) = (b.shape()[2], left.wide());
            let fits = bias.shape() == [n] && bias.dtype() == wide;
            require!(fits, name, "the bias {bias:?} does not fit {n} outputs of {left}");
            bias.dense(wide)
        });
        let (a, b) = (operand(a)?, operand(b)?);
        context.save_for(1, &a);
        context.save_for(0, &b);
        multiply(&a, &b, bias.transpose()?.as_ref(), left)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let grad = &operand(grad)?;
        // A gradient leaves the accumulator in its input's dtype, and in its input's order, so
        // that a transposed weight's is contiguous once the transposition is undone.
        let product = |a: &Tensor, b: &Tensor, input: &autograd::Input| {
            let dtype = if input.dtype == grad.dtype() { input.dtype } else { input.dtype.wide() };
            if input.strides[1] == 1 && input.strides[2] != 1 {
                return multiply(&b.t()?, &a.t()?, None, dtype)?.t();
            }
            multiply(a, b, None, dtype)
        };
        Ok(vec![
            context.gradient(0, |a| product(grad, &context.saved(1)?.t()?, a))?,
            context.gradient(1, |b| product(&context.saved(0)?.t()?, grad, b))?,
            context.gradient(2, |_| Ok(grad.clone()))?,
        ])
    }
}

/// Which of a matrix's two axes is contiguous, with the stride of the other.
#[derive(Clone, Copy, Debug)]
enum Order {
    Rows(usize),
    Columns(usize),
}

impl Order {
    /// The order of a tensor that [`operand`] gave.
    fn of(x: &Tensor) -> Self {
        match x.strides() {
            [_, stride, 1] => Self::Rows(*stride),
            strides => Self::Columns(strides[2]),
        }
    }
}

/// A stack of matrices as the kernels take it: in either [`Order`], and aligned on a GPU.
fn operand(x: &Tensor) -> Result<Tensor> {
    match x.strides() {
        [_, 1, stride] if *stride != 1 => x.t()?.aligned()?.t(),
        _ => x.aligned(),
    }
}

/// `out` = `a`·`b` + `bias`, with no empty axis. `out` is row-major, and may be padded.
struct Product<'a> {
    a: &'a Tensor,
    b: &'a Tensor,
    bias: Option<&'a Tensor>,
    out: &'a Tensor,
}

/// The product of `[batch, m, k]` and `[batch, k, n]`, outside the graph, rounded to `dtype`: the
/// factors' own, or its wide type.
pub(super) fn multiply(
    a: &Tensor,
    b: &Tensor,
    bias: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    let ([batch, m, k], n) = (a.dims()?, b.shape()[2]);
    let out = Tensor::empty_aligned(&[batch, m, n], dtype, a.device())?;
    if k == 0 {
        return map::copy(bias.map_or(0.0.into(), map::Input::Tensor), &out).map(|()| out);
    }
    let (a, b) = (&operand(a)?, &operand(b)?);
    let product = Product { a, b, bias, out: &out };
    Kernel { name: "matmul", inputs: &[a, b], outputs: &[&out], flops: 2 * out.len() * k }
        .launch(|| with_real!(dtype, cpu::product(&product)), |gpu| cuda::product(gpu, &product))?;
    Ok(out)
}
