//! The standard layers. Their fields are public, so that weights can be set, tied or removed.
//! Clones share their parameters.

use super::{Init, Layer};
use crate::ops::{self, Affine};
use crate::{Device, Parameter, Result, Tensor, impl_module};

/// Draws a weight and its bias as PyTorch does, uniformly within ±1/√fan-in.
pub(super) fn weight_and_bias(
    shape: &[usize],
    outputs: usize,
    device: Device,
) -> Result<(Parameter, Option<Parameter>)> {
    let fan_in: f64 = shape[1..].iter().map(|&size| size as f64).product();
    let init = Init::Uniform(fan_in.max(1.0).sqrt().recip());
    Ok((init.parameter(shape, device)?, Some(init.parameter(&[outputs], device)?)))
}

/// A linear layer, y = x·Wᵀ + b, which maps `[…, inputs]` to `[…, outputs]`.
///
/// ```
/// use halfstep::nn::{Layer, Linear};
/// use halfstep::{Device, Tensor};
///
/// let layer = Linear::new(4, 2, Device::Cpu)?;
/// assert_eq!(layer.forward(&Tensor::randn(&[8, 4], Device::Cpu)?)?.shape(), [8, 2]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Linear {
    /// The matrix W, of `[outputs, inputs]`.
    pub weight: Parameter,
    /// The bias, of `[outputs]`.
    pub bias: Option<Parameter>,
}
impl_module!(Linear { weight, bias });

impl Linear {
    /// Makes a layer with PyTorch's initial values.
    pub fn new(inputs: usize, outputs: usize, device: Device) -> Result<Self> {
        weight_and_bias(&[outputs, inputs], outputs, device)
            .map(|(weight, bias)| Self { weight, bias })
    }

    /// Removes the bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Returns the layer's current weights as an op that can be fused with a residual or an activation.
    pub fn affine(&self) -> Affine {
        Affine::new(&self.weight.value(), self.bias.as_ref().map(Parameter::value).as_ref())
    }
}

impl Layer for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.affine().apply(x)
    }
}

/// A table with a learned vector for each id. It maps integers of `[…]` to floats of `[…, width]`.
///
/// ```
/// use halfstep::nn::{Embedding, Layer};
/// use halfstep::{Device, Tensor};
///
/// let table = Embedding::new(10, 4, Device::Cpu)?;
/// let ids = Tensor::from_slice(&[3i64, 9], &[2], Device::Cpu)?;
/// assert_eq!(table.forward(&ids)?.shape(), [2, 4]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// The table, of `[count, width]`.
    pub weight: Parameter,
}
impl_module!(Embedding { weight });

impl Embedding {
    /// Makes a table of standard normal values.
    pub fn new(count: usize, width: usize, device: Device) -> Result<Self> {
        Ok(Self { weight: Init::Normal(1.0).parameter(&[count, width], device)? })
    }
}

impl Layer for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        ops::embedding(&self.weight.value(), ids)
    }
}

/// A layer that applies [`Tensor::dropout`]. It does nothing inside [`eval_mode`](crate::eval_mode).
///
/// ```
/// use halfstep::nn::{Dropout, Layer};
/// use halfstep::{Device, Tensor, eval_mode};
///
/// let x = Tensor::randn(&[8], Device::Cpu)?;
/// let y = eval_mode(|| Dropout::new(0.5).forward(&x))?;
/// assert_eq!(y.to_vec::<f32>()?, x.to_vec::<f32>()?);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dropout {
    /// The probability that an element is dropped.
    pub rate: f64,
}
impl_module!(Dropout { ; rate });

impl Dropout {
    /// Makes a layer that drops each element with this probability in training.
    pub fn new(rate: f64) -> Self {
        Self { rate }
    }
}

impl Layer for Dropout {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.dropout(self.rate)
    }
}
