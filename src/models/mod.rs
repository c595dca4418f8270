//! Language models, which load from and save to Hugging Face folders.
//!
//! ```no_run
//! use halfstep::Device;
//! use halfstep::models::Config;
//!
//! let mut config = Config::read("SmolLM2-135M")?;
//! config.set_dropout(0.1);
//! let model = config.load("SmolLM2-135M", Device::best())?;
//! model.save("copy".as_ref())?;
//! # Ok::<(), halfstep::Error>(())
//! ```

mod builder;
mod config;
mod folder;
mod gpt;
mod gpt_config;
mod llama;
mod llama_config;

use std::path::Path;

pub use config::Config;
pub use gpt::Gpt;
pub use gpt_config::GptConfig;
pub use llama::Llama;
pub use llama_config::LlamaConfig;
use rand::Rng;
use rand::distr::weighted::WeightedIndex;

use crate::error::require;
use crate::memory::Savings;
use crate::nn::Module;
use crate::{Device, Error, Result, Tensor, eval_mode, no_grad, ops, random};

/// A model that predicts each next token. Its parameters have the paths and shapes that
/// `transformers` uses.
pub trait LanguageModel: Module + Send + Sync {
    /// The settings that the model was made with.
    fn config(&self) -> Config;

    /// Sets which blocks recompute their activations, and which offload them.
    fn set_savings(&mut self, savings: Savings);

    /// The residual stream after the last block, `[batch, length, width]`, for `ids` of
    /// `[batch, length]`.
    fn stream(&self, ids: &Tensor) -> Result<Tensor>;

    /// What the output head multiplies: the residual stream after its last norm, and the weight,
    /// `[vocabulary, width]`.
    fn head(&self, stream: &Tensor) -> Result<[Tensor; 2]>;

    /// The logits of each next token, `[…, vocabulary]`, from the residual stream.
    fn logits(&self, stream: &Tensor) -> Result<Tensor> {
        self.head(stream).and_then(|[x, weight]| ops::linear(&x, &weight, None))
    }

    /// The logits of each next token, for `ids` of `[batch, length]`.
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.logits(&self.stream(ids)?)
    }

    /// The mean [cross entropy](ops::cross_entropy) of `targets`, which have the shape of `ids`.
    /// Past about 2²⁴ logits, it takes them a chunk at a time.
    fn loss(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.loss_by(ops::CrossEntropy::new(), ids, targets)
    }

    /// As [`LanguageModel::loss`], with label smoothing or a z-loss.
    fn loss_by(&self, loss: ops::CrossEntropy, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let [x, weight] = self.head(&self.stream(ids)?)?;
        // Each chunk reads and writes the weight's whole gradient, so it must not be short.
        let least = ((1 << 24) / weight.shape()[0].max(1)).max(128);
        let chunk = (ids.len() / 8).min(4096).max(least);
        loss.apply_linear(&x, &weight, targets, chunk.next_multiple_of(128))
    }

    /// Where the parameters live.
    fn device(&self) -> Device {
        self.parameters().first().map_or(Device::Cpu, |parameter| parameter.stored().device())
    }

    /// Writes `config.json` and `model.safetensors`, which `transformers` loads as they are, unless
    /// it cannot express the model.
    fn save(&self, folder: &Path) -> Result<()> {
        folder::write_config(folder, &self.config().to_json())?;
        self.save_weights(&folder.join(folder::WEIGHTS))
    }

    /// Draws `count` tokens to follow `prompt`, from the stream that [`seed`](crate::seed) starts.
    ///
    /// Only ids below `vocabulary` are drawn, since a model may have more than its tokenizer. Each
    /// token costs a forward pass over the latest context.
    fn sample(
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
        let (context, device, mut generator) =
            (self.config().context(), self.device(), random::generator());
        let mut ids: Vec<i64> = prompt.iter().map(|&id| id.into()).collect();
        for _ in 0..count {
            let window = &ids[ids.len().saturating_sub(context)..];
            let input = Tensor::from_slice(window, &[1, window.len()], device)?;
            let last = || self.logits(&self.stream(&input)?.narrow(1, window.len() - 1, 1)?);
            let mut logits = no_grad(|| eval_mode(last))?.to_vec::<f64>()?;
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

/// The length of the rows of `ids`, which must fit in `context`.
fn length(ids: &Tensor, context: usize) -> Result<usize> {
    let fits = ids.rank() == 2 && ids.shape()[1] <= context;
    require!(
        fits,
        "model",
        "ids must be [batch, length] with a length up to {context}, not {ids:?}"
    );
    Ok(ids.shape()[1])
}

/// Passes `x` through each block in turn.
fn through<B: Clone + Send + 'static>(
    blocks: &[B],
    x: Tensor,
    savings: Savings,
    forward: impl Fn(&B, &Tensor) -> Result<Tensor> + Clone + Send + 'static,
) -> Result<Tensor> {
    blocks.iter().enumerate().try_fold(x, |x, (i, block)| {
        let (block, forward) = (block.clone(), forward.clone());
        savings.block(i, &x, move |x| forward(&block, x))
    })
}
