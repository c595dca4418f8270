//! Launches the kernels of `kernels/rotary.cu`.

use super::Problem;
use crate::device::{Gpu, Grid, index};
use crate::tensor::Array;
use crate::{Result, Tensor};

// These mirror the kernels.
const PACK: usize = 4;
const THREADS: usize = 256;
/// Each block of the backward pass leaves a partial sum, so there are only as many blocks as a large
/// GPU runs at once.
const MAX_BLOCKS: usize = 512;

/// This struct mirrors `Args` in `kernels/rotary.cu`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Args {
    x: Array,
    out: Array,
    cos: u64,
    sin: u64,
    weight: u64,
    table_stride: u64,
    positions: u32,
    heads: u32,
    rows: u32,
    half: u32,
    lanes: u32,
    sign: f32,
    epsilon: f32,
    offset: f32,
}

impl Problem<'_> {
    /// The number of threads that share a head.
    fn lanes(&self) -> usize {
        self.half.div_ceil(PACK).next_power_of_two()
    }

    /// The number of heads that a block of the backward pass takes.
    pub(super) fn block_rows(&self) -> usize {
        self.rows.div_ceil(MAX_BLOCKS).max(1).next_multiple_of(THREADS / self.lanes())
    }

    fn args(&self, out: &Tensor) -> Result<Args> {
        let norm = self.norm.map(|(norm, _)| norm).unwrap_or_default();
        Ok(Args {
            x: self.x.array(),
            out: out.array(),
            cos: self.cos.address(),
            sin: self.sin.address(),
            weight: self.norm.map_or(0, |(_, weight)| weight.address()),
            table_stride: self.cos.strides()[0] as u64,
            positions: index(self.cos.shape()[0])?,
            heads: index(self.heads)?,
            rows: index(self.rows)?,
            half: index(self.half)?,
            lanes: index(self.lanes())?,
            sign: self.sign as f32,
            epsilon: norm.epsilon as f32,
            offset: norm.offset as f32,
        })
    }
}

pub(super) fn forward(gpu: &Gpu, problem: &Problem, out: &Tensor) -> Result<()> {
    let grid = Grid::over(problem.rows * problem.lanes(), THREADS, THREADS);
    gpu.launch("rotary", "rotary", grid, &[&problem.args(out)?])
}

pub(super) fn backward(
    gpu: &Gpu,
    problem: &Problem,
    grad: &Tensor,
    [dx, partial]: [&Tensor; 2],
) -> Result<()> {
    let chunk = problem.block_rows();
    gpu.launch(
        "rotary",
        "rms_norm_rotary_grad",
        Grid::over(problem.rows, chunk, THREADS),
        &[&problem.args(dx)?, &grad.array(), &partial.address(), &index(chunk)?],
    )
}
