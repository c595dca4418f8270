//! Finding the harm that rounding did in a watched step: clamping, underflow and inexact gradients.

use super::{Diagnosis, KEEP, SCALE_TENSORS, worst};
use crate::lab::numerics::reading::Kind;
use crate::lab::numerics::watcher::{GradientError, StepReadings};
use crate::lab::wording::{percent, significant};
use crate::lab::{Fault, Finding, Reading};
use crate::optim::Step;
use crate::{Format, LossScale, Phase, Precision};

fn how_far_off(error: &GradientError) -> String {
    let amount = match error.relative() {
        share @ ..1.005 => percent(share) + " of",
        multiple => significant(multiple, 3) + " times",
    };
    format!("compared with FP32, the gradient of {} is off by {amount} its size", error.module)
}

/// Begins a sentence about a `share` of the values of a tensor that are too `size` for its format.
fn out_of_range(x: &Reading, share: f64, size: &str) -> String {
    format!("{} of the values in its {} are too {size} for {}", percent(share), x.label(), x.format)
}

impl Diagnosis {
    /// Applies every rule that needs the readings of a watched step.
    pub fn check_readings(&mut self, step: &Step, recipe: Precision, watched: &StepReadings) {
        self.check_logits(&watched.readings);
        if step.skipped {
            return;
        }
        let readings: Vec<_> =
            watched.readings.iter().filter(|x| !matches!(x.kind, Kind::Tap(_))).collect();
        self.check_range(&readings);
        let Some((share, error)) = worst(&watched.errors, 0.0, |x| x.relative()) else { return };
        if share >= 0.25 {
            self.check_underflow(recipe, &readings, error);
        }
        self.check_gradient_errors(step.grad_norm, &watched.errors);
    }

    /// Looks for values that were clamped, and for moments that were flushed to zero.
    fn check_range(&mut self, readings: &[&Reading]) {
        if let Some((share, x)) = worst(readings, 0.01, |x| x.overflow) {
            let evidence = out_of_range(x, share, "large") + ".";
            let cure = format!("use a format with more range; {SCALE_TENSORS}; or {KEEP}.");
            self.raise(Finding::new(Fault::Clamping, evidence, &cure).at_reading(x));
        }
        let moments = readings.iter().filter(|x| x.kind == Kind::Moment);
        if let Some((share, x)) = worst(moments, 0.2, |x| x.underflow) {
            let evidence = out_of_range(x, share, "small") + ".";
            let cure =
                "keep the moments in fp32 or bf16, or scale them (as in +moments=fp16-scaled).";
            self.raise(Finding::new(Fault::Underflow, evidence, cure).at_reading(x));
        }
    }

    /// Looks for flushed values that explain `error`, which is the worst of any module.
    fn check_underflow(&mut self, recipe: Precision, readings: &[&Reading], error: &GradientError) {
        // Stochastic rounding flushes nothing on average.
        let candidates =
            readings.iter().filter(|x| x.phase != Phase::Optimizer && !x.rounding.stochastic);
        // Blame the earliest tensor that loses much, because later tensors only receive its zeros.
        let earliest = candidates.clone().find(|x| x.flushed_magnitude() >= 0.2);
        let greatest = worst(candidates, 0.05, |x| x.flushed_magnitude());
        let Some(x) = earliest.or(greatest.map(|(_, x)| x)) else { return };
        let evidence = format!(
            "{}, whose smallest positive value is {}, and {}.",
            out_of_range(x, x.underflow, "small"),
            significant(x.range[0].into(), 3),
            how_far_off(error)
        );
        let Reading { phase, rounding, .. } = x;
        let cure = if rounding.format.is_fixed_point() {
            &format!(
                "round this pass stochastically (as in +{phase}={rounding}-stochastic), or use more \
                 fraction bits."
            )
        } else if rounding.scaled {
            "use more exponent bits."
        } else if recipe.is_simulated() || rounding.format != Format::FP16 {
            &format!("{SCALE_TENSORS}; or use more exponent bits.")
        } else if *phase == Phase::Backward && recipe.loss_scale != Some(LossScale::Dynamic) {
            "raise the loss scale, or make it dynamic (--loss-scale dynamic); or use bf16."
        } else {
            "use bf16, which has FP32's range; or bring this module's values nearer to 1."
        };
        self.raise(Finding::new(Fault::Underflow, evidence, cure).at_reading(x));
    }

    /// Looks for gradients that stay far from FP32's when no other fault explains that.
    fn check_gradient_errors(&mut self, grad_norm: f64, errors: &[GradientError]) {
        // Where the true gradient vanishes, as near a minimum, any error is a large share of it. So
        // an error must also be large beside the largest gradient so far.
        self.max_grad_norm = self.max_grad_norm.max(grad_norm);
        let large =
            errors.iter().filter(|x| x.squared_distance.sqrt() >= 0.05 * self.max_grad_norm);
        let Some((_, error)) = worst(large, 0.5, |x| x.relative()) else {
            self.inexact_steps = 0;
            return;
        };
        self.inexact_steps += 1;
        if self.inexact_steps >= 3 && !self.has(Fault::Underflow) && !self.has(Fault::Clamping) {
            let evidence = format!("For the third watched step in a row, {}.", how_far_off(error));
            let cure = format!("use a format with more fraction bits; or {KEEP}.");
            let finding = Finding::new(Fault::GradientError, evidence, &cure);
            self.raise(finding.at(&error.module, None, Phase::Backward));
        }
    }
}
