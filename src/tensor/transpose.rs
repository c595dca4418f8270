//! The GPU's copy of a tensor whose innermost axes are far apart in memory. It goes through shared
//! memory, so that both its reads and its writes are coalesced.

use bytemuck::NoUninit;

use super::Tensor;
use super::launch::Kernel;
use crate::base::shape::Dims;
use crate::device::{Grid, index};
use crate::{DType, Result};

// These mirror `kernels/transpose.cu`.
const ROWS: usize = 128;
const COLUMNS: usize = 32;

/// This struct mirrors `Axes` in `kernels/transpose.cu`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Axes {
    strides: [u64; 4],
    sizes: [u32; 4],
    count: u32,
    present: u32,
}

impl Axes {
    /// Describes up to four axes, of whose last the source has only `present` elements.
    fn new(sizes: &[usize], strides: &[usize], present: usize) -> Result<Self> {
        let count = index(sizes.iter().product())?;
        let mut axes = Self { strides: [0; 4], sizes: [1; 4], count, present: present as u32 };
        for (i, (&size, &stride)) in sizes.iter().zip(strides).rev().enumerate() {
            axes.sizes[i] = size as u32;
            axes.strides[i] = stride as u64;
        }
        Ok(axes)
    }
}

impl Tensor {
    /// Returns these floats on a GPU as a contiguous tensor in `dtype`, which starts on a 16-byte
    /// boundary, and whose last axis is filled up with zeros to a multiple of `unit`. It copies only
    /// if it must.
    ///
    /// The first `row_axes` axes should be those that are innermost in memory. There can be one to
    /// four of them, and as many others.
    pub(crate) fn dense_by_tiles(
        &self,
        row_axes: usize,
        unit: usize,
        dtype: DType,
    ) -> Result<Self> {
        let last = self.rank() - 1;
        let mut shape = Dims::from_slice(self.shape());
        shape[last] = shape[last].next_multiple_of(unit);
        let is_dense =
            self.layout.is_contiguous() && self.layout.offset.is_multiple_of(self.pack());
        if is_dense && self.dtype() == dtype && *shape == *self.shape() {
            return self.reshaped(&shape);
        }
        let copy = self.new_empty(&shape, dtype)?;
        let (row_strides, column_strides) = self.strides().split_at(row_axes);
        let rows = Axes::new(&shape[..row_axes], row_strides, shape[row_axes - 1])?;
        let columns = Axes::new(&shape[row_axes..], column_strides, self.shape()[last])?;
        let tiles =
            (rows.count as usize).div_ceil(ROWS) * (columns.count as usize).div_ceil(COLUMNS);
        let grid = Grid::over(tiles, 1, ROWS);
        Kernel { name: "transpose", inputs: &[self], outputs: &[&copy], flops: 0 }.launch(
            || (),
            |gpu| {
                let arguments = [&self.array() as _, &copy.array() as _, &rows as _, &columns as _];
                gpu.launch("transpose", "transpose", grid, &arguments)
            },
        )?;
        Ok(copy)
    }
}
