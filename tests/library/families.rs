//! The relatives of Llama. tests/peers/families.py holds their arithmetic against `transformers`.

use halfstep::models::Config;
use halfstep::nn::Module;
use halfstep::no_grad;
use serde_json::{Value, json};

use super::published::{greedy, lively, prompt, uncached};
use super::*;

/// Writes the `config.json` of a small model with these keys.
fn folder_with(model_type: &str, keys: Value) -> tempfile::TempDir {
    let mut all = json!({
        "model_type": model_type, "vocab_size": 37, "max_position_embeddings": 24, "hidden_size": 16,
        "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2,
        "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": null,
    });
    keys.as_object().unwrap().iter().for_each(|(key, value)| all[key] = value.clone());
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), all.to_string()).unwrap();
    folder
}

pub fn read(model_type: &str, keys: Value) -> Result<Config> {
    Config::read(folder_with(model_type, keys))
}

fn relatives() -> Result<[Config; 5]> {
    let yarn = json!({ "type": "yarn", "factor": 2, "original_max_position_embeddings": 12 });
    let gemma = json!({
        "sliding_window": 3, "sliding_window_pattern": 2, "rope_local_base_freq": 5,
        "rope_scaling": yarn, "final_logit_softcapping": 4, "query_pre_attn_scalar": 3,
    });
    Ok([
        read("mistral", json!({ "sliding_window": 4 }))?,
        read("qwen2", json!({ "rope_scaling": yarn }))?,
        read(
            "qwen3",
            json!({ "use_sliding_window": true, "sliding_window": 5, "max_window_layers": 1 }),
        )?,
        read("smollm3", json!({ "no_rope_layers": [1, 0] }))?,
        read("gemma3_text", gemma)?,
    ])
}

#[test]
fn every_relative_generates_with_a_cache_what_it_does_without() {
    on_each_device(|device| {
        for config in relatives()? {
            let model = lively(&config, device)?;
            for len in [2, 18] {
                let cached = model.generate(&prompt(len), &greedy(5))?;
                assert_eq!(cached, uncached(&model, &prompt(len), 5)?, "{config:?}, {len}");
            }
        }
        Ok(())
    });
}

#[test]
fn every_relative_counts_its_parameters_and_is_saved_as_it_was() -> Result<()> {
    let tokens = ids(&[1, 2, 3, 4, 5, 6, 7, 8], &[1, 8], Device::Cpu);
    for config in relatives()? {
        let model = lively(&config, Device::Cpu)?;
        let count: usize = model.parameters().iter().map(|x| x.value().len()).sum();
        assert_eq!(config.parameter_count(), count as u128);
        let folder = tempfile::tempdir().unwrap();
        model.save(&folder)?;
        let saved = Config::read(&folder)?;
        assert_eq!(
            (saved.model_type(), saved.settings()),
            (config.model_type(), config.settings())
        );
        let loaded = saved.load(&folder, Device::Cpu)?;
        assert_eq!(
            loaded.forward(&tokens)?.to_vec::<f32>()?,
            model.forward(&tokens)?.to_vec::<f32>()?
        );
    }
    Ok(())
}

#[test]
fn a_token_reaches_as_far_as_the_windows_of_all_layers_together() {
    on_each_device(|device| {
        let model = lively(&read("mistral", json!({ "sliding_window": 4 }))?, device)?;
        let logits = |first| {
            no_grad(|| model.forward(&ids(&[first, 2, 3, 4, 5, 6, 7, 8, 9], &[1, 9], device)))
        };
        let moved = (logits(0)? - logits(1)?)?.abs()?.max(-1)?.gt(0)?.to_vec::<u8>()?;
        assert_eq!(moved, [1, 1, 1, 1, 1, 1, 1, 0, 0]);
        Ok(())
    });
}

#[test]
fn gemmas_cap_bounds_its_logits_and_enters_its_loss() {
    on_each_device(|device| {
        let model =
            lively(&read("gemma3_text", json!({ "final_logit_softcapping": 0.5 }))?, device)?;
        let tokens = ids(&[1, 2, 3], &[1, 3], device);
        let logits = model.forward(&tokens)?;
        assert!((0.49..=0.5).contains(&logits.abs()?.max(..)?.item()?));
        let want = halfstep::ops::cross_entropy(&logits, &tokens)?.item()?;
        assert_eq!(model.loss(&tokens, &tokens)?.item()?, want);
        Ok(())
    });
}

