//! What a rounding did to a tensor.

use super::{FLUSHED, LARGEST, NOT_FINITE, OVERFLOWED, SUBNORMAL};
use crate::Rounding;

/// The values of a tensor before rounding, counted by what the rounding made of them. If the format
/// has groups, the values are counted after their group's scaling.
#[derive(Clone, Debug)]
pub(crate) struct RoundingStats {
    pub rounding: Rounding,
    pub len: u64,
    /// The finite values other than 0, counted by magnitude. Entry i counts those from 2^(i − 127) to
    /// twice that, and entry 0 also counts all smaller ones.
    pub histogram: Vec<u64>,
    pub not_finite: u64,
    /// The number of values that were not 0 and were rounded to 0.
    pub flushed: u64,
    pub subnormal: u64,
    pub overflowed: u64,
    /// The largest finite magnitude.
    pub largest: f32,
}

impl RoundingStats {
    pub(super) fn new(rounding: Rounding, len: usize, counts: &[i64]) -> Self {
        let [not_finite, flushed, subnormal, overflowed] =
            [NOT_FINITE, FLUSHED, SUBNORMAL, OVERFLOWED].map(|place| counts[place] as u64);
        let histogram = counts[..NOT_FINITE].iter().map(|&count| count as u64).collect();
        let len = len as u64;
        let largest = f32::from_bits(counts[LARGEST] as u32);
        Self { rounding, len, histogram, not_finite, flushed, subnormal, overflowed, largest }
    }

    pub fn add(&mut self, other: &Self) {
        self.histogram.iter_mut().zip(&other.histogram).for_each(|(sum, count)| *sum += count);
        self.len += other.len;
        self.not_finite += other.not_finite;
        self.flushed += other.flushed;
        self.subnormal += other.subnormal;
        self.overflowed += other.overflowed;
        self.largest = self.largest.max(other.largest);
    }

    pub fn nonzero(&self) -> u64 {
        self.histogram.iter().sum::<u64>() + self.not_finite
    }

    /// The format's least magnitude above 0, its least normal one and its greatest, as scaled.
    pub fn range(&self) -> [f32; 3] {
        let params = self.rounding.format.params();
        let is_fitted = self.rounding.scaled && self.rounding.groups().is_none();
        if is_fitted { params.fitted(self.largest) } else { params }.range()
    }
}
