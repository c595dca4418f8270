//! Software prefetching for the CPU matmul. Without it, packing and storing would wait for every
//! cache line. A burst of prefetches would stall the core too, so the lines are listed first, and the
//! multiply-add loop takes one at each turn.

const LINE: usize = 64;

/// A strided range of memory: `rows` rows of `len` bytes. It is never read, so it need not be
/// mapped.
#[derive(Clone, Copy)]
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

    /// Appends an address in each of the region's cache lines to `lines`.
    pub fn list(self, lines: &mut Vec<usize>) {
        let Self { start, stride, rows, len } = self;
        let (rows, len) = if len == stride { (1, rows * len) } else { (rows, len) };
        let per_row = (start % LINE + len).div_ceil(LINE);
        // The inner loop is the longer one, so that it is vectorized.
        let mut axes = [(rows, stride), (per_row, LINE)];
        if per_row < 4 {
            axes.reverse();
        }
        let [(outer, outer_step), (inner, inner_step)] = axes;
        for i in 0..outer {
            // A running sum is vectorized far better than a product of 64-bit integers.
            let mut line = start + i * outer_step;
            lines.extend((0..inner).map(|_| {
                line += inner_step;
                line - inner_step
            }));
        }
    }
}

/// Goes through a list of addresses in a known number of steps. It repeats or skips some if the
/// list has another length.
pub(super) struct Walk<'a> {
    lines: &'a [usize],
    /// The index into `lines`, with 16 bits of fraction.
    position: usize,
    pace: usize,
}

impl<'a> Walk<'a> {
    #[inline(always)]
    pub fn new(lines: &'a [usize], steps: usize) -> Self {
        assert!(!lines.is_empty());
        Self { lines, position: 0, pace: (lines.len() << 16) / steps.max(1) }
    }

    /// Returns the next address.
    ///
    /// # Safety
    /// The walk must have a step left.
    #[inline(always)]
    pub unsafe fn step(&mut self) -> *const u8 {
        // SAFETY: the pace was rounded down, so the position is short of the end until the last step.
        let line = unsafe { *self.lines.get_unchecked(self.position >> 16) };
        self.position += self.pace;
        line as *const u8
    }
}
