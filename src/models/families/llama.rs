//! The Llama family: RMS norms, rotary embeddings, grouped-query attention and a gated MLP.

use serde_json::{Value, json};

use super::relatives::Family;
use super::rope_keys::RopeKeys;
use super::{Extras, MAX_LAYERS, check_count, check_rates, check_sizes, gemma3};
use crate::models::Rope;
use crate::models::decoder::spec::*;
use crate::models::hf::json::{Json, activation_names};
use crate::ops::Activation;
use crate::{Error, Result};

pub const LLAMA: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    defaults: || json!({}),
    bias_keys: &["attention_bias", "mlp_bias"],
    activation_key: "hidden_act",
    adapt: |_, _| Ok(()),
};

/// The shape and settings of a [`Llama`](crate::models::Llama). One that was
/// [read](super::Config::read) from a folder of Mistral, Qwen, SmolLM3 or Gemma also keeps what that
/// family does differently.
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
    pub(super) family: &'static Family,
    /// The keys of the rotary embeddings' scaling.
    rope_scaling: Json,
    /// The rotary embeddings of the blocks with a sliding window, if those have their own.
    local_rope: Option<RopeKeys>,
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
            family: &LLAMA,
            rope_scaling: Json::default(),
            local_rope: None,
            extras: Extras::new(),
        }
    }

    /// Reads the keys of a `config.json`. A missing key gets its default in `transformers`.
    pub(super) fn from_json(family: &'static Family, mut file: Json) -> Result<Self> {
        let mut json = Json((family.defaults)().as_object().cloned().unwrap_or_default());
        let (rope, local_rope) = if *family == gemma3::GEMMA3 {
            gemma3::take_ropes(&mut file).map(|[global, local]| (global, Some(local)))?
        } else {
            (RopeKeys::take(&mut file, json.get("rope_theta", 10_000.0)?)?, None)
        };
        json.0.extend(file.0.clone());
        json.require("partial_rotary_factor", json!(1))?;
        let has_bias =
            |key| Ok::<_, Error>(family.bias_keys.contains(&key) && json.get(key, false)?);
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
            activation: json.activation(family.activation_key, "silu")?,
            epsilon: json.get("rms_norm_eps", defaults.epsilon)?,
            rotary_base: rope.base,
            tied: json.get("tie_word_embeddings", false)?,
            attention_bias: has_bias("attention_bias")?,
            mlp_bias: has_bias("mlp_bias")?,
            padding_id: json.get("pad_token_id", None)?,
            family,
            rope_scaling: rope.scaling,
            local_rope,
            extras: Extras::from_file(file),
            ..defaults
        })
    }

    pub(super) fn use_own_dropout(&mut self) -> Result<()> {
        if self.extras.uses_file_dropout(self.dropout) {
            self.dropout = self.extras.json.rate("attention_dropout", 0.0)?;
        }
        Ok(())
    }

    fn rope(&self) -> RopeKeys {
        RopeKeys { base: self.rotary_base, scaling: self.rope_scaling.clone() }
    }

    fn biases(&self) -> [(&'static str, bool); 2] {
        [("attention_bias", self.attention_bias), ("mlp_bias", self.mlp_bias)]
    }

    pub(super) fn to_json(&self) -> Value {
        let Self { family, extras, .. } = self;
        let file_rate = extras.json.0.get("attention_dropout");
        let file_rate = file_rate.filter(|_| extras.uses_file_dropout(self.dropout));
        // A relative keeps its own name for the activation. Checkpoints of Llama have the first name.
        let names = activation_names(self.activation);
        let file_name = extras.json.0.get(family.activation_key).and_then(Value::as_str);
        let file_name = file_name.filter(|name| **family != LLAMA && names.contains(name));
        let mut keys = json!({
            "model_type": family.model_type,
            "architectures": [family.class],
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.context,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.shared_heads,
            "head_dim": self.head_size,
            "hidden_size": self.width,
            "intermediate_size": self.intermediate_size,
            family.activation_key: file_name.unwrap_or(names[0]),
            "rms_norm_eps": self.epsilon,
            "rope_theta": self.rotary_base,
            "rope_parameters": self.rope().parameters(),
            "attention_dropout": file_rate.cloned().unwrap_or(self.dropout.into()),
            "tie_word_embeddings": self.tied,
            "pad_token_id": self.padding_id,
        });
        for (key, has_bias) in self.biases() {
            if family.bias_keys.contains(&key) {
                keys[key] = has_bias.into();
            }
        }
        if !self.rope_scaling.0.is_empty() {
            keys["rope_scaling"] = self.rope_scaling.0.clone().into();
        }
        if let Some(local) = &self.local_rope {
            keys["rope_local_base_freq"] = local.base.into();
            keys["rope_parameters"] = json!({
                "full_attention": self.rope().parameters(),
                "sliding_attention": local.parameters(),
            });
        }
        extras.json.updated(keys)
    }

    /// Describes the layers. The settings may not have been checked, so no arithmetic here overflows.
    pub(super) fn spec(&self) -> Result<DecoderSpec> {
        let Self { width, head_size, intermediate_size, epsilon, attention_bias, mlp_bias, .. } =
            *self;
        let q_width = self.heads.saturating_mul(head_size);
        let kv_width = self.shared_heads.saturating_mul(head_size);
        let norm = |path| NormSpec { path, width, kind: NormKind::Rms, epsilon };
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
            rope: Some(0),
            window: None,
            score_scale: (head_size as f64).sqrt().recip(),
            attention_dropout: self.dropout,
            o_proj: linear("self_attn.o_proj", q_width, width, attention_bias),
            mlp_norm: norm("post_attention_layernorm"),
            branch_norms: Vec::new(),
            creates_norms_first: true,
            router: None,
            gate: Some(linear("mlp.gate_proj", width, intermediate_size, mlp_bias)),
            up: linear("mlp.up_proj", width, intermediate_size, mlp_bias),
            down: linear("mlp.down_proj", intermediate_size, width, mlp_bias),
            activation: self.activation,
            residual_dropout: 0.0,
        };
        let frequencies = |keys: &RopeKeys| keys.frequencies(self.context, &self.extras.json);
        let global = frequencies(&self.rope())?;
        let local = self.local_rope.as_ref().map(frequencies).transpose()?;
        let mut spec = DecoderSpec {
            vocabulary: self.vocabulary,
            context: self.context,
            width,
            prefix: "model.",
            embedding_path: "model.embed_tokens",
            tied: self.tied,
            padding_id: self.padding_id,
            embedding_scale: 1.0,
            logit_cap: None,
            positions_path: None,
            rope: Some(Rope { head_size, global, local }),
            embedding_dropout: 0.0,
            blocks_path: "model.layers",
            blocks: vec![block; self.layers.min(MAX_LAYERS)],
            final_norm: norm("model.norm"),
        };
        (self.family.adapt)(&mut spec, &self.extras.json).map(|()| spec)
    }

    /// The number of weights in the model, with those of any adapters.
    pub fn parameter_count(&self) -> u128 {
        super::Config::Llama(self.clone()).parameter_count()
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
        let Self { heads, shared_heads, head_size, family, .. } = *self;
        let is_foreign = |&(key, is_set): &(&str, bool)| is_set && !family.bias_keys.contains(&key);
        let count = self.vocabulary as i32;
        let reason = if !heads.is_multiple_of(shared_heads) {
            format!("num_key_value_heads {shared_heads} does not divide the {heads} heads")
        } else if !head_size.is_multiple_of(2) {
            format!(
                "the head size (head_dim) {head_size} is odd, and rotary embeddings rotate pairs"
            )
        } else if let Some((key, _)) = self.biases().into_iter().find(is_foreign) {
            format!("{} has no {key}", family.model_type)
        } else if let Some(id) = self.padding_id.filter(|id| !(-count..count).contains(id)) {
            format!("pad_token_id {id} is past the vocabulary of {count}")
        } else {
            self.spec()?;
            return check_rates("rms_norm_eps", self.epsilon, self.dropout);
        };
        Err(Error::Setting(reason))
    }
}
