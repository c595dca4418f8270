//! A training run under observation, with its metrics, its files and the verdict on how it ended.

pub mod curve;
pub mod files;
pub mod finished;
mod log;
pub mod outcome;
pub mod setup;
mod stored;
pub mod tensor_row;
mod tensorboard;
mod verdict;

use std::fmt::Display;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Map, Value};

use super::numerics::collector::Collector;
use super::numerics::diagnosis::{Diagnosis, waits::slowest};
use super::numerics::examination::Examination;
use super::numerics::harm::{ErrorMeter, with_ranking};
use super::numerics::replay::{Replay, Work};
use super::numerics::watcher::{Movements, StepReadings, WatchedStep};
use super::{Fault, Finding, Outcome, Reading, median, paths::Paths, wording::say};
use crate::base::error::require;
use crate::base::random::RngState;
use crate::checkpoint::contents::{from_json, to_json};
use crate::device::is_dry;
use crate::nn::Module;
use crate::optim::{Optimizer, StatsLevel, Step};
use crate::tensor::Context;
use crate::tensor::observer::{Wait, observe};
use crate::{Error, Result, disk, ranks};
use curve::Curve;
use files::{Files, METRICS_LOG, NUMERICS_LOG, REPORT};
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

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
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

    /// Records the facts that the run can find out by itself, as it meets a recipe.
    fn describe_step(&mut self, paths: &Paths, optimizer: &Optimizer) -> Result<()> {
        let device = optimizer.device()?;
        let recipe = optimizer.recipe();
        let random = RngState::current();
        let [parameters, trainable] = paths.sizes();
        let Outcome { setup, simulated, steps, .. } = &mut self.outcome;
        *simulated |= device.simulates(recipe);
        setup.fill("parameters", parameters);
        if trainable < parameters {
            setup.fill("trainable", trainable);
        }
        setup.fill("precision", recipe.to_string());
        optimizer.describe().into_iter().for_each(|(name, value)| setup.fill(name, value));
        setup.fill("seed", random.seed);
        if *steps == 0 {
            setup.fill("draws_before_step_1", random.offset);
        }
        setup.fill("ranks", ranks::count());
        setup.fill("device", device.to_string());
        setup.fill("hardware", device.describe()?);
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

    /// Takes one training step. `work` must run all its forward and backward passes, and then call
    /// [`Optimizer::step`] once on the optimizer that it is given. `model` supplies the modules'
    /// names.
    ///
    /// To inspect a step, the run calls `work` again with the same random state and an optimizer
    /// that collects gradients without updating the weights. Buffers do not change in such a
    /// replay. So fetch the batch outside `work`, and let `work` change nothing else.
    pub fn step(
        &mut self,
        model: &(impl Module + ?Sized),
        optimizer: &mut Optimizer,
        mut work: impl FnMut(&mut Optimizer) -> Result<Step>,
    ) -> Result<Step> {
        let paths = &|| Paths::of(model);
        if self.is_outside_dry_run() {
            return Self::new("").watch(self.watch.min(1)).take_step(paths, optimizer, &mut work);
        }
        self.diagnosis.reopen();
        self.closing_loss = None;
        let known = self.findings().len();
        let result = self.take_step(paths, optimizer, &mut work);
        self.announce(known);
        result.inspect_err(|error| self.fail(error))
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

    /// Runs the step, records its metrics, and applies the rules of the diagnosis to it.
    fn take_step(
        &mut self,
        paths: &dyn Fn() -> Paths,
        optimizer: &mut Optimizer,
        work: &mut Work,
    ) -> Result<Step> {
        self.flush()?;
        let whole = "the closure must hold the whole step: each backward pass, and then the step";
        require!(optimizer.is_idle(), "step", "{whole}");
        require!(
            self.outcome.folder.is_some() || !self.tensorboard,
            "step",
            "a run needs a folder to write TensorBoard's event files; call Run::in_folder"
        );
        optimizer.check()?;
        optimizer.apply_recipe()?;
        if self.outcome.precision != Some(optimizer.recipe()) {
            self.describe_step(&paths(), optimizer)?;
        }
        let number = self.outcome.steps + 1;
        let context = &Context::current();
        let pool = optimizer.device()?.pool()?;
        let is_watched = self.watch > 0 && (number - 1).is_multiple_of(self.watch);
        let start = Instant::now();
        let earlier_wait = Wait::Data.take();
        pool.take_recent_peak();

        // The FP32 replay comes first, because the real step changes the weights.
        let exact =
            is_watched.then(|| Replay { optimizer, context, work }.run(None, &[])).transpose()?;
        optimizer.start_report(match self.watch {
            _ if self.examination.as_ref().is_some_and(|x| x.needs_updates(number)) => {
                StatsLevel::Detail
            }
            0 => StatsLevel::Off,
            _ if is_watched => StatsLevel::Detail,
            _ => StatsLevel::Totals,
        });
        let (step, collector) = if is_watched {
            observe(|| work(optimizer))
        } else {
            (work(optimizer), Collector::default())
        };
        self.outcome.simulated |= optimizer.emulates();
        let report = optimizer.take_report();
        let updates = &report.updates.unwrap_or_default();
        let step = step.inspect_err(|_| optimizer.drop_gradients())?;
        require!(optimizer.is_idle(), "step", "{whole}");
        let cost = if is_watched { &mut self.watched_cost } else { &mut self.plain_cost };
        cost.step_ms.record(number, milliseconds(start.elapsed()));
        cost.peak_bytes = pool.take_recent_peak().max(cost.peak_bytes);

        let health = optimizer.check();
        self.diagnosis.step = number;
        self.outcome.steps = number;
        self.outcome.precision = Some(optimizer.recipe());
        self.outcome.skipped_steps += u64::from(step.skipped);
        let step_ms = milliseconds(start.elapsed() + earlier_wait);
        let data_ms = milliseconds(earlier_wait + Wait::Data.take());
        self.diagnosis.check_data_wait(data_ms, step_ms);
        self.record("loss", step.loss);
        self.record("grad_norm", step.grad_norm);
        self.record("lr", step.lr);
        self.record("loss_scale", step.loss_scale);
        self.record("skipped", step.skipped.into());
        self.record("step_ms", step_ms);
        self.record("data_ms", data_ms);
        if let Some(comm) = report.comm {
            // The slowest rank waits for no other, so its wait is communication alone.
            let (_, comm_ms, wait_ms) = slowest(&comm.blocked);
            self.record("comm_ms", comm_ms + comm.after);
            self.record("wait_ms", wait_ms);
            self.diagnosis.check_ranks(&comm, step_ms);
        }

        self.diagnosis.check_finite(
            &step,
            health.is_err(),
            Replay { optimizer, context, work },
            paths,
        )?;
        self.diagnosis.check_autocast(optimizer);
        self.diagnosis.check_loss(step.loss);
        if self.watch > 0 && !step.skipped {
            self.diagnosis.check_updates(&mut self.movements, updates, paths);
        }
        if let Some((_, exact)) = exact {
            let watched =
                WatchedStep { number, step: &step, paths: paths(), collector, updates, exact };
            let watched = Context::internal().enter(|| watched.read(&mut self.movements))?;
            // The report draws the latest watched step, until one has led to a finding.
            if self.findings().is_empty() || self.outcome.tensors.is_empty() {
                self.outcome.tensors = from_json(to_json(&watched.readings)?)?;
            }
            let paths = &paths();
            let mut rank = || {
                let replay = Replay { optimizer, context, work: &mut *work };
                ErrorMeter::new(replay, paths, step.loss_scale).ok()??.rank().ok()
            };
            let recipe = optimizer.recipe();
            with_ranking(optimizer, &mut rank, |rank| {
                self.diagnosis.check_readings(&step, recipe, &watched, paths, rank);
            })?;
            self.record_readings(number, watched)?;
        }
        if let Some(examination) = &mut self.examination {
            examination.after_step(&step, updates, Replay { optimizer, context, work }, paths)?;
        }
        self.has_given_up = matches!(health, Err(Error::Diverged(_)));
        if self.has_given_up
            && let Some(reason) = self.divergence()
        {
            self.diverge(&reason);
        }
        Ok(step)
    }

    fn record_readings(&mut self, number: u64, watched: StepReadings) -> Result<()> {
        self.outcome.heatmap.add(number, &watched);
        watched.metrics.iter().for_each(|(name, value)| self.outcome.record(name, number, *value));
        self.readings = watched.readings;
        let Some(files) = &mut self.files else { return Ok(()) };
        if self.tensorboard {
            files.events()?.scalars(number, &watched.metrics)?;
            files.events()?.histograms(number, &self.readings)?;
        }
        files.append(NUMERICS_LOG, &self.readings)
    }

    /// Records a metric of the latest step, in its curve and in the line that is still to be
    /// written.
    fn record(&mut self, name: &str, value: f64) {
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
