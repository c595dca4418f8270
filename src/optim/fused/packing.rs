//! Moments in 8 and 4 bits, as torchao packs them. `kernels/moments.cuh` does the same on a GPU.
//!
//! The flattened moment is cut into blocks. Each block is divided by its largest magnitude, and each
//! value is replaced by its *code*, which is the index of the nearest entry of a table.
//!
//! A parameter's moments are one tensor of bytes, `[blocks, moments, record]`. A *record* is a
//! block's scale as a little-endian FP32, followed by its codes. Of two 4-bit codes, the earlier is
//! in the low half of the byte. A ragged last block is filled with zeros.

use std::sync::OnceLock;

use crate::ranks::shard::{LONG_LEN, LONG_UNIT};
use crate::tensor::round::RoundingStats;
use crate::{Format, MomentBits};

/// The moments of a smaller tensor are not packed.
pub const MIN_PACKED_LEN: usize = 4096;
// A weight is sharded before its recipe is known, so its shards must suit any packing.
const _: () = assert!(MIN_PACKED_LEN >= LONG_LEN && LONG_UNIT.is_multiple_of(MAX_BLOCK));
/// A block's scale is at least this, so that a block of zeros can be divided by it.
const MIN_SCALE: f32 = 1e-12;
const SCALE_BYTES: usize = size_of::<f32>();
const MAX_BLOCK: usize = 256;

/// For the lab, a kernel counts the values that it packs, after their scaling, by their exponent
/// field. This is the last field, and the constants below are the indices of its other results.
const NOT_FINITE: usize = 255;
const FLUSHED: usize = 256;
const LARGEST: usize = 257;
pub const COUNTS: usize = 258;

impl MomentBits {
    pub(in crate::optim) fn bits(self) -> usize {
        match self {
            Self::Eight => 8,
            Self::Four => 4,
        }
    }

    /// The number of values that share a scale.
    pub(in crate::optim) fn block(self) -> usize {
        match self {
            Self::Eight => MAX_BLOCK,
            Self::Four => 128,
        }
    }

    /// The shape of the bytes that hold `count` moments of `len` elements each.
    pub(in crate::optim) fn shape(self, count: usize, len: usize) -> [usize; 3] {
        [len.div_ceil(self.block()), count, SCALE_BYTES + self.block() * self.bits() / 8]
    }

    /// The least magnitude above 0 that moment number `moment` can have, as a fraction of its
    /// block's scale. Moments are numbered from 0.
    pub(crate) fn least(self, moment: usize) -> f32 {
        let entries = Codebook::of(self, moment).entries.iter();
        entries.filter(|&&x| x > 0.0).fold(1.0, |least, &x| x.min(least))
    }
}

/// Returns entry `k` of a table that has a decade for each length of `k` in bits, up to `width`. The
/// decade whose `k` run from n to 2n − 1 holds the midpoints of n equal parts of [0.1, 1], divided
/// by its power of ten. Both terms of the fraction are exact in FP32, so it is correctly rounded.
fn by_decades(k: u32, width: u32) -> f32 {
    match k.checked_ilog2() {
        None => 0.0,
        Some(log) if log == width => 1.0,
        Some(log) => {
            let n = 1 << log;
            (2 * n + 18 * (k - n) + 9) as f32 / (20 * n * 10u32.pow(width - 1 - log)) as f32
        }
    }
}

/// Returns the scale of a block, which is not finite if one of its values is not.
#[inline(always)]
fn scale_of(values: &[f32]) -> f32 {
    // Magnitudes have the order of their bits, in which a NaN is above all others.
    let magnitudes = values.iter().map(|x| x.abs().to_bits());
    f32::from_bits(magnitudes.fold(MIN_SCALE.to_bits(), u32::max))
}

/// The table of one moment, which packs and unpacks its blocks.
pub struct Codebook {
    bits: MomentBits,
    /// The value of each code, in rising order.
    entries: [f32; 256],
    /// For each code, the least value that gets a higher one.
    limits: [f32; 256],
    /// The lowest code among the floats that begin with each 16 bits. No more than one limit falls
    /// among those floats, so one comparison completes the search.
    lowest_codes: Box<[u8; 1 << 16]>,
}

