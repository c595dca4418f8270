//! Describing a model to llama.cpp, which has a fixed program for each architecture and takes only
//! some settings from a file. A model that such a program would compute differently is refused.

use anyhow::{Context, Result, bail, ensure};

use super::container::Keys;
use crate::models::Config;
use crate::models::decoder::rope::{Frequencies, Rope, Scaling};
use crate::models::decoder::spec::{BlockSpec, DecoderSpec};
use crate::models::hf::json::activation_names;
use crate::ops::Activation;

/// llama.cpp's limit on the number of blocks, and on the number of a block's experts.
const MAX_COUNT: usize = 512;

/// A model that llama.cpp computes as halfstep does.
pub struct Architecture {
    /// llama.cpp's name for the family.
    name: &'static str,
    pub spec: DecoderSpec,
    shared_heads: usize,
}

impl Architecture {
    pub fn of(config: &Config) -> Result<Self> {
        let spec = config.spec()?;
        let has_experts = spec.blocks.iter().any(|block| block.router.is_some());
        let name = match config.model_type() {
            "mistral" => "llama",
            "qwen3_moe" if has_experts => "qwen3moe",
            "qwen3_moe" => "qwen3",
            "gemma3_text" => "gemma3",
            same @ ("gpt2" | "llama" | "qwen2" | "qwen3" | "smollm3") => same,
            other => bail!("llama.cpp has no architecture for the model_type {other}"),
        };
        let architecture = Self { name, spec, shared_heads: config.cache_shape()[1] };
        architecture.check().with_context(|| format!("llama.cpp's {name} cannot compute it"))?;
        Ok(architecture)
    }

    fn first(&self) -> &BlockSpec {
        &self.spec.blocks[0]
    }

    fn heads(&self) -> usize {
        self.first().o_proj.inputs / self.first().head_size
    }

    /// Whether rotary embeddings turn neighbouring values of a head, and not its two halves.
    pub fn turns_neighbours(&self) -> bool {
        matches!(self.name, "llama" | "smollm3")
    }

    /// Returns what the queries must be multiplied by, for llama.cpp's scale of the scores to give the
    /// model's. llama.cpp takes any Gemma of 62 blocks for the 27B model, which has a scale of its own.
    pub fn query_gain(&self, block: &BlockSpec) -> f64 {
        let is_27b = self.name == "gemma3" && self.spec.blocks.len() == 62;
        let size = if is_27b { self.spec.width / self.heads() } else { block.head_size };
        block.score_scale * (size as f64).sqrt()
    }

    /// Returns each plain frequency over its scaled one, if the file must hold those as a tensor.
    pub fn slowdowns(&self) -> Option<Vec<f32>> {
        let Rope { head_size, global, .. } = self.spec.rope?;
        let slowdowns = global.slowdowns(head_size).into_iter().map(|x| x as f32);
        matches!(global.scaling, Scaling::Llama3 { .. }).then(|| slowdowns.collect())
    }

    /// Returns the n for which every nth block of a Gemma is global, and the others are local.
    /// llama.cpp crashes if there is no global block.
    fn window_pattern(&self) -> Option<usize> {
        let blocks = &self.spec.blocks;
        let period = blocks.iter().position(|block| block.window.is_none())? + 1;
        let mut numbered = (1..).zip(blocks);
        numbered.all(|(n, block)| block.window.is_none() == (n % period == 0)).then_some(period)
    }

    fn check(&self) -> Result<()> {
        let Self { name, ref spec, .. } = *self;
        ensure!(
            spec.blocks.len() <= MAX_COUNT,
            "num_hidden_layers is past its limit of {MAX_COUNT}"
        );
        for (index, block) in spec.blocks.iter().enumerate() {
            self.check_attention(index, block)?;
            self.check_mlp(index, block)?;
        }
        ensure!(
            name != "gemma3" || self.window_pattern().is_some(),
            "layer_types or sliding_window_pattern must give full_attention layers, evenly spaced"
        );
        let Some(Rope { global, local, .. }) = spec.rope else { return Ok(()) };
        let has_local_blocks = spec.blocks.iter().any(|block| block.rope == Some(1));
        ensure!(
            !has_local_blocks || local.is_none_or(|local| local.scaling == Scaling::None),
            "rope_parameters scales the sliding_attention layers"
        );
        self.check_scaling(global)
    }

    fn check_attention(&self, index: usize, block: &BlockSpec) -> Result<()> {
        let Self { name, ref spec, .. } = *self;
        if let Some(window) = block.window.filter(|&keys| keys < spec.context && name != "gemma3") {
            bail!(
                "it would ignore the sliding_window of {window}; for texts up to that length, set \
                 max_position_embeddings to {window} in config.json"
            );
        }
        ensure!(
            !block.o_proj.has_bias || matches!(name, "gpt2" | "llama"),
            "it would not load the biases of attention_bias"
        );
        match name {
            "gpt2" => {
                ensure!(block.qk_norms.is_empty(), "it has no qk_layernorm");
                ensure!(
                    (self.query_gain(block) - 1.0).abs() < 1e-9,
                    "it needs scale_attn_weights true and scale_attn_by_inverse_layer_idx false"
                );
            }
            "qwen2" => ensure!(
                block.o_proj.inputs == spec.width,
                "it needs a head_dim of hidden_size / num_attention_heads"
            ),
            "smollm3" => ensure!(
                block.rope.is_none() == (index + 1).is_multiple_of(4),
                "it leaves rope out of every fourth layer, whatever no_rope_layers and \
                 no_rope_layer_interval say"
            ),
            _ => {}
        }
        Ok(())
    }

