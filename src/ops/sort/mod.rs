//! Sorting. The kernels find only the order, and `gather` then picks the values and gives their
//! gradient.

mod cpu;
mod cuda;

use super::{axis, rows_and_width};
use crate::base::error::require;
use crate::tensor::host::with_number;
use crate::tensor::launch::Kernel;
use crate::{DType, Result, Tensor};

/// Sorting is stable: equal elements keep their order, in either direction and on every device.
/// NaN counts as greater than every number. Indices are I64.
impl Tensor {
    /// Sorts an axis into ascending order, and returns the values and the indices that they had.
    ///
    /// ```
    /// # use halfstep::{Device, Tensor};
    /// let x = Tensor::from_slice(&[3.0f32, 1.0, 2.0], &[3], Device::Cpu)?;
    /// let [values, indices] = x.sort(-1)?;
    /// assert_eq!(values.to_vec::<f32>()?, [1.0, 2.0, 3.0]);
    /// assert_eq!(indices.to_vec::<i64>()?, [1, 2, 0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn sort(&self, along: isize) -> Result<[Self; 2]> {
        let indices = order("sort", self, along, Direction::Ascending, None)?;
        Ok([self.gather(along, &indices)?, indices])
    }

    /// Does what [`Tensor::sort`] does, with the greatest element first.
    pub fn sort_descending(&self, along: isize) -> Result<[Self; 2]> {
        let indices = order("sort", self, along, Direction::Descending, None)?;
        Ok([self.gather(along, &indices)?, indices])
    }

    /// Returns only the indices of [`Tensor::sort`].
    pub fn argsort(&self, along: isize) -> Result<Self> {
        order("argsort", self, along, Direction::Ascending, None)
    }

    /// Returns the `k` greatest values along an axis and their indices, with the greatest first.
    ///
    /// ```
    /// # use halfstep::{Device, Tensor};
    /// let scores = Tensor::from_slice(&[0.1f32, 0.4, 0.2, 0.4], &[1, 4], Device::Cpu)?;
    /// let [values, indices] = scores.topk(3, -1)?;
    /// assert_eq!(values.to_vec::<f32>()?, [0.4, 0.4, 0.2]);
    /// assert_eq!(indices.to_vec::<i64>()?, [1, 3, 2]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn topk(&self, k: usize, along: isize) -> Result<[Self; 2]> {
        let indices = order("topk", self, along, Direction::Descending, Some(k))?;
        Ok([self.gather(along, &indices)?, indices])
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Ascending,
    Descending,
}

/// Returns the indices that sort an axis of `x`, or only the first `count` of them.
fn order(
    op: &'static str,
    x: &Tensor,
    along: isize,
    direction: Direction,
    count: Option<usize>,
) -> Result<Tensor> {
    let len = x.shape()[axis(op, x, along)?];
    let count = count.unwrap_or(len);
    require!(count <= len, op, "axis {along} of {x:?} has fewer than {count} entries");
    let x = x.detach().transpose(along, -1)?;
    let [rows, width] = rows_and_width(op, &x)?;
    let matrix = &x.to_contiguous()?.reshaped(&[rows, width])?;
    let indices = if matrix.is_cuda() && rows * count > 0 {
        cuda::order(matrix, direction)?.narrow(1, 0, count)?.to_contiguous()?
    } else {
        let out = matrix.new_empty(&[rows, count], DType::I64)?;
        Kernel { name: "sort", inputs: &[matrix], outputs: &[&out], flops: 0 }
            .launch(|| with_number!(x.dtype(), cpu::order(matrix, direction, &out)), |_| Ok(()))?;
        out
    };
    let shape = [&x.shape()[..x.rank() - 1], &[count]].concat();
    indices.known_below(len).reshaped(&shape)?.transpose(along, -1)
}
