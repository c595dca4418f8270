//! The model and its optimizer, ready for step 1.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use halfstep::memory::{Memory, Savings};
use halfstep::models::LanguageModel;
use halfstep::optim::{AdamW, Optimizer, Schedule};
use halfstep::{LossScale, ranks};

use super::batches::Batches;
use super::earlier::{Earlier, Settings};
use super::flags::{Curve, Flags};
use super::{Plan, together};

/// The fields that a [`Plan`] has too are as they are there.
pub struct Setup {
    pub flags: Flags,
    pub settings: Settings,
    pub earlier: Earlier,
    pub base: Option<PathBuf>,
    pub model: Box<dyn LanguageModel>,
    pub optimizer: Optimizer,
    pub batches: Arc<Batches>,
    pub savings: Savings,
    /// At the peak of a dry run.
    pub needs: Memory,
    pub has_graph: bool,
    /// Of the gradients between ranks.
    pub carrier: Option<String>,
}

impl Setup {
    pub fn new(plan: Plan) -> Result<Self> {
        let Plan { mut flags, settings, earlier, base, config, batches, device, savings, needs } =
            plan;
        device.reset_peaks()?;
        halfstep::seed(flags.seed);
        let model = match &base {
            Some(folder) => config.load(folder, device),
            None => config.create(device),
        };
        let mut model = together(model.map_err(Into::into))?;
        model.set_savings(savings);
        let optimizer = optimizer(&*model, &flags, savings)?;
        flags.eval_every.get_or_insert((flags.steps() / 10).max(1));
        flags.val_tokens = Some(batches.validation_limits(&flags)[1]);
        flags.sample.get_or_insert(if config.parameter_count() > 10_000_000 { 40 } else { 200 });
        // A graph keeps a step's memory, and then validation or a watched step needs as much again.
        let has_graph = !savings.optimizer && needs.reserved <= device.memory()?.limit / 5 * 2;
        Ok(Self {
            flags,
            settings,
            earlier,
            base,
            model,
            optimizer,
            batches: Arc::new(batches),
            savings,
            needs,
            has_graph,
            carrier: ranks::carrier(device)?,
        })
    }

    /// How many of the model's numbers are not frozen.
    pub fn learnt(&self) -> usize {
        self.model.parameters().iter().filter(|x| !x.is_frozen()).map(|x| x.value().len()).sum()
    }

    /// About the size of `model/`, with any `adapter/`.
    pub fn model_bytes(&self) -> u64 {
        4 * self.model.config().parameter_count() as u64
    }

    /// About the size of a checkpoint: each learnt number with its two moments, and the frozen ones as they are held.
    pub fn checkpoint_bytes(&self) -> u64 {
        let (config, learnt) = (self.model.config(), self.learnt() as u64);
        let bits = config.bits().unwrap_or(8 * self.flags.precision().dtype().size());
        12 * learnt + (config.parameter_count() as u64).saturating_sub(learnt) * bits as u64 / 8
    }
}

/// For flags whose defaults have been filled in.
pub fn optimizer(
    model: &dyn LanguageModel,
    flags: &Flags,
    savings: Savings,
) -> halfstep::Result<Optimizer> {
    let schedule = match flags.schedule {
        Curve::Cosine => Schedule::cosine(flags.steps().into()),
        Curve::Constant => Schedule::constant(),
    };
    let rule = AdamW::new(flags.lr.unwrap_or_default())
        .betas(flags.betas.0, flags.betas.1)
        .weight_decay(flags.weight_decay);
    let mut optimizer = Optimizer::new(model.parameters(), rule)
        .schedule(schedule.warmup(flags.warmup.unwrap_or_default().into()))
        .clip_norm(flags.clip)
        .precision(flags.precision())
        .offload(savings.optimizer)
        .shard(flags.shard)
        .reduce_dtype(flags.reduce_dtype.dtype());
    if let Some(scale) = flags.loss_scale
        && (scale != LossScale::Static(1.0) || flags.precision().loss_scale.is_some())
    {
        optimizer = optimizer.loss_scale(scale);
    }
    // A sweep needs a value that stands for no module.
    let kept = flags.keep_fp32.iter().map(|path| path.trim());
    for path in kept.filter(|path| !["", "none"].contains(path)) {
        optimizer = optimizer.keep_fp32(model.parameters_matching(path)?);
    }
    optimizer.check().map(|()| optimizer)
}
