//! How a run ended: well, worse than it began, or diverged. `docs/lab.md` states the rules.

use super::comparison::figure;
use super::run::median;
use super::{Fault, Finding, Run};
use crate::optim::MOST_SKIPS;
use crate::tensor::Context;
use crate::{Error, Result, ranks};

const LOWER_RATE: &str = "lower the learning rate, or warm it up for longer.";

/// Whether a loss lies so far above the start that the weights are of no use.
fn is_far_above(loss: f64, start: f64) -> bool {
    loss > 1.5 * start && loss > start + 1.0
}

/// Runs forward passes that leave no trace: no graph, no move of the random stream, and no update of a buffer.
/// It gives the median of their losses, each of which is first averaged over the ranks.
fn probe(losses: impl FnOnce() -> Result<Vec<f64>>) -> Result<Option<f64>> {
    let own = Context { no_grad: true, replaying: true, ..Context::current() }.replay(losses)?;
    let mean = |loss| Ok(or_infinite(ranks::sum(loss)? / ranks::count() as f64));
    own.into_iter().map(mean).collect::<Result<_>>().map(median)
}

/// A loss that is not finite sorts after all others.
fn or_infinite(loss: f64) -> f64 {
    if loss.is_finite() { loss } else { f64::INFINITY }
}

impl Run {
    /// Before step 1, measures the loss that the run's end is judged against. `losses` gives those of a
    /// few batches, and changes no bit of the training. Without this, step 1's loss stands in.
    pub fn baseline(&mut self, losses: impl FnOnce() -> Result<Vec<f64>>) -> Result<()> {
        let baseline = probe(losses)?.filter(|loss| loss.is_finite());
        if !self.is_outside_dry_run() {
            self.diagnosis.baseline = baseline;
        }
        Ok(())
    }

    /// After the last step, fails with [`Error::Diverged`] if the weights are not worth keeping: the
    /// last loss is not finite, every step was skipped, or the loss has ended far above its start.
    /// No step has seen the last update, so `losses` scores it, on the [baseline](Run::baseline)'s batches.
    ///
    /// Among [ranks] it is a collective call, as is [`Run::baseline`].
    pub fn verdict(&mut self, losses: impl Fn() -> Result<Vec<f64>>) -> Result<()> {
        let closing = probe(&losses)?;
        if self.is_outside_dry_run() {
            return Ok(());
        }
        self.closing = closing;
        self.files.as_mut().map_or(Ok(()), |files| files.touch())?;
        let known = self.findings().len();
        self.conclude();
        // After a resume, only rank 0 has the losses from before it.
        let own = (self.divergence(), self.ends_not_finite());
        let (Some(reason), is_overflow) = ranks::gather(&own)?.swap_remove(0) else {
            self.tell(known);
            return Ok(());
        };
        if is_overflow {
            let exact =
                Context { fp32_reference: true, ..Context::current() }.enter(|| probe(&losses))?;
            self.explain_overflow(exact);
        }
        Err(self.diverge(&reason))
    }

    /// Records that the run has diverged, with the cure of its gravest finding.
    pub(super) fn diverge(&mut self, reason: &str) -> Error {
        let causes = self.findings().iter().filter(|x| x.fault <= Fault::NoUpdate);
        let error = Error::Diverged(match causes.min_by_key(|finding| finding.fault) {
            Some(cause) => format!(
                "{reason}. The gravest finding is {}. Cure: {}",
                cause.headline(),
                cause.cure
            ),
            None => reason.into(),
        });
        self.has_diverged = true;
        self.fail(&error);
        error
    }

    fn start(&self) -> Option<f64> {
        self.diagnosis.baseline.or(self.diagnosis.first_loss)
    }

    /// The losses of the last `steps` steps. In a long run, each is the mean of some neighbours.
    fn last_losses(&self, steps: u64) -> Vec<f64> {
        let recent =
            self.outcome.spans("loss").iter().filter(|x| x.step + steps > self.outcome.steps);
        recent.map(|span| or_infinite(span.values[0])).collect()
    }

    /// The median loss of the last twentieth of the steps.
    fn end(&self) -> Option<f64> {
        median(self.last_losses(self.outcome.steps.div_ceil(20)))
    }

    fn has_only_skipped(&self) -> bool {
        self.outcome.steps > 0 && self.outcome.skipped_steps == self.outcome.steps
    }

    fn ends_not_finite(&self) -> bool {
        let last = ["loss", "val_loss"].map(|metric| self.outcome.last(metric));
        last.into_iter().chain([self.closing]).flatten().any(|loss| !loss.is_finite())
    }

    /// Why the run counts as diverged, if it does.
    pub(super) fn divergence(&self) -> Option<String> {
        if self.has_given_up {
            return Some(format!("{MOST_SKIPS} steps in a row had a non-finite gradient"));
        } else if self.has_only_skipped() {
            return Some("every step was skipped for a non-finite gradient".into());
        } else if self.ends_not_finite() {
            return Some("its last loss is not finite".into());
        }
        let (start, end) = (self.start()?, self.end()?);
        is_far_above(end, start)
            .then(|| format!("its loss rose from {} to {}", figure(start), figure(end)))
    }

