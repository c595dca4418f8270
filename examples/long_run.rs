//! A loop that survives being stopped or killed: run it again with the same folder, and it goes on to the
//! bits of an unbroken run. Its batches are augmented on background threads.
//!
//!     cargo run --release --example long_run -- [FOLDER] [--precision P] [--device D]
//!
//! Built with `--features mpi`, it also runs under `mpiexec`.

mod common;
mod shared {
    pub mod digits;
}

use std::path::PathBuf;

use halfstep::checkpoint::{Checkpoints, Signals};
use halfstep::data::Prefetch;
use halfstep::lab::{self, Run};
use halfstep::nn::{BatchNorm, Dropout, Layer, Linear, Module, Sequential};
use halfstep::ops::cross_entropy;
use halfstep::optim::{AdamW, Optimizer, Schedule};
use halfstep::{DType, Device, Tensor};
use shared::digits;

const STEPS: u64 = 1000;
const BATCH: usize = 64;
/// A real run would save every few minutes.
const SAVE_EVERY: u64 = 4;

fn main() -> common::Outcome {
    halfstep::ranks::join()?;
    let common::Flags { precision, device, path } = common::flags()?;
    let folder =
        path.map_or_else(|| lab::new_folder("runs/long_run"), |path| Ok(PathBuf::from(path)))?;
    let (training, _) = digits::digits(Device::Cpu)?.shuffled(0).split(0.2)?;
    let (_, held_out) = digits::digits(device)?.shuffled(0).split(0.2)?;

    halfstep::seed(1);
    let model = Sequential::new()
        .map(|x| x.flatten(1))
        .then(Linear::new(64, 128, device)?)
        .then(BatchNorm::new(128, device)?)
        .map(Tensor::relu)
        .then(Dropout::new(0.2))
        .then(Linear::new(128, 10, device)?);
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(3e-3))
        .schedule(Schedule::cosine(STEPS))
        .precision(precision);
    let mut best = 0f64;

    let mut checkpoints =
        Checkpoints::open(&folder)?.setting("batch", BATCH).setting("steps", STEPS);
    let mut run = Run::new("digits").resuming_in(&folder)?;
    let done = checkpoints.resume(&model, &mut [&mut optimizer, &mut run, &mut best])?.unwrap_or(0);
    let signals = Signals::catch()?;

    // A batch depends only on its number, so a resumed run needs no other record of its place in
    // the data.
    let [images, labels] = training.tensors()?;
    let load = move |_| {
        let rows =
            (Tensor::rand(&[BATCH], Device::Cpu)? * labels.len() as f64)?.to_dtype(DType::I64)?;
        let images = images.index_select(0, &rows)?;
        let noise = (Tensor::randn(images.shape(), Device::Cpu)? * 0.1)?;
        Ok([(images + noise)?, labels.index_select(0, &rows)?])
    };
    for (step, batch) in (done + 1..).zip(Prefetch::numbered(done..STEPS, 2, device, load)?) {
        let [images, labels] = batch?;
        run.step(&model, &mut optimizer, |optimizer| {
            optimizer.backward(
                &optimizer.autocast(|| cross_entropy(&model.forward(&images)?, &labels))?,
            )?;
            optimizer.step()
        })?;
        if step % 100 == 0 {
            best = best.max(digits::accuracy(&model, &held_out)?);
            run.log("best accuracy", best)?;
        }
        let signal = signals.received();
        if step % SAVE_EVERY == 0 || signal.is_some() {
            checkpoints.save(step, &model, &mut [&mut optimizer, &mut run, &mut best])?;
        }
        if signal.is_some() {
            checkpoints.wait()?;
            return Err(
                format!("stopped after step {step}; to go on, name {}", folder.display()).into()
            );
        }
    }
    checkpoints.wait()?;
    model.save_weights(folder.join("weights.safetensors"))?;
    run.finish()?;
    println!("The run is in {}. Best accuracy: {best:.2}%", folder.display());
    Ok(())
}
