use super::{CHUNK, Rows};
use crate::device::{Gpu, Grid, index};
use crate::tensor::Array;
use crate::{Result, Tensor};

// These mirror `kernels/norm.cu`.
const WARPS: usize = 8;
const COLUMNS: usize = 128;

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
    let grid = Grid::over(job.rows, WARPS, WARPS * 32);
    gpu.launch(
        "norm",
        "normalise",
        grid,
        &[&args(job)?, &bias.map_or(0, Tensor::address), &(epsilon as f32), &out.array()],
    )
}

pub(super) fn backward(
    gpu: &Gpu,
    job: &Rows,
    grad: &Tensor,
    dx: &Tensor,
    partial: &Tensor,
) -> Result<()> {
    let (args, grad, grid) = (args(job)?, grad.array(), Grid::over(job.rows, WARPS, WARPS * 32));
    gpu.launch("norm", "norm_input_grad", grid, &[&args, &grad, &dx.array()])?;
    let grid = Grid { blocks: [job.rows.div_ceil(CHUNK), job.width.div_ceil(COLUMNS), 1], ..grid };
    gpu.launch(
        "norm",
        "norm_weight_grad",
        grid,
        &[&args, &grad, &(CHUNK as u32), &partial.address()],
    )
}
