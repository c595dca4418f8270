//! A Wasserstein GAN with a gradient penalty, which learns a tilted Gaussian.

use halfstep::nn::{Layer, Linear, Module, Sequential};
use halfstep::optim::{AdamW, Optimizer, Schedule};
use halfstep::{Device, Precision, Result, Tensor, no_grad};

const CPU: Device = Device::Cpu;
const STEPS: u64 = 500;
const BATCH: usize = 128;

fn network(outputs: usize) -> Result<Sequential> {
    let mut layers = Sequential::new();
    for inputs in [2, 64] {
        layers = layers.then(Linear::new(inputs, 64, CPU)?).map(Tensor::silu);
    }
    Ok(layers.then(Linear::new(64, outputs, CPU)?))
}

fn real(count: usize) -> Result<Tensor> {
    let tilt = Tensor::from_slice(&[1.0f32, 0.5, 0.0, 0.3], &[2, 2], CPU)?;
    Tensor::randn(&[count, 2], CPU)?.matmul(&tilt)? + 2
}

/// Measures the critic's slope at random points between real and generated ones.
fn slopes(critic: &Sequential, fake: &Tensor) -> Result<Tensor> {
    let between = real(BATCH)?.lerp(fake, Tensor::rand(&[BATCH, 1], CPU)?)?.tracked()?;
    critic.forward(&between)?.derivative(&between)?.norm(1)
}

#[test]
fn a_wgan_gp_in_fp16_learns_a_gaussian_and_keeps_its_critics_slope_near_one() -> Result<()> {
    halfstep::seed(1);
    let [generator, critic] = [network(2)?, network(1)?];
    let [mut for_generator, mut for_critic] =
        [(&generator, 1), (&critic, 5)].map(|(side, turns)| {
            Optimizer::new(side.parameters(), AdamW::new(2e-3).betas(0.0, 0.9))
                .schedule(Schedule::cosine_to(turns * STEPS, 0.0))
                .precision(Precision::FP16)
        });
    let generate = |count| generator.forward(&Tensor::randn(&[count, 2], CPU)?);

    for _ in 0..STEPS {
        for _ in 0..5 {
            let fake = no_grad(|| generate(BATCH))?;
            let loss = for_critic.autocast(|| {
                let distance =
                    (critic.forward(&real(BATCH)?)? - critic.forward(&fake))?.mean(..)?;
                (slopes(&critic, &fake)? - 1)?.pow(2)?.mean(..)? * 0.1 - distance
            })?;
            for_critic.backward(&loss)?;
            for_critic.step()?;
        }
        let score = for_generator.autocast(|| critic.forward(&generate(BATCH)?)?.mean(..))?;
        for_generator.backward(&(-score)?)?;
        for_generator.step()?;
    }

    let [fake, real] = [generate(4000)?, real(4000)?];
    assert!((fake.mean(0)? - real.mean(0))?.norm(0)?.item()? < 0.15);
    assert!((fake.var(0)? - real.var(0))?.norm(0)?.item()? < 0.2);
    assert!((slopes(&critic, &generate(BATCH)?)?.mean(..)?.item()? - 1.0).abs() < 0.2);
    Ok(())
}
