//! Normalization layers. They compute in FP32 or wider, and under autocast they return FP32.

use super::{Init, Layer};
use crate::base::error::require;
use crate::ops;
use crate::tensor::Context;
use crate::{Buffer, Device, Parameter, Result, Tensor, impl_module};

fn filled(value: f64, width: usize, device: Device) -> Result<Parameter> {
    Init::Constant(value).parameter(&[width], device)
}

/// [Layer normalization](ops::layer_norm) of the last axis.
///
/// ```
/// use halfstep::nn::{Layer, LayerNorm};
/// use halfstep::{Device, Tensor};
///
/// let y = LayerNorm::new(8, Device::Cpu)?.forward(&Tensor::randn(&[2, 8], Device::Cpu)?)?;
/// assert!(y.mean(..)?.item()?.abs() < 1e-5);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerNorm {
    /// The scale, of `[width]`.
    pub weight: Parameter,
    /// The shift, of `[width]`.
    pub bias: Parameter,
    /// The constant that is added to the variance.
    pub epsilon: f64,
}
impl_module!(LayerNorm { weight, bias; epsilon });

impl LayerNorm {
    /// Makes a layer with weights of 1, a bias of 0 and an epsilon of 1e-5.
    pub fn new(width: usize, device: Device) -> Result<Self> {
        Ok(Self {
            weight: filled(1.0, width, device)?,
            bias: filled(0.0, width, device)?,
            epsilon: 1e-5,
        })
    }

    /// Runs the layer for a result that only matmuls read. Under autocast the result is rounded at once
    /// to the dtype that they take, which saves a cast in each pass. If any module is
    /// [kept in FP32](crate::optim::Optimizer::keep_fp32), the result is FP32, since that one may read it.
    pub fn forward_rounded(&self, x: &Tensor) -> Result<Tensor> {
        let rounded = none_is_kept(&self.weight);
        ops::normalize(&[x, &self.weight.value(), &self.bias.value()], self.epsilon, 0.0, rounded)
    }
}

impl Layer for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::layer_norm(x, &self.weight.value(), &self.bias.value(), self.epsilon)
    }
}

/// [Group normalization](ops::group_norm) of `[batch, channels, …]`. With a group for each channel it is
/// instance normalization.
///
/// ```
/// use halfstep::nn::{GroupNorm, Layer};
/// use halfstep::{Device, Tensor};
///
/// let y = GroupNorm::new(2, 8, Device::Cpu)?.forward(&Tensor::randn(&[1, 8, 4, 4], Device::Cpu)?)?;
/// assert!(y.narrow(1, 0, 4)?.mean(..)?.item()?.abs() < 1e-5);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupNorm {
    /// The scale, of `[channels]`.
    pub weight: Parameter,
    /// The shift, of `[channels]`.
    pub bias: Parameter,
    /// The number of groups, which divides the number of channels.
    pub groups: usize,
    /// The constant that is added to the variance.
    pub epsilon: f64,
}
impl_module!(GroupNorm { weight, bias; groups, epsilon });

impl GroupNorm {
    /// Makes a layer with weights of 1, a bias of 0 and an epsilon of 1e-5.
    pub fn new(groups: usize, channels: usize, device: Device) -> Result<Self> {
        ops::require_groups(groups, channels)?;
        let LayerNorm { weight, bias, epsilon } = LayerNorm::new(channels, device)?;
        Ok(Self { weight, bias, groups, epsilon })
    }
}

impl Layer for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::group_norm(x, self.groups, &self.weight.value(), &self.bias.value(), self.epsilon)
    }
}

/// [RMS normalization](ops::rms_norm) of the last axis.
///
/// ```
/// use halfstep::nn::{Layer, RmsNorm};
/// use halfstep::{Device, Tensor};
///
/// let x = Tensor::from_slice(&[3f32, -3.0], &[1, 2], Device::Cpu)?;
/// let y = RmsNorm::new(2, Device::Cpu)?.forward(&x)?;
/// assert!((y.max(..)?.item()? - 1.0).abs() < 1e-5);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RmsNorm {
    /// The scale, of `[width]`.
    pub weight: Parameter,
    /// The constant that is added to the mean square.
    pub epsilon: f64,
}
impl_module!(RmsNorm { weight; epsilon });

