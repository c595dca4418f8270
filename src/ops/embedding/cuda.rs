use crate::device::{Gpu, Grid, index};
use crate::{Result, Tensor};

// These mirror `kernels/embedding.cu`.
const WARPS: usize = 4;
const GRAD_WARPS: usize = 32;
const COLUMNS: usize = 128;

pub(super) fn gather(gpu: &Gpu, table: &Tensor, ids: &Tensor, out: &Tensor) -> Result<()> {
    let (places, width) = (index(ids.len())?, index(table.shape()[1])?);
    let grid = Grid::over(ids.len(), WARPS, WARPS * 32);
    let args =
        [&table.array() as _, &ids.address() as _, &out.array() as _, &places as _, &width as _];
    gpu.launch("embedding", &format!("embedding_{}", table.dtype().wide()), grid, &args)
}

/// How many runs to cut the ids into. A small table's rows recur so often that one warp per row
/// would leave the GPU idle.
pub(super) fn runs(ids: usize, table_elements: usize) -> usize {
    ids.div_ceil(256).min((1 << 22) / table_elements.max(1)).max(1)
}

pub(super) fn scatter(gpu: &Gpu, grad: &Tensor, ids: &Tensor, sums: &Tensor) -> Result<()> {
    let [runs, count, width] = sums.dims()?;
    let rows_per_warp = count.div_ceil(512);
    let warps = count.div_ceil(rows_per_warp) * width.div_ceil(COLUMNS);
    let blocks = [warps.div_ceil(GRAD_WARPS), runs, 1];
    let grid = Grid { blocks, threads: GRAD_WARPS * 32, shared_bytes: 0 };
    let sizes = [index(ids.len())?, index(count)?, index(width)?, index(rows_per_warp)?];
    let (grad, ids, sums) = (grad.array(), ids.address(), sums.address());
    gpu.launch("embedding", "embedding_grad", grid, &[&grad, &ids, &sums, &sizes])
}
