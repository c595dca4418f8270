//! Signs that training is becoming unstable: spikes in the loss, and logits that keep growing.

use super::{Diagnosis, worst};
use crate::lab::wording::{figure, significant};
use crate::lab::{Fault, Finding, Reading};

impl Diagnosis {
    /// Looks for a spike, which is a loss far above both the noise of the recent steps and what the
    /// run has gained so far.
    pub fn check_loss(&mut self, loss: f64) {
        if !loss.is_finite() {
            return;
        }
        let first = *self.first_loss.get_or_insert(loss);
        if self.has(Fault::LossSpike) {
            return;
        }
        let recent = &mut self.recent_losses;
        let mut sorted = Vec::from(recent.clone());
        recent.push_back(loss);
        recent.drain(..recent.len().saturating_sub(50));
        if sorted.len() < 20 {
            return;
        }
        sorted.sort_by(f64::total_cmp);
        let median = sorted[sorted.len() / 2];
        let noise = sorted[sorted.len() - 1] - median;
        if loss - median > (4.0 * noise).max(0.5 * median.abs().max(first - median)) {
            let evidence =
                format!("The loss jumped from about {} to {}.", figure(median), figure(loss));
            let cure = "lower the learning rate or AdamW's second beta, clip the gradient, and look \
                        at this step's data.";
            self.raise(Finding::new(Fault::LossSpike, evidence, cure));
        }
    }

    /// Looks for attention logits and output logits that have grown large.
    pub(super) fn check_logits(&mut self, readings: &[Reading]) {
        let [first_logit, first_log_z] = &mut self.first_logits;
        let attention = growth(readings, first_logit, 500.0, |x| x.attention_logit);
        let output = growth(readings, first_log_z, 50.0, |x| x.log_z_squared.map(f64::sqrt));
        if let Some((x, grown)) = attention {
            let evidence = format!("The largest logit has {grown}.");
            let cure = "lower the learning rate, or in a new model normalize queries and keys \
                        (--qk-layernorm).";
            // Attention belongs to one of its projections, but all of them are to blame.
            let parent = x.module.rsplit_once('.').map_or(&*x.module, |(parent, _)| parent);
            let finding = Finding::new(Fault::AttentionLogits, evidence, cure);
            self.raise(finding.at(parent, Some(x.op), x.phase));
        }
        if let Some((x, grown)) = output {
            let evidence = format!("The root mean square of log Z has {grown}.");
            let cure = "add a z-loss (--z-loss 1e-4), or weight decay.";
            self.raise(Finding::new(Fault::OutputLogits, evidence, cure).at_reading(x));
        }
    }
}

/// Returns the reading with the greatest `figure`, and words for its growth, if that has reached
/// `limit`. A published model may have large logits from the start, so the figure must also be four
/// times its `first` value.
fn growth<'a>(
    readings: &'a [Reading],
    first: &mut Option<f64>,
    limit: f64,
    figure: fn(&Reading) -> Option<f64>,
) -> Option<(&'a Reading, String)> {
    let (now, reading) = worst(readings, f64::NEG_INFINITY, |x| figure(x).unwrap_or(f64::NAN))?;
    let first = *first.get_or_insert(now);
    let grown = format!("grown from {} to {}", significant(first, 3), significant(now, 3));
    (now >= limit && now >= 4.0 * first).then_some((reading, grown))
}
