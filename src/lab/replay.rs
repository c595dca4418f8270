//! Running a step again without its effects: in FP32, to trace a fault, and to try out its cure.

use super::paths::Paths;
use crate::autograd::{Culprit, Mode};
use crate::error::require;
use crate::optim::{Account, Optimizer, Step};
use crate::random::Position;
use crate::{Parameter, Result};

/// The user's step.
pub(super) type Work<'a> = dyn FnMut(&mut Optimizer) -> Result<Step> + 'a;

/// Past this many, the search for a cure settles for more modules than it needs.
const MOST_TRIES: usize = 40;

pub(super) struct Replay<'a, 'w> {
    pub optimizer: &'a Optimizer,
    /// Of the random stream, as the step began.
    pub position: Position,
    pub work: &'a mut Work<'w>,
}

/// What the replays of a step that was not finite showed.
pub(super) struct Autopsy {
    /// Where a value first was not finite: in the run's precision, and in FP32.
    pub culprits: [Option<Culprit>; 2],
    /// Modules that make the step finite if they are kept in FP32. None if no modules do.
    pub to_keep: Vec<String>,
}

impl Replay<'_, '_> {
    /// The loss and the gradients: at a loss scale in the optimizer's precision, but for `kept`, or else in FP32.
    pub fn run(
        &mut self,
        loss_scale: Option<f64>,
        kept: &[Parameter],
    ) -> Result<(f64, Vec<Account>)> {
        let mut understudy = self.optimizer.understudy(loss_scale).keep_fp32(kept.iter().cloned());
        let mode = Mode { replaying: true, exact: loss_scale.is_none(), ..Mode::current() };
        let step = self.position.replay(|| mode.during(|| (self.work)(&mut understudy)))?;
        let stepped = understudy.accounts.is_some();
        require!(stepped, "step", "the closure must step the optimizer that it is given");
        Ok((step.loss, understudy.accounts.unwrap_or_default()))
    }

    pub fn autopsy(&mut self, loss_scale: f64, paths: &Paths) -> Result<Autopsy> {
        let mut trace = |scale| Culprit::of(|| self.run(scale, &[]).map(drop));
        let culprits = [trace(Some(loss_scale))?, trace(None)?];
        let [Some(culprit), None] = culprits else {
            return Ok(Autopsy { culprits, to_keep: Vec::new() });
        };
        // The tensor that overflows may belong to a neighbour, or overflow again in the next
        // module. So modules are let go, in ever smaller groups, for as long as the step stays finite.
        let mut kept = paths.modules();
        kept.sort_by_key(|module| *module == paths.module(culprit.owner));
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
        Ok(Autopsy { culprits, to_keep: kept.into_iter().map(String::from).collect() })
    }
}
