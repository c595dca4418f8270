//! Judging whether a run ended well, ended worse than it began, or diverged. `docs/lab.md` states
//! the rules.

use super::Run;
use crate::lab::wording::figure;
use crate::lab::{Fault, Finding, Outcome, median};
use crate::optim::MAX_SKIPS;
use crate::tensor::Context;
use crate::{Error, Result, ranks};

const LOWER_RATE: &str = "lower the learning rate, or warm it up for longer.";

/// Calls `losses` without building a graph, moving the random stream or updating a buffer. Each
/// loss is averaged over the ranks, and the median of those averages is returned.
fn probe(losses: impl FnOnce() -> Result<Vec<f64>>) -> Result<Option<f64>> {
    let own = Context { no_grad: true, replaying: true, ..Context::current() }.replay(losses)?;
    let mean = |loss| Ok(or_infinite(ranks::sum(loss)? / ranks::count() as f64));
    own.into_iter().map(mean).collect::<Result<Vec<_>>>().map(median)
}

/// Turns NaN and −∞ into +∞, so that a loss which is not finite sorts after all others.
fn or_infinite(loss: f64) -> f64 {
    if loss.is_finite() { loss } else { f64::INFINITY }
}

impl Run {
    /// Measures the loss that the end of the run is judged against. Call it before step 1.
    ///
    /// `losses` returns the losses of a few batches, and calling it changes no bit of the training.
    /// Without a baseline, the run is judged against step 1's loss.
    pub fn baseline(&mut self, losses: impl FnOnce() -> Result<Vec<f64>>) -> Result<()> {
        let baseline = probe(losses)?.filter(|loss| loss.is_finite());
        if !self.is_outside_dry_run() {
            self.diagnosis.baseline = baseline;
        }
        Ok(())
    }

    /// Fails with [`Error::Diverged`] if the weights are not worth keeping: the last loss is not
    /// finite, every step was skipped, or the loss has ended far above its start. Call it after the
    /// last step.
    ///
    /// No step has measured the last update, so `losses` does. It should return the losses of the
    /// same batches as for the [baseline](Run::baseline).
    ///
    /// With several [ranks], this is a collective call, and so is [`Run::baseline`].
    pub fn verdict(&mut self, losses: impl Fn() -> Result<Vec<f64>>) -> Result<()> {
        let closing_loss = probe(&losses)?;
        if self.is_outside_dry_run() {
            return Ok(());
        }
        self.closing_loss = closing_loss;
        self.files.as_mut().map_or(Ok(()), |files| files.touch())?;
        let known = self.findings().len();
        self.conclude();
        // After a resume, only rank 0 has the losses from before it.
        let own = (self.divergence(), self.ends_not_finite());
        let (Some(reason), is_overflow) = ranks::gather(&own)?.swap_remove(0) else {
            self.announce(known);
            return Ok(());
        };
        if is_overflow {
            let exact =
                Context { fp32_reference: true, ..Context::current() }.enter(|| probe(&losses))?;
            self.explain_overflow(exact);
        }
        Err(self.diverge(&reason))
    }

    /// Records that the run has diverged. The error includes the cure of the most serious finding.
    pub(super) fn diverge(&mut self, reason: &str) -> Error {
        let causes = self.findings().iter().filter(|x| x.fault <= Fault::NoUpdate);
        let error = Error::Diverged(match causes.min_by_key(|finding| finding.fault) {
            Some(cause) => format!(
                "{reason}. The most serious finding is {}. Cure: {}",
                cause.headline(),
                cause.cure
            ),
            None => reason.into(),
        });
        self.has_diverged = true;
        self.fail(&error);
        error
    }

    /// Returns the loss that the end of the run is judged against.
    fn start(&self) -> Option<f64> {
        self.diagnosis.baseline.or(self.diagnosis.first_loss)
    }

    /// Whether a loss lies so far above the start that the weights are of no use.
    fn is_far_above(&self, loss: f64) -> bool {
        self.start().is_some_and(|start| loss > 1.5 * start && loss > start + 1.0)
    }

    /// Returns the median loss of the last `steps` steps. In a long run, it is a median of the means of
    /// neighboring steps.
    fn recent_loss(&self, steps: u64) -> Option<f64> {
        let recent =
            self.outcome.spans("loss").iter().filter(|x| x.step + steps > self.outcome.steps);
        median(recent.map(|span| or_infinite(span.mean)))
    }

    /// Returns the median loss of the last twentieth of the steps.
    fn end(&self) -> Option<f64> {
        self.recent_loss(self.outcome.steps.div_ceil(20))
    }

    fn has_only_skipped(&self) -> bool {
        self.outcome.steps > 0 && self.outcome.skipped_steps == self.outcome.steps
    }

    fn ends_not_finite(&self) -> bool {
        let last = ["loss", "val_loss"].map(|metric| self.outcome.last(metric));
        last.into_iter().chain([self.closing_loss]).flatten().any(|loss| !loss.is_finite())
    }

