//! Multi-head attention and the transformer's encoder layer. They take `[batch, length, width]`, and
//! their parameters have the paths, the shapes and the initial values of PyTorch's.

use super::{Init, Layer, LayerNorm, Linear, module_scope};
use crate::base::error::require;
use crate::ops::{self, Activation, Affine, Attention};
use crate::tensor::Context;
use crate::{Device, Parameter, Result, Tensor, impl_module};

const NAME: &str = "multihead_attention";

/// Attention between its four projections, like PyTorch's with `batch_first=True`.
///
/// [`forward`](Layer::forward) is self-attention in which every token sees all the others. The other
/// passes take the masks, and any other setting, in an [`Attention`].
///
/// ```
/// use halfstep::nn::MultiheadAttention;
/// use halfstep::ops::Attention;
/// use halfstep::{Device, Tensor};
///
/// let layer = MultiheadAttention::new(16, 4, Device::Cpu)?;
/// let x = Tensor::randn(&[2, 5, 16], Device::Cpu)?;
/// let memory = Tensor::randn(&[2, 3, 16], Device::Cpu)?;
/// let mask = Tensor::from_slice(&[1i64, 1, 1, 1, 1, 0], &[2, 3], Device::Cpu)?;
/// let y = layer.forward_with(&x, &Attention::new().causal())?;
/// let y = layer.attend(&y, &memory, &memory, &Attention::new().key_padding(&mask))?;
/// assert_eq!(y.shape(), [2, 5, 16]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MultiheadAttention {
    /// The projections of the queries, the keys and the values, as `[3 × width, width]`.
    pub in_proj_weight: Parameter,
    /// Their biases, as `[3 × width]`.
    pub in_proj_bias: Option<Parameter>,
    /// The projection of the result.
    pub out_proj: Linear,
    /// The number of heads, which divides the width.
    pub heads: usize,
    /// The dropout rate of the softmax's weights, unless the [`Attention`] of a pass has its own.
    pub dropout: f64,
}
impl_module!(MultiheadAttention { in_proj_weight, in_proj_bias, out_proj; heads, dropout });

impl MultiheadAttention {
    /// Makes a layer with PyTorch's initial values and no dropout.
    pub fn new(width: usize, heads: usize, device: Device) -> Result<Self> {
        let fits = heads > 0 && width.is_multiple_of(heads);
        require!(fits, NAME, "a width of {width} does not divide into {heads} heads");
        let zeros = |len| Init::Constant(0.0).parameter(&[len], device).map(Some);
        let packed = width.saturating_mul(3);
        Ok(Self {
            in_proj_weight: Init::XavierUniform.parameter(&[packed, width], device)?,
            in_proj_bias: zeros(packed)?,
            out_proj: Linear { bias: zeros(width)?, ..Linear::new(width, width, device)? },
            heads,
            dropout: 0.0,
        })
    }

    /// Sets the dropout rate of the softmax's weights.
    pub fn dropout(self, rate: f64) -> Self {
        Self { dropout: rate, ..self }
    }

    /// Removes the biases of all the projections.
    pub fn without_bias(self) -> Self {
        Self { in_proj_bias: None, out_proj: self.out_proj.without_bias(), ..self }
    }

    /// Computes the self-attention of `x`, with these settings.
    pub fn forward_with(&self, x: &Tensor, attention: &Attention) -> Result<Tensor> {
        self.out_proj.forward(&self.self_attention(x, attention)?)
    }

    /// Computes cross-attention from `query` to `key` and `value`, which may have another length.
    pub fn attend(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        attention: &Attention,
    ) -> Result<Tensor> {
        // The parts 0, 1 and 2 are the queries, the keys and the values.
        let project = |part: usize, x: &Tensor| {
            let [batch, length, width] = self.dims_of(x)?;
            let rows = |all: &Parameter| all.value().narrow(0, part * width, width);
            let bias = self.in_proj_bias.as_ref().map(rows).transpose()?;
            let projected = ops::linear(x, &rows(&self.in_proj_weight)?, bias.as_ref())?;
            projected
                .reshape(&[batch, length, self.heads, width / self.heads.max(1)])?
                .transpose(1, 2)
        };
        let attention = attention.or_dropout(self.dropout);
        let heads = attention.apply(&project(0, query)?, &project(1, key)?, &project(2, value)?)?;
        self.out_proj.forward(&heads.transpose(1, 2)?.flatten(2)?)
    }

    /// Computes the self-attention of `x`, up to the output projection.
    fn self_attention(&self, x: &Tensor, attention: &Attention) -> Result<Tensor> {
        self.dims_of(x)?;
        let bias = self.in_proj_bias.as_ref().map(Parameter::value);
        let qkv = ops::linear(x, &self.in_proj_weight.value(), bias.as_ref())?;
        attention.or_dropout(self.dropout).apply_packed(&qkv, self.heads)
    }

    fn dims_of(&self, x: &Tensor) -> Result<[usize; 3]> {
        let width = self.in_proj_weight.stored().shape().last().copied().unwrap_or(0);
        let fits = x.rank() == 3 && x.shape()[2] == width;
        require!(fits, NAME, "{x:?} is not [batch, length, {width}]");
        x.dims()
    }
}

