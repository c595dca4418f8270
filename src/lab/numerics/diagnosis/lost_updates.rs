//! Finding updates that are too small to survive the rounding of their weights.

use super::{Diagnosis, KEEP, worst};
use crate::Phase;
use crate::base::words::plural;
use crate::lab::numerics::watcher::Movements;
use crate::lab::paths::Paths;
use crate::lab::wording::percent;
use crate::lab::{Fault, Finding};
use crate::optim::UpdateStats;

/// Lost updates are judged over this many updates at a time.
const WINDOW: u64 = 10;

impl Diagnosis {
    /// Adds a step's `updates` to `movements`, and at the end of each window looks for parameters
    /// that are stuck. `paths` is called only if there is a finding.
    pub fn check_updates(
        &mut self,
        movements: &mut Movements,
        updates: &[UpdateStats],
        paths: &dyn Fn() -> Paths,
    ) {
        for update in updates {
            let [intended, achieved] = update.moved;
            movements.entry(update.parameter.id()).or_default().now.add(intended, achieved);
        }
        self.updates += 1;
        if !self.updates.is_multiple_of(WINDOW) || self.has(Fault::LostUpdates) {
            return;
        }
        let mut stuck = Vec::new();
        for update in updates {
            let history = movements.entry(update.parameter.id()).or_default();
            let recent = history.now.since(&mut history.at_last_check);
            let is_stuck = if update.rounding.stochastic {
                // Stochastic rounding loses nothing on average, so its figure is noise.
                false
            } else if update.rounding.is_exact() || update.is_compensated {
                // Even FP32 and Kahan summation lose the updates of a run that has converged, so
                // they are blamed only for a matrix that has hardly moved in the whole run.
                self.updates >= 100
                    && history.now.lost() >= 0.9
                    && update.parameter.stored().rank() > 1
            } else {
                recent.lost() >= 0.5
            };
            stuck.extend(is_stuck.then_some((update, recent)));
        }
        let most_lost = worst(&stuck, f64::NEG_INFINITY, |(_, x)| x.lost() * x.intended);
        let Some((_, (update, recent))) = most_lost else { return };
        let paths = paths();
        let (module, name) = paths.split(Some(update.parameter.id()));
        let evidence = format!(
            "Over {WINDOW} updates, rounding its {name} to {} lost {} of the intended movement. In \
             all, {} of {} lost half or more.",
            update.rounding,
            percent(recent.lost()),
            stuck.len(),
            plural(updates.len(), "parameter")
        );
        let cure = if update.rounding.is_exact() {
            "raise this module's learning rate, or start its weights smaller."
        } else if update.is_compensated {
            &format!("keep master weights in FP32; or {KEEP}.")
        } else {
            &format!(
                "use Kahan summation (as in bf16-kahan), stochastic rounding (as in \
                 bf16-stochastic) or master weights in FP32; or {KEEP}."
            )
        };
        let finding = Finding::new(Fault::LostUpdates, evidence, cure);
        self.raise(finding.at(module, None, Phase::Optimizer));
    }
}
