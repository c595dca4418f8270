//! The order in which the CPU matmul works through its output.
//!
//! The output is cut into *blocks*, and k into *slices*, so that a block's columns of B over one
//! slice fit in a core's L2 cache. A *step* multiplies those by one *band* of the block's rows.
//! None of these sizes changes a bit of the result.

use std::ops::Range;

use super::microkernel::DEPTH;
use super::tile::{COLUMNS, ROWS};

/// The number of rows in a band.
pub(super) const BAND: usize = ROWS;
/// The most rows in a block whose partial sums are kept from slice to slice.
const TALLEST: usize = 1024;
/// The most columns in a block.
const WIDEST: usize = 512;
/// The most words of B that a thread packs at once.
const PACKED: usize = 1 << 16;

/// One band of matrix `matrix`, over one slice of k.
pub(super) struct Step {
    pub matrix: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub slice: Range<usize>,
    /// The index of the band in its block.
    pub band: usize,
    /// Whether the slice is the last, after which the sums are complete.
    pub is_last: bool,
}

impl Step {
    /// Names the part of B that the step multiplies by.
    pub fn part_of_b(&self) -> [usize; 3] {
        [self.matrix, self.columns.start, self.slice.start]
    }
}

#[derive(Clone, Copy)]
pub(super) struct Schedule {
    /// The sizes `[batch, m, n, k]`.
    sizes: [usize; 4],
    /// The number of bands in a block.
    pub bands: usize,
    /// The number of columns in a block.
    pub width: usize,
    /// The length of a slice.
    pub depth: usize,
}

impl Schedule {
    pub fn new(sizes @ [batch, m, n, k]: [usize; 4], threads: usize) -> Self {
        let depth = if k <= 2 * DEPTH { k } else { DEPTH };
        let fewest_across = n.div_ceil((PACKED / depth / COLUMNS * COLUMNS).min(WIDEST));
        let cut = |down: usize, across: usize| Self {
            sizes,
            bands: m.div_ceil(BAND).div_ceil(down),
            width: n.div_ceil(across).next_multiple_of(COLUMNS),
            depth,
        };
        if depth == k {
            // Each band is a task, so the blocks serve only to give a thread the same rows that it has
            // in the kernels before and after this one. Each block packs B again.
            return cut((m / 256).clamp(1, threads.div_ceil(batch)), fewest_across);
        }
        // Each block is a task. Of the cuts that are near the coarsest, this takes the quickest.
        let more = 0..=threads.div_ceil(batch).min(16);
        let fewest_down = m.div_ceil(TALLEST);
        let cuts = more
            .clone()
            .flat_map(|i| more.clone().map(move |j| cut(fewest_down + i, fewest_across + j)));
        cuts.min_by_key(|cut| cut.cost(threads)).expect("there is a cut")
    }

    /// Estimates the time of the busiest thread. Packing a row of A or a column of B takes about as
    /// long as multiplying it by a dozen others.
    fn cost(&self, threads: usize) -> usize {
        self.tasks().div_ceil(threads) * (self.bands * BAND + 12) * (self.width + 12)
    }

    /// The numbers of matrices, of blocks down and across each, of slices, and of bands in a block.
    fn counts(&self) -> [usize; 5] {
        let [batch, m, n, k] = self.sizes;
        let down = m.div_ceil(self.bands * BAND);
        [batch, down, n.div_ceil(self.width), k.div_ceil(self.depth), self.bands]
    }

    /// The number of consecutive steps that one thread must take, because it has their partial sums.
    pub fn steps_per_task(&self) -> usize {
        let [.., slices, bands] = self.counts();
        if slices == 1 { 1 } else { slices * bands }
    }

    pub fn tasks(&self) -> usize {
        self.counts().iter().product::<usize>() / self.steps_per_task()
    }

    /// Returns the step with this index. It has no rows if it lies below the matrix. After
    /// the last step comes the first again.
    pub fn step(&self, mut index: usize) -> Step {
        let mut digits = self.counts();
        for digit in digits.iter_mut().rev() {
            (index, *digit) = (index / *digit, index % *digit);
        }
        let [matrix, down, across, slice, band] = digits;
        let [_, m, n, k] = self.sizes;
        let piece = |i: usize, size: usize, end: usize| end.min(i * size)..end.min((i + 1) * size);
        Step {
            matrix,
            rows: piece(down * self.bands + band, BAND, m),
            columns: piece(across, self.width, n),
            slice: piece(slice, self.depth, k),
            band,
            is_last: (slice + 1) * self.depth >= k,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_steps_cover_each_element_once_and_in_the_order_of_k() {
        let shapes = [
            [1, 1, 1, 1],
            [3, 50, 70, 512],
            [1, 1100, 33, 513],
            [2, 25, 600, 1030],
            [1, 800, 530, 9],
        ];
        for sizes @ [batch, m, n, k] in shapes {
            for threads in [1, 2, 3, 16, 1024] {
                let schedule = Schedule::new(sizes, threads);
                let per_task = schedule.steps_per_task();
                // Each element has the length of k that has been summed, and the task that did that.
                let mut progress = vec![(0, None); batch * m * n];
                for index in 0..schedule.tasks() * per_task {
                    let Step { matrix, rows, columns, slice, is_last, .. } = schedule.step(index);
                    assert_eq!(is_last, slice.end == k);
                    for row in rows {
                        for (summed, task) in
                            &mut progress[(matrix * m + row) * n..][columns.clone()]
                        {
                            assert_eq!(std::mem::replace(summed, slice.end), slice.start);
                            assert_eq!(*task.get_or_insert(index / per_task), index / per_task);
                        }
                    }
                }
                assert!(progress.iter().all(|&(summed, _)| summed == k), "{sizes:?}, {threads}");
            }
        }
    }
}
