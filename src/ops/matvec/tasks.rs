//! How the CPU's matrix-vector kernels share out their work, and in which order they read a weight.
//! No sum depends on either.

use std::ops::Range;

use super::Problem;
use crate::Tensor;
use crate::device::math::{self, Real};
use crate::device::{parallel, scratch, threads};

/// A task reads this many distant parts of its weights side by side. A core fetches several such
/// streams from memory about a third faster than it does one.
pub(super) const STREAMS: usize = 4;
/// How many bytes ahead each stream is prefetched.
pub(super) const PREFETCH_BYTES: usize = 1024;
/// About the most bytes of a weight that one task streams.
const TASK_BYTES: usize = 256 << 10;
/// One thread reads a weight of fewer bytes than this sooner than it shares the work with another.
const SHARED_BYTES: usize = 64 << 10;
/// The most rows of the input in a task.
const MAX_ROWS: usize = 256;

/// Returns the number of outputs in a task whose time goes to reading its weights. Streams are slow
/// to start, so each thread gets only as many tasks as it takes to keep them under [`TASK_BYTES`].
pub(super) fn streamed_width(problem: &Problem) -> usize {
    let (values, _) = problem.weight.parts();
    let outputs = problem.out.shape()[1];
    let bytes = outputs * values.strides()[0] * values.dtype().size();
    let workers = if bytes * problem.x.shape()[0] < SHARED_BYTES { 1 } else { threads() };
    let tasks = bytes.div_ceil(TASK_BYTES).max(1).next_multiple_of(workers);
    outputs.div_ceil(tasks).next_multiple_of(16)
}

/// Does what `std::array::from_fn` does. The compiler does not always inline that, and its calls then
/// take half as long as the short dot products between them.
#[inline(always)]
pub(super) fn each_of<T: Copy, const N: usize>(make: impl Fn(usize) -> T) -> [T; N] {
    let mut all = [make(0); N];
    for (i, each) in all.iter_mut().enumerate().skip(1) {
        *each = make(i);
    }
    all
}

/// Goes through `0..len` in streams, and gives the next index of each. The last index may repeat.
#[inline(always)]
pub(super) fn streams(len: usize) -> impl Iterator<Item = [usize; STREAMS]> {
    let each = len.div_ceil(STREAMS);
    (0..each).map(move |i| each_of(|stream| (stream * each + i).min(len - 1)))
}

/// Runs `multiply` on tasks of up to `width` outputs, adds the bias and the residual to its sums,
/// and stores them. It is given rows of the input, rows of the weight, and `width` sums for each of
/// the former.
pub(super) fn run<C: Real>(
    problem: &Problem,
    width: usize,
    multiply: impl Fn(Range<usize>, Range<usize>, &mut [C]) + Sync,
) {
    let rows = problem.x.shape()[0];
    let outputs = problem.out.shape()[1];
    // A row that has chosen a matrix of its own shares no task.
    let chosen = problem.chosen.map(|ids| ids.host().slice::<i64>(0, rows));
    let height = if chosen.is_some() { 1 } else { MAX_ROWS };
    let across = outputs.div_ceil(width);
    // Each task gets these by value, since a load from this thread's memory is slow for another.
    let out = problem.out.host();
    let bias = problem.bias.map(Tensor::host);
    let residual = problem.residual.map(Tensor::host);
    parallel(rows.div_ceil(height) * across, move |task| {
        let top = task / across * height;
        let rows = top..rows.min(top + height);
        let left = task % across * width;
        let len = width.min(outputs - left);
        let first = left + chosen.map_or(0, |ids| ids[top] as usize * outputs);
        scratch([rows.len() * width, len], |[sums, terms]: [&mut [C]; 2]| {
            multiply(rows.clone(), first..first + len, sums);
            for (row, sums) in rows.zip(sums.chunks_exact_mut(width)) {
                let sums = &mut sums[..len];
                let at = row * outputs + left;
                bias.inspect(|bias| math::add(sums, bias.view(left, terms)));
                residual.inspect(|x| math::add(sums, x.view(at, terms)));
                // SAFETY: each task has its own outputs.
                unsafe { out.write(at, sums) };
            }
        });
    });
}
