//! A finished run of a sweep on the disk, which a resumed sweep reads and does not run again.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::files::{self, METRICS};
use super::outcome::{Gauges, Map};
use super::run::median;
use super::{Finding, Outcome, Run};
use crate::checkpoint::contents::to_json;
use crate::{Result, disk};

const OUTCOME: &str = "outcome.json";
/// The command's file, which has most of the same keys. Older sweeps have no other.
const SUMMARY: &str = "summary.json";

/// What the table and the report need beside `metrics.jsonl`.
#[derive(Serialize, Deserialize)]
struct Finished {
    steps: u64,
    skipped_steps: u64,
    peak_bytes: usize,
    error: Option<String>,
    findings: Vec<Finding>,
    precision: Option<String>,
    step_ms: Option<f64>,
    #[serde(default)]
    map: Map,
    #[serde(default)]
    gauges: Gauges,
    #[serde(skip_serializing)]
    status: Option<String>,
}

pub(super) fn save(outcome: &Outcome, folder: &Path) -> Result<()> {
    let finished = Finished {
        steps: outcome.steps,
        skipped_steps: outcome.skipped_steps,
        peak_bytes: outcome.peak_bytes,
        error: outcome.error.clone(),
        findings: outcome.findings.clone(),
        precision: outcome.precision.map(|precision| precision.to_string()),
        step_ms: Some(outcome.step_ms),
        map: outcome.map.clone(),
        gauges: outcome.gauges(),
        status: None,
    };
    if disk::is_writable() {
        disk::sync(folder.join(METRICS))?;
    }
    disk::write(folder.join(OUTCOME), to_json(finished)?.to_string())
}

/// The outcome of the run in `folder`, if that has finished.
pub(super) fn read(folder: &Path, name: &str) -> Option<Outcome> {
    let read = |file| {
        serde_json::from_slice::<Finished>(&files::as_written(&folder.join(file)).ok()?).ok()
    };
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
        map: Some(finished.map).filter(Map::is_consistent).unwrap_or_default(),
        ..Outcome::default()
    };
    outcome.record_all(&files::as_written(&folder.join(METRICS)).ok()?, &finished.gauges);
    let logged = || median(outcome.curve("step_ms").into_iter().map(|(_, ms)| ms).collect());
    outcome.step_ms = finished.step_ms.or_else(logged).unwrap_or_default();
    let mut outcome = if finished.step_ms.is_none() && finished.status.is_none() {
        judged(outcome)
    } else {
        outcome
    };
    outcome.loss = outcome.final_loss();
    Some(outcome)
}

/// An older run was not judged as it ended, so that is done now, against step 1's loss.
fn judged(outcome: Outcome) -> Outcome {
    let mut run = Run::new("");
    run.diagnosis.first_loss = outcome.curve("loss").first().map(|&(_, loss)| loss);
    run.outcome = outcome;
    if let Some(reason) = run.divergence() {
        run.diverge(&reason);
    }
    std::mem::take(&mut run.outcome)
}
