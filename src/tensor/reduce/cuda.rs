//! Launches the kernels of `kernels/reduce.cu`.

use super::Pass;
use crate::Result;
use crate::device::{Gpu, Grid, index};

// These mirror `kernels/reduce.cu`.
const WARPS: usize = 8;
const THREADS: usize = WARPS * 32;
const PACK: usize = 4;

/// Says how many packs of outputs a block takes. The fewer they are, the more threads share the `len`
/// entries of each, and the more blocks there are. The order of a sum follows from this number, so
/// it depends on the shape alone.
fn block_packs(packs: usize, len: usize) -> usize {
    let mut block_packs = packs.next_power_of_two().min(THREADS);
    while block_packs > 2 {
        let entries_each = len.div_ceil(THREADS / block_packs);
        // A read of fewer than four packs wastes bandwidth, so only an idle GPU justifies it.
        let enough_blocks = if block_packs > 4 { 1024 } else { 128 };
        let has_enough_blocks = packs.div_ceil(block_packs) >= enough_blocks;
        if entries_each <= 8 || has_enough_blocks && entries_each <= 128 {
            break;
        }
        block_packs /= 2;
    }
    block_packs
}

pub(super) fn run(gpu: &Gpu, pass: &Pass) -> Result<()> {
    let out_rows = pass.outer * pass.chunks;
    let packs = index(out_rows * pass.inner.div_ceil(PACK))? as usize;
    let block_packs = block_packs(packs, pass.len.min(pass.chunk));
    let (kind, grid) = match pass.inner {
        1 => ("rows", Grid::over(out_rows, WARPS, THREADS)),
        _ => ("columns", Grid::over(packs, block_packs, THREADS)),
    };
    let kernel = format!("{}_{kind}_{}", pass.op.name(), pass.out.dtype().wide());
    let sizes = [
        out_rows as u32,
        index(pass.chunks)?,
        index(pass.chunk)?,
        index(pass.inner)?,
        block_packs as u32,
    ];
    let len = pass.len as u64;
    let divisor = pass.divisor as f32;
    gpu.launch(
        "reduce",
        &kernel,
        grid,
        &[&pass.x.array(), &pass.out.array(), &sizes, &len, &divisor],
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_pass_over_a_few_thousand_rows_fills_a_gpu() {
        for (len, width) in [(4096, 3072), (1024, 2304), (512, 2304), (4096, 1024), (7, 589_824)] {
            let packs = width / PACK;
            assert!(packs.div_ceil(block_packs(packs, len)) >= 128, "{len} rows of {width}");
        }
    }
}
