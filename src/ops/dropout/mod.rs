//! Dropout. The mask is never stored, since both passes can draw it: element i takes word i mod 4
//! of Philox block i ÷ 4.

mod cpu;
mod cuda;

use super::{linear_map, require_float};
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::tensor::random::Mask;
use crate::{Result, Tensor};

pub(super) fn masked(x: &Tensor, mask: &Mask) -> Result<Tensor> {
    let x = &x.to_contiguous()?;
    let out = x.empty_like(x.dtype())?;
    Kernel { name: "dropout", inputs: &[x], outputs: &[&out], flops: x.len() }.launch(
        || with_real!(x.dtype(), cpu::masked(x, &out, mask)),
        |gpu| cuda::masked(gpu, x, &out, mask),
    )?;
    Ok(out)
}

impl Tensor {
    /// Zeroes each element with probability `rate`, and divides the rest by 1 − `rate`. The mask
    /// comes from the stream that [`seed`](crate::seed) starts, and is the same on every device.
    /// In [`eval_mode`](crate::eval_mode) it does nothing.
    ///
    /// ```
    /// use halfstep::{DType, Device, Tensor};
    ///
    /// let y = Tensor::ones(&[100], DType::F32, Device::Cpu)?.dropout(0.5)?;
    /// assert!(y.to_vec::<f32>()?.iter().all(|&y| y == 0.0 || y == 2.0));
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn dropout(&self, rate: f64) -> Result<Self> {
        require_float("dropout", self)?;
        let mask = Mask::draw("dropout", rate, self)?;
        if mask.threshold == 0 {
            return Ok(self.clone());
        }
        linear_map("dropout", self, move |x| masked(x, &mask), move |grad, _| masked(grad, &mask))
    }
}
