//! Launches `kernels/conv_direct.cu`, which multiplies the windows of narrow groups without tiles.

use super::cuda::Launch;
use super::gemm::Gemm;
use super::plan::Plan;
use super::windows::{Divisor, Windows};
use crate::device::{Arg, Grid, index};
use crate::tensor::launch::Kernel;
use crate::tensor::map;
use crate::tensor::reduce::{ReduceOp, reduce};
use crate::{Result, Tensor};

/// Mirrors `THREADS` in `kernels/conv_direct.cu`.
const THREADS: usize = 256;
/// A product is split along k until it has about this many threads, which fill any GPU.
const WANTED_THREADS: usize = 1 << 19;
/// No part of split-K is shorter than this.
const MIN_PART: usize = 64;

impl Gemm<'_> {
    /// Writes the product of the `windows` of `a` with `b` to `out`, with a thread for each element.
    /// The three need no alignment, and there is no epilogue. `b` is row-major if the windows are
    /// transposed, and otherwise column-major.
    pub fn write_directly(self, windows: Windows, out: &Tensor) -> Result<()> {
        let is_transposed = windows.is_transposed;
        let [groups, m, n] = out.dims()?;
        let k = self.b.shape()[1];
        let parts = if is_transposed { WANTED_THREADS.div_ceil(out.len()) } else { 1 };
        let part_depth = k.div_ceil(parts.min(u16::MAX.into())).max(MIN_PART);
        let parts = k.div_ceil(part_depth);
        let partial =
            (parts > 1).then(|| out.new_empty(&[parts * m, groups, n], out.dtype().wide()));
        let partial = partial.map(|x| x?.transpose(0, 1)).transpose()?;
        let sums = partial.as_ref().unwrap_or(out);
        let flops = 2 * out.len() * k;
        Kernel { name: "conv", inputs: &[self.a, self.b], outputs: &[sums], flops }.launch(
            || (),
            |gpu| {
                let plan = Plan::unsplit([groups, m, n, k], gpu.multiprocessors);
                let gemm = Gemm { windows: Some(windows), ..self };
                let launch = Launch { gemm, plan: Plan { part_depth, ..plan }, out: sums };
                let blocks = (index(out.len())? as usize).div_ceil(THREADS);
                let grid = Grid { blocks: [blocks, parts, 1], threads: THREADS, shared_bytes: 0 };
                let orders = if is_transposed { "cr" } else { "rc" };
                let name = format!("conv_direct_{}_{orders}", self.a.dtype());
                let problem = launch.problem(launch.arguments()?)?;
                let all: [&dyn Arg; 3] = [&*problem, &Divisor::new(n)?, &Divisor::new(groups)?];
                gpu.launch("conv_direct", &name, grid, &all)
            },
        )?;
        let Some(partial) = partial else { return Ok(()) };
        let by_part = partial.transpose(0, 1)?.reshaped(&[parts, m, groups * n])?;
        let totals = reduce(&by_part, ReduceOp::Sum(1.0), |axis| axis == 0, out.dtype())?;
        map::copy(&totals.reshaped(&[m, groups, n])?, &out.transpose(0, 1)?)
    }
}
