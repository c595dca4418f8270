//! `halfstep export`. The peer tests hold its files against llama.cpp itself.

use std::fs;

use halfstep::models::{Config, LlamaConfig};
use halfstep::nn::StateDict;
use halfstep::{DType, Device};
use serde_json::json;

use super::*;

/// The numbers of the encodings in a GGUF file.
const F32: u32 = 0;
const F16: u32 = 1;
const Q4_0: u32 = 2;
const Q8_0: u32 = 8;
const BF16: u32 = 30;

/// Returns the encoding of a tensor, which the header has after the tensor's name, rank and sizes.
fn encoding(file: &[u8], name: &str) -> u32 {
    let entry = [&(name.len() as u64).to_le_bytes(), name.as_bytes()].concat();
    let at = file.windows(entry.len()).position(|x| x == entry).unwrap() + entry.len();
    let number = |at: usize| u32::from_le_bytes(file[at..at + 4].try_into().unwrap());
    number(at + 4 + 8 * number(at) as usize)
}

/// A place with a trained GPT-2 in `run`, whose rows are whole blocks.
fn trained() -> Place {
    let place = Place::new();
    place.train("--width 32 --out run");
    place
}

impl Place {
    fn export(&self, flags: &str) -> Vec<u8> {
        self.run(&format!("export --out out.gguf {flags}"));
        fs::read(self.path("out.gguf")).unwrap()
    }

    /// Changes the keys of a JSON file to those of the object `changes`.
    pub fn change_keys(&self, name: &str, changes: &Value) {
        let mut all: Value = serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap();
        changes.as_object().unwrap().iter().for_each(|(key, value)| all[key] = value.clone());
        self.write(name, all.to_string());
    }
}

#[test]
fn a_matrix_gets_the_16_bits_that_change_it_least() -> halfstep::Result<()> {
    let place = trained();
    let file = place.export("--from run");
    assert_eq!(encoding(&file, "blk.0.ffn_up.weight"), F16);
    assert_eq!(encoding(&file, "blk.0.ffn_up.bias"), F32);

    let folder = place.path("run/model");
    let model = Config::read(&folder)?.load(&folder, Device::Cpu)?;
    let up = &model.parameters_matching("c_fc.weight")?[0];
    up.set(&(up.value().detach() * 1e7)?)?;
    model.save(&folder)?;
    let file = place.export("--from run");
    assert_eq!(encoding(&file, "blk.0.ffn_up.weight"), BF16);
    assert_eq!(encoding(&file, "blk.0.ffn_down.weight"), F16);

    // FP16 would round the smallest of these values again.
    let down = &model.parameters_matching("mlp.c_proj.weight")?[0];
    down.set(&(down.value().detach() * 1e-3)?)?;
    model.save_as(&folder, DType::BF16)?;
    assert_eq!(encoding(&place.export("--from run"), "blk.0.ffn_down.weight"), BF16);
    Ok(())
}

#[test]
fn a_quantized_model_keeps_its_integers() -> halfstep::Result<()> {
    let place = trained();
    for (bits, kind, flip) in [(8, Q8_0, 0), (4, Q4_0, 0x88)] {
        let quantize = format!("quantize --device cpu --from run --bits {bits}");
        place.run(&format!("{quantize} --out nearest{bits}"));
        let direct = place.export(&format!("--from run --bits {bits}"));
        assert!(direct == place.export(&format!("--from nearest{bits}")));

        place.run(&format!("{quantize} --data text.txt --out calibrated{bits}"));
        let file = place.export(&format!("--from calibrated{bits}"));
        assert!(file != direct);
        assert_eq!(encoding(&file, "blk.0.ffn_up.weight"), kind);
        assert_eq!(encoding(&file, "token_embd.weight"), Q8_0);
        let stored = StateDict::open(place.path(&format!("calibrated{bits}/model.safetensors")))?;
        let part = |name: &str| stored.get(&format!("transformer.h.0.mlp.c_fc.{name}"));
        let codes = part("codes")?.to_vec::<u8>()?;
        let mut blocks = Vec::new();
        for (scale, codes) in part("scales")?.to_vec::<f32>()?.iter().zip(codes.chunks(4 * bits)) {
            blocks.extend(half::f16::from_f32(*scale).to_le_bytes());
            blocks.extend(codes.iter().map(|byte| byte ^ flip));
        }
        assert!(file.windows(blocks.len()).any(|x| x == blocks));
    }
    place.refuses("export --from nearest8 --bits 4 --out x.gguf", &["quantized to 8 bits"]);
    place.refuses("export --from nearest8 --bits 16 --out x.gguf", &["quantized to 8 bits"]);
    Ok(())
}

