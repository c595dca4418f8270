//! Explaining a loss or a gradient that is not finite, by replaying its step.

use super::{Diagnosis, SCALE_TENSORS};
use crate::lab::numerics::replay::{AnomalyReport, Replay};
use crate::lab::paths::Paths;
use crate::lab::wording::significant;
use crate::lab::{Fault, Finding};
use crate::optim::{Optimizer, Step};
use crate::{Format, LossScale, Phase, Result, ranks};

impl Diagnosis {
    /// Replays a step that was not finite, to find where and why. A dynamic loss scale is meant to
    /// overflow now and then, so that alone is no fault, unless the optimizer `has_failed`.
    pub fn check_finite(
        &mut self,
        step: &Step,
        has_failed: bool,
        mut replay: Replay,
        paths: &dyn Fn() -> Paths,
    ) -> Result<()> {
        let by_design =
            replay.optimizer.recipe().loss_scale == Some(LossScale::Dynamic) && !has_failed;
        let fault = match (step.skipped, step.loss.is_finite()) {
            (false, true) => return Ok(()),
            (true, true) if by_design && step.loss_scale > 1.0 => return Ok(()),
            (true, true) if by_design => Fault::ScaleCollapse,
            _ => Fault::NotFinite,
        };
        if self.has(fault) || self.has(Fault::NotFinite) {
            return Ok(());
        }
        let paths = &paths();
        let report = replay.trace_anomaly(step.loss_scale, paths);
        let is_here = report.as_ref().is_ok_and(|x| x.source.is_some());
        let own = explain(fault, step.loss_scale, replay.optimizer, paths, report);

        // Each rank has replayed its own batch. All take the finding of the first that met the fault.
        let mut all = ranks::gather(&(is_here, own))?;
        let rank = all.iter().position(|&(is_here, _)| is_here);
        let (_, mut finding) = all.swap_remove(rank.unwrap_or(0));
        if let Some(rank) = rank.filter(|_| ranks::count() > 1) {
            finding.evidence += &format!(" This happened on rank {rank}.");
        }
        if fault == Fault::ScaleCollapse {
            let lead = "The loss scale is falling below 1, where it flushes small gradients. ";
            finding.evidence.insert_str(0, lead);
        }
        self.raise(finding);
        Ok(())
    }
}

/// Puts what the replays showed into words, and chooses a cure.
fn explain(
    fault: Fault,
    loss_scale: f64,
    optimizer: &Optimizer,
    paths: &Paths,
    report: Result<AnomalyReport>,
) -> Finding {
    // Before the first update, the learning rate cannot be the cause.
    let general_cure = match optimizer.has_updated() {
        true => "lower the learning rate, or warm it up for longer.",
        false => "check the initial weights and the data.",
    };
    let (mut source, source_in_fp32, to_keep) = match report {
        Ok(AnomalyReport { source: Some(source), source_in_fp32, to_keep, .. }) => {
            (source, source_in_fp32, to_keep)
        }
        Ok(_) => {
            let evidence = "A replay found every gradient finite, so their norm overflowed.";
            return Finding::new(fault, evidence, general_cure);
        }
        Err(error) => {
            let evidence = format!("The step could not be replayed to find the source: {error}.");
            return Finding::new(fault, evidence, general_cure);
        }
    };
    // At a high loss scale, the backward pass may overflow before it reaches the true fault.
    if source.phase == Phase::Backward {
        source = source_in_fp32.unwrap_or(source);
    }

    let recipe = optimizer.recipe();
    let rounding = if source.phase == Phase::Backward { recipe.backward } else { recipe.forward };
    let overflows = format!(
        "overflows {}, whose largest value is {}. In FP32 the step is finite.",
        rounding.format,
        significant(rounding.format.max().into(), 5)
    );
    let keep = match to_keep.len() {
        0 => "run this op inside autocast(Precision::FP32, …), on inputs that are FP32".into(),
        count @ 9.. => format!("keep {count} modules in FP32, starting with {}", to_keep[0]),
        _ => format!(
            "keep {} in FP32 (--keep-fp32, or Optimizer::keep_fp32), which made a replay finite",
            to_keep.join(", ")
        ),
    };
    let overflow_cure = match (recipe.is_simulated(), rounding.format) {
        (true, _) if !rounding.scaled => format!("{keep}; or {SCALE_TENSORS}."),
        (false, Format::FP16) => keep + "; or use bf16, which has FP32's range.",
        _ => keep + ".",
    };
    let is_static = matches!(recipe.loss_scale, Some(LossScale::Static(_)));
    let (evidence, cure) = match source.phase {
        Phase::Data => (
            "An input of this op is not finite, and no earlier op made it.".into(),
            "check the data, and any constants.".into(),
        ),
        Phase::Optimizer => (
            "A weight of this module is not finite.".into(),
            format!("{general_cure} If the recipe has no FP32 master weights, use one that does."),
        ),
        _ if source_in_fp32.is_some() => (
            "This op made a non-finite value from finite inputs, and the step fails in FP32 too."
                .into(),
            format!("guard the op's inputs, as with an epsilon; if they are large, {general_cure}"),
        ),
        Phase::Backward if is_static && loss_scale > 1.0 => (
            format!("At a loss scale of {}, a gradient {overflows}", significant(loss_scale, 6)),
            "lower the loss scale, or make it dynamic.".into(),
        ),
        Phase::Backward => (format!("A gradient {overflows}"), overflow_cure),
        _ => (format!("A value {overflows}"), overflow_cure),
    };
    let mut finding = Finding::new(fault, evidence, &cure);

    // An op without parameters may belong to a module that did not make its large input. If the
    // cure does not need that module, the finding names one that the cure does need.
    let mut module = paths.module(source.module);
    match to_keep.first() {
        Some(kept) if source.phase == Phase::Forward && !to_keep.iter().any(|x| x == module) => {
            module = kept
        }
        _ => finding.is_tied_head = source.is_tied_head,
    }
    finding.at(module, Some(source.op), source.phase)
}
