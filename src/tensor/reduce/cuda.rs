use super::Pass;
use crate::Result;
use crate::device::{Gpu, Grid, index};

// These mirror `kernels/reduce.cu`.
const WARPS: usize = 8;
const COLUMNS: usize = 128;

pub(super) fn run(gpu: &Gpu, pass: &Pass) -> Result<()> {
    let out_rows = pass.outer * pass.chunks;
    let (kind, grid) = match pass.inner {
        1 => ("rows", Grid::over(out_rows, WARPS, WARPS * 32)),
        _ => ("columns", Grid::over(out_rows * pass.inner.div_ceil(COLUMNS), 1, WARPS * 32)),
    };
    let kernel = format!("{}_{kind}_{}", pass.fold.name(), pass.out.dtype().wide());
    let sizes = [index(out_rows)?, index(pass.chunks)?, index(pass.chunk)?, index(pass.inner)?];
    let (len, divisor) = (pass.len as u64, pass.divisor as f32);
    let (x, out) = (pass.x.array(), pass.out.array());
    gpu.launch("reduce", &kernel, grid, &[&x, &out, &sizes, &len, &divisor])
}
