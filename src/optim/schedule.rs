//! Learning-rate schedules.

use std::sync::Arc;

/// How the learning rate changes. It follows updates, so a skipped step does not advance it.
#[derive(Clone)]
#[must_use]
pub struct Schedule {
    warmup: u64,
    /// The share of the full rate, given the update and the length of the warm-up.
    curve: Arc<dyn Fn(u64, u64) -> f64 + Send + Sync>,
}

debug_with!([] Schedule, warmup);

impl Schedule {
    /// The full rate throughout.
    pub fn constant() -> Self {
        Self::custom(|_| 1.0)
    }

    /// A cosine from the full rate down to a tenth at update `updates`, where it stays.
    pub fn cosine(updates: u64) -> Self {
        let curve = move |update: u64, warmup: u64| {
            let progress = (update - warmup) as f64 / updates.saturating_sub(warmup) as f64;
            0.1 + 0.45 * (1.0 + (std::f64::consts::PI * progress.min(1.0)).cos())
        };
        Self { warmup: 0, curve: Arc::new(curve) }
    }

    /// The share of the full rate that `factor` gives for each update, counted from 1.
    pub fn custom(factor: impl Fn(u64) -> f64 + Send + Sync + 'static) -> Self {
        Self { warmup: 0, curve: Arc::new(move |update, _| factor(update)) }
    }

    /// First rises in a straight line, to reach the full rate at update `updates`.
    pub fn warmup(self, updates: u64) -> Self {
        Self { warmup: updates, ..self }
    }

    /// The share of the full rate at an update, counted from 1.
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
        for (update, share) in [(1, 0.25), (4, 1.0), (14, 0.55), (24, 0.1), (1000, 0.1)] {
            assert_relative_eq!(schedule.factor(update), share);
        }
        assert_eq!([1, 2, 9].map(|u| Schedule::constant().warmup(2).factor(u)), [0.5, 1.0, 1.0]);
        assert_eq!(Schedule::cosine(2).warmup(2).factor(3), 0.1);
    }
}
