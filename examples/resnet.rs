//! Tunes a ResNet-18 that was trained on ImageNet to read digits, with a new head. The first run
//! downloads its 47 MB of weights. The model is in `shared/resnet.rs`.
//!
//!     cargo run --release --example resnet -- [--precision P] [--device D]

mod common;
mod shared {
    pub mod digits;
    pub mod resnet;
}

use halfstep::data::Dataset;
use halfstep::nn::{Layer, Module, StateDict};
use halfstep::ops::cross_entropy;
use halfstep::optim::{AdamW, Optimizer, Schedule};
use halfstep::text::hub;
use shared::digits;
use shared::resnet::resnet18;

const STEPS: usize = 150;
const SIDE: usize = 64;

fn main() -> common::Outcome {
    let common::Flags { precision, device, .. } = common::flags()?;
    let [images, labels] = digits::digits(device)?.tensors()?;
    // The model expects three colours, with about the mean and the spread of ImageNet's.
    let images = ((images.resize_bilinear2d([SIDE, SIDE], false)? - 0.45)? / 0.225)?;
    let images = images.broadcast_to(&[labels.len(), 3, SIDE, SIDE])?;
    let (training, held_out) = Dataset::new([images, labels])?.shuffled(0).split(0.2)?;

    halfstep::seed(1);
    let model = resnet18(10, device)?;
    let folder = hub::fetch("timm/resnet18.a1_in1k", |_| ())?;
    StateDict::open(folder.join("model.safetensors"))?.skip("fc").load(&model)?;
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(1e-3))
        .schedule(Schedule::cosine(STEPS as u64))
        .precision(precision);

    let batches = (0..).flat_map(|epoch| training.shuffled(epoch).batches(32));
    for (step, batch) in (1..=STEPS).zip(batches) {
        let [images, labels] = batch?;
        let loss = optimizer.autocast(|| cross_entropy(&model.forward(&images)?, &labels))?;
        optimizer.backward(&loss)?;
        optimizer.step()?;
        if step % 25 == 0 {
            println!("step {step}: loss {:.4}", loss.item()?);
        }
    }
    let accuracy = optimizer.autocast(|| digits::accuracy(&model, &held_out))?;
    println!("{precision} on {device}, held-out accuracy: {accuracy:.2}%");
    Ok(())
}
