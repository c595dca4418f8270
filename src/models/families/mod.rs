//! The model families, and [`Config`], which holds the settings of any of them.
//!
//! A family is one file. It reads and writes its `config.json`, checks its settings, and describes
//! its layers and their names as a [`DecoderSpec`]. A relative of Llama says only how it differs, as a
//! [`Family`]. No code outside this folder depends on the family.

mod adapters;
pub mod custom;
mod gemma3;
pub mod gpt2;
pub mod llama;
mod mistral;
pub mod model;
mod qwen;
mod qwen3_moe;
mod relatives;
mod rope_keys;
mod smollm3;

use std::path::Path;

use custom::CustomConfig;
use gpt2::GptConfig;
use llama::LlamaConfig;
use relatives::Family;
use serde_json::{Value, json};

use super::decoder::spec::DecoderSpec;
use super::hf::format::WeightFormat;
use super::hf::json::Json;
use super::hf::storage::Storage;
use crate::{Error, Precision, Result};

/// The limit on any one size, which keeps products of sizes from overflowing.
const MAX_SIZE: usize = 1 << 24;
/// The limit on the number of blocks, since even a dry run takes time for each.
const MAX_LAYERS: usize = 10_000;

/// The families whose settings are a [`LlamaConfig`].
static FAMILIES: &[&Family] = &[
    &llama::LLAMA,
    &mistral::MISTRAL,
    &qwen::QWEN2,
    &qwen::QWEN3,
    &qwen3_moe::QWEN3_MOE,
    &smollm3::SMOLLM3,
    &gemma3::GEMMA3,
];

fn family_named(model_type: &str) -> Result<&'static Family> {
    FAMILIES.iter().copied().find(|family| family.model_type == model_type).ok_or_else(|| {
        let names = Vec::from_iter(FAMILIES.iter().map(|family| family.model_type)).join(", ");
        Error::Setting(format!("model_type {model_type:?} is not one of gpt2, {names}"))
    })
}

/// The settings of a model of any family. They also say how the model holds its weights: frozen,
/// quantized, or with LoRA adapters.
///
/// ```
/// use halfstep::Device;
/// use halfstep::models::{Config, LlamaConfig};
///
/// let config = Config::Llama(LlamaConfig::new(50, 32, 2, 2, 16));
/// assert_eq!(config.to_json()["model_type"], "llama");
/// assert_eq!(config.create(Device::Cpu)?.config().layers(), 2);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Config {
    /// The settings of a [`Gpt`](super::Gpt).
    Gpt(GptConfig),
    /// The settings of a [`Llama`](super::Llama), or of a relative such as Qwen or Gemma.
    /// [`Config::model_type`] tells which.
    Llama(LlamaConfig),
    /// The sizes of a model of your own.
    Custom(CustomConfig),
}

/// The private part of every family's settings.
#[derive(Clone, Debug, Default, PartialEq)]
struct Extras {
    /// The `config.json` that was read. The keys that halfstep does not use are saved again unchanged.
    json: Json,
    /// Whether the dropout rates in `json` are still in force, since no other rate was set.
    keeps_file_dropout: bool,
    format: WeightFormat,
    storage: Storage,
}

impl Extras {
    /// The extras of a new model. Its token ids are null, since `transformers` would otherwise assume
    /// those of a published tokenizer.
    fn new() -> Self {
        let keys = ["bos_token_id", "eos_token_id"].map(|key| (key.into(), Value::Null));
        Self { json: Json(keys.into_iter().collect()), ..Self::default() }
    }

    /// The extras of a model that was read from `json`.
    fn from_file(json: Json) -> Self {
        Self { json, keeps_file_dropout: true, ..Self::default() }
    }

    /// Whether the file's rates apply to a config whose own `dropout` field has this value.
    fn uses_file_dropout(&self, dropout: f64) -> bool {
        self.keeps_file_dropout && dropout == 0.0
    }
}

