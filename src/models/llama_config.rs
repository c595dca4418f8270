//! A Llama's settings, and their form in `config.json`.

use serde_json::{Map, Value, json};

use super::folder::{Json, check_layers, check_rates, check_sizes};
use super::holding::Holding;
use crate::ops::Activation;
use crate::{Error, Result};

/// The shape and settings of a [`Llama`](super::Llama).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LlamaConfig {
    /// How many token ids there are.
    pub vocabulary: usize,
    /// The most positions in a sequence.
    pub context: usize,
    /// The number of blocks.
    pub layers: usize,
    /// Query heads per block.
    pub heads: usize,
    /// Key and value heads, which must divide the query heads.
    pub shared_heads: usize,
    /// The size of each head, which is even.
    pub head_size: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The width inside the MLP.
    pub intermediate_size: usize,
    /// The activation of the MLP's gate.
    pub activation: Activation,
    /// The RMS norms' epsilon.
    pub epsilon: f64,
    /// The base of the rotary embeddings.
    pub rotary_base: f64,
    /// The dropout rate of the attention weights. While it is 0, a folder's own is saved again as it was.
    pub dropout: f64,
    /// Whether the output head is the token embedding.
    pub tied: bool,
    /// Whether attention's projections have biases.
    pub attention_bias: bool,
    /// Whether the MLP's have.
    pub mlp_bias: bool,
    /// The id whose embedding gets no gradient as an input. A negative one counts from the end.
    pub padding_id: Option<i32>,
    /// A loaded `config.json`, whose other keys are saved again as they were.
    loaded: Json,
    /// Whether that file's dropout rate still holds.
    pub(super) keeps_rates: bool,
    pub(super) holding: Holding,
}

impl LlamaConfig {
    /// Llama's settings at these sizes, with a key and value head for each query head, and an MLP
    /// 8/3 as wide as the stream.
    pub fn new(
        vocabulary: usize,
        context: usize,
        layers: usize,
        heads: usize,
        width: usize,
    ) -> Self {
        Self {
            vocabulary,
            context,
            layers,
            heads,
            shared_heads: heads,
            head_size: width / heads.max(1),
            width,
            intermediate_size: width.saturating_mul(8) / 3,
            activation: Activation::Silu,
            epsilon: 1e-6,
            rotary_base: 10_000.0,
            dropout: 0.0,
            tied: false,
            attention_bias: false,
            mlp_bias: false,
            padding_id: None,
            loaded: Json::without_token_ids(),
            keeps_rates: false,
            holding: Holding::default(),
        }
    }

    /// A missing key has its default in `transformers`.
    pub(super) fn from_json(mut json: Json) -> Result<Self> {
        // Older versions write the base beside `rope_scaling`, and newer ones in `rope_parameters`.
        let mut rotary_base = json.get("rope_theta", 10_000.0)?;
        json.require("partial_rotary_factor", json!(1))?;
        let given = |key| json.0.get(key).is_some_and(|value: &Value| !value.is_null());
        if given("rope_parameters") && given("rope_scaling") {
            return Err(Error::Setting("rope_parameters and rope_scaling are both set".into()));
        }
        for key in ["rope_parameters", "rope_scaling"] {
            let rope = Json(json.get::<Option<Map<_, _>>>(key, None)?.unwrap_or_default());
            let plain = [
                ("rope_type", json!("default")),
                ("type", json!("default")),
                ("partial_rotary_factor", json!(1)),
            ];
            let checked = plain.into_iter().try_for_each(|(name, value)| rope.require(name, value));
            checked.map_err(|error| Error::Setting(format!("in {key}, {error}")))?;
            rotary_base = rope.get("rope_theta", rotary_base)?;
            json.0.shift_remove(key);
        }
        let usual = Self::new(
            json.get("vocab_size", 32_000)?,
            json.get("max_position_embeddings", 2048)?,
            json.get("num_hidden_layers", 32)?,
            json.get("num_attention_heads", 32)?,
            json.get("hidden_size", 4096)?,
        );
        Ok(Self {
            shared_heads: json.get("num_key_value_heads", None)?.unwrap_or(usual.heads),
            head_size: json.get("head_dim", None)?.unwrap_or(usual.head_size),
            intermediate_size: json.get("intermediate_size", 11_008)?,
            activation: json.activation("hidden_act", usual.activation)?,
            epsilon: json.get("rms_norm_eps", usual.epsilon)?,
            rotary_base,
            tied: json.get("tie_word_embeddings", false)?,
            attention_bias: json.get("attention_bias", false)?,
            mlp_bias: json.get("mlp_bias", false)?,
            padding_id: json.get("pad_token_id", None)?,
            loaded: json,
            keeps_rates: true,
            ..usual
        })
    }

