//! A vision transformer that tells which patch of a noisy picture is brighter than the rest.
//! Without its positions it could only guess, since attention ignores order.

use halfstep::data::Dataset;
use halfstep::nn::{
    Conv2d, Init, Layer, LayerNorm, Linear, Module, Sequential, TransformerEncoderLayer,
};
use halfstep::ops::{self, Activation};
use halfstep::optim::{AdamW, Optimizer, Schedule};
use halfstep::{Device, Parameter, Precision, Result, Tensor, no_grad};

const CPU: Device = Device::Cpu;
const GRID: usize = 3;
const PATCH: usize = 4;
const PATCHES: usize = GRID * GRID;
const WIDTH: usize = 32;
const HEADS: usize = 4;

struct Tokens {
    patches: Conv2d,
    class: Parameter,
    positions: Parameter,
}
halfstep::impl_module!(Tokens { patches, class, positions });

impl Layer for Tokens {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let patches = self.patches.forward(images)?.flatten(2)?.t()?;
        let class = self.class.value().broadcast_to(&[images.shape()[0], 1, WIDTH])?;
        ops::cat(&[&class, &patches], 1)? + self.positions.value()
    }
}

fn vision_transformer(depth: usize) -> Result<Sequential> {
    let mut model = Sequential::new().then(Tokens {
        patches: Conv2d::new(1, WIDTH, PATCH, CPU)?.stride(PATCH),
        class: Init::Normal(0.02).parameter(&[WIDTH], CPU)?,
        positions: Init::Normal(0.5).parameter(&[1 + PATCHES, WIDTH], CPU)?,
    });
    for _ in 0..depth {
        let block = TransformerEncoderLayer::new(WIDTH, HEADS, 2 * WIDTH, CPU)?;
        model = model.then(block.norm_first().activation(Activation::Gelu).dropout(0.0));
    }
    let class_token = model.map(|x| x.select(1, 0));
    Ok(class_token.then(LayerNorm::new(WIDTH, CPU)?).then(Linear::new(WIDTH, PATCHES, CPU)?))
}

fn pictures(count: usize) -> Result<Dataset<2>> {
    let labels = Tensor::randint(0..PATCHES as i64, &[count], CPU)?;
    let chosen = labels.unsqueeze(1)?.eq(Tensor::arange(0..PATCHES as i64, CPU)?)?;
    let bright = chosen.if_else(1.5, 0.0)?.reshape(&[count, 1, GRID, GRID])?;
    let noise = Tensor::randn(&[count, 1, GRID * PATCH, GRID * PATCH], CPU)?;
    Dataset::new([(bright.upsample_nearest2d(PATCH)? + noise)?, labels])
}

#[test]
fn a_vision_transformer_in_bf16_finds_the_bright_patch_of_unseen_pictures() -> Result<()> {
    halfstep::seed(1);
    let (training, held_out) = pictures(1280)?.split(0.2)?;
    let model = vision_transformer(2)?;
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(3e-3))
        .schedule(Schedule::cosine(5 * 32))
        .precision(Precision::BF16);

    for epoch in 0..5 {
        for batch in training.shuffled(epoch).batches(32) {
            let [x, y] = batch?;
            let loss = optimizer.autocast(|| ops::cross_entropy(&model.forward(&x)?, &y))?;
            optimizer.backward(&loss)?;
            optimizer.step()?;
        }
    }

    let [x, y] = held_out.tensors()?;
    let accuracy = no_grad(|| model.forward(&x))?.argmax(1)?.eq(y)?.mean(..)?.item()?;
    assert!(accuracy > 0.7, "an accuracy of {accuracy}, and 1 in {PATCHES} for a guess");
    Ok(())
}
