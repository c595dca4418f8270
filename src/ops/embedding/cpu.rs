use crate::Tensor;
use crate::device::math::{Number, Real};
use crate::device::{parallel, parallel_ranges, scratch, threads};

pub(super) fn gather<C: Number>(table: &Tensor, ids: &Tensor, out: &Tensor) {
    let (width, ids) = (table.shape()[1], ids.host().slice::<i64>(0, ids.len()));
    parallel_ranges(ids.len(), width, |places| {
        scratch([width], |[buffer]: [&mut [C]; 1]| {
            for place in places {
                let row = table.host().view(ids[place] as usize * width, buffer);
                // SAFETY: each task has its own rows of the output.
                unsafe { out.host().write(place * width, row) };
            }
        });
    });
}

/// Each row of `sums` belongs to one task, which adds to it in the order of the ids.
pub(super) fn scatter<C: Real>(grad: &Tensor, ids: &Tensor, sums: &Tensor) {
    let (width, ids, tasks) = (sums.shape()[1], ids.host().slice::<i64>(0, ids.len()), threads());
    parallel(tasks, |task| {
        scratch([width], |[buffer]: [&mut [C]; 1]| {
            for (place, &id) in
                ids.iter().enumerate().filter(|&(_, &id)| id as usize % tasks == task)
            {
                // SAFETY: no other task has this id.
                let row = unsafe { sums.host().slice_mut::<C>(id as usize * width, width) };
                let terms = grad.host().view(place * width, buffer);
                row.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
            }
        });
    });
}
