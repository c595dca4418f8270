//! Running one experiment under several settings and seeds.

pub mod comparison;
mod join;
pub mod pairing;
mod stored;

use std::collections::HashSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Instant;

use super::run::files::{self, REPORT};
use super::run::finished;
use super::wording::{file_name, printable, say};
use super::{Comparison, Outcome, Run};
use crate::{Error, Precision, Result, ranks};

const PRECISION: &str = "precision";
const MANIFEST: &str = "sweep.json";
const MOST_RUNS: usize = 10_000;

/// Makes a [`Sweep`] that compares recipes. Its one key is `precision`, and you can add more.
///
/// ```
/// use halfstep::{Precision, lab};
///
/// let trials = lab::compare([Precision::FP32, Precision::BF16]).seeds(1..=3).trials()?;
/// assert_eq!(trials.len(), 6);
/// assert_eq!(trials[3].precision()?, Precision::BF16);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn compare(precisions: impl IntoIterator<Item = Precision>) -> Sweep {
    Sweep::new("Precisions compared").set(PRECISION, precisions)
}

/// An experiment with one run for each combination of some settings and for each seed.
///
/// Each run starts from its own [`seed`](crate::seed). A run that fails is a result like any other,
/// and does not end the sweep.
///
/// ```
/// use halfstep::nn::{Layer, Linear, Module};
/// use halfstep::optim::{Optimizer, Sgd};
/// use halfstep::{Device, Precision, Tensor, lab, ops};
///
/// let sweep = lab::compare([Precision::FP32, Precision::FP8]).set("lr", [0.01, 0.1]).seeds(1..=3);
/// let table = sweep.run(|trial, run| {
///     let model = Linear::new(4, 4, Device::Cpu)?;
///     let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(trial.get("lr")?))
///         .precision(trial.precision()?);
///     for _ in 0..20 {
///         let x = Tensor::randn(&[16, 4], Device::Cpu)?;
///         run.step(&model, &mut optimizer, |optimizer| {
///             let loss = optimizer.autocast(|| ops::mse_loss(&model.forward(&x)?, &x))?;
///             optimizer.backward(&loss)?;
///             optimizer.step()
///         })?;
///     }
///     Ok::<_, halfstep::Error>(())
/// })?;
/// println!("{table}");
/// assert!(table.variants[3].from_fp32.unwrap().abs() < 0.05);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Sweep {
    title: String,
    keys: Vec<(String, Vec<String>)>,
    seeds: Vec<u64>,
    shown: Vec<String>,
    watch: u64,
    quiet: bool,
    tensorboard: bool,
    resumes: bool,
    folder: Option<PathBuf>,
}

/// The settings of one run of a [`Sweep`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trial {
    /// Each key with its value.
    pub settings: Vec<(String, String)>,
    /// The seed, from which the random stream has already been started.
    pub seed: u64,
    /// The run's own folder, if the sweep has a folder.
    pub folder: Option<PathBuf>,
}

impl Trial {
    /// Parses the value of a key.
    pub fn get<T: FromStr<Err: Display>>(&self, key: &str) -> Result<T> {
        let found = self.settings.iter().find(|(known, _)| known == key);
        let (_, value) =
            found.ok_or_else(|| Error::Setting(format!("the sweep has no key {key:?}")))?;
        value.parse().map_err(|error| {
            Error::Setting(format!("the key {key:?} has the value {value:?}: {error}"))
        })
    }

    /// Parses the value of the key `precision`.
    pub fn precision(&self) -> Result<Precision> {
        self.get(PRECISION)
    }
}

/// Names a combination by its recipe if that is its only key, or else by each `key=value`.
fn label(settings: &[(String, String)]) -> String {
    match settings {
        [] => "run".into(),
        [(key, value)] if key == PRECISION => value.clone(),
        _ => {
            let pairs = settings.iter().map(|(key, value)| format!("{key}={value}"));
            pairs.collect::<Vec<_>>().join(",")
        }
    }
}

impl Sweep {
    /// Makes a sweep that has no keys yet, and only the seed 1.
    pub fn new(title: impl Into<String>) -> Self {
        Self {
            title: title.into(),
            keys: Vec::new(),
            seeds: vec![1],
            shown: Vec::new(),
            watch: 0,
            quiet: false,
            tensorboard: false,
            resumes: false,
            folder: None,
        }
    }

    /// Adds a key with its values. Each run is compared with the run that has the same settings
    /// except that its `precision` is `fp32`.
    pub fn set(mut self, key: impl Into<String>, values: impl IntoIterator<Item: Display>) -> Self {
        let values = values.into_iter().take(MOST_RUNS + 1).map(|value| value.to_string());
        self.keys.push((key.into(), values.collect()));
        self
    }

