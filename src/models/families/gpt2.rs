//! The GPT-2 family: layer norms, learned positions, a fused QKV projection and a plain MLP.

use serde_json::{Value, json};

use super::{Extras, MAX_LAYERS, check_count, check_rates, check_sizes, ensure};
use crate::Result;
use crate::models::decoder::spec::*;
use crate::models::hf::json::{Json, activation_names};
use crate::ops::Activation;

/// The `model_type` of a GPT with QK norms, which `transformers` cannot express.
pub(super) const OWN_TYPE: &str = "halfstep_gpt";
const DROPOUT_KEYS: [&str; 3] = ["attn_pdrop", "embd_pdrop", "resid_pdrop"];
/// The rate that `transformers` assumes if one of those keys is missing.
const DEFAULT_DROPOUT: f64 = 0.1;

/// The shape and settings of a [`Gpt`](crate::models::Gpt).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GptConfig {
    /// The number of token ids.
    pub vocabulary: usize,
    /// The greatest length of a sequence.
    pub context: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The number of attention heads in each block, which must divide the width.
    pub heads: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The width inside the MLP, or `None` for four times the width of the stream.
    pub intermediate_size: Option<usize>,
    /// The MLP's activation.
    pub activation: Activation,
    /// The layer norms' epsilon.
    pub epsilon: f64,
    /// The dropout rate of the embeddings, the attention weights and both branches of each block.
    /// While it is 0, a model that was read from a folder is saved with that folder's rates.
    pub dropout: f64,
    /// Whether the output head shares the token embedding's matrix.
    pub tied: bool,
    /// Whether attention scores are divided by √(head size).
    pub scale_by_head_size: bool,
    /// Whether attention scores are also divided by the block's number, counted from 1.
    pub scale_by_layer: bool,
    /// Whether each head's queries and keys pass through a layer norm, which bounds the attention
    /// logits. `transformers` has no such GPT-2, so the model is saved with a type of its own.
    pub qk_layernorm: bool,
    /// Whether [`Config::use_own_dropout`](super::Config::use_own_dropout) has been called.
    file_dropout_is_on: bool,
    pub(super) extras: Extras,
}

