//! The model, its optimizer and the totals, which are what a step changes.

use std::rc::Rc;

use anyhow::Result;
use halfstep::models::LanguageModel;
use halfstep::optim::Optimizer;

use super::progress::Totals;
use super::{Plan, together};

pub struct TrainState {
    pub plan: Plan,
    pub model: Rc<dyn LanguageModel>,
    pub optimizer: Optimizer,
    pub totals: Totals,
    /// Whether steps may run as a CUDA graph.
    pub has_graph: bool,
    /// The name of the library that carries gradients between ranks.
    pub carrier: Option<String>,
}

impl TrainState {
    /// Makes the model and the optimizer of step 1.
    pub fn new(mut plan: Plan) -> Result<Self> {
        let Plan { ref mut flags, ref config, device, savings, .. } = plan;
        device.reset_peaks()?;
        halfstep::seed(flags.seed);
        let model = match &plan.base {
            Some(folder) => config.load(folder, device),
            None => config.create(device),
        };
        let mut model = together(model.map_err(Into::into))?;
        model.set_savings(savings);
        let optimizer = flags.optimizer(&*model, savings)?;
        flags.eval_every.get_or_insert((flags.steps() / 10).max(1));
        flags.val_tokens = Some(flags.validation_tokens(&plan.batches, true));
        flags.sample.get_or_insert(if config.parameter_count() > 10_000_000 { 40 } else { 200 });
        // A graph keeps one step's memory, and validation or a watched step needs as much again.
        let has_graph = !savings.optimizer && plan.needs.reserved <= device.memory()?.limit / 5 * 2;
        let carrier = halfstep::ranks::carrier(device)?;
        let totals = Totals::default();
        Ok(Self { plan, model: model.into(), optimizer, totals, has_graph, carrier })
    }

    /// Counts the parameters that are not frozen.
    pub fn trainable(&self) -> usize {
        self.model.parameters().iter().filter(|x| !x.is_frozen()).map(|x| x.value().len()).sum()
    }

    /// Estimates the size of `model/`, with any `adapter/`.
    pub fn model_bytes(&self) -> u64 {
        4 * self.plan.config.parameter_count() as u64
    }

    /// Estimates the size of a checkpoint, which has each trainable parameter in FP32 with its
    /// moments, and the frozen ones in the format that they are held in.
    pub fn checkpoint_bytes(&self) -> u64 {
        let Plan { flags, config, .. } = &self.plan;
        let trainable = self.trainable() as u64;
        let recipe = flags.precision();
        let bytes = if recipe.is_simulated() { 4 } else { recipe.dtype().size() };
        let bits = config.bits().unwrap_or(8 * bytes);
        4 * trainable
            + self.optimizer.moment_bytes() as u64
            + (config.parameter_count() as u64).saturating_sub(trainable) * bits as u64 / 8
    }
}
