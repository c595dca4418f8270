//! A GPT-2's settings, and their form in `config.json`.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::folder::read_json;
use crate::{Error, Result};

/// The largest of any one size. It keeps their products from overflowing.
const MAX_SIZE: usize = 1 << 24;

/// The form of GELU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gelu {
    /// [`Tensor::gelu_tanh`](crate::Tensor::gelu_tanh), as in the published GPT-2.
    Tanh,
    /// [`Tensor::gelu`](crate::Tensor::gelu).
    Erf,
}

/// The shape and settings of a [`Gpt`](super::Gpt).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GptConfig {
    /// How many token ids there are.
    pub vocabulary: usize,
    /// The most positions in a sequence.
    pub context: usize,
    /// The number of blocks.
    pub layers: usize,
    /// Attention heads per block, which must divide the width.
    pub heads: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The width inside the MLP, if it is not four times the stream's.
    pub hidden: Option<usize>,
    /// The MLP's activation.
    pub gelu: Gelu,
    /// The layer norms' epsilon.
    pub epsilon: f64,
    /// The dropout rate of the embeddings, the attention weights and both branches of each block.
    /// It is a setting of training, so a folder's own rates are not read.
    pub dropout: f64,
    /// Whether the output head is the token embedding.
    pub tied: bool,
    /// Whether attention scores are divided by √(head size).
    pub scale_by_head_size: bool,
    /// Whether they are also divided by the block's number, from 1.
    pub scale_by_layer: bool,
    /// A loaded `config.json`, whose other keys are saved again as they were.
    loaded: Map<String, Value>,
}

impl GptConfig {
    /// GPT-2's settings at these sizes, without dropout.
    pub fn new(
        vocabulary: usize,
        context: usize,
        layers: usize,
        heads: usize,
        width: usize,
    ) -> Self {
        // `transformers` would otherwise assume the published tokenizer's ids.
        let loaded = ["bos_token_id", "eos_token_id"].map(|key| (key.into(), Value::Null));
        Self {
            vocabulary,
            context,
            layers,
            heads,
            width,
            hidden: None,
            gelu: Gelu::Tanh,
            epsilon: 1e-5,
            dropout: 0.0,
            tied: true,
            scale_by_head_size: true,
            scale_by_layer: false,
            loaded: Map::from_iter(loaded),
        }
    }

