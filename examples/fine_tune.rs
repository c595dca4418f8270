//! Pretrains on whether a digit is even, then gives the saved body a new head that names the digit.
//! Most of the body is frozen, and its last layer learns more slowly than the head.
//!
//!     cargo run --release --example fine_tune -- [--precision P] [--device D]

mod common;
mod shared {
    pub mod digits;
}

use halfstep::data::Dataset;
use halfstep::nn::{Layer, LayerNorm, Linear, Module, Sequential};
use halfstep::ops::cross_entropy;
use halfstep::optim::{AdamW, Optimizer, Sgd};
use halfstep::{Device, Phase, Result, Tensor, record_launches};
use shared::digits;

#[derive(Clone)]
struct Classifier {
    body: Sequential,
    neck: Linear,
    /// The two tasks' heads have different paths, so that one is never loaded as the other.
    parity: Option<Linear>,
    digit: Option<Linear>,
}
halfstep::impl_module!(Classifier { body, neck, parity, digit });

impl Classifier {
    fn headless(device: Device) -> Result<Self> {
        let body = Sequential::new()
            .map(|x| x.flatten(1))
            .then(Linear::new(64, 128, device)?)
            .map(Tensor::gelu)
            .then(Linear::new(128, 128, device)?)
            .then(LayerNorm::new(128, device)?);
        Ok(Self { body, neck: Linear::new(128, 64, device)?, parity: None, digit: None })
    }
}

impl Layer for Classifier {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let features = self.neck.forward(&self.body.forward(x)?)?.gelu()?;
        self.parity.iter().chain(&self.digit).try_fold(features, |x, head| head.forward(&x))
    }
}

/// Trains, and returns how many matmuls each backward pass ran.
fn train(
    model: &Classifier,
    optimizer: &mut Optimizer,
    data: &Dataset<2>,
    epochs: u64,
) -> Result<usize> {
    let mut matmuls = 0;
    for batch in (0..epochs).flat_map(|epoch| data.shuffled(epoch).batches(32)) {
        let [images, labels] = batch?;
        let loss = optimizer.autocast(|| cross_entropy(&model.forward(&images)?, &labels))?;
        let ((), launches) = record_launches(|| optimizer.backward(&loss))?;
        matmuls =
            launches.iter().filter(|x| (x.name, x.phase) == ("matmul", Phase::Backward)).count();
        optimizer.step()?;
    }
    Ok(matmuls)
}

fn main() -> common::Outcome {
    let common::Flags { precision, device, .. } = common::flags()?;
    let (training, held_out) = digits::digits(device)?.shuffled(0).split(0.2)?;
    let [images, labels] = training.tensors()?;
    let parities =
        Tensor::from_slice(&[0i64, 1].repeat(5), &[10], device)?.index_select(0, &labels)?;
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("pretrained.safetensors");

    halfstep::seed(1);
    let model =
        Classifier { parity: Some(Linear::new(64, 2, device)?), ..Classifier::headless(device)? };
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(1e-3)).precision(precision);
    let matmuls = train(&model, &mut optimizer, &Dataset::new([images, parities])?, 5)?;
    println!(
        "pretraining: {} bytes of moments, {matmuls} matmuls in backward",
        optimizer.state_bytes()
    );
    model.save_weights(&file)?;

    let model =
        Classifier { digit: Some(Linear::new(64, 10, device)?), ..Classifier::headless(device)? };
    let mismatch = model.load_some_weights(&file)?;
    println!("new: {:?}; left behind: {:?}", mismatch.missing, mismatch.unused);
    model.freeze("body")?;
    let bits = || {
        model
            .body
            .parameters()
            .iter()
            .map(|p| p.value().to_vec())
            .collect::<Result<Vec<Vec<f32>>>>()
    };
    let before = bits()?;
    let mut optimizer = Optimizer::new(model.parameters_at("digit")?, AdamW::new(1e-2))
        .group(
            [model.parameters_at("body")?, model.parameters_at("neck")?].concat(),
            Sgd::new(0.02).momentum(0.9),
        )
        .precision(precision);
    let matmuls = train(&model, &mut optimizer, &training, 20)?;
    println!(
        "fine-tuning: {} bytes of moments, {matmuls} matmuls in backward",
        optimizer.state_bytes()
    );
    println!("the frozen body kept its bits: {}", bits()? == before);
    let accuracy = optimizer.autocast(|| digits::accuracy(&model, &held_out))?;
    println!("{precision} on {device}, held-out accuracy: {accuracy:.2}%");
    Ok(())
}
