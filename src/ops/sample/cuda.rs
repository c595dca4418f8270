//! Launches the kernel of `kernels/sample.cu`.

use crate::device::{Gpu, Grid, index};
use crate::{Result, Tensor};

/// This constant mirrors `kernels/sample.cu`.
const MAX_THREADS: usize = 1024;

pub(super) fn sample(gpu: &Gpu, logits: &Tensor, draws: &Tensor, ids: &Tensor) -> Result<()> {
    let width = logits.len() / ids.len();
    let threads = (width / 8).next_power_of_two().clamp(64, MAX_THREADS);
    let grid = Grid::over(ids.len(), 1, threads);
    gpu.launch(
        "sample",
        "sample",
        grid,
        &[&logits.address(), &index(width)?, &draws.address(), &ids.address()],
    )
}