#[test]
fn rows_that_are_no_whole_blocks_get_16_bits_and_the_user_is_told() {
    let place = Place::new();
    place.train("--out run");
    let words = said(&place.run("export --from run --bits 4 --out out.gguf").1);
    assert!(words.contains("4 of the matrices get 16 bits"), "{words}");
    let file = fs::read(place.path("out.gguf")).unwrap();
    assert_eq!(encoding(&file, "blk.0.ffn_up.weight"), F16);
    assert_eq!(encoding(&file, "blk.0.ffn_down.weight"), Q4_0);
}

#[test]
fn an_adapter_and_a_checkpoint_export_as_their_merged_model_does() {
    let place = trained();
    let flags = "--lora 2 --lora-alpha 6 --lora-targets c_fc --steps 2 --precision fp32 --sample 0";
    place.run(&format!("train --device cpu --from run --data text.txt {flags} --out tuned"));
    let merged = place.export("--from tuned/model");
    assert!(merged != place.export("--from run"));
    assert!(merged == place.export("--from tuned/adapter"));
    assert!(merged == place.export("--from tuned/checkpoints/step-00000002"));
}

#[test]
fn the_chat_template_is_stored_and_its_own_system_turn_is_named_for_ollama() {
    let place = trained();
    let template = "{% if messages[0].role != 'system' %}the fox. {% endif %}\
                    {% for message in messages %}{{ message.content }}. {% endfor %}";
    place.write("run/model/chat_template.jinja", template);
    let words = said(&place.run("export --from run --out out.gguf").1);
    assert!(words.contains("SYSTEM \"the fox\""), "{words}");
    let file = fs::read(place.path("out.gguf")).unwrap();
    assert!(file.windows(template.len()).any(|x| x == template.as_bytes()));
}

#[test]
fn no_other_file_is_replaced_and_a_failure_keeps_the_earlier_export() {
    let place = trained();
    let earlier = place.export("--from run");
    let before = contents(place.0.path());
    for out in ["run/model/model.safetensors", "text.txt"] {
        place.refuses(&format!("export --from run --out {out}"), &["not a GGUF file"]);
    }
    place.refuses("export --from run --out run", &["not a file"]);
    place.refuses("export --from run --out nowhere/x.gguf", &["no folder nowhere"]);
    #[cfg(unix)]
    {
        let output = place.shell("ulimit -f 8; \"$0\" export --from run --bits 8 --out out.gguf");
        assert_eq!(output.status.code(), Some(1), "{}", said(&output));
    }
    assert!(contents(place.0.path()) == before);

    // The second block is missed only after the first is written.
    place.change_keys("run/model/config.json", &json!({ "n_layer": 2 }));
    place.refuses("export --from run --out out.gguf", &["h.1.", "missing"]);
    assert!(fs::read(place.path("out.gguf")).unwrap() == earlier);
    assert!(!place.path("out.gguf.partial").exists());
}