    /// Runs each combination from each of these seeds.
    pub fn seeds(self, seeds: impl IntoIterator<Item = u64>) -> Self {
        Self { seeds: seeds.into_iter().take(MOST_RUNS + 1).collect(), ..self }
    }

    /// Adds a column with the last value of a [metric](super::Outcome::curve).
    pub fn show(mut self, metric: impl Into<String>) -> Self {
        self.shown.push(metric.into());
        self
    }

    /// Makes each run [watch](Run::watch) one step in `every`.
    pub fn watch(self, every: u64) -> Self {
        Self { watch: every, ..self }
    }

    /// Stops the sweep from printing warnings, and from printing a line as each run begins.
    pub fn quiet(self) -> Self {
        Self { quiet: true, ..self }
    }

    /// Makes each run write [event files](Run::tensorboard) for TensorBoard.
    pub fn tensorboard(self) -> Self {
        Self { tensorboard: true, ..self }
    }

    /// Writes `report.html` and `sweep.json` in `folder`, and gives each run a folder in it, such as
    /// `bf16`, `lr=0.1,precision=bf16` or, with several seeds, `bf16/seed-2`.
    pub fn in_folder(self, folder: impl AsRef<Path>) -> Self {
        Self { folder: Some(folder.as_ref().into()), ..self }
    }

    /// Writes the sweep's files in a `folder` that may hold an earlier attempt at it. Runs that
    /// finished or diverged there are not repeated. Each other trial gets a [`Run`] that is
    /// [resuming](Run::resuming_in) in its folder.
    pub fn resuming_in(self, folder: impl AsRef<Path>) -> Self {
        Self { resumes: true, ..self.in_folder(folder) }
    }

    fn check(&self) -> Result<()> {
        let seeds = ("seed".to_owned(), self.seeds.iter().map(u64::to_string).collect());
        let mut keys = HashSet::new();
        let mut count = 1usize;
        for (key, values) in self.keys.iter().chain([&seeds]) {
            let mut seen = HashSet::new();
            let twice = values.iter().find(|&value| !seen.insert(value));
            count = count.saturating_mul(values.len());
            let reason = match twice {
                _ if !keys.insert(key) => format!("the key {key:?} is set twice"),
                Some(value) => format!("the key {key:?} has the value {value:?} twice"),
                None if values.is_empty() => format!("the key {key:?} has no values"),
                None if count > MOST_RUNS => format!("a sweep has at most {MOST_RUNS} runs"),
                None => continue,
            };
            return Err(Error::Setting(reason));
        }
        Ok(())
    }

    /// Returns every way to choose one value for each key.
    fn combinations(&self) -> Vec<Vec<(String, String)>> {
        let mut all = vec![Vec::new()];
        for (key, values) in &self.keys {
            for first in std::mem::take(&mut all) {
                let with = |value: &String| [&first[..], &[(key.clone(), value.clone())]].concat();
                all.extend(values.iter().map(with));
            }
        }
        all
    }

    /// Lists the runs. The seed changes fastest, then the last key, and the first key slowest.
    ///
    /// It fails if there are no runs or more than 10,000, if a key, a value or a seed is given
    /// twice, or if a folder already holds a run.
    pub fn trials(&self) -> Result<Vec<Trial>> {
        self.check()?;
        let mut trials = Vec::new();
        let mut taken = HashSet::from([String::new(), REPORT.into(), MANIFEST.into()]);
        let require_free = |folder: &Option<PathBuf>| {
            folder.as_deref().filter(|_| !self.resumes).map_or(Ok(()), files::require_free)
        };
        require_free(&self.folder)?;
        if let Some(folder) = self.folder.as_ref().filter(|_| !self.resumes && ranks::rank() == 0)
            && folder.join(MANIFEST).symlink_metadata().is_ok()
        {
            return Err(Error::file(folder, format!("it already holds a sweep ({MANIFEST})")));
        }
        for settings in self.combinations() {
            let inside = |all: &PathBuf| all.join(file_name(&label(&settings), &mut taken));
            let own = self.folder.as_ref().map(inside);
            for &seed in &self.seeds {
                let several = own.as_ref().filter(|_| self.seeds.len() > 1);
                let folder = several.map(|own| own.join(format!("seed-{seed}"))).or(own.clone());
                require_free(&folder)?;
                trials.push(Trial { settings: settings.clone(), seed, folder });
            }
        }
        Ok(trials)
    }