impl Codebook {
    /// Returns the table of moment number `moment`. The first has a sign, and the second has none.
    pub fn of(bits: MomentBits, moment: usize) -> &'static Self {
        static ALL: [[OnceLock<Codebook>; 2]; 2] = [const { [const { OnceLock::new() }; 2] }; 2];
        ALL[bits as usize][moment].get_or_init(|| Self::new(bits, moment == 0))
    }

    fn new(bits: MomentBits, is_signed: bool) -> Self {
        let width = bits.bits() as u32;
        let size = 1 << width;
        let zero = size / 2 - 1;
        let entries = std::array::from_fn(|code| match (is_signed, code as u32) {
            (_, code) if code >= size => f32::INFINITY,
            (true, code) if code < zero => -by_decades(zero - code, width - 1),
            (true, code) => by_decades(code - zero, width - 1),
            // The update divides by the root of the second moment, so this short table has no 0.
            (false, code) if bits == MomentBits::Four => (code + 1) as f32 / 16.0,
            (false, 0) => 0.0,
            (false, code) => by_decades(code + 1, width),
        });
        // A limit is a midpoint rounded up, so that a tie goes to the higher code.
        let limits: [f32; 256] = std::array::from_fn(|code| {
            let above = entries.get(code + 1).map_or(f64::INFINITY, |&x| x.into());
            let midpoint = (f64::from(entries[code]) + above) / 2.0;
            let nearest = midpoint as f32;
            if f64::from(nearest) < midpoint { nearest.next_up() } else { nearest }
        });
        let mut lowest_codes = Box::new([0; 1 << 16]);
        for (high, code) in (0..).zip(lowest_codes.iter_mut()) {
            let least = f32::from_bits(high << 16 | if high >> 15 == 1 { 0xffff } else { 0 });
            *code = limits[..size as usize - 1].partition_point(|&limit| limit <= least) as u8;
        }
        Self { bits, entries, limits, lowest_codes }
    }

    /// Returns the code of the entry that is nearest to `x`, which is from −1 to 1.
    #[inline(always)]
    fn encode(&self, x: f32) -> u8 {
        let lowest = self.lowest_codes[x.to_bits() as usize >> 16];
        lowest + u8::from(x >= self.limits[usize::from(lowest)])
    }

    /// Fills `values` with those that the record of a block stands for.
    #[inline(always)]
    pub fn unpack(&self, record: &[u8], values: &mut [f32]) {
        let (scale, stored) = record.split_first_chunk().expect("a record begins with its scale");
        let scale = f32::from_le_bytes(*scale);
        let mut halves = [0; MAX_BLOCK];
        let codes = match self.bits {
            MomentBits::Eight => stored,
            MomentBits::Four => {
                for (pair, byte) in halves.chunks_exact_mut(2).zip(stored) {
                    pair.copy_from_slice(&[byte & 15, byte >> 4]);
                }
                &halves
            }
        };
        for (value, &code) in values.iter_mut().zip(codes) {
            *value = self.entries[usize::from(code)] * scale;
        }
    }

    /// Writes the record of a block.
    #[inline(always)]
    pub fn pack(&self, values: &[f32], record: &mut [u8]) {
        let scale = scale_of(values);
        let mut scaled = [0.0; MAX_BLOCK];
        scaled.iter_mut().zip(values).for_each(|(out, x)| *out = x / scale);
        let (head, codes) = record.split_at_mut(SCALE_BYTES);
        head.copy_from_slice(&scale.to_le_bytes());
        match self.bits {
            MomentBits::Eight => {
                codes.iter_mut().zip(&scaled).for_each(|(code, &x)| *code = self.encode(x));
            }
            MomentBits::Four => {
                for (byte, pair) in codes.iter_mut().zip(scaled.chunks_exact(2)) {
                    *byte = self.encode(pair[0]) | self.encode(pair[1]) << 4;
                }
            }
        }
    }

    /// Adds to the [`COUNTS`] numbers of `counts` what packing does to a block's `values`.
    pub fn count(&self, values: &[f32], counts: &mut [i32]) {
        let scale = scale_of(values);
        for x in values.iter().map(|x| x / scale).filter(|&x| x != 0.0) {
            let magnitude = x.abs().to_bits() as i32;
            counts[magnitude as usize >> 23] += 1;
            counts[FLUSHED] += i32::from(self.entries[usize::from(self.encode(x))] == 0.0);
            if x.is_finite() {
                counts[LARGEST] = counts[LARGEST].max(magnitude);
            }
        }
    }
}

