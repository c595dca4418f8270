//! Gemma 3's text model. Most of its blocks are local: they have a sliding window, and rotary
//! embeddings of their own. Each branch has a norm after it too.

use serde_json::{Value, json};

use super::relatives::{Family, set_windows};
use super::rope_keys::{RopeKeys, take_object};
use crate::models::decoder::spec::{DecoderSpec, NormKind, NormSpec};
use crate::models::hf::json::Json;
use crate::{Error, Result};

pub const GEMMA3: Family = Family {
    model_type: "gemma3_text",
    class: "Gemma3ForCausalLM",
    defaults: || {
        json!({
            "vocab_size": 262_208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131_072,
            "pad_token_id": 0,
            "tie_word_embeddings": true,
        })
    },
    bias_keys: &["attention_bias"],
    activation_key: "hidden_activation",
    adapt,
};

fn adapt(spec: &mut DecoderSpec, json: &Json) -> Result<()> {
    json.require("attn_logit_softcapping", Value::Null)?;
    json.require("use_bidirectional_attention", json!(false))?;
    let pattern = json.interval("sliding_window_pattern", 6)?;
    let window = json.get("sliding_window", Some(4096))?;
    set_windows(spec, json, window, |index| (index + 1) % pattern != 0)?;

    spec.embedding_scale = (spec.width as f64).sqrt();
    spec.logit_cap = json.positive("final_logit_softcapping")?;
    spec.final_norm.kind = NormKind::ZeroCenteredRms;
    let norm = |path| NormSpec { path, ..spec.final_norm };
    let score_scale = json.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip();
    for block in &mut spec.blocks {
        block.attention_norm = norm("input_layernorm");
        block.mlp_norm = norm("pre_feedforward_layernorm");
        block.branch_norms =
            vec![norm("post_attention_layernorm"), norm("post_feedforward_layernorm")];
        block.add_qk_norms();
        block.score_scale = score_scale;
        block.rope = Some(block.window.is_some().into());
    }
    Ok(())
}

/// Takes the keys of the global and the local rotary embeddings out of `json`.
pub fn take_ropes(json: &mut Json) -> Result<[RopeKeys; 2]> {
    let mut by_type = take_object(json, "rope_parameters")?;
    let mut global = take_object(&mut by_type, "full_attention")?;
    let local = take_object(&mut by_type, "sliding_attention")?;
    if let Some(key) = by_type.0.keys().next() {
        return Err(Error::Setting(format!("{key:?} in rope_parameters is not a layer type")));
    }
    global.0.extend(take_object(json, "rope_scaling")?.0);
    // `transformers` would not find this key in a layer type's object.
    [&global, &local].iter().try_for_each(|keys| keys.require("truncate", json!(true)))?;
    Ok([
        RopeKeys::new(global, json.get("rope_theta", 1e6)?)?,
        RopeKeys::new(local, json.get("rope_local_base_freq", 1e4)?)?,
    ])
}