    /// Whether the [verdict](Run::verdict) found the last weights far worse than the first. A run that blows up
    /// in its very last steps does not count as diverged, but its weights should replace no good ones.
    pub fn has_blown_up(&self) -> bool {
        self.closing.zip(self.start()).is_some_and(|(loss, start)| is_far_above(loss, start))
    }

    /// How many of the latest steps left weights that may have begun to blow up. A false alarm only keeps
    /// an older checkpoint for longer, so this is quicker to raise one than [`Run::divergence`] is.
    pub(super) fn unhealthy_steps(&self) -> u64 {
        let Some(start) = self.start() else { return self.has_diverged.into() };
        let spans = self.outcome.spans("loss").iter().rev();
        let bad = spans.take_while(|span| is_far_above(or_infinite(span.values[0]), start));
        if let Some(first) = bad.last() {
            // Its loss is that of the weights which the step before it left.
            return self.outcome.steps.saturating_sub(first.step) + 2;
        }
        let lately = median(self.last_losses(5));
        let is_rising = lately.is_some_and(|loss| loss > start + 0.1 * start.abs().max(1.0));
        (is_rising || self.has_diverged || self.has_blown_up()).into()
    }

    /// Raises the findings that hold only if the run ends here.
    pub(super) fn conclude(&mut self) {
        let norms = self.outcome.spans("grad_norm");
        let (fault, evidence, cure) = if self.has_only_skipped() {
            // Any other finding says more.
            if self.findings().iter().any(|x| x.fault <= Fault::ScaleCollapse) {
                return;
            }
            let evidence = "Every step overflowed while the dynamic loss scale was still falling.";
            (Fault::NoUpdate, evidence.into(), "take more steps, or set a lower loss scale.")
        } else if !norms.is_empty() && !norms.iter().any(|span| span.values[2] > 0.0) {
            let cure = "raise the loss scale, or use a format of more range; --watch shows where they vanish.";
            (Fault::NoUpdate, "Every gradient was zero, so nothing was learnt.".into(), cure)
        } else if let Some([start, end]) = self.rise(self.closing) {
            let evidence = format!("It began at {} and ended at {}.", figure(start), figure(end));
            (Fault::WorseThanStart, evidence, LOWER_RATE)
        } else {
            return;
        };
        self.diagnosis.raise(Finding::new(fault, self.outcome.steps, evidence, cure));
    }

    /// Explains a last loss that is not finite, where no step had one to replay. `exact` is the loss in FP32.
    fn explain_overflow(&mut self, exact: Option<f64>) {
        let is_sound =
            exact.zip(self.start()).is_some_and(|(loss, start)| !is_far_above(loss, start));
        let format = self.outcome.precision.map(|recipe| recipe.forward.format);
        let (evidence, cure) = match format.filter(|format| is_sound && format.max() < 1e38) {
            Some(format) => (
                format!(
                    "The last weights overflow {format} on some batches, though they are sound in FP32."
                ),
                "use a format of more range, scale each tensor as the recipe fp8 does, or keep modules in FP32 (--keep-fp32).",
            ),
            None if is_sound => (
                "The last weights fail on some batches, and not on others.".into(),
                "check the data.",
            ),
            None => ("The last weights fail in FP32 too.".into(), LOWER_RATE),
        };
        self.diagnosis.raise(Finding::new(Fault::NotFinite, self.outcome.steps, evidence, cure));
    }

    /// The losses at the start and at the end, if the second is higher by more than the noise between batches.
    fn rise(&self, closing: Option<f64>) -> Option<[f64; 2]> {
        let (start, end) = (self.start()?, self.end()?);
        if let Some(far) = [end].into_iter().chain(closing).find(|&x| is_far_above(x, start)) {
            return Some([start, far]);
        }
        // The two probes took the same batches, so only dropout adds noise between them.
        let paired = closing.filter(|_| self.diagnosis.baseline.is_some());
        if paired.is_some_and(|closing| closing.min(end) > start + 0.1 * start.abs()) {
            return Some([start, end]);
        }
        let losses = self.outcome.spans("loss").iter().rev().take(20).map(|span| span.values[0]);
        let losses: Vec<f64> = losses.collect();
        let noise = median(losses.windows(2).map(|pair| (pair[0] - pair[1]).abs()).collect())?;
        let stays_above = losses.len() == 20 && losses.iter().all(|&loss| loss > start);
        let is_clear = stays_above || end - start > 4.0 * noise;
        (is_clear && end - start > 0.03 * start.abs()).then_some([start, end])
    }

    /// Takes back what [`Run::conclude`] raised, since the run goes on.
    pub(super) fn reopen(findings: &mut Vec<Finding>) {
        findings.retain(|x| ![Fault::WorseThanStart, Fault::NoUpdate].contains(&x.fault));
    }
}
