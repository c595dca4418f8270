//! A training run under observation, with its metrics, its files and the verdict on how it ended.

pub mod curve;
pub mod files;
pub mod finished;
mod log;
mod metrics;
pub mod outcome;
pub mod setup;
mod step;
mod stored;
pub mod tensor_row;
mod tensorboard;
mod verdict;

use std::fmt::Display;
use std::path::Path;

use serde::Serialize;

use super::numerics::diagnosis::Diagnosis;
use super::numerics::examination::Examination;
use super::numerics::watcher::Movements;
use super::{Fault, Finding, Outcome, Reading, median, wording::say};
use crate::device::is_dry;
use crate::tensor::observer::Wait;
use crate::{Error, Result, disk};
use curve::Curve;
use files::{Files, REPORT};
use finished::Status;

/// Follows the steps of your training loop.
///
/// A run records each step's metrics, watches what rounding does, finds where a value first was not
/// finite, warns on stderr, and writes `report.html`. It changes no bit of the training. With
/// several [ranks](crate::ranks), each rank has its own `Run`, and only rank 0 writes files and
/// warnings.
///
/// ```
/// use halfstep::lab::{Fault, Run};
/// use halfstep::nn::{Layer, Linear, Module};
/// use halfstep::optim::{Optimizer, Sgd};
/// use halfstep::{Device, Precision, Tensor, ops};
///
/// let model = Linear::new(8, 8, Device::Cpu)?;
/// let x = Tensor::randn(&[64, 8], Device::Cpu)?;
/// let mut optimizer =
///     Optimizer::new(model.parameters(), Sgd::new(1e-4)).precision(Precision::BF16_PURE);
/// let mut run = Run::new("pure").watch(10);
/// for _ in 0..30 {
///     run.step(&model, &mut optimizer, |optimizer| {
///         let loss = optimizer.autocast(|| ops::mse_loss(&model.forward(&x)?, &x))?;
///         optimizer.backward(&loss)?;
///         optimizer.step()
///     })?;
/// }
/// assert_eq!(run.finish()?.findings[0].fault, Fault::LostUpdates);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Run {
    /// The number of steps from one watched step to the next, or 0 if none is watched.
    watch: u64,
    listener: Option<Box<Listener>>,
    tensorboard: bool,
    files: Option<Files>,
    movements: Movements,
    diagnosis: Diagnosis,
    outcome: Outcome,
    /// The readings of the latest watched step.
    readings: Vec<Reading>,
    /// The metrics of the latest step that are not written yet.
    line: Vec<(String, f64)>,
    plain_cost: Cost,
    watched_cost: Cost,
    /// Whether the optimizer has skipped too many steps in a row to go on.
    has_given_up: bool,
    pub(super) has_diverged: bool,
    /// The loss of the last weights, as [`Run::verdict`] measured it.
    closing_loss: Option<f64>,
    pub(super) is_stopped: bool,
    /// Whether this run was made inside a dry run.
    is_dry: bool,
    /// What [`diagnose`](super::diagnose()) wants of this run, if it is one of its trials.
    pub(super) examination: Option<Examination>,
}

debug_with!([] Run, watch, tensorboard);

type Listener = dyn FnMut(&Finding) + Send;

/// The time and memory that steps took. Watched steps take more, so they are counted apart.
#[derive(Default)]
struct Cost {
    step_ms: Curve,
    peak_bytes: usize,
}

impl Run {
    /// Makes a run that watches no step and writes no files.
    pub fn new(name: impl Into<String>) -> Self {
        Wait::Data.take();
        let mut run = Self::default();
        run.outcome.name = name.into();
        run.is_dry = is_dry();
        run
    }

    /// Takes [readings](Reading) at steps 1, `every` + 1, 2 × `every` + 1 and so on, and follows
    /// lost updates in every step. A watched step costs about three extra steps. With 0, the run
    /// watches nothing.
    pub fn watch(mut self, every: u64) -> Self {
        self.watch = every;
        self
    }

    /// Writes `metrics.jsonl`, `numerics.jsonl` and at the end `report.html` and `outcome.json` in
    /// `folder`, which must not hold an earlier run. [`new_folder`](super::new_folder) makes one.
    pub fn in_folder(self, folder: impl AsRef<Path>) -> Result<Self> {
        self.open(folder.as_ref(), false)
    }

    /// Writes the run's files in a `folder` that may hold this run's earlier steps.
    ///
    /// Pass the run to [`Checkpoints::resume`](crate::checkpoint::Checkpoints::resume). At its next
    /// step, the run drops the log lines that came after the checkpoint, or all lines if there was
    /// no checkpoint.
    pub fn resuming_in(self, folder: impl AsRef<Path>) -> Result<Self> {
        self.open(folder.as_ref(), true)
    }

    fn open(mut self, folder: &Path, resumes: bool) -> Result<Self> {
        let new = disk::is_writable().then(|| Files::open(folder, resumes)).transpose()?;
        let old = std::mem::replace(&mut self.files, new);
        old.into_iter().filter(|_| self.outcome.steps == 0).for_each(Files::discard);
        self.outcome.folder = Some(folder.into());
        Ok(self)
    }

