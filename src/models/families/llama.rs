//! The Llama family: RMS norms, rotary embeddings, grouped-query attention and a gated MLP.

use serde_json::{Map, Value, json};

use super::{Extras, MAX_LAYERS, check_count, check_rates, check_sizes, ensure};
use crate::models::Rope;
use crate::models::decoder::spec::*;
use crate::models::hf::json::{Json, activation_names};
use crate::ops::Activation;
use crate::{Error, Result};

/// The shape and settings of a [`Llama`](crate::models::Llama).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LlamaConfig {
    /// The number of token ids.
    pub vocabulary: usize,
    /// The greatest length of a sequence.
    pub context: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The number of query heads in each block.
    pub heads: usize,
    /// The number of key and value heads, `num_key_value_heads` in `transformers`. It must divide
    /// the number of query heads.
    pub shared_heads: usize,
    /// The size of each head, which must be even.
    pub head_size: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The width inside the MLP.
    pub intermediate_size: usize,
    /// The activation of the MLP's gate.
    pub activation: Activation,
    /// The RMS norms' epsilon.
    pub epsilon: f64,
    /// The base of the rotary embeddings, `rope_theta` in `transformers`.
    pub rotary_base: f64,
    /// The dropout rate of the attention weights. While it is 0, a model that was read from a
    /// folder is saved with that folder's rate.
    pub dropout: f64,
    /// Whether the output head shares the token embedding's matrix.
    pub tied: bool,
    /// Whether attention's projections have biases.
    pub attention_bias: bool,
    /// Whether the MLP's projections have biases.
    pub mlp_bias: bool,
    /// The token whose embedding gets no gradient as an input. A negative id counts from the end.
    pub padding_id: Option<i32>,
    pub(super) extras: Extras,
}

impl LlamaConfig {
    /// Returns Llama's settings at these sizes, with a key and value head for each query head, and
    /// an MLP that is 8/3 as wide as the stream.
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
            extras: Extras::new(),
        }
    }

    /// Reads the keys of a `config.json`. A missing key gets its default in `transformers`.
    pub(super) fn from_json(mut json: Json) -> Result<Self> {
        // Older versions of `transformers` write the base beside `rope_scaling`, and newer ones
        // write it inside `rope_parameters`.
        let mut rotary_base = json.get("rope_theta", 10_000.0)?;
        json.require("partial_rotary_factor", json!(1))?;
        let keys = ["rope_parameters", "rope_scaling"];
        let both = keys.iter().all(|&key| json.0.get(key).is_some_and(|value| !value.is_null()));
        ensure(!both, "rope_parameters and rope_scaling are both set".into())?;
        for key in keys {
            let rope = Json(json.get::<Option<Map<_, _>>>(key, None)?.unwrap_or_default());
            rope.require("rope_type", json!("default"))
                .and(rope.require("type", json!("default")))
                .and(rope.require("partial_rotary_factor", json!(1)))
                .map_err(|error| Error::Setting(format!("in {key}, {error}")))?;
            rotary_base = rope.get("rope_theta", rotary_base)?;
            json.0.shift_remove(key);
        }
        let defaults = Self::new(
            json.get("vocab_size", 32_000)?,
            json.get("max_position_embeddings", 2048)?,
            json.get("num_hidden_layers", 32)?,
            json.get("num_attention_heads", 32)?,
            json.get("hidden_size", 4096)?,
        );
        Ok(Self {
            shared_heads: json.get("num_key_value_heads", None)?.unwrap_or(defaults.heads),
            head_size: json.get("head_dim", None)?.unwrap_or(defaults.head_size),
            intermediate_size: json.get("intermediate_size", 11_008)?,
            activation: json.activation("hidden_act", "silu")?,
            epsilon: json.get("rms_norm_eps", defaults.epsilon)?,
            rotary_base,
            tied: json.get("tie_word_embeddings", false)?,
            attention_bias: json.get("attention_bias", false)?,
            mlp_bias: json.get("mlp_bias", false)?,
            padding_id: json.get("pad_token_id", None)?,
            extras: Extras::from_file(json),
            ..defaults
        })
    }

    pub(super) fn use_own_dropout(&mut self) -> Result<()> {
        if self.extras.uses_file_dropout(self.dropout) {
            self.dropout = self.extras.json.rate("attention_dropout", 0.0)?;
        }
        Ok(())
    }

    pub(super) fn to_json(&self) -> Value {
        let file_rate = self.extras.json.0.get("attention_dropout");
        let file_rate = file_rate.filter(|_| self.extras.uses_file_dropout(self.dropout));
        self.extras.json.updated(json!({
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
            "hidden_act": activation_names(self.activation)[0],
            "rms_norm_eps": self.epsilon,
            "rope_theta": self.rotary_base,
            "rope_parameters": { "rope_theta": self.rotary_base, "rope_type": "default" },
            "attention_dropout": file_rate.cloned().unwrap_or(self.dropout.into()),
            "tie_word_embeddings": self.tied,
            "attention_bias": self.attention_bias,
            "mlp_bias": self.mlp_bias,
            "pad_token_id": self.padding_id,
        }))
    }

    /// Describes the layers. The settings may not have been checked, so no arithmetic here overflows.
    pub(super) fn spec(&self) -> DecoderSpec {
        let Self { width, head_size, intermediate_size, epsilon, attention_bias, mlp_bias, .. } =
            *self;
        let q_width = self.heads.saturating_mul(head_size);
        let kv_width = self.shared_heads.saturating_mul(head_size);
        let norm = |path| NormSpec { path, width, is_layer_norm: false, epsilon };
        let linear = ProjectionSpec::new;
        let block = BlockSpec {
            attention_norm: norm("input_layernorm"),
            qkv: vec![
                linear("self_attn.q_proj", width, q_width, attention_bias),
                linear("self_attn.k_proj", width, kv_width, attention_bias),
                linear("self_attn.v_proj", width, kv_width, attention_bias),
            ],
            qk_norms: Vec::new(),
            head_size,
            uses_rope: true,
            score_scale: (head_size as f64).sqrt().recip(),
            attention_dropout: self.dropout,
            o_proj: linear("self_attn.o_proj", q_width, width, attention_bias),
            mlp_norm: norm("post_attention_layernorm"),
            creates_norms_first: true,
            gate: Some(linear("mlp.gate_proj", width, intermediate_size, mlp_bias)),
            up: linear("mlp.up_proj", width, intermediate_size, mlp_bias),
            down: linear("mlp.down_proj", intermediate_size, width, mlp_bias),
            activation: self.activation,
            residual_dropout: 0.0,
        };
        DecoderSpec {
            vocabulary: self.vocabulary,
            context: self.context,
            width,
            prefix: "model.",
            embedding_path: "model.embed_tokens",
            tied: self.tied,
            padding_id: self.padding_id,
            positions_path: None,
            rope: Some(Rope::new(head_size, self.rotary_base)),
            embedding_dropout: 0.0,
            blocks_path: "model.layers",
            blocks: vec![block; self.layers.min(MAX_LAYERS)],
            final_norm: norm("model.norm"),
        }
    }

    /// The number of weights in the model, with those of any adapters.
    pub fn parameter_count(&self) -> u128 {
        self.spec().parameter_count(self.extras.format.lora_rank)
    }

    /// Fails if no model can have these settings. Each size must be from 1 to 2²⁴.
    pub fn check(&self) -> Result<()> {
        check_count("number of layers (num_hidden_layers)", self.layers, MAX_LAYERS)?;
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
            format!(
                "the head size (head_dim) {head_size} is odd, and rotary embeddings rotate pairs"
            )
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
