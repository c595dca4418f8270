//! Finding time that a run wastes: waits for data, waits for a slow rank, and duplicated batches.

use super::Diagnosis;
use crate::lab::wording::percent;
use crate::lab::{Fault, Finding};
use crate::optim::CommStats;
use crate::ranks;

/// Sums over the steps since the waits were last judged.
#[derive(Clone, Default)]
pub(super) struct WaitWindow {
    steps: u64,
    step_ms: f64,
    /// The time that each rank waited. Waits for data have one entry, for this rank.
    waited_ms: Vec<f64>,
}

impl WaitWindow {
    /// Adds a step. Once the window has ten steps and lasts `least_ms`, it is returned and starts anew.
    fn add(&mut self, waited_ms: &[f64], step_ms: f64, least_ms: f64) -> Option<Self> {
        self.waited_ms.resize(waited_ms.len(), 0.0);
        self.waited_ms.iter_mut().zip(waited_ms).for_each(|(sum, x)| *sum += x);
        self.steps += 1;
        self.step_ms += step_ms;
        (self.steps >= 10 && self.step_ms >= least_ms).then(|| std::mem::take(self))
    }
}

/// Finds the slowest rank, which is the one that waited least. Returns that rank, its own wait, and
/// how much longer the other ranks waited on average.
pub fn slowest(waited_ms: &[f64]) -> (usize, f64, f64) {
    let least = waited_ms.iter().copied().enumerate().min_by(|a, b| a.1.total_cmp(&b.1));
    let (rank, least) = least.unwrap_or_default();
    let others = waited_ms.len().saturating_sub(1).max(1);
    (rank, least, waited_ms.iter().map(|x| x - least).sum::<f64>() / others as f64)
}

impl Diagnosis {
    /// Looks for steps that spend a fifth of their time waiting for batches.
    pub fn check_data_wait(&mut self, waited_ms: f64, step_ms: f64) {
        let Some(window) = self.data_waits.add(&[waited_ms], step_ms, 3000.0) else { return };
        let share = window.waited_ms[0] / window.step_ms;
        if share >= 0.2 {
            let evidence = format!(
                "The last {} steps spent {} of their time waiting for batches.",
                window.steps,
                percent(share)
            );
            let cure = "keep the data on a faster disk; in a script, load ahead with \
                        data::Prefetch, on more threads.";
            self.raise(Finding::new(Fault::DataWait, evidence, cure));
        }
    }

    /// Looks for ranks that train on the same data, and for a rank that holds up the others.
    pub fn check_ranks(&mut self, comm: &CommStats, step_ms: f64) {
        let is_same = comm.losses_are_equal && comm.blocked.len() > 1;
        self.same_loss_steps = if is_same { self.same_loss_steps + 1 } else { 0 };
        if self.same_loss_steps == 10 {
            let evidence =
                "For 10 steps every rank has had the same loss, so more ranks add nothing.";
            let cure = "take batches from Dataset::batches, or choose their rows by ranks::rank().";
            return self.raise(Finding::new(Fault::SameBatches, evidence, cure));
        }
        let Some(window) = self.rank_waits.add(&comm.blocked, step_ms, 1000.0) else { return };
        let (rank, _, waited_ms) = slowest(&window.waited_ms);
        let share = waited_ms / window.step_ms;
        if share >= 0.25 {
            let evidence = format!(
                "The other ranks waited for rank {rank}, on {}, during {} of the last {} steps.",
                ranks::host(rank),
                percent(share),
                window.steps
            );
            let cure = "look for other work, fewer threads, a slower device or a slower disk on that rank.";
            self.raise(Finding::new(Fault::Straggler, evidence, cure));
        }
    }
}
