//! Normalising layers. They compute in FP32 or wider, and under autocast give FP32.

use super::{Init, Layer};
use crate::base::error::require;
use crate::ops;
use crate::tensor::Context;
use crate::{Buffer, Device, Parameter, Result, Tensor, impl_module};

fn filled(value: f64, width: usize, device: Device) -> Result<Parameter> {
    Init::Constant(value).parameter(&[width], device)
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
impl_module!(LayerNorm { weight, bias; epsilon });

impl LayerNorm {
    /// A layer with weights of 1, a bias of 0 and an epsilon of 1e-5.
    pub fn new(width: usize, device: Device) -> Result<Self> {
        Ok(Self {
            weight: filled(1.0, width, device)?,
            bias: filled(0.0, width, device)?,
            epsilon: 1e-5,
        })
    }

    /// The forward pass, for a result that only feeds matmuls. Under autocast it is rounded at once
    /// to the precision that they take, which spares a cast in each pass.
    pub fn forward_rounded(&self, x: &Tensor) -> Result<Tensor> {
        ops::normalise(&[x, &self.weight.value(), &self.bias.value()], self.epsilon, true)
    }
}

impl Layer for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::layer_norm(x, &self.weight.value(), &self.bias.value(), self.epsilon)
    }
}

/// [RMS normalisation](ops::rms_norm) of the last axis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RmsNorm {
    /// `[width]`.
    pub weight: Parameter,
    /// What is added to the mean square.
    pub epsilon: f64,
}
impl_module!(RmsNorm { weight; epsilon });

impl RmsNorm {
    /// A layer with weights of 1 and an epsilon of 1e-6.
    pub fn new(width: usize, device: Device) -> Result<Self> {
        Ok(Self { weight: filled(1.0, width, device)?, epsilon: 1e-6 })
    }

    /// As [`LayerNorm::forward_rounded`].
    pub fn forward_rounded(&self, x: &Tensor) -> Result<Tensor> {
        ops::normalise(&[x, &self.weight.value()], self.epsilon, true)
    }
}

impl Layer for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::rms_norm(x, &self.weight.value(), self.epsilon)
    }
}

/// Batch normalisation of each channel of `[batch, channels, …]`.
///
/// In training it uses the batch's statistics, and [updates](Buffer::update) its running ones. In
/// [`eval_mode`](crate::eval_mode) it uses those.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchNorm {
    /// `[channels]`.
    pub weight: Parameter,
    /// `[channels]`.
    pub bias: Parameter,
    /// `[channels]`.
    pub running_mean: Buffer,
    /// `[channels]`, of the unbiased variance.
    pub running_var: Buffer,
    /// How far the running statistics move toward each batch's.
    pub momentum: f64,
    /// What is added to the variance.
    pub epsilon: f64,
}
impl_module!(BatchNorm { weight, bias, running_mean, running_var; momentum, epsilon });

impl BatchNorm {
    /// A layer with weights of 1, a bias of 0, a momentum of 0.1 and an epsilon of 1e-5.
    pub fn new(channels: usize, device: Device) -> Result<Self> {
        let (weight, bias) = (filled(1.0, channels, device)?, filled(0.0, channels, device)?);
        let (running_mean, running_var) =
            (Buffer::new(&bias.value())?, Buffer::new(&weight.value())?);
        Ok(Self { weight, bias, running_mean, running_var, momentum: 0.1, epsilon: 1e-5 })
    }
}

impl Layer for BatchNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        const NAME: &str = "batch_norm";
        let (weight, channels) = (self.weight.value(), self.weight.value().len());
        require!(x.shape().get(1) == Some(&channels), NAME, "{x:?} is not [batch, {channels}, …]");
        let per_channel = |vector: Tensor| vector.reshape(&[1, channels, 1]);
        let fits = x.dtype().is_float() && x.device() == weight.device();
        require!(fits, NAME, "{x:?} is not floats on {}", weight.device());
        let flat = x.reshape(&[x.shape()[0], channels, x.shape()[2..].iter().product()])?;
        let (weight, bias) = (per_channel(weight)?, per_channel(self.bias.value())?);
        if Context::current().eval_mode {
            let scale =
                (weight / (per_channel(self.running_var.value())? + self.epsilon)?.sqrt()?)?;
            let mean = per_channel(self.running_mean.value())?;
            return ops::widened(NAME, &flat, |x| ((x - mean)? * scale)? + bias)?
                .reshape(x.shape());
        }
        let count = (flat.shape()[0] * flat.shape()[2]) as f64;
        require!(
            count > 1.0,
            NAME,
            "training needs more than one value per channel, which {x:?} lacks"
        );
        let [y, mean, variance] = ops::batch_norm(&flat, [&weight, &bias], self.epsilon)?;
        let seen =
            [(&self.running_mean, mean, 1.0), (&self.running_var, variance, count / (count - 1.0))];
        for (buffer, seen, correction) in seen {
            buffer.update(|old| {
                (old * (1.0 - self.momentum))? + (seen.flatten(0)? * (self.momentum * correction))?
            })?;
        }
        y.reshape(x.shape())
    }
}
