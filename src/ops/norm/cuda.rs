//! Launches the kernels of `kernels/norm.cu`.

use super::{GradTensors, Problem};
use crate::device::{Arg, Gpu, Grid, index};
use crate::tensor::Array;
use crate::tensor::tune::tuned;
use crate::{DType, Result, Tensor};

/// The number of elements in a pack, which is one vector load in `kernels/array.cuh`.
const PACK: usize = 4;
/// A forward pass over fewer elements is too short to be worth tuning.
const MIN_TUNED: usize = 1 << 22;

/// This struct mirrors `Args` in `kernels/norm.cu`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Args {
    x: Array,
    weight: u64,
    stats: u64,
    amax: u64,
    rows: u32,
    width: u32,
    chunk: u32,
    centered: u32,
}

/// This struct mirrors `GradArgs` in `kernels/norm.cu`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct GradArgs {
    grad: Array,
    earlier: Array,
    dx: Array,
    rounded: Array,
    partial: u64,
    sums: u64,
}

/// The choice of a kernel and of its blocks. The order of every sum follows from the plan, so it
/// depends on shapes and dtypes alone.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// Whether the kernel holds its rows in registers, and so can also write the rounded gradient
    /// and its column sums. Otherwise it streams each row from memory.
    pub holds_rows: bool,
    /// The dtype of the output, or of its gradient.
    out: DType,
    /// The number of packs of a row that one thread holds.
    packs_each: usize,
    threads: usize,
    /// The number of rows that a block takes.
    pub chunk: usize,
}

impl Plan {
    pub fn new(problem: &Problem, out: DType) -> Self {
        let Problem { x, width, .. } = problem;
        let packs = width.div_ceil(PACK);
        let holds_rows =
            width.is_multiple_of(PACK) && packs <= 4 * 512 && x.dtype().size() >= out.size();
        let packs_each = if packs <= 256 { 1 } else { 4 };
        let threads = packs.div_ceil(packs_each).next_multiple_of(32).clamp(32, 1024);
        let chunk = if holds_rows { 4 / packs_each } else { 1 };
        Self { holds_rows, out, packs_each, threads, chunk }
    }

    pub fn backward(problem: &Problem, grad: &Tensor, earlier: Option<&Tensor>) -> Self {
        let plan = Self::new(problem, grad.dtype());
        let holds_rows =
            plan.holds_rows && earlier.is_none_or(|sum| sum.dtype() == problem.x.dtype());
        // Each block leaves partial sums, so there are only as many blocks as a large GPU runs at
        // once.
        let all_threads = if holds_rows && plan.packs_each == 4 { 64 << 10 } else { 96 << 10 };
        let chunk = problem.rows.div_ceil(all_threads / plan.threads).next_multiple_of(2).max(2);
        Self { holds_rows, chunk, ..plan }
    }

    /// Launches the kernel of `family`. Its arguments are those of the problem, and then `rest`.
    fn launch(self, gpu: &Gpu, family: &str, problem: &Problem, rest: &[&dyn Arg]) -> Result<()> {
        let &Problem { x, weight, stats, amax, rows, width, centered } = problem;
        let name = if self.holds_rows {
            format!("{family}_{}_{}_{}", 8 * x.dtype().size(), 8 * self.out.size(), self.packs_each)
        } else {
            format!("{family}_streamed")
        };
        let args = Args {
            x: x.array(),
            weight: weight.address(),
            stats: stats.address(),
            amax: amax.map_or(0, Tensor::address),
            rows: index(rows)?,
            width: index(width)?,
            chunk: index(self.chunk)?,
            centered: centered.into(),
        };
        let grid = Grid::over(rows, self.chunk, self.threads);
        gpu.launch("norm", &name, grid, &[&[&args as &dyn Arg], rest].concat())
    }
}

pub(super) fn forward(
    gpu: &Gpu,
    problem: &Problem,
    bias: Option<&Tensor>,
    epsilon: f64,
    out: &Tensor,
) -> Result<()> {
    let x_dtype = problem.x.dtype();
    let dtype = out.dtype();
    let device = out.device();
    let plan = Plan::new(problem, dtype);
    let run = |chunk, problem: &Problem, bias: Option<&Tensor>, out: &Tensor| {
        let bias = bias.map_or(0, Tensor::address);
        Plan { chunk, ..plan }.launch(
            gpu,
            "norm",
            problem,
            &[&bias, &(epsilon as f32), &out.array()],
        )
    };
    if out.len() < MIN_TUNED {
        return run(plan.chunk, problem, bias, out);
    }
    // No sum of the forward pass crosses rows, so any number of rows to a block gives the same
    // bits.
    let &Problem { rows, width, centered, .. } = problem;
    let key = format!("norm {rows}x{width} [{x_dtype:?}, {dtype:?}] centred={centered}");
    let chunks = [2, 1, 8].map(|turns| turns * plan.chunk);
    let chunk = tuned(gpu, &key, &chunks, || {
        let x = Tensor::noise(&[rows, width], x_dtype, device, 1)?;
        let weight = Tensor::noise(&[width], DType::F32, device, 2)?;
        Ok(move |chunk| {
            let out = x.empty_like(dtype)?;
            let stats = x.new_empty(&[rows, 2], DType::F32)?;
            let problem = Problem {
                x: &x,
                weight: &weight,
                stats: &stats,
                amax: None,
                rows,
                width,
                centered,
            };
            run(chunk, &problem, Some(&weight), &out)?;
            Ok(vec![out, stats])
        })
    })?;
    run(chunk, problem, bias, out)
}

pub(super) fn backward(gpu: &Gpu, problem: &Problem, tensors: &GradTensors) -> Result<()> {
    let &GradTensors { grad, earlier, dx, rounded, partial } = tensors;
    let gradients = GradArgs {
        grad: grad.array(),
        earlier: earlier.map(Tensor::array).unwrap_or_default(),
        dx: dx.array(),
        rounded: rounded.map(Tensor::array).unwrap_or_default(),
        partial: partial.address(),
        sums: partial.shape()[1] as u64,
    };
    Plan::backward(problem, grad, earlier).launch(gpu, "norm_grad", problem, &[&gradients])
}
