//! The op that rounds to a simulated format.

use super::{linear_map, require_float};
use crate::tensor::Context;
use crate::tensor::observer::Site;
use crate::tensor::round::Round;
use crate::{Phase, Result, Rounding, Tensor};

impl Tensor {
    /// Rounds these values by `forward`, and their gradient by `backward`.
    /// [`Format::FP32`](crate::Format::FP32) leaves either as it is. The result is FP32; F64 goes
    /// through FP32 and back.
    ///
    /// ```
    /// use halfstep::{Device, Format, Rounding, Tensor};
    ///
    /// let x = Tensor::from_slice(&[0.3f32, 500.0], &[2], Device::Cpu)?;
    /// let y = x.round_to(Format::FP8_E4M3, Rounding::to(Format::FP8_E5M2).stochastic())?;
    /// assert_eq!(y.to_vec::<f32>()?, [0.3125, 448.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn round_to(
        &self,
        forward: impl Into<Rounding>,
        backward: impl Into<Rounding>,
    ) -> Result<Self> {
        const NAME: &str = "round_to";
        require_float(NAME, self)?;
        let exact = Context::read(|context| context.fp32_reference);
        let pass = |round: Round, phase, tensor| {
            move |x: &Self| {
                if exact || round.rounding.is_exact() {
                    return x.cast(x.dtype().wide());
                }
                round.report(Site { phase, op: NAME, tensor }, || Ok(x.clone()))?;
                round.apply(x, x.dtype().wide())
            }
        };
        let forward = pass(Round::new(forward), Phase::Forward, "input");
        let backward = pass(Round::new(backward), Phase::Backward, "output gradient");
        linear_map(NAME, self, forward, move |grad, _| backward(grad))
    }
}
