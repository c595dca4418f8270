//! Finding the harm that rounding did in a watched step: clamping, underflow and inexact gradients.

use std::cell::LazyCell;

use super::{Diagnosis, KEEP, SCALE_TENSORS, worst};
use crate::lab::numerics::harm::Ranking;
use crate::lab::numerics::reading::Kind;
use crate::lab::numerics::watcher::{GradientError, StepReadings};
use crate::lab::paths::Paths;
use crate::lab::wording::{percent, significant};
use crate::lab::{Fault, Finding, Reading};
use crate::optim::Step;
use crate::{Format, Group, LossScale, Phase, Precision, Rounding, Scale};

/// A model of more modules than this is not ranked, since each module takes a replay.
const MOST_RANKED: usize = 400;

/// The module that causes the greatest share of the gradient's error.
struct Culprit {
    path: String,
    name: String,
    harm: f64,
}

impl Culprit {
    /// Returns `None` if the step cannot be ranked, or if no module makes a difference by itself.
    fn find(paths: &Paths, rank: &mut dyn FnMut() -> Option<Ranking>) -> Option<Self> {
        let ranking = (paths.modules().len() <= MOST_RANKED).then(rank)??;
        let (path, harm) = ranking.harms().into_iter().next().filter(|&(_, harm)| harm >= 0.01)?;
        Some(Self { path: path.into(), name: paths.name(path).into(), harm })
    }

    /// Makes `finding` name this module. If its evidence is from another, the text says which.
    fn blame(&self, mut finding: Finding, readings: &[&Reading]) -> Finding {
        if let Some(seen) = finding.module.as_ref().filter(|&seen| *seen != self.path) {
            if finding.op.take().is_some() {
                finding.evidence = format!("In {seen}, {}", finding.evidence);
            }
            finding.module = Some(self.path.clone());
        }
        finding.is_tied_head = readings.iter().any(|x| x.module == self.path && x.is_tied_head);
        finding.evidence += &format!(
            " In this step, keeping {} in FP32 removes {} of the gradient's error, the most of any \
             module. What keeping it does to a whole run has not been tested.",
            self.name,
            percent(self.harm)
        );
        Finding { harm: Some(self.harm), ..finding }
    }
}

/// The rule that gives the scales of a rounding, unless it has none or the plain one.
fn scale_of(rounding: Rounding) -> Option<Scale> {
    rounding.groups().map(|scaling| scaling.scale)
}

/// Whether a rounding has a scale for each block or tile, as the published 4-bit formats do.
fn has_blocks(rounding: Rounding) -> bool {
    rounding.groups().is_some_and(|x| matches!(x.group, Group::Block(_) | Group::Tile(_)))
}

/// Finds the worst tensor that passes `threshold`. One in the `culprit` goes before any other.
fn worst_in<'a>(
    culprit: Option<&Culprit>,
    readings: &[&'a Reading],
    threshold: f64,
    score: impl Fn(&Reading) -> f64,
) -> Option<&'a Reading> {
    let own = readings.iter().filter(|x| culprit.is_some_and(|culprit| culprit.path == x.module));
    let found = worst(own, threshold, |x| score(x)).or(worst(readings, threshold, |x| score(x)));
    found.map(|(_, reading)| *reading)
}

/// The share of a tensor's values that were clamped, unless its scale is meant to clamp some.
fn clamped(x: &Reading) -> f64 {
    match scale_of(x.rounding) {
        Some(Scale::Floor | Scale::Mean | Scale::TwoLevel(_)) => 0.0,
        _ => x.overflow,
    }
}

/// The share of a tensor's summed magnitude that was flushed to zero, where that is a fault.
fn flushed(x: &Reading) -> f64 {
    // Four bits in blocks flush several percent of an activation in a run that trains well.
    let has_blocks = has_blocks(x.rounding);
    match scale_of(x.rounding) {
        // Stochastic rounding flushes nothing on average.
        _ if x.phase == Phase::Optimizer || x.rounding.stochastic => 0.0,
        // The mean rule makes small values zero by design, and a delayed scale is 1 at first.
        Some(Scale::Mean) => 0.0,
        Some(Scale::Delayed) if x.step == 1 => 0.0,
        _ => Some(x.flushed_magnitude()).filter(|&x| !has_blocks || x >= 0.25).unwrap_or(0.0),
    }
}

