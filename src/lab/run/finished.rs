//! Storing a run as it ends, and reading it back for a report or for a sweep that is resumed.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::files::{METRICS, NUMERICS, OUTCOME, parse_line};
use super::log::as_written;
use super::outcome::WatchedMetrics;
use super::setup::Setup;
use super::{Run, tensor_row};
use crate::base::words::plural;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::contents::to_json;
use crate::lab::numerics::heatmap::Heatmap;
use crate::lab::{Finding, Outcome, median};
use crate::{Error, Precision, Result, disk};

/// The command writes this file, which has most of the keys of `outcome.json`. In older releases it
/// is all that a run of `train` has.
pub const SUMMARY: &str = "summary.json";

/// How a run ended.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Finished,
    Diverged,
    /// Something other than the training failed, such as the disk.
    Failed,
    Stopped,
}

/// What a table and a report need from a run, besides its logs.
#[derive(Serialize, Deserialize)]
struct Stored {
    /// The oldest `summary.json` has no status. An older `outcome.json` has none either, since it
    /// was written only for a run that finished or diverged.
    status: Option<Status>,
    steps: u64,
    skipped_steps: u64,
    peak_bytes: usize,
    error: Option<String>,
    findings: Vec<Finding>,
    precision: Option<String>,
    simulated: Option<bool>,
    step_ms: Option<f64>,
    name: Option<String>,
    setup: Option<Setup>,
    /// The key has the name that it has in `summary.json`.
    #[serde(rename = "best_val_loss", skip_serializing_if = "Option::is_none")]
    given_loss: Option<f64>,
    #[serde(default, rename = "map")]
    heatmap: Heatmap,
    #[serde(default, rename = "gauges")]
    watched_metrics: WatchedMetrics,
}

pub fn save(outcome: &Outcome, status: Status, folder: &Path) -> Result<()> {
    let stored = Stored {
        status: Some(status),
        steps: outcome.steps,
        skipped_steps: outcome.skipped_steps,
        peak_bytes: outcome.peak_bytes,
        error: outcome.error.clone(),
        findings: outcome.findings.clone(),
        precision: outcome.precision.map(|precision| precision.to_string()),
        simulated: Some(outcome.simulated),
        step_ms: Some(outcome.step_ms),
        name: Some(outcome.name.clone()),
        setup: Some(outcome.setup.clone()),
        given_loss: outcome.given_loss,
        heatmap: outcome.heatmap.clone(),
        watched_metrics: outcome.watched_metrics(),
    };
    if folder.join(METRICS).is_file() {
        disk::sync(folder.join(METRICS))?;
    }
    disk::write(folder.join(OUTCOME), to_json(stored)?.to_string())
}

/// Reads a JSON file. One that does not exist reads as null.
pub fn read_json(path: &Path) -> Result<Value> {
    if !path.exists() {
        return Ok(Value::Null);
    }
    let damaged = |error| Error::file(path, format!("the file is damaged: {error}"));
    serde_json::from_slice(&as_written(path)?).map_err(damaged)
}

/// Reads `outcome.json` or `summary.json`, and fills in the status if the file has none.
fn read_stored(folder: &Path, file: &str) -> Result<Stored> {
    let path = folder.join(file);
    let json = read_json(&path)?;
    if let Some(version @ 2..) = json["format_version"].as_u64() {
        return Err(Error::file(&path, format!("its format {version} is from a newer halfstep")));
    }
    let foreign = |error| Error::file(&path, format!("it is damaged, or not halfstep's: {error}"));
    let mut stored = Stored::deserialize(&json).map_err(foreign)?;
    let needs_verdict = stored.status.is_none() && file == SUMMARY;
    stored.status = match stored.status {
        None if !needs_verdict => Some(Status::Finished),
        None if stored.error.is_some() => Some(Status::Failed),
        None if json["settings"]["steps"] != stored.steps => Some(Status::Stopped),
        status => status,
    };
    if stored.setup.is_none() {
        stored.add_what_older_releases_keep_elsewhere(folder);
    }
    // An older `outcome.json` leaves the loss of `--keep-best` to the summary.
    let summary = || read_json(&folder.join(SUMMARY)).ok().filter(|x| x["settings"].is_object());
    let in_summary = || summary()?["best_val_loss"].as_f64();
    stored.given_loss = stored.given_loss.or_else(in_summary);
    Ok(stored)
}

