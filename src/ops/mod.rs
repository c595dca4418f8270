//! Differentiable functions of several tensors. Those of one are methods of [`Tensor`].

// A family's `mod.rs` holds its shapes, cast rule and gradient; `cpu.rs` its CPU kernels; and
// `cuda.rs` the launch of `kernels/<family>.cu`. Families that the tensor layer's map and reduction
// serve are one file.
mod activation;
mod arithmetic;
mod attention;
mod batch_norm;
mod compare;
mod cross_entropy;
mod dropout;
mod embedding;
mod index;
mod join;
mod loss;
pub(crate) mod matmul;
mod matvec;
mod norm;
mod paged;
mod pointwise;
mod reduce;
mod rotary;
mod round;
mod sample;
mod view;
mod window;

pub use activation::{Activation, swiglu};
pub use attention::Attention;
pub(crate) use batch_norm::batch_norm;
pub use cross_entropy::{CrossEntropy, cross_entropy};
pub use embedding::embedding;
pub use join::{cat, stack};
pub use loss::{bce_with_logits, huber_loss, l1_loss, mse_loss};
pub use matmul::{Affine, linear, mlp};
pub use matvec::Packed;
pub(crate) use norm::normalise;
pub use norm::{layer_norm, rms_norm};
pub use paged::{KvCache, Paged};
pub use pointwise::Operand;
pub use reduce::{Axes, keep};
pub use rotary::Rotary;
pub(crate) use sample::{Draw, sample};
pub use window::{Window, conv2d};

use crate::autograd::{self, Backward, Forward, Gradients, Input, Op};
use crate::base::error::require;
use crate::base::shape::Dims;
use crate::tensor::Context;
use crate::{Result, Tensor};

const CAST_ONE: &str = "cast with to_dtype, or use autocast, which casts all floats but f64";

/// Applies an op of one tensor whose gradient needs nothing saved.
fn linear_map(
    name: &'static str,
    x: &Tensor,
    forward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    backward: impl Fn(&Tensor, &Input) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    struct LinearMap<F, B>(&'static str, F, B);
    impl<F, B> Op for LinearMap<F, B>
    where
        F: Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
        B: Fn(&Tensor, &Input) -> Result<Tensor> + Send + Sync + 'static,
    {
        fn name(&self) -> &'static str {
            self.0
        }

        fn forward(&self, inputs: &[Tensor], _: &mut Forward) -> Result<Tensor> {
            self.1(&inputs[0])
        }

        fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
            Ok(vec![context.gradient(0, |input| self.2(grad, input))?])
        }
    }
    autograd::apply(LinearMap(name, forward, backward), &[x])
}

/// The place of an axis that counts from the end when negative.
fn axis(op: &'static str, x: &Tensor, axis: isize) -> Result<usize> {
    let rank = x.rank() as isize;
    require!((-rank..rank).contains(&axis), op, "{x:?} has no axis {axis}");
    Ok(axis.rem_euclid(rank) as usize)
}

/// The places of axes that must all differ.
fn axes(op: &'static str, x: &Tensor, given: &[isize]) -> Result<Dims> {
    let places: Dims = given.iter().map(|&a| axis(op, x, a)).collect::<Result<_>>()?;
    let repeats = (0..places.len()).any(|i| places[..i].contains(&places[i]));
    require!(!repeats, op, "the axes {given:?} name an axis of {x:?} twice");
    Ok(places)
}

fn require_float(op: &'static str, x: &Tensor) -> Result<()> {
    require!(x.dtype().is_float(), op, "expected floats, found {x:?}");
    Ok(())
}

/// A tensor with at least one axis as a matrix: the last axis, and all the others together.
fn rows_and_width(op: &'static str, x: &Tensor) -> Result<[usize; 2]> {
    let last = axis(op, x, -1)?;
    Ok([x.shape()[..last].iter().product(), x.shape()[last]])
}

/// Runs `compute` on `x` in FP32 or wider, and rounds once: to the dtype of `x`, or under autocast
/// not at all.
pub(crate) fn widened(
    op: &'static str,
    x: &Tensor,
    compute: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    require_float(op, x)?;
    compute(&x.to_dtype(x.dtype().wide())?)?.to_dtype(Context::unrounded(x.dtype()))
}
