//! Launches the kernels of `kernels/round.cu`.

use super::{CHUNK, Job, Rounder};
use crate::device::{Gpu, Grid};
use crate::tensor::Array;
use crate::{Result, Tensor};

// These mirror `kernels/round.cu`.
const THREADS: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Args {
    x: Array,
    len: u64,
    rounder: Rounder,
    draw_offset: u64,
    ends: [u64; 2],
}

fn args(Job { x, rounder, draw_offset, ends }: &Job) -> Args {
    let ends = ends.as_ref().map_or([0; 2], |ends| ends.each_ref().map(Tensor::address));
    Args { x: x.array(), len: x.len() as u64, rounder: *rounder, draw_offset: *draw_offset, ends }
}

pub(super) fn round(gpu: &Gpu, job: &Job, out: &Tensor) -> Result<()> {
    let grid = Grid::over(out.len(), 4 * THREADS, THREADS);
    gpu.launch("round", "round_to", grid, &[&args(job), &out.array()])
}

pub(super) fn stats(gpu: &Gpu, job: &Job, counts: &Tensor) -> Result<()> {
    let grid = Grid::over(job.x.len(), CHUNK, THREADS);
    gpu.launch("round", "rounding_stats", grid, &[&args(job), &counts.address()])
}
