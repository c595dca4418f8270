//! A script's files, when its weights are sharded.

use halfstep::models::{Config, LlamaConfig, weight_files};
use halfstep::nn::{StateDict, shard_weights};

use super::*;

#[test]
fn a_sharded_model_loads_and_saves_without_any_rank_holding_it() {
    let name = "storing::a_sharded_model_loads_and_saves_without_any_rank_holding_it";
    on_ranks(3, name, |device, folder| {
        let config = Config::Llama(LlamaConfig::new(37, 8, 16, 2, 28));
        let bytes = 4 * config.parameter_count() as usize;
        let whole = config.create(Device::Cpu)?;
        whole.save(folder.join("base"))?;
        whole.save_weights(folder.join("whole.safetensors"))?;
        drop(whole);
        ranks::gather(&())?;

        [Device::Cpu, device].into_iter().try_for_each(Device::reset_peaks)?;
        let model = shard_weights(|| config.load(folder.join("base"), device))?;
        let mut checkpoints = Checkpoints::open(folder.join("run"))?;
        checkpoints.save(1, &model, &mut [])?;
        drop(checkpoints);
        // Only rank 0 sees that the folder is taken, and the others must not wait for it to write.
        let mut checkpoints = Checkpoints::open(folder.join("run"))?;
        assert_refused(checkpoints.save(2, &model, &mut []), &["an earlier run's"]);
        assert_eq!(checkpoints.resume(&model, &mut [])?, Some(1));
        // This replaces the single file that the model came from.
        model.save(folder.join("base"))?;
        model.save_weights(folder.join("sharded.safetensors"))?;
        for device in [Device::Cpu, device] {
            assert!(device.memory()?.peak < bytes / 2, "{device}: {}", device.memory()?);
        }
        let read = |name: &str| std::fs::read(folder.join(name));
        assert!(read("whole.safetensors")? == read("sharded.safetensors")?);
        assert!(!folder.join("base/model.safetensors").exists());

        // A save that fails half way fails on all ranks, and leaves the earlier one as it was.
        let files = weight_files(folder.join("base"));
        let last = model.parameters_matching("layers.15.mlp.down_proj")?.remove(0);
        last.set(&Tensor::full(1e6, last.value().shape(), DType::F32, device)?)?;
        assert_refused(model.save_as(folder.join("base"), DType::F16), &["not finite in"]);
        assert_eq!(folder.join("base").read_dir()?.count(), files.len() + 1);
        let saved = config.load(folder.join("base"), Device::Cpu)?;
        let want = StateDict::open(folder.join("whole.safetensors"))?;
        for (path, parameter) in saved.named_parameters() {
            assert_eq!(values(&parameter.value()), values(&want.get(&path)?), "{path}");
        }
        Ok(())
    });
}
