//! A training run under observation.

use std::fmt::Display;
use std::io::Write;
use std::path::Path;
use std::time::Instant;

use serde_json::{Map, Value};

use super::collector::Collector;
use super::curve::Curve;
use super::diagnosis::Diagnosis;
use super::files::{Files, REPORT};
use super::paths::Paths;
use super::replay::{Replay, Work};
use super::straggler::slowest;
use super::watcher::{StepReadings, Watcher};
use super::{Fault, Finding, Outcome, Reading};
use crate::base::error::require;
use crate::device::is_dry;
use crate::nn::Module;
use crate::optim::{Optimizer, StatsLevel, Step};
use crate::tensor::Context;
use crate::tensor::observer::{Wait, observe};
use crate::{Error, Result, disk};

/// Follows the steps of your loop. It records their metrics, watches what rounding does, finds where
/// a value first was not finite, warns on stderr, and writes `report.html`. It changes no bit of
/// the training. Among [ranks](crate::ranks) each has one, and only rank 0's writes or warns.
///
/// ```
/// use halfstep::lab::{Fault, Run};
/// use halfstep::nn::{Layer, Linear, Module};
/// use halfstep::optim::{Optimizer, Sgd};
/// use halfstep::{Device, Precision, Tensor, ops};
///
/// let (model, x) = (Linear::new(8, 8, Device::Cpu)?, Tensor::randn(&[64, 8], Device::Cpu)?);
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
    watch: u64,
    listener: Option<Box<Listener>>,
    tensorboard: bool,
    pub(super) files: Option<Files>,
    pub(super) watcher: Watcher,
    pub(super) diagnosis: Diagnosis,
    pub(super) outcome: Outcome,
    /// Of the latest watched step.
    readings: Vec<Reading>,
    /// The metrics of the latest step that are not written yet.
    pub(super) line: Vec<(String, f64)>,
    /// The milliseconds and the peak bytes of the plain steps, and of the watched ones.
    costs: [(Curve, usize); 2],
    /// Whether the optimizer has skipped too many steps in a row to go on.
    pub(super) has_given_up: bool,
    pub(super) has_diverged: bool,
    /// The loss of the last weights, as the verdict measured it.
    pub(super) closing: Option<f64>,
    pub(super) is_stopped: bool,
    /// Whether it was made in a dry run.
    is_dry: bool,
}

debug_with!([] Run, watch, tensorboard);

type Listener = dyn FnMut(&Finding) + Send;

/// Writes a line to stderr, which may be closed. Only rank 0 does, and no dry run.
pub(super) fn say(line: impl Display) {
    if disk::is_writable() {
        _ = writeln!(std::io::stderr(), "{line}");
    }
}

pub(super) fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let middle = values.len().checked_sub(1)?;
    Some(f64::midpoint(values[middle / 2], values[values.len() / 2]))
}

impl Run {
    /// A run that watches nothing and writes no files.
    pub fn new(name: impl Into<String>) -> Self {
        Wait::Data.take();
        let mut run = Self::default();
        (run.outcome.name, run.is_dry) = (name.into(), is_dry());
        run
    }

    /// Takes [readings](Reading) at steps 1, `every` + 1, …, each of which costs about three more
    /// steps, and follows lost updates in all of them. 0 is never.
    pub fn watch(mut self, every: u64) -> Self {
        self.watch = every;
        self
    }

    /// Writes `metrics.jsonl`, `numerics.jsonl` and at the end `report.html` in `folder`, which must
    /// not hold an earlier run. [`new_folder`](super::new_folder) makes one.
    pub fn in_folder(self, folder: impl AsRef<Path>) -> Result<Self> {
        self.open(folder.as_ref(), false)
    }

    /// The same in a folder that may hold this run's earlier steps. Give the run to
    /// [`Checkpoints::resume`](crate::checkpoint::Checkpoints::resume): at its next step, the lines after the
    /// checkpoint are dropped, or all of them if there was none.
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

    /// Also writes event files, in `tensorboard/` of its folder.
    pub fn tensorboard(mut self) -> Self {
        self.tensorboard = true;
        self
    }

    /// Does not look for a kind of fault, such as a rising loss in a GAN.
    pub fn ignore(&mut self, fault: Fault) {
        self.diagnosis.ignored.push(fault);
    }

    /// Calls `listener` with each new finding, in place of the warning on stderr.
    pub fn on_finding(&mut self, listener: impl FnMut(&Finding) + Send + 'static) {
        self.listener = Some(Box::new(listener));
    }

    /// Those so far, in the order in which they were found.
    pub fn findings(&self) -> &[Finding] {
        &self.diagnosis.findings
    }

    /// Those of the latest watched step.
    pub fn readings(&self) -> &[Reading] {
        &self.readings
    }

