//! Convolutions.
//!
//! `op.rs` has the ops, which are made of the three products in this file. Those run outside the
//! graph, on `cpu.rs` or `cuda.rs`. A simulated precision rounds the rows of the unfolded matrix,
//! so it multiplies the matrices of `unfolded.rs` instead.
//!
//! | Product | Result | Shape |
//! |---|---|---|
//! | forward | the output Y, from X and W | `[batch, outputs, …out]` |
//! | dgrad | the image's gradient, from G and W | `[batch, channels, …image]` |
//! | wgrad | the weight's gradient, from G and X | `[outputs, channels / groups, …size]` |
//!
//! G is the gradient of Y. The two factors of a product have one dtype and any strides. The result
//! is in `dtype`, which is that of the factors or of the accumulators, and has the strides that
//! suit the device. A device is never given an empty factor.

mod cpu;
mod cuda;
mod microkernel;
mod op;
mod sweep;
mod unfolded;

pub use op::{conv_transpose1d, conv_transpose2d, conv1d, conv2d};

use super::window::Geometry;
use crate::tensor::map::ADD;
use crate::{DType, Result, Tensor};

impl Geometry {
    /// The shape of the weight.
    fn weight_shape(&self) -> [usize; 4] {
        [self.outputs, self.channels / self.groups, self.size[0], self.size[1]]
    }
}

/// Convolves `x` with `weight`, and adds `bias`, which is `[outputs]`, contiguous, and in the dtype
/// of the accumulators.
fn forward(
    g: &Geometry,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    if x.is_empty() || weight.is_empty() {
        return plus_bias(&Tensor::zeros(&g.out_shape(), dtype, x.device())?, bias, dtype);
    }
    let forward = if x.is_cuda() { cuda::forward } else { cpu::forward };
    forward(g, x, weight, bias, dtype)
}

/// Computes the gradient of the image, and adds `earlier`, which has the result's shape and dtype,
/// and any strides.
fn dgrad(
    g: &Geometry,
    grad: &Tensor,
    weight: &Tensor,
    earlier: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    if grad.is_empty() || weight.is_empty() || g.image.contains(&0) {
        let zeros = || Tensor::zeros(&g.image_shape(), dtype, grad.device());
        return earlier.cloned().map_or_else(zeros, Ok);
    }
    let dgrad = if grad.is_cuda() { cuda::dgrad } else { cpu::dgrad };
    dgrad(g, grad, weight, earlier, dtype)
}

/// Computes the gradient of the weight.
fn wgrad(g: &Geometry, grad: &Tensor, x: &Tensor, dtype: DType) -> Result<Tensor> {
    if grad.is_empty() || x.is_empty() {
        return Tensor::zeros(&g.weight_shape(), dtype, x.device());
    }
    let wgrad = if x.is_cuda() { cuda::wgrad } else { cpu::wgrad };
    wgrad(g, grad, x, dtype)
}

/// Adds `bias` to each channel of `images`, and rounds the sum to `dtype`.
fn plus_bias(images: &Tensor, bias: Option<&Tensor>, dtype: DType) -> Result<Tensor> {
    match bias {
        Some(bias) => ADD.to(dtype, [images, &bias.reshaped(&[bias.len(), 1, 1])?]),
        None => images.cast(dtype),
    }
}