/// Evaluates an expression that reads the same for every family's settings. An expression after
/// `Custom(…) =>` replaces it for a user's model.
macro_rules! for_any {
    ($any:expr, $config:ident => $body:expr) => {
        for_any!($any, $config => $body, Custom($config) => $body)
    };
    ($any:expr, $config:ident => $body:expr, Custom($custom:pat) => $other:expr) => {
        match $any {
            Config::Gpt($config) => $body,
            Config::Llama($config) => $body,
            Config::Custom($custom) => $other,
        }
    };
}

impl Config {
    /// Reads and checks the keys of the `config.json` of `folder`.
    pub(super) fn from_json(mut json: Json, folder: &Path) -> Result<Self> {
        json.require("is_causal", json!(true))?;
        json.require("pruned_heads", json!({}))?;
        json.require("per_layer_config", json!({}))?;
        let storage = Storage { folder: Some(folder.into()), ..Storage::take_from(&mut json)? };
        let format = WeightFormat::take_from(&mut json)?;
        let mut config = match json.get("model_type", String::from("gpt2"))?.as_str() {
            "gpt2" | gpt2::OWN_TYPE => Self::Gpt(GptConfig::from_json(json)?),
            "halfstep_custom" => Self::Custom(
                serde_json::from_value(json.0.into())
                    .map_err(|error| Error::Setting(error.to_string()))?,
            ),
            other => Self::Llama(LlamaConfig::from_json(family_named(other)?, json)?),
        };
        *config.format_mut() = format;
        for_any!(&mut config, config => config.extras.storage = storage);
        config.check().map(|()| config)
    }

    /// Describes the layers of a built-in family.
    pub(crate) fn spec(&self) -> Result<DecoderSpec> {
        let reason = "a custom model can only be made by Config::build, from its own folder";
        match self {
            Self::Gpt(config) => Ok(config.spec()),
            Self::Llama(config) => config.spec(),
            Self::Custom(_) => Err(Error::Setting(reason.into())),
        }
    }

    /// The shape of the KV cache, as [`KvCache::new`](crate::ops::KvCache::new) takes it.
    pub(crate) fn cache_shape(&self) -> [usize; 3] {
        match self {
            Self::Gpt(config) => [config.layers, config.heads, config.width / config.heads],
            Self::Llama(config) => [config.layers, config.shared_heads, config.head_size],
            Self::Custom(config) => [config.layers, config.shared_heads, config.head_size],
        }
    }

    pub(super) fn storage(&self) -> &Storage {
        for_any!(self, config => &config.extras.storage)
    }

    pub(crate) fn format(&self) -> &WeightFormat {
        for_any!(self, config => &config.extras.format)
    }

    pub(crate) fn format_mut(&mut self) -> &mut WeightFormat {
        for_any!(self, config => &mut config.extras.format)
    }

    /// Fails if no model can have these settings.
    pub fn check(&self) -> Result<()> {
        check_count("adapters' rank", self.format().lora_rank.unwrap_or(1), MAX_SIZE)?;
        for_any!(self, config => config.check(), Custom(_) => Ok(()))
    }

