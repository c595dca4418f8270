//! The reduction kernel on the CPU.

use super::{Pass, ReduceOp};
use crate::device::math::{self, Number};
use crate::device::simd::vectorized;
use crate::device::{parallel_ranges, scratch};

/// The number of columns that one task sums side by side.
const COLUMNS: usize = 512;

pub(super) fn run<C: Number>(pass: &Pass) {
    match pass.op {
        ReduceOp::Sum(_) => run_with(pass, |_| C::zero(), C::plus),
        ReduceOp::Max => run_with(pass, |first| first, math::greater::<C>),
        ReduceOp::Min => run_with(pass, |first| first, math::lesser::<C>),
    }
}

/// Runs a pass that combines elements with `join`. `start` makes its initial value from the first element.
fn run_with<C: Number>(
    pass: &Pass,
    start: impl Fn(C) -> C + Sync,
    join: impl Fn(C, C) -> C + Sync + Copy,
) {
    let &Pass { outer, len, inner, chunk, chunks, .. } = pass;
    let x = pass.x.host();
    let out = pass.out.host();
    let divisor = C::of(pass.divisor);
    let slabs = inner.div_ceil(COLUMNS);
    let width = inner.min(COLUMNS);
    parallel_ranges(outer * chunks * slabs, chunk.min(len) * width, |tasks| {
        scratch([chunk.max(width), width], |[buffer, sums]: [&mut [C]; 2]| {
            for task in tasks {
                let out_row = task / slabs;
                let column = task % slabs * COLUMNS;
                let first = out_row % chunks * chunk;
                let rows = chunk.min(len - first);
                let at = (out_row / chunks * len + first) * inner;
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
