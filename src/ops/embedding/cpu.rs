//! The CPU kernels of the embedding.

use crate::Tensor;
use crate::device::math::Number;
use crate::device::{parallel, parallel_ranges, scratch, threads};

pub(super) fn gather<C: Number>(table: &Tensor, ids: &Tensor, out: &Tensor) {
    let width = table.shape()[1];
    let ids = ids.host().slice::<i64>(0, ids.len());
    parallel_ranges(ids.len(), width, |positions| {
        scratch([width], |[buffer]: [&mut [C]; 1]| {
            for position in positions {
                let row = table.host().view(ids[position] as usize * width, buffer);
                // SAFETY: each task has its own rows of the output.
                unsafe { out.host().write(position * width, row) };
            }
        });
    });
}

/// Adds each row of `grad` to the row of `sums` that its id names. Each row of `sums` belongs to
/// one task, which adds to it in the order of the ids.
pub(super) fn scatter<C: Number>(grad: &Tensor, ids: &Tensor, sums: &Tensor) {
    let width = sums.shape()[1];
    let ids = ids.host().slice::<i64>(0, ids.len());
    let tasks = threads();
    parallel(tasks, |task| {
        scratch([width], |[buffer]: [&mut [C]; 1]| {
            for (position, &id) in
                ids.iter().enumerate().filter(|&(_, &id)| id as usize % tasks == task)
            {
                // SAFETY: no other task has this id.
                let row = unsafe { sums.host().slice_mut::<C>(id as usize * width, width) };
                let terms = grad.host().view(position * width, buffer);
                row.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = sum.plus(term));
            }
        });
    });
}

pub(super) fn last_positions(ids: &Tensor, last: &Tensor) {
    // SAFETY: the output is new, and only this thread writes it.
    let last = unsafe { last.host().slice_mut::<i64>(0, last.len()) };
    for (&id, position) in ids.host().slice::<i64>(0, ids.len()).iter().zip(1..) {
        last[id as usize] = position;
    }
}
