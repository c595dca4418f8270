//! The seeded random stream of initial weights, dropout masks and stochastic rounding.
//!
//! Each thread has its own stream, which starts at seed 0. Every random op takes the next
//! numbered draw from it, and gives the same values on every device.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{Result, scoped};

/// A place in a random stream.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Position {
    seed: u64,
    draw: u64,
    /// Stochastic roundings count apart, so that a recipe changes no mask and no batch.
    roundings: u64,
    /// Whether each rank draws values of its own from here on. A checkpoint leaves that as it is.
    #[serde(skip)]
    is_apart: bool,
}

static RANK: AtomicU64 = AtomicU64::new(0);

pub(crate) fn set_rank(rank: usize) {
    RANK.store(rank as u64, Relaxed);
}

/// The draws of work that a CUDA graph repeats.
#[derive(Default)]
pub(crate) struct Draws {
    /// The device address of a number that its kernels add to their draws.
    offset: u64,
    first: Position,
    count: u64,
    /// Whether it also used the stream in a way that the graph would not repeat.
    pub on_host: bool,
}

thread_local! {
    static POSITION: RefCell<Position> = RefCell::default();
    static DRAWS: RefCell<Draws> = RefCell::default();
}

impl Draws {
    pub fn of<R>(offset: u64, work: impl FnOnce() -> R) -> (R, Self) {
        let first = Position::current();
        let (result, draws) = scoped::with(&DRAWS, Self { offset, first, ..Self::default() }, work);
        (result, Self { count: Position::current().draw.wrapping_sub(first.draw), ..draws })
    }

    /// The seed reaches kernels by value.
    pub fn can_repeat(&self) -> bool {
        self.count == 0 || self.first.seed == Position::current().seed
    }

    /// Takes as many draws again, and gives the offset from the first ones.
    pub fn repeat(&self) -> u64 {
        let before = POSITION.with(|all| all.replace_with(|now| now.after(self.count)));
        before.draw.wrapping_sub(self.first.draw)
    }

    fn note_host() {
        DRAWS.with_borrow_mut(|draws| draws.on_host = true);
    }
}

/// Restarts this thread's random stream from `seed`.
pub fn seed(seed: u64) {
    Draws::note_host();
    POSITION.set(Position { seed, ..Position::default() });
}

impl Position {
    pub fn current() -> Self {
        POSITION.with_borrow(|position| *position)
    }

    /// Runs `body` from this place, and leaves the thread's stream where it was.
    pub fn replay<R>(self, body: impl FnOnce() -> R) -> R {
        scoped::with(&POSITION, self, body).0
    }

    /// Moves the thread's stream here.
    pub fn resume(self) {
        Draws::note_host();
        POSITION.set(Self { is_apart: Self::current().is_apart, ..self });
    }

    /// Until the next [`seed`], this thread draws other values on each rank. Rank 0 keeps those of a single process.
    pub fn set_apart() {
        POSITION.with_borrow_mut(|position| position.is_apart = true);
    }

    fn key(self) -> u64 {
        let rank = if self.is_apart { RANK.load(Relaxed) } else { 0 };
        self.seed ^ rank.wrapping_mul(0x9E37_79B9_7F4A_7C15)
    }

    /// The start of another stream, which follows from this one's seed, the rank and `number` alone.
    pub fn branch(self, number: u64) -> Self {
        let [low, high, ..] = philox(Self { is_apart: true, ..self }.key(), u64::MAX, number);
        Self { seed: u64::from(high) << 32 | u64::from(low), ..Self::default() }
    }

    fn after(self, draws: u64) -> Self {
        Self { draw: self.draw + draws, ..self }
    }

    fn take() -> Self {
        POSITION.with(|position| position.replace_with(|now| now.after(1)))
    }
}

/// A generator for values made on the host, which takes one draw.
pub(crate) fn generator() -> ChaCha8Rng {
    Draws::note_host();
    let position = Position::take();
    let mut generator = ChaCha8Rng::seed_from_u64(position.key());
    generator.set_stream(position.draw);
    generator
}

