use crate::device::{Gpu, Grid};
use crate::random::Mask;
use crate::{Result, Tensor};

pub(super) fn masked(gpu: &Gpu, x: &Tensor, out: &Tensor, mask: &Mask) -> Result<()> {
    let grid = Grid::over(x.len(), 4 * 256, 256);
    gpu.launch("dropout", "dropout", grid, &[&x.array(), &out.array(), &(x.len() as u64), mask])
}