    /// Returns the reason why the run counts as diverged, if it does.
    pub(super) fn divergence(&self) -> Option<String> {
        if self.has_given_up {
            return Some(format!("{MAX_SKIPS} steps in a row had a non-finite gradient"));
        } else if self.has_only_skipped() {
            return Some("every step was skipped for a non-finite gradient".into());
        } else if self.ends_not_finite() {
            return Some("the last loss is not finite".into());
        }
        let start = self.start()?;
        let end = self.end()?;
        self.is_far_above(end)
            .then(|| format!("the loss rose from {} to {}", figure(start), figure(end)))
    }

    /// Whether the [verdict](Run::verdict) found the last weights far worse than the first. A run
    /// that blows up in its very last steps does not count as diverged, but its weights should not
    /// replace good ones.
    pub fn has_blown_up(&self) -> bool {
        self.closing_loss.is_some_and(|loss| self.is_far_above(loss))
    }

    /// Returns how many of the latest steps left weights that may have begun to blow up. A false
    /// alarm only keeps an older checkpoint for longer, so this test is more sensitive than
    /// [`Run::divergence`].
    pub(super) fn unhealthy_steps(&self) -> u64 {
        let Some(start) = self.start() else { return self.has_diverged.into() };
        let spans = self.outcome.spans("loss").iter().rev();
        let bad = spans.take_while(|span| self.is_far_above(or_infinite(span.mean)));
        if let Some(first) = bad.last() {
            // The first bad loss was measured on the weights that the step before it left.
            return self.outcome.steps.saturating_sub(first.step) + 2;
        }
        let is_rising =
            self.recent_loss(5).is_some_and(|loss| loss > start + 0.1 * start.abs().max(1.0));
        (is_rising || self.has_diverged || self.has_blown_up()).into()
    }

    /// Raises the findings that hold only if the run ends here.
    pub(super) fn conclude(&mut self) {
        let norms = self.outcome.spans("grad_norm");
        let finding = if self.has_only_skipped() {
            // A finding that has traced the overflow says more than this one would.
            if self.findings().iter().any(|x| x.fault <= Fault::ScaleCollapse) {
                return;
            }
            let evidence = "Every step overflowed while the dynamic loss scale was still falling.";
            Finding::new(Fault::NoUpdate, evidence, "take more steps, or set a lower loss scale.")
        } else if !norms.is_empty() && !norms.iter().any(|span| span.max > 0.0) {
            let cure = "raise the loss scale, or use a format with more range; --watch shows where \
                        the gradients vanish.";
            Finding::new(Fault::NoUpdate, "Every gradient was zero, so nothing was learned.", cure)
        } else if let Some((start, end)) = self.start().zip(self.risen_loss()) {
            let evidence =
                format!("The loss began at {} and ended at {}.", figure(start), figure(end));
            Finding::new(Fault::WorseThanStart, evidence, LOWER_RATE)
        } else {
            return;
        };
        self.diagnosis.raise(finding);
    }

    /// Explains a last loss that is not finite when there was no such step to replay. `exact` is the
    /// loss of the same weights in FP32.
    fn explain_overflow(&mut self, exact: Option<f64>) {
        let is_sound = self.start().and(exact).is_some_and(|loss| !self.is_far_above(loss));
        let format = self.outcome.precision.map(|recipe| recipe.forward.format);
        let (evidence, cure) = match format.filter(|format| is_sound && format.max() < 1e38) {
            Some(format) => (
                format!("The last weights overflow {format} on some batches, but not in FP32."),
                "use a format with more range, scale each tensor as the recipe fp8 does, or keep \
                 modules in FP32 (--keep-fp32).",
            ),
            None if is_sound => (
                "The last weights fail on some batches, and not on others.".into(),
                "check the data.",
            ),
            None => ("The last weights fail in FP32 too.".into(), LOWER_RATE),
        };
        self.diagnosis.raise(Finding::new(Fault::NotFinite, evidence, cure));
    }

    /// Returns the loss at the end, if it is above the start by more than the noise between batches.
    fn risen_loss(&self) -> Option<f64> {
        let start = self.start()?;
        let end = self.end()?;
        if let Some(far) =
            [end].into_iter().chain(self.closing_loss).find(|&x| self.is_far_above(x))
        {
            return Some(far);
        }
        // The baseline and the closing loss come from the same batches, so only dropout adds noise.
        let paired = self.diagnosis.baseline.and(self.closing_loss);
        if paired.is_some_and(|loss| loss.min(end) > start + 0.1 * start.abs()) {
            return Some(end);
        }
        let losses = self.outcome.spans("loss").iter().rev().take(20).map(|span| span.mean);
        let losses: Vec<f64> = losses.collect();
        let noise = median(losses.windows(2).map(|pair| (pair[0] - pair[1]).abs()))?;
        let stays_above = losses.len() == 20 && losses.iter().all(|&loss| loss > start);
        let is_clear = stays_above || end - start > 4.0 * noise;
        (is_clear && end - start > 0.03 * start.abs()).then_some(end)
    }

    /// Judges a stored run that an older release did not judge as it ended. Step 1's loss stands in
    /// for the baseline.
    pub(crate) fn judge_stored(outcome: Outcome) -> Outcome {
        let mut run = Self::new("");
        run.diagnosis.first_loss = outcome.spans("loss").first().map(|span| span.mean);
        run.outcome = outcome;
        if let Some(reason) = run.divergence() {
            run.diverge(&reason);
        }
        std::mem::take(&mut run.outcome)
    }
}
