//! The Hadamard transform that spreads an outlier over a run of tokens before they are rounded.
//!
//! The transform is orthogonal. So if both factors of a product are transformed along the summed
//! axis, the product stays the same.

use crate::device::simd::vectorized;
use crate::device::{Grid, parallel, scratch};
use crate::tensor::launch::Kernel;
use crate::{DType, Result, Tensor};

/// Bit i is set if input i of a run is negated. These are Transformer Engine's signs,
/// `+++-+------+-+--`, and a longer run repeats them. `kernels/round_groups.cu` has them too.
const SIGNS: u32 = 0b1101_0111_1110_1000;
const THREADS: usize = 256;
/// A CPU task takes at most this many columns.
const COLUMNS: usize = 256;

/// Multiplies each run of `size` rows of `x`, which is `[batch, rows, columns]`, by D·H ÷ √size. H is
/// Sylvester's matrix, and D has the [signs](SIGNS). The result is FP32, and its rows are padded to
/// a whole number of runs.
pub(crate) fn hadamard(x: &Tensor, size: usize) -> Result<Tensor> {
    let [batch, rows, columns] = x.dims()?;
    let x = &x.to_contiguous()?;
    let out = x.new_empty(&[batch, rows.next_multiple_of(size), columns], DType::F32)?;
    let factor = (size as f64).sqrt().recip() as f32;
    Kernel { name: "hadamard", inputs: &[x], outputs: &[&out], flops: out.len() * size }.launch(
        || transform_on_cpu(x, &out, size, factor),
        |gpu| {
            let grid = Grid::over(out.len(), THREADS, THREADS);
            let shape = [batch, rows, columns, size].map(|size| size as u64);
            gpu.launch(
                "round_groups",
                "hadamard",
                grid,
                &[&x.array(), &shape, &factor, &out.address()],
            )
        },
    )?;
    Ok(out)
}

/// Each sum runs over its inputs in order, as on a GPU, so that both devices give the same bits.
fn transform_on_cpu(x: &Tensor, out: &Tensor, size: usize, factor: f32) {
    let &[batch, rows, columns] = x.shape() else { unreachable!("the caller checked the rank") };
    let runs = rows.div_ceil(size);
    let across = columns.div_ceil(COLUMNS);
    parallel(batch * runs * across, |task| {
        let run = task / across;
        let row = run % runs * size;
        let column = task % across * COLUMNS;
        let height = size.min(rows - row);
        let width = COLUMNS.min(columns - column);
        scratch([height * width, width], |[inputs, sums]: [&mut [f32]; 2]| {
            let at = (run / runs * rows + row) * columns + column;
            x.host().read_rows(at, columns, [height, width], inputs, width);
            vectorized(
                #[inline(always)]
                || {
                    for j in 0..size {
                        sums.fill(0.0);
                        for (i, input) in inputs.chunks(width).enumerate() {
                            let is_negative = ((i & j).count_ones() + (SIGNS >> (i % 16))) % 2 == 1;
                            let sign = if is_negative { -1.0 } else { 1.0 };
                            sums.iter_mut().zip(input).for_each(|(sum, x)| *sum += sign * x);
                        }
                        sums.iter_mut().for_each(|sum| *sum *= factor);
                        // SAFETY: each task has its own part of the output.
                        unsafe { out.host().write((run * size + j) * columns + column, sums) };
                    }
                },
            );
        });
    });
}
