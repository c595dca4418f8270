//! Running a step again without its effects, to compare it with FP32, trace a fault or try a cure.

use super::anomaly::NonFiniteSource;
use crate::base::error::require;
use crate::lab::paths::Paths;
use crate::optim::{Optimizer, Step, UpdateStats};
use crate::tensor::Context;
use crate::{Parameter, Precision, Result, ranks};

/// The user's closure, which takes one whole training step.
pub type Work<'a> = dyn FnMut(&mut Optimizer) -> Result<Step> + 'a;

/// After this many replays, the search for a cure settles for more modules than it needs.
const MOST_TRIES: usize = 40;

/// A step that can be run again with the same random draws, and with an optimizer that collects
/// gradients without updating the weights.
pub struct Replay<'a, 'w> {
    pub optimizer: &'a Optimizer,
    /// The context in which the step began.
    pub context: &'a Context,
    pub work: &'a mut Work<'w>,
}

/// What the replays of a step that was not finite showed.
pub(super) struct AnomalyReport {
    /// Where a value first was not finite in the run's own precision.
    pub source: Option<NonFiniteSource>,
    /// Where a value first was not finite in FP32.
    pub source_in_fp32: Option<NonFiniteSource>,
    /// The modules that make the step finite if they are kept in FP32. It is empty if no modules do.
    pub to_keep: Vec<String>,
    /// The number of replays that all of this took.
    pub replays: u64,
}

impl Replay<'_, '_> {
    /// Runs the step, and returns its loss and its gradients. With a `loss_scale`, it runs in the
    /// optimizer's precision, except that `kept` stay in FP32. Without one, all of it runs in FP32.
    pub fn run(
        &mut self,
        loss_scale: Option<f64>,
        kept: &[Parameter],
    ) -> Result<(f64, Vec<UpdateStats>)> {
        let recipe = loss_scale.map_or(Precision::FP32, |_| self.optimizer.recipe());
        self.run_in(recipe, loss_scale, kept)
    }

    /// Does what [`Replay::run`] does, with `recipe` in place of the optimizer's precision.
    pub fn run_in(
        &mut self,
        recipe: Precision,
        loss_scale: Option<f64>,
        kept: &[Parameter],
    ) -> Result<(f64, Vec<UpdateStats>)> {
        let grads_only = self.optimizer.grads_only(loss_scale).precision(recipe);
        let mut grads_only = grads_only.keep_fp32(kept.iter().cloned());
        let context = Context {
            replaying: true,
            fp32_reference: loss_scale.is_none(),
            ..self.context.clone()
        };
        let step = context.replay(|| (self.work)(&mut grads_only))?;
        let updates = grads_only.take_report().updates;
        require!(updates.is_some(), "step", "the closure must step the optimizer that it is given");
        Ok((step.loss, updates.unwrap_or_default()))
    }

    /// Finds where the step first was not finite. If it is finite in FP32, this also looks for a cure.
    pub(super) fn trace_anomaly(
        &mut self,
        loss_scale: f64,
        paths: &Paths,
    ) -> Result<AnomalyReport> {
        let mut trace = |scale| NonFiniteSource::of(|| self.run(scale, &[]).map(drop));
        let source = trace(Some(loss_scale))?;
        let source_in_fp32 = trace(None)?;
        let mut replays = 2;
        let own = (source.map(|x| paths.module(x.module).to_owned()), source_in_fp32.is_some());
        // Ranks that replay together must also search together.
        let all =
            if self.optimizer.has_sharded_weights() { ranks::gather(&own)? } else { vec![own] };
        let module = all.iter().find_map(|(module, _)| module.as_ref());
        let to_keep = match module.filter(|_| all.iter().all(|(_, fails_in_fp32)| !fails_in_fp32)) {
            Some(module) => self.modules_to_keep(loss_scale, paths, module, &mut replays)?,
            None => Vec::new(),
        };
        Ok(AnomalyReport { source, source_in_fp32, to_keep, replays })
    }

    /// Finds a few modules that make the step finite when they are kept in FP32.
    ///
    /// Keeping the `source` module may not be enough: the tensor that overflows may belong to a
    /// neighbor, or overflow again in the next module. So the search starts by keeping all modules,
    /// and then drops ever smaller groups of them for as long as the step stays finite.
    fn modules_to_keep(
        &mut self,
        loss_scale: f64,
        paths: &Paths,
        source: &str,
        replays: &mut u64,
    ) -> Result<Vec<String>> {
        let mut kept = paths.modules();
        kept.sort_by_key(|&module| module == source);
        let mut cures = |modules: &[&str]| -> Result<bool> {
            *replays += 1;
            let (loss, updates) = self.run(Some(loss_scale), &paths.parameters(modules))?;
            let mut is_finite = loss.is_finite();
            for gradient in updates.iter().flat_map(|x| &x.gradient) {
                is_finite = is_finite && gradient.abs()?.sum(..)?.item()?.is_finite();
            }
            Ok(is_finite)
        };
        if !cures(&kept)? {
            kept.clear();
        }
        let mut size = kept.len().saturating_sub(1);
        let mut at = 0;
        for _ in 0..MOST_TRIES {
            if at >= kept.len() {
                size /= 2;
                at = 0;
            }
            if size == 0 || kept.len() == 1 {
                break;
            }
            let rest = [&kept[..at], &kept[kept.len().min(at + size)..]].concat();
            if !rest.is_empty() && cures(&rest)? { kept = rest } else { at += size }
        }
        Ok(kept.into_iter().map(String::from).collect())
    }
}
