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
mod export;
mod folder;
mod generator;
mod gpt;
mod gpt_config;
mod gptq;
mod holding;
mod llama;
mod llama_config;
mod pass;
mod projection;
mod quantize;
mod replay;
mod sampling;
mod stored;

use std::path::Path;

pub use config::Config;
pub use generator::{Generator, Token};
pub use gpt::Gpt;
pub use gpt_config::GptConfig;
pub use llama::Llama;
pub use llama_config::LlamaConfig;
use pass::{Parts, Pass};
pub use quantize::quantize;
pub use sampling::Sampling;

use crate::base::error::require;
use crate::memory::Savings;
use crate::nn::Module;
use crate::{Device, Result, Tensor, ops};

/// How many of its `rows` the output head takes at a time. Each chunk reads and writes the weight's
/// whole gradient, so it must not be short, but its logits take memory.
fn head_chunk(rows: usize, classes: usize, device: Device) -> usize {
    let rows_with = |logits: usize| logits / classes.max(1);
    let least = rows_with(1 << 24).max(128);
    if device == Device::Cpu {
        return (rows / 8).min(4096).max(least).next_multiple_of(128);
    }
    // A GPU multiplies so fast that the pass over the gradient takes more rows to hide.
    let least = rows_with(1 << 27).min(2048).max(least);
    let most = rows_with(1 << 29).clamp(4096, 8192);
    let chunks = rows.div_ceil((rows / 8).min(most).max(least).next_multiple_of(128));
    rows.div_ceil(chunks.max(1)).max(1).next_multiple_of(128)
}

/// A model that predicts each next token. Its parameters have the paths and shapes that
/// `transformers` uses.
pub trait LanguageModel: Module + Parts + Send + Sync {
    /// The settings that the model was made with.
    fn config(&self) -> Config;

    /// Sets which blocks recompute their activations, and which offload them.
    fn set_savings(&mut self, savings: Savings);

    /// The residual stream after the last block, `[batch, length, width]`, for `ids` of
    /// `[batch, length]`.
    fn stream(&self, ids: &Tensor) -> Result<Tensor> {
        let config = self.config();
        length(ids, config.context())?;
        self.blocks(0..config.layers(), self.embed(ids, &Pass::Plain)?, &Pass::Plain)
    }

    /// The logits of each next token, `[…, vocabulary]`, from the residual stream.
    fn logits(&self, stream: &Tensor) -> Result<Tensor> {
        self.tables()[1].apply(&self.normalised(stream)?, None, &Pass::Plain)
    }

    /// The logits of each next token, for `ids` of `[batch, length]`.
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.logits(&self.stream(ids)?)
    }

    /// The mean [cross entropy](ops::cross_entropy) of `targets`, which have the shape of `ids`.
    /// When the logits are many, it takes them a chunk at a time.
    fn loss(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.loss_by(ops::CrossEntropy::new(), ids, targets)
    }

    /// As [`LanguageModel::loss`], with label smoothing or a z-loss.
    fn loss_by(&self, loss: ops::CrossEntropy, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let (x, weight) = (self.normalised(&self.stream(ids)?)?, self.tables()[1].weight()?);
        let chunk = head_chunk(ids.len(), weight.shape()[0], ids.device());
        loss.apply_linear(&x, &weight, targets, chunk)
    }

    /// Where the parameters live.
    fn device(&self) -> Device {
        self.parameters().first().map_or(Device::Cpu, |parameter| parameter.stored().device())
    }

    /// Writes `config.json` and `model.safetensors`, which `transformers` loads as they are, unless
    /// it cannot express the model. The weights are FP32: unpacked, and with any adapters merged in.
    ///
    /// Matrices that were [frozen](Config::freeze_in) in 16 bits are read again from their folder, so
    /// that they lose no bits. Any that are no longer there are written as they were held.
    fn save(&self, folder: &Path) -> Result<()> {
        export::dense(self, folder)
    }

    /// Writes the [adapters](Config::set_lora) alone, as `peft` loads them onto the model named `base`.
    fn save_adapters(&self, folder: &Path, base: &str) -> Result<()> {
        export::adapters(self, folder, base)
    }

    /// The tokens that follow `prompt`, without the end token. A [`Generator`] streams them, for many prompts.
    fn generate(&self, prompt: &[u32], sampling: &Sampling) -> Result<Vec<u32>> {
        let (mut generator, mut ids) = (Generator::new(self, 1), Vec::new());
        generator.add(prompt, sampling)?;
        while !generator.is_done() {
            let tokens = generator.step()?;
            ids.extend(tokens.iter().filter(|token| !token.is_end).map(|token| token.id));
        }
        Ok(ids)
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
