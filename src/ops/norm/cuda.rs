use super::{Backward, Rows};
use crate::device::{Gpu, Grid, index};
use crate::tensor::Array;
use crate::tensor::tune::tuned;
use crate::{DType, Result, Tensor};

/// The elements in a pack, as in `kernels/array.cuh`.
const PACK: usize = 4;
/// The forward pass of fewer elements is too short to be worth tuning.
const LEAST_TUNED: usize = 1 << 22;

/// Mirrors `Rows` in `kernels/norm.cu`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Args {
    x: Array,
    weight: u64,
    stats: u64,
    rows: u32,
    width: u32,
    chunk: u32,
    centred: u32,
}

/// Mirrors `Gradients` in `kernels/norm.cu`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct GradArgs {
    /// `grad`, `earlier`, `dx` and `rounded`.
    arrays: [Array; 4],
    partial: u64,
    sums: u64,
}

/// Which kernel takes some rows, and in what blocks. The order of every sum follows from it, so it
/// depends on shapes and dtypes alone.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// If the kernel holds rows in registers: the bits of an element of x and of the output, and the
    /// packs that a thread has of a row.
    held: Option<[usize; 3]>,
    threads: usize,
    /// The rows that a block takes.
    pub chunk: usize,
}

impl Plan {
    fn new(width: usize, x: DType, out: DType) -> Self {
        let packs = width.div_ceil(PACK);
        let fits = width.is_multiple_of(PACK) && packs <= 4 * 512 && x.size() >= out.size();
        let packs_each = if packs <= 256 { 1 } else { 4 };
        Self {
            held: fits.then_some([8 * x.size(), 8 * out.size(), packs_each]),
            threads: packs.div_ceil(packs_each).next_multiple_of(32).clamp(32, 1024),
            chunk: if fits { 4 / packs_each } else { 1 },
        }
    }

    pub fn backward(job: &Rows, grad: &Tensor, earlier: Option<&Tensor>) -> Self {
        let plan = Self::new(job.width, job.x.dtype(), grad.dtype());
        let held = plan.held.filter(|_| earlier.is_none_or(|sum| sum.dtype() == job.x.dtype()));
        // Each block leaves partial sums, so there are only as many as a large GPU runs at once.
        let all_threads = if matches!(held, Some([_, _, 4])) { 64 << 10 } else { 96 << 10 };
        let chunk = job.rows.div_ceil(all_threads / plan.threads).next_multiple_of(2).max(2);
        Self { held, chunk, ..plan }
    }

    /// Whether the kernel can also write the rounded gradient and its column sums.
    pub fn holds_rows(self) -> bool {
        self.held.is_some()
    }

    /// The name of the kernel of `family`, its grid, and its first argument.
    fn launch(self, family: &str, job: &Rows) -> Result<(String, Grid, Args)> {
        let name = match self.held {
            Some([x, out, packs]) => format!("{family}_{x}_{out}_{packs}"),
            None => format!("{family}_streamed"),
        };
        let args = Args {
            x: job.x.array(),
            weight: job.weight.address(),
            stats: job.stats.address(),
            rows: index(job.rows)?,
            width: index(job.width)?,
            chunk: index(self.chunk)?,
            centred: job.centred.into(),
        };
        Ok((name, Grid::over(job.rows, self.chunk, self.threads), args))
    }
}

pub(super) fn forward(
    gpu: &Gpu,
    job: &Rows,
    bias: Option<&Tensor>,
    epsilon: f64,
    out: &Tensor,
) -> Result<()> {
    let (dtypes, device) = ([job.x.dtype(), out.dtype()], out.device());
    let plan = Plan::new(job.width, dtypes[0], dtypes[1]);
    let run = |chunk, job: &Rows, bias: Option<&Tensor>, out: &Tensor| {
        let (name, grid, args) = Plan { chunk, ..plan }.launch("norm", job)?;
        let bias = bias.map_or(0, Tensor::address);
        gpu.launch("norm", &name, grid, &[&args, &bias, &(epsilon as f32), &out.array()])
    };
    if out.len() < LEAST_TUNED {
        return run(plan.chunk, job, bias, out);
    }
    // No sum of the forward pass crosses rows, so any number of rows to a block gives the same bits.
    let &Rows { rows, width, centred, .. } = job;
    let problem = format!("norm {rows}x{width} {dtypes:?} centred={centred}");
    let chunks = [2, 1, 8].map(|turns| turns * plan.chunk);
    let chunk = tuned(gpu, &problem, &chunks, || {
        let x = Tensor::noise(&[rows, width], dtypes[0], device, 1)?;
        let weight = Tensor::noise(&[width], DType::F32, device, 2)?;
        Ok(move |chunk| {
            let out = x.empty_like(dtypes[1])?;
            let stats = Tensor::empty(&[rows, 2], DType::F32, device)?;
            let job = Rows { x: &x, weight: &weight, stats: &stats, rows, width, centred };
            run(chunk, &job, Some(&weight), &out)?;
            Ok(vec![out, stats])
        })
    })?;
    run(chunk, job, bias, out)
}

pub(super) fn backward(gpu: &Gpu, job: &Rows, pass: &Backward) -> Result<()> {
    let &Backward { grad, earlier, dx, rounded, partial } = pass;
    let (name, grid, args) = Plan::backward(job, grad, earlier).launch("norm_grad", job)?;
    let tensors = [Some(grad), earlier, Some(dx), rounded];
    let gradients = GradArgs {
        arrays: tensors.map(|x| x.map(Tensor::array).unwrap_or_default()),
        partial: partial.address(),
        sums: partial.shape()[1] as u64,
    };
    gpu.launch("norm", &name, grid, &[&args, &gradients])
}
