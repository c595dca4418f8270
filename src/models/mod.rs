//! Language models. They load from and save to Hugging Face folders, take LoRA adapters, generate
//! text with a KV cache, and can be quantized.
//!
//! [`Gpt`] and [`Llama`] are built in, and [`Config`] also loads Mistral, Qwen, SmolLM3 and Gemma. A model of your own gets all of this by implementing
//! [`LanguageModel`].
//!
//! ```no_run
//! use halfstep::Device;
//! use halfstep::models::Config;
//!
//! let mut config = Config::read("SmolLM2-135M")?;
//! config.set_dropout(0.1);
//! let model = config.load("SmolLM2-135M", Device::best())?;
//! model.save("copy")?;
//! # Ok::<(), halfstep::Error>(())
//! ```

pub(crate) mod decoder;
mod families;
mod generate;
pub(crate) mod hf;
mod inherent;
pub(crate) mod quantize;

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;

pub use decoder::builder::Builder;
pub use decoder::mode::ForwardMode;
pub use decoder::padding::Padding;
pub use decoder::projection::Projection;
pub use decoder::rope::Rope;
pub use families::Config;
pub use families::custom::CustomConfig;
pub use families::gpt2::GptConfig;
pub use families::llama::LlamaConfig;
pub use families::model::{Gpt, Llama};
pub use generate::{Generator, Sampling, Token};
pub use hf::files::{weight_files, weights_checksum};
pub use quantize::quantize;

use crate::base::error::require;
use crate::memory::Savings;
use crate::nn::Module;
use crate::{DType, Device, Parameter, Result, Tensor, ops};

/// Chooses how many of its `rows` the output head takes at a time. A chunk must not be too short, since
/// each one reads and writes the weight's whole gradient, nor too long, since its logits take memory.
fn head_chunk(rows: usize, classes: usize, device: Device) -> usize {
    let rows_with = |logits: usize| logits / classes.max(1);
    let least = rows_with(1 << 24).max(128);
    if device == Device::Cpu {
        return (rows / 8).min(4096).max(least).next_multiple_of(128);
    }
    // A GPU multiplies so fast that it needs more rows to hide the pass over the gradient.
    let least = rows_with(1 << 27).min(2048).max(least);
    let most = rows_with(1 << 29).clamp(4096, 8192);
    let chunks = rows.div_ceil((rows / 8).min(most).max(least).next_multiple_of(128));
    rows.div_ceil(chunks.max(1)).max(1).next_multiple_of(128)
}

/// A model that predicts each next token. The parameters of a built-in one have the paths and shapes
/// that `transformers` uses.
///
/// To write your own, make its layers with [`Config::build`], and implement the required methods, which
/// describe the model's parts. The guide `docs/published.md` has a whole example. Such a model must keep
/// two rules, so that generating with a cache, and a padded or packed batch, compute what a full pass does:
///
/// - Tokens affect each other only through [`ForwardMode::attend`] or [`ForwardMode::attend_within`].
/// - Positions come only from [`ForwardMode::rotary`] or [`ForwardMode::position_embeddings`].
pub trait LanguageModel: Module + Send + Sync {
    /// Returns the settings that the model was made with.
    fn config(&self) -> Config;

    /// Returns the token embedding, which [`Builder::table`] made.
    fn embedding(&self) -> &Projection;

    /// Returns the output head, which [`Builder::table`] made. In a tied model, this is the embedding.
    fn head(&self) -> &Projection;

    /// Returns every linear layer of the block with this index.
    fn projections(&self, block: usize) -> Vec<&Projection>;

    /// Returns the residual stream before the first block, for `ids` of `[batch, length]`.
    fn embed(&self, ids: &Tensor, mode: &ForwardMode) -> Result<Tensor>;

    /// Takes the residual stream `x` through the blocks with these `indices`, in order.
    fn run_blocks(&self, indices: Range<usize>, x: Tensor, mode: &ForwardMode) -> Result<Tensor>;

    /// Applies the norm that comes between the last block and the head.
    fn final_norm(&self, stream: &Tensor) -> Result<Tensor>;

