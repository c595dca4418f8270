//! Matrix products.

mod affine;
mod ahead;
mod cpu;
mod cuda;
mod hopper;
mod pack;
mod plan;
pub(crate) mod product;
pub(crate) mod tile;
mod vector;

pub(super) use vector::Vector;
#[cfg(target_arch = "x86_64")]
pub(super) use vector::x86;

pub use affine::{Affine, linear, mlp};
use product::{Product, Then, operand};

use super::{CAST_ONE, require_float};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Input, Op};
use crate::base::error::require;
use crate::base::shape::{self, Dims};
use crate::{Error, Result, Tensor};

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
            return linear(self, &other.t()?, None);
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

/// Fails unless `weight` is a matrix whose rows are as long as those of `x`.
pub(super) fn require_weight(op: &'static str, x: &Tensor, weight: &Tensor) -> Result<()> {
    let fits = weight.rank() == 2 && x.shape().last() == weight.shape().last();
    require!(fits, op, "the input {x:?} does not fit the weight {weight:?}");
    Ok(())
}

pub(super) fn require_alike(a: &Tensor, b: &Tensor) -> Result<()> {
    require_float("matmul", a)?;
    let (left, right) = (a.dtype(), b.dtype());
    require!(left == right, "matmul", "cannot multiply {left} by {right}; {CAST_ONE}");
    Ok(())
}

/// `a`·`b` + `earlier` as the gradient of `input`. It leaves the accumulator in the input's dtype
/// and order, so that a transposed weight's is contiguous once the transposition is undone.
fn gradient(a: &Tensor, b: &Tensor, input: &Input, earlier: Option<Tensor>) -> Result<Tensor> {
    let dtype = if input.dtype == a.dtype() { input.dtype } else { input.dtype.wide() };
    let shape = [a.shape()[0], a.shape()[1], b.shape()[2]];
    let earlier = earlier.map(|x| x.cast(dtype)?.reshaped(&shape)).transpose()?;
    let product = |a, b, earlier: Option<Tensor>| {
        let earlier = earlier.map(|x| x.aligned()).transpose()?;
        Product::of(a, b).then(Then::add(earlier.as_ref())).to(dtype)
    };
    let result = match input.strides[..] {
        [.., 1, last] if last != 1 => {
            product(&b.t()?, &a.t()?, earlier.map(|x| x.t()).transpose()?)?.t()?
        }
        _ => product(a, b, earlier)?,
    };
    result.reshaped(&input.shape)
}

/// `[batch, m, k]` times `[batch, k, n]`.
struct Matmul;

impl Op for Matmul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn cast(&self, _input: usize) -> Cast {
        Cast::Autocast
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        require_alike(&inputs[0], &inputs[1])?;
        let (a, b) = (&operand(&inputs[0])?, &operand(&inputs[1])?);
        context.save_for(1, a);
        context.save_for(0, b);
        Product::of(a, b).to(a.dtype())
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let grad = &operand(&context.factor(grad)?)?;
        Ok(vec![
            context.gradient(0, |a| gradient(grad, &context.saved(1)?.t()?, a, None))?,
            context.gradient(1, |b| gradient(&context.saved(0)?.t()?, grad, b, None))?,
        ])
    }
}