    /// The family's name in `transformers`, such as `gpt2`, `llama` or `qwen3`.
    pub fn model_type(&self) -> &'static str {
        match self {
            Self::Gpt(_) => "gpt2",
            Self::Llama(config) => config.family.model_type,
            Self::Custom(_) => "halfstep_custom",
        }
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        for_any!(self, config => config.vocabulary)
    }

    /// The greatest length of a sequence.
    pub fn context(&self) -> usize {
        for_any!(self, config => config.context)
    }

    /// The number of blocks.
    pub fn layers(&self) -> usize {
        for_any!(self, config => config.layers)
    }

    /// The width of the residual stream.
    pub fn width(&self) -> usize {
        for_any!(self, config => config.width)
    }

    /// The number of weights in the model, with frozen ones and adapters. It is 0 for a custom model,
    /// whose layers the config does not describe.
    pub fn parameter_count(&self) -> u128 {
        self.spec().map_or(0, |spec| spec.parameter_count(self.format()))
    }

    /// Sets every dropout rate that the family has. A custom config has none.
    pub fn set_dropout(&mut self, rate: f64) {
        for_any!(self, config => {
            config.dropout = rate;
            config.extras.keeps_file_dropout = false;
        }, Custom(_) => ());
    }

    /// Turns on the dropout rates of the folder that this config was read from, as `model.train()` does
    /// in `transformers`. The model must then be scored inside [`eval_mode`](crate::eval_mode).
    pub fn use_own_dropout(&mut self) -> Result<()> {
        let lora = &mut self.format_mut().lora;
        lora.dropout = lora.json.rate("lora_dropout", 0.0)?;
        for_any!(self, config => config.use_own_dropout(), Custom(_) => Ok(()))
    }

    /// Freezes the model, and holds its matrices only in the dtype that `precision` multiplies in, which
    /// has 16 bits for BF16 and FP16. Run the model under that [`autocast`](crate::autocast).
    pub fn freeze_in(&mut self, precision: Precision) {
        // A recipe that rounds its factors itself takes them unrounded, as it does in training.
        let dtype = if precision.is_simulated() { crate::DType::F32 } else { precision.dtype() };
        self.format_mut().frozen_dtype = Some(dtype);
    }

    /// Gives each linear layer of the blocks a low-rank adapter (LoRA), and freezes everything else.
    /// Such a layer computes with W + B·A, where B starts at 0. [`Config::set_lora_alpha`] scales the
    /// update, and [`Config::set_lora_targets`] chooses the layers.
    ///
    /// ```
    /// use halfstep::Device;
    /// use halfstep::models::{Config, LlamaConfig};
    ///
    /// let mut config = Config::Llama(LlamaConfig::new(50, 32, 1, 2, 16));
    /// config.set_lora(4);
    /// let model = config.create(Device::Cpu)?; // Or `config.load(folder, device)`.
    /// for (path, parameter) in model.named_parameters() {
    ///     assert_eq!(parameter.is_frozen(), !path.contains("lora_"));
    /// }
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn set_lora(&mut self, rank: usize) {
        self.format_mut().lora_rank = Some(rank);
    }

    /// The bits of each weight, 8 or 4, if [`quantize`](fn@super::quantize) wrote the folder. Such a
    /// model is frozen.
    pub fn bits(&self) -> Option<usize> {
        self.format().bits
    }

    /// The settings as they are written to `config.json`.
    pub fn to_json(&self) -> Value {
        self.format()
            .add_to(for_any!(self, config => config.to_json(), Custom(config) => json!(config)))
    }
}

/// Fails with `reason` unless the settings are `valid`.
fn ensure(valid: bool, reason: String) -> Result<()> {
    if valid { Ok(()) } else { Err(Error::Setting(reason)) }
}

fn check_count(name: &str, count: usize, limit: usize) -> Result<()> {
    ensure(
        (1..=limit).contains(&count),
        format!("the {name} must be from 1 to {limit}, not {count}"),
    )
}

/// Checks sizes, each of which comes with its name for the message.
fn check_sizes(sizes: &[(&str, usize)]) -> Result<()> {
    sizes.iter().try_for_each(|&(name, size)| check_count(name, size, MAX_SIZE))
}

/// Checks the norms' epsilon, which `config.json` has under `key`, and the dropout rate.
fn check_rates(key: &str, epsilon: f64, dropout: f64) -> Result<()> {
    ensure(
        (0.0..f64::from(f32::MAX)).contains(&epsilon),
        format!("{key} must be finite and not negative, not {epsilon}"),
    )?;
    ensure(
        (0.0..1.0).contains(&dropout),
        format!("the dropout rate must be at least 0 and below 1, not {dropout}"),
    )
}
