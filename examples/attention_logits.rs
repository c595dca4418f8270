//! Two instabilities and their cures, after "Small-scale proxies for large-scale Transformer training
//! instabilities" (Wortsman et al., 2023): at a high rate attention logits grow, unless queries and
//! keys are normalized, and output logits drift, unless a z-loss holds them.
//!
//!     cargo run --release --example attention_logits -- [TEXT_FILE] [--device D]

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
    let micro =
        |lr| Micro { steps: 600, lr, second_beta: 0.95, ..Micro::new(device.default_precision()) };

    let sweep = Sweep::new("Attention logits, with and without qk-layernorm")
        .set("lr", [1e-3, 1e-2, 0.1, 0.3])
        .set("qk-layernorm", [false, true]);
    experiment::show("attention_logits", sweep.watch(23).show("attention_logit"), |trial, run| {
        let qk_layernorm = trial.get("qk-layernorm")?;
        Micro { qk_layernorm, ..micro(trial.get("lr")?) }.train(&text, device, run)
    })?;

    let sweep = Sweep::new("Log Z, with and without a z-loss").set("z-loss", [0.0, 0.01]);
    experiment::show("attention_logits", sweep.watch(23).show("log_z_squared"), |trial, run| {
        let z_loss = trial.get("z-loss")?;
        Micro { qk_layernorm: true, z_loss, ..micro(0.1) }.train(&text, device, run)
    })
}
