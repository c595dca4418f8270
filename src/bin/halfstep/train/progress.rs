//! A run's totals, and showing them on stderr as a bar on a terminal or else as plain lines.

use std::time::{Duration, Instant};

use halfstep::lab::Finding;
use halfstep::optim::Step;
use indicatif::{ProgressBar, ProgressDrawTarget};
use serde::{Deserialize, Serialize};

/// Without a bar, a line is printed at least this often.
const QUIET: Duration = Duration::from_secs(5);

/// The totals of a run so far, which checkpoints store. A loss that is not finite is stored as none.
#[derive(Default, Serialize, Deserialize)]
pub struct Totals {
    pub steps: u32,
    /// The value of `--steps`.
    pub planned: Option<u32>,
    pub skipped: u32,
    pub tokens: u64,
    /// The positions that the steps ran over beside those tokens.
    #[serde(default)]
    pub padding: u64,
    pub seconds: f64,
    pub loss: Option<f64>,
    pub val_loss: Option<f64>,
    pub val_tokens: Option<usize>,
    /// The validation loss before step 1.
    pub initial_val_loss: Option<f64>,
    /// With `--keep-best`, the step with the lowest validation loss so far, and that loss.
    pub best: Option<(u32, f64)>,
    /// Whether the latest step's validation is still to be done, as after a signal has cut it short.
    #[serde(default)]
    pub owes_validation: bool,
    pub peak_bytes: usize,
    pub saved_bytes: usize,
    /// The first error that kept a step out of the log.
    #[serde(skip)]
    pub log_error: Option<halfstep::Error>,
}

pub struct Progress {
    bar: ProgressBar,
    steps: u32,
    last_line: Instant,
    /// The loss and the speed of the latest step, in words.
    status: String,
}

impl Progress {
    pub fn new(done: u32, steps: u32) -> Self {
        let template = "{bar:12} {pos}/{len} {eta:>3} {wide_msg}";
        let bar = crate::streams::bar(steps as usize, template).with_position(done.into());
        bar.reset_eta();
        if halfstep::ranks::rank() > 0 {
            bar.set_draw_target(ProgressDrawTarget::hidden());
        }
        Self { bar, steps, last_line: Instant::now(), status: String::new() }
    }

    /// Returns a callback that prints a finding above the bar.
    pub fn warner(&self) -> impl FnMut(&Finding) + use<> {
        let bar = self.bar.downgrade();
        move |finding| match bar.upgrade() {
            Some(bar) => bar.suspend(|| say!("warning: {finding}")),
            None => say!("warning: {finding}"),
        }
    }

    /// Shows the step that has just ended.
    pub fn update(&mut self, totals: &Totals, step: &Step) {
        let skipped = if step.skipped { "  (skipped: non-finite gradient)" } else { "" };
        let rate = totals.tokens as f64 / totals.seconds;
        self.status = format!("loss {:.4}  {rate:.0} tokens/s{skipped}", step.loss);
        self.bar.set_position(totals.steps.into());
        // No line is printed before a validation, whose own line says the same and more.
        let is_due = totals.steps == 1 || totals.steps == self.steps;
        self.show(self.status.clone(), is_due && !totals.owes_validation);
    }

    pub fn validating(&mut self, done: usize, batches: usize) {
        self.show(format!("validating: batch {done} of {batches}"), false);
    }

    pub fn validated(&mut self, loss: f64) {
        self.bar.set_message(self.status.clone());
        self.line(&format!("val_loss {loss:.4}  {}", self.status));
    }

    /// Puts a message on the bar. Without a bar, it prints the message if a line is due.
    fn show(&mut self, message: String, is_due: bool) {
        if self.bar.is_hidden() && (is_due || self.last_line.elapsed() > QUIET) {
            self.line(&message);
        }
        self.bar.set_message(message);
    }

    fn line(&mut self, message: &str) {
        let step = self.bar.position();
        self.bar.suspend(|| say!("step {step}/{}  {}", self.steps, message.trim_end()));
        self.last_line = Instant::now();
    }
}
