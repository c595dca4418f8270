//! Why FP16 needs a loss scale, after "Mixed Precision Training" (Micikevicius et al., 2018): small
//! gradients are flushed to zero unless the loss is multiplied first.
//!
//!     cargo run --release --example loss_scaling -- [TEXT_FILE] [--device D]

mod common;
mod shared {
    pub mod experiment;
    pub mod micro;
    pub mod text;
}

use halfstep::lab::Sweep;
use halfstep::{LossScale, Precision};
use shared::experiment::{self, Experiment};
use shared::micro::Micro;
use shared::text::Text;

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
