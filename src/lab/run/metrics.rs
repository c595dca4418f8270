//! The metrics of a run's latest step, which are collected into one line of `metrics.jsonl`.

use serde_json::{Map, Value};

use super::Run;
use super::files::METRICS_LOG;
use crate::Result;
use crate::base::error::require;

impl Run {
    /// Records a metric of the latest step, in its curve and in the line that is still to be
    /// written.
    pub(super) fn record(&mut self, name: &str, value: f64) {
        self.outcome.record(name, self.outcome.steps, value);
        self.line.retain(|(known, _)| known != name);
        self.line.push((name.into(), value));
    }

    /// Adds a metric of your own to the latest step, or to step 0 before the first. The last
    /// `val_loss` that you log becomes the run's final loss.
    pub fn log(&mut self, name: &str, value: f64) -> Result<()> {
        require!(
            !["step", "skipped"].contains(&name),
            "log",
            "the name {name:?} is reserved for the run's own metric"
        );
        if self.is_outside_dry_run() {
            return Ok(());
        }
        // Right after a resume, the checkpoint's step is the latest, and its line is written again.
        if let Some(files) = self.files.as_mut().filter(|_| self.line.is_empty()) {
            self.line = files.take_back_line(self.outcome.steps)?;
        }
        self.record(name, value);
        Ok(())
    }

    /// Writes the latest step's metrics now. Otherwise they are written when the next step begins.
    pub fn flush(&mut self) -> Result<()> {
        if self.is_outside_dry_run() {
            return Ok(());
        }
        let line = std::mem::take(&mut self.line);
        let step = self.outcome.steps;
        let Some(files) = self.files.as_mut().filter(|_| !line.is_empty()) else { return Ok(()) };
        if self.tensorboard {
            files.events()?.scalars(step, &line)?;
        }
        let mut object = Map::from_iter([("step".into(), step.into())]);
        for (name, value) in line {
            // The file has these two metrics as a boolean and an integer.
            let value = match &*name {
                "skipped" => Value::from(value != 0.0),
                "tokens" if value == value as u64 as f64 => Value::from(value as u64),
                _ => value.into(),
            };
            object.insert(name, value);
        }
        files.append(METRICS_LOG, &[object])
    }
}
