//! The state of the random stream, and the counter-based generator behind it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

/// A position in a random stream. Checkpoints store it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct RngState {
    pub seed: u64,
    /// The number of the next draw. Each random op takes one draw, whatever its size.
    #[serde(rename = "draw")]
    pub offset: u64,
    /// The number of stochastic roundings so far. They have their own counter so that the choice
    /// of a recipe changes no dropout mask and no batch.
    pub roundings: u64,
    /// Whether each rank draws values of its own. Resuming from a checkpoint does not change this.
    #[serde(skip)]
    pub per_rank: bool,
}

static RANK: AtomicU64 = AtomicU64::new(0);

/// Tells the random stream which rank this process is.
pub(crate) fn set_rank(rank: usize) {
    RANK.store(rank as u64, Relaxed);
}

impl RngState {
    /// The key for [`philox`]. Rank 0 always has the key that a single process would have.
    pub fn key(self) -> u64 {
        let rank = if self.per_rank { RANK.load(Relaxed) } else { 0 };
        self.seed ^ rank.wrapping_mul(0x9E37_79B9_7F4A_7C15)
    }

    /// The number of draws, and of stochastic roundings, that were taken since `earlier`.
    pub fn since(self, earlier: Self) -> [u64; 2] {
        [self.offset.wrapping_sub(earlier.offset), self.roundings.wrapping_sub(earlier.roundings)]
    }

    /// Starts an independent stream, which depends only on this one's seed, the rank and `number`.
    pub fn branch(self, number: u64) -> Self {
        let [low, high, ..] = philox(Self { per_rank: true, ..self }.key(), u64::MAX, number);
        Self { seed: u64::from(high) << 32 | u64::from(low), ..Self::default() }
    }
}

/// Computes the four random words at position `block` of a draw, with the generator Philox4x32-10.
/// `kernels/philox.cuh` computes the same words on a GPU.
#[inline(always)]
pub(crate) fn philox(seed: u64, draw: u64, block: u64) -> [u32; 4] {
    let halves = |x: u64| (x as u32, (x >> 32) as u32);
    let (mut a, mut b) = halves(block);
    let (mut c, mut d) = halves(draw);
    let (mut key0, mut key1) = halves(seed);
    for _ in 0..10 {
        let (low0, high0) = halves(0xD251_1F53 * u64::from(a));
        let (low1, high1) = halves(0xCD9E_8D57 * u64::from(c));
        a = high1 ^ b ^ key0;
        b = low1;
        c = high0 ^ d ^ key1;
        d = low0;
        key0 = key0.wrapping_add(0x9E37_79B9);
        key1 = key1.wrapping_add(0xBB67_AE85);
    }
    [a, b, c, d]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn philox_gives_the_published_test_vectors() {
        assert_eq!(philox(0, 0, 0), [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]);
        assert_eq!(philox(!0, !0, !0), [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]);
    }
}