/// Joins the counts that a kernel made for each chunk of one moment of `len` elements.
pub fn stats<'a>(chunks: impl Iterator<Item = &'a [i32]> + Clone, len: usize) -> RoundingStats {
    let column = |i: usize| chunks.clone().map(move |counts| counts[i] as u32);
    let total = |i| column(i).map(u64::from).sum();
    RoundingStats {
        rounding: Format::FP32.into(),
        len: len as u64,
        histogram: (0..NOT_FINITE).map(total).collect(),
        not_finite: total(NOT_FINITE),
        flushed: total(FLUSHED),
        subnormal: 0,
        overflowed: 0,
        largest: f32::from_bits(column(LARGEST).fold(0, u32::max)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, Tensor};

    const SIZES: [MomentBits; 2] = [MomentBits::Eight, MomentBits::Four];

    #[test]
    fn each_value_takes_the_nearest_entry_and_the_higher_on_a_tie() {
        for table in SIZES.into_iter().flat_map(|bits| [0, 1].map(|i| Codebook::of(bits, i))) {
            let entries = &table.entries[..1 << table.bits.bits()];
            assert!(entries.is_sorted_by(|a, b| a < b) && entries.last() == Some(&1.0));
            let midpoints = entries.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0);
            let around = midpoints.flat_map(|x| [x.next_down(), x, x.next_up()]);
            // The search is right for all floats if it is for both ends of each run that it joins.
            let ends = (0x3000..0x3f80).flat_map(|high| [high << 16, high << 16 | 0xffff]);
            let magnitudes = ends.map(f32::from_bits).chain([0.0, 1.0]);
            for x in magnitudes.flat_map(|x| [x, -x]).chain(around) {
                let distance = |code: &usize| (f64::from(entries[*code]) - f64::from(x)).abs();
                let codes = (0..entries.len()).rev();
                let nearest = codes.min_by(|a, b| distance(a).total_cmp(&distance(b)));
                assert_eq!(Some(table.encode(x).into()), nearest, "{x:e} in {}", table.bits);
            }
        }
    }

    #[test]
    fn normal_values_have_the_errors_of_torchao() {
        crate::seed(1);
        let values = Tensor::randn(&[1024, 1024], Device::Cpu).unwrap().to_vec::<f32>().unwrap();
        for (bits, expected) in SIZES.into_iter().zip([0.0108, 0.148]) {
            let table = Codebook::of(bits, 0);
            let mut record = vec![0; bits.shape(1, 1)[2]];
            let mut rounded = values.clone();
            for block in rounded.chunks_mut(bits.block()) {
                table.pack(block, &mut record);
                table.unpack(&record, block);
            }
            let square = |x: f32| f64::from(x).powi(2);
            let lost: f64 = values.iter().zip(&rounded).map(|(x, y)| square(x - y)).sum();
            let error = (lost / values.iter().copied().map(square).sum::<f64>()).sqrt();
            assert!((error / expected - 1.0).abs() < 0.01, "{bits} has an error of {error}");
        }
    }

    #[test]
    fn a_value_that_is_not_finite_spoils_its_block() {
        for (bits, bad) in SIZES.into_iter().flat_map(|x| [(x, f32::NAN), (x, f32::INFINITY)]) {
            let table = Codebook::of(bits, 0);
            let mut record = vec![0; bits.shape(1, 1)[2]];
            let mut values = [1.0, bad, 0.0];
            table.pack(&values, &mut record);
            table.unpack(&record, &mut values);
            assert!(!values.iter().any(|x| x.is_finite()), "{values:?}");
        }
    }
}