impl Stored {
    /// Takes the setup from `summary.json`, and the watcher's figures from the last checkpoint.
    fn add_what_older_releases_keep_elsewhere(&mut self, folder: &Path) {
        let summary = read_json(&folder.join(SUMMARY)).unwrap_or_default();
        let last = Checkpoint::all(folder).into_iter().flatten().find(|x| x.step == self.steps);
        let state = last.and_then(|checkpoint| read_json(&checkpoint.path.join("state.json")).ok());
        let state = &state.unwrap_or_default()["checkpoint"];
        if summary["settings"].is_object() {
            let fixed = summary.get("fixed_settings").unwrap_or(&state["settings"]);
            self.setup = Some(Setup::of_summary(&summary, fixed));
        }
        let mut parts = state["parts"].as_array().into_iter().flatten();
        if let Some(run) = parts.find(|part| part.get("gauges").is_some()) {
            self.heatmap = Heatmap::deserialize(&run["map"]).unwrap_or_default();
            self.watched_metrics = Vec::deserialize(&run["gauges"]).unwrap_or_default();
        }
    }

    /// Makes the outcome of the run in `folder`, whose `metrics.jsonl` has these `lines`.
    fn into_outcome(mut self, folder: &Path, lines: &[u8]) -> Outcome {
        self.findings.sort_by_key(|finding| finding.fault);
        let mut setup = self.setup.unwrap_or_default();
        let precision = self.precision.and_then(|name| name.parse().ok()).or(setup.precision());
        precision.iter().for_each(|recipe| setup.fill("precision", recipe.to_string()));
        let mut outcome = Outcome {
            name: self.name.unwrap_or_else(|| folder.display().to_string()),
            folder: Some(folder.into()),
            precision,
            // The releases that did not record this had no FP8 kernels.
            simulated: self.simulated.unwrap_or(precision.is_some_and(Precision::is_simulated)),
            steps: self.steps,
            skipped_steps: self.skipped_steps,
            peak_bytes: self.peak_bytes,
            error: self.error,
            findings: self.findings,
            setup,
            given_loss: self.given_loss,
            heatmap: Some(self.heatmap).filter(Heatmap::is_consistent).unwrap_or_default(),
            ..Outcome::default()
        };
        outcome.record_all(lines, &self.watched_metrics);
        let logged = || median(outcome.spans("step_ms").iter().map(|span| span.mean));
        outcome.step_ms = self.step_ms.or_else(logged).unwrap_or_default();
        if self.status.is_none() {
            outcome = Run::judge_stored(outcome);
        }
        outcome.conclude();
        outcome
    }
}

/// Reads the outcome of the run in `folder`, unless a sweep that is resumed should run it again. A
/// run that diverged would diverge again, but any other failure, such as a full disk, may not recur.
pub fn read_if_final(folder: &Path) -> Option<Outcome> {
    let is_final =
        |x: &Stored| x.steps > 0 && !matches!(x.status, Some(Status::Failed | Status::Stopped));
    let read = |file| read_stored(folder, file).ok().filter(is_final);
    let stored = read(OUTCOME).or_else(|| read(SUMMARY))?;
    Some(stored.into_outcome(folder, &as_written(&folder.join(METRICS)).ok()?))
}

/// Reads the whole outcome of a run that has ended, well or badly. It fails if the run is
/// unfinished, or if any of its files is damaged.
pub fn read(folder: &Path) -> Result<Outcome> {
    let unfinished = |why: &str| {
        Error::file(folder, format!("the run has not finished: {why}; resume it, or leave it out"))
    };
    let Some(file) = [OUTCOME, SUMMARY].into_iter().find(|file| folder.join(file).exists()) else {
        return Err(unfinished(&format!("it has neither {OUTCOME} nor {SUMMARY}")));
    };
    let stored = read_stored(folder, file)?;
    if stored.status == Some(Status::Stopped) {
        return Err(unfinished(&format!("it was stopped after step {}", stored.steps)));
    }
    let metrics = folder.join(METRICS);
    let lines = as_written(&metrics)?;
    let logged = count_steps(&lines).map_err(|why| Error::file(&metrics, why))?;
    if logged > stored.steps {
        return Err(unfinished(&format!("it has gone on since its {file} was written")));
    } else if logged < stored.steps {
        let taken = plural(stored.steps as usize, "step");
        return Err(Error::file(&metrics, format!("it has only {logged} of the run's {taken}")));
    }
    let mut outcome = stored.into_outcome(folder, &lines);
    let first_finding = outcome.findings.iter().map(|finding| finding.step).min();
    outcome.tensors = tensor_row::read(&folder.join(NUMERICS), first_finding.unwrap_or(u64::MAX))?;
    Ok(outcome)
}

/// Counts the steps in `metrics.jsonl`, which must follow one another from step 1.
fn count_steps(lines: &[u8]) -> Result<u64, String> {
    let mut last = 0;
    for (number, line) in (1..).zip(lines.split_inclusive(|&byte| byte == b'\n')) {
        match parse_line(line) {
            // A metric that is logged after a flush gets a second line for its step.
            Some((step, _)) if step == last || step == last + 1 => last = step,
            Some((step, _)) => {
                return Err(format!("line {number} has step {step} after step {last}"));
            }
            None if line.trim_ascii().is_empty() => {}
            None => return Err(format!("line {number} is damaged")),
        }
    }
    Ok(last)
}
