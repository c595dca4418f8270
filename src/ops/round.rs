//! The op that rounds to a simulated format.

use super::require_float;
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::tensor::Context;
use crate::tensor::observer::Site;
use crate::tensor::round::Round;
use crate::{Phase, Result, Rounding, Tensor};

const NAME: &str = "round_to";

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
        require_float(NAME, self)?;
        let exact = Context::read(|context| context.fp32_reference);
        let pass = |round: Round| Some(round).filter(|round| !exact && !round.rounding.is_exact());
        let op =
            RoundTo { forward: pass(Round::new(forward)), backward: pass(Round::new(backward)) };
        autograd::apply(op, &[self])
    }
}

/// The op of [`Tensor::round_to`]. A pass that rounds nothing has `None`.
struct RoundTo {
    forward: Option<Round>,
    backward: Option<Round>,
}

fn rounded(x: &Tensor, round: Option<&Round>, phase: Phase) -> Result<Tensor> {
    let Some(round) = round else { return x.cast(x.dtype().wide()) };
    let tensor = if phase == Phase::Forward { "input" } else { "output gradient" };
    round.report(Site { phase, op: NAME, tensor }, || Ok(x.clone()))?;
    round.apply(x, x.dtype().wide())
}

impl Op for RoundTo {
    fn name(&self) -> &'static str {
        NAME
    }

    fn forward(&self, inputs: &[Tensor], _: &mut Forward) -> Result<Tensor> {
        rounded(&inputs[0], self.forward.as_ref(), Phase::Forward)
    }

    fn backward(&self, grad: &Tensor, _: &Backward) -> Result<Gradients> {
        Ok(vec![Some(rounded(grad, self.backward.as_ref(), Phase::Backward)?)])
    }

    /// The rounding of the gradient counts as the identity, as that of the values does.
    fn differentiable_backward(&self, grad: &Tensor, _: &Backward) -> Result<Gradients> {
        Ok(vec![Some(autograd::apply(
            Self { forward: self.backward.clone(), backward: None },
            &[grad],
        )?)])
    }
}
