//! A convolutional network on handwritten digits, or on a folder of IDX files such as those of
//! Fashion-MNIST.
//!
//!     cargo run --release --example digits_cnn -- [FOLDER] [--precision P] [--device D]

#[path = "../common/mod.rs"]
mod common;
#[path = "../shared/digits.rs"]
mod digits;
mod idx;

use halfstep::nn::{BatchNorm, Conv2d, Dropout, Layer, Linear, Module, Sequential};
use halfstep::ops::{CrossEntropy, Window};
use halfstep::optim::{AdamW, Optimizer, Schedule};
use halfstep::{Device, Result, Tensor};

const BATCH: usize = 64;

/// Makes a block that normalizes its channels, and halves the height and width of the image.
fn block(inputs: usize, outputs: usize, device: Device) -> Result<Sequential> {
    Ok(Sequential::new()
        .then(Conv2d::new(inputs, outputs, 3, device)?.padding(1).without_bias())
        .then(BatchNorm::new(outputs, device)?)
        .map(Tensor::relu)
        .map(|x| x.max_pool2d([2, 2], Window::new(2, 0))))
}

fn main() -> common::Outcome {
    let common::Flags { precision, device, path } = common::flags()?;
    let (data, epochs) = match path {
        Some(folder) => (idx::read(folder.as_ref(), device)?, 2),
        None => (digits::digits(device)?, 20),
    };
    let [images, labels] = data.tensors()?;
    let [_, _, height, width] = images.dims()?;
    let classes = labels.max(..)?.item()? as usize + 1;
    let (training, held_out) = data.shuffled(0).split(0.2)?;

    halfstep::seed(1);
    let model = Sequential::new()
        .then(block(1, 16, device)?)
        .then(block(16, 32, device)?)
        .map(|x| x.flatten(1))
        .then(Linear::new(32 * (height / 4) * (width / 4), 128, device)?)
        .map(Tensor::relu)
        .then(Dropout::new(0.2))
        .then(Linear::new(128, classes, device)?);
    let steps = epochs * training.len().div_ceil(BATCH) as u64;
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(3e-3))
        .schedule(Schedule::cosine(steps).warmup(steps / 20))
        .precision(precision);

    for epoch in 1..=epochs {
        let mut total = 0.0;
        let start = std::time::Instant::now();
        for batch in training.shuffled(epoch).batches(BATCH) {
            let [images, labels] = batch?;
            let loss = optimizer.autocast(|| {
                CrossEntropy::new().smoothing(0.1).apply(&model.forward(&images)?, &labels)
            })?;
            optimizer.backward(&loss)?;
            total += optimizer.step()?.loss * labels.len() as f64;
        }
        let step_ms = start.elapsed().as_secs_f64() * 1e3 / (steps / epochs) as f64;
        println!(
            "epoch {epoch}: loss {:.4}, {step_ms:.2} ms a step",
            total / training.len() as f64
        );
    }
    let accuracy = optimizer.autocast(|| digits::accuracy(&model, &held_out))?;
    println!(
        "{precision} on {device}, {} held-out images, accuracy: {accuracy:.2}%",
        held_out.len()
    );
    Ok(())
}
