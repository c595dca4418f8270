//! The seeded random stream of initial weights, dropout masks and stochastic rounding.
//!
//! Each thread has its own stream, which starts at seed 0. Every random op takes the next
//! numbered draw from it, and gives the same values on every device.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

use super::{Context, Tensor};
use crate::Result;
use crate::base::error::require;
use crate::base::random::{RngState, philox};
use crate::device::obstruct_recording;

/// Restarts this thread's random stream from `seed`.
///
/// ```
/// use halfstep::{Device, Tensor};
///
/// let draw = || Tensor::randn(&[4], Device::Cpu)?.to_vec::<f32>();
/// halfstep::seed(7);
/// let first = draw()?;
/// halfstep::seed(7);
/// assert_eq!(draw()?, first);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn seed(seed: u64) {
    used_on_host();
    Context::update_rng(|rng| *rng = RngState { seed, ..RngState::default() });
}

/// Spoils a CUDA graph that is being recorded, since a replay would not repeat what the host does
/// with the stream.
pub(super) fn used_on_host() {
    obstruct_recording("it draws random numbers on the host");
}

impl RngState {
    pub fn current() -> Self {
        Context::read(|context| context.rng)
    }

    /// Runs `body` from this state, and leaves the thread's stream where it was.
    pub fn replay<R>(self, body: impl FnOnce() -> R) -> R {
        Context { rng: self, ..Context::current() }.replay(body)
    }

    /// Moves the thread's stream to this state.
    pub fn resume(self) {
        used_on_host();
        Context::update_rng(|rng| *rng = Self { per_rank: rng.per_rank, ..self });
    }

    /// Moves the thread's stream on by `draws`, and returns the state from before.
    pub fn take(draws: u64) -> Self {
        let before = Self::current();
        Context::update_rng(|rng| rng.offset += draws);
        before
    }
}

/// Takes one draw, as a generator for values that are made on the host.
pub(crate) fn generator() -> ChaCha8Rng {
    used_on_host();
    let rng = RngState::take(1);
    let mut generator = ChaCha8Rng::seed_from_u64(rng.key());
    generator.set_stream(rng.offset);
    generator
}

/// The draw of one stochastic rounding. Element i takes word i mod 4 of block i ÷ 4.
#[repr(C)]
#[derive(Clone, Copy, Default, Hash, Serialize, Deserialize, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct RoundingRng {
    seed: u64,
    draw: u64,
}

impl RoundingRng {
    /// Takes the thread's next rounding draw. Its number is far past that of any dropout mask.
    pub fn take() -> Self {
        Context::update_rng(|rng| {
            rng.roundings += 1;
            Self { seed: rng.key(), draw: (1 << 62) + rng.roundings }
        })
    }

    /// Starts a series of draws that no other draw of this thread reaches. The stream does not move.
    pub fn series() -> Self {
        let rng = RngState::current();
        Self { seed: rng.seed, draw: 1 << 63 | rng.offset << 36 }
    }

    pub fn after(self, draws: u64) -> Self {
        Self { draw: self.draw.wrapping_add(draws), ..self }
    }

    /// Returns numbers in [0, 1) for the elements from `at` on, which is a multiple of 4.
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
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Mask {
    seed: u64,
    draw: u64,
    /// This is [`Context::rng_offset_address`].
    offset: u64,
    /// An element is dropped when its word is below this. 0 turns dropout off.
    pub threshold: u32,
    /// The elements that are kept are multiplied by this.
    scale: f32,
}

impl Mask {
    /// Draws a mask for `x` that drops the share `rate`. At rate 0, and in eval mode, it takes no draw.
    pub fn draw(op: &'static str, rate: f64, x: &Tensor) -> Result<Self> {
        require!((0.0..1.0).contains(&rate), op, "the dropout rate {rate} is not in [0, 1)");
        let context = Context::current();
        let rate = if context.eval_mode { 0.0 } else { rate };
        let rng = RngState::take((rate > 0.0).into());
        if !x.is_cuda() && rate > 0.0 {
            used_on_host();
        }
        Ok(Self {
            seed: rng.key(),
            draw: rng.offset,
            offset: context.rng_offset_address,
            threshold: (rate * 2f64.powi(32)) as u32,
            scale: (1.0 - rate).recip() as f32,
        })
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
