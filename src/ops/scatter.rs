//! Ops that write entries by index, into a copy of a tensor. They are built on the embedding's
//! kernels, so repeated ids give the same bits on every run.

use super::axis;
use super::embedding::{add_rows, last_positions, require_ids, rows};
use super::index::{leading_rows, offsets};
use super::pointwise::{BinaryArgs, Operand};
use crate::base::error::require;
use crate::{Result, Tensor};

/// Each of these returns a new tensor, whose dtype is what this tensor's and the source's promote to.
impl Tensor {
    /// Writes one element of `source` for each element of `ids`, as `torch.scatter` does. Along axis
    /// 1 of a matrix, `out[i][ids[i][j]]` is `source[i][j]`. `ids` is as for [`Tensor::gather`], and
    /// `source` is a number, or a tensor with no axis shorter than that of `ids`.
    ///
    /// If ids repeat, the last of them wins, and only its element of `source` gets a gradient.
    ///
    /// ```
    /// # use halfstep::{Device, Tensor};
    /// let scores = Tensor::from_slice(&[1.0f32, 5.0, 3.0], &[1, 3], Device::Cpu)?;
    /// let [best, ids] = scores.topk(2, 1)?;
    /// assert_eq!(scores.zeros_like()?.scatter(1, &ids, &best)?.to_vec::<f32>()?, [0.0, 5.0, 3.0]);
    /// assert_eq!(scores.scatter(1, &ids, -1)?.to_vec::<f32>()?, [1.0, -1.0, -1.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn scatter(&self, along: isize, ids: &Self, source: impl Into<Operand>) -> Result<Self> {
        const NAME: &str = "scatter";
        let offsets = offsets(NAME, self, along, ids)?;
        let source = column(NAME, self, ids, source.into())?;
        let writers = last_positions(&offsets, self.len())?.reshape(self.shape())?;
        // Positions count from 1, so the elements that nothing writes look up the padding.
        let written = rows(NAME, &source.pad(0, [1, 0], 0.0)?, &writers)?.squeeze(-1)?;
        writers.gt(0)?.if_else(written, self)
    }

    /// Adds the elements of `source` where [`Tensor::scatter`] would write them. Floats are summed
    /// in FP32 or wider.
    pub fn scatter_add(
        &self,
        along: isize,
        ids: &Self,
        source: impl Into<Operand>,
    ) -> Result<Self> {
        const NAME: &str = "scatter_add";
        let offsets = offsets(NAME, self, along, ids)?.reshape(&[ids.len()])?;
        let source = column(NAME, self, ids, source.into())?;
        add_rows(NAME, &self.reshape(&[self.len(), 1])?, &offsets, &source)?.reshape(self.shape())
    }

    /// Adds entry `i` of an axis of `source` to entry `ids[i]` of that axis here. `ids` is a vector
    /// of integers, which may repeat. Floats are summed in FP32 or wider.
    ///
    /// ```
    /// # use halfstep::{Device, Tensor};
    /// let x = Tensor::arange(0..3, Device::Cpu)?;
    /// let ids = Tensor::from_slice(&[2i64, 0, 2], &[3], Device::Cpu)?;
    /// assert_eq!(x.index_add(0, &ids, &(&x + 10)?)?.to_vec::<i64>()?, [11, 1, 24]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn index_add(&self, along: isize, ids: &Self, source: &Self) -> Result<Self> {
        const NAME: &str = "index_add";
        let axis = axis(NAME, self, along)?;
        require!(ids.rank() == 1, NAME, "the ids must have one axis, not be {ids:?}");
        let mut shape = self.shape().to_vec();
        shape[axis] = ids.len();
        require!(
            source.shape() == shape,
            NAME,
            "for the ids {ids:?} along axis {along} of {self:?}, the source must be {shape:?}, not {source:?}"
        );
        require_ids(NAME, ids, self.shape()[axis])?;
        let sums = add_rows(NAME, &leading_rows(self, along)?, ids, &leading_rows(source, along)?)?;
        shape[axis] = shape[0];
        shape[0] = self.shape()[axis];
        sums.reshape(&shape)?.transpose(0, along)
    }
}

/// Returns the element of `source` for each of the `ids`, as a matrix of one column.
fn column(op: &'static str, x: &Tensor, ids: &Tensor, source: Operand) -> Result<Tensor> {
    let operands = [x.into(), source];
    let (sides, tensors) = BinaryArgs::of(&operands);
    if let Some(number) = operands[1].number() {
        return Tensor::full(number, &[ids.len(), 1], sides.dtype, x.device());
    }
    let source = tensors[1];
    let covers = source.shape().iter().zip(ids.shape()).all(|(has, needs)| has >= needs);
    require!(
        source.rank() == ids.rank() && covers && source.device() == x.device(),
        op,
        "the source {source:?} does not cover the ids {ids:?}"
    );
    let mut sizes = ids.shape().iter().zip(0..);
    let used = sizes.try_fold(source.clone(), |part, (&len, axis)| part.narrow(axis, 0, len))?;
    used.reshape(&[ids.len(), 1])
}
