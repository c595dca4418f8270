//! Training with no FP32 copy of the weights, after "Revisiting BFloat16 Training" (Zamirai et al.,
//! 2020): rounding to nearest drops every update below half a last place, and stochastic rounding and
//! Kahan summation both keep them.
//!
//!     cargo run --release --example lost_updates -- [TEXT_FILE] [--device D]

mod common;
mod shared {
    pub mod experiment;
    pub mod micro;
    pub mod text;
}

use halfstep::data::Dataset;
use halfstep::lab::{Run, Sweep};
use halfstep::nn::{Layer, Linear, Module};
use halfstep::ops::mse_loss;
use halfstep::optim::{Optimizer, Sgd};
use halfstep::{DType, Device, Precision, Result, Tensor, no_grad};
use shared::experiment::{self, Experiment};
use shared::micro::Micro;
use shared::text::Text;

const ROWS: usize = 1000;
const EPOCHS: u64 = 5;

/// Fits a linear model. The loss that is logged is the mean squared error on all rows, averaged
/// over the last 1,000 steps.
fn least_squares(recipe: Precision, device: Device, run: &mut Run) -> Result<()> {
    let x = Tensor::randn(&[ROWS, 10], device)?;
    let truth = (Tensor::rand(&[10, 1], device)? * 100)?;
    let y = (x.matmul(&truth)? + (Tensor::randn(&[ROWS, 1], device)? * 0.5)?)?;
    let model = Linear::new(10, 1, device)?.without_bias();
    model.weight.set(&Tensor::zeros(&[1, 10], DType::F32, device)?)?;
    let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.01)).precision(recipe);
    let data = Dataset::new([x.clone(), y.clone()])?;
    let mut error = 0.0;
    for epoch in 1..=EPOCHS {
        for batch in data.shuffled(epoch).batches(1) {
            let [row, target] = batch?;
            run.step(&model, &mut optimizer, |optimizer| {
                let loss = optimizer.autocast(|| mse_loss(&model.forward(&row)?, &target)? / 2)?;
                optimizer.backward(&loss)?;
                optimizer.step()
            })?;
            if epoch == EPOCHS {
                error += no_grad(|| mse_loss(&model.forward(&x)?, &y))?.item()? / ROWS as f64;
            }
        }
    }
    run.log("val_loss", error)
}

fn main() -> common::Outcome {
    let Experiment { device, path } = Experiment::from_flags()?;
    let text = Text::read(path.as_deref())?;
    let recipes = ["fp32", "bf16-pure", "bf16-stochastic", "bf16-kahan"];
    let sweep = |title| Sweep::new(title).set("precision", recipes).watch(50).show("lost_so_far");

    experiment::show("lost_updates", sweep("Least squares").seeds(1..=5), |trial, run| {
        least_squares(trial.precision()?, device, run)
    })?;
    experiment::show("lost_updates", sweep("A GPT at a rate of 1e-4"), |trial, run| {
        Micro { lr: 1e-4, ..Micro::new(trial.precision()?) }.train(&text, device, run)
    })
}
