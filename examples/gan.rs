//! A GAN that learns a ring of eight Gaussians, with an optimizer for each side.
//!
//!     cargo run --release --example gan -- [--precision P] [--device D]

mod common;

use halfstep::nn::{Layer, Linear, Module, Sequential};
use halfstep::ops::{bce_with_logits, stack};
use halfstep::optim::{AdamW, Optimizer, Schedule};
use halfstep::{DType, Device, Result, Tensor, no_grad};

const STEPS: u64 = 4000;
const BATCH: usize = 256;
const NOISE: usize = 8;
const RADIUS: f64 = 2.0;
const DEVIATION: f64 = 0.05;

fn network(inputs: usize, outputs: usize, device: Device) -> Result<Sequential> {
    let mut layers = Sequential::new();
    for inputs in [inputs, 128, 128] {
        layers = layers.then(Linear::new(inputs, 128, device)?).map(|x| x.leaky_relu(0.2));
    }
    Ok(layers.then(Linear::new(128, outputs, device)?))
}

/// Measures how far the critic is from giving all of `points` the label, which is 1 for real and 0
/// for generated. The critic sees the points with noise added, so that a mode which the generator
/// misses still attracts it from afar.
fn judge(critic: &Sequential, points: &Tensor, blur: f64, label: f64) -> Result<Tensor> {
    let noise = (Tensor::randn(points.shape(), points.device())? * blur)?;
    let logits = critic.forward(&(points + noise)?)?;
    bce_with_logits(&logits, &Tensor::full(label, logits.shape(), DType::F32, logits.device())?)
}

fn main() -> common::Outcome {
    let common::Flags { precision, device, .. } = common::flags()?;
    let angles = (Tensor::arange(0..8, device)? * std::f64::consts::FRAC_PI_4)?;
    let centres = (stack(&[&angles.cos()?, &angles.sin()?], 1)? * RADIUS)?;

    halfstep::seed(1);
    let generator = network(NOISE, 2, device)?;
    let critic = network(2, 1, device)?;
    let [mut for_generator, mut for_critic] = [&generator, &critic].map(|side| {
        Optimizer::new(side.parameters(), AdamW::new(1e-3).betas(0.5, 0.999))
            .schedule(Schedule::cosine(STEPS))
            .precision(precision)
    });
    let generate = |count| generator.forward(&Tensor::randn(&[count, NOISE], device)?);

    for step in 1..=STEPS {
        let modes = (Tensor::rand(&[BATCH], device)? * 8)?.to_dtype(DType::I64)?;
        let real = (centres.index_select(0, &modes)?
            + (Tensor::randn(&[BATCH, 2], device)? * DEVIATION)?)?;
        let fake = for_generator.autocast(|| generate(BATCH))?;
        let blur = 0.6 * (1.0 - step as f64 / STEPS as f64).powi(2);

        // Each optimizer's backward reaches only its own side, so nothing needs detaching.
        let loss = for_critic
            .autocast(|| judge(&critic, &real, blur, 1.0)? + judge(&critic, &fake, blur, 0.0)?)?;
        for_critic.backward(&loss)?;
        let critic_loss = for_critic.step()?.loss;

        let loss = for_generator.autocast(|| judge(&critic, &fake, blur, 1.0))?;
        for_generator.backward(&loss)?;
        let generator_loss = for_generator.step()?.loss;
        if step % 500 == 0 {
            println!("step {step}: critic {critic_loss:.3}, generator {generator_loss:.3}");
        }
    }

    // A mode is covered if a quarter of its fair share of points lie within three deviations of it.
    let points = no_grad(|| for_generator.autocast(|| generate(4000)))?;
    let shares = (points.unsqueeze(1)? - centres)?.norm(2)?.lt(3.0 * DEVIATION)?.mean(0)?;
    println!("share of points at each mode: {shares:.3}");
    println!(
        "{precision} on {device}, modes covered of 8: {}",
        shares.ge(0.25 / 8.0)?.sum(..)?.item()?
    );
    Ok(())
}
