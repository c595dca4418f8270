use super::{CrossEntropy, Rows};
use crate::device::{Gpu, Grid, index};
use crate::tensor::Array;
use crate::{Result, Tensor};

/// Mirrors `kernels/cross_entropy.cu`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Args {
    logits: Array,
    stride: u64,
    targets: u64,
    stats: u64,
    rows: u32,
    classes: u32,
    /// The share of a target that stays with it, and that which each class gets.
    shares: [f32; 2],
    z_loss: f32,
    padding: u32,
}

fn plan(job: &Rows) -> Result<(Grid, Args)> {
    let CrossEntropy { smoothing, z_loss } = job.loss;
    let args = Args {
        logits: job.logits.array(),
        stride: job.logits.strides()[0] as u64,
        targets: job.targets.address(),
        stats: job.stats.address(),
        rows: index(job.rows())?,
        classes: index(job.classes())?,
        shares: [1.0 - smoothing, smoothing / job.classes() as f64].map(|x| x as f32),
        z_loss: z_loss as f32,
        padding: 0,
    };
    Ok((Grid::over(job.rows(), 1, if job.classes() <= 1024 { 32 } else { 512 }), args))
}

pub(super) fn forward(gpu: &Gpu, job: &Rows, terms: &Tensor) -> Result<()> {
    let (grid, args) = plan(job)?;
    let name = format!("cross_entropy_{}", job.logits.pack());
    gpu.launch("cross_entropy", &name, grid, &[&args, &terms.address()])
}

pub(super) fn backward(gpu: &Gpu, job: &Rows, share: &Tensor, out: &Tensor) -> Result<()> {
    let ((grid, args), stride) = (plan(job)?, out.strides()[0] as u64);
    let name = format!("cross_entropy_grad_{}", out.pack());
    gpu.launch("cross_entropy", &name, grid, &[&args, &share.address(), &out.array(), &stride])
}
