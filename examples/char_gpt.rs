//! Trains a small GPT on the characters of a text, as `halfstep train` does.
//!
//!     cargo run --release --example char_gpt -- [TEXT_FILE] [--precision P] [--device D]

mod common;

use std::collections::BTreeSet;

use halfstep::models::{Gpt, GptConfig, LanguageModel};
use halfstep::nn::Module;
use halfstep::optim::{AdamW, Optimizer, Schedule};
use halfstep::{Device, Tensor, no_grad};
use rand::{Rng, SeedableRng};

const CONTEXT: usize = 64;
const BATCH: usize = 12;
const STEPS: u64 = 2000;

/// The ids and the targets of the windows at `starts`.
fn windows(tokens: &[i64], starts: &[usize], device: Device) -> halfstep::Result<[Tensor; 2]> {
    let rows: Vec<i64> =
        starts.iter().flat_map(|&at| &tokens[at..=at + CONTEXT]).copied().collect();
    let rows = Tensor::from_slice(&rows, &[starts.len(), CONTEXT + 1], device)?;
    Ok([rows.narrow(1, 0, CONTEXT)?, rows.narrow(1, 1, CONTEXT)?])
}

fn main() -> common::Outcome {
    let common::Flags { precision, device, path } = common::flags()?;
    let text = match path {
        Some(path) => std::fs::read_to_string(&path).map_err(|error| format!("{path}: {error}"))?,
        None => include_str!(concat!(env!("OUT_DIR"), "/corpus.txt")).into(),
    };

    let characters: Vec<char> = text.chars().collect::<BTreeSet<_>>().into_iter().collect();
    let tokens: Vec<i64> =
        text.chars().map(|c| characters.partition_point(|&x| x < c) as i64).collect();
    let (training, validation) = tokens.split_at(tokens.len() * 9 / 10);
    if validation.len() <= CONTEXT {
        return Err(format!("the text needs more than {} characters", 10 * CONTEXT).into());
    }

    halfstep::seed(1);
    let model = Gpt::new(&GptConfig::new(characters.len(), CONTEXT, 4, 4, 128), device)?;
    let mut optimizer =
        Optimizer::new(model.parameters(), AdamW::new(1e-3).betas(0.9, 0.99).weight_decay(0.1))
            .schedule(Schedule::cosine(STEPS).warmup(STEPS / 20))
            .clip_norm(1.0)
            .precision(precision);

    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    for number in 1..=STEPS {
        let starts = [(); BATCH].map(|()| random.random_range(0..training.len() - CONTEXT));
        let [ids, targets] = windows(training, &starts, device)?;
        let loss = optimizer.autocast(|| model.loss(&ids, &targets))?;
        optimizer.backward(&loss)?;
        let step = optimizer.step()?;
        if number == 1 || number % 100 == 0 {
            println!("step {number}: loss {:.4}", step.loss);
        }
    }

    let starts: Vec<usize> = (0..validation.len() - CONTEXT).step_by(CONTEXT).collect();
    let mut total = 0.0;
    for starts in starts.chunks(BATCH) {
        let [ids, targets] = windows(validation, starts, device)?;
        let loss = no_grad(|| optimizer.autocast(|| model.loss(&ids, &targets)))?;
        total += loss.item()? * starts.len() as f64;
    }
    println!("{precision} on {device}: validation loss {:.4}\n", total / starts.len() as f64);

    let sample = model.sample(&[tokens[0] as u32], 200, 0.8, characters.len())?;
    println!("{}", sample.iter().map(|&id| characters[id as usize]).collect::<String>());
    Ok(())
}
