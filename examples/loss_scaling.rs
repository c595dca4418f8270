//! Why FP16 needs a loss scale, after "Mixed Precision Training" (Micikevicius et al., 2018): small
//! gradients are flushed to zero unless the loss is multiplied first.
//!
//!     cargo run --release --example loss_scaling -- [TEXT_FILE] [--device D]

mod common;
#[path = "common/experiment.rs"]
mod experiment;
#[path = "common/micro.rs"]
mod micro;
#[path = "common/text.rs"]
mod text;

use experiment::Experiment;
use halfstep::lab::Sweep;
use halfstep::{LossScale, Precision};
use micro::Micro;
use text::Text;

fn main() -> common::Outcome {
    let Experiment { device, path } = Experiment::from_flags()?;
    let text = Text::read(path.as_deref())?;
    let fixed = [-16, -12, -8, -4, 0, 8].map(|power| {
        let mut recipe = Precision::FP16;
        recipe.loss_scale = Some(LossScale::Static(2f64.powi(power)));
        recipe
    });
    let recipes = [Precision::FP32].into_iter().chain(fixed).chain([Precision::FP16]);
    let sweep = Sweep::new("FP16 at each loss scale").set("precision", recipes);
    experiment::show("loss_scaling", sweep.watch(50).show("flushed"), |trial, run| {
        Micro::new(trial.precision()?).train(&text, device, run)
    })
}
