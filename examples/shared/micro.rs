//! The GPT of the precision experiments: 2 layers, 2 heads and width 64, with no weight decay.

use halfstep::lab::Run;
use halfstep::models::{Gpt, GptConfig, LanguageModel};
use halfstep::nn::Module;
use halfstep::ops::CrossEntropy;
use halfstep::optim::{AdamW, Optimizer, Schedule};
use halfstep::{Device, Precision, Result};

use super::text::{CONTEXT, Text};

/// The settings of one run. As in `halfstep train`, the learning rate has a warm-up and then
/// follows a cosine, and gradients are clipped at 1.
pub struct Micro {
    pub precision: Precision,
    pub steps: u64,
    pub lr: f64,
    pub second_beta: f64,
    pub qk_layernorm: bool,
    pub z_loss: f64,
}

impl Micro {
    pub fn new(precision: Precision) -> Self {
        Self {
            precision,
            steps: 1000,
            lr: 1e-3,
            second_beta: 0.99,
            qk_layernorm: false,
            z_loss: 0.0,
        }
    }

    /// Trains a new model, and returns it.
    pub fn train(&self, text: &Text, device: Device, run: &mut Run) -> Result<Gpt> {
        run.describe("model", "GPT-2 with 2 layers, 2 heads and a width of 64")?;
        run.describe("data", &text.corpus.name)?;
        run.describe("batch", text.batch_size)?;
        run.describe("context", CONTEXT)?;
        run.describe("schedule", "cosine")?;
        let mut config = GptConfig::new(text.corpus.vocabulary(), CONTEXT, 2, 2, 64);
        config.qk_layernorm = self.qk_layernorm;
        let model = Gpt::new(&config, device)?;
        let rule = AdamW::new(self.lr).betas(0.9, self.second_beta).weight_decay(0.0);
        let mut optimizer = Optimizer::new(model.parameters(), rule)
            .schedule(Schedule::cosine(self.steps).warmup(self.steps / 20))
            .clip_norm(1.0)
            .precision(self.precision);
        let loss = CrossEntropy::new().z_loss(self.z_loss);
        for _ in 0..self.steps {
            let [ids, targets] = text.batch(device)?;
            run.step(&model, &mut optimizer, |optimizer| {
                let loss = optimizer.autocast(|| model.loss_by(loss, &ids, &targets))?;
                optimizer.backward(&loss)?;
                optimizer.step()
            })?;
        }
        run.log("val_loss", optimizer.autocast(|| text.validation_loss(&model))?)?;
        Ok(model)
    }
}
