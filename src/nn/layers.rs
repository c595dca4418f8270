//! The standard layers. Their fields are public, so that weights can be set or tied.

use super::{Module, Visitor};
use crate::autograd::{Cast, Mode};
use crate::{DType, Device, Parameter, Result, Tensor, ops};

/// y = x·Wᵀ + b.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Parameter,
    /// `[outputs]`.
    pub bias: Option<Parameter>,
}

impl Linear {
    /// A layer with normal weights of variance 1/(3·`inputs`), as in PyTorch, and a bias of zeros.
    pub fn new(inputs: usize, outputs: usize, device: Device) -> Result<Self> {
        let weight = (Tensor::randn(&[outputs, inputs], device)? / (3.0 * inputs as f64).sqrt())?;
        let bias = Parameter::new(&Tensor::zeros(&[outputs], DType::F32, device)?)?;
        Ok(Self { weight: Parameter::new(&weight)?, bias: Some(bias) })
    }

    /// Maps `[…, inputs]` to `[…, outputs]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::linear(x, &self.weight.value(), self.bias.as_ref().map(Parameter::value).as_ref())
    }
}

impl Module for Linear {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.field("weight", &self.weight);
        visitor.field("bias", &self.bias);
    }
}

/// A learnt vector for each id.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// `[count, width]`.
    pub weight: Parameter,
}

impl Embedding {
    /// A table of standard normal values.
    pub fn new(count: usize, width: usize, device: Device) -> Result<Self> {
        Ok(Self { weight: Parameter::new(&Tensor::randn(&[count, width], device)?)? })
    }

    /// Maps integers `[…]` to `[…, width]`.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        ops::embedding(&self.weight.value(), ids)
    }
}

impl Module for Embedding {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.field("weight", &self.weight);
    }
}

/// [Layer normalisation](ops::layer_norm) of the last axis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerNorm {
    /// `[width]`.
    pub weight: Parameter,
    /// `[width]`.
    pub bias: Parameter,
    /// What is added to the variance.
    pub epsilon: f64,
}

impl LayerNorm {
    /// A layer with weights of 1, a bias of 0 and an epsilon of 1e-5.
    pub fn new(width: usize, device: Device) -> Result<Self> {
        let filled = |value| Parameter::new(&Tensor::full(value, &[width], DType::F32, device)?);
        Ok(Self { weight: filled(1.0)?, bias: filled(0.0)?, epsilon: 1e-5 })
    }

    /// Normalises `x`. Under autocast the result is FP32.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::layer_norm(x, &self.weight.value(), &self.bias.value(), self.epsilon)
    }

    /// As [`forward`](Self::forward), for a result that only feeds matmuls. Under autocast it is
    /// rounded at once to the precision that they take, which spares a cast in each pass.
    pub fn forward_rounded(&self, x: &Tensor) -> Result<Tensor> {
        let dtype = Mode::current().dtype(Cast::Autocast, x.dtype());
        ops::layer_norm_to(x, &self.weight.value(), &self.bias.value(), self.epsilon, dtype)
    }
}

impl Module for LayerNorm {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.field("weight", &self.weight);
        visitor.field("bias", &self.bias);
    }
}
