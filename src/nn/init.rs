//! The distributions of initial weights.

use crate::{DType, Device, Parameter, Result, Tensor};

/// The distribution of a parameter's initial values. Random values come from the stream that
/// [`seed`](crate::seed) starts.
///
/// For a shape of `[outputs, inputs, …]`, the fan-in is `inputs` times the remaining sizes, and
/// the fan-out is `outputs` times the remaining sizes.
///
/// ```
/// use halfstep::Device;
/// use halfstep::nn::Init;
///
/// let weight = Init::Uniform(0.1).parameter(&[4, 8], Device::Cpu)?;
/// assert!(weight.value().abs()?.max(..)?.item()? <= 0.1);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Every element has this value.
    Constant(f64),
    /// A normal distribution with mean 0 and this standard deviation.
    Normal(f64),
    /// A uniform distribution from minus this bound to plus this bound.
    Uniform(f64),
    /// A normal distribution with variance 2/fan-in, for layers before a ReLU.
    KaimingNormal,
    /// A uniform distribution with variance 2/(fan-in + fan-out).
    XavierUniform,
}

impl Init {
    /// Draws an FP32 tensor.
    pub fn tensor(self, shape: &[usize], device: Device) -> Result<Tensor> {
        let further: f64 = shape.iter().skip(2).map(|&size| size as f64).product();
        let fan = |axis: usize| shape.get(axis).map_or(1.0, |&size| size as f64) * further;
        match self {
            Self::Constant(value) => Tensor::full(value, shape, DType::F32, device),
            Self::Normal(deviation) => Tensor::randn(shape, device)? * deviation,
            Self::Uniform(bound) => (Tensor::rand(shape, device)? - 0.5)? * (2.0 * bound),
            Self::KaimingNormal => Self::Normal((2.0 / fan(1)).sqrt()).tensor(shape, device),
            Self::XavierUniform => {
                Self::Uniform((6.0 / (fan(0) + fan(1))).sqrt()).tensor(shape, device)
            }
        }
    }

    /// Draws an FP32 parameter.
    pub fn parameter(self, shape: &[usize], device: Device) -> Result<Parameter> {
        Parameter::new(&self.tensor(shape, device)?)
    }
}
