//! Regression from an `ndarray` table: how far diabetes progresses in a year, from ten measurements
//! of 442 patients (Efron and others, 2004, as `smartcore` carries them).
//!
//!     cargo run --release --example regression -- [--precision P] [--device D]

mod common;

use halfstep::data::Dataset;
use halfstep::nn::{Layer, Linear, Module, Sequential};
use halfstep::ops::{huber_loss, mse_loss};
use halfstep::optim::{Optimizer, Schedule, Sgd};
use halfstep::{Tensor, no_grad};
use ndarray::{Array2, s};

const EPOCHS: u64 = 40;
const BATCH: usize = 32;

/// Loads a table with a row for each patient, which has the measurements and then the outcome.
fn table() -> Array2<f32> {
    let all = smartcore::dataset::diabetes::load_dataset();
    Array2::from_shape_fn((all.num_samples, 11), |(row, column)| match column {
        10 => all.target[row] as f32,
        _ => all.data[10 * row + column],
    })
}

fn main() -> common::Outcome {
    let common::Flags { precision, device, .. } = common::flags()?;
    let table = table();
    let x = Tensor::from_ndarray(&table.slice(s![.., ..10]), device)?;
    let y = Tensor::from_ndarray(&table.slice(s![.., 10..]), device)?;
    let (training, held_out) = Dataset::new([x, y])?.shuffled(0).split(0.2)?;

    // Inputs and outputs are standardized by the training rows alone.
    let [x, y] = training.tensors()?;
    let x_mean = x.mean(0)?;
    let x_spread = x.var(0)?.sqrt()?;
    let y_mean = y.mean(0)?;
    let y_spread = y.var(0)?.sqrt()?;
    halfstep::seed(1);
    let model = Sequential::new()
        .map(move |x| (x - &x_mean)? / &x_spread)
        .then(Linear::new(10, 32, device)?)
        .map(Tensor::tanh)
        .then(Linear::new(32, 1, device)?);
    let mut optimizer =
        Optimizer::new(model.parameters(), Sgd::new(0.02).momentum(0.9).weight_decay(0.02))
            .schedule(Schedule::cosine(EPOCHS * training.len().div_ceil(BATCH) as u64))
            .precision(precision);

    for epoch in 0..EPOCHS {
        for batch in training.shuffled(epoch).batches(BATCH) {
            let [x, y] = batch?;
            let target = ((y - &y_mean)? / &y_spread)?;
            let loss = optimizer.autocast(|| huber_loss(&model.forward(&x)?, &target, 1.0))?;
            optimizer.backward(&loss)?;
            optimizer.step()?;
        }
    }

    let [x, y] = held_out.tensors()?;
    let predicted =
        ((no_grad(|| optimizer.autocast(|| model.forward(&x)))? * y_spread)? + &y_mean)?;
    let error = |guess: &Tensor| mse_loss(&guess.broadcast_to(y.shape())?, &y)?.sqrt()?.item();
    println!(
        "{precision} on {device}, root mean squared error on {} held-out rows",
        held_out.len()
    );
    println!("predicting the mean: {:.2}", error(&y_mean)?);
    println!("the model: {:.2}", error(&predicted)?);
    Ok(())
}