    /// Returns the settings of the model's rotary embeddings, if it has them. By default it has none.
    fn rope(&self) -> Option<Rope> {
        None
    }

    /// Returns the cap c by which each logit x becomes c·tanh(x/c), if there is one. By default there is none.
    fn logit_cap(&self) -> Option<f64> {
        None
    }

    /// Sets which blocks recompute their activations, and which offload them. By default it does
    /// nothing. A model that supports this runs each block of a full pass through [`Savings::block`].
    fn set_savings(&mut self, _savings: Savings) {}

    /// Returns the residual stream after the last block, `[batch, length, width]`, for `ids` of
    /// `[batch, length]`.
    fn stream(&self, ids: &Tensor) -> Result<Tensor> {
        let config = self.config();
        check_ids(ids, config.context())?;
        self.run_blocks(
            0..config.layers(),
            self.embed(ids, &ForwardMode::Full)?,
            &ForwardMode::Full,
        )
    }

    /// Returns the logits of each next token, `[…, vocabulary]`, from the residual stream.
    fn logits(&self, stream: &Tensor) -> Result<Tensor> {
        let logits = self.head().forward(&self.final_norm(stream)?, None, &ForwardMode::Full)?;
        capped(logits, self.logit_cap())
    }

    /// Returns the logits of each next token, for `ids` of `[batch, length]`.
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.logits(&self.stream(ids)?)
    }

    /// Returns the mean [cross entropy](ops::cross_entropy) of `targets`, which have the shape of `ids`.
    /// If there are many logits, they are computed a chunk at a time and never all held at once.
    fn loss(&self, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.loss_by(ops::CrossEntropy::new(), ids, targets)
    }

    /// Computes the [loss](LanguageModel::loss) with other settings, such as label smoothing or a z-loss.
    fn loss_by(&self, loss: ops::CrossEntropy, ids: &Tensor, targets: &Tensor) -> Result<Tensor> {
        loss_of(self, loss, &self.stream(ids)?, targets)
    }

    /// Returns the [stream](LanguageModel::stream) of a padded batch. `mask` has the shape of `ids`, with
    /// the integer 1 at real tokens and 0 at padding, which may be on either side. Each real token gets
    /// what it would in its sequence alone. The values at padding mean nothing.
    fn stream_padded(&self, ids: &Tensor, mask: &Tensor) -> Result<Tensor> {
        padded_stream(self, ids, mask).map(|(stream, _)| stream)
    }

    /// Returns the logits of a [padded batch](LanguageModel::stream_padded).
    ///
    /// ```
    /// use halfstep::models::{Gpt, GptConfig, LanguageModel};
    /// use halfstep::{Device, Tensor};
    ///
    /// let model = Gpt::new(&GptConfig::new(50, 32, 2, 2, 16), Device::Cpu)?;
    /// let ids = Tensor::from_slice(&[0i64, 7, 8], &[1, 3], Device::Cpu)?;
    /// let logits = model.forward_padded(&ids, &ids.ne(0)?)?.narrow(1, 1, 2)?;
    /// let alone = model.forward(&ids.narrow(1, 1, 2)?)?;
    /// assert!((logits - alone)?.abs()?.max(..)?.item()? < 1e-5);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    fn forward_padded(&self, ids: &Tensor, mask: &Tensor) -> Result<Tensor> {
        self.logits(&self.stream_padded(ids, mask)?)
    }

    /// Returns the [loss](LanguageModel::loss) of a [padded batch](LanguageModel::stream_padded). It ignores
    /// the targets where `mask` is 0. Make the target of a sequence's last token negative if none follows it.
    fn loss_padded(&self, ids: &Tensor, mask: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.loss_padded_by(ops::CrossEntropy::new(), ids, mask, targets)
    }

    /// Computes the [loss of a padded batch](LanguageModel::loss_padded) with other settings.
    fn loss_padded_by(
        &self,
        loss: ops::CrossEntropy,
        ids: &Tensor,
        mask: &Tensor,
        targets: &Tensor,
    ) -> Result<Tensor> {
        let (stream, padding) = padded_stream(self, ids, mask)?;
        loss_of(self, loss, &stream, &padding.ignore_in(targets, self.config().vocabulary())?)
    }

    /// Returns the [stream](LanguageModel::stream) of a packed batch, whose rows hold sequences end to end.
    /// `positions` has the shape of `ids`, with each token's place in its own sequence. Each sequence gets
    /// what it would alone, at the cost that it has alone. A row may be longer than the model's context,
    /// as long as no sequence is.
    ///
    /// ```
    /// use halfstep::models::{Gpt, GptConfig, LanguageModel};
    /// use halfstep::{Device, Tensor};
    ///
    /// let model = Gpt::new(&GptConfig::new(50, 32, 2, 2, 16), Device::Cpu)?;
    /// let ids = Tensor::from_slice(&[4i64, 5, 6, 7, 8], &[1, 5], Device::Cpu)?;
    /// let positions = Tensor::from_slice(&[0i64, 1, 2, 0, 1], &[1, 5], Device::Cpu)?;
    /// let second = model.stream_packed(&ids, &positions)?.narrow(1, 3, 2)?;
    /// let alone = model.stream(&ids.narrow(1, 3, 2)?)?;
    /// assert!((second - alone)?.abs()?.max(..)?.item()? < 1e-5);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    fn stream_packed(&self, ids: &Tensor, positions: &Tensor) -> Result<Tensor> {
        stream_with(self, ids, &Padding::packed(positions, ids, self.config().context())?)
    }

    /// Returns the [loss](LanguageModel::loss) of a [packed batch](LanguageModel::stream_packed). Make the
    /// target of a sequence's last token negative if none follows it.
    fn loss_packed(&self, ids: &Tensor, positions: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.loss_packed_by(ops::CrossEntropy::new(), ids, positions, targets)
    }

    /// Computes the [loss of a packed batch](LanguageModel::loss_packed) with other settings.
    fn loss_packed_by(
        &self,
        loss: ops::CrossEntropy,
        ids: &Tensor,
        positions: &Tensor,
        targets: &Tensor,
    ) -> Result<Tensor> {
        loss_of(self, loss, &self.stream_packed(ids, positions)?, targets)
    }

    /// Returns a clone of a built-in model, so that one in a box can be [copied](Module::deep_copy).
    #[doc(hidden)]
    fn boxed_clone(&self) -> Option<Box<dyn LanguageModel>> {
        None
    }

    /// Returns the device that holds the parameters.
    fn device(&self) -> Device {
        self.parameters().first().map_or(Device::Cpu, |parameter| parameter.stored().device())
    }

    /// Splits the parameters into the matrices of the blocks' linear layers, which are for
    /// [`Muon`](crate::optim::Muon), and all others. Adapters, routers and experts are among the first.
    fn partition_parameters(&self) -> (Vec<Parameter>, Vec<Parameter>) {
        let layers = (0..self.config().layers()).flat_map(|block| self.projections(block));
        let in_layers: HashSet<_> = layers.flat_map(Module::parameters).map(|x| x.id()).collect();
        let is_matrix = |x: &Parameter| in_layers.contains(&x.id()) && x.stored().rank() >= 2;
        self.parameters().into_iter().partition(is_matrix)
    }

    /// Writes `config.json` and `model.safetensors`, which `transformers` loads as they are if it can
    /// express the model. The weights are FP32, unpacked, and with any adapters merged in.
    ///
    /// Weights of over 5 GB are written [in shards](weight_files) with an index. So are those of a
    /// [sharded](crate::nn::shard_weights) model, which all ranks must save together.
    ///
    /// Matrices that were [frozen](Config::freeze_in) in 16 bits are read again from their folder, so
    /// that they lose no bits. A matrix that is no longer there is written as it was held.
    fn save(&self, folder: &Path) -> Result<()> {
        self.save_as(folder, DType::F32)
    }

    /// [Saves](LanguageModel::save) the model with its weights in F32, BF16 or F16. If a weight is too
    /// large for F16, it fails and writes nothing.
    fn save_as(&self, folder: &Path, dtype: DType) -> Result<()> {
        hf::export::save(self, folder, dtype)
    }

    /// Writes only the [adapters](Config::set_lora), for `peft` to load onto the model named `base`.
    /// That is a folder, best by its absolute path, or an id on the hub with any `@REVISION`.
    fn save_adapters(&self, folder: &Path, base: &str) -> Result<()> {
        hf::export::save_adapters(self, folder, base)
    }

    /// Returns the tokens that follow `prompt`, without the end token. To stream tokens, or to continue
    /// many prompts at once, use a [`Generator`].
    fn generate(&self, prompt: &[u32], sampling: &Sampling) -> Result<Vec<u32>> {
        let mut generator = Generator::new(self, 1);
        let mut ids = Vec::new();
        generator.add(prompt, sampling)?;
        while !generator.is_done() {
            let tokens = generator.step()?;
            ids.extend(tokens.iter().filter(|token| !token.is_end).map(|token| token.id));
        }
        Ok(ids)
    }
}

