//! Choosing each next token.

use rand::Rng;
use rand::distr::weighted::WeightedIndex;

use crate::error::require;
use crate::{Error, Result};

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

    pub(super) fn draw(&self, logits: &[f32], random: &mut impl Rng) -> Result<u32> {
        let logits = &logits[..logits.len().min(self.vocabulary)];
        let broken = || Error::op("generate", "the model's logits are not finite");
        if !logits.iter().all(|x| x.is_finite()) {
            return Err(broken());
        }
        let likelier =
            |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
        let best = (0..logits.len() as u32).min_by(likelier).ok_or_else(broken)?;
        if self.temperature == 0.0 {
            return Ok(best);
        }
        let mut ids: Vec<u32> = (0..logits.len() as u32).collect();
        if self.top_k < ids.len() {
            ids.select_nth_unstable_by(self.top_k, likelier);
            ids.truncate(self.top_k);
            ids.sort_unstable();
        }
        let gap = |id: u32| f64::from(logits[id as usize]) - f64::from(logits[best as usize]);
        let mut drawn: Vec<_> =
            ids.into_iter().map(|id| (id, libm::exp(gap(id) / self.temperature))).collect();
        if self.top_p < 1.0 {
            let (total, mut sum) = (drawn.iter().map(|x| x.1).sum::<f64>(), 0.0);
            // All below this weigh less together than what is cut anyway, so they need no sorting.
            let least = ((1.0 - self.top_p) * total / drawn.len() as f64).min(1.0);
            drawn.retain(|x| x.1 >= least);
            drawn.sort_unstable_by(|a, b| likelier(&a.0, &b.0));
            drawn.retain(|x| {
                let is_needed = sum < self.top_p * total;
                sum += x.1;
                is_needed
            });
        }
        let index = WeightedIndex::new(drawn.iter().map(|x| x.1)).map_err(|_| broken())?;
        Ok(drawn[random.sample(index)].0)
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn each_setting_gives_its_distribution() {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let plain = || Sampling::new(1);
        for (sampling, want) in [
            (plain(), [1.0, 4.0, 2.0, 3.0]),
            (plain().temperature(0.0), [0.0, 1.0, 0.0, 0.0]),
            (plain().temperature(1e-300), [0.0, 1.0, 0.0, 0.0]),
            (plain().temperature(0.5), [1.0, 16.0, 4.0, 9.0]),
            (plain().top_k(3), [0.0, 4.0, 2.0, 3.0]),
            (plain().top_p(0.45), [0.0, 4.0, 0.0, 3.0]),
            (plain().top_k(2).top_p(0.45), [0.0, 1.0, 0.0, 0.0]),
            (plain().vocabulary(2), [1.0, 4.0, 0.0, 0.0]),
        ] {
            let (mut random, mut shares) = (rand_chacha::ChaCha8Rng::seed_from_u64(1), [0.0; 4]);
            (0..10_000).for_each(|_| {
                shares[sampling.draw(&logits, &mut random).unwrap() as usize] += 1e-4
            });
            for (got, weight) in shares.into_iter().zip(want) {
                // Four standard errors.
                let share = weight / want.iter().sum::<f64>();
                assert!(
                    (got - share).abs() <= 0.04 * (share * (1.0 - share)).sqrt() + 1e-9,
                    "{sampling:?}: {shares:?}"
                );
            }
        }
    }
}