    /// Runs `work`, which is one whole step: its passes, and one [`Optimizer::step`] of the optimizer
    /// that it is given. `model` names the modules.
    ///
    /// To replay a step, `work` is called again with a stand-in for the optimizer, from the same place
    /// in the random stream, and without moving any buffer. So fetch the batch before it, and let it
    /// change nothing else.
    pub fn step(
        &mut self,
        model: &(impl Module + ?Sized),
        optimizer: &mut Optimizer,
        mut work: impl FnMut(&mut Optimizer) -> Result<Step>,
    ) -> Result<Step> {
        let paths = &|| Paths::of(model);
        if self.is_outside_dry_run() {
            return Self::new("").watch(self.watch.min(1)).observe(paths, optimizer, &mut work);
        }
        Self::reopen(&mut self.diagnosis.findings);
        self.closing = None;
        let known = self.findings().len();
        let result = self.observe(paths, optimizer, &mut work);
        self.tell(known);
        result.inspect_err(|error| self.fail(error))
    }

    /// Whether a dry run is using this run, which is a real one and so must stay as it is.
    pub(super) fn is_outside_dry_run(&self) -> bool {
        is_dry() && !self.is_dry
    }

    /// Warns of the findings after the first `known`.
    pub(super) fn tell(&mut self, known: usize) {
        for finding in &self.diagnosis.findings[known..] {
            match &mut self.listener {
                Some(listener) => listener(finding),
                None => say(format!("warning: {finding}")),
            }
        }
    }

    fn observe(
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
            "event files need a run with a folder"
        );
        optimizer.check()?;
        optimizer.adopt()?;
        let number = self.outcome.steps + 1;
        let context = &Context::current();
        let pool = optimizer.device()?.pool()?;
        let watched = self.watch > 0 && (number - 1).is_multiple_of(self.watch);
        let (start, before) = (Instant::now(), Wait::Data.take());
        pool.take_recent_peak();
        let exact =
            watched.then(|| Replay { optimizer, context, work }.run(None, &[])).transpose()?;
        optimizer.start_report(match self.watch {
            0 => StatsLevel::Off,
            _ if watched => StatsLevel::Detail,
            _ => StatsLevel::Totals,
        });
        let (step, watch) = if watched {
            observe(|| work(optimizer))
        } else {
            (work(optimizer), Collector::default())
        };
        let report = optimizer.take_report();
        let accounts = report.updates.unwrap_or_default();
        let step = step.inspect_err(|_| optimizer.drop_gradients())?;
        require!(optimizer.is_idle(), "step", "{whole}");
        let (times, peak) = &mut self.costs[usize::from(watched)];
        times.record(number, start.elapsed().as_secs_f64() * 1e3);
        *peak = pool.take_recent_peak().max(*peak);

