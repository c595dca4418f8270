//! The settings of any model that a folder may hold.

use std::path::Path;

use serde_json::{Value, json};

use super::builder::Builder;
use super::folder::{self, Json};
use super::gpt_config::OWN_TYPE;
use super::holding::Holding;
use super::{Gpt, GptConfig, LanguageModel, Llama, LlamaConfig, stored};
use crate::ops::Activation;
use crate::{Device, Error, Precision, Result};

impl Activation {
    /// Every name in `transformers`, the usual one first.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::GeluTanh => {
                &["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"]
            }
            Self::Gelu => &["gelu", "gelu_python"],
            Self::Silu => &["silu", "swish"],
            Self::Relu => &["relu"],
        }
    }

    pub(super) fn name(self) -> &'static str {
        self.names()[0]
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        [Self::GeluTanh, Self::Gelu, Self::Silu, Self::Relu]
            .into_iter()
            .find(|x| x.names().contains(&name))
    }
}

/// The settings of a model of any architecture.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Config {
    /// Of a [`Gpt`].
    Gpt(GptConfig),
    /// Of a [`Llama`].
    Llama(LlamaConfig),
}

/// Evaluates an expression that reads the same for every architecture's settings.
macro_rules! for_any {
    ($any:expr, $config:ident => $body:expr) => {
        match $any {
            Config::Gpt($config) => $body,
            Config::Llama($config) => $body,
        }
    };
}

impl Config {
    /// Reads `config.json` in a Hugging Face folder, or the [settings](Config::settings) in a
    /// checkpoint's. A missing key has its default in `transformers`, and a setting that is not
    /// implemented is refused by name. As there, a loaded model has no dropout until you
    /// [ask for it](Config::use_own_dropout).
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        if let Some(checkpoint) = stored::checkpoint(folder)? {
            let mut config = Self::parse(stored::json(&checkpoint)?, folder)?;
            // Its weights are unpacked as they load.
            *config.holding_mut() = Holding::default();
            return Ok(config);
        }
        let path = folder.join(folder::CONFIG);
        Self::parse(Json(folder::read_json(&path)?), &path)
    }

    fn parse(mut json: Json, path: &Path) -> Result<Self> {
        let parse = || {
            json.require("is_causal", json!(true))?;
            json.require("pruned_heads", json!({}))?;
            let holding = Holding::read(&mut json)?;
            let mut config = match json.get("model_type", String::from("gpt2"))?.as_str() {
                "gpt2" | OWN_TYPE => Self::Gpt(GptConfig::from_json(json)?),
                "llama" => Self::Llama(LlamaConfig::from_json(json)?),
                other => {
                    let reason = format!("model_type {other:?} is not gpt2 or llama");
                    return Err(Error::Setting(reason));
                }
            };
            *config.holding_mut() = holding;
            config.check().map(|()| config)
        };
        parse().map_err(|error| Error::file(path, error))
    }

    /// A model with these settings and a folder's weights, which may be sharded and in any float
    /// dtype. Every tensor must be there, and be used.
    pub fn load(&self, folder: impl AsRef<Path>, device: Device) -> Result<Box<dyn LanguageModel>> {
        let (mut config, folder) = (self.clone(), folder.as_ref());
        let is_rounded = self.holding().frozen.is_some_and(|dtype| dtype.size() == 2);
        config.holding_mut().origin = std::path::absolute(folder).ok().filter(|_| is_rounded);
        let weights = Some(self.open_weights(folder)?);
        config.build_from(Builder { weights, ..self.builder(device) })
    }

    /// A model with these settings and fresh weights.
    pub fn create(&self, device: Device) -> Result<Box<dyn LanguageModel>> {
        self.build_from(self.builder(device))
    }

    pub(super) fn builder(&self, device: Device) -> Builder {
        Builder { weights: None, holding: self.holding().clone(), prefix: self.prefix(), device }
    }

    /// Of each parameter's path but the head's.
    pub(super) fn prefix(&self) -> &'static str {
        if matches!(self, Self::Gpt(_)) { "transformer." } else { "model." }
    }

    pub(super) fn holding(&self) -> &Holding {
        for_any!(self, config => &config.holding)
    }

    pub(super) fn holding_mut(&mut self) -> &mut Holding {
        for_any!(self, config => &mut config.holding)
    }

    /// The layers, the key and value heads, and their size.
    pub(super) fn cache_shape(&self) -> [usize; 3] {
        match self {
            Self::Gpt(config) => [config.layers, config.heads, config.width / config.heads],
            Self::Llama(config) => [config.layers, config.shared_heads, config.head_size],
        }
    }

    pub(super) fn build_from(&self, mut builder: Builder) -> Result<Box<dyn LanguageModel>> {
        let model: Box<dyn LanguageModel> = match self {
            Self::Gpt(config) => Box::new(Gpt::build(config, &mut builder)?),
            Self::Llama(config) => Box::new(Llama::build(config, &mut builder)?),
        };
        builder.finish().map(|()| model)
    }

    /// Fails if no model can have these settings.
    pub fn check(&self) -> Result<()> {
        folder::check_sizes(&[("adapters' rank", self.holding().rank.unwrap_or(1))])?;
        for_any!(self, config => config.check())
    }

    /// How many token ids there are.
    pub fn vocabulary(&self) -> usize {
        for_any!(self, config => config.vocabulary)
    }

    /// The most positions in a sequence.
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

    /// How many numbers the model has, frozen ones and adapters too.
    pub fn parameter_count(&self) -> u128 {
        for_any!(self, config => config.parameter_count())
    }

    /// Sets every dropout rate that the architecture has.
    pub fn set_dropout(&mut self, rate: f64) {
        for_any!(self, config => (config.dropout, config.keeps_rates) = (rate, false));
    }

    /// Trains with the dropout rates of the folder that this was read from, as `model.train()` does in
    /// `transformers`. The model then needs [`eval_mode`](crate::eval_mode) to be scored.
    pub fn use_own_dropout(&mut self) -> Result<()> {
        for_any!(self, config => config.use_own_dropout())
    }

    /// Makes the model frozen, with its matrices held only as `precision` multiplies them: in 16 bits
    /// for BF16 and FP16. Run it under that [`autocast`](crate::autocast).
    pub fn freeze_in(&mut self, precision: Precision) {
        self.holding_mut().frozen = Some(precision.dtype());
    }

    /// Gives each linear layer of the blocks a low-rank adapter (LoRA), and freezes all else. The layer's
    /// weight is then W + B·A, where B starts at 0.
    pub fn set_lora(&mut self, rank: usize) {
        self.holding_mut().rank = Some(rank);
    }

    /// 8 or 4, for a folder that [`quantize`](super::quantize) wrote. Such a model is frozen.
    pub fn bits(&self) -> Option<usize> {
        self.holding().bits
    }

    /// As `config.json` has it.
    pub fn to_json(&self) -> Value {
        self.holding().mark(for_any!(self, config => config.to_json()))
    }
}
