//! A diffusion model (DDPM): a small U-Net learns to draw handwritten digits, and the moving average of
//! its weights draws them.
//!
//!     cargo run --release --example diffusion -- [--precision P] [--device D]

mod common;
#[allow(dead_code)]
#[path = "shared/digits.rs"]
mod digits;

use halfstep::nn::{Conv2d, ConvTranspose2d, Ema, Embedding, GroupNorm, Layer, Module, Sequential};
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{DType, Device, Result, Tensor, no_grad, ops};

const EPOCHS: u64 = 60;
const LEVELS: usize = 100;
const WIDTH: usize = 32;

/// A residual block that is told the level of noise.
#[derive(Clone)]
struct Block {
    first: Sequential,
    level: Embedding,
    second: Sequential,
}
halfstep::impl_module!(Block { first, level, second });

/// Makes a norm, an activation and a convolution.
fn unit(inputs: usize, outputs: usize, device: Device) -> Result<Sequential> {
    let activated = Sequential::new().then(GroupNorm::new(8, inputs, device)?).map(Tensor::silu);
    Ok(activated.then(Conv2d::new(inputs, outputs, 3, device)?.padding(1)))
}

impl Block {
    fn new(width: usize, device: Device) -> Result<Self> {
        let first = unit(width, width, device)?;
        let second = unit(width, width, device)?;
        Ok(Self { first, level: Embedding::new(LEVELS, width, device)?, second })
    }

    fn forward(&self, x: &Tensor, levels: &Tensor) -> Result<Tensor> {
        let shift = self.level.forward(levels)?.unsqueeze(-1)?.unsqueeze(-1)?;
        x + self.second.forward(&(self.first.forward(x)? + shift)?)
    }
}

#[derive(Clone)]
struct UNet {
    stem: Conv2d,
    down: Conv2d,
    up: ConvTranspose2d,
    blocks: [Block; 2],
    head: Sequential,
}
halfstep::impl_module!(UNet { stem, down, up, blocks, head });

impl UNet {
    /// Predicts the noise in the images `x`.
    fn forward(&self, x: &Tensor, levels: &Tensor) -> Result<Tensor> {
        let fine = self.blocks[0].forward(&self.stem.forward(x)?, levels)?;
        let coarse = self.blocks[1].forward(&self.down.forward(&fine)?, levels)?;
        self.head.forward(&ops::cat(&[self.up.forward(&coarse)?, fine], 1)?)
    }
}

/// Returns the mean distance from each of `images` to the nearest of `others`.
fn distance(images: &Tensor, others: &Tensor) -> Result<f64> {
    (images.flatten(1)?.unsqueeze(1)? - others.flatten(1))?.norm(2)?.min(1)?.mean(0)?.item()
}

fn main() -> common::Outcome {
    let common::Flags { precision, device, .. } = common::flags()?;
    halfstep::seed(1);
    let (training, held_out) = digits::digits(device)?.shuffled(0).split(0.1)?;
    let model = UNet {
        stem: Conv2d::new(1, WIDTH, 3, device)?.padding(1),
        down: Conv2d::new(WIDTH, 2 * WIDTH, 3, device)?.stride(2).padding(1),
        up: ConvTranspose2d::new(2 * WIDTH, WIDTH, 2, device)?.stride(2),
        blocks: [Block::new(WIDTH, device)?, Block::new(2 * WIDTH, device)?],
        head: unit(2 * WIDTH, 1, device)?,
    };
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(2e-3)).precision(precision);
    let mut average = Ema::new(&model, 0.99)?;
    // Each level adds noise of the variance beta, and leaves the share `signal` of the image's.
    let betas = Tensor::linspace(1e-3, 0.1, LEVELS, device)?.reshape(&[LEVELS, 1, 1, 1])?;
    let signals = (1 - &betas)?.cumprod(0)?;

    for epoch in 1..=EPOCHS {
        let mut loss = 0.0;
        for batch in training.shuffled(epoch).batches(64) {
            let [images, _] = batch?;
            let levels = Tensor::randint(0..LEVELS as i64, &images.shape()[..1], device)?;
            let signal = signals.index_select(0, &levels)?;
            let noise = Tensor::randn(images.shape(), device)?;
            let noisy = (((images * 2)? - 1)? * signal.sqrt() + ((1 - signal)?.sqrt()? * &noise)?)?;
            let error =
                optimizer.autocast(|| ops::mse_loss(&model.forward(&noisy, &levels)?, &noise));
            optimizer.backward(&error?)?;
            loss = optimizer.step()?.loss;
            average.update(&model)?;
        }
        if epoch % 10 == 0 {
            println!("epoch {epoch}: loss {loss:.4}");
        }
    }

    let mut x = Tensor::randn(&[200, 1, 8, 8], device)?;
    for level in (0..LEVELS).rev() {
        let [beta, signal] = [betas.select(0, level)?.item()?, signals.select(0, level)?.item()?];
        let levels = Tensor::full(level as f64, &[200], DType::I64, device)?;
        let noise = no_grad(|| average.model().forward(&x, &levels))?;
        let fresh = Tensor::randn(x.shape(), device)? * if level > 0 { beta.sqrt() } else { 0.0 };
        x = (((x - noise * (beta / (1.0 - signal).sqrt()))? / (1.0 - beta).sqrt())? + fresh)?;
    }
    let drawn = ((x + 1)? / 2)?.clamp(0, 1)?;
    for row in 0..8 {
        let pixels = drawn.narrow(0, 0, 10)?.select(2, row)?.to_vec::<f32>()?;
        println!(
            "{}",
            String::from_iter(pixels.iter().map(|x| [' ', '.', 'o', '#'][(x * 3.9) as usize]))
        );
    }
    let [[real, _], [unseen, _]] = [training.tensors()?, held_out.tensors()?];
    let ratio = distance(&drawn, &real)? / distance(&unseen, &real)?;
    println!(
        "{precision} on {device}, distance from the data over that of real digits: {ratio:.2}"
    );
    Ok(())
}
