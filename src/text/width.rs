//! Token ids as little-endian bytes, and guessing how many bytes the ids of a bare `.bin` file take.
//!
//! When 32-bit ids are read as u16 they come in pairs, and the second of a pair is nearly always
//! tiny. But the same is true of 16-bit tokens with a separator after each. If a file could be either,
//! its name has to say which it is.

use anyhow::{Result, bail, ensure};

/// Every token id is below this limit.
pub const MAX_IDS: u32 = 1 << 24;

/// Reads little-endian integers of 1, 2 or 4 bytes.
pub fn ids_in(bytes: &[u8], width: usize) -> impl Iterator<Item = u32> {
    // Two of the three chained iterators are empty. This gives each width a loop of its own, which
    // is several times as fast as one loop for all.
    let only = |own: usize| if own == width { bytes } else { &[] };
    let twos = only(2).as_chunks().0.iter().map(|&id| u16::from_le_bytes(id).into());
    let fours = only(4).as_chunks().0.iter().map(|&id| u32::from_le_bytes(id));
    only(1).iter().map(|&id| id.into()).chain(twos).chain(fours)
}

/// In a vocabulary of up to 2²⁰ tokens, the high half of every id is below this.
const TINY: usize = 16;

/// Statistics of the pairs of u16 in a file. Each array is indexed by the half of the pair.
#[derive(Default)]
pub struct Pairs {
    count: usize,
    largest: [u16; 2],
    sums: [u64; 2],
    /// How often each tiny value occurs in each half.
    tiny: [[usize; TINY]; 2],
    /// How often each half is greater than the other.
    greater: [usize; 2],
    /// Whether any even-numbered pair is not zero, and whether any odd-numbered one is. Only the
    /// even ones are used by 64-bit ids.
    is_used: [bool; 2],
}

impl Pairs {
    pub fn add(&mut self, bytes: &[u8]) {
        for &[a, b, c, d] in bytes.as_chunks().0 {
            let [low, high] = [[a, b], [c, d]].map(u16::from_le_bytes);
            // A negative i32, such as a label of -100, is no reason to take the file for u16.
            let pair = [low, if high == u16::MAX { 0 } else { high }];
            self.is_used[self.count % 2] |= pair != [0; 2] && pair != [u16::MAX, 0];
            self.count += 1;
            for (half, value) in pair.into_iter().enumerate() {
                self.largest[half] = self.largest[half].max(value);
                self.sums[half] += u64::from(value);
                self.tiny[half]
                    .get_mut(usize::from(value))
                    .into_iter()
                    .for_each(|count| *count += 1);
                self.greater[half] += usize::from(value > pair[1 - half]);
            }
        }
    }

    fn has_tiny_highs(&self) -> bool {
        let largest = usize::from(self.largest[1]);
        let zeros = self.tiny[1][0];
        largest < 4 || largest < TINY && zeros > 0 || 10 * zeros >= 9 * self.count
    }

    /// Whether the file plainly holds u16, so that the rest of it need not be read.
    pub fn is_settled(&self) -> bool {
        usize::from(self.largest[1]) >= TINY && 2 * self.tiny[1][0] < self.count
    }

    pub fn width(&self) -> Result<usize> {
        if self.count < 4 || !self.has_tiny_highs() {
            return Ok(2);
        }
        ensure!(
            self.is_used != [true, false],
            "its tokens have 64 bits; write them as uint16 or uint32"
        );
        let [lows, highs] = self.greater;
        if self.largest[0] >= 256 && self.sums[0] >= 16 * self.sums[1] && lows >= 9 * highs {
            return Ok(4);
        }
        let is_lopsided = (0..TINY)
            .any(|x| 4 * self.tiny[1][x].saturating_sub(self.tiny[0][x]) >= 3 * self.count);
        if is_lopsided && self.count >= 16 && !self.tiny[0].contains(&self.count) {
            bail!(
                "every second u16 is the same, so its tokens may have 32 bits, or 16 and a separator after each; say which by ending its name in .u32.bin or .u16.bin"
            );
        }
        Ok(2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn width<const N: usize>(ids: impl Iterator<Item = [u8; N]>) -> Option<usize> {
        let mut pairs = Pairs::default();
        pairs.add(&Vec::from_iter(ids.flatten()));
        pairs.width().ok()
    }

    #[test]
    fn a_file_is_read_at_its_width_or_refused() {
        let narrow = |id: fn(u32) -> u32| width((0..4000).map(|i| (id(i) as u16).to_le_bytes()));
        let wide = |len, id: fn(u32) -> u32| width((0..len).map(|i| id(i).to_le_bytes()));
        assert_eq!(narrow(|i| i * 7919 % 50257), Some(2));
        assert_eq!(narrow(|i| i * i / 7 % 4), Some(2));
        assert_eq!(narrow(|i| i % 2), Some(2));
        assert_eq!(narrow(|i| if i == 100 { 50256 } else { i * 7 % 65 }), Some(2));
        // Numbers with commas between them, in GPT-2's tokens and in characters.
        assert_eq!(narrow(|i| if i % 2 == 1 { 11 } else { 352 + i % 90 }), Some(2));
        assert_eq!(narrow(|i| if i % 2 == 1 { 0 } else { 1 + i % 7 }), None);

        assert_eq!(wide(4000, |i| i * 7919 % 128_256), Some(4));
        assert_eq!(wide(4000, |i| i * 7919 % 50257), Some(4));
        assert_eq!(wide(4000, |i| 70_000 + i % 100), Some(4));
        assert_eq!(wide(12, |i| if i == 5 { 70_000 } else { 300 + i }), Some(4));
        assert_eq!(wide(80_000, |i| if i < 70_000 { 0 } else { i }), Some(4));
        assert_eq!(wide(4000, |i| if i % 3 == 0 { -100i32 as u32 } else { i }), Some(4));
        assert_eq!(wide(4000, |i| 65_536 + i % 5), None);
        assert_eq!(width((0..300u64).map(|i| (i % 23).to_le_bytes())), None);
    }
}
