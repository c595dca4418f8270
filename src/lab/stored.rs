//! A run in a checkpoint. Its curves are not there, but are read again from `metrics.jsonl`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Run;
use super::diagnosis::Diagnosis;
use super::outcome::{Gauges, Map};
use super::watcher::Movement;
use crate::checkpoint::contents::{Commit, Reader, Stored, Writer, from_json, to_json};
use crate::{Error, Parameter, Result};

/// A figure that is not finite comes back as none.
#[derive(Serialize, Deserialize)]
struct Saved {
    steps: u64,
    skipped_steps: u64,
    /// Of `metrics.jsonl` and `numerics.jsonl`.
    lengths: [u64; 2],
    diagnosis: Diagnosis,
    map: Map,
    gauges: Gauges,
    movements: BTreeMap<String, [Movement; 3]>,
}

impl Stored for Run {
    fn save(&mut self, to: &mut Writer) -> Result<Value> {
        self.flush()?;
        to.unhealthy_steps = to.unhealthy_steps.max(self.unhealthy_steps());
        let mut diagnosis = self.diagnosis.clone();
        Self::reopen(&mut diagnosis.findings);
        let moved =
            |(path, x): &(String, Parameter)| Some((path.clone(), *self.watcher.0.get(&x.id())?));
        to_json(Saved {
            steps: self.outcome.steps,
            skipped_steps: self.outcome.skipped_steps,
            lengths: self.files.as_mut().map_or(Ok([0; 2]), |files| files.lengths(&mut to.logs))?,
            diagnosis,
            map: self.outcome.map.clone(),
            gauges: self.outcome.gauges(),
            movements: to.model.iter().filter_map(moved).collect(),
        })
    }

    fn load(&mut self, saved: Value, from: &Reader) -> Result<Commit<'_>> {
        let saved: Saved = from_json(saved)?;
        if !saved.map.is_consistent() {
            return Err(Error::Mismatch("the run's map of modules by steps is damaged".into()));
        }
        let lines = match &self.files {
            Some(files) => files.metrics_up_to(saved.lengths[0])?,
            None => Vec::new(),
        };
        let moved = |(path, x): &(String, Parameter)| Some((x.id(), *saved.movements.get(path)?));
        let movements = from.model.iter().filter_map(moved).collect();
        Ok(Box::new(move || {
            let outcome = &mut self.outcome;
            outcome.curves.clear();
            outcome.record_all(&lines, &saved.gauges);
            (outcome.steps, outcome.skipped_steps) = (saved.steps, saved.skipped_steps);
            outcome.map = saved.map;
            let ignored = std::mem::replace(&mut self.diagnosis, saved.diagnosis).ignored;
            (self.diagnosis.ignored, self.watcher.0, self.line) = (ignored, movements, Vec::new());
            self.files.iter_mut().for_each(|files| files.go_back(saved.lengths, saved.steps));
        }))
    }
}
