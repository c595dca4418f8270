//! Trains a small GPT on the characters of a text, as `halfstep train` does.
//!
//!     cargo run --release --example char_gpt -- [TEXT_FILE] [--precision P] [--device D]

mod common;
mod shared {
    pub mod text;
}

use halfstep::models::{Gpt, GptConfig, LanguageModel, Sampling};
use halfstep::nn::Module;
use halfstep::optim::{AdamW, Optimizer, Schedule};
use shared::text::{CONTEXT, Text};

const STEPS: u64 = 2000;

fn main() -> common::Outcome {
    let common::Flags { precision, device, path } = common::flags()?;
    let text = Text::read(path.as_deref())?;

    halfstep::seed(1);
    let model = Gpt::new(&GptConfig::new(text.corpus.vocabulary(), CONTEXT, 4, 4, 128), device)?;
    let mut optimizer =
        Optimizer::new(model.parameters(), AdamW::new(1e-3).betas(0.9, 0.99).weight_decay(0.1))
            .schedule(Schedule::cosine(STEPS).warmup(STEPS / 20))
            .clip_norm(1.0)
            .precision(precision);

    for number in 1..=STEPS {
        let [ids, targets] = text.batch(device)?;
        let loss = optimizer.autocast(|| model.loss(&ids, &targets))?;
        optimizer.backward(&loss)?;
        let step = optimizer.step()?;
        if number == 1 || number % 100 == 0 {
            println!("step {number}: loss {:.4}", step.loss);
        }
    }
    let loss = optimizer.autocast(|| text.validation_loss(&model))?;
    println!("{precision} on {device}: validation loss {loss:.4}\n");

    let sample = model.generate(&text.corpus.ids(0..1)?, &Sampling::new(200).temperature(0.8))?;
    println!("{}", text.corpus.tokenizer_files.load()?.decode(&sample)?);
    Ok(())
}
