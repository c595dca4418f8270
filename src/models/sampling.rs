//! Choosing each next token.

use crate::Result;
use crate::base::error::require;
use crate::ops::Draw;

/// How to continue a prompt.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    pub(super) max_tokens: usize,
    pub(super) seed: u64,
    pub(super) ends: Vec<u32>,
    temperature: f64,
    top_k: usize,
    top_p: f64,
    vocabulary: usize,
}

impl Sampling {
    /// Draws up to `max_tokens` from the model's own distribution, with the seed 1.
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

    /// Divides the logits by this. At 0 it takes the likeliest token, the first among equals.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Draws from the `top_k` likeliest only.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Of those, keeps the fewest that have this share of the probability.
    pub fn top_p(self, top_p: f64) -> Self {
        Self { top_p, ..self }
    }

    /// Each prompt has a stream of its own that starts from this.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Stops at any of these tokens.
    pub fn ends(self, ends: impl IntoIterator<Item = u32>) -> Self {
        Self { ends: ends.into_iter().collect(), ..self }
    }

    /// Draws only ids below this, for a model that has more than its tokenizer.
    pub fn vocabulary(self, vocabulary: usize) -> Self {
        Self { vocabulary, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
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

    /// These settings, with a uniform number in [0, 1) for one token.
    pub(super) fn draw(&self, chance: f64) -> Draw {
        let &Self { temperature, top_k, top_p, vocabulary, .. } = self;
        Draw { temperature, top_p, chance, top_k: top_k as u64, vocabulary: vocabulary as u64 }
    }
}