/// Takes a padded batch through all of a model's blocks.
fn padded_stream(
    model: &(impl LanguageModel + ?Sized),
    ids: &Tensor,
    mask: &Tensor,
) -> Result<(Tensor, Padding)> {
    check_ids(ids, model.config().context())?;
    let padding = Padding::new(mask, ids)?;
    Ok((stream_with(model, ids, &padding)?, padding))
}

/// Takes a batch whose sequences lie as `padding` says through all of a model's blocks.
fn stream_with(
    model: &(impl LanguageModel + ?Sized),
    ids: &Tensor,
    padding: &Padding,
) -> Result<Tensor> {
    let mode = &ForwardMode::Padded(padding);
    model.run_blocks(0..model.config().layers(), model.embed(ids, mode)?, mode)
}

/// Computes the loss of the residual stream after a model's last block.
fn loss_of(
    model: &(impl LanguageModel + ?Sized),
    loss: ops::CrossEntropy,
    stream: &Tensor,
    targets: &Tensor,
) -> Result<Tensor> {
    if model.logit_cap().is_some() {
        return loss.class_axis(-1).apply(&model.logits(stream)?, targets);
    }
    let x = model.final_norm(stream)?;
    let weight = model.head().weight()?;
    let rows = x.shape().iter().rev().skip(1).product();
    loss.apply_linear(&x, &weight, targets, head_chunk(rows, weight.shape()[0], x.device()))
}