impl RmsNorm {
    /// Makes a layer with weights of 1 and an epsilon of 1e-6.
    pub fn new(width: usize, device: Device) -> Result<Self> {
        Ok(Self { weight: filled(1.0, width, device)?, epsilon: 1e-6 })
    }

    /// Runs the layer for a result that only matmuls read, as [`LayerNorm::forward_rounded`] does.
    pub fn forward_rounded(&self, x: &Tensor) -> Result<Tensor> {
        ops::normalize(&[x, &self.weight.value()], self.epsilon, 0.0, none_is_kept(&self.weight))
    }
}

impl Layer for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::rms_norm(x, &self.weight.value(), self.epsilon)
    }
}

/// Batch normalization of each channel of `[batch, channels, …]`.
///
/// In training it uses the batch's statistics, and [updates](Buffer::update) its running
/// statistics. In [`eval_mode`](crate::eval_mode) it uses the running statistics, and so does a
/// layer whose weight and bias are both [frozen](super::Module::freeze).
///
/// ```
/// use halfstep::nn::{BatchNorm, Layer};
/// use halfstep::{Device, Tensor};
///
/// let norm = BatchNorm::new(1, Device::Cpu)?;
/// norm.forward(&Tensor::from_slice(&[9f32, 11.0], &[2, 1], Device::Cpu)?)?;
/// assert!((norm.running_mean.value().item()? - 1.0).abs() < 1e-6);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchNorm {
    /// The scale, of `[channels]`.
    pub weight: Parameter,
    /// The shift, of `[channels]`.
    pub bias: Parameter,
    /// The running average of the mean, of `[channels]`.
    pub running_mean: Buffer,
    /// The running average of the unbiased variance, of `[channels]`.
    pub running_var: Buffer,
    /// The share of the way that the running statistics move toward those of each batch.
    pub momentum: f64,
    /// The constant that is added to the variance.
    pub epsilon: f64,
}
impl_module!(BatchNorm { weight, bias, running_mean, running_var; momentum, epsilon });

impl BatchNorm {
    /// Makes a layer with weights of 1, a bias of 0, a momentum of 0.1 and an epsilon of 1e-5.
    pub fn new(channels: usize, device: Device) -> Result<Self> {
        let weight = filled(1.0, channels, device)?;
        let bias = filled(0.0, channels, device)?;
        let running_mean = Buffer::new(&bias.value())?;
        let running_var = Buffer::new(&weight.value())?;
        Ok(Self { weight, bias, running_mean, running_var, momentum: 0.1, epsilon: 1e-5 })
    }
}

impl Layer for BatchNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.normalize(x).map_err(|error| self.weight.stored().blame(error))
    }
}

impl BatchNorm {
    fn normalize(&self, x: &Tensor) -> Result<Tensor> {
        const NAME: &str = "batch_norm";
        let weight = self.weight.value();
        let channels = weight.len();
        require!(x.shape().get(1) == Some(&channels), NAME, "{x:?} is not [batch, {channels}, …]");
        let per_channel = |vector: Tensor| vector.reshape(&[1, channels, 1]);
        let fits = x.dtype().is_float() && x.device() == weight.device();
        require!(fits, NAME, "{x:?} is not floats on {}", weight.device());
        let flat = x.reshape(&[x.shape()[0], channels, x.shape()[2..].iter().product()])?;
        let weight = per_channel(weight)?;
        let bias = per_channel(self.bias.value())?;
        let is_frozen = self.weight.is_frozen() && self.bias.is_frozen();
        if is_frozen || Context::read(|context| context.eval_mode) {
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
        let [y, mean, variance] = ops::batch_norm(&flat, &weight, &bias, self.epsilon)?;
        let update = |buffer: &Buffer, batch: Tensor, correction: f64| {
            buffer.update(|old| {
                (old * (1.0 - self.momentum))? + (batch.flatten(0)? * (self.momentum * correction))?
            })
        };
        update(&self.running_mean, mean, 1.0)?;
        update(&self.running_var, variance, count / (count - 1.0))?;
        y.reshape(x.shape())
    }
}

/// Whether no module is kept in FP32. A norm does not know which layers read its result, so only then
/// may it round that.
fn none_is_kept(weight: &Parameter) -> bool {
    !Context::read(|context| context.keeps_any_beside(weight.id()))
}
