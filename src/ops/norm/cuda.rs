use super::{Backward, CHUNK, Rows};
use crate::device::{Gpu, Grid, index};
use crate::tensor::Array;
use crate::{Result, Tensor};

// These mirror `kernels/norm.cu`.
const FORWARD_WARPS: usize = 16;
const WARPS: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Args {
    x: Array,
    weight: u64,
    stats: u64,
    rows: u32,
    width: u32,
    centred: u64,
}

fn args(job: &Rows) -> Result<Args> {
    let (weight, stats) = (job.weight.address(), job.stats.address());
    Ok(Args {
        x: job.x.array(),
        weight,
        stats,
        rows: index(job.rows)?,
        width: index(job.width)?,
        centred: job.centred.into(),
    })
}

pub(super) fn forward(
    gpu: &Gpu,
    job: &Rows,
    bias: Option<&Tensor>,
    epsilon: f64,
    out: &Tensor,
) -> Result<()> {
    let grid = Grid::over(job.rows, FORWARD_WARPS, FORWARD_WARPS * 32);
    let (bias, epsilon) = (bias.map_or(0, Tensor::address), epsilon as f32);
    gpu.launch("norm", "normalise", grid, &[&args(job)?, &bias, &epsilon, &out.array()])
}

pub(super) fn backward(gpu: &Gpu, job: &Rows, pass: &Backward) -> Result<()> {
    let arrays = [Some(pass.grad), pass.earlier, Some(pass.dx)];
    let [grad, earlier, dx] = arrays.map(|x| x.map(Tensor::array).unwrap_or_default());
    let (grid, partial) = (Grid::over(job.rows, CHUNK, WARPS * 32), pass.partial.address());
    let chunk = CHUNK as u32;
    gpu.launch("norm", "norm_grad", grid, &[&args(job)?, &grad, &earlier, &dx, &chunk, &partial])
}