/// Computes the loss at some `places` of a residual stream of `[1, length, width]`. The other places
/// never reach the head, which is much of a small model's work.
#[cfg(feature = "text")]
pub(crate) fn loss_at(
    model: &dyn LanguageModel,
    loss: ops::CrossEntropy,
    stream: &Tensor,
    places: &Tensor,
    targets: &Tensor,
) -> Result<Tensor> {
    let stream = stream.squeeze(0)?.index_select(0, places)?;
    if model.logit_cap().is_some() {
        return loss_of(model, loss, &stream, targets);
    }
    // The chunk does not depend on the number of places, so fewer of them never take more memory.
    let weight = model.head().weight()?;
    let chunk = head_chunk(4096, weight.shape()[0], stream.device());
    loss.apply_in_chunks(&model.final_norm(&stream)?, &weight, targets, chunk, 0)
}

/// Applies a model's [cap](LanguageModel::logit_cap) to its logits, in FP32 or wider.
fn capped(logits: Tensor, cap: Option<f64>) -> Result<Tensor> {
    let Some(cap) = cap else { return Ok(logits) };
    (logits.to_dtype(logits.dtype().wide())? / cap)?.tanh()? * cap
}

/// Fails unless `ids` is `[batch, length]` and fits in `context`.
fn check_ids(ids: &Tensor, context: usize) -> Result<()> {
    let fits = ids.rank() == 2 && ids.shape()[1] <= context;
    require!(
        fits,
        "model",
        "ids must be [batch, length] with a length up to {context}, not {ids:?}"
    );
    Ok(())
}
