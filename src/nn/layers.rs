//! The standard layers. Their fields are public, so that weights can be set, tied or removed.
//! Clones share their parameters.

use super::{Init, Layer};
use crate::ops::{self, Affine, Window};
use crate::{Device, Parameter, Result, Tensor, impl_module};

/// A weight and its bias as PyTorch starts them: uniform within 1/√fan-in.
fn weight_and_bias(shape: &[usize], device: Device) -> Result<(Parameter, Option<Parameter>)> {
    let fan_in: f64 = shape[1..].iter().map(|&size| size as f64).product();
    let init = Init::Uniform(fan_in.max(1.0).sqrt().recip());
    Ok((init.parameter(shape, device)?, Some(init.parameter(&shape[..1], device)?)))
}

/// y = x·Wᵀ + b, from `[…, inputs]` to `[…, outputs]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Parameter,
    /// `[outputs]`.
    pub bias: Option<Parameter>,
}
impl_module!(Linear { weight, bias });

impl Linear {
    /// A layer with PyTorch's initial values.
    pub fn new(inputs: usize, outputs: usize, device: Device) -> Result<Self> {
        weight_and_bias(&[outputs, inputs], device).map(|(weight, bias)| Self { weight, bias })
    }

    /// The same layer with no bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// The layer as it is now, to fuse with a residual or an activation.
    pub fn affine(&self) -> Affine {
        Affine::new(&self.weight.value(), self.bias.as_ref().map(Parameter::value).as_ref())
    }
}

impl Layer for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.affine().apply(x)
    }
}

/// A [convolution](ops::conv2d) of images of `[batch, channels, height, width]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conv2d {
    /// `[outputs, inputs, size, size]`.
    pub weight: Parameter,
    /// `[outputs]`.
    pub bias: Option<Parameter>,
    /// The stride and the padding.
    pub window: Window,
}
impl_module!(Conv2d { weight, bias; window });

impl Conv2d {
    /// A layer with square filters and PyTorch's initial values, at stride 1 with no padding.
    pub fn new(inputs: usize, outputs: usize, size: usize, device: Device) -> Result<Self> {
        let (weight, bias) = weight_and_bias(&[outputs, inputs, size, size], device)?;
        Ok(Self { weight, bias, window: Window::new(1, 0) })
    }

    /// The same layer at another stride.
    pub fn stride(self, stride: usize) -> Self {
        Self { window: Window { stride: [stride; 2], ..self.window }, ..self }
    }

    /// The same layer with zeros around its input.
    pub fn padding(self, padding: usize) -> Self {
        Self { window: Window { padding: [padding; 2], ..self.window }, ..self }
    }

    /// The same layer with no bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }
}

impl Layer for Conv2d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (weight, bias) = (self.weight.value(), self.bias.as_ref().map(Parameter::value));
        ops::conv2d(x, &weight, bias.as_ref(), self.window)
    }
}

/// A learnt vector for each id: from integers `[…]` to `[…, width]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// `[count, width]`.
    pub weight: Parameter,
}
impl_module!(Embedding { weight });

impl Embedding {
    /// A table of standard normal values.
    pub fn new(count: usize, width: usize, device: Device) -> Result<Self> {
        Ok(Self { weight: Init::Normal(1.0).parameter(&[count, width], device)? })
    }
}

impl Layer for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        ops::embedding(&self.weight.value(), ids)
    }
}

/// [`Tensor::dropout`] as a layer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dropout {
    /// The share that is dropped.
    pub rate: f64,
}
impl_module!(Dropout { ; rate });

impl Dropout {
    /// A layer that drops this share in training.
    pub fn new(rate: f64) -> Self {
        Self { rate }
    }
}

impl Layer for Dropout {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.dropout(self.rate)
    }
}
