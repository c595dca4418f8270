//! Differentiable functions of several tensors. Functions of one tensor are methods of [`Tensor`].

// Each family of ops has a folder. Its `mod.rs` checks shapes and defines the casts and gradients,
// `cpu.rs` has the CPU kernels, and `cuda.rs` launches `kernels/<family>.cu`. A family that needs
// only the elementwise and reduction kernels of `tensor/` is a single file.
mod activation;
mod arithmetic;
mod attention;
mod batch_norm;
mod compare;
mod conv;
mod cross_entropy;
mod dropout;
mod elementary;
mod embedding;
mod index;
mod join;
mod lerp;
mod loss;
mod mask;
pub(crate) mod matmul;
mod matvec;
mod norm;
mod paged;
mod pointwise;
mod reduce;
mod resize;
mod rotary;
mod round;
mod sample;
mod scan;
mod scatter;
mod sort;
mod view;
mod window;

use std::sync::Arc;

pub use activation::{Activation, swiglu};
pub use attention::Attention;
pub(crate) use attention::{Sequences, real_tokens};
pub(crate) use batch_norm::batch_norm;
pub use conv::{conv_transpose1d, conv_transpose2d, conv1d, conv2d};
pub use cross_entropy::{CrossEntropy, cross_entropy, nll_loss};
pub use embedding::embedding;
pub use join::{cat, stack};
pub use loss::{Loss, Reduction, bce_with_logits, huber_loss, kl_div, l1_loss, mse_loss};
pub use matmul::{Affine, linear, mlp};
pub(crate) use matmul::{Groups, Stack, grouped_linear};
pub use matvec::Packed;
pub use norm::{group_norm, layer_norm, rms_norm};
pub(crate) use norm::{normalize, require_groups};
pub use paged::{KvCache, Paged};
pub use pointwise::Operand;
pub use reduce::{Axes, keep};
pub use rotary::Rotary;
pub(crate) use sample::{SampleParams, sample};
pub use view::INFER;
pub use window::Window;

use crate::autograd::{self, Backward, Forward, Gradients, Input, Op};
use crate::base::error::require;
use crate::base::shape::Dims;
use crate::tensor::Context;
use crate::tensor::reduce::sum_to;
use crate::{Result, Tensor};

/// The advice that ends an error about inputs of different dtypes.
const CAST_ADVICE: &str = "cast with to_dtype, or use autocast, which casts all floats but f64";

/// Applies an op that is linear in its one input, so that its backward pass needs nothing saved.
/// A second derivative calls `forward` on other tensors of the same shape, with any strides.
fn linear_map(
    name: &'static str,
    x: &Tensor,
    forward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    backward: impl Fn(&Tensor, &Input) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    autograd::apply(
        LinearMap { name, forward: Arc::new(forward), backward: Arc::new(backward) },
        &[x],
    )
}

type Map = dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync;
type Transpose = dyn Fn(&Tensor, &Input) -> Result<Tensor> + Send + Sync;

struct LinearMap {
    name: &'static str,
    forward: Arc<Map>,
    backward: Arc<Transpose>,
}

impl Op for LinearMap {
    fn name(&self) -> &'static str {
        self.name
    }

    fn is_view(&self) -> bool {
        matches!(self.name, "reshape" | "permute" | "narrow" | "broadcast_to")
    }

    fn forward(&self, inputs: &[Tensor], _: &mut Forward) -> Result<Tensor> {
        (self.forward)(&inputs[0])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        Ok(vec![context.gradient(0, |input| (self.backward)(grad, input))?])
    }

    /// The backward pass is a linear map too, and its own backward pass is the forward one.
    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let input = context.inputs[0].widened();
        let forward = self.forward.clone();
        let backward = self.backward.clone();
        let transpose =
            move |grad: &Tensor| sum_to(&backward(grad, &input)?, &input.shape, input.dtype);
        Ok(vec![Some(linear_map(self.name, grad, transpose, move |x, _| forward(x))?)])
    }
}

/// Checks an axis of `x` and returns its index. A negative axis counts from the end.
fn axis(op: &'static str, x: &Tensor, axis: isize) -> Result<usize> {
    let rank = x.rank() as isize;
    require!((-rank..rank).contains(&axis), op, "{x:?} has no axis {axis}");
    Ok(axis.rem_euclid(rank) as usize)
}

/// Checks several axes of `x`, which must all differ, and returns their indices.
fn axes(op: &'static str, x: &Tensor, given: &[isize]) -> Result<Dims> {
    let indices: Dims = given.iter().map(|&a| axis(op, x, a)).collect::<Result<_>>()?;
    let repeats = (0..indices.len()).any(|i| indices[..i].contains(&indices[i]));
    require!(!repeats, op, "the axes {given:?} name an axis of {x:?} twice");
    Ok(indices)
}

fn require_float(op: &'static str, x: &Tensor) -> Result<()> {
    require!(x.dtype().is_float(), op, "expected floats, found {x:?}");
    Ok(())
}

/// Returns the shape of `x` as a matrix: the product of its leading axes, and its last axis.
fn rows_and_width(op: &'static str, x: &Tensor) -> Result<[usize; 2]> {
    let last = axis(op, x, -1)?;
    Ok([x.shape()[..last].iter().product(), x.shape()[last]])
}

/// Runs `compute` on `x` in FP32 or wider, and rounds the result once to the dtype of `x`. Under
/// autocast the result is not rounded.
pub(crate) fn widened(
    op: &'static str,
    x: &Tensor,
    compute: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    require_float(op, x)?;
    compute(&x.to_dtype(x.dtype().wide())?)?.to_dtype(Context::unrounded(x.dtype()))
}