/// Gives the advice for a tensor `x` that lost too much to underflow.
fn underflow_cure(recipe: Precision, x: &Reading) -> String {
    let Reading { phase, rounding, .. } = x;
    let part = match phase {
        Phase::Backward => "backward",
        _ if recipe.forward == recipe.weight_rounding() => "forward",
        _ if *rounding == recipe.forward => "forward-inputs",
        _ => "forward-weights",
    };
    let stochastic = |x: Rounding| format!("stochastically (as in +{part}={})", x.stochastic());
    if rounding.is_delayed() && recipe.margin > 0 {
        "lower the margin, or use current scaling.".into()
    } else if rounding.scaled && *phase == Phase::Backward {
        let stochastic = stochastic(*rounding);
        format!("round this pass {stochastic}; scale smaller groups of values; or {KEEP}.")
    } else if rounding.scaled {
        // Noise in the forward pass tends to cost more than the values that it saves.
        format!("scale smaller groups of values; or {KEEP}.")
    } else if rounding.format.is_fixed_point() {
        format!("round this pass {}, or use more fraction bits.", stochastic(*rounding))
    } else if *phase == Phase::Backward && rounding.format.bits() < 8 {
        format!("scale each tensor, and round this pass {}.", stochastic(rounding.scaled()))
    } else if recipe.is_simulated() || rounding.format != Format::FP16 {
        format!("{SCALE_TENSORS}.")
    } else if *phase == Phase::Backward && recipe.loss_scale != Some(LossScale::Dynamic) {
        "raise the loss scale, or make it dynamic (--loss-scale dynamic); or use bf16.".into()
    } else {
        "use bf16, which has FP32's range; or bring this module's values nearer to 1.".into()
    }
}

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
    /// Applies every rule that needs the readings of a watched step. `rank` replays the step to rank
    /// its modules, so it is called only for a new finding.
    pub fn check_readings(
        &mut self,
        step: &Step,
        recipe: Precision,
        watched: &StepReadings,
        paths: &Paths,
        rank: &mut dyn FnMut() -> Option<Ranking>,
    ) {
        self.check_logits(&watched.readings);
        if step.skipped {
            return;
        }
        let readings: &Vec<_> =
            &watched.readings.iter().filter(|x| !matches!(x.kind, Kind::Tap(_))).collect();
        let ranked = LazyCell::new(|| Culprit::find(paths, rank));
        let culprit = || LazyCell::force(&ranked).as_ref();
        let blame = |finding: Finding| match culprit() {
            Some(culprit) => culprit.blame(finding, readings),
            None => finding,
        };

        if !self.has(Fault::Clamping)
            && let Some(x) = worst_in(None, readings, 0.01, clamped)
        {
            // A replay has no update, so it says nothing of weights or moments that are clamped.
            let is_stored = x.phase == Phase::Optimizer;
            let x = if is_stored {
                x
            } else {
                worst_in(culprit(), readings, 0.01, clamped).unwrap_or(x)
            };
            let evidence = out_of_range(x, x.overflow, "large") + ".";
            let cure = match x.rounding.is_delayed() {
                true => "leave a margin (as in +margin=2), or use current scaling.".into(),
                false => format!("use a format with more range; {SCALE_TENSORS}; or {KEEP}."),
            };
            let finding = Finding::new(Fault::Clamping, evidence, &cure).at_reading(x);
            self.raise(if is_stored { finding } else { blame(finding) });
        }
        self.check_moments(readings);

        let Some((share, error)) = worst(&watched.errors, 0.0, |x| x.relative()) else { return };
        if share >= 0.25
            && !self.has(Fault::Underflow)
            && let Some(greatest) = worst_in(None, readings, 0.05, flushed)
        {
            let own = worst_in(culprit(), readings, 0.05, flushed);
            let own = own.filter(|x| culprit().is_some_and(|culprit| culprit.path == x.module));
            // The evidence is the earliest tensor that loses much, because later tensors only receive
            // its zeros.
            let mut eligible =
                readings.iter().filter(|x| own.is_none_or(|own| own.module == x.module));
            let x = eligible.find(|x| flushed(x) >= 0.2).copied().or(own).unwrap_or(greatest);
            let evidence = format!(
                "{}, whose smallest positive value is {}, and {}.",
                out_of_range(x, x.underflow, "small"),
                significant(x.range[0].into(), 3),
                how_far_off(error)
            );
            let finding = Finding::new(Fault::Underflow, evidence, &underflow_cure(recipe, x));
            self.raise(blame(finding.at_reading(x)));
        }
        if let Some(finding) = self.inexact_gradients(recipe, step.grad_norm, &watched.errors) {
            self.raise(blame(finding));
        }
    }

    /// Looks for moments that were flushed to zero.
    fn check_moments(&mut self, readings: &[&Reading]) {
        let moments = readings.iter().filter(|x| x.kind == Kind::Moment);
        if let Some((share, x)) = worst(moments, 0.2, |x| x.underflow) {
            let evidence = out_of_range(x, share, "small") + ".";
            let cure =
                "keep the moments in fp32 or bf16, or scale them (as in +moments=fp16-scaled).";
            self.raise(Finding::new(Fault::Underflow, evidence, cure).at_reading(x));
        }
    }

    /// Returns a finding if gradients stay far from FP32's, and no other fault explains that.
    fn inexact_gradients(
        &mut self,
        recipe: Precision,
        grad_norm: f64,
        errors: &[GradientError],
    ) -> Option<Finding> {
        // Where the true gradient vanishes, as near a minimum, any error is a large share of it. So
        // an error must also be large beside the largest gradient so far.
        self.max_grad_norm = self.max_grad_norm.max(grad_norm);
        let large =
            errors.iter().filter(|x| x.squared_distance.sqrt() >= 0.05 * self.max_grad_norm);
        // With four bits in blocks, gradients that are half noise still train well.
        let limit = if recipe.roundings().into_iter().any(has_blocks) { 1.0 } else { 0.5 };
        let Some((_, error)) = worst(large, limit, |x| x.relative()) else {
            self.inexact_steps = 0;
            return None;
        };
        self.inexact_steps += 1;
        // Ternary weights make another model than FP32's, so their gradients are meant to differ.
        let is_by_design = scale_of(recipe.weight_rounding()) == Some(Scale::Mean);
        let known = [Fault::Underflow, Fault::Clamping, Fault::GradientError];
        if self.inexact_steps < 3 || is_by_design || known.into_iter().any(|fault| self.has(fault))
        {
            return None;
        }
        let evidence = format!("For the third watched step in a row, {}.", how_far_off(error));
        let cure = format!("use a format with more fraction bits; or {KEEP}.");
        let finding = Finding::new(Fault::GradientError, evidence, &cure);
        Some(finding.at(&error.module, None, Phase::Backward))
    }
}
