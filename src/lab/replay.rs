//! Running a step again without its effects: in FP32, to trace a fault, and to try out its cure.

use super::anomaly::NonFiniteSource;
use super::paths::Paths;
use crate::base::error::require;
use crate::optim::{Optimizer, Step, UpdateStats};
use crate::tensor::Context;
use crate::{Parameter, Result};

/// The user's step.
pub(super) type Work<'a> = dyn FnMut(&mut Optimizer) -> Result<Step> + 'a;

/// Past this many, the search for a cure settles for more modules than it needs.
const MOST_TRIES: usize = 40;

pub(super) struct Replay<'a, 'w> {
    pub optimizer: &'a Optimizer,
    /// The context in which the step began.
    pub context: &'a Context,
    pub work: &'a mut Work<'w>,
}

/// What the replays of a step that was not finite showed.
pub(super) struct AnomalyReport {
    /// Where a value first was not finite: in the run's precision, and in FP32.
    pub culprits: [Option<NonFiniteSource>; 2],
    /// Modules that make the step finite if they are kept in FP32. None if no modules do.
    pub to_keep: Vec<String>,
}

impl Replay<'_, '_> {
    /// The loss and the gradients: at a loss scale in the optimizer's precision, but for `kept`, or else in FP32.
    pub fn run(
        &mut self,
        loss_scale: Option<f64>,
        kept: &[Parameter],
    ) -> Result<(f64, Vec<UpdateStats>)> {
        let mut grads_only = self.optimizer.grads_only(loss_scale).keep_fp32(kept.iter().cloned());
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

    pub fn autopsy(&mut self, loss_scale: f64, paths: &Paths) -> Result<AnomalyReport> {
        let mut trace = |scale| NonFiniteSource::of(|| self.run(scale, &[]).map(drop));
        let culprits = [trace(Some(loss_scale))?, trace(None)?];
        let [Some(culprit), None] = culprits else {
            return Ok(AnomalyReport { culprits, to_keep: Vec::new() });
        };
        // The tensor that overflows may belong to a neighbour, or overflow again in the next
        // module. So modules are let go, in ever smaller groups, for as long as the step stays finite.
        let mut kept = paths.modules();
        kept.sort_by_key(|module| *module == paths.module(culprit.module));
        let mut cures = |modules: &[&str]| -> Result<bool> {
            let (loss, accounts) = self.run(Some(loss_scale), &paths.parameters(modules))?;
            let mut is_finite = loss.is_finite();
            for gradient in accounts.iter().flat_map(|x| &x.gradient) {
                is_finite = is_finite && gradient.abs()?.sum(..)?.item()?.is_finite();
            }
            Ok(is_finite)
        };
        if !cures(&kept)? {
            kept.clear();
        }
        let (mut size, mut at) = (kept.len().saturating_sub(1), 0);
        for _ in 0..MOST_TRIES {
            if at >= kept.len() {
                (size, at) = (size / 2, 0);
            }
            if size == 0 || kept.len() == 1 {
                break;
            }
            let rest = [&kept[..at], &kept[kept.len().min(at + size)..]].concat();
            if !rest.is_empty() && cures(&rest)? { kept = rest } else { at += size }
        }
        Ok(AnomalyReport { culprits, to_keep: kept.into_iter().map(String::from).collect() })
    }
}
