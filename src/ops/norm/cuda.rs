//! Launches the kernels of `kernels/norm.cu`.

use super::{GradTensors, Problem};
use crate::device::{Gpu, Grid, index};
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

/// Names a kernel that holds its rows in registers.
#[derive(Clone, Copy)]
struct InRegisters {
    x_bits: usize,
    out_bits: usize,
    /// The number of packs of a row that one thread holds.
    packs_each: usize,
}

/// The choice of a kernel and of its blocks. The order of every sum follows from the plan, so it
/// depends on shapes and dtypes alone.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// Without this, the kernel streams each row from memory.
    held: Option<InRegisters>,
    threads: usize,
    /// The number of rows that a block takes.
    pub chunk: usize,
}

impl Plan {
    fn new(width: usize, x: DType, out: DType) -> Self {
        let packs = width.div_ceil(PACK);
        let fits = width.is_multiple_of(PACK) && packs <= 4 * 512 && x.size() >= out.size();
        let packs_each = if packs <= 256 { 1 } else { 4 };
        Self {
            held: fits.then_some(InRegisters {
                x_bits: 8 * x.size(),
                out_bits: 8 * out.size(),
                packs_each,
            }),
            threads: packs.div_ceil(packs_each).next_multiple_of(32).clamp(32, 1024),
            chunk: if fits { 4 / packs_each } else { 1 },
        }
    }

    pub fn backward(problem: &Problem, grad: &Tensor, earlier: Option<&Tensor>) -> Self {
        let plan = Self::new(problem.width, problem.x.dtype(), grad.dtype());
        let held = plan.held.filter(|_| earlier.is_none_or(|sum| sum.dtype() == problem.x.dtype()));
        // Each block leaves partial sums, so there are only as many blocks as a large GPU runs at
        // once.
        let all_threads =
            if held.is_some_and(|held| held.packs_each == 4) { 64 << 10 } else { 96 << 10 };
        let chunk = problem.rows.div_ceil(all_threads / plan.threads).next_multiple_of(2).max(2);
        Self { held, chunk, ..plan }
    }

    /// Whether the kernel can also write the rounded gradient and its column sums.
    pub fn holds_rows(self) -> bool {
        self.held.is_some()
    }

    /// Returns the name of the kernel of `family`, its grid, and its first argument.
    fn launch(self, family: &str, problem: &Problem) -> Result<(String, Grid, Args)> {
        let name = match self.held {
            Some(InRegisters { x_bits, out_bits, packs_each }) => {
                format!("{family}_{x_bits}_{out_bits}_{packs_each}")
            }
            None => format!("{family}_streamed"),
        };
        let args = Args {
            x: problem.x.array(),
            weight: problem.weight.address(),
            stats: problem.stats.address(),
            rows: index(problem.rows)?,
            width: index(problem.width)?,
            chunk: index(self.chunk)?,
            centered: problem.centered.into(),
        };
        Ok((name, Grid::over(problem.rows, self.chunk, self.threads), args))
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
    let plan = Plan::new(problem.width, x_dtype, dtype);
    let run = |chunk, problem: &Problem, bias: Option<&Tensor>, out: &Tensor| {
        let (name, grid, args) = Plan { chunk, ..plan }.launch("norm", problem)?;
        let bias = bias.map_or(0, Tensor::address);
        gpu.launch("norm", &name, grid, &[&args, &bias, &(epsilon as f32), &out.array()])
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
            let stats = Tensor::empty(&[rows, 2], DType::F32, device)?;
            let problem = Problem { x: &x, weight: &weight, stats: &stats, rows, width, centered };
            run(chunk, &problem, Some(&weight), &out)?;
            Ok(vec![out, stats])
        })
    })?;
    run(chunk, problem, bias, out)
}

pub(super) fn backward(gpu: &Gpu, problem: &Problem, tensors: &GradTensors) -> Result<()> {
    let &GradTensors { grad, earlier, dx, rounded, partial } = tensors;
    let (name, grid, args) = Plan::backward(problem, grad, earlier).launch("norm_grad", problem)?;
    let gradients = GradArgs {
        grad: grad.array(),
        earlier: earlier.map(Tensor::array).unwrap_or_default(),
        dx: dx.array(),
        rounded: rounded.map(Tensor::array).unwrap_or_default(),
        partial: partial.address(),
        sums: partial.shape()[1] as u64,
    };
    gpu.launch("norm", &name, grid, &[&args, &gradients])
}
