//! Learning-rate schedules.

use std::sync::Arc;

/// The factor by which the learning rate is multiplied as training goes on. A schedule counts
/// updates, so a skipped step does not advance it. Give it to
/// [`Optimizer::schedule`](super::Optimizer::schedule).
///
/// ```
/// use halfstep::optim::Schedule;
///
/// let cosine = Schedule::cosine(1000).warmup(100);
/// assert_eq!(cosine.factor(50), 0.5);
/// assert_eq!(cosine.factor(1000), 0.1);
///
/// let inverse_root = Schedule::custom(|update| 1.0 / (update as f64).sqrt());
/// assert_eq!(inverse_root.factor(4), 0.5);
/// ```
#[derive(Clone)]
#[must_use]
pub struct Schedule {
    pub(super) warmup: u64,
    /// The factor after the warm-up, as a function of the update's number and the warm-up's length.
    curve: Arc<dyn Fn(u64, u64) -> f64 + Send + Sync>,
}

debug_with!([] Schedule, warmup);

impl Schedule {
    /// Keeps the base rate throughout.
    pub fn constant() -> Self {
        Self::custom(|_| 1.0)
    }

    /// Follows a cosine from the base rate down to a tenth of it at update `updates`, and stays
    /// there.
    pub fn cosine(updates: u64) -> Self {
        Self::falling(updates, 0.1, 0)
    }

    /// Follows a cosine down to `floor` times the base rate, as PyTorch's `CosineAnnealingLR` does: the
    /// first update after any warm-up has the base rate, and the floor comes just after update `updates`.
    pub fn cosine_to(updates: u64, floor: f64) -> Self {
        Self::falling(updates, floor, 1)
    }

    /// Makes a cosine that reaches `floor` at update `updates + lag`.
    fn falling(updates: u64, floor: f64, lag: u64) -> Self {
        let curve = move |update: u64, warmup: u64| {
            let progress = (update - warmup - lag) as f64 / updates.saturating_sub(warmup) as f64;
            floor + (1.0 - floor) / 2.0 * (1.0 + (std::f64::consts::PI * progress.min(1.0)).cos())
        };
        Self { warmup: 0, curve: Arc::new(curve) }
    }

    /// Multiplies the base rate by what `factor` returns for each update. Updates count from 1.
    pub fn custom(factor: impl Fn(u64) -> f64 + Send + Sync + 'static) -> Self {
        Self { warmup: 0, curve: Arc::new(move |update, _| factor(update)) }
    }

    /// Adds a linear warm-up, which reaches the base rate at update `updates`.
    pub fn warmup(self, updates: u64) -> Self {
        Self { warmup: updates, ..self }
    }

    /// Returns the factor of the base rate at an update. Updates count from 1.
    pub fn factor(&self, update: u64) -> f64 {
        if update <= self.warmup {
            return update as f64 / self.warmup.max(1) as f64;
        }
        (self.curve)(update, self.warmup)
    }
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::*;

    #[test]
    fn a_cosine_warms_up_and_falls_to_a_tenth() {
        let schedule = Schedule::cosine(24).warmup(4);
        for (update, factor) in [(1, 0.25), (4, 1.0), (14, 0.55), (24, 0.1), (1000, 0.1)] {
            assert_relative_eq!(schedule.factor(update), factor);
        }
        assert_eq!([1, 2, 9].map(|u| Schedule::constant().warmup(2).factor(u)), [0.5, 1.0, 1.0]);
        assert_eq!(Schedule::cosine(2).warmup(2).factor(3), 0.1);
        assert_eq!([1, 6, 11].map(|u| Schedule::cosine_to(10, 0.0).factor(u)), [1.0, 0.5, 0.0]);
    }
}
