//! Mistral, which is Llama with a sliding window in every block.

use serde_json::json;

use super::llama::LLAMA;
use super::relatives::{Family, set_windows};

pub const MISTRAL: Family = Family {
    model_type: "mistral",
    class: "MistralForCausalLM",
    defaults: || {
        json!({
            "intermediate_size": 14_336,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
        })
    },
    bias_keys: &[],
    adapt: |spec, json| {
        // A null means no window, but a missing key means the first Mistral's.
        let window = json.get("sliding_window", Some(4096))?;
        set_windows(spec, json, window, |_| window.is_some())
    },
    ..LLAMA
};
