//! Qwen3's mixture of experts, which has Qwen3's attention, and experts in place of some or all MLPs.

use serde_json::json;

use super::qwen::QWEN3;
use super::relatives::Family;
use super::{check_count, check_sizes, ensure};
use crate::models::decoder::spec::{DecoderSpec, ProjectionKind, ProjectionSpec, RouterSpec};
use crate::models::hf::json::Json;
use crate::{Error, Result};

/// The limit on the experts of a block, which keeps the size of their stack from overflowing.
const MAX_EXPERTS: usize = 1 << 14;

pub const QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    class: "Qwen3MoeForCausalLM",
    defaults: || {
        json!({
            "vocab_size": 151_936,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 24,
            "num_key_value_heads": 4,
            "max_position_embeddings": 32_768,
        })
    },
    adapt,
    ..QWEN3
};

fn adapt(spec: &mut DecoderSpec, json: &Json) -> Result<()> {
    let reason = "output_router_logits is true, but the loss that balances the experts is not \
                  implemented; set it to false";
    ensure(!json.get("output_router_logits", false)?, reason.into())?;
    // Unlike Qwen3, this family has the window in every block if it has one at all.
    let is_windowed = json.get("use_sliding_window", false)?;
    let window = json.get("sliding_window", Some(4096))?.filter(|_| is_windowed);
    ensure(window != Some(0), "sliding_window cannot be 0".into())?;
    for block in &mut spec.blocks {
        block.add_qk_norms();
        block.window = window;
    }

    let experts = match [json.get("num_experts", None)?, json.get("num_local_experts", None)?] {
        [Some(old), Some(new)] if old != new => {
            let reason = format!("num_experts is {old}, but num_local_experts is {new}");
            return Err(Error::Setting(reason));
        }
        [old, new] => old.or(new).unwrap_or(128),
    };
    if experts == 0 {
        return Ok(());
    }
    let chosen = json.get("num_experts_per_tok", 8)?;
    let inner = json.get("moe_intermediate_size", 768)?;
    check_count("number of experts (num_experts)", experts, MAX_EXPERTS)?;
    check_count("number of experts for a token (num_experts_per_tok)", chosen, experts)?;
    check_sizes(&[("experts' width (moe_intermediate_size)", inner)])?;
    let normalizes = json.get("norm_topk_prob", false)?;
    let step = json.interval("decoder_sparse_step", 1)?;
    let dense: Vec<i64> = json.get("mlp_only_layers", None)?.unwrap_or_default();
    let width = spec.width;
    let layer = |kind, path, inputs, outputs| ProjectionSpec {
        kind,
        ..ProjectionSpec::new(path, inputs, outputs, false)
    };
    let stack =
        |path, inputs, outputs| layer(ProjectionKind::Experts(experts), path, inputs, outputs);
    for (index, block) in spec.blocks.iter_mut().enumerate() {
        if (index + 1).is_multiple_of(step) && !dense.contains(&(index as i64)) {
            let layer = layer(ProjectionKind::Router, "mlp.gate", width, experts);
            block.router = Some(RouterSpec { layer, chosen, normalizes });
            block.gate = Some(stack("mlp.experts.gate_proj", width, inner));
            block.up = stack("mlp.experts.up_proj", width, inner);
            block.down = stack("mlp.experts.down_proj", inner, width);
        }
    }
    Ok(())
}
