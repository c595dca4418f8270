//! The rules that turn what a run showed into findings. `docs/lab.md` lists their thresholds.
//!
//! Each file here has the rules for one family of faults, as `check_…` methods of [`Diagnosis`].

mod instability;
mod lost_updates;
mod non_finite;
mod rounding;
pub mod waits;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::lab::{Fault, Finding};
use crate::optim::Optimizer;
use waits::WaitWindow;

const KEEP: &str = "keep this module in FP32 (--keep-fp32, or Optimizer::keep_fp32)";
const SCALE_TENSORS: &str = "scale each tensor into the format's range, as the recipe fp8 does";

/// A run's findings, and what the rules remember between steps. Checkpoints store it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Diagnosis {
    /// The findings in the order in which they were raised. There is at most one for each fault.
    pub findings: Vec<Finding>,
    pub first_loss: Option<f64>,
    /// The loss of the weights before step 1, if it was measured.
    pub baseline: Option<f64>,
    recent_losses: VecDeque<f64>,
    /// The first value that was seen for each of the rules about growing logits.
    first_logits: [Option<f64>; 2],
    /// The number of watched steps in a row whose gradients were far from FP32's.
    #[serde(rename = "inexact")]
    inexact_steps: u32,
    /// The largest gradient norm of any watched step.
    #[serde(rename = "steepest")]
    max_grad_norm: f64,
    /// The number of steps that were not skipped while the watcher was on.
    updates: u64,
    /// The number of the run's latest step, which new findings get.
    #[serde(skip)]
    pub step: u64,
    #[serde(skip)]
    data_waits: WaitWindow,
    #[serde(skip)]
    rank_waits: WaitWindow,
    /// The number of steps in a row in which all ranks had the same loss.
    #[serde(skip)]
    same_loss_steps: u64,
    #[serde(skip)]
    pub ignored: Vec<Fault>,
}

/// Returns the first item with the greatest score, and that score, if it is at least `threshold`.
fn worst<T>(
    items: impl IntoIterator<Item = T>,
    threshold: f64,
    score: impl Fn(&T) -> f64,
) -> Option<(f64, T)> {
    let scored = items.into_iter().map(|item| (score(&item), item));
    scored.filter(|x| x.0 >= threshold).reduce(|a, b| if b.0 > a.0 { b } else { a })
}

impl Diagnosis {
    /// Whether a fault has been found already, or is ignored.
    fn has(&self, fault: Fault) -> bool {
        self.ignored.contains(&fault) || self.findings.iter().any(|x| x.fault == fault)
    }

    /// Records a finding at the latest step, unless its fault is known or ignored. If the fault is
    /// one of training itself, its cure gets a note that says what has not been tested.
    pub fn raise(&mut self, mut finding: Finding) {
        if self.has(finding.fault) {
            return;
        }
        if finding.fault <= Fault::NoUpdate {
            finding.cure += match finding.module.is_some() && finding.harm.is_none() {
                true => " This module has not been tested as the cause, nor this advice in a run",
                false => " This advice has not been tested in a run",
            };
            finding.cure +=
                "; halfstep diagnose measures what the precision harms, and tries cures.";
        }
        self.findings.push(Finding { step: self.step, ..finding });
    }

    /// Takes back the findings that are about the end of the run, because the run goes on.
    pub fn reopen(&mut self) {
        self.findings.retain(|x| ![Fault::WorseThanStart, Fault::NoUpdate].contains(&x.fault));
    }

    /// Looks for a forward pass that ran outside the optimizer's autocast scope.
    pub fn check_autocast(&mut self, optimizer: &Optimizer) {
        if optimizer.precision_is_unused() && !self.has(Fault::UnusedPrecision) {
            let evidence = format!(
                "The optimizer's precision is {}, but no op of the forward pass ran in it, so this \
                 run does not show its effect.",
                optimizer.recipe()
            );
            let cure = "wrap the forward pass in optimizer.autocast.";
            self.raise(Finding::new(Fault::UnusedPrecision, evidence, cure));
        }
    }
}
