//! A run in a checkpoint. Its curves are not there, but are read again from `metrics.jsonl`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::diagnosis::Diagnosis;
use super::outcome::Map;
use super::watcher::{GAUGES, Movement};
use super::{Outcome, Run};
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
    gauges: Vec<(String, u64, Option<f64>)>,
    movements: BTreeMap<String, [Movement; 3]>,
}

/// Records the `lines` of `metrics.jsonl`, and skips any that is damaged.
fn record_lines(outcome: &mut Outcome, lines: &[u8]) {
    for line in lines.split(|&byte| byte == b'\n') {
        let Ok(Value::Object(mut line)) = serde_json::from_slice(line) else { continue };
        let step = line.shift_remove("step").and_then(|x| x.as_u64()).unwrap_or(0);
        for (name, x) in &line {
            let value = x.as_f64().or(x.as_bool().map(f64::from));
            outcome.record(name, step, value.unwrap_or(f64::NAN));
        }
    }
}

impl Stored for Run {
    fn save(&mut self, to: &mut Writer) -> Result<Value> {
        self.flush()?;
        let gauge = |name: &'static str| {
            self.outcome.curve(name).into_iter().map(move |(step, x)| (name.into(), step, Some(x)))
        };
        let moved =
            |(path, x): &(String, Parameter)| Some((path.clone(), *self.watcher.0.get(&x.id())?));
        to_json(Saved {
            steps: self.outcome.steps,
            skipped_steps: self.outcome.skipped_steps,
            lengths: self.files.as_mut().map_or(Ok([0; 2]), |files| files.lengths(&mut to.logs))?,
            diagnosis: self.diagnosis.clone(),
            map: self.outcome.map.clone(),
            gauges: GAUGES.into_iter().flat_map(gauge).collect(),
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
            record_lines(outcome, &lines);
            for (name, step, value) in &saved.gauges {
                outcome.record(name, *step, value.unwrap_or(f64::NAN));
            }
            (outcome.steps, outcome.skipped_steps) = (saved.steps, saved.skipped_steps);
            outcome.map = saved.map;
            (self.diagnosis, self.watcher.0, self.line) = (saved.diagnosis, movements, Vec::new());
            self.files.iter_mut().for_each(|files| files.go_back(saved.lengths, saved.steps));
        }))
    }
}