    fn check_mlp(&self, index: usize, block: &BlockSpec) -> Result<()> {
        let (key, fixed) = match self.name {
            "gpt2" => ("activation_function", Activation::GeluTanh),
            "gemma3" => ("hidden_activation", Activation::GeluTanh),
            _ => ("hidden_act", Activation::Silu),
        };
        let [own, theirs] = [block.activation, fixed].map(|x| activation_names(x)[0]);
        ensure!(own == theirs, "{key} is {own}, and it would use {theirs}");
        ensure!(
            !block.up.has_bias || matches!(self.name, "gpt2" | "llama"),
            "it would not load the biases of mlp_bias"
        );
        if self.name == "qwen3moe" {
            let router = block.router.with_context(|| {
                format!("layer {index} has no experts, by mlp_only_layers or decoder_sparse_step")
            })?;
            ensure!(router.normalizes, "norm_topk_prob is false, and it always normalizes");
            ensure!(
                router.layer.outputs <= MAX_COUNT,
                "num_experts is past its limit of {MAX_COUNT}"
            );
        }
        Ok(())
    }

    fn check_scaling(&self, rope: Frequencies) -> Result<()> {
        match rope.scaling {
            Scaling::Llama3 { .. } => ensure!(self.name == "llama", "it has no rope_type llama3"),
            Scaling::Yarn {
                factor,
                original,
                beta_slow,
                beta_fast,
                truncate,
                attention_factor,
            } => {
                let usual_gain = 1.0 + 0.1 * libm::log(factor);
                for (is_usual, key) in [
                    (factor >= 1.0, "factor below 1"),
                    (original == f64::from(original as u32), "original_max_position_embeddings"),
                    (beta_slow == 1.0, "beta_slow"),
                    (beta_fast == 32.0, "beta_fast"),
                    (truncate, "truncate"),
                    ((attention_factor - usual_gain).abs() < 1e-6, "attention_factor or mscale"),
                ] {
                    ensure!(is_usual, "it would not follow yarn's {key}");
                }
            }
            Scaling::None | Scaling::Linear { .. } => {}
        }
        Ok(())
    }

    /// Adds the keys that describe the model.
    pub fn describe(&self, keys: &mut Keys) {
        let Self { name, ref spec, shared_heads } = *self;
        let block = self.first();
        let mut sizes = vec![
            ("vocab_size", spec.vocabulary),
            ("context_length", spec.context),
            ("embedding_length", spec.width),
            ("block_count", spec.blocks.len()),
            ("feed_forward_length", block.up.outputs),
            ("attention.head_count", self.heads()),
            ("attention.head_count_kv", shared_heads),
            ("attention.key_length", block.head_size),
            ("attention.value_length", block.head_size),
        ];
        let epsilon = match name {
            "gpt2" => "attention.layer_norm_epsilon",
            _ => "attention.layer_norm_rms_epsilon",
        };
        let mut reals = vec![(epsilon, spec.final_norm.epsilon)];
        reals.extend(spec.logit_cap.map(|cap| ("final_logit_softcapping", cap)));
        keys.add("general.architecture", name);
        if let Some(Rope { head_size, global, local }) = spec.rope {
            sizes.push(("rope.dimension_count", head_size));
            reals.push(("rope.freq_base", global.base));
            let scaling = match global.scaling {
                Scaling::Linear { factor } => Some(("linear", factor)),
                Scaling::Yarn { factor, original, .. } => {
                    sizes.push(("rope.scaling.original_context_length", original as usize));
                    Some(("yarn", factor))
                }
                Scaling::None | Scaling::Llama3 { .. } => None,
            };
            if let Some((kind, factor)) = scaling {
                keys.add(&format!("{name}.rope.scaling.type"), kind);
                reals.push(("rope.scaling.factor", factor));
            }
            if let Some((local, window)) = local.zip(block.window) {
                reals.push(("rope.freq_base_swa", local.base));
                sizes.push(("attention.sliding_window", window.min(i32::MAX as usize)));
                sizes
                    .extend(self.window_pattern().map(|n| ("attention.sliding_window_pattern", n)));
            }
        }
        if let Some(router) = block.router {
            sizes.push(("expert_count", router.layer.outputs));
            sizes.push(("expert_used_count", router.chosen));
            sizes.push(("expert_feed_forward_length", block.up.outputs));
        }
        sizes.into_iter().for_each(|(key, size)| keys.add(&format!("{name}.{key}"), size as u32));
        reals.into_iter().for_each(|(key, real)| keys.add(&format!("{name}.{key}"), real as f32));
    }
}
