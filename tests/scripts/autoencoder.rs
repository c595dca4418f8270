//! A variational autoencoder, on pictures of a blob whose place is all that varies.

use halfstep::data::Dataset;
use halfstep::nn::{Layer, Linear, Module, Sequential};
use halfstep::optim::{AdamW, Optimizer, Schedule};
use halfstep::{DType, Device, Precision, Result, Tensor, no_grad, ops};

const CPU: Device = Device::Cpu;
const SIDE: usize = 8;
const PIXELS: usize = SIDE * SIDE;
const LATENT: usize = 4;
const NOISE: f64 = 0.05; // the deviation of the decoder's likelihood

struct Vae {
    encoder: Sequential,
    decoder: Sequential,
}
halfstep::impl_module!(Vae { encoder, decoder });

impl Vae {
    fn new() -> Result<Self> {
        let mlp = |inputs, outputs| -> Result<_> {
            let (up, down) = (Linear::new(inputs, 64, CPU)?, Linear::new(64, outputs, CPU)?);
            Ok(Sequential::new().then(up).map(Tensor::silu).then(down))
        };
        let decoder = mlp(LATENT, PIXELS)?.map(Tensor::sigmoid);
        Ok(Self { encoder: mlp(PIXELS, 2 * LATENT)?, decoder })
    }

    fn encode(&self, x: &Tensor) -> Result<[Tensor; 2]> {
        self.encoder.forward(x)?.chunk(1)
    }

    fn negative_elbo(&self, x: &Tensor) -> Result<Tensor> {
        let [mean, log_variance] = self.encode(x)?;
        let variance = log_variance.exp()?;
        let z = (&mean + variance.sqrt()? * Tensor::randn(mean.shape(), CPU)?)?;
        let misfit = (self.decoder.forward(&z)? - x)?.pow(2)?.sum(1)?;
        let divergence = ((mean.pow(2)? + variance - log_variance)? - 1)?.sum(1)?;
        (misfit / NOISE.powi(2) + divergence)?.mean(..)? / 2
    }
}

fn blobs(count: usize) -> Result<Tensor> {
    let grid = Tensor::arange(0..SIDE as i64, CPU)?.to_dtype(DType::F32)?;
    let profile = || {
        let centres = (Tensor::rand(&[count, 1], CPU)? * (SIDE - 1))?;
        ((&grid - centres)?.pow(2)? / -4)?.exp()
    };
    (profile()?.unsqueeze(2)? * profile()?.unsqueeze(1)?)?.flatten(1)
}

#[test]
fn a_variational_autoencoder_in_fp16_rebuilds_unseen_pictures_from_four_numbers() -> Result<()> {
    halfstep::seed(1);
    let (training, held_out) = Dataset::new([blobs(1280)?])?.split(0.2)?;
    let model = Vae::new()?;
    let (epochs, batch_size) = (40, 64);
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01))
        .schedule(Schedule::cosine(epochs * training.len().div_ceil(batch_size) as u64))
        .clip_norm(1.0)
        .precision(Precision::FP16);

    for epoch in 0..epochs {
        for batch in training.shuffled(epoch).batches(batch_size) {
            let [x] = batch?;
            let loss = optimizer.autocast(|| model.negative_elbo(&x))?;
            optimizer.backward(&loss)?;
            optimizer.step()?;
        }
    }

    let [x] = held_out.tensors()?;
    let rebuilt = no_grad(|| model.decoder.forward(&model.encode(&x)?[0]))?;
    let error = ops::mse_loss(&rebuilt, &x)?.item()?;
    let baseline = x.var(0)?.mean(..)?.item()?;
    assert!(error < baseline / 10.0, "an error of {error}, and {baseline} for the mean picture");
    Ok(())
}
