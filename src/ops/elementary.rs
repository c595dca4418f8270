//! Small functions of one tensor, most of which are a line of other ops.

use super::pointwise::OutputDType::Unrounded;
use super::pointwise::Unary;
use super::{axis, keep, require_float, widened};
use crate::device::math::{Real, greater, sigmoid};
use crate::tensor::map::function;
use crate::{Result, Tensor};

static SOFTPLUS: Unary = Unary {
    output: Unrounded,
    ..Unary::new(
        &function!("softplus", |x| greater(x, 0.0) + (-x.abs()).exponential().ln_1p()),
        &function!("softplus_grad", |grad, x| grad * sigmoid(x).0),
        |x| x.sigmoid()? * (-x)?.sigmoid()?,
    )
};

impl Tensor {
    /// Computes log(1 + eˣ) without overflow. Under autocast the result is FP32.
    pub fn softplus(&self) -> Result<Self> {
        SOFTPLUS.apply(self)
    }

    /// Computes the logarithm of [`Tensor::sigmoid`], and stays accurate where that would
    /// underflow. Under autocast the result is FP32.
    pub fn logsigmoid(&self) -> Result<Self> {
        require_float("logsigmoid", self)?;
        let loss = (-self)?.softplus()?;
        -loss
    }

    /// Computes 1/√x. Under autocast the result is FP32.
    pub fn rsqrt(&self) -> Result<Self> {
        self.pow(-0.5)
    }

    /// Returns −1, 0 or 1 by the sign of each element, and 0 for NaN. No gradient flows through it.
    pub fn sign(&self) -> Result<Self> {
        (self.gt(0)? - self.lt(0)?)?.cast(self.dtype())
    }

    /// Rounds down to a whole number, in the same dtype. No gradient flows through it.
    pub fn floor(&self) -> Result<Self> {
        if !self.dtype().is_float() {
            return Ok(self.clone());
        }
        function!("floor", |x| x.floor()).to(self.dtype(), [self])
    }

    /// Divides by the Euclidean norm along an axis, or by 10⁻¹² if that is greater, as PyTorch's
    /// `F.normalize` does. Under autocast the result is FP32.
    ///
    /// ```
    /// # use halfstep::{Device, Tensor};
    /// let x = Tensor::from_slice(&[3.0f32, 4.0, 0.0, 0.0], &[2, 2], Device::Cpu)?;
    /// assert_eq!(x.normalize(-1)?.to_vec::<f32>()?, [0.6, 0.8, 0.0, 0.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn normalize(&self, along: isize) -> Result<Self> {
        axis("normalize", self, along)?;
        widened("normalize", self, |x| x / x.norm(keep(along))?.maximum(1e-12)?)
    }
}