/// The four words at position `block` of a draw, by Philox4x32-10. `kernels/philox.cuh` mirrors it.
#[inline(always)]
fn philox(seed: u64, draw: u64, block: u64) -> [u32; 4] {
    let halves = |x: u64| (x as u32, (x >> 32) as u32);
    let ((mut a, mut b), (mut c, mut d)) = (halves(block), halves(draw));
    let (mut key0, mut key1) = halves(seed);
    for _ in 0..10 {
        let (low0, high0) = halves(0xD251_1F53 * u64::from(a));
        let (low1, high1) = halves(0xCD9E_8D57 * u64::from(c));
        (a, b, c, d) = (high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0);
        (key0, key1) = (key0.wrapping_add(0x9E37_79B9), key1.wrapping_add(0xBB67_AE85));
    }
    [a, b, c, d]
}

/// The draw of one stochastic rounding. Element i takes word i mod 4 of block i ÷ 4.
#[repr(C)]
#[derive(Clone, Copy, Default, Hash, Serialize, Deserialize, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Dice {
    seed: u64,
    draw: u64,
}

impl Dice {
    /// The thread's next. Its draws are far past any mask's.
    pub fn take() -> Self {
        Draws::note_host();
        POSITION.with_borrow_mut(|position| {
            position.roundings += 1;
            Self { seed: position.key(), draw: (1 << 62) + position.roundings }
        })
    }

    /// The first of a series that no other draw of this thread reaches. It takes none.
    pub fn series() -> Self {
        let Position { seed, draw, .. } = Position::current();
        Self { seed, draw: 1 << 63 | draw << 36 }
    }

    pub fn after(self, draws: u64) -> Self {
        Self { draw: self.draw.wrapping_add(draws), ..self }
    }

    /// Numbers in [0, 1) for the elements from `at` on, which is a multiple of 4.
    #[inline(always)]
    pub fn chances(&self, at: usize) -> [f32; 32] {
        let mut words = [[0; 8]; 4];
        for i in 0..8 {
            for (row, word) in
                words.iter_mut().zip(philox(self.seed, self.draw, (at / 4 + i) as u64))
            {
                row[i] = word;
            }
        }
        std::array::from_fn(|i| (words[i % 4][i / 4] >> 8) as f32 / (1 << 24) as f32)
    }
}

/// One draw of a dropout mask. `kernels/philox.cuh` mirrors it.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Mask {
    seed: u64,
    draw: u64,
    /// As in [`Draws`], or 0.
    offset: u64,
    /// An element is dropped when its word is below this. 0 turns dropout off.
    pub threshold: u32,
    /// What kept elements are multiplied by.
    scale: f32,
}

impl Mask {
    /// A mask that drops the share `rate`. At rate 0, and outside training, it takes no draw.
    pub fn draw(op: &'static str, rate: f64, training: bool, on_host: bool) -> Result<Self> {
        require!((0.0..1.0).contains(&rate), op, "the dropout rate {rate} is not in [0, 1)");
        let rate = if training { rate } else { 0.0 };
        let position = if rate > 0.0 { Position::take() } else { Position::current() };
        let (seed, draw) = (position.key(), position.draw);
        let (threshold, scale) = ((rate * 2f64.powi(32)) as u32, (1.0 - rate).recip() as f32);
        if on_host && rate > 0.0 {
            Draws::note_host();
        }
        Ok(Self { seed, draw, offset: DRAWS.with_borrow(|draws| draws.offset), threshold, scale })
    }

    /// `[word][i]` is the factor, 0 or the scale, that `word` of block `first + i·stride` gives.
    /// Eight blocks go side by side, so that the rounds compile to vector instructions.
    #[inline(always)]
    pub fn factors(&self, first: u64, stride: u64) -> [[f32; 8]; 4] {
        let mut factors = [[0.0; 8]; 4];
        for i in 0..8 {
            let words = philox(self.seed, self.draw, first + i as u64 * stride);
            for (row, word) in factors.iter_mut().zip(words) {
                row[i] = if word < self.threshold { 0.0 } else { self.scale };
            }
        }
        factors
    }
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
