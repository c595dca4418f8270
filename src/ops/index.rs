//! Ops that pick entries by index. They are built on the embedding's kernels.

use super::embedding::{require_ids, rows};
use super::{axis, linear_map};
use crate::base::error::require;
use crate::base::shape::Layout;
use crate::{DType, Result, Tensor};

impl Tensor {
    /// Picks the entries of an axis that `ids` names. `ids` is a vector of integers, which may
    /// repeat.
    ///
    /// ```
    /// use halfstep::{Device, Tensor};
    ///
    /// let x = Tensor::arange(0..6, Device::Cpu)?.reshape(&[2, 3])?;
    /// let ids = Tensor::from_slice(&[2i64, 0], &[2], Device::Cpu)?;
    /// assert_eq!(x.index_select(1, &ids)?.to_vec::<i64>()?, [2, 0, 5, 3]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn index_select(&self, along: isize, ids: &Self) -> Result<Self> {
        const NAME: &str = "index_select";
        let axis = axis(NAME, self, along)?;
        require!(ids.rank() == 1, NAME, "the ids must have one axis, not be {ids:?}");
        require_ids(NAME, ids, self.shape()[axis])?;
        let mut shape = self.shape().to_vec();
        shape[axis] = shape[0];
        shape[0] = ids.len();
        rows(NAME, &leading_rows(self, along)?, ids)?.reshape(&shape)?.transpose(0, along)
    }

    /// Picks one element for each element of `ids`, as `torch.gather` does. Along axis 1 of a
    /// matrix, `out[i][j]` is `self[i][ids[i][j]]`. `ids` has this tensor's rank, and none of its
    /// other axes may be longer than this tensor's.
    ///
    /// ```
    /// # use halfstep::{Device, Tensor};
    /// let scores = Tensor::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2], Device::Cpu)?;
    /// let labels = Tensor::from_slice(&[1i64, 0], &[2, 1], Device::Cpu)?;
    /// assert_eq!(scores.gather(1, &labels)?.to_vec::<f32>()?, [2.0, 3.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn gather(&self, along: isize, ids: &Self) -> Result<Self> {
        let offsets = offsets("gather", self, along, ids)?;
        rows("gather", &self.reshape(&[self.len(), 1])?, &offsets)?.reshape(ids.shape())
    }

    /// Reverses the order of an axis.
    pub fn flip(&self, along: isize) -> Result<Self> {
        let len = self.shape()[axis("flip", self, along)?] as i64;
        if self.is_empty() {
            return Ok(self.clone());
        }
        let flipped = move |x: &Self| {
            let ids = Vec::from_iter((0..len).rev());
            x.index_select(along, &Self::from_slice(&ids, &[ids.len()], x.device())?)
        };
        linear_map("flip", self, flipped, move |grad, _| flipped(grad))
    }
}

/// Returns `x` as a matrix with a row for each entry of an axis, which it swaps with the first.
pub(super) fn leading_rows(x: &Tensor, along: isize) -> Result<Tensor> {
    let leading = x.transpose(0, along)?;
    leading.reshape(&[leading.shape()[0], leading.shape()[1..].iter().product()])
}

/// Checks ids as [`Tensor::gather`] takes them, and returns the row-major offsets in `x` that they
/// name.
pub(super) fn offsets(op: &'static str, x: &Tensor, along: isize, ids: &Tensor) -> Result<Tensor> {
    let axis = axis(op, x, along)?;
    let others = || (0..x.rank()).filter(|&i| i != axis);
    let fits = ids.rank() == x.rank() && others().all(|i| ids.shape()[i] <= x.shape()[i]);
    require!(
        fits && ids.device() == x.device(),
        op,
        "the ids {ids:?} do not fit {x:?} along axis {along}"
    );
    require_ids(op, ids, x.shape()[axis])?;
    let strides = Layout::contiguous(x.shape()).strides;
    let stride = |i: usize| Tensor::full(strides[i] as f64, &[], DType::I64, x.device());
    let mut offsets = (ids * stride(axis)?)?;
    for i in others() {
        let mut shape = vec![1; x.rank()];
        shape[i] = ids.shape()[i];
        let indices = Tensor::arange(0..shape[i] as i64, x.device())?.reshape(&shape)?;
        offsets = (offsets + (indices * stride(i)?)?)?;
    }
    Ok(offsets)
}