impl GptConfig {
    /// Returns GPT-2's settings at these sizes, without dropout.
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
            width,
            intermediate_size: None,
            activation: Activation::GeluTanh,
            epsilon: 1e-5,
            dropout: 0.0,
            tied: true,
            scale_by_head_size: true,
            scale_by_layer: false,
            qk_layernorm: false,
            file_dropout_is_on: false,
            extras: Extras::new(),
        }
    }

    /// Reads the keys of a `config.json`. A missing key gets its default in `transformers`.
    pub(super) fn from_json(mut json: Json) -> Result<Self> {
        json.require("add_cross_attention", json!(false))?;
        // `transformers` also accepts these aliases, which win over GPT-2's own keys.
        for (alias, key) in [
            ("hidden_size", "n_embd"),
            ("max_position_embeddings", "n_positions"),
            ("num_attention_heads", "n_head"),
            ("num_hidden_layers", "n_layer"),
        ] {
            if let Some(value) = json.0.remove(alias) {
                json.0.insert(key.into(), value);
            }
        }
        Ok(Self {
            vocabulary: json.get("vocab_size", 50257)?,
            context: json.get("n_positions", 1024)?,
            layers: json.get("n_layer", 12)?,
            heads: json.get("n_head", 12)?,
            width: json.get("n_embd", 768)?,
            intermediate_size: json.get("n_inner", None)?,
            activation: json.activation("activation_function", "gelu_new")?,
            epsilon: json.get("layer_norm_epsilon", 1e-5)?,
            dropout: 0.0,
            tied: json.get("tie_word_embeddings", true)?,
            scale_by_head_size: json.get("scale_attn_weights", true)?,
            scale_by_layer: json.get("scale_attn_by_inverse_layer_idx", false)?,
            qk_layernorm: json.get("model_type", String::new())? == OWN_TYPE
                && json.get("qk_layernorm", false)?,
            file_dropout_is_on: false,
            extras: Extras::from_file(json),
        })
    }

    pub(super) fn to_json(&self) -> Value {
        let (model_type, class) =
            if self.qk_layernorm { (OWN_TYPE, "HalfstepGpt") } else { ("gpt2", "GPT2LMHeadModel") };
        let mut own = json!({
            "model_type": model_type,
            "architectures": [class],
            "vocab_size": self.vocabulary,
            "n_positions": self.context,
            "n_layer": self.layers,
            "n_head": self.heads,
            "n_embd": self.width,
            "n_inner": self.intermediate_size,
            "activation_function": activation_names(self.activation)[0],
            "layer_norm_epsilon": self.epsilon,
            "tie_word_embeddings": self.tied,
            "scale_attn_weights": self.scale_by_head_size,
            "scale_attn_by_inverse_layer_idx": self.scale_by_layer,
        });
        if !self.extras.uses_file_dropout(self.dropout) {
            for key in DROPOUT_KEYS {
                own[key] = self.dropout.into();
            }
        }
        if self.qk_layernorm {
            own["qk_layernorm"] = true.into();
        }
        self.extras.json.updated(own)
    }

    pub(super) fn use_own_dropout(&mut self) -> Result<()> {
        for key in DROPOUT_KEYS {
            self.extras.json.rate(key, DEFAULT_DROPOUT)?;
        }
        self.file_dropout_is_on = true;
        Ok(())
    }

    /// Returns the dropout rate that `config.json` has under `key`, if that is in force, or else `dropout`.
    fn rate(&self, key: &str) -> f64 {
        match self.extras.json.rate(key, DEFAULT_DROPOUT) {
            Ok(rate) if self.file_dropout_is_on && self.extras.uses_file_dropout(self.dropout) => {
                rate
            }
            _ => self.dropout,
        }
    }

    /// Describes the layers. The settings may not have been checked, so no arithmetic here overflows.
    pub(super) fn spec(&self) -> DecoderSpec {
        let Self { vocabulary, context, width, epsilon, activation, tied, .. } = *self;
        let head_size = width / self.heads.max(1);
        let mlp_width = self.intermediate_size.unwrap_or(width.saturating_mul(4));
        let residual_std = INIT_STD / (2.0 * self.layers as f64).sqrt();
        let norm = |path, width| NormSpec { path, width, kind: NormKind::Layer, epsilon };
        let linear = |path, inputs, outputs, init_std| ProjectionSpec {
            kind: ProjectionKind::Plain,
            path,
            inputs,
            outputs,
            has_bias: true,
            is_transposed: true,
            init_std,
        };
        let block = |index: usize| {
            let by_head = if self.scale_by_head_size { head_size } else { 1 };
            let by_layer = if self.scale_by_layer { index + 1 } else { 1 };
            let qk_norms = vec![norm("attn.q_norm", head_size), norm("attn.k_norm", head_size)];
            BlockSpec {
                attention_norm: norm("ln_1", width),
                qkv: vec![linear("attn.c_attn", width, width.saturating_mul(3), INIT_STD)],
                qk_norms: if self.qk_layernorm { qk_norms } else { Vec::new() },
                head_size,
                rope: None,
                window: None,
                score_scale: 1.0 / ((by_head as f64).sqrt() * by_layer as f64),
                attention_dropout: self.rate("attn_pdrop"),
                o_proj: linear("attn.c_proj", width, width, residual_std),
                mlp_norm: norm("ln_2", width),
                branch_norms: Vec::new(),
                creates_norms_first: false,
                router: None,
                gate: None,
                up: linear("mlp.c_fc", width, mlp_width, INIT_STD),
                down: linear("mlp.c_proj", mlp_width, width, residual_std),
                activation,
                residual_dropout: self.rate("resid_pdrop"),
            }
        };
        DecoderSpec {
            vocabulary,
            context,
            width,
            prefix: "transformer.",
            embedding_path: "transformer.wte",
            tied,
            padding_id: None,
            embedding_scale: 1.0,
            logit_cap: None,
            positions_path: Some("transformer.wpe.weight"),
            rope: None,
            embedding_dropout: self.rate("embd_pdrop"),
            blocks_path: "transformer.h",
            blocks: (0..self.layers.min(MAX_LAYERS)).map(block).collect(),
            final_norm: norm("transformer.ln_f", width),
        }
    }

    /// The number of weights in the model, with those of any adapters.
    pub fn parameter_count(&self) -> u128 {
        self.spec().parameter_count(&self.extras.format)
    }

    /// Fails if no model can have these settings. Each size must be from 1 to 2²⁴.
    pub fn check(&self) -> Result<()> {
        check_count("number of layers (n_layer)", self.layers, MAX_LAYERS)?;
        check_sizes(&[
            ("vocabulary (vocab_size)", self.vocabulary),
            ("context (n_positions)", self.context),
            ("number of heads (n_head)", self.heads),
            ("width (n_embd)", self.width),
            ("MLP's width (n_inner)", self.intermediate_size.unwrap_or(1)),
        ])?;
        let Self { heads, width, .. } = *self;
        ensure(
            width.is_multiple_of(heads),
            format!("{heads} heads do not divide the width {width}"),
        )?;
        check_rates("layer_norm_epsilon", self.epsilon, self.dropout)
    }
}
