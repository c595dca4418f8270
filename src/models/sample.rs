//! Drawing a continuation from a model.

use rand::Rng;
use rand::distr::weighted::WeightedIndex;

use super::Gpt;
use crate::error::require;
use crate::{Error, Result, Tensor, no_grad, random};

impl Gpt {
    /// Draws `count` tokens to follow `prompt`, from the stream that [`seed`](crate::seed) starts.
    ///
    /// Only ids below `vocabulary` are drawn, since a model may have more than its tokenizer. Each
    /// token costs a forward pass over the latest context.
    pub fn sample(
        &self,
        prompt: &[u32],
        count: usize,
        temperature: f64,
        vocabulary: usize,
    ) -> Result<Vec<u32>> {
        require!(!prompt.is_empty(), "sample", "the prompt is empty");
        require!(
            temperature > 0.0,
            "sample",
            "the temperature must be positive, not {temperature}"
        );
        let (model, mut generator) = (self.without_dropout(), random::generator());
        let mut ids: Vec<i64> = prompt.iter().map(|&id| id.into()).collect();
        for _ in 0..count {
            let window = &ids[ids.len().saturating_sub(self.config().context)..];
            let input = Tensor::from_slice(window, &[1, window.len()], self.device())?;
            let last = || model.logits(&model.stream(&input)?.narrow(1, window.len() - 1, 1)?);
            let mut logits = no_grad(last)?.to_vec::<f64>()?;
            logits.truncate(vocabulary);
            let most = logits.iter().copied().fold(f64::MIN, f64::max);
            let weights =
                WeightedIndex::new(logits.iter().map(|x| ((x - most) / temperature).exp()))
                    .map_err(|_| Error::op("sample", "the model's logits are not finite"))?;
            ids.push(generator.sample(weights) as i64);
        }
        Ok(ids[prompt.len()..].iter().map(|&id| id as u32).collect())
    }
}
