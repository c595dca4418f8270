//! Ops that pick entries by index. Both are built on the embedding's kernels.

use super::axis;
use super::embedding::{require_ids, rows};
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
        let count = self.shape()[axis(NAME, self, along)?];
        require!(ids.rank() == 1, NAME, "the ids must have one axis, not be {ids:?}");
        require_ids(NAME, ids, count)?;
        let leading = self.transpose(0, along)?;
        let rest = &leading.shape()[1..];
        let picked = rows(NAME, &leading.reshape(&[count, rest.iter().product()])?, ids)?;
        picked.reshape(&[ids.shape(), rest].concat())?.transpose(0, along)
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
        const NAME: &str = "gather";
        let axis = axis(NAME, self, along)?;
        let others = || (0..self.rank()).filter(|&i| i != axis);
        let fits = ids.rank() == self.rank() && others().all(|i| ids.shape()[i] <= self.shape()[i]);
        require!(
            fits && ids.device() == self.device(),
            NAME,
            "the ids {ids:?} do not fit {self:?} along axis {along}"
        );
        require_ids(NAME, ids, self.shape()[axis])?;
        let strides = Layout::contiguous(self.shape()).strides;
        let stride = |i: usize| Self::full(strides[i] as f64, &[], DType::I64, self.device());
        let mut offsets = (ids * stride(axis)?)?;
        for i in others() {
            let mut shape = vec![1; self.rank()];
            shape[i] = ids.shape()[i];
            let indices = Self::arange(0..shape[i] as i64, self.device())?.reshape(&shape)?;
            offsets = (offsets + (indices * stride(i)?)?)?;
        }
        rows(NAME, &self.reshape(&[self.len(), 1])?, &offsets)?.reshape(ids.shape())
    }
}
