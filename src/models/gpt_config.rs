//! A GPT-2's settings, and their form in `config.json`.

use serde_json::{Value, json};

use super::folder::{Json, check_layers, check_rates, check_sizes};
use super::holding::Holding;
use crate::ops::Activation;
use crate::{Error, Result};

/// The `model_type` of a GPT that is not a GPT-2.
pub(super) const OWN_TYPE: &str = "halfstep_gpt";

/// The keys of the dropout rates.
const RATES: [&str; 3] = ["attn_pdrop", "embd_pdrop", "resid_pdrop"];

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
    pub intermediate_size: Option<usize>,
    /// The MLP's activation.
    pub activation: Activation,
    /// The layer norms' epsilon.
    pub epsilon: f64,
    /// The dropout rate of the embeddings, the attention weights and both branches of each block.
    /// While it is 0, a folder's own rates are saved again as they were.
    pub dropout: f64,
    /// Whether the output head is the token embedding.
    pub tied: bool,
    /// Whether attention scores are divided by √(head size).
    pub scale_by_head_size: bool,
    /// Whether they are also divided by the block's number, from 1.
    pub scale_by_layer: bool,
    /// Whether each head's queries and keys pass through a layer norm, which bounds the attention
    /// logits. `transformers` has no such GPT-2, so the model is saved with a type of its own.
    pub qk_layernorm: bool,
    /// A loaded `config.json`, whose other keys are saved again as they were.
    loaded: Json,
    /// Whether that file's dropout rates still hold.
    pub(super) keeps_rates: bool,
    /// Those rates in the order of [`RATES`], once they are in use.
    own_rates: Option<[f64; 3]>,
    pub(super) holding: Holding,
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
            loaded: Json::without_token_ids(),
            keeps_rates: false,
            own_rates: None,
            holding: Holding::default(),
        }
    }

    /// A missing key has its default in `transformers`.
    pub(super) fn from_json(mut json: Json) -> Result<Self> {
        json.require("add_cross_attention", json!(false))?;
        // `transformers` takes these names too, and lets them win.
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
            activation: json.activation("activation_function", Activation::GeluTanh)?,
            epsilon: json.get("layer_norm_epsilon", 1e-5)?,
            dropout: 0.0,
            tied: json.get("tie_word_embeddings", true)?,
            scale_by_head_size: json.get("scale_attn_weights", true)?,
            scale_by_layer: json.get("scale_attn_by_inverse_layer_idx", false)?,
            qk_layernorm: json.get("model_type", String::new())? == OWN_TYPE
                && json.get("qk_layernorm", false)?,
            loaded: json,
            keeps_rates: true,
            own_rates: None,
            holding: Holding::default(),
        })
    }

    pub(super) fn to_json(&self) -> Value {
        let (kind, class) =
            if self.qk_layernorm { (OWN_TYPE, "HalfstepGpt") } else { ("gpt2", "GPT2LMHeadModel") };
        let mut own = json!({
            "model_type": kind,
            "architectures": [class],
            "vocab_size": self.vocabulary,
            "n_positions": self.context,
            "n_layer": self.layers,
            "n_head": self.heads,
            "n_embd": self.width,
            "n_inner": self.intermediate_size,
            "activation_function": self.activation.name(),
            "layer_norm_epsilon": self.epsilon,
            "tie_word_embeddings": self.tied,
            "scale_attn_weights": self.scale_by_head_size,
            "scale_attn_by_inverse_layer_idx": self.scale_by_layer,
        });
        if !self.has_own_rates() {
            RATES.iter().for_each(|key| own[key] = self.dropout.into());
        }
        if self.qk_layernorm {
            own["qk_layernorm"] = true.into();
        }
        self.loaded.with(own)
    }

    fn has_own_rates(&self) -> bool {
        self.keeps_rates && self.dropout == 0.0
    }

    pub(super) fn use_own_dropout(&mut self) -> Result<()> {
        let [attention, embeddings, branches] = RATES.map(|key| self.loaded.rate(key, 0.1));
        self.own_rates = Some([attention?, embeddings?, branches?]);
        Ok(())
    }

    /// The dropout rates of the attention weights, the embeddings and the blocks' branches.
    pub(super) fn rates(&self) -> [f64; 3] {
        self.own_rates.filter(|_| self.has_own_rates()).unwrap_or([self.dropout; 3])
    }

    /// The width inside the MLP.
    pub(super) fn hidden_width(&self) -> usize {
        self.intermediate_size.unwrap_or(self.width.saturating_mul(4))
    }

    /// How many numbers the model has, with any adapters.
    pub fn parameter_count(&self) -> u128 {
        let [vocabulary, context, layers, width, hidden] =
            [self.vocabulary, self.context, self.layers, self.width, self.hidden_width()]
                .map(|size| size.min(u32::MAX as usize) as u128);
        let norms = if self.qk_layernorm { 4 * width / self.heads.max(1) as u128 } else { 0 };
        let adapters =
            self.holding.rank.unwrap_or(0).min(1 << 28) as u128 * (8 * width + 2 * hidden);
        let block = width * (4 * width + 2 * hidden + 9) + hidden + norms + adapters;
        let tables = if self.tied { vocabulary } else { 2 * vocabulary };
        layers * block + (tables + context + 2) * width
    }

    /// Fails if no model can have these settings. Each size is from 1 to 2²⁴.
    pub fn check(&self) -> Result<()> {
        check_layers("n_layer", self.layers)?;
        check_sizes(&[
            ("vocabulary (vocab_size)", self.vocabulary),
            ("context (n_positions)", self.context),
            ("number of heads (n_head)", self.heads),
            ("width (n_embd)", self.width),
            ("MLP's width (n_inner)", self.intermediate_size.unwrap_or(1)),
        ])?;
        let Self { heads, width, .. } = *self;
        if !width.is_multiple_of(heads) {
            return Err(Error::Setting(format!("{heads} heads do not divide the width {width}")));
        }
        check_rates("layer_norm_epsilon", self.epsilon, self.dropout)
    }
}
