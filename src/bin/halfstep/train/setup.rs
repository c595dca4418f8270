//! The model and its optimizer, ready for step 1.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use halfstep::memory::{Memory, Savings};
use halfstep::models::LanguageModel;
use halfstep::optim::Optimizer;
use halfstep::ranks;
use halfstep::text::Batches;

use super::flags::Flags;
use super::plan::Plan;
use super::previous::{Previous, Settings};
use super::together;

/// A [`Plan`] whose model and optimizer have been made. The plan's fields keep their meanings.
pub struct Setup {
    pub flags: Flags,
    pub settings: Settings,
    pub previous: Previous,
    pub base: Option<PathBuf>,
    pub model: Box<dyn LanguageModel>,
    pub optimizer: Optimizer,
    pub batches: Arc<Batches>,
    pub savings: Savings,
    pub needs: Memory,
    pub has_graph: bool,
    /// The name of the library that carries gradients between ranks.
    pub carrier: Option<String>,
}

impl Setup {
    pub fn new(plan: Plan) -> Result<Self> {
        let Plan { mut flags, settings, previous, base, config, batches, device, savings, needs } =
            plan;
        device.reset_peaks()?;
        halfstep::seed(flags.seed);
        let model = match &base {
            Some(folder) => config.load(folder, device),
            None => config.create(device),
        };
        let mut model = together(model.map_err(Into::into))?;
        model.set_savings(savings);
        let optimizer = flags.optimizer(&*model, savings)?;
        flags.eval_every.get_or_insert((flags.steps() / 10).max(1));
        flags.val_tokens = Some(flags.validation_tokens(&batches, true));
        flags.sample.get_or_insert(if config.parameter_count() > 10_000_000 { 40 } else { 200 });
        // A CUDA graph keeps one step's memory, and validation or a watched step then needs as much
        // again.
        let has_graph = !savings.optimizer && needs.reserved <= device.memory()?.limit / 5 * 2;
        let carrier = ranks::carrier(device)?;
        Ok(Self {
            flags,
            settings,
            previous,
            base,
            model,
            optimizer,
            batches,
            savings,
            needs,
            has_graph,
            carrier,
        })
    }

    /// Counts the parameters that are not frozen.
    pub fn trainable(&self) -> usize {
        self.model.parameters().iter().filter(|x| !x.is_frozen()).map(|x| x.value().len()).sum()
    }

    /// Estimates the size of `model/`, with any `adapter/`.
    pub fn model_bytes(&self) -> u64 {
        4 * self.model.config().parameter_count() as u64
    }

    /// Estimates the size of a checkpoint, which has each trainable parameter in FP32 with its two
    /// moments, and the frozen ones in the format that they are held in.
    pub fn checkpoint_bytes(&self) -> u64 {
        let config = self.model.config();
        let trainable = self.trainable() as u64;
        let bits = config.bits().unwrap_or(8 * self.flags.precision().dtype().size());
        12 * trainable
            + (config.parameter_count() as u64).saturating_sub(trainable) * bits as u64 / 8
    }
}
