//! Software prefetching for the CPU matmul. Without it, packing and storing would wait for every
//! cache line.

use smallvec::SmallVec;

use crate::device::simd::prefetch;

const LINE: usize = 64;

/// A strided range of memory: `rows` rows of `len` bytes. It is never read, so it need not be
/// mapped.
pub(super) struct Region {
    pub start: usize,
    pub stride: usize,
    pub rows: usize,
    pub len: usize,
}

impl Region {
    /// Cuts the rows into `parts` even parts, and returns the part with the index `part`.
    pub fn part(self, part: usize, parts: usize) -> Self {
        let first = self.rows * part / parts;
        let end = self.rows * (part + 1) / parts;
        Self { start: self.start + first * self.stride, rows: end - first, ..self }
    }
}

/// Prefetches regions evenly over a known number of steps, a few cache lines at each.
pub(super) struct Prefetcher {
    /// The regions that are left. They are taken from the end.
    regions: SmallVec<[Region; 4]>,
    /// The addresses that are left of the current row.
    row: std::ops::Range<usize>,
    per_step: usize,
}

impl Prefetcher {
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
            self.row.start += count * LINE;
            left -= count;
            let Some(region) = self.regions.last_mut().filter(|_| left > 0) else { return };
            self.row = region.start / LINE * LINE..region.start + region.len;
            region.start += region.stride;
            region.rows -= 1;
            if region.rows == 0 {
                self.regions.pop();
            }
        }
    }
}
