//! Launches the kernels of `kernels/cross_entropy.cu`.

use super::{CrossEntropy, Problem};
use crate::device::{Gpu, Grid, index};
use crate::tensor::launch::Kernel;
use crate::tensor::tune::tuned;
use crate::{DType, Result, Tensor};

// These constants mirror `kernels/cross_entropy.cu`.
const MAX_THREADS: usize = 256;
const BATCH: usize = 8;
const WARP_BYTES: usize = 96;
const PACK_BYTES: usize = 16;

/// A launch with fewer logits is too short to be worth tuning.
const MIN_TUNED: usize = 1 << 24;
/// The tuner times at most this many rows, which are enough to fill a GPU several times.
const TRIAL_ROWS: usize = 1024;

/// This struct mirrors `Args` in `kernels/cross_entropy.cu`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Args {
    logits: u64,
    stride: u64,
    targets: u64,
    stats: u64,
    losses: u64,
    counted: u64,
    gradient: u64,
    gradient_stride: u64,
    share: u64,
    classes: u32,
    held_packs: u32,
    kept: f32,
    even: f32,
    z_loss: f32,
    padding: u32,
}

/// Chooses how many packs (16-byte vectors) of a row stay in shared memory between the passes. The
/// rest are read again, mostly from the cache. Holding fewer lets more blocks run at once, and
/// changes no bit.
pub(super) fn held_packs(gpu: &Gpu, problem: &Problem) -> Result<usize> {
    // Every card after Turing gives a block 99 KiB, which holds a row of GPT-2's logits in 16 bits.
    let shared_bytes = if gpu.is_turing() { 64 << 10 } else { 99 << 10 };
    let packs = problem.classes() / problem.logits.pack();
    let max = packs.min((shared_bytes - WARP_BYTES) / PACK_BYTES);
    if problem.logits.len() < MIN_TUNED {
        return Ok(max);
    }
    let dtype = problem.logits.dtype();
    let device = problem.logits.device();
    let loss = problem.loss;
    let rows = problem.rows().min(TRIAL_ROWS);
    let classes = problem.classes();
    let key = format!("cross_entropy {rows}x{classes} {dtype}");
    tuned(gpu, &key, &[max, max * 3 / 4, max * 7 / 16, 0], || {
        let padded = Tensor::noise(&[rows, classes.next_multiple_of(64)], dtype, device, 1)?;
        let logits = padded.narrow(1, 0, classes)?;
        let targets = Tensor::zeros(&[rows], DType::I64, device)?;
        let share = Tensor::ones(&[], DType::F32, device)?;
        Ok(move |held_packs| {
            let stats = logits.new_empty(&[rows, 2], DType::F32)?;
            let problem = Problem { logits: &logits, targets: &targets, stats: &stats, loss };
            let terms = problem.empty_terms()?;
            let out = Tensor::empty_aligned(logits.shape(), dtype, device)?;
            launch(gpu, &problem, Some(&terms), Some((&share, &out)), held_packs)?;
            Ok(vec![terms, out])
        })
    })
}

/// Runs the forward pass if there are `terms`, and then the backward pass if there is a `gradient`,
/// which is the scale of every row's gradient with the tensor that the gradient is written to.
/// Only a launch that runs both has a use for [`held_packs`].
pub(super) fn launch(
    gpu: &Gpu,
    problem: &Problem,
    terms: Option<&Tensor>,
    gradient: Option<(&Tensor, &Tensor)>,
    held_packs: usize,
) -> Result<()> {
    let &Problem { logits, targets, stats, loss: CrossEntropy { smoothing, z_loss, .. } } = problem;
    let (share, out) = gradient.unzip();
    let args = Args {
        logits: logits.address(),
        stride: logits.strides()[0] as u64,
        targets: targets.address(),
        stats: stats.address(),
        losses: terms.map_or(0, Tensor::address),
        counted: terms.map_or(0, |x| x.address() + (x.strides()[0] * size_of::<f32>()) as u64),
        gradient: out.map_or(0, Tensor::address),
        gradient_stride: out.map_or(0, |out| out.strides()[0] as u64),
        share: share.map_or(0, Tensor::address),
        classes: index(problem.classes())?,
        held_packs: held_packs as u32,
        kept: (1.0 - smoothing) as f32,
        even: (smoothing / problem.classes() as f64) as f32,
        z_loss: z_loss as f32,
        padding: 0,
    };
    let batches = problem.classes().div_ceil(BATCH * logits.pack());
    let threads = batches.next_multiple_of(32).clamp(32, MAX_THREADS);
    let shared_bytes = WARP_BYTES + held_packs * PACK_BYTES;
    let grid = Grid { shared_bytes, ..Grid::over(problem.rows(), 1, threads) };
    gpu.launch("cross_entropy", &format!("cross_entropy_{}", logits.dtype()), grid, &[&args])
}

/// Multiplies the contiguous `x`, on a GPU, by the one FP32 number in `factor`, in place.
///
/// The kernel reads that number first, and stops if it is 1, as it is in a training step. The host
/// cannot know the number, so it records the launch with the bytes of that usual case.
pub(super) fn rescale(x: &Tensor, factor: &Tensor) -> Result<()> {
    let first = &x.reshaped(&[x.len()])?.narrow(0, 0, x.len().min(1))?;
    let grid = Grid::over(x.len().min(1 << 20), 4 * MAX_THREADS, MAX_THREADS);
    let len = x.len() as u64;
    Kernel { name: "rescale", inputs: &[factor], outputs: &[first], flops: 0 }.launch(
        || (),
        |gpu| gpu.launch("cross_entropy", "rescale", grid, &[&x.array(), &len, &factor.address()]),
    )
}
