//! Reading the runs in a folder of a sweep.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::comparison::Variant;
use super::{Comparison, MANIFEST, PRECISION, Sweep};
use crate::base::words::plural;
use crate::lab::Outcome;
use crate::lab::run::files::{METRICS, OUTCOME, REPORT};
use crate::lab::run::finished::{self, SUMMARY, read_json};
use crate::{Error, Precision, Result};

/// The contents of `sweep.json`, from which a sweep's trials and their folders follow.
#[derive(Serialize, Deserialize)]
struct Manifest {
    title: String,
    keys: Vec<(String, Vec<String>)>,
    seeds: Vec<u64>,
    shown: Vec<String>,
    unfinished: usize,
    /// The error of each trial that failed before its first step, and so left no files.
    stillborn: BTreeMap<usize, Option<String>>,
}

impl Sweep {
    /// Writes `sweep.json`, after the first trials have ended with these `outcomes`.
    pub(super) fn save(&self, folder: &Path, outcomes: &[Outcome], trials: usize) -> Result<()> {
        let Self { title, keys, seeds, shown, .. } = self.clone();
        let stillborn = outcomes.iter().enumerate().filter(|(_, run)| run.steps == 0);
        let stillborn = stillborn.map(|(i, run)| (i, run.error.clone())).collect();
        let unfinished = trials - outcomes.len();
        let manifest = Manifest { title, keys, seeds, shown, unfinished, stillborn };
        crate::disk::write(folder.join(MANIFEST), format!("{:#}\n", serde_json::json!(manifest)))
    }
}

fn require_finished(folder: &Path, unfinished: usize) -> Result<()> {
    if unfinished == 0 {
        return Ok(());
    }
    let runs = plural(unfinished, "run");
    let cure = "resume it, or name the folders of the runs that finished";
    Err(Error::file(folder, format!("the sweep has not finished, and lacks {runs}; {cure}")))
}

/// Reads a sweep that has a `sweep.json`, and compares its runs as it did itself.
pub fn read_sweep(folder: &Path) -> Result<Comparison> {
    let path = folder.join(MANIFEST);
    let damaged = |why: String| Error::file(&path, format!("the file is damaged: {why}"));
    let Manifest { title, keys, seeds, shown, unfinished, stillborn } =
        Manifest::deserialize(read_json(&path)?).map_err(|error| damaged(error.to_string()))?;
    require_finished(folder, unfinished)?;
    let sweep = Sweep { keys, seeds, shown, ..Sweep::new(title) }.resuming_in(folder);
    let trials = sweep.trials().map_err(|error| damaged(error.to_string()))?;
    let mut outcomes = Vec::new();
    for (i, trial) in trials.iter().enumerate() {
        let outcome = match (stillborn.get(&i), &trial.folder) {
            (None, Some(own)) if own.is_dir() => finished::read(own)?,
            (None, Some(own)) => return Err(Error::file(own, "this run of the sweep is missing")),
            (error, _) => Outcome { error: error.cloned().flatten(), ..Outcome::default() },
        };
        outcomes.push(sweep.named(trial, outcome));
    }
    Ok(Comparison::of_sweep(&sweep, &trials, &outcomes))
}

/// Whether a folder has the files of a single run, which may be unfinished or damaged.
pub fn holds_run(folder: &Path) -> bool {
    // A diagnosis has a summary with settings too, but no run.
    let is_of_run = |x: serde_json::Value| x["settings"].is_object() && x.get("cures").is_none();
    let has_summary = || read_json(&folder.join(SUMMARY)).is_ok_and(is_of_run);
    folder.join(METRICS).exists() || folder.join(OUTCOME).exists() || has_summary()
}

/// Lists the folders inside a folder by name, with `seed-2` before `seed-10`.
fn subfolders(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().map_err(|error| Error::file(folder, error))?;
    let mut all: Vec<_> = entries.flatten().map(|x| x.path()).filter(|x| x.is_dir()).collect();
    all.sort_by_key(|path| (seed_of(path), path.clone()));
    Ok(all)
}

fn name_of(folder: &Path) -> String {
    folder.file_name().unwrap_or_default().to_string_lossy().into()
}

fn seed_of(folder: &Path) -> Option<u64> {
    name_of(folder).strip_prefix("seed-")?.parse().ok()
}

/// Recovers a combination's settings from the name that a sweep gave its folder.
fn settings_of(folder: &Path) -> Vec<(String, String)> {
    let name = name_of(folder);
    if name.parse::<Precision>().is_ok() {
        return vec![(PRECISION.into(), name)];
    }
    let pair = |text: &str| text.split_once('=').map(|(key, value)| (key.into(), value.into()));
    name.split(',').map(pair).collect::<Option<_>>().unwrap_or_default()
}

/// Reads the runs in a folder that has no `sweep.json`, such as a sweep of an older release. Each
/// becomes a variant of its own. The folder may also hold whole sweeps, as `runs` does.
pub fn read_runs_inside(folder: &Path) -> Result<Vec<Variant>> {
    let summary = read_json(&folder.join(SUMMARY))?;
    require_finished(folder, summary["unfinished"].as_u64().unwrap_or(0) as usize)?;
    let listed = Vec::from_iter(summary["variants"].as_array().into_iter().flatten());
    let mut inside = subfolders(folder)?;
    inside.sort_by_key(|own| listed.iter().position(|variant| variant["name"] == name_of(own)));
    let mut variants = Vec::new();
    for own in inside {
        if own.join(MANIFEST).exists() {
            variants.extend(read_sweep(&own)?.variants);
            continue;
        } else if own.join(REPORT).exists() && !holds_run(&own) && !own.is_symlink() {
            variants.extend(read_runs_inside(&own)?);
            continue;
        }
        let settings = settings_of(&own);
        let seeds = subfolders(&own)?.into_iter().filter(|run| seed_of(run).is_some());
        let runs = [own.clone()].into_iter().chain(seeds);
        for path in runs.filter(|run| holds_run(run)) {
            let mut run = finished::read(&path)?;
            settings.iter().for_each(|(key, value)| run.setup.fill(key, &**value));
            seed_of(&path).into_iter().for_each(|seed| run.setup.fill("seed", seed));
            variants.push(Variant::new(&settings, &[run]));
        }
    }
    let runs = listed.iter().filter_map(|variant| variant["runs"].as_array()).flatten();
    let expected = runs.filter(|run| run["steps"] != 0).count();
    if variants.len() < expected {
        let reason = format!("it has only {} of the sweep's {expected} runs", variants.len());
        return Err(Error::file(folder, reason));
    }
    Ok(variants)
}
