//! Progress on stderr: a bar on a terminal, and plain lines otherwise.

use std::time::{Duration, Instant};

use halfstep::lab::{Finding, Run};
use halfstep::optim::Step;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

/// The longest silence where there is no bar.
const QUIET: Duration = Duration::from_secs(10);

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
        Self { bar: bar.with_finish(ProgressFinish::AndClear), steps, last_line: Instant::now() }
    }

    /// Prints a finding above the bar.
    pub fn warner(&self) -> impl FnMut(&Finding) + use<> {
        let bar = self.bar.downgrade();
        move |finding| {
            bar.upgrade().iter().for_each(|bar| bar.suspend(|| say!("warning: {finding}")))
        }
    }

    pub fn update(&mut self, number: u32, step: &Step, tokens_per_s: f64, val_loss: Option<f64>) {
        let skipped = if step.skipped { "  (skipped: non-finite gradient)" } else { "" };
        let status = format!("loss {:.4}  {tokens_per_s:.0} tokens/s{skipped}", step.loss);
        let due = number == 1 || number == self.steps || self.last_line.elapsed() > QUIET;
        if val_loss.is_some() || (self.bar.is_hidden() && due) {
            let val_loss = val_loss.map(|loss| format!("val_loss {loss:.4}  ")).unwrap_or_default();
            self.bar.suspend(|| say!("step {number}/{}  {val_loss}{status}", self.steps));
            self.last_line = Instant::now();
        }
        self.bar.set_message(status);
        self.bar.set_position(number.into());
    }
}
