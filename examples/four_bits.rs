//! Training in 8 and 4 bits with a scale for each block, after "Recipes for Pre-training LLMs with
//! MXFP8" (arXiv 2506.08027) and "Pretraining Large Language Models with NVFP4" (arXiv 2509.25149).
//! Each ingredient of NVFP4 is taken away in turn. A small model's loss hides much of what that does,
//! so the gradient's error and bias are measured too.
//!
//!     cargo run --release --example four_bits -- [TEXT_FILE] [--device D]

mod common;
mod shared {
    pub mod experiment;
    pub mod micro;
    pub mod text;
}

use std::collections::HashMap;

use halfstep::lab::{Run, Sweep};
use halfstep::models::{Gpt, LanguageModel};
use halfstep::nn::Module;
use halfstep::{Format, Precision, Result, Tensor, autocast};
use shared::experiment::{self, Experiment};
use shared::micro::Micro;
use shared::text::Text;

const RECIPES: [&str; 11] = [
    "fp32",
    "bf16",
    "mxfp8",
    // This is OCP's scale, under which a block's largest values may be clamped.
    "mxfp8+forward=mxfp8-floor+backward=mxfp8-floor",
    "mxfp4",
    "nvfp4",
    // Gradients round to nearest, and not stochastically.
    "nvfp4+backward=nvfp4",
    "nvfp4+hadamard=0",
    // Weights have blocks of 16 in a row, and not square tiles.
    "nvfp4+forward-weights=nvfp4",
    "nvfp4+wide-layers=0%",
    // Each block has a power of two as its scale, and not E4M3 under a scale for the tensor.
    "nvfp4+forward-inputs=nvfp4-pow2+forward-weights=nvfp4-tile16-pow2+backward=nvfp4-stochastic-pow2",
];
const STEPS: u64 = 300;
/// The number of batches on which gradients are compared.
const BATCHES: usize = 32;

/// The gradient of all the parameters on each of some batches.
type Gradients = Vec<Vec<f64>>;

/// A model that was trained in FP32, with some batches and their exact gradients. Every recipe is
/// measured on the same one, so that their figures differ by their roundings alone.
struct Reference {
    model: Gpt,
    batches: Vec<[Tensor; 2]>,
    exact: Gradients,
}

fn gradients(model: &Gpt, batches: &[[Tensor; 2]], recipe: Precision) -> Result<Gradients> {
    let mut all = Vec::new();
    for [ids, targets] in batches {
        let loss = autocast(recipe, || model.loss(ids, targets))?;
        let weights = Vec::from_iter(model.parameters().iter().map(|x| x.value()));
        let mut flat = Vec::new();
        for gradient in loss.gradients(&Vec::from_iter(&weights))? {
            flat.extend(gradient.to_vec::<f64>()?);
        }
        all.push(flat);
    }
    Ok(all)
}

fn squared_norm(values: &[f64]) -> f64 {
    values.iter().map(|x| x * x).sum()
}

/// Returns the error of one batch's gradient, and the bias, which is the error that would remain in
/// the mean over all batches. Both are shares of the norm of one batch's wanted gradient.
fn error_and_bias(got: &Gradients, want: &Gradients) -> [f64; 2] {
    let mut sum = vec![0.0; want[0].len()];
    let mut squares = 0.0;
    for (got, want) in got.iter().zip(want) {
        let error = Vec::from_iter(got.iter().zip(want).map(|(a, b)| a - b));
        sum.iter_mut().zip(&error).for_each(|(sum, x)| *sum += x);
        squares += squared_norm(&error);
    }
    let size: f64 = want.iter().map(|gradient| squared_norm(gradient)).sum();
    // The mean of a few batches still has some of their noise. The products of the errors of two
    // different batches have none on average, so only those are counted.
    let products = (squared_norm(&sum) - squares) / (want.len() - 1) as f64;
    [(squares / size).sqrt(), (products.max(0.0) / size).sqrt()]
}

impl Reference {
    /// Logs what the whole recipe does to the gradient, and what its rounding of G alone does.
    fn measure(&self, recipe: Precision, run: &mut Run) -> Result<()> {
        let got = gradients(&self.model, &self.batches, recipe)?;
        let [error, bias] = error_and_bias(&got, &self.exact);
        run.log("error", error)?;
        run.log("bias", bias)?;

        let mut unrounded = recipe;
        unrounded.backward = Format::FP32.into();
        if recipe.is_simulated() {
            let want = gradients(&self.model, &self.batches, unrounded)?;
            let [error, bias] = error_and_bias(&got, &want);
            run.log("error from G", error)?;
            run.log("bias from G", bias)?;
        }
        Ok(())
    }
}

fn main() -> common::Outcome {
    let Experiment { device, path } = Experiment::from_flags()?;
    let mut text = Text::read(path.as_deref())?;
    text.batch_size = 4;
    text.validation_stride = 16;
    let sweep = Sweep::new("MXFP8, MXFP4, and NVFP4 with each ingredient taken away");
    let sweep = sweep.set("precision", RECIPES).seeds(1..=3);
    let sweep = sweep.show("error").show("bias").show("error from G").show("bias from G");

    let mut references = HashMap::new();
    experiment::show("four_bits", sweep, |trial, run| {
        let recipe = trial.precision()?;
        let micro = Micro { steps: STEPS, ..Micro::new(recipe) };
        let model = micro.train(&text, device, run)?;
        if recipe == Precision::FP32 {
            let batches = (0..BATCHES).map(|_| text.batch(device)).collect::<Result<Vec<_>>>()?;
            let exact = gradients(&model, &batches, recipe)?;
            references.insert(trial.seed, Reference { model, batches, exact });
        }
        references.get(&trial.seed).map_or(Ok(()), |reference| reference.measure(recipe, run))
    })
}
