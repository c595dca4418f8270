use crate::device::{Gpu, Grid, index};
use crate::{Result, Tensor};

/// Mirrors `kernels/sample.cu`.
const MOST_THREADS: usize = 1024;

pub(super) fn sample(gpu: &Gpu, logits: &Tensor, draws: &Tensor, ids: &Tensor) -> Result<()> {
    let width = logits.len() / ids.len();
    let threads = (width / 8).next_power_of_two().clamp(64, MOST_THREADS);
    let grid = Grid::over(ids.len(), 1, threads);
    let args =
        [&logits.address() as _, &index(width)? as _, &draws.address() as _, &ids.address() as _];
    gpu.launch("sample", "sample", grid, &args)
}
