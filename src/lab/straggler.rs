//! The findings that come of a run's ranks.

use super::{Fault, Finding};
use crate::optim::CommStats;

/// Sums over the steps since the last judgement.
#[derive(Clone, Default)]
pub(super) struct Waits {
    steps: u64,
    step_ms: f64,
    blocked: Vec<f64>,
    /// Steps in a row in which all ranks had one loss.
    alike: u64,
}

/// The rank that waited least, that wait, and how much longer the others waited on average.
pub(super) fn slowest(blocked: &[f64]) -> (usize, f64, f64) {
    let least = blocked.iter().copied().enumerate().min_by(|a, b| a.1.total_cmp(&b.1));
    let (rank, least) = least.unwrap_or_default();
    let others = blocked.len().saturating_sub(1).max(1);
    (rank, least, blocked.iter().map(|x| x - least).sum::<f64>() / others as f64)
}

impl Waits {
    /// Judges every ten steps or more, once they have taken a second.
    pub fn add(&mut self, number: u64, meeting: &CommStats, step_ms: f64) -> Option<Finding> {
        self.alike =
            if meeting.is_one_loss && meeting.blocked.len() > 1 { self.alike + 1 } else { 0 };
        if self.alike == 10 {
            let evidence =
                "For 10 steps every rank has had the same loss, so more ranks add nothing.";
            let cure = "take batches from Dataset::batches, or choose their rows by ranks::rank().";
            return Some(Finding::new(Fault::SameBatches, number, evidence.into(), cure));
        }
        self.blocked.resize(meeting.blocked.len(), 0.0);
        self.blocked.iter_mut().zip(&meeting.blocked).for_each(|(sum, x)| *sum += x);
        (self.steps, self.step_ms) = (self.steps + 1, self.step_ms + step_ms);
        if self.steps < 10 || self.step_ms < 1000.0 {
            return None;
        }
        let Self { steps, step_ms, blocked, .. } =
            std::mem::replace(self, Self { alike: self.alike, ..Self::default() });
        let (rank, _, waited) = slowest(&blocked);
        let evidence = format!(
            "The others waited for rank {rank}, on {}, during {:.0}% of the last {steps} steps.",
            crate::ranks::host(rank),
            100.0 * waited / step_ms
        );
        let cure =
            "look for other work, fewer threads, a slower device or a slower disk on that rank.";
        (waited >= 0.25 * step_ms).then(|| Finding::new(Fault::Straggler, number, evidence, cure))
    }
}