    /// Reads `config.json` in a Hugging Face folder. A missing key has its default in
    /// `transformers`, and a setting that is not implemented is refused by name.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join("config.json");
        let config =
            Self::from_json(read_json(&path)?).and_then(|config| config.check().map(|()| config));
        config.map_err(|error| Error::file(&path, error))
    }

    fn from_json(mut json: Map<String, Value>) -> Result<Self> {
        fn get<T: DeserializeOwned>(json: &Map<String, Value>, key: &str, default: T) -> Result<T> {
            let wrong = |error| Error::Setting(format!("{key} is wrong: {error}"));
            json.get(key).map_or(Ok(default), |value| T::deserialize(value).map_err(wrong))
        }
        let refuse = |key: &str, value: &Value| {
            Err(Error::Setting(format!("{key} {value} is not supported")))
        };
        for (key, harmless) in [
            ("model_type", json!("gpt2")),
            ("add_cross_attention", json!(false)),
            ("is_causal", json!(true)),
            ("pruned_heads", json!({})),
            ("quantization_config", Value::Null),
        ] {
            if let Some(value) =
                json.get(key).filter(|value| **value != harmless && !value.is_null())
            {
                return refuse(key, value);
            }
        }
        // `transformers` takes these names too, and lets them win.
        for (alias, key) in [
            ("hidden_size", "n_embd"),
            ("max_position_embeddings", "n_positions"),
            ("num_attention_heads", "n_head"),
            ("num_hidden_layers", "n_layer"),
        ] {
            if let Some(value) = json.remove(alias) {
                json.insert(key.into(), value);
            }
        }
        let gelu = match get(&json, "activation_function", String::from("gelu_new"))?.as_str() {
            "gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh"
            | "gelu_python_tanh" => Gelu::Tanh,
            "gelu" | "gelu_python" => Gelu::Erf,
            other => return refuse("activation_function", &other.into()),
        };
        Ok(Self {
            vocabulary: get(&json, "vocab_size", 50257)?,
            context: get(&json, "n_positions", 1024)?,
            layers: get(&json, "n_layer", 12)?,
            heads: get(&json, "n_head", 12)?,
            width: get(&json, "n_embd", 768)?,
            hidden: get(&json, "n_inner", None)?,
            gelu,
            epsilon: get(&json, "layer_norm_epsilon", 1e-5)?,
            dropout: 0.0,
            tied: get(&json, "tie_word_embeddings", true)?,
            scale_by_head_size: get(&json, "scale_attn_weights", true)?,
            scale_by_layer: get(&json, "scale_attn_by_inverse_layer_idx", false)?,
            loaded: json,
        })
    }

    pub(super) fn to_json(&self) -> Value {
        let Value::Object(own) = json!({
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "dtype": "float32",
            "vocab_size": self.vocabulary,
            "n_positions": self.context,
            "n_layer": self.layers,
            "n_head": self.heads,
            "n_embd": self.width,
            "n_inner": self.hidden,
            "activation_function": if self.gelu == Gelu::Tanh { "gelu_new" } else { "gelu" },
            "layer_norm_epsilon": self.epsilon,
            "attn_pdrop": self.dropout,
            "embd_pdrop": self.dropout,
            "resid_pdrop": self.dropout,
            "tie_word_embeddings": self.tied,
            "scale_attn_weights": self.scale_by_head_size,
            "scale_attn_by_inverse_layer_idx": self.scale_by_layer,
        }) else {
            unreachable!("an object")
        };
        // The older name of `dtype` would describe the weights as they were loaded.
        let others = self.loaded.clone().into_iter().filter(|(key, _)| key != "torch_dtype");
        others.chain(own).collect()
    }

    /// The width inside the MLP.
    pub fn hidden_width(&self) -> usize {
        self.hidden.unwrap_or(self.width.saturating_mul(4))
    }

    /// How many numbers the model has to learn.
    pub fn parameter_count(&self) -> u128 {
        let [vocabulary, context, layers, width, hidden] =
            [self.vocabulary, self.context, self.layers, self.width, self.hidden_width()]
                .map(|size| size.min(u32::MAX as usize) as u128);
        let block = width * (4 * width + 2 * hidden + 9) + hidden;
        let tables = if self.tied { vocabulary } else { 2 * vocabulary };
        layers * block + (tables + context + 2) * width
    }

    /// Fails if no model can have these settings. Each size is from 1 to 2²⁴.
    pub fn check(&self) -> Result<()> {
        let wrong = |reason: String| Err(Error::Setting(reason));
        for (name, size) in [
            ("vocabulary (vocab_size)", self.vocabulary),
            ("context (n_positions)", self.context),
            ("number of layers (n_layer)", self.layers),
            ("number of heads (n_head)", self.heads),
            ("width (n_embd)", self.width),
            ("MLP's width (n_inner)", self.hidden.unwrap_or(1)),
        ] {
            if !(1..=MAX_SIZE).contains(&size) {
                return wrong(format!("the {name} must be from 1 to {MAX_SIZE}, not {size}"));
            }
        }
        if !self.width.is_multiple_of(self.heads) {
            wrong(format!("{} heads do not divide the width {}", self.heads, self.width))
        } else if !(0.0..f64::from(f32::MAX)).contains(&self.epsilon) {
            wrong(format!(
                "layer_norm_epsilon must be finite and not negative, not {}",
                self.epsilon
            ))
        } else if !(0.0..1.0).contains(&self.dropout) {
            wrong(format!("the dropout rate must be at least 0 and below 1, not {}", self.dropout))
        } else {
            Ok(())
        }
    }
}
