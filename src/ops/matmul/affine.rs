//! Linear layers, with the bias, an activation or a residual in the matmul's epilogue.
//! `linear_op.rs` has the op that they run.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::fp8::linear as fp8;
use super::linear_op::{FirstLayer, Fusion, Hidden, Linear, NAME};
use super::require_weight;
use crate::base::error::require;
use crate::ops::{Activation, Packed};
use crate::{Part, Result, Tensor, autograd};

/// A linear layer's tensors. It computes x·weightᵀ + bias + residual in one kernel that rounds
/// once.
///
/// ```
/// use halfstep::ops::{self, Activation};
/// use halfstep::{Device, Tensor, nn::Linear};
///
/// let up = Linear::new(8, 32, Device::Cpu)?;
/// let down = Linear::new(32, 8, Device::Cpu)?;
/// let x = Tensor::randn(&[4, 8], Device::Cpu)?;
/// // This computes x + down(gelu(up(x))) in two kernels.
/// let y = ops::mlp(&x, &up.affine(), Activation::Gelu, &down.affine().plus(&x))?;
/// assert_eq!(y.shape(), [4, 8]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Affine {
    /// For a packed weight this is its scales, which stand for it in the graph.
    weight: Tensor,
    packed: Option<Packed>,
    bias: Option<Tensor>,
    residual: Option<Tensor>,
    row_by_row: bool,
    part: Option<Part>,
}

/// Computes x·`weight`ᵀ + `bias`, for `x` of `[…, inputs]`, `weight` of `[outputs, inputs]` and
/// `bias` of `[outputs]`.
///
/// ```
/// use halfstep::{Device, Tensor, ops};
///
/// let x = Tensor::from_slice(&[1.0f32, 2.0], &[1, 2], Device::Cpu)?;
/// let weight = Tensor::from_slice(&[1.0f32, 0.0, 0.0, 1.0, 1.0, 1.0], &[3, 2], Device::Cpu)?;
/// let bias = Tensor::from_slice(&[0.5f32; 3], &[3], Device::Cpu)?;
/// assert_eq!(ops::linear(&x, &weight, Some(&bias))?.to_vec::<f32>()?, [1.5, 2.5, 3.5]);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    Affine::new(weight, bias).apply(x)
}

/// Computes down(activation(up(x))). In both passes the activation is fused into a matmul.
/// [`Affine`] has an example.
pub fn mlp(x: &Tensor, up: &Affine, activation: Activation, down: &Affine) -> Result<Tensor> {
    require!(up.residual.is_none(), "mlp", "only the second layer can add a residual");
    if up.row_by_row || down.row_by_row {
        return down.apply(&activation.apply(&up.apply(x)?)?);
    }
    let shared = Arc::<Mutex<Hidden>>::default();
    let next = down.as_part(|| fp8::input_request(&down.weight))?.map(Box::new);
    let hidden = up.run(x, Fusion::Activation(activation, shared.clone(), next), None)?;
    let Hidden { derivative, input } = std::mem::take(&mut *shared.lock());
    let tensors = [input.as_ref(), Some(&up.weight), up.bias.as_ref()];
    let first = FirstLayer {
        activation,
        packed: up.packed.clone(),
        has_bias: up.bias.is_some(),
        tensors: Mutex::new(tensors.into_iter().map_while(|x| x.map(Tensor::detach)).collect()),
    };
    down.run(&hidden, Fusion::ActivationGrad(Box::new(first)), derivative.as_ref())
}

impl Affine {
    /// Makes a layer from a `weight` of `[outputs, inputs]` and a `bias` of `[outputs]`.
    pub fn new(weight: &Tensor, bias: Option<&Tensor>) -> Self {
        Self {
            weight: weight.clone(),
            packed: None,
            bias: bias.cloned(),
            residual: None,
            row_by_row: false,
            part: None,
        }
    }

    /// Makes a layer from a packed weight. Each pass unpacks the weight into the dtype of the
    /// input, and keeps no copy.
    pub fn packed(weight: &Packed, bias: Option<&Tensor>) -> Self {
        Self { packed: Some(weight.clone()), ..Self::new(weight.scales(), bias) }
    }

    /// Sets whether to use the matrix-vector kernel, which is faster for up to about 16 rows on the
    /// CPU and 32 on a GPU, and reads a packed weight as it is. With it, no bit of a row's result
    /// depends on the other rows. For a packed weight, the CPU rounds each 32 values of a BF16 or
    /// FP16 input to 16-bit integers, which moves them by at most 2⁻¹⁵ of the largest.
    pub fn row_by_row(self, row_by_row: bool) -> Self {
        Self { row_by_row, ..self }
    }

    /// Makes the layer [run as](Part::run) this part of a model, so that a recipe can keep it wide.
    pub fn part(self, part: Part) -> Self {
        Self { part: Some(part), ..self }
    }

    /// Also adds `residual`, which has the result's shape. The result has the wider of their
    /// dtypes.
    pub fn plus(self, residual: &Tensor) -> Self {
        Self { residual: Some(residual.clone()), ..self }
    }

    /// Applies the layer to `x` of `[…, inputs]`, and returns `[…, outputs]`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        self.run(x, Fusion::None, None)
    }

    fn run(&self, x: &Tensor, fusion: Fusion, derivative: Option<&Tensor>) -> Result<Tensor> {
        let Self { weight, packed, bias, residual, row_by_row, .. } = self;
        match packed.as_ref().map(Packed::shape) {
            Some(shape) => require!(
                x.shape().last() == shape.last() && x.dtype().is_float(),
                NAME,
                "the input {x:?} does not fit a packed weight of {shape:?}"
            ),
            None => require_weight(NAME, x, weight)?,
        }
        let inputs: Vec<_> =
            [x, weight].into_iter().chain(bias).chain(residual).chain(derivative).collect();
        let op = Linear {
            bias: bias.as_ref().map(|_| 2),
            residual: residual.as_ref().map(|_| 2 + usize::from(bias.is_some())),
            fusion,
            packed: packed.clone(),
            row_by_row: *row_by_row,
            is_fp8: OnceLock::new(),
        };
        self.as_part(|| autograd::apply(op, &inputs))
    }

    /// Runs `body` in the precision that this layer's part of the model has.
    fn as_part<R>(&self, body: impl FnOnce() -> R) -> R {
        match self.part {
            Some(part) => part.run(body),
            None => body(),
        }
    }
}