#[test]
fn a_model_that_llama_cpp_would_compute_differently_is_refused_by_the_settings_name() {
    let place = trained();
    let yarn = |key: &str, value: Value| json!({ "rope_parameters": { "rope_type": "yarn", "factor": 4, key: value } });
    let llama3 =
        json!({ "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4 });
    let [local, global] = ["sliding_attention", "full_attention"];
    let scaled_local = json!({ local: { "rope_type": "linear", "factor": 2 } });
    let window = json!({ "use_sliding_window": true, "sliding_window": 8, "max_window_layers": 3 });
    for (kind, mut config, word) in [
        ("gpt2", json!({ "activation_function": "relu" }), "activation_function is relu"),
        ("gpt2", json!({ "activation_function": "gelu" }), "activation_function is gelu"),
        ("gpt2", json!({ "scale_attn_weights": false }), "scale_attn_weights"),
        ("gpt2", json!({ "scale_attn_by_inverse_layer_idx": true }), "inverse_layer_idx"),
        ("halfstep_gpt", json!({ "qk_layernorm": true }), "qk_layernorm"),
        ("llama", json!({ "hidden_act": "gelu" }), "hidden_act"),
        ("llama", yarn("beta_fast", json!(16)), "beta_fast"),
        ("llama", yarn("beta_slow", json!(2)), "beta_slow"),
        ("llama", yarn("truncate", json!(false)), "truncate"),
        ("llama", yarn("attention_factor", json!(1)), "attention_factor"),
        ("mistral", json!({}), "sliding_window of 4096"),
        ("qwen2", window, "sliding_window of 8"),
        ("qwen2", json!({ "head_dim": 8 }), "head_dim"),
        ("qwen3", json!({ "attention_bias": true }), "attention_bias"),
        ("qwen3", json!({ "rope_scaling": llama3 }), "llama3"),
        ("qwen3_moe", json!({}), "norm_topk_prob"),
        ("qwen3_moe", json!({ "norm_topk_prob": true, "mlp_only_layers": [1] }), "mlp_only_layers"),
        ("smollm3", json!({ "no_rope_layer_interval": 2 }), "no_rope_layer_interval"),
        ("smollm3", json!({ "mlp_bias": true }), "mlp_bias"),
        ("gemma3_text", json!({ "layer_types": [local, global, global, local] }), "layer_types"),
        (
            "gemma3_text",
            json!({ "rope_parameters": scaled_local, "sliding_window_pattern": 2 }),
            "scales the sliding_attention",
        ),
        ("gemma3_text", json!({ "hidden_activation": "silu" }), "hidden_activation"),
        ("gemma3_text", json!({}), "sliding_window_pattern"),
    ] {
        config["model_type"] = kind.into();
        config["num_hidden_layers"] = 4.into();
        place.write("run/model/config.json", config.to_string());
        place.refuses("export --from run --out out.gguf", &["llama.cpp", word]);
    }
    assert!(!place.path("out.gguf").exists());
}

#[test]
fn a_tokenizer_that_llama_cpp_would_run_differently_is_refused() -> halfstep::Result<()> {
    let place = Place::new();
    let model = Config::Llama(LlamaConfig::new(300, 16, 1, 2, 32)).create(Device::Cpu)?;
    model.save(place.path("model"))?;
    let export = "export --from model --out out.gguf";
    place.refuses(export, &["no tokenizer.json"]);

    let bytes = |space: bool| json!({ "type": "ByteLevel", "add_prefix_space": space, "trim_offsets": true });
    let vocabulary = json!({ "a": 0, "b": 1, "ab": 2, "</s>": 3 });
    let bpe = |key: &str, value: Value| {
        let mut model = json!({ "type": "BPE", "vocab": vocabulary, "merges": ["a b"] });
        model[key] = value;
        model
    };
    let plain = json!({ "pre_tokenizer": bytes(false), "model": bpe("dropout", Value::Null) });
    place.write("model/tokenizer.json", plain.to_string());
    place.refuses(export, &["no eos_token"]);
    place.write("model/tokenizer_config.json", r#"{"eos_token": "</s>"}"#);
    place.run(export);

    let digits = json!({ "type": "Digits", "individual_digits": false });
    let sequence = json!({ "type": "Sequence", "pretokenizers": [digits, bytes(false)] });
    let stripped = json!({
        "id": 3, "content": "</s>", "lstrip": true,
        "rstrip": false, "single_word": false, "normalized": false, "special": true,
    });
    let metaspace = json!({ "type": "Metaspace", "replacement": "▁" });
    let mut fallback = bpe("byte_fallback", json!(true));
    let without_bytes = json!({ "pre_tokenizer": metaspace, "model": fallback });
    fallback["merges"] = json!([]);
    for (changes, word) in [
        (json!({ "normalizer": { "type": "Lowercase" } }), "Lowercase"),
        (json!({ "pre_tokenizer": bytes(true) }), "add_prefix_space"),
        (json!({ "pre_tokenizer": sequence }), "Digits"),
        (json!({ "pre_tokenizer": metaspace }), "byte_fallback"),
        (json!({ "model": bpe("ignore_merges", json!(true)) }), "ignore_merges"),
        (json!({ "model": bpe("end_of_word_suffix", json!("</w>")) }), "end_of_word_suffix"),
        (json!({ "model": bpe("vocab", json!({ "a": 0, "b": 1, "ab": 300 })) }), "id 300"),
        (json!({ "model": { "type": "Unigram", "vocab": [["a", 0.0]] } }), "Unigram"),
        (json!({ "added_tokens": [stripped] }), "lstrip"),
        (without_bytes, "<0x00>"),
        (
            json!({ "pre_tokenizer": metaspace, "model": fallback }),
            "no merge makes the token \"ab\"",
        ),
    ] {
        place.write("model/tokenizer.json", plain.to_string());
        place.change_keys("model/tokenizer.json", &changes);
        place.refuses(export, &["tokenizer", word]);
    }
    Ok(())
}
