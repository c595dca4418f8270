//! Launches the kernels of `kernels/scan.cu`.

use super::Combine;
use crate::device::{Grid, index};
use crate::tensor::Array;
use crate::tensor::launch::Kernel;
use crate::{Result, Tensor};

// These constants mirror `kernels/scan.cu` and its headers.
const THREADS: usize = 256;
const WARP: usize = 32;
const PACK: usize = 4;

/// This struct mirrors `Args` in `kernels/scan.cu`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Args {
    x: Array,
    out: Array,
    carries: u64,
    all_chunks: u64,
    width: u32,
    chunks: u32,
    lanes: u32,
    writes_totals: u32,
}

/// Scans each row of the contiguous matrix `x` into `out`.
pub(super) fn scan(combine: Combine, x: &Tensor, out: &Tensor) -> Result<()> {
    let [rows, width] = x.dims()?;
    let wide = x.dtype().wide();
    let lanes = width.div_ceil(PACK).min(WARP).next_power_of_two();
    let chunks = width.div_ceil(lanes * PACK);
    let name = combine.name();
    let launch = |out: &Tensor, carries: Option<&Tensor>, writes_totals: bool| {
        let args = Args {
            x: x.array(),
            out: out.array(),
            carries: carries.map_or(0, Tensor::address),
            all_chunks: (rows * chunks) as u64,
            width: index(width)?,
            chunks: chunks as u32,
            lanes: lanes as u32,
            writes_totals: writes_totals.into(),
        };
        let grid = Grid::over(rows * chunks, THREADS / lanes, THREADS);
        Kernel { name, inputs: &[x], outputs: &[out], flops: x.len() }
            .launch(|| (), |gpu| gpu.launch("scan", &format!("{name}_{wide}"), grid, &[&args]))
    };
    if chunks <= 1 {
        return launch(out, None, false);
    }
    let totals = x.new_empty(&[rows, chunks], wide)?;
    launch(&totals, None, true)?;
    let carries = totals.empty_like(wide)?;
    scan(combine, &totals, &carries)?;
    launch(out, Some(&carries), false)
}
