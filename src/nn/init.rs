//! Initial weights.

use crate::{DType, Device, Parameter, Result, Tensor};

/// How a parameter starts. Random values come from the stream that [`seed`](crate::seed) starts.
///
/// For a shape of `[outputs, inputs, …]`, the fan-in is `inputs` times the further sizes, and the
/// fan-out `outputs` times those.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// This value everywhere.
    Constant(f64),
    /// Normal, with this deviation.
    Normal(f64),
    /// Uniform between minus this and this.
    Uniform(f64),
    /// Normal with variance 2/fan-in, for layers before a ReLU.
    KaimingNormal,
    /// Uniform with variance 2/(fan-in + fan-out).
    XavierUniform,
}

impl Init {
    /// An FP32 tensor of such values.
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

    /// A parameter of such values.
    pub fn parameter(self, shape: &[usize], device: Device) -> Result<Parameter> {
        Parameter::new(&self.tensor(shape, device)?)
    }
}
