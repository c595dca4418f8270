use std::path::Path;

use halfstep::lab::profile;
use halfstep::models::{Config, Gpt, GptConfig, LanguageModel, LlamaConfig};
use halfstep::nn::Module;
use halfstep::ops::Activation;
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{Phase, Precision, record_launches};
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde_json::{Value, json};

use super::*;

fn config() -> GptConfig {
    GptConfig::new(11, 6, 2, 2, 8)
}

type Model = Box<dyn LanguageModel>;

fn logits(model: &Model) -> Vec<f32> {
    values(&model.forward(&ids(&[1, 5, 10, 0], &[1, 4], model.device())).unwrap())
}

fn load(folder: &Path) -> Result<Model> {
    Config::read(folder)?.load(folder, Device::Cpu)
}

fn saved() -> (Model, tempfile::TempDir) {
    let model = Config::Gpt(config()).create(Device::Cpu).unwrap();
    let folder = tempfile::tempdir().unwrap();
    model.save(folder.path()).unwrap();
    (model, folder)
}

type Stored = Vec<(String, Dtype, Vec<usize>, Vec<u8>)>;

/// Removes the folder's weights, and returns them.
fn take_weights(folder: &Path) -> Stored {
    let bytes = std::fs::read(folder.join("model.safetensors")).unwrap();
    std::fs::remove_file(folder.join("model.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    file.iter()
        .map(|(name, x)| (name.into(), x.dtype(), x.shape().into(), x.data().into()))
        .collect()
}

fn put_weights(path: &Path, tensors: &[(String, Dtype, Vec<usize>, Vec<u8>)]) {
    let views = tensors.iter().map(|(name, dtype, shape, data)| {
        (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
    });
    safetensors::serialize_to_file(views, None, path).unwrap();
}

fn edited_weights(edit: impl FnOnce(&mut Stored, usize)) -> (Model, Result<Model>) {
    let (model, folder) = saved();
    let mut tensors = take_weights(folder.path());
    let table = tensors.iter().position(|x| x.0 == "transformer.wte.weight").unwrap();
    edit(&mut tensors, table);
    put_weights(&folder.path().join("model.safetensors"), &tensors);
    (model, load(folder.path()))
}

fn edited_config(key: &str, value: Value) -> Result<Model> {
    let (_, folder) = saved();
    let path = folder.path().join("config.json");
    let mut json: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    json[key] = value;
    std::fs::write(&path, format!("\u{feff}{json:#}").replace('\n', "\r\n")).unwrap();
    load(folder.path())
}

#[test]
fn every_setting_survives_a_save_and_a_load() {
    on_each_device(|device| {
        let mut gpt = config();
        gpt.tied = false;
        gpt.intermediate_size = Some(5);
        gpt.activation = Activation::Gelu;
        gpt.epsilon = 0.1;
        gpt.scale_by_head_size = false;
        gpt.scale_by_layer = true;
        let mut llama = LlamaConfig::new(11, 6, 2, 4, 9);
        llama.tied = true;
        llama.shared_heads = 2;
        llama.head_size = 6;
        llama.rotary_base = 3.0;
        llama.attention_bias = true;
        llama.mlp_bias = true;
        llama.activation = Activation::Relu;
        llama.epsilon = 0.1;
        for config in [
            Config::Gpt(gpt),
            Config::Llama(llama),
            Config::Llama(LlamaConfig::new(11, 6, 1, 2, 8)),
        ] {
            let model = config.create(device)?;
            let folder = tempfile::tempdir().unwrap();
            let count: usize = model.parameters().iter().map(|p| p.value().len()).sum();
            assert_eq!(count as u128, config.parameter_count());
            model.save(folder.path())?;
            assert_eq!(logits(&Config::read(&folder)?.load(&folder, device)?), logits(&model));
        }
        Ok(())
    });
}

#[test]
fn a_llamas_settings_are_read_in_their_old_and_new_forms_or_refused() {
    let read = |mut keys: Value| {
        let folder = tempfile::tempdir().unwrap();
        keys["model_type"] = "llama".into();
        std::fs::write(folder.path().join("config.json"), keys.to_string()).unwrap();
        Config::read(&folder)
    };
    for keys in [
        json!({"rope_theta": 5, "rope_scaling": null}),
        json!({"rope_parameters": {"rope_theta": 5.0}}),
    ] {
        assert!(
            matches!(read(keys), Ok(Config::Llama(config)) if config.rotary_base == 5.0 && config.head_size == 128)
        );
    }
    assert_refused(read(json!({"partial_rotary_factor": 0.5})), &["partial_rotary_factor"]);
    assert_refused(read(json!({"num_key_value_heads": 5})), &["num_key_value_heads"]);
    assert_refused(read(json!({"head_dim": 7})), &["head_dim"]);
}

#[test]
fn a_llamas_padding_token_gets_no_gradient_as_an_input() {
    on_each_device(|device| {
        let mut config = LlamaConfig::new(3, 4, 1, 1, 2);
        config.padding_id = Some(-1);
        let model = Config::Llama(config).create(device)?;
        let tokens = ids(&[0, 2, 1], &[1, 3], device);
        let rows = gradient(&model.loss(&tokens, &tokens)?, &model.parameters()[0].value());
        assert_eq!(
            rows.iter().map(|&x| x == 0.0).collect::<Vec<_>>(),
            [false, false, false, false, true, true]
        );
        Ok(())
    });
}

#[test]
fn a_whole_models_step_is_three_launches() {
    on_each_device(|device| {
        let model = Gpt::new(&config(), device)?;
        let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01))
            .clip_norm(1.0)
            .precision(Precision::BF16);
        let tokens = ids(&[1, 2, 3], &[1, 3], device);
        let mut step = || {
            optimizer.backward(&optimizer.autocast(|| model.loss(&tokens, &tokens))?)?;
            optimizer.step()
        };
        step()?;
        let launches =
            record_launches(step)?.1.into_iter().filter(|launch| launch.phase == Phase::Optimizer);
        assert_eq!(
            launches.map(|launch| launch.name).collect::<Vec<_>>(),
            ["grad_squares", "decide_step", "adamw"]
        );
        Ok(())
    });
}

#[test]
fn the_layouts_that_transformers_has_written_all_load() {
    let edits: [fn(&mut Stored, usize); 4] = [
        |tensors, _| tensors.iter_mut().for_each(|x| x.0 = x.0.replace("transformer.", "")),
        |tensors, _| {
            tensors.push(("transformer.h.0.attn.bias".into(), Dtype::BOOL, vec![1], vec![1]))
        },
        |tensors, table| tensors[table].0 = "lm_head.weight".into(),
        |tensors, table| {
            tensors.push(tensors[table].clone());
            tensors[table].0 = "lm_head.weight".into();
        },
    ];
    for edit in edits {
        let (model, loaded) = edited_weights(edit);
        assert_eq!(logits(&loaded.unwrap()), logits(&model));
    }

    let (model, folder) = saved();
    let tensors = take_weights(folder.path());
    let mut index = json!({});
    for (i, shard) in tensors.chunks(10).enumerate() {
        put_weights(&folder.path().join(format!("{i}.safetensors")), shard);
        shard.iter().for_each(|x| index["weight_map"][&x.0] = format!("{i}.safetensors").into());
    }
    std::fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_eq!(logits(&load(folder.path()).unwrap()), logits(&model));
    std::fs::remove_file(folder.path().join("1.safetensors")).unwrap();
    assert_refused(load(folder.path()), &["1.safetensors"]);
}

#[test]
fn weights_in_16_bits_load_as_fp32() {
    let (model, loaded) = edited_weights(|tensors, table| {
        tensors[table].1 = Dtype::BF16;
        tensors[table].3 = tensors[table].3.chunks(4).flat_map(|x| [x[2], x[3]]).collect();
    });
    let table = |model: &Model| values(&model.parameters()[0].value());
    let cut: Vec<_> = table(&model).iter().map(|x| f32::from_bits(x.to_bits() & !0xffff)).collect();
    assert_eq!(table(&loaded.unwrap()), cut);
}

#[test]
fn damaged_weights_are_refused_by_name() {
    let refused =
        |edit: fn(&mut Stored, usize), words| assert_refused(edited_weights(edit).1, words);
    refused(|tensors, table| _ = tensors.remove(table), &["wte.weight", "missing"]);
    refused(|tensors, table| tensors[table].2.reverse(), &["wte.weight", "[8, 11]", "[11, 8]"]);
    refused(|tensors, table| tensors[table].1 = Dtype::I32, &["wte.weight", "I32"]);
    refused(|tensors, table| tensors[table].3[..4].fill(0xff), &["wte.weight", "not finite"]);
    refused(
        |tensors, _| tensors.push(("lm_head.weight".into(), Dtype::F32, vec![11, 8], vec![0; 352])),
        &["tie_word_embeddings"],
    );
}

#[test]
fn no_setting_that_changes_the_arithmetic_is_ignored() {
    for (key, value, word) in [
        ("activation_function", json!("quick_gelu"), "activation_function"),
        ("add_cross_attention", json!(true), "add_cross_attention"),
        ("pruned_heads", json!({"0": [1]}), "pruned_heads"),
        ("model_type", json!("bert"), "model_type"),
        ("n_head", json!(3), "heads"),
        ("n_embd", json!("wide"), "n_embd"),
        ("n_layer", json!(1), "h.1."),
        ("num_hidden_layers", json!(3), "h.2."),
        ("vocab_size", json!(1u64 << 40), "vocab_size"),
        ("tie_word_embeddings", json!(false), "lm_head.weight"),
    ] {
        assert_refused(edited_config(key, value), &[word]);
    }
    let model = edited_config("layer_norm_epsilon", json!(0.5)).unwrap();
    assert!(matches!(model.config(), Config::Gpt(config) if config.epsilon == 0.5));
}

#[test]
fn a_norm_writes_fp32_only_if_it_or_a_layer_that_reads_it_is_kept() {
    on_each_device(|device| {
        let mut gpt = config();
        gpt.tied = false;
        let gpt = Config::Gpt(gpt);
        let llama = Config::Llama(LlamaConfig::new(11, 6, 2, 2, 8));
        let mut adapted = llama.clone();
        adapted.set_lora(2);
        // Each model has five norms: two in each block, and the last one.
        let cases: [(_, _, &[usize]); 9] = [
            (&gpt, "h.0.attn.c_proj", &[]),
            (&gpt, "h.0.ln_2", &[1]),
            (&gpt, "h.1.attn.c_attn", &[2]),
            (&gpt, "c_fc", &[1, 3]),
            (&gpt, "lm_head", &[4]),
            (&llama, "down_proj", &[]),
            (&llama, "0.self_attn.v_proj", &[0]),
            (&llama, "1.mlp.gate_proj", &[3]),
            (&adapted, "0.mlp.up_proj.lora_A", &[1]),
        ];
        for (config, path, want) in cases {
            let model = config.create(device)?;
            let norm_bytes = |kept: Vec<Parameter>| {
                let optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01));
                let optimizer = optimizer.precision(Precision::FP16).keep_fp32(kept);
                let forward = || model.forward(&ids(&[1, 2, 3], &[1, 3], device));
                let (_, launches) = record_launches(|| optimizer.autocast(forward))?;
                let norms =
                    launches.iter().filter(|x| ["layer_norm", "rms_norm"].contains(&x.name));
                Ok::<Vec<_>, halfstep::Error>(norms.map(|launch| launch.bytes).collect())
            };
            let rounded = norm_bytes(Vec::new())?;
            let kept = norm_bytes(model.parameters_matching(path)?)?;
            let wider: Vec<_> = (0..5).filter(|&i| kept[i] > rounded[i]).collect();
            assert_eq!(wider, want, "{path}");
        }
        Ok(())
    });
}

#[test]
fn attention_belongs_to_c_attn_and_a_residual_sum_to_its_branchs_last_layer() -> Result<()> {
    let mut config = config();
    config.qk_layernorm = true;
    config.dropout = 0.1;
    let model = Gpt::new(&config, Device::Cpu)?;
    let (_, profile) = profile(&model, || model.stream(&ids(&[1, 2, 3], &[1, 3], Device::Cpu)))?;
    let launches = |name: &str| {
        let path = format!("transformer.h.1.{name}");
        profile.modules.iter().find(|row| row.name == path).unwrap().launches
    };
    // Each of these has its matmul, the dropout and the sum.
    assert_eq!([launches("attn.c_proj"), launches("mlp.c_proj")], [3, 3]);
    assert_eq!(launches("attn.q_norm"), launches("attn.k_norm"));
    assert!(launches("attn.c_attn") > launches("mlp.c_fc"));
    Ok(())
}