impl Layer for MultiheadAttention {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_with(x, &Attention::new())
    }
}

/// Self-attention and then an MLP, each with a residual connection and a layer norm, like PyTorch's
/// layer with `batch_first=True`.
///
/// ```
/// use halfstep::nn::TransformerEncoderLayer;
/// use halfstep::ops::{Activation, Attention};
/// use halfstep::{Device, Tensor};
///
/// let layer = TransformerEncoderLayer::new(16, 4, 64, Device::Cpu)?;
/// let layer = layer.norm_first().activation(Activation::Gelu).dropout(0.0);
/// let x = Tensor::randn(&[2, 3, 16], Device::Cpu)?;
/// let mask = Tensor::from_slice(&[1i64, 1, 1, 1, 1, 0], &[2, 3], Device::Cpu)?;
/// assert_eq!(layer.forward_with(&x, &Attention::new().key_padding(&mask))?.shape(), [2, 3, 16]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransformerEncoderLayer {
    /// The attention.
    pub self_attn: MultiheadAttention,
    /// The first layer of the MLP.
    pub linear1: Linear,
    /// The second layer of the MLP.
    pub linear2: Linear,
    /// The norm that belongs to the attention.
    pub norm1: LayerNorm,
    /// The norm that belongs to the MLP.
    pub norm2: LayerNorm,
    /// The activation between the layers of the MLP.
    pub activation: Activation,
    /// The dropout rate after the activation, and of each branch before it is added to its input.
    pub dropout: f64,
    /// Whether each norm comes before its branch, and not after the residual sum.
    pub norm_first: bool,
}
impl_module!(TransformerEncoderLayer { self_attn, linear1, linear2, norm1, norm2; activation, dropout, norm_first });

impl TransformerEncoderLayer {
    /// Makes a layer whose MLP has the width `feedforward`. It has PyTorch's initial values and
    /// defaults: norms after the sums with an epsilon of 1e-5, ReLU, and a dropout rate of 0.1.
    pub fn new(width: usize, heads: usize, feedforward: usize, device: Device) -> Result<Self> {
        let layer = Self {
            self_attn: MultiheadAttention::new(width, heads, device)?,
            linear1: Linear::new(width, feedforward, device)?,
            linear2: Linear::new(feedforward, width, device)?,
            norm1: LayerNorm::new(width, device)?,
            norm2: LayerNorm::new(width, device)?,
            activation: Activation::Relu,
            dropout: 0.0,
            norm_first: false,
        };
        Ok(layer.dropout(0.1))
    }

    /// Puts each norm before its branch.
    pub fn norm_first(self) -> Self {
        Self { norm_first: true, ..self }
    }

    /// Sets the activation of the MLP.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Sets the rate of every dropout in the layer, including the attention's.
    pub fn dropout(self, rate: f64) -> Self {
        Self { self_attn: self.self_attn.dropout(rate), dropout: rate, ..self }
    }

    /// Sets the epsilon of both norms.
    pub fn epsilon(mut self, epsilon: f64) -> Self {
        self.norm1.epsilon = epsilon;
        self.norm2.epsilon = epsilon;
        self
    }

    /// Runs the layer with these settings of attention, such as its masks.
    pub fn forward_with(&self, x: &Tensor, attention: &Attention) -> Result<Tensor> {
        self.self_attn.dims_of(x)?;
        let out_proj = &self.self_attn.out_proj;
        let x = self.sublayer(&x.to_residual()?, &self.norm1, out_proj, |x, last| {
            last.apply(&self.self_attn.self_attention(x, attention)?)
        })?;
        self.sublayer(&x, &self.norm2, &self.linear2, |x, last| {
            if !self.drops() {
                return ops::mlp(x, &self.linear1.affine(), self.activation, last);
            }
            last.apply(&self.activation.apply(&self.linear1.forward(x)?)?.dropout(self.dropout)?)
        })
    }

    /// Whether dropout comes between ops that could otherwise be fused.
    fn drops(&self) -> bool {
        self.dropout != 0.0 && !Context::read(|context| context.eval_mode)
    }

    /// Adds a `branch` to `x`, with the `norm` before the branch or after the sum. The branch is given
    /// its input and its `last` layer, whose matmul also does the adding if there is no dropout.
    fn sublayer(
        &self,
        x: &Tensor,
        norm: &LayerNorm,
        last: &Linear,
        branch: impl FnOnce(&Tensor, &Affine) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let input = if self.norm_first { &norm.forward_rounded(x)? } else { x };
        let sum = if self.drops() {
            let dropped = branch(input, &last.affine())?.dropout(self.dropout)?;
            module_scope(last, || x + dropped)?
        } else {
            branch(input, &last.affine().plus(x))?
        };
        if self.norm_first { Ok(sum) } else { norm.forward(&sum) }
    }
}

impl Layer for TransformerEncoderLayer {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_with(x, &Attention::new())
    }
}
