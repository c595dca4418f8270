//! The settings by which each next token is sampled.

use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::Result;
use crate::base::error::require;
use crate::ops::SampleParams;

/// The settings for continuing a prompt: how tokens are sampled, and when to stop.
///
/// ```
/// use halfstep::Device;
/// use halfstep::models::{Gpt, GptConfig, LanguageModel, Sampling};
///
/// let model = Gpt::new(&GptConfig::new(50, 32, 1, 2, 16), Device::Cpu)?;
/// let sampling = Sampling::new(6).temperature(0.8).top_k(20).top_p(0.9).seed(7);
/// let ids = model.generate(&[1, 2], &sampling)?;
/// assert_eq!(ids.len(), 6);
/// assert_eq!(model.generate(&[1, 2], &sampling)?, ids);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    pub(crate) max_tokens: usize,
    seed: u64,
    pub(super) ends: Vec<u32>,
    temperature: f64,
    top_k: usize,
    top_p: f64,
    vocabulary: usize,
}

impl Sampling {
    /// Samples up to `max_tokens` tokens from the model's own distribution, with the seed 1.
    pub fn new(max_tokens: usize) -> Self {
        Self {
            max_tokens,
            seed: 1,
            ends: Vec::new(),
            temperature: 1.0,
            top_k: usize::MAX,
            top_p: 1.0,
            vocabulary: usize::MAX,
        }
    }

    /// Divides the logits by `temperature`. At 0, the likeliest token is always taken, and a tie goes
    /// to the lowest id.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Samples only from the `top_k` likeliest tokens.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Samples only from the fewest likeliest tokens whose probabilities add up to `top_p`. This
    /// applies after [`Sampling::top_k`].
    pub fn top_p(self, top_p: f64) -> Self {
        Self { top_p, ..self }
    }

    /// Sets the seed. Each prompt has a random stream of its own that starts from it.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Stops at any of these tokens.
    pub fn ends(self, ends: impl IntoIterator<Item = u32>) -> Self {
        Self { ends: ends.into_iter().collect(), ..self }
    }

    /// Samples only ids below `vocabulary`, for a model that has more ids than its tokenizer.
    pub fn vocabulary(self, vocabulary: usize) -> Self {
        Self { vocabulary, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let &Self { temperature, top_k, top_p, vocabulary, .. } = self;
        require!(
            temperature >= 0.0 && temperature.is_finite(),
            "generate",
            "the temperature cannot be {temperature}"
        );
        require!(
            top_p > 0.0 && top_p <= 1.0,
            "generate",
            "top-p must be above 0 and at most 1, not {top_p}"
        );
        require!(top_k.min(vocabulary) > 0, "generate", "top-k and the vocabulary cannot be 0");
        Ok(())
    }

    /// Returns the sampling kernel's input for the generated token with this `index`. Its uniform number
    /// in [0, 1) is the top 52 bits of the 64-bit word with that index in the seed's stream.
    pub(super) fn draw(&self, index: usize) -> SampleParams {
        let mut stream = ChaCha8Rng::seed_from_u64(self.seed);
        stream.set_word_pos(2 * index as u128);
        let chance = (stream.next_u64() >> 12) as f64 * f64::EPSILON;
        let &Self { temperature, top_k, top_p, vocabulary, .. } = self;
        SampleParams {
            temperature,
            top_p,
            chance,
            top_k: top_k as u64,
            vocabulary: vocabulary as u64,
        }
    }
}
