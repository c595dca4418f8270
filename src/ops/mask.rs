//! Ops that combine masks, make them and use them. A mask is U8, as comparisons give it.

use super::embedding::{last_positions, require_ids};
use super::{Axes, Operand, stack};
use crate::base::error::require;
use crate::base::shape::{self, Layout};
use crate::tensor::each;
use crate::tensor::map::{Function, Input, function};
use crate::{DType, Result, Tensor};

/// Gives the index, along one axis, of an offset in row-major order.
static COORDINATE: Function<3> = function!(
    "coordinate",
    |offset, stride, size| (offset / stride).floor() % size,
    integers: offset / stride % size
);

/// Returns the masks of where `a` and `b` are not 0, if they can be combined.
fn truths(op: &'static str, a: &Tensor, b: &Tensor) -> Result<(Tensor, Tensor)> {
    let fit = shape::broadcast(a.shape(), b.shape()).is_some() && a.device() == b.device();
    require!(fit, op, "{a:?} and {b:?} do not broadcast, or are on different devices");
    Ok((a.ne(0)?, b.ne(0)?))
}

/// The logical ops take any dtype, and count every element but 0 as true. They return U8.
impl Tensor {
    /// Tests whether both elements are true.
    pub fn logical_and(&self, other: &Self) -> Result<Self> {
        truths("logical_and", self, other).and_then(|(a, b)| a.minimum(b))
    }

    /// Tests whether either element is true.
    pub fn logical_or(&self, other: &Self) -> Result<Self> {
        truths("logical_or", self, other).and_then(|(a, b)| a.maximum(b))
    }

    /// Tests whether exactly one of the two elements is true.
    pub fn logical_xor(&self, other: &Self) -> Result<Self> {
        truths("logical_xor", self, other).and_then(|(a, b)| a.ne(b))
    }

    /// Tests whether each element is false.
    pub fn logical_not(&self) -> Result<Self> {
        self.eq(0)
    }

    /// Tests whether any element over the axes is true.
    pub fn any(&self, axes: impl Into<Axes>) -> Result<Self> {
        self.ne(0)?.count("any", axes)?.gt(0)
    }

    /// Tests whether all elements over the axes are true, as they are if there are none.
    pub fn all(&self, axes: impl Into<Axes>) -> Result<Self> {
        self.eq(0)?.count("all", axes)?.eq(0)
    }
}

impl Tensor {
    /// Returns `value` where the U8 `mask` is not 0, and this tensor elsewhere. The mask broadcasts
    /// to this tensor's shape.
    pub fn masked_fill(&self, mask: &Self, value: impl Into<Operand>) -> Result<Self> {
        let fits = mask.layout.broadcast_to(self.shape()).is_some() && mask.dtype() == DType::U8;
        require!(fits, "masked_fill", "the mask must be u8 and fit {self:?}, not be {mask:?}");
        mask.if_else(value, self)
    }

    /// Keeps the elements of the last two axes that are on or below a diagonal, and makes the rest 0.
    /// The main diagonal is 0, and those above it are positive.
    pub fn tril(&self, diagonal: isize) -> Result<Self> {
        self.diagonals("tril")?.le(diagonal as i64)?.if_else(self, 0)
    }

    /// Does what [`Tensor::tril`] does, for the elements on or above the diagonal.
    pub fn triu(&self, diagonal: isize) -> Result<Self> {
        self.diagonals("triu")?.ge(diagonal as i64)?.if_else(self, 0)
    }

    /// Numbers the diagonal that each element of the last two axes is on.
    fn diagonals(&self, op: &'static str) -> Result<Self> {
        require!(self.rank() >= 2, op, "expected two axes or more, found {self:?}");
        let indices =
            |back: usize| Self::arange(0..self.shape()[self.rank() - back] as i64, self.device());
        indices(1)? - indices(2)?.unsqueeze(1)?
    }

    /// Adds a last axis of `classes` entries to these ids, with 1 at each id and 0 elsewhere. The
    /// result is I64.
    pub fn one_hot(&self, classes: usize) -> Result<Self> {
        require!(shape::count(&[classes]).is_some(), "one_hot", "{classes} classes are too many");
        require_ids("one_hot", self, classes)?;
        let all = Self::arange(0..classes as i64, self.device())?;
        Ok(self.unsqueeze(-1)?.eq(all)?.copied(DType::I64)?.known_below(2))
    }

    /// Returns the indices of the elements that are not 0, in row-major order, as I64 of
    /// `[count, rank]`. On a GPU it waits for the count, so a CUDA graph cannot hold it.
    ///
    /// ```
    /// # use halfstep::{Device, Tensor};
    /// let x = Tensor::from_slice(&[0i64, 7, 7, 0], &[2, 2], Device::Cpu)?;
    /// assert_eq!(x.nonzero()?.to_vec::<i64>()?, [0, 1, 1, 0]);
    /// let [rows, columns] = x.nonzero_tuple()?;
    /// assert_eq!((rows.to_vec::<i64>()?, columns.to_vec::<i64>()?), (vec![0, 1], vec![1, 0]));
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn nonzero(&self) -> Result<Self> {
        let offsets = self.nonzero_offsets()?;
        let Some(&longest) = self.shape().iter().max() else {
            return offsets.new_empty(&[offsets.len(), 0], DType::I64);
        };
        let columns = (0..self.rank()).map(|axis| self.coordinates(&offsets, axis));
        Ok(stack(&columns.collect::<Result<Vec<_>>>()?, 1)?.known_below(longest))
    }

    /// Returns the columns of [`Tensor::nonzero`], for a tensor of `N` axes, as PyTorch's
    /// `where(condition)` does. An op that takes them as ids need not wait for a GPU to check them.
    pub fn nonzero_tuple<const N: usize>(&self) -> Result<[Self; N]> {
        require!(self.rank() == N, "nonzero_tuple", "expected {N} axes, found {self:?}");
        let offsets = self.nonzero_offsets()?;
        each(&std::array::from_fn(|axis| axis), |&axis| self.coordinates(&offsets, axis))
    }

    /// Returns the row-major offsets of the elements that are not 0.
    fn nonzero_offsets(&self) -> Result<Self> {
        // A GPU divides the offsets in 32 bits.
        require!(
            u32::try_from(self.len()).is_ok(),
            "nonzero",
            "{self:?} has 2^32 elements or more"
        );
        let hits = self.ne(0)?.reshape(&[self.len()])?;
        let count = hits.sum(..)?.item()? as usize;
        // Of all the elements that have i hits before them, the last is hit number i.
        let hits_before = (hits.cumsum(0)? - hits)?;
        last_positions(&hits_before, count + 1)?.narrow(0, 0, count)? - 1
    }

    fn coordinates(&self, offsets: &Self, axis: usize) -> Result<Self> {
        let stride = Layout::contiguous(self.shape()).strides[axis] as f64;
        let size = self.shape()[axis];
        let inputs = [Input::Tensor(offsets), stride.into(), (size as f64).into()];
        Ok(COORDINATE.to(DType::I64, inputs)?.known_below(size))
    }
}
