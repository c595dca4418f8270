//! LoRA's alpha and targets, and saving a language model in 16 bits.

use halfstep::models::{Config, LlamaConfig};
use halfstep::nn::StateDict;

use super::*;

fn llama() -> Config {
    Config::Llama(LlamaConfig::new(50, 32, 2, 2, 16))
}

#[test]
fn an_adapter_counts_alpha_over_its_rank_and_only_in_its_targets() {
    on_each_device(|device| {
        let folder = tempfile::tempdir().unwrap();
        let [base, tuned] = ["base", "tuned"].map(|name| folder.path().join(name));
        llama().create(Device::Cpu)?.save(&base)?;
        let mut config = llama();
        config.set_lora(4);
        config.set_lora_alpha(10.0);
        config.set_lora_targets(&["layers.1.mlp.up_proj"]);
        let model = config.load(&base, device)?;
        let count: usize = model.parameters().iter().map(|x| x.value().len()).sum();
        assert_eq!(config.parameter_count(), count as u128);
        let [a, b] = &model.parameters_matching("lora_")?[..] else { panic!("one adapter") };
        b.set(&Tensor::randn(b.value().shape(), device)?)?;
        model.save(&tuned)?;

        let up = |folder: &std::path::Path| {
            let stored = StateDict::open(folder.join("model.safetensors"))?;
            stored.get("model.layers.1.mlp.up_proj.weight")?.to_device(device)
        };
        let update = (b.value().matmul(&a.value())? * 2.5)?;
        assert!(((up(&tuned)? - up(&base)?)? - update)?.abs()?.max(..)?.item()? < 1e-5);
        let ids = Tensor::randint(0..50, &[2, 8], device)?;
        let merged = llama().load(&tuned, device)?.forward(&ids)?;
        assert!((model.forward(&ids)? - merged)?.abs()?.max(..)?.item()? < 1e-5);
        Ok(())
    });
}

#[test]
fn default_lora_settings_leave_a_checkpoints_settings_as_they_were() {
    let mut config = llama();
    config.set_lora(4);
    config.set_lora_alpha(4.0);
    config.set_lora_targets(&["all-linear"]);
    assert_eq!(config.settings(), llama().settings());
    config.set_lora_alpha(8.0);
    assert_ne!(config.settings(), llama().settings());
}

#[test]
fn a_model_is_saved_in_16_bits_unless_a_weight_would_become_infinite() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let model = llama().create(Device::Cpu)?;
    let head = &model.parameters_matching("lm_head")?[0];
    let file = folder.path().join("model.safetensors");
    for (dtype, name) in [(DType::F16, "\"float16\""), (DType::BF16, "\"bfloat16\"")] {
        model.save_as(&folder, dtype)?;
        assert!(std::fs::read_to_string(folder.path().join("config.json"))?.contains(name));
        let stored = StateDict::open(&file)?.get("lm_head.weight")?;
        assert_eq!(stored.dtype(), dtype);
        assert_eq!(stored.to_vec::<f32>()?, head.value().to_dtype(dtype)?.to_vec::<f32>()?);
    }
    let before = std::fs::read(&file)?;
    for factor in [1e7, f64::NAN] {
        head.set(&(head.value().detach() * factor)?)?;
        assert_refused(model.save_as(&folder, DType::F16), &["lm_head.weight", "not finite"]);
    }
    assert_refused(model.save_as(&folder, DType::I32), &["F32, BF16 or F16"]);
    assert!(std::fs::read(&file)? == before);
    Ok(())
}
