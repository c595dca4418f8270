//! The reduction kernel: a sum, maximum or minimum over any axes.
//!
//! A long sum is cut into chunks, whose sums are summed in further passes. The chunks depend on
//! the shape alone, so the result does not depend on how threads or blocks are scheduled.

mod cpu;
mod cuda;

use super::host::with_number;
use super::launch::Kernel;
use super::{Tensor, map};
use crate::base::error::require;
use crate::base::shape::{Dims, Layout};
use crate::{DType, Result};

/// How elements are combined.
#[derive(Clone, Copy)]
pub(crate) enum ReduceOp {
    /// The sum is divided by this number before it is rounded, which makes a mean.
    Sum(f64),
    /// The maximum, like the minimum, is NaN if any element is.
    Max,
    Min,
}

impl ReduceOp {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum(_) => "sum",
            Self::Max => "max",
            Self::Min => "min",
        }
    }
}

/// One pass over a contiguous `[outer, len, inner]`, into `[outer, chunks, inner]`.
struct Pass<'a> {
    x: &'a Tensor,
    out: &'a Tensor,
    outer: usize,
    len: usize,
    inner: usize,
    chunk: usize,
    chunks: usize,
    op: ReduceOp,
    divisor: f64,
}

/// Reduces the axes for which `summed` holds, leaving them with size 1. Partial results are FP32 or
/// wider, and only the last is rounded to `dtype`.
pub(crate) fn reduce(
    x: &Tensor,
    op: ReduceOp,
    summed: impl Fn(usize) -> bool,
    dtype: DType,
) -> Result<Tensor> {
    let name = op.name();
    let divisor = if let ReduceOp::Sum(divisor) = op { divisor } else { 1.0 };
    let size = |axis: usize| x.shape()[axis];
    let shape: Dims = (0..x.rank()).map(|axis| if summed(axis) { 1 } else { size(axis) }).collect();
    if x.is_channels_last() {
        let order = Layout::channels_last_order(x.rank());
        let is_summed: Vec<_> = order.iter().map(|&axis| summed(axis)).collect();
        let stored = reduce_marked(&x.view(x.layout.permute(&order)), op, &is_summed, dtype)?;
        return stored.view(Layout::channels_last(&shape)).to_contiguous();
    }
    let result = x.new_empty(&shape, dtype)?;
    if x.is_empty() {
        require!(
            matches!(op, ReduceOp::Sum(_)) || result.is_empty(),
            name,
            "{x:?} has no elements to compare"
        );
        return map::copy(0.0 / divisor, &result).map(|()| result);
    }
    // If the reduced axes are not adjacent, the tensor must be permuted. Long rows are reduced first,
    // so that less has to be copied.
    let last = x.rank().saturating_sub(1);
    let apart = (1..last).any(|axis| !summed(axis) && (0..axis).any(|i| summed(i) && size(i) > 1));
    let rows;
    let x = if apart && summed(last) && size(last) >= 16 {
        rows = reduce_rows(x, op, dtype.wide())?;
        &rows
    } else {
        x
    };
    let size = |axis: usize| x.shape()[axis];
    // Bring the summed axes together, after the kept axes that precede the first of them.
    let first = (0..x.rank()).position(|axis| summed(axis) && size(axis) > 1).unwrap_or(x.rank());
    let mut order: Dims = (0..x.rank()).collect();
    order[first..].sort_by_key(|&axis| !summed(axis));
    let mut partial = x.view(x.layout.permute(&order)).dense(x.dtype())?;

    let outer: usize = x.shape()[..first].iter().product();
    let mut len = x.len() / result.len();
    let inner = result.len() / outer;
    // A GPU shares a chunk among many threads, so its chunks can be long.
    let chunk = if inner == 1 || x.is_cuda() { 4096 } else { 256 };
    loop {
        let chunks = len.div_ceil(chunk);
        let (out, divisor) = match chunks {
            1 => (result.detach(), divisor),
            _ => (x.new_empty(&[outer, chunks, inner], dtype.wide())?, 1.0),
        };
        let pass = Pass { x: &partial, out: &out, outer, len, inner, chunk, chunks, op, divisor };
        Kernel { name, inputs: &[&partial], outputs: &[&out], flops: partial.len() }
            .launch(|| with_number!(dtype, cpu::run(&pass)), |gpu| cuda::run(gpu, &pass))?;
        if chunks == 1 {
            return Ok(result);
        }
        partial = out;
        len = chunks;
    }
}

/// Reduces the last axis, and leaves any division for later. This function is not generic, so that
/// `reduce` is not instantiated without end.
fn reduce_rows(x: &Tensor, op: ReduceOp, dtype: DType) -> Result<Tensor> {
    let undivided = if let ReduceOp::Sum(_) = op { ReduceOp::Sum(1.0) } else { op };
    reduce(x, undivided, |axis| axis + 1 == x.rank(), dtype)
}

/// Reduces the axes that are marked as `summed`. Like `reduce_rows`, this function is not generic.
fn reduce_marked(x: &Tensor, op: ReduceOp, summed: &[bool], dtype: DType) -> Result<Tensor> {
    reduce(x, op, |axis| summed[axis], dtype)
}

/// Undoes a broadcast from `shape` by summing, and gives the result in `dtype`.
pub(crate) fn sum_to(x: &Tensor, shape: &[usize], dtype: DType) -> Result<Tensor> {
    if x.len() == shape.iter().product::<usize>() {
        return x.cast(dtype)?.reshaped(shape);
    }
    let added = x.rank() - shape.len();
    reduce(x, ReduceOp::Sum(1.0), |axis| axis < added || shape[axis - added] == 1, dtype)?
        .reshaped(shape)
}
