//! The distance between the losses of the examined run and of its FP32 pair.

use std::sync::Arc;

/// The final losses and the training curves of the two runs. Clones share the curves.
#[derive(Clone)]
pub struct Gap {
    exact_curve: Arc<[f64]>,
    examined_curve: Arc<[f64]>,
    exact: f64,
    examined: f64,
    /// The loss of the first step. A step or a run that failed counts as having learned nothing.
    start: f64,
}

impl Gap {
    /// Each run is given by the losses of its steps and by its final loss.
    pub fn new(exact: (&[f64], f64), examined: (&[f64], Option<f64>)) -> Self {
        let start = exact.0.iter().copied().find(|loss| loss.is_finite()).unwrap_or(exact.1);
        Self {
            exact_curve: exact.0.into(),
            examined_curve: examined.0.into(),
            exact: exact.1,
            // If FP32 learned nothing either, a failure must still count as worse.
            examined: examined.1.unwrap_or(start.max(exact.1 + 0.1 * exact.1.abs())),
            start,
        }
    }

    /// How far the examined run ended above FP32.
    pub fn size(&self) -> f64 {
        self.examined - self.exact
    }

    /// How far the loss fell in FP32.
    pub fn gain(&self) -> f64 {
        (self.start - self.exact).max(0.0)
    }

    /// The largest gap that is not worth a cure. It is 1% of the gain, or of the final loss if that
    /// is less, but neither a run that gains nothing nor one that ends at 0 makes it vanish.
    pub fn tolerance(&self) -> f64 {
        let loss = self.exact.abs();
        (0.01 * loss.min(self.gain())).max(1e-4 * self.gain()).max(0.002 * loss)
    }

    /// The share of the gap that a run with this final loss has closed.
    pub fn recovered(&self, loss: f64) -> f64 {
        (self.examined - loss) / self.size()
    }

    /// The number of steps over which a curve is averaged.
    fn window(&self) -> usize {
        self.exact_curve.len().div_ceil(10)
    }

    /// Returns how far `curve` is above FP32's, in the mean over the window that ends at step `end`.
    fn above(&self, curve: &[f64], end: usize) -> f64 {
        let at = |curve: &[f64], i| curve.get(i).copied().filter(|x: &f64| x.is_finite());
        let steps = end.saturating_sub(self.window())..end;
        let difference =
            |i| at(curve, i).unwrap_or(self.start) - at(&self.exact_curve, i).unwrap_or(self.start);
        steps.clone().map(difference).sum::<f64>() / steps.len() as f64
    }

    /// Returns the first step at which a run shows whether it closes the gap. That is where half of
    /// the gap has opened, and not before a quarter of the run.
    pub fn telling_step(&self) -> usize {
        let steps = self.exact_curve.len();
        let half = 0.5 * self.above(&self.examined_curve, steps).max(self.size().min(self.gain()));
        let mut ends = (steps.div_ceil(4)..steps).step_by(self.window().div_ceil(2));
        ends.find(|&end| self.above(&self.examined_curve, end) >= half).unwrap_or(steps)
    }

    /// Returns the share of the gap at `step` that a run with this `curve` has closed.
    pub fn recovered_at(&self, curve: &[f64], step: usize) -> f64 {
        let gap = self.above(&self.examined_curve, step);
        // Without a gap in the training loss, only the final loss can speak against a run.
        if gap > 0.0 { 1.0 - self.above(curve, step) / gap } else { 1.0 }
    }

    /// Returns how far a run that should match FP32 strayed from it, at its end or in its second half.
    pub fn straying(&self, curve: &[f64], loss: Option<f64>) -> f64 {
        let steps = self.exact_curve.len();
        let ends = (steps.div_ceil(2)..=steps).step_by(self.window());
        let at_end = (loss.unwrap_or(self.start) - self.exact).abs();
        ends.map(|end| self.above(curve, end).abs()).fold(at_end, f64::max)
    }
}
