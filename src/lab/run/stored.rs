//! Saving a run in a checkpoint. Its curves are not saved, but are read again from `metrics.jsonl`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Run;
use super::files::{METRICS, METRICS_LOG};
use super::log::lines_up_to;
use super::outcome::WatchedMetrics;
use crate::checkpoint::contents::{Commit, Reader, Stored, Writer, from_json, to_json};
use crate::lab::numerics::{diagnosis::Diagnosis, heatmap::Heatmap, watcher::MovementHistory};
use crate::{Error, Result};

/// The stored form of a run. JSON has no infinity or NaN, so such a figure is read back as `None`.
#[derive(Serialize, Deserialize)]
struct Saved {
    steps: u64,
    skipped_steps: u64,
    /// The lengths of `metrics.jsonl` and `numerics.jsonl` in bytes.
    lengths: [u64; 2],
    diagnosis: Diagnosis,
    #[serde(rename = "map")]
    heatmap: Heatmap,
    #[serde(rename = "gauges")]
    watched_metrics: WatchedMetrics,
    /// How far each parameter has moved, by its path.
    movements: BTreeMap<String, MovementHistory>,
}

impl Stored for Run {
    fn save(&mut self, to: &mut Writer) -> Result<Value> {
        self.flush()?;
        to.unhealthy_steps = to.unhealthy_steps.max(self.unhealthy_steps());
        let mut diagnosis = self.diagnosis.clone();
        diagnosis.reopen();
        let movements = to
            .model
            .iter()
            .filter_map(|(path, x)| Some((path.clone(), *self.movements.get(&x.id())?)))
            .collect();
        to_json(Saved {
            steps: self.outcome.steps,
            skipped_steps: self.outcome.skipped_steps,
            lengths: self.files.as_mut().map_or(Ok([0; 2]), |files| files.lengths(&mut to.logs))?,
            diagnosis,
            heatmap: self.outcome.heatmap.clone(),
            watched_metrics: self.outcome.watched_metrics(),
            movements,
        })
    }

    fn load(&mut self, saved: Value, from: &Reader) -> Result<Commit<'_>> {
        let saved: Saved = from_json(saved)?;
        if !saved.heatmap.is_consistent() {
            return Err(Error::Mismatch("the run's heatmap of modules by steps is damaged".into()));
        }
        let lines = match &self.files {
            Some(files) => lines_up_to(&files.folder.join(METRICS), saved.lengths[METRICS_LOG])?,
            None => Vec::new(),
        };
        let movements = from
            .model
            .iter()
            .filter_map(|(path, x)| Some((x.id(), *saved.movements.get(path)?)))
            .collect();
        Ok(Box::new(move || {
            let outcome = &mut self.outcome;
            outcome.curves.clear();
            outcome.record_all(&lines, &saved.watched_metrics);
            outcome.steps = saved.steps;
            outcome.skipped_steps = saved.skipped_steps;
            outcome.heatmap = saved.heatmap;
            // The faults to ignore are a setting of this run, and not part of its state.
            let earlier = std::mem::replace(&mut self.diagnosis, saved.diagnosis);
            self.diagnosis.ignored = earlier.ignored;
            self.diagnosis.step = saved.steps;
            self.movements = movements;
            self.line.clear();
            self.files.iter_mut().for_each(|files| files.go_back(saved.lengths, saved.steps));
        }))
    }
}
