//! The rules that turn what a run showed into findings. `docs/precision.md` lists their thresholds.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::anomaly::NonFiniteSource;
use super::collector::TAP;
use super::paths::Paths;
use super::replay::AnomalyReport;
use super::straggler::Waits;
use super::watcher::{GradientError, MOMENT, StepReadings, Watcher};
use super::{Fault, Finding, Reading};
use crate::optim::{CommStats, Optimizer, Step, UpdateStats};
use crate::{Format, LossScale, Phase, Precision, Result, ranks};

const KEEP: &str = "keep this module in FP32 (--keep-fp32, or Optimizer::keep_fp32)";
const SCALE_TENSORS: &str = "scale each tensor into the format's range, as the recipe fp8 does";

/// Updates over which lost ones are judged.
const WINDOW: u64 = 10;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Diagnosis {
    /// In the order in which they were found, and one of each fault at most.
    pub findings: Vec<Finding>,
    pub first_loss: Option<f64>,
    /// The loss of the weights before step 1, if it was measured.
    #[serde(default)]
    pub baseline: Option<f64>,
    recent_losses: VecDeque<f64>,
    /// The largest attention logit, and log Z, when they were first seen.
    first_logits: [Option<f64>; 2],
    /// Watched steps in a row with gradients far from FP32's.
    inexact: u32,
    /// The largest gradient norm of a watched step.
    steepest: f64,
    updates: u64,
    /// Steps since the waits for data were last judged, with their milliseconds of waiting and in all.
    #[serde(skip)]
    waits: (u64, [f64; 2]),
    #[serde(skip)]
    ranks: Waits,
    #[serde(skip)]
    pub ignored: Vec<Fault>,
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn how_far_off(error: &GradientError) -> String {
    format!("the gradient of {} is {} off FP32's", error.module, percent(error.share))
}

fn greatest<T>(all: impl Iterator<Item = (T, f64)>) -> Option<(T, f64)> {
    all.filter(|(_, value)| !value.is_nan()).reduce(|a, b| if b.1 > a.1 { b } else { a })
}

impl Diagnosis {
    /// Whether a fault has been found already, or is not looked for.
    fn has(&self, fault: Fault) -> bool {
        self.ignored.contains(&fault) || self.findings.iter().any(|x| x.fault == fault)
    }

    pub fn raise(&mut self, finding: Finding) {
        if !self.has(finding.fault) {
            self.findings.push(finding);
        }
    }

    /// The fault that a replay of this step would explain. A dynamic scale is there to overflow now
    /// and then.
    pub fn suspects(&self, step: &Step, recipe: Precision, has_failed: bool) -> Option<Fault> {
        let by_design = recipe.loss_scale == Some(LossScale::Dynamic) && !has_failed;
        let fault = match (step.skipped, step.loss.is_finite()) {
            (false, true) => return None,
            (true, true) if by_design && step.loss_scale > 1.0 => return None,
            (true, true) if by_design => Fault::ScaleCollapse,
            _ => Fault::NotFinite,
        };
        (!self.has(fault) && !self.has(Fault::NotFinite)).then_some(fault)
    }

    /// Each rank has replayed its own batch, and all take the finding of the first that came upon the fault.
    pub fn of_replay(
        &mut self,
        at: (Fault, u64, &Step),
        model: (&Optimizer, &Paths),
        autopsy: Result<AnomalyReport>,
    ) -> Result<()> {
        let is_here = autopsy.as_ref().is_ok_and(|x| x.culprits[0].is_some());
        let mut all = ranks::gather(&(is_here, Self::explain(at, model, autopsy)))?;
        let (rank, count) = (all.iter().position(|x| x.0), all.len());
        let (_, mut finding) = all.swap_remove(rank.unwrap_or(0));
        if let Some(rank) = rank.filter(|_| count > 1) {
            finding.evidence += &format!(" That is on rank {rank}.");
        }
        self.raise(finding);
        Ok(())
    }

    fn explain(
        (fault, number, step): (Fault, u64, &Step),
        (optimizer, paths): (&Optimizer, &Paths),
        autopsy: Result<AnomalyReport>,
    ) -> Finding {
        let recipe = optimizer.recipe();
        // Before the first update, the learning rate can have had no part in it.
        let tame = match optimizer.has_updated() {
            true => "lower the learning rate, or warm it up for longer",
            false => "check the first weights and the data",
        };
        let finding = |evidence: String, cure: String| {
            let falling = "The loss scale is falling below 1, where it flushes small gradients. ";
            let lead = if fault == Fault::ScaleCollapse { falling } else { "" };
            Finding::new(fault, number, format!("{lead}{evidence}"), format!("{cure}."))
        };
        let to_keep = autopsy.as_ref().map(|x| x.to_keep.clone()).unwrap_or_default();
        let (culprit, in_fp32) = match autopsy.map(|x| x.culprits) {
            // An overflow at a high scale may come before the true fault in the backward pass.
            Ok([Some(NonFiniteSource { phase: Phase::Backward, .. }), Some(exact)]) => {
                (exact, true)
            }
            Ok([Some(culprit), exact]) => (culprit, exact.is_some()),
            Ok([None, _]) => {
                let evidence = "A replay found every gradient finite, so their norm overflowed.";
                return finding(evidence.into(), tame.into());
            }
            Err(error) => {
                let evidence = format!("The step could not be replayed to find where: {error}.");
                return finding(evidence, tame.into());
            }
        };
        let rounding =
            if culprit.phase == Phase::Backward { recipe.backward } else { recipe.forward };
        let overflows = |what: &str| {
            let (format, most) = (rounding.format, rounding.format.max());
            format!(
                "{what} overflows {format}, which ends at {most:e}; in FP32 the step is finite."
            )
        };
        let wider = match (recipe.is_simulated(), rounding.format) {
            (true, _) if !rounding.scaled => format!("; or {SCALE_TENSORS}"),
            (false, Format::FP16) => "; or use bf16, which has FP32's range".into(),
            _ => String::new(),
        };
        let keep = match to_keep.len() {
            0 => "run this op inside autocast(Precision::FP32, …), on inputs that are FP32".into(),
            count @ 9.. => format!("keep {count} modules in FP32, from {} on", to_keep[0]),
            _ => format!(
                "keep {} in FP32 (--keep-fp32, or Optimizer::keep_fp32), which made a replay finite",
                to_keep.join(", ")
            ),
        };
        let is_static = matches!(recipe.loss_scale, Some(LossScale::Static(_)));
        let (evidence, cure) = match culprit.phase {
            Phase::Data => (
                "This op was given a value that is not finite, and that no op made.".into(),
                "check the data, and any constants".into(),
            ),
            Phase::Optimizer => (
                "A weight of this module is not finite.".into(),
                format!("{tame}; if the weights are pure, keep master weights"),
            ),
            _ if in_fp32 => (
                "This op made it from finite inputs, and the step fails in FP32 too.".into(),
                format!("guard the op's inputs, as with an epsilon; if they are large, {tame}"),
            ),
            Phase::Backward if is_static && step.loss_scale > 1.0 => (
                overflows(&format!("At a loss scale of {}, a gradient", step.loss_scale)),
                "lower the loss scale, or make it dynamic".into(),
            ),
            Phase::Backward => (overflows("A gradient"), format!("{keep}{wider}")),
            _ => (overflows("A value"), format!("{keep}{wider}")),
        };
        let module = paths.module(culprit.module);
        // An op with no parameter counts to the latest module, which need not have made its input.
        let is_bystander = culprit.phase == Phase::Forward && !to_keep.iter().any(|x| x == module);
        let module = to_keep.first().filter(|_| is_bystander).map_or(module, |x| x);
        finding(evidence, cure).at(module, Some(culprit.op), culprit.phase)
    }

    pub fn of_precision(&mut self, number: u64, optimizer: &Optimizer) {
        if optimizer.precision_is_unused() && !self.has(Fault::UnusedPrecision) {
            let evidence = format!(
                "The optimizer's precision is {}, but no op of the forward pass ran in it, so this run does not show its effect.",
                optimizer.recipe()
            );
            let cure = "wrap the forward pass in optimizer.autocast.";
            self.raise(Finding::new(Fault::UnusedPrecision, number, evidence, cure));
        }
    }

    /// A spike stands far above both the noise of the last steps and what the run has gained.
    pub fn of_loss(&mut self, number: u64, loss: f64) {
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
        let (median, most) = (sorted[sorted.len() / 2], sorted[sorted.len() - 1]);
        if loss - median > (4.0 * (most - median)).max(0.5 * median.abs().max(first - median)) {
            let evidence = format!("The loss jumped to {loss:.4} from about {median:.4}.");
            let cure = "lower the learning rate or AdamW's second beta, clip the gradient, and look \
                        at this step's data.";
            self.raise(Finding::new(Fault::LossSpike, number, evidence, cure));
        }
    }

    /// Judges every ten steps or more, once they have taken three seconds.
    pub fn of_wait(&mut self, number: u64, waited: f64, whole: f64) {
        let (steps, sums) = &mut self.waits;
        (*steps, *sums) = (*steps + 1, [sums[0] + waited, sums[1] + whole]);
        if *steps < 10 || sums[1] < 3000.0 {
            return;
        }
        let (steps, [waited, whole]) = std::mem::take(&mut self.waits);
        if waited >= 0.2 * whole {
            let evidence = format!(
                "Its last {steps} steps spent {} of their time waiting for batches.",
                percent(waited / whole)
            );
            let cure = "keep the data on a faster disk; in a script, load ahead with data::Prefetch, on more threads.";
            self.raise(Finding::new(Fault::DataWait, number, evidence, cure));
        }
    }

    pub fn of_ranks(&mut self, number: u64, meeting: &CommStats, step_ms: f64) {
        if let Some(finding) = self.ranks.add(number, meeting, step_ms) {
            self.raise(finding);
        }
    }

    /// After an update that was audited. `paths` is called only for a finding.
    pub fn of_update(
        &mut self,
        number: u64,
        (watcher, accounts): (&mut Watcher, &[UpdateStats]),
        paths: impl FnOnce() -> Paths,
    ) {
        self.updates += 1;
        if !self.updates.is_multiple_of(WINDOW) || self.has(Fault::LostUpdates) {
            return;
        }
        let mut stuck = Vec::new();
        for account in accounts {
            let [moved, lately] = watcher.close_window(account);
            let is_stuck = match account.rounding {
                // It loses nothing on average, so its figure is noise.
                rounding if rounding.stochastic => false,
                // Even these lose the updates of a run that has converged.
                rounding if rounding.is_exact() || account.is_carried => {
                    self.updates >= 100
                        && moved.lost() >= 0.9
                        && account.parameter.stored().rank() > 1
                }
                _ => lately.lost() >= 0.5,
            };
            stuck.extend(is_stuck.then_some((account, lately)));
        }
        let amounts = stuck.iter().map(|stuck| (stuck, stuck.1.lost() * stuck.1.intended()));
        let Some(((account, lately), _)) = greatest(amounts) else { return };
        let paths = paths();
        let (module, name) = paths.split(Some(account.parameter.id()));
        let evidence = format!(
            "Over {WINDOW} updates, rounding its {name} to {} lost {} of the intended movement; {} of {} \
             parameters lost half or more.",
            account.rounding,
            percent(lately.lost()),
            stuck.len(),
            accounts.len()
        );
        let cure = if account.rounding.is_exact() {
            "raise this module's learning rate, or start its weights smaller.".into()
        } else if account.is_carried {
            format!("keep master weights in FP32; or {KEEP}.")
        } else {
            format!(
                "use Kahan summation (as in bf16-kahan), stochastic rounding (as in bf16-stochastic) \
                 or master weights in FP32; or {KEEP}."
            )
        };
        let finding = Finding::new(Fault::LostUpdates, number, evidence, cure);
        self.raise(finding.at(module, None, Phase::Optimizer));
    }

    pub fn of_sight(
        &mut self,
        (number, step): (u64, &Step),
        recipe: Precision,
        sight: &StepReadings,
    ) {
        self.of_logits(number, sight);
        if step.skipped {
            return;
        }
        let own: Vec<_> = sight.readings.iter().filter(|x| x.op != TAP).collect();
        self.of_range(number, &own);
        let Some((worst, _)) = greatest(sight.errors.iter().map(|x| (x, x.share))) else { return };
        if worst.share >= 0.25 {
            self.of_flushing(number, recipe, &own, worst);
        }
        self.of_errors(number, step.grad_norm, &sight.errors);
    }

    /// Values that were clamped, and moments that were flushed.
    fn of_range(&mut self, number: u64, readings: &[&Reading]) {
        let overflows = readings.iter().map(|x| (x, x.overflow));
        if let Some((x, share)) = greatest(overflows).filter(|x| x.1 >= 0.01) {
            let evidence =
                format!("{} of its {} is past the end of {}.", percent(share), x.tensor, x.format);
            let cure = format!("use a format of more range; {SCALE_TENSORS}; or {KEEP}.");
            self.raise(Finding::new(Fault::Clamping, number, evidence, cure).at_reading(x));
        }
        let moments = readings.iter().filter(|x| x.op == MOMENT).map(|x| (x, x.underflow));
        if let Some((x, share)) = greatest(moments).filter(|x| x.1 >= 0.2) {
            let (share, Reading { tensor, format, .. }) = (percent(share), x);
            let evidence = format!("{share} of its moment {tensor} is too small for {format}.");
            let cure =
                "keep the moments in fp32 or bf16, or scale them (as in +moments=fp16-scaled).";
            self.raise(Finding::new(Fault::Underflow, number, evidence, cure).at_reading(x));
        }
    }

    /// Looks for flushed values that explain the `worst` gradient.
    fn of_flushing(
        &mut self,
        number: u64,
        recipe: Precision,
        readings: &[&Reading],
        worst: &GradientError,
    ) {
        // Stochastic rounding flushes nothing on average.
        let flushed = readings
            .iter()
            .filter(|x| x.phase != Phase::Optimizer && !x.format.contains("stochastic"))
            .map(|x| (x, x.flushed_magnitude()));
        // What the first one flushes, those after it never see.
        let cause =
            flushed.clone().find(|x| x.1 >= 0.2).or(greatest(flushed).filter(|x| x.1 >= 0.05));
        let Some((x, _)) = cause else { return };
        let Reading { tensor, format, phase, .. } = x;
        let (share, least, off) = (percent(x.underflow), x.range[0], how_far_off(worst));
        let evidence = format!(
            "{share} of its {tensor} is too small for {format}, which begins at {least:.1e}, and {off}."
        );
        let cure = match (phase, recipe.loss_scale) {
            _ if format.starts_with("fixed") => format!(
                "round this pass stochastically (as in +{phase}={format}-stochastic), or use more fraction bits."
            ),
            _ if format.ends_with("scaled") => "use more exponent bits.".into(),
            _ if recipe.is_simulated() || format != "fp16" => {
                format!("{SCALE_TENSORS}; or use more exponent bits.")
            }
            (Phase::Backward, None | Some(LossScale::Static(_))) => {
                "raise the loss scale, or make it dynamic (--loss-scale dynamic); or use bf16."
                    .into()
            }
            _ => "use bf16, which has FP32's range; or bring this module's values nearer to 1."
                .into(),
        };
        self.raise(Finding::new(Fault::Underflow, number, evidence, cure).at_reading(x));
    }

    /// Gradients that stay far from FP32's, with no other fault to explain that.
    fn of_errors(&mut self, number: u64, grad_norm: f64, errors: &[GradientError]) {
        // Where the true gradient vanishes, as near a minimum, any error is a large share of it.
        self.steepest = self.steepest.max(grad_norm);
        let weighty =
            errors.iter().filter(|x| x.share >= 0.5 && x.distance >= 0.05 * self.steepest);
        let worst = greatest(weighty.map(|x| (x, x.share)));
        self.inexact = if worst.is_some() { self.inexact + 1 } else { 0 };
        if let Some((worst, _)) = worst
            && self.inexact >= 3
            && !self.has(Fault::Underflow)
            && !self.has(Fault::Clamping)
        {
            let evidence = format!("For the third watched step in a row, {}.", how_far_off(worst));
            let cure = format!("use a format of more fraction bits; or {KEEP}.");
            let finding = Finding::new(Fault::GradientError, number, evidence, cure);
            self.raise(finding.at(&worst.module, None, Phase::Backward));
        }
    }

    /// A published model may have large logits from the start, so they must also have grown.
    fn of_logits(&mut self, number: u64, sight: &StepReadings) {
        type Rule = (Fault, fn(&Reading) -> Option<f64>, f64, &'static str, &'static str);
        let rules: [Rule; 2] = [
            (
                Fault::AttentionLogits,
                |x| x.attention_logit,
                500.0,
                "The largest logit",
                "lower the learning rate, or in a new model normalise queries and keys (--qk-layernorm).",
            ),
            (
                Fault::OutputLogits,
                |x| x.log_z_squared.map(f64::sqrt),
                50.0,
                "The root mean square of log Z",
                "add a z-loss (--z-loss 1e-4), or weight decay.",
            ),
        ];
        for (i, (fault, read, limit, what, cure)) in rules.into_iter().enumerate() {
            let all = sight.readings.iter().filter_map(|x| Some((x, read(x)?)));
            let Some((x, now)) = greatest(all) else { continue };
            let first = *self.first_logits[i].get_or_insert(now);
            if now >= limit && now >= 4.0 * first {
                let evidence = format!("{what} has grown from {first:.1} to {now:.0}.");
                // Attention counts to the last of its projections, but all of them are to blame.
                let parent = x.module.rsplit_once('.').filter(|_| fault == Fault::AttentionLogits);
                let module = parent.map_or(&*x.module, |x| x.0);
                let finding = Finding::new(fault, number, evidence, cure);
                self.raise(finding.at(module, Some(x.op), x.phase));
            }
        }
    }
}
