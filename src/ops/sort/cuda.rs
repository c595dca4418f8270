//! Launches the kernels of `kernels/sort.cu`.

use super::Direction;
use crate::device::{Grid, index};
use crate::tensor::launch::Kernel;
use crate::{DType, Result, Tensor};

// These constants mirror `kernels/sort.cu` and its header.
const THREADS: usize = 256;
const TILE: usize = 1024;
const WAYS: usize = 8;

/// This struct mirrors `Pass` in `kernels/sort.cu`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Pass {
    out: u64,
    rows: u64,
    width: u32,
    length: u32,
    kept: u64,
}

/// This struct mirrors `Word` in `kernels/sort.cu`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Word {
    bias: u64,
    shift: u32,
    flip: u32,
}

/// Returns the indices that sort each row of `x`, a contiguous matrix that is not empty.
pub(super) fn order(x: &Tensor, direction: Direction) -> Result<Tensor> {
    let flip = if direction == Direction::Descending { u32::MAX } else { 0 };
    if x.dtype() != DType::I64 {
        return order_by(x, Word { bias: 1 << 31, shift: 0, flip });
    }
    // A key has room for 32 bits. The sort is stable, so the upper halves can follow the lower ones.
    let by_lower = order_by(x, Word { bias: 1 << 63, shift: 0, flip })?;
    let by_upper = order_by(&x.gather(1, &by_lower)?, Word { bias: 1 << 63, shift: 32, flip })?;
    by_lower.gather(1, &by_upper)
}

fn order_by(x: &Tensor, word: Word) -> Result<Tensor> {
    let [rows, width] = x.dims()?;
    // A pass takes or makes lists of `length` keys, and leaves lists of `sorted` keys in `out`.
    let pass = |out: &Tensor, length: usize, sorted: usize| -> Result<Pass> {
        Ok(Pass {
            out: out.address(),
            rows: rows as u64,
            width: index(width)?,
            length: length as u32,
            kept: if sorted < width { u64::MAX } else { u32::MAX.into() },
        })
    };
    let mut length = width.min(TILE).next_power_of_two();
    let mut keys = x.empty_like(DType::I64)?;
    let args = pass(&keys, length, length)?;
    let grid = Grid::over(rows * width.div_ceil(TILE), TILE / length, TILE / 2);
    Kernel { name: "sort", inputs: &[x], outputs: &[&keys], flops: 0 }
        .launch(|| (), |gpu| gpu.launch("sort", "sort_tiles", grid, &[&args, &x.array(), &word]))?;
    let grid = Grid::over(rows * width.div_ceil(THREADS), 1, THREADS);
    while length < width {
        let merged = x.empty_like(DType::I64)?;
        let args = pass(&merged, length, length * WAYS)?;
        Kernel { name: "sort_merge", inputs: &[&keys], outputs: &[&merged], flops: 0 }.launch(
            || (),
            |gpu| gpu.launch("sort", "sort_merge", grid, &[&args, &keys.address()]),
        )?;
        keys = merged;
        length *= WAYS;
    }
    Ok(keys.known_below(width))
}