    /// Also writes TensorBoard's event files, in `tensorboard/` inside the run's folder.
    pub fn tensorboard(mut self) -> Self {
        self.tensorboard = true;
        self
    }

    /// Adds a fact to the report, such as what the `"model"` or the `"data"` is.
    ///
    /// The run finds out the model's size, the optimizer's settings, the seed and the device by
    /// itself, and a fact of the same name takes the place of any of those. Runs that differ in a
    /// fact of yours are not paired when they are [read back](super::Comparison::read).
    ///
    /// ```
    /// let mut run = halfstep::lab::Run::new("digits");
    /// run.describe("data", "MNIST, without augmentation")?;
    /// run.describe("batch", 64)?;
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn describe(&mut self, name: &str, value: impl Serialize) -> Result<()> {
        let value = serde_json::to_value(value)
            .map_err(|error| Error::op("describe", format!("cannot state {name:?}: {error}")))?;
        if !self.is_outside_dry_run() {
            self.outcome.setup.set(name, value);
        }
        Ok(())
    }

    /// Stops looking for one kind of fault. For example, a rising loss is no fault in a GAN.
    pub fn ignore(&mut self, fault: Fault) {
        self.diagnosis.ignored.push(fault);
    }

    /// Calls `listener` with each new finding, in place of the warning on stderr.
    pub fn on_finding(&mut self, listener: impl FnMut(&Finding) + Send + 'static) {
        self.listener = Some(Box::new(listener));
    }

    /// Returns the findings so far, in the order in which they were found.
    pub fn findings(&self) -> &[Finding] {
        &self.diagnosis.findings
    }

    /// Returns the readings of the latest watched step.
    pub fn readings(&self) -> &[Reading] {
        &self.readings
    }

    /// Whether this is a real run that a dry run is using, in which case it must not change.
    fn is_outside_dry_run(&self) -> bool {
        is_dry() && !self.is_dry
    }

    /// Warns of each finding after the first `known`, or passes it to the listener.
    fn announce(&mut self, known: usize) {
        for finding in &self.diagnosis.findings[known..] {
            match &mut self.listener {
                Some(listener) => listener(finding),
                None => say(format!("warning: {finding}")),
            }
        }
    }

    /// Makes `loss` the run's final loss, in place of the last `val_loss`. Call it if the run's result
    /// is not its last weights, as when you keep those with the lowest validation loss.
    pub fn set_loss(&mut self, loss: f64) {
        if !self.is_outside_dry_run() {
            self.outcome.given_loss = Some(loss);
        }
    }

    /// Records why the run failed, unless it has failed already. [`Run::step`] records its own
    /// errors.
    pub fn fail(&mut self, error: impl Display) {
        if !self.is_outside_dry_run() {
            self.outcome.error.get_or_insert_with(|| format!("{error:#}"));
        }
    }

    /// Records that the run was cut short, for example by a signal, so that its end is not judged.
    /// A [`Sweep`](super::Sweep) stops at such a run, and continues it when the sweep is resumed.
    pub fn stop(&mut self) {
        self.is_stopped |= !self.is_outside_dry_run();
    }

    /// Ends the run, and writes its report if it has a folder and took a step. Dropping the run
    /// does the same, but cannot return an error.
    pub fn finish(mut self) -> Result<Outcome> {
        self.close().map(|()| std::mem::take(&mut self.outcome))
    }

    fn close(&mut self) -> Result<()> {
        let flushed = self.flush();
        if !self.is_stopped {
            let known = self.findings().len();
            self.conclude();
            self.announce(known);
        }
        let cost = if self.plain_cost.step_ms.spans.is_empty() {
            &self.watched_cost
        } else {
            &self.plain_cost
        };
        let outcome = &mut self.outcome;
        outcome.step_ms = median(cost.step_ms.spans.iter().map(|x| x.mean)).unwrap_or_default();
        outcome.peak_bytes = cost.peak_bytes;
        // A resumed run that takes no step never sees its optimizer, but may have been told this.
        outcome.simulated |= outcome.setup.get("simulated") == Some("true");
        outcome.conclude();
        outcome.findings = std::mem::take(&mut self.diagnosis.findings);
        outcome.findings.sort_by_key(|finding| finding.fault);
        let status = match outcome.error {
            _ if self.is_stopped || std::thread::panicking() => Status::Stopped,
            None => Status::Finished,
            Some(_) if self.has_diverged => Status::Diverged,
            Some(_) => Status::Failed,
        };
        match self.files.take().filter(|_| disk::is_writable()) {
            // A resumed run that did nothing leaves its folder as it was.
            Some(files)
                if files.is_untouched()
                    && (self.is_stopped || files.folder.join(REPORT).exists()) => {}
            Some(files) if outcome.curves.is_empty() => files.discard(),
            Some(files) => {
                outcome.write_report(files.folder.join(REPORT))?;
                // The outcome is written last, since it marks the run as ended.
                flushed?;
                return finished::save(outcome, status, &files.folder);
            }
            None => {}
        }
        flushed
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if self.files.is_some() {
            _ = self.close();
        }
    }
}
