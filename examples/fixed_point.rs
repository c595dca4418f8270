//! Training in 16-bit fixed point, after "Deep Learning with Limited Numerical Precision" (Gupta et
//! al., 2015): with 8 bits of fraction, rounding to nearest learns nothing, and stochastic rounding
//! does as well as FP32.
//!
//!     cargo run --release --example fixed_point -- [--device D]

mod common;
mod shared {
    pub mod digits;
    pub mod experiment;
}

use halfstep::data::Dataset;
use halfstep::lab::{Run, Sweep};
use halfstep::nn::{Init, Layer, Linear, Module, Sequential};
use halfstep::ops::cross_entropy;
use halfstep::optim::{Optimizer, Sgd};
use halfstep::{Device, LossScale, Precision, Result, Rounding, Weights};
use shared::digits;
use shared::experiment::{self, Experiment};

const BATCH: usize = 100;
/// Each epoch has 14 batches.
const EPOCHS: u64 = 30;

fn train(
    rounding: Rounding,
    [training, held_out]: [&Dataset<2>; 2],
    device: Device,
    run: &mut Run,
) -> Result<()> {
    let layer = |inputs, outputs| -> Result<Linear> {
        let mut layer = Linear::new(inputs, outputs, device)?;
        layer.weight = Init::Normal(0.01).parameter(&[outputs, inputs], device)?;
        layer.bias = Some(Init::Constant(0.0).parameter(&[outputs], device)?);
        Ok(layer)
    };
    let model = Sequential::new()
        .map(|x| x.flatten(1))
        .then(layer(64, 32)?)
        .map(move |x| x.round_to(rounding, rounding)?.relu())
        .then(layer(32, 10)?)
        .map(move |x| x.round_to(rounding, rounding));
    let mut recipe = Precision::FP32;
    recipe.weights = Weights::Pure(rounding);
    // This undoes the mean over the batch, so that what is rounded is each example's own error.
    recipe.loss_scale = Some(LossScale::Static(BATCH as f64));
    let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.1)).precision(recipe);
    for epoch in 0..EPOCHS {
        for batch in training.shuffled(epoch).batches(BATCH) {
            let [images, labels] = batch?;
            run.step(&model, &mut optimizer, |optimizer| {
                let loss =
                    optimizer.autocast(|| cross_entropy(&model.forward(&images)?, &labels))?;
                optimizer.backward(&loss)?;
                optimizer.step()
            })?;
        }
        run.log("accuracy", digits::accuracy(&model, held_out)?)?;
    }
    Ok(())
}

fn main() -> common::Outcome {
    let Experiment { device, path: None } = Experiment::from_flags()? else {
        return Err("this experiment takes no file".into());
    };
    let all = digits::digits(device)?.shuffled(0);
    let (training, held_out) = all.split(1.0 - 1400.0 / all.len() as f64)?;
    let roundings = ["fp32", "fixed16.8", "fixed16.8-stochastic"];
    let sweep = Sweep::new("Digits in fixed point").set("precision", roundings).seeds(1..=3);
    experiment::show("fixed_point", sweep.watch(20).show("accuracy"), |trial, run| {
        train(trial.get("precision")?, [&training, &held_out], device, run)
    })
}