        let (recipe, health) = (optimizer.recipe(), optimizer.check());
        (self.outcome.steps, self.outcome.precision) = (number, Some(recipe));
        self.outcome.skipped_steps += u64::from(step.skipped);
        let Step { loss, grad_norm, lr, loss_scale, skipped } = step;
        let [step_ms, data_ms] =
            [start.elapsed() + before, before + Wait::Data.take()].map(|x| x.as_secs_f64() * 1e3);
        self.diagnosis.of_wait(number, data_ms, step_ms);
        self.note("loss", loss);
        self.note("grad_norm", grad_norm);
        self.note("lr", lr);
        self.note("loss_scale", loss_scale);
        self.note("skipped", skipped.into());
        self.note("step_ms", step_ms);
        self.note("data_ms", data_ms);
        if let Some(meeting) = report.comm {
            let (_, communication, waited) = slowest(&meeting.blocked);
            self.note("comm_ms", communication + meeting.after);
            self.note("wait_ms", waited);
            self.diagnosis.of_ranks(number, &meeting, step_ms);
        }
        if let Some(fault) = self.diagnosis.suspects(&step, recipe, health.is_err()) {
            let paths = &paths();
            let autopsy = Replay { optimizer, context, work }.autopsy(loss_scale, paths);
            self.diagnosis.of_replay((fault, number, &step), (optimizer, paths), autopsy)?;
        }
        self.diagnosis.of_precision(number, optimizer);
        self.diagnosis.of_loss(number, loss);
        if self.watch > 0 && !skipped {
            self.watcher.add(&accounts);
            self.diagnosis.of_update(number, (&mut self.watcher, &accounts), paths);
        }
        if let Some((_, exact)) = exact {
            let read = || self.watcher.read((number, &step), &paths(), &watch, [&accounts, &exact]);
            let sight = Context::internal().enter(read)?;
            let is_first = self.findings().is_empty() || self.outcome.readings.is_empty();
            self.diagnosis.of_sight((number, &step), recipe, &sight);
            self.keep(number, sight, is_first)?;
        }
        self.has_given_up = matches!(health, Err(Error::Diverged(_)));
        if let Some(reason) = self.has_given_up.then(|| self.divergence()).flatten() {
            self.diverge(&reason);
        }
        Ok(step)
    }

    /// The report draws the readings of the latest watched step, until one has led to a finding.
    fn keep(&mut self, number: u64, sight: StepReadings, shown: bool) -> Result<()> {
        self.outcome.map.add(number, &sight);
        sight.gauges.iter().for_each(|(name, value)| self.outcome.record(name, number, *value));
        if shown {
            self.outcome.readings.clone_from(&sight.readings);
        }
        self.readings = sight.readings;
        let Some(files) = &mut self.files else { return Ok(()) };
        if self.tensorboard {
            files.events()?.scalars(number, sight.gauges.into_iter())?;
            files.events()?.histograms(number, &self.readings)?;
        }
        files.numerics(&self.readings)
    }

    fn note(&mut self, name: &str, value: f64) {
        self.outcome.record(name, self.outcome.steps, value);
        self.line.retain(|(known, _)| known != name);
        self.line.push((name.into(), value));
    }

    /// Adds a metric of your own to the latest step, which before the first is step 0. The last
    /// `val_loss` is taken as the run's final loss.
    pub fn log(&mut self, name: &str, value: f64) -> Result<()> {
        require!(!["step", "skipped"].contains(&name), "log", "the name {name:?} is the run's own");
        if self.is_outside_dry_run() {
            return Ok(());
        }
        // Right after a resume, the checkpoint's step is the latest, and its line is written again.
        if let Some(files) = self.files.as_mut().filter(|_| self.line.is_empty()) {
            self.line = files.take_back_line(self.outcome.steps)?;
        }
        self.note(name, value);
        Ok(())
    }

    /// Writes the latest step's metrics now, and not as the next step begins.
    pub fn flush(&mut self) -> Result<()> {
        if self.is_outside_dry_run() {
            return Ok(());
        }
        let (line, step) = (std::mem::take(&mut self.line), self.outcome.steps);
        let Some(files) = self.files.as_mut().filter(|_| !line.is_empty()) else { return Ok(()) };
        if self.tensorboard {
            files.events()?.scalars(step, line.iter().map(|(name, value)| (&**name, *value)))?;
        }
        let entry = |(name, value): (String, f64)| match &*name {
            "skipped" => (name, Value::from(value != 0.0)),
            "tokens" if value == value as u64 as f64 => (name, Value::from(value as u64)),
            _ => (name, value.into()),
        };
        let line: Map<_, _> =
            [("step".into(), step.into())].into_iter().chain(line.into_iter().map(entry)).collect();
        files.metrics(&line)
    }

    /// Records why the run failed, unless it has failed already. [`Run::step`] does so for its own errors.
    pub fn fail(&mut self, error: impl Display) {
        if !self.is_outside_dry_run() {
            self.outcome.error.get_or_insert_with(|| format!("{error:#}"));
        }
    }

    /// Records that the run was cut short, as by a signal. Its end is then not judged. A
    /// [`Sweep`](super::Sweep) stops there, and takes this run up again when it is resumed.
    pub fn stop(&mut self) {
        self.is_stopped |= !self.is_outside_dry_run();
    }

    /// Ends the run, and writes its report if it has a folder and took a step. Dropping it does the
    /// same, but cannot tell you of an error.
    pub fn finish(mut self) -> Result<Outcome> {
        self.close().map(|()| std::mem::take(&mut self.outcome))
    }

    fn close(&mut self) -> Result<()> {
        let flushed = self.flush();
        if !self.is_stopped {
            let known = self.findings().len();
            self.conclude();
            self.tell(known);
        }
        let [plain, watched] = std::mem::take(&mut self.costs);
        let (times, peak) = if plain.0.spans.is_empty() { watched } else { plain };
        let outcome = &mut self.outcome;
        outcome.step_ms =
            median(times.spans.iter().map(|x| x.values[0]).collect()).unwrap_or_default();
        (outcome.peak_bytes, outcome.loss) = (peak, outcome.final_loss());
        outcome.findings = std::mem::take(&mut self.diagnosis.findings);
        outcome.findings.sort_by_key(|finding| finding.fault);
        match self.files.take().filter(|_| disk::is_writable()) {
            Some(files)
                if files.is_untouched()
                    && (self.is_stopped || files.folder.join(REPORT).exists()) => {}
            Some(files) if outcome.curves.is_empty() => files.discard(),
            Some(files) => outcome.write_report(files.folder.join(REPORT))?,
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
