//! The model, its optimizer and the totals, which are what a step changes.

use std::rc::Rc;

use anyhow::Result;
use halfstep::models::LanguageModel;
use halfstep::optim::Optimizer;

use super::best::BestWeights;
use super::progress::Totals;
use super::{Plan, together};

/// Packed steps come in several shapes, of which at most this many get a CUDA graph.
const MOST_GRAPHS: usize = 32;

pub struct TrainState {
    pub plan: Plan,
    pub model: Rc<dyn LanguageModel>,
    pub optimizer: Optimizer,
    pub totals: Totals,
    /// The weights that `--keep-best` keeps.
    pub best: Option<BestWeights>,
    /// The number of CUDA graphs that the device has room for.
    pub graphs: usize,
    /// The name of the library that carries gradients between ranks.
    pub carrier: Option<String>,
}

impl TrainState {
    /// Makes the model and the optimizer of step 1.
    pub fn new(mut plan: Plan) -> Result<Self> {
        let Plan { ref mut flags, ref config, device, savings, .. } = plan;
        device.reset_peaks()?;
        device.share_blocks(false)?;
        halfstep::seed(flags.seed);
        let model = flags.built(|| match &plan.base {
            Some(folder) => config.load(folder, device),
            None => config.create(device),
        });
        let mut model = together(model.map_err(Into::into))?;
        model.set_savings(savings);
        let optimizer = flags.optimizer(&*model, savings)?;
        flags.eval_every.get_or_insert((flags.steps() / 10).max(1));
        flags.val_tokens = Some(flags.validation_tokens(&plan.batches, true));
        flags.sample.get_or_insert(if config.parameter_count() > 10_000_000 { 40 } else { 200 });
        let best = flags.keep_best.then(|| BestWeights::new(&*model)).transpose()?;
        let steps_that_fit = device.memory()?.limit / 5 * 4 / plan.needs.reserved.max(1);
        let is_packed = plan.batches.is_packed();
        // Shared blocks may take twice a step's memory. With less room than that, the limit itself
        // keeps the pool's cache small.
        let shares = is_packed && steps_that_fit >= 2;
        device.share_blocks(shares)?;
        // A graph keeps one step's memory, and validation or a watched step needs as much again.
        let room = steps_that_fit.saturating_sub(1 + usize::from(shares));
        let most = if is_packed { MOST_GRAPHS } else { 1 };
        let graphs = if savings.optimizer { 0 } else { room.min(most) };
        let carrier = halfstep::ranks::carrier(device)?;
        let totals = Totals::default();
        Ok(Self { plan, model: model.into(), optimizer, totals, best, graphs, carrier })
    }

    /// Returns the step whose weights go into `model/`.
    pub fn model_step(&self) -> u32 {
        self.totals.best.map_or(self.totals.steps, |(step, _)| step)
    }

    /// Exchanges the model's weights with those of [that step](Self::model_step), if it is an earlier one.
    pub fn swap_best(&self) -> Result<()> {
        let earlier = self.best.as_ref().filter(|_| self.model_step() < self.totals.steps);
        Ok(earlier.map_or(Ok(()), BestWeights::swap)?)
    }

    /// Counts the parameters that are not frozen.
    pub fn trainable(&self) -> usize {
        self.model.parameters().iter().filter(|x| !x.is_frozen()).map(|x| x.value().len()).sum()
    }

    /// Estimates the size of `model/`, with any `adapter/`.
    pub fn model_bytes(&self) -> u64 {
        self.plan.flags.save_dtype().size() as u64 * self.plan.config.parameter_count() as u64
    }

    /// Estimates the size of a checkpoint, which has each trainable parameter in FP32 with its
    /// moments and any best value, and the frozen ones in the format that they are held in.
    pub fn checkpoint_bytes(&self) -> u64 {
        let Plan { flags, config, .. } = &self.plan;
        let trainable = self.trainable() as u64;
        let recipe = flags.precision();
        let bytes = if recipe.is_simulated() { 4 } else { recipe.dtype().size() };
        let bits = config.bits().unwrap_or(8 * bytes);
        4 * trainable * (1 + u64::from(flags.keep_best))
            + self.optimizer.moment_bytes() as u64
            + (config.parameter_count() as u64).saturating_sub(trainable) * bits as u64 / 8
    }
}
