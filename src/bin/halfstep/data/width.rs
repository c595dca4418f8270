//! How many bytes the tokens of a `.bin` file have, where no header says so.
//!
//! Read as u16, 32-bit ids come in pairs, of which the second is nearly always tiny. But so do 16-bit
//! tokens with a separator after each, and where a file may be either, its name has to tell.

use anyhow::{Result, bail, ensure};

/// The high halves of the ids of any vocabulary up to 2²⁰ lie below this.
const TINY: usize = 16;

/// What the pairs of u16 in a file are like. Each array has a figure for their first halves, and one for their second.
#[derive(Default)]
pub struct Pairs {
    count: usize,
    largest: [u16; 2],
    sums: [u64; 2],
    /// How often each tiny value comes.
    tiny: [[usize; TINY]; 2],
    /// How often each half is the greater.
    greater: [usize; 2],
    /// Whether any pair at an even place is not zero, and whether any at an odd place is.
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
        let (largest, zeros) = (usize::from(self.largest[1]), self.tiny[1][0]);
        largest < 4 || largest < TINY && zeros > 0 || 10 * zeros >= 9 * self.count
    }

    /// Whether the rest of the file need not be read, since it is plainly of u16.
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
