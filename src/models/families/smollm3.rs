//! SmolLM3, which is Llama with no rotary embeddings in every fourth block.

use serde_json::json;

use super::ensure;
use super::llama::LLAMA;
use super::relatives::{Family, set_windows};
use crate::Result;
use crate::models::decoder::spec::DecoderSpec;
use crate::models::hf::json::Json;

pub const SMOLLM3: Family = Family {
    model_type: "smollm3",
    class: "SmolLM3ForCausalLM",
    defaults: || {
        json!({
            "vocab_size": 128_256,
            "hidden_size": 2048,
            "num_hidden_layers": 36,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "max_position_embeddings": 32_768,
            "rope_theta": 2e6,
            "pad_token_id": 128_004,
            "tie_word_embeddings": true,
        })
    },
    adapt,
    ..LLAMA
};

fn adapt(spec: &mut DecoderSpec, json: &Json) -> Result<()> {
    let layers = spec.blocks.len();
    // Despite the key's name, a 1 means that the layer has rotary embeddings.
    let has_rope: Vec<usize> = match json.get("no_rope_layers", None)? {
        Some(listed) => listed,
        None => {
            let interval = json.interval("no_rope_layer_interval", 4)?;
            (1..=layers).map(|number| number % interval).collect()
        }
    };
    let listed = has_rope.len();
    ensure(listed >= layers, format!("no_rope_layers has {listed} entries for {layers} layers"))?;
    for (block, &has_rope) in spec.blocks.iter_mut().zip(&has_rope) {
        block.rope.take_if(|_| has_rope == 0);
    }
    let is_used = json.get("use_sliding_window", false)?;
    let window = json.get("sliding_window", None)?.filter(|_| is_used);
    set_windows(spec, json, window, |index| window.is_some() && has_rope[index] == 0)
}