    pub(super) fn use_own_dropout(&mut self) -> Result<()> {
        if self.keeps_rates && self.dropout == 0.0 {
            self.dropout = self.loaded.rate("attention_dropout", 0.0)?;
        }
        Ok(())
    }

    pub(super) fn to_json(&self) -> Value {
        let own_rate = self.loaded.0.get("attention_dropout");
        let own_rate = own_rate.filter(|_| self.keeps_rates && self.dropout == 0.0);
        self.loaded.with(json!({
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.context,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.shared_heads,
            "head_dim": self.head_size,
            "hidden_size": self.width,
            "intermediate_size": self.intermediate_size,
            "hidden_act": self.activation.name(),
            "rms_norm_eps": self.epsilon,
            "rope_theta": self.rotary_base,
            "rope_parameters": { "rope_theta": self.rotary_base, "rope_type": "default" },
            "attention_dropout": own_rate.cloned().unwrap_or(self.dropout.into()),
            "tie_word_embeddings": self.tied,
            "attention_bias": self.attention_bias,
            "mlp_bias": self.mlp_bias,
            "pad_token_id": self.padding_id,
        }))
    }

    /// How many numbers the model has, with any adapters.
    pub fn parameter_count(&self) -> u128 {
        let [vocabulary, layers, heads, shared, size, width, hidden] = [
            self.vocabulary,
            self.layers,
            self.heads,
            self.shared_heads,
            self.head_size,
            self.width,
            self.intermediate_size,
        ]
        .map(|size| size.min(1 << 28) as u128);
        let attention = 2 * (heads + shared) * size * width
            + u128::from(self.attention_bias) * ((heads + 2 * shared) * size + width);
        let mlp = 3 * width * hidden + u128::from(self.mlp_bias) * (2 * hidden + width);
        let tables = if self.tied { vocabulary } else { 2 * vocabulary };
        let sides = 7 * width + 2 * (heads + shared) * size + 3 * hidden;
        let adapters = self.holding.rank.unwrap_or(0).min(1 << 28) as u128 * sides;
        layers * (attention + mlp + 2 * width + adapters) + (tables + 1) * width
    }

    /// Fails if no model can have these settings. Each size is from 1 to 2²⁴.
    pub fn check(&self) -> Result<()> {
        check_layers("num_hidden_layers", self.layers)?;
        check_sizes(&[
            ("vocabulary (vocab_size)", self.vocabulary),
            ("context (max_position_embeddings)", self.context),
            ("number of heads (num_attention_heads)", self.heads),
            ("number of shared heads (num_key_value_heads)", self.shared_heads),
            ("width (hidden_size)", self.width),
            ("head size (head_dim)", self.head_size),
            ("MLP's width (intermediate_size)", self.intermediate_size),
        ])?;
        let Self { heads, shared_heads, head_size, rotary_base, .. } = *self;
        let count = self.vocabulary as i32;
        let reason = if !heads.is_multiple_of(shared_heads) {
            format!("num_key_value_heads {shared_heads} does not divide the {heads} heads")
        } else if !head_size.is_multiple_of(2) {
            format!("the head size (head_dim) {head_size} is odd, and rotary embeddings turn pairs")
        } else if !(rotary_base > 0.0 && rotary_base.is_finite()) {
            format!("rope_theta must be positive, not {rotary_base}")
        } else if let Some(id) = self.padding_id.filter(|id| !(-count..count).contains(id)) {
            format!("pad_token_id {id} is past the vocabulary of {count}")
        } else {
            return check_rates("rms_norm_eps", self.epsilon, self.dropout);
        };
        Err(Error::Setting(reason))
    }
}