#[test]
fn a_setting_that_is_not_honoured_is_refused_by_name() {
    let llama3 =
        json!({ "rope_type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 4 });
    let cases = [
        ("llama", json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } }), "dynamic"),
        ("qwen2", json!({ "rope_parameters": { "rope_type": "longrope" } }), "longrope"),
        ("llama", json!({ "rope_scaling": { "type": "linear" } }), "factor is missing"),
        ("llama", json!({ "rope_scaling": { "type": "linear", "factor": 0 } }), "factor 0"),
        ("llama", json!({ "rope_scaling": llama3 }), "high_freq_factor"),
        ("qwen3", json!({ "rope_parameters": { "full_attention": {} } }), "full_attention"),
        (
            "qwen3",
            json!({ "rope_parameters": { "partial_rotary_factor": 0.5 } }),
            "partial_rotary_factor",
        ),
        ("qwen3", json!({ "per_layer_config": { "0": { "head_dim": 4 } } }), "per_layer_config"),
        ("qwen3", json!({ "layer_types": ["full_attention"] }), "1 entries for 2 layers"),
        (
            "qwen3",
            json!({ "layer_types": ["linear_attention", "full_attention"] }),
            "linear_attention",
        ),
        (
            "qwen2",
            json!({ "layer_types": ["sliding_attention", "full_attention"] }),
            "sliding_window",
        ),
        ("mistral", json!({ "sliding_window": 0 }), "sliding_window"),
        ("mistral", json!({ "sliding_window": -1 }), "sliding_window"),
        ("smollm3", json!({ "no_rope_layers": [1] }), "no_rope_layers"),
        ("smollm3", json!({ "no_rope_layer_interval": 0 }), "no_rope_layer_interval"),
        ("smollm3", json!({ "no_rope_layer_interval": null }), "no_rope_layer_interval"),
        ("gemma3_text", json!({ "sliding_window_pattern": 0 }), "sliding_window_pattern"),
        ("gemma3_text", json!({ "attn_logit_softcapping": 50 }), "attn_logit_softcapping"),
        (
            "gemma3_text",
            json!({ "use_bidirectional_attention": true }),
            "use_bidirectional_attention",
        ),
        ("gemma3_text", json!({ "rope_parameters": { "rope_theta": 5 } }), "rope_theta"),
        ("gemma3_text", json!({ "query_pre_attn_scalar": 0 }), "query_pre_attn_scalar"),
        ("gemma3", json!({}), "gemma3_text"),
        ("qwen3", json!({ "quantization_config": { "quant_method": "awq" } }), "awq"),
        (
            "qwen3",
            json!({ "transformers_weights": "../other.safetensors" }),
            "transformers_weights",
        ),
        ("qwen3", json!({ "transformers_weights": "model.bin" }), "transformers_weights"),
    ];
    for (model_type, keys, cause) in cases {
        assert_refused(read(model_type, keys), &["config.json", cause]);
    }
    let Ok(Config::Llama(mut mistral)) = read("mistral", json!({})) else { panic!() };
    mistral.mlp_bias = true;
    assert_refused(mistral.check(), &["mistral has no mlp_bias"]);
}

/// `transformers` loads such a folder only on a GPU, so the peer test has none like it.
#[test]
fn the_last_block_of_an_fp8_matrix_may_be_short() -> Result<()> {
    use safetensors::Dtype::{F8_E4M3, F32};
    use safetensors::tensor::TensorView;

    const NAME: &str = "model.layers.0.mlp.up_proj.weight";
    let fp8 = json!({ "quant_method": "fp8", "weight_block_size": [16, 16] });
    let folder = folder_with("qwen3", json!({ "quantization_config": fp8 }));
    let config = Config::read(&folder)?;
    assert_eq!(config.to_json().get("quantization_config"), None);
    let dense = tempfile::tempdir().unwrap();
    config.create(Device::Cpu)?.save(&dense)?;
    let bytes = std::fs::read(dense.path().join("model.safetensors")).unwrap();
    let load = |scales: &[f32]| {
        let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.retain(|(name, _)| name != NAME);
        // 0x38 is 1 in E4M3.
        tensors
            .push((NAME.into(), TensorView::new(F8_E4M3, vec![24, 16], &[0x38; 24 * 16]).unwrap()));
        let scales = TensorView::new(F32, vec![scales.len(), 1], bytemuck::cast_slice(scales));
        tensors.push((format!("{NAME}_scale_inv"), scales.unwrap()));
        safetensors::serialize_to_file(tensors, None, &folder.path().join("model.safetensors"))
            .unwrap();
        config.load(&folder, Device::Cpu)
    };
    let weight = load(&[2.0, 3.0])?.parameters_matching(NAME)?[0].value().to_vec::<f32>()?;
    assert_eq!(weight, [vec![2.0; 16 * 16], vec![3.0; 8 * 16]].concat());
    assert_refused(load(&[1.0; 5]).map(drop), &["up_proj", "scales of [5, 1]"]);
    Ok(())
}
