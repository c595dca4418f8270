//! Storing each finished run of a sweep, so that a resumed sweep can read it and need not repeat
//! it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::checkpoint::contents::to_json;
use crate::lab::numerics::heatmap::Heatmap;
use crate::lab::run::{files::METRICS, log::as_written, outcome::WatchedMetrics};
use crate::lab::{Finding, Outcome, Run, median};
use crate::{Result, disk};

const OUTCOME: &str = "outcome.json";
/// The command writes this file, which has most of the same keys. Sweeps of older releases have no
/// `outcome.json`.
const SUMMARY: &str = "summary.json";

/// What a sweep's table and report need from a run, besides its `metrics.jsonl`.
#[derive(Serialize, Deserialize)]
struct Finished {
    steps: u64,
    skipped_steps: u64,
    peak_bytes: usize,
    error: Option<String>,
    findings: Vec<Finding>,
    precision: Option<String>,
    step_ms: Option<f64>,
    #[serde(default, rename = "map")]
    heatmap: Heatmap,
    #[serde(default, rename = "gauges")]
    watched_metrics: WatchedMetrics,
    /// Only `summary.json` has this key, and only in newer releases.
    #[serde(skip_serializing)]
    status: Option<String>,
}

pub fn save(outcome: &Outcome, folder: &Path) -> Result<()> {
    let finished = Finished {
        steps: outcome.steps,
        skipped_steps: outcome.skipped_steps,
        peak_bytes: outcome.peak_bytes,
        error: outcome.error.clone(),
        findings: outcome.findings.clone(),
        precision: outcome.precision.map(|precision| precision.to_string()),
        step_ms: Some(outcome.step_ms),
        heatmap: outcome.heatmap.clone(),
        watched_metrics: outcome.watched_metrics(),
        status: None,
    };
    if disk::is_writable() {
        disk::sync(folder.join(METRICS))?;
    }
    disk::write(folder.join(OUTCOME), to_json(finished)?.to_string())
}

/// Reads the outcome of the run in `folder`, if that run has finished.
pub fn read(folder: &Path, name: &str) -> Option<Outcome> {
    let read =
        |file| serde_json::from_slice::<Finished>(&as_written(&folder.join(file)).ok()?).ok();
    let is_finished = |summary: &Finished| match &summary.status {
        Some(status) => status == "finished",
        None => summary.error.is_none(),
    };
    let mut finished = read(OUTCOME).or_else(|| read(SUMMARY).filter(is_finished))?;
    finished.findings.sort_by_key(|finding| finding.fault);
    let mut outcome = Outcome {
        name: name.into(),
        folder: Some(folder.into()),
        precision: finished.precision.and_then(|name| name.parse().ok()),
        steps: finished.steps,
        skipped_steps: finished.skipped_steps,
        peak_bytes: finished.peak_bytes,
        error: finished.error,
        findings: finished.findings,
        heatmap: Some(finished.heatmap).filter(Heatmap::is_consistent).unwrap_or_default(),
        ..Outcome::default()
    };
    outcome.record_all(&as_written(&folder.join(METRICS)).ok()?, &finished.watched_metrics);
    let logged = || median(outcome.spans("step_ms").iter().map(|span| span.mean));
    outcome.step_ms = finished.step_ms.or_else(logged).unwrap_or_default();
    if finished.step_ms.is_none() && finished.status.is_none() {
        outcome = Run::judge_stored(outcome);
    }
    outcome.loss = outcome.final_loss();
    Some(outcome)
}
