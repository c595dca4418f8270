//! Writing a run's `model/`, `adapter/` and `best-so-far/`. All ranks call these functions together,
//! since each may hold a part of the weights.

use std::path::Path;

use anyhow::Result;
use halfstep::checkpoint::Checkpoint;
use halfstep::text::Pretrained;
use halfstep::{Device, Error, disk, ranks};

use super::previous::BASE_CHECKSUM;
use super::{Ending, Plan, TrainState, together};
use crate::folder::{ADAPTER, BEST, Folder, MODEL};
use crate::staging::Staging;

/// Saves the weights of the last step or the best, and leaves the model with those of the last.
pub fn model(state: &TrainState, folder: &Folder) -> Result<()> {
    let TrainState { plan: Plan { flags, base_name, settings, .. }, model, .. } = state;
    with_best(state, || {
        if flags.lora.is_some() {
            if Checkpoint::is_at(base_name) {
                say!(
                    "warning: adapter/ works only as long as the checkpoint {base_name} is kept; model/ needs no base"
                );
            }
            write(state, folder, ADAPTER, |path| {
                model.save_adapters(path, base_name)?;
                let file = path.join(Pretrained::BASE_CHECKSUM);
                settings.get(BASE_CHECKSUM).map_or(Ok(()), |checksum| disk::write(file, checksum))
            })?;
        }
        write(state, folder, MODEL, |path| model.save_as(path, flags.save_dtype()))
    })
}

/// Gives a run that stopped or diverged the weights that `--keep-best` has kept, as a model's folder.
/// Once the run has a `model/`, which holds those weights, that folder goes.
pub fn best_so_far(state: &TrainState, folder: &Folder, ending: &Ending) -> Result<()> {
    let Some((step, loss)) = state.totals.best else { return Ok(()) };
    let path = folder.path.join(BEST);
    let error = ending.error.as_ref().and_then(|error| error.downcast_ref());
    if ending.has_model {
        if ranks::rank() == 0 {
            _ = std::fs::remove_dir_all(path);
        }
    } else if ending.signal.is_some() || matches!(error, Some(Error::Diverged(_))) {
        let save = |path: &Path| state.model.save_as(path, state.plan.flags.save_dtype());
        with_best(state, || write(state, folder, BEST, save))?;
        say!("{} has step {step}, whose val_loss of {loss:.4} was the lowest", path.display());
    }
    Ok(())
}

/// Runs `work` while the model has the weights of [the step to save](TrainState::model_step).
fn with_best(state: &TrainState, work: impl FnOnce() -> Result<()>) -> Result<()> {
    // Converting a tensor takes a few copies of it on the host. They need not fit in the `--memory` of a
    // run on the CPU, since the run would then lose its model at the very end.
    let is_capped = state.plan.flags.memory.is_some() && state.plan.device == Device::Cpu;
    let cap = is_capped.then_some(Device::Cpu.memory()?.limit);
    cap.map_or(Ok(()), |_| Device::Cpu.limit_memory(usize::MAX))?;
    together(state.swap_best())?;
    let result = work();
    let restored = together(state.swap_best());
    cap.map_or(Ok(()), |cap| Device::Cpu.limit_memory(cap))?;
    restored.and(result)
}

/// Fills the run's folder `name` with the weights that `save` writes, and with the tokenizer.
fn write(
    state: &TrainState,
    folder: &Folder,
    name: &str,
    save: impl FnOnce(&Path) -> halfstep::Result<()>,
) -> Result<()> {
    let staging = together(folder.stage(name))?;
    // Only rank 0 has a folder, and the others write nothing.
    let path = staging.as_ref().map_or(Path::new(name), |staging| &staging.partial);
    let saved = save(path).and_then(|()| state.plan.batches.corpus.tokenizer_files.save(path));
    together(saved.map_err(Into::into).and_then(|()| staging.map_or(Ok(()), Staging::commit)))
}
