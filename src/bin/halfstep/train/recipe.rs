//! The optimizer, the loss and the batches that the flags ask for, once their defaults are filled in.

use halfstep::memory::Savings;
use halfstep::models::LanguageModel;
use halfstep::ops::CrossEntropy;
use halfstep::optim::{AdamW, Muon, Optimizer, Schedule};
use halfstep::text::{BatchConfig, Batches, PackedBatch};
use halfstep::{LossScale, Result, Tensor};

use super::flags::{Curve, Flags, Order, UpdateRule};

/// With `--keep-best`, every validation reads at most this many tokens by default.
const COMPARED_TOKENS: usize = 32_768;

impl Flags {
    /// Returns the model that `build` makes, split among the ranks if `--shard-weights` asks for that.
    pub fn built(
        &self,
        build: impl FnOnce() -> Result<Box<dyn LanguageModel>>,
    ) -> Result<Box<dyn LanguageModel>> {
        if self.shard_weights { halfstep::nn::shard_weights(build) } else { build() }
    }

    pub fn optimizer(&self, model: &dyn LanguageModel, savings: Savings) -> Result<Optimizer> {
        let schedule = match self.schedule {
            Curve::Cosine => Schedule::cosine(self.steps().into()),
            Curve::Constant => Schedule::constant(),
        };
        let lr = self.lr.unwrap_or_default();
        let adamw =
            AdamW::new(lr).betas(self.betas.0, self.betas.1).weight_decay(self.weight_decay);
        let with_rules = match self.optimizer {
            UpdateRule::Adamw => Optimizer::new(model.parameters(), adamw),
            UpdateRule::Muon => {
                let (matrices, others) = model.partition_parameters();
                let muon = Muon::new(lr).weight_decay(self.weight_decay);
                let muon = self.momentum.map_or(muon, |momentum| muon.momentum(momentum));
                Optimizer::new(matrices, muon).group(others, adamw)
            }
        };
        let mut optimizer = with_rules
            .schedule(schedule.warmup(self.warmup.unwrap_or_default().into()))
            .clip_norm(self.clip)
            .precision(self.precision())
            .offload(savings.optimizer)
            .shard(self.shard || self.shard_weights)
            .reduce_dtype(self.reduce_dtype.dtype());
        if let Some(scale) = self.loss_scale
            && (scale != LossScale::Static(1.0) || self.precision().loss_scale.is_some())
        {
            optimizer = optimizer.loss_scale(scale);
        }
        // A sweep needs a value that names no module, which is `none`.
        let kept = self.keep_fp32.iter().map(|path| path.trim());
        for path in kept.filter(|path| !["", "none"].contains(path)) {
            optimizer = optimizer.keep_fp32(model.parameters_matching(path)?);
        }
        optimizer.check().map(|()| optimizer)
    }

    pub fn loss<'a>(
        &self,
        model: &'a dyn LanguageModel,
    ) -> impl Fn(&PackedBatch) -> Result<Tensor> + Sync + use<'a> {
        let loss = CrossEntropy::new().z_loss(self.z_loss);
        move |batch| Batches::packed_loss(model, loss, batch)
    }

    pub fn batch_config(&self) -> BatchConfig {
        let mut config = BatchConfig::new(self.batch.unwrap_or(1), self.context.unwrap_or(1));
        config.accumulate = self.accumulate;
        config.val_fraction = self.val_fraction.unwrap_or_default();
        config.is_sequential = self.order == Order::Sequential;
        config.seed = self.seed;
        config
    }

    /// Returns the most tokens that a validation reads. By default, all validations together read
    /// under a sixth as many tokens as a long run trains on, at under half the time for each token.
    pub fn validation_tokens(&self, batches: &Batches, is_last: bool) -> usize {
        if self.keep_best {
            // Losses can be compared only on the same tokens, even after the run is made longer.
            return self.val_tokens.unwrap_or(COMPARED_TOKENS);
        }
        let tokens = |steps: u32| (f64::from(steps) * batches.tokens_per_step()) as usize;
        let tenth = tokens(self.steps()) / 10;
        let last = self.val_tokens.unwrap_or(tenth.max(131_072));
        let between = tokens(self.eval_every.unwrap_or(u32::MAX)).min(tenth);
        if is_last { last } else { last.min((between / 16).max(4096)) }
    }
}
