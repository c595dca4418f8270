//! Qwen2, which is Llama with biases on the queries, keys and values, and Qwen3, which normalizes
//! each head's queries and keys instead.

use serde_json::{Value, json};

use super::llama::{LLAMA, LlamaConfig};
use super::relatives::{Family, set_windows};
use crate::Result;
use crate::models::decoder::spec::DecoderSpec;
use crate::models::hf::json::Json;

pub const QWEN2: Family = Family {
    model_type: "qwen2",
    class: "Qwen2ForCausalLM",
    defaults,
    bias_keys: &[],
    adapt: |spec, json| {
        let layers = spec.blocks.iter_mut().flat_map(|block| &mut block.qkv);
        layers.for_each(|layer| layer.has_bias = true);
        windows(spec, json)
    },
    ..LLAMA
};

pub const QWEN3: Family = Family {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    defaults: || {
        let mut defaults = defaults();
        defaults["head_dim"] = 128.into();
        defaults
    },
    bias_keys: &["attention_bias"],
    adapt: |spec, json| {
        spec.blocks.iter_mut().for_each(|block| block.add_qk_norms());
        windows(spec, json)
    },
    ..LLAMA
};

impl LlamaConfig {
    /// Returns the settings of [`LlamaConfig::new`] for a Qwen3, which also normalizes each head's
    /// queries and keys.
    pub fn qwen3(
        vocabulary: usize,
        context: usize,
        layers: usize,
        heads: usize,
        width: usize,
    ) -> Self {
        let mut config = Self::new(vocabulary, context, layers, heads, width);
        config.family = &QWEN3;
        config
    }
}

fn defaults() -> Value {
    json!({
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
    })
}

/// Published configs name a window even when `use_sliding_window` turns it off.
fn windows(spec: &mut DecoderSpec, json: &Json) -> Result<()> {
    let is_used = json.get("use_sliding_window", false)?;
    let window = json.get("sliding_window", Some(4096))?.filter(|_| is_used);
    let first = json.get("max_window_layers", 28)?;
    set_windows(spec, json, window, |index| window.is_some() && index >= first)
}
