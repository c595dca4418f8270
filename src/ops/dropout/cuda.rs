//! Launches the kernel of `kernels/dropout.cu`.

use crate::device::{Gpu, Grid};
use crate::tensor::random::Mask;
use crate::{Result, Tensor};

pub(super) fn masked(gpu: &Gpu, x: &Tensor, out: &Tensor, mask: &Mask) -> Result<()> {
    let grid = Grid::over(x.len(), x.pack() * 256, 256);
    let name = format!("dropout_{}", x.pack());
    gpu.launch("dropout", &name, grid, &[&x.array(), &out.array(), &(x.len() as u64), mask])
}
