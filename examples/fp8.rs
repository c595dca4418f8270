//! Training in 8 bits, after "FP8 Formats for Deep Learning" (Micikevicius et al., 2022): it works
//! once each tensor is scaled into its format's range, and gradients get the format of more range.
//!
//!     cargo run --release --example fp8 -- [TEXT_FILE] [--device D]

mod common;
mod shared {
    pub mod experiment;
    pub mod micro;
    pub mod text;
}

use halfstep::lab::Sweep;
use shared::experiment::{self, Experiment};
use shared::micro::Micro;
use shared::text::Text;

fn main() -> common::Outcome {
    let Experiment { device, path } = Experiment::from_flags()?;
    let text = Text::read(path.as_deref())?;
    let sweep = Sweep::new("FP8, scaled and not").set("precision", ["fp32", "bf16", "fp8", "e4m3"]);
    experiment::show("fp8", sweep.watch(50).show("flushed").show("gradient_error"), |trial, run| {
        Micro::new(trial.precision()?).train(&text, device, run)
    })
}