    /// Calls `train` for each of the [trials](Sweep::trials), and compares their outcomes.
    ///
    /// `train` builds a model and takes its steps through the [`Run`]. If it returns an error, that
    /// is recorded and the sweep goes on. The report is rewritten as runs finish, so a sweep that
    /// is killed leaves one too.
    pub fn run<E: Display>(
        &self,
        mut train: impl FnMut(&Trial, &mut Run) -> Result<(), E>,
    ) -> Result<Comparison> {
        let trials = self.trials()?;
        let mut outcomes = Vec::new();
        let mut report_due = Instant::now();
        for (i, trial) in trials.iter().enumerate() {
            let name = self.name(trial);
            let earlier = self.earlier(trial)?;
            if !self.quiet {
                let note = if earlier.is_some() { " (finished earlier)" } else { "" };
                say(format!("Run {} of {}: {}{note}", i + 1, trials.len(), printable(&name)));
            }
            if let Some(outcome) = earlier {
                outcomes.push(self.named(trial, outcome));
                continue;
            }

            let Some(outcome) = self.run_one(trial, name, &mut train)? else { break };
            outcomes.push(outcome);
            if self.folder.is_some() && Instant::now() >= report_due {
                let start = Instant::now();
                self.report(&trials, &outcomes)?;
                // This delay keeps reports to a tenth of the sweep's time at most.
                report_due = start + 10 * start.elapsed();
            }
        }
        self.report(&trials, &outcomes)
    }

    fn name(&self, trial: &Trial) -> String {
        let seed = if self.seeds.len() > 1 { format!(", seed {}", trial.seed) } else { "".into() };
        label(&trial.settings) + &seed
    }

    /// Gives a stored outcome its trial's name, and the settings that an older release left out.
    fn named(&self, trial: &Trial, mut outcome: Outcome) -> Outcome {
        trial.settings.iter().for_each(|(key, value)| outcome.setup.fill(key, &**value));
        outcome.setup.fill("seed", trial.seed);
        Outcome { name: self.name(trial), ..outcome }
    }

    /// Returns the outcome of a trial, if an earlier attempt at the sweep has finished it.
    fn earlier(&self, trial: &Trial) -> Result<Option<Outcome>> {
        let Some(folder) = trial.folder.as_ref().filter(|_| self.resumes) else { return Ok(None) };
        let own = (ranks::rank() == 0).then(|| finished::read_if_final(folder)).flatten();
        // The other ranks have no files, and take the figures that the table needs from rank 0.
        let figures = own.as_ref().map(|x| (x.steps, x.loss, x.error.clone()));
        let Some((steps, loss, error)) = ranks::gather(&figures)?.swap_remove(0) else {
            return Ok(None);
        };
        Ok(own.or(Some(Outcome { steps, loss, error, ..Outcome::default() })))
    }

    /// Runs one trial. It returns `None` if the run was [stopped](Run::stop).
    fn run_one<E: Display>(
        &self,
        trial: &Trial,
        name: String,
        train: impl FnOnce(&Trial, &mut Run) -> Result<(), E>,
    ) -> Result<Option<Outcome>> {
        let mut run = Run::new(name).watch(self.watch);
        if self.quiet {
            run.on_finding(|_| ());
        }
        if self.tensorboard {
            run = run.tensorboard();
        }
        if let Some(folder) = &trial.folder {
            run = if self.resumes { run.resuming_in(folder) } else { run.in_folder(folder) }?;
        }
        for (key, value) in &trial.settings {
            run.describe(key, value)?;
        }
        run.describe("seed", trial.seed)?;
        crate::seed(trial.seed);
        let failure = train(trial, &mut run).err().map(|error| format!("{error:#}"));
        // If one rank fails alone, the ranks are out of step, and no more trials can run.
        let all = ranks::gather(&(failure.clone(), run.is_stopped));
        let all = all.map_err(|error| failure.map_or(error, |own| Error::op("sweep", own)));
        let all = all.inspect_err(|error| run.fail(error))?;
        all.iter().filter_map(|(failure, _)| failure.as_ref()).for_each(|x| run.fail(x));
        let is_stopped = all.iter().any(|&(_, is_stopped)| is_stopped);
        if is_stopped {
            run.stop();
        }
        run.finish().map(|outcome| Some(outcome).filter(|_| !is_stopped))
    }

    /// Compares the runs that have finished so far, and writes the report if there is a folder.
    fn report(&self, trials: &[Trial], outcomes: &[Outcome]) -> Result<Comparison> {
        let comparison = Comparison::of_sweep(self, trials, outcomes);
        if let Some(folder) = &self.folder {
            comparison.write_report(folder.join(REPORT))?;
            self.save(folder, outcomes, trials.len())?;
        }
        Ok(comparison)
    }
}
