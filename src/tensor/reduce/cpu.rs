use super::{Pass, ReduceOp};
use crate::device::math::{self, Number};
use crate::device::simd::vectorized;
use crate::device::{parallel_ranges, scratch};

/// Columns that one task sums side by side.
const COLUMNS: usize = 512;

pub(super) fn run<C: Number>(pass: &Pass) {
    match pass.fold {
        ReduceOp::Sum(_) => run_with(pass, |_| C::zero(), C::plus),
        ReduceOp::Max => run_with(pass, |first| first, math::greater::<C>),
        ReduceOp::Min => run_with(pass, |first| first, math::lesser::<C>),
    }
}

/// `start` gives what a fold starts from, given its first element.
fn run_with<C: Number>(
    pass: &Pass,
    start: impl Fn(C) -> C + Sync,
    join: impl Fn(C, C) -> C + Sync + Copy,
) {
    let &Pass { outer, len, inner, chunk, chunks, .. } = pass;
    let (x, out, divisor) = (pass.x.host(), pass.out.host(), C::of(pass.divisor));
    let (slabs, width) = (inner.div_ceil(COLUMNS), inner.min(COLUMNS));
    parallel_ranges(outer * chunks * slabs, chunk.min(len) * width, |tasks| {
        scratch([chunk.max(width), width], |[buffer, sums]: [&mut [C]; 2]| {
            for task in tasks {
                let (out_row, column) = (task / slabs, task % slabs * COLUMNS);
                let first = out_row % chunks * chunk;
                let (rows, at) = (chunk.min(len - first), (out_row / chunks * len + first) * inner);
                let sums = &mut sums[..width.min(inner - column)];
                vectorized(
                    #[inline(always)]
                    || {
                        if inner == 1 {
                            let x = x.view(at, &mut buffer[..rows]);
                            sums[0] = math::fold(x, x, start(x[0]), |x, _| x, join);
                        } else {
                            x.read(at + column, sums);
                            for row in 1..rows {
                                let buffer = &mut buffer[..sums.len()];
                                let values = x.view(at + row * inner + column, buffer);
                                sums.iter_mut()
                                    .zip(values)
                                    .for_each(|(sum, &x)| *sum = join(*sum, x));
                            }
                        }
                        sums.iter_mut().for_each(|sum| *sum /= divisor);
                    },
                );
                // SAFETY: each task has its own columns of one row of the output.
                unsafe { out.write(out_row * inner + column, sums) };
            }
        });
    });
}
