//! Fetching memory during arithmetic. Packing and storing would otherwise wait for every line.

use smallvec::SmallVec;

use crate::device::simd::prefetch;

const LINE: usize = 64;

/// Rows of bytes. They are never read, so they need not exist.
#[derive(Clone, Copy)]
pub(super) struct Region {
    pub start: usize,
    pub stride: usize,
    pub rows: usize,
    pub len: usize,
}

impl Region {
    /// Part `part` of `parts` of the rows.
    pub fn part(self, part: usize, parts: usize) -> Self {
        let [first, end] = [part, part + 1].map(|part| self.rows * part / parts);
        Self { start: self.start + first * self.stride, rows: end - first, ..self }
    }
}

/// Regions to fetch, a few lines at each of a known number of steps.
pub(super) struct Ahead {
    /// The last comes first.
    regions: SmallVec<[Region; 4]>,
    /// What is left of the present row.
    row: std::ops::Range<usize>,
    per_step: usize,
}

impl Ahead {
    pub fn new(regions: impl IntoIterator<Item = Region>, steps: usize) -> Self {
        let regions: SmallVec<[_; 4]> = regions.into_iter().filter(|x| x.rows > 0).collect();
        let lines = regions.iter().map(|x| x.rows * (x.start % LINE + x.len).div_ceil(LINE));
        Self { per_step: lines.sum::<usize>().div_ceil(steps), regions, row: 0..0 }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        let mut left = self.per_step;
        loop {
            let count = left.min(self.row.len().div_ceil(LINE));
            (0..count).for_each(|i| prefetch((self.row.start + i * LINE) as *const u8));
            (self.row.start, left) = (self.row.start + count * LINE, left - count);
            let Some(region) = self.regions.last_mut().filter(|_| left > 0) else { return };
            self.row = region.start / LINE * LINE..region.start + region.len;
            (region.start, region.rows) = (region.start + region.stride, region.rows - 1);
            if region.rows == 0 {
                self.regions.pop();
            }
        }
    }
}
