//! Progress on stderr: a bar on a terminal, and plain lines otherwise.

use std::time::{Duration, Instant};

use halfstep::lab::{Finding, Run};
use halfstep::optim::Step;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::Totals;

/// The longest silence where there is no bar.
const QUIET: Duration = Duration::from_secs(5);

/// A run that writes no files and prints no findings.
pub fn quiet_run(watch: u64) -> Run {
    let mut run = Run::new("").watch(watch);
    run.on_finding(|_| ());
    run
}

pub struct Progress {
    bar: ProgressBar,
    steps: u32,
    last_line: Instant,
    /// Of the latest step.
    status: String,
}

impl Progress {
    pub fn new(done: u32, steps: u32) -> Self {
        let style = ProgressStyle::with_template("{bar:12} {pos}/{len} {eta:>3} {wide_msg}");
        let bar = ProgressBar::new(steps.into())
            .with_style(style.expect("a fixed template"))
            .with_position(done.into());
        bar.reset_eta();
        if halfstep::ranks::rank() > 0 {
            bar.set_draw_target(ProgressDrawTarget::hidden());
        }
        let bar = bar.with_finish(ProgressFinish::AndClear);
        Self { bar, steps, last_line: Instant::now(), status: String::new() }
    }

    /// Prints a finding above the bar.
    pub fn warner(&self) -> impl FnMut(&Finding) + use<> {
        let bar = self.bar.downgrade();
        move |finding| match bar.upgrade() {
            Some(bar) => bar.suspend(|| say!("warning: {finding}")),
            None => say!("warning: {finding}"),
        }
    }

    /// After a step.
    pub fn update(&mut self, totals: &Totals, step: &Step) {
        let skipped = if step.skipped { "  (skipped: non-finite gradient)" } else { "" };
        let rate = totals.tokens as f64 / totals.seconds;
        self.status = format!("loss {:.4}  {rate:.0} tokens/s{skipped}", step.loss);
        self.bar.set_position(totals.steps.into());
        // A validation's line will say all that this one would.
        let is_due = totals.steps == 1 || totals.steps == self.steps;
        self.show(self.status.clone(), is_due && !totals.owes_validation);
    }

    pub fn validating(&mut self, done: usize, batches: usize) {
        self.show(format!("validating: {done} of {batches} batches"), false);
    }

    pub fn validated(&mut self, loss: f64) {
        self.bar.set_message(self.status.clone());
        self.line(&format!("val_loss {loss:.4}  {}", self.status));
    }

    /// Puts a message on the bar, or without one prints it now and then.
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
