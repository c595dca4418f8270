//! Running one experiment under several settings and seeds.

use std::collections::HashSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Instant;

use super::files::{self, REPORT};
use super::finding::printable;
use super::run::say;
use super::{Comparison, Outcome, Run, finished};
use crate::{Error, Precision, Result, ranks};

pub(super) const PRECISION: &str = "precision";
const MOST_RUNS: usize = 10_000;

/// A [`Sweep`] over recipes, whose key is `precision`.
pub fn compare(precisions: impl IntoIterator<Item = Precision>) -> Sweep {
    Sweep::new("Precisions compared").set(PRECISION, precisions)
}

/// One run for each combination of some settings, and for each seed. Each starts from its
/// [`seed`](crate::seed), and one that fails is a result like any other.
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
    /// The random stream has been started from it.
    pub seed: u64,
    /// The run's own, if the sweep has one.
    pub folder: Option<PathBuf>,
}

impl Trial {
    /// The value of a key.
    pub fn get<T: FromStr<Err: Display>>(&self, key: &str) -> Result<T> {
        let found = self.settings.iter().find(|(known, _)| known == key);
        let (_, value) =
            found.ok_or_else(|| Error::Setting(format!("the sweep has no key {key:?}")))?;
        value.parse().map_err(|error| Error::Setting(format!("{key} is {value:?}: {error}")))
    }

    /// The value of the key `precision`.
    pub fn precision(&self) -> Result<Precision> {
        self.get(PRECISION)
    }
}

/// What a combination is called: its recipe alone, or each `key=value`.
pub(super) fn label(settings: &[(String, String)]) -> String {
    match settings {
        [] => "run".into(),
        [(key, value)] if key == PRECISION => value.clone(),
        _ => {
            let pairs = settings.iter().map(|(key, value)| format!("{key}={value}"));
            pairs.collect::<Vec<_>>().join(",")
        }
    }
}

/// A label as the name of one folder, on any system, that is none of those `taken`.
fn folder_name(label: &str, taken: &mut HashSet<String>) -> String {
    let safe = |c: char| if c.is_ascii_alphanumeric() || "=,+-.".contains(c) { c } else { '_' };
    let stem: String = label.chars().map(safe).take(120).collect();
    let stem = stem.trim_end_matches('.');
    let mut names = (1..).map(|n| if n == 1 { stem.to_owned() } else { format!("{stem}~{n}") });
    names.find(|name| taken.insert(name.to_lowercase())).unwrap_or_default()
}

impl Sweep {
    /// With no keys yet, and the seed 1.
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

    /// Adds a key with its values. Runs are measured against the one whose `precision` is `fp32` and
    /// whose other values are theirs.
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

    /// As [`Run::watch`].
    pub fn watch(self, every: u64) -> Self {
        Self { watch: every, ..self }
    }

    /// Prints no warnings, and no line as each run begins.
    pub fn quiet(self) -> Self {
        Self { quiet: true, ..self }
    }

    /// As [`Run::tensorboard`].
    pub fn tensorboard(self) -> Self {
        Self { tensorboard: true, ..self }
    }

    /// Writes `report.html` in `folder`, and gives each run a folder in it, such as `bf16`,
    /// `lr=0.1,precision=bf16` or, with several seeds, `bf16/seed-2`.
    pub fn in_folder(self, folder: impl AsRef<Path>) -> Self {
        Self { folder: Some(folder.as_ref().into()), ..self }
    }

    /// The same in a folder that may hold an earlier try at this sweep. Runs that finished or diverged
    /// there stay as they are. The others get a [`Run`] that is [resuming](Run::resuming_in) in its folder.
    pub fn resuming_in(self, folder: impl AsRef<Path>) -> Self {
        Self { resumes: true, ..self.in_folder(folder) }
    }

    fn check(&self) -> Result<()> {
        let seeds = ("seed".to_owned(), self.seeds.iter().map(u64::to_string).collect());
        let (mut keys, mut count) = (HashSet::new(), 1usize);
        for (key, values) in self.keys.iter().chain([&seeds]) {
            let mut seen = HashSet::new();
            let twice = values.iter().find(|&value| !seen.insert(value));
            count = count.saturating_mul(values.len());
            let reason = match twice {
                _ if !keys.insert(key) => format!("the key {key:?} is set twice"),
                Some(value) => format!("{key} has the value {value:?} twice"),
                None if values.is_empty() => format!("{key} has no values"),
                None if count > MOST_RUNS => format!("a sweep has at most {MOST_RUNS} runs"),
                None => continue,
            };
            return Err(Error::Setting(reason));
        }
        Ok(())
    }

    /// Each choice of one value for every key.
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

    /// The runs, with the last key changing faster than the first and the seed fastest. It fails
    /// if there are none or over 10,000, if anything is given twice, or if a folder holds a run.
    pub fn trials(&self) -> Result<Vec<Trial>> {
        self.check()?;
        let (mut trials, mut taken) = (Vec::new(), HashSet::from([String::new(), REPORT.into()]));
        let require_free = |folder: &Option<PathBuf>| {
            folder.as_deref().filter(|_| !self.resumes).map_or(Ok(()), files::require_free)
        };
        require_free(&self.folder)?;
        for settings in self.combinations() {
            let inside = |all: &PathBuf| all.join(folder_name(&label(&settings), &mut taken));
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

    /// Calls `train` for each of the [trials](Sweep::trials). It builds its model, and takes its steps
    /// through the [`Run`]. An error that it returns is recorded, and the sweep goes on. The report is
    /// written as runs finish, so a sweep that is killed leaves one too.
    pub fn run<E: Display>(
        &self,
        mut train: impl FnMut(&Trial, &mut Run) -> Result<(), E>,
    ) -> Result<Comparison> {
        let (trials, mut outcomes) = (self.trials()?, Vec::new());
        let mut report_due = Instant::now();
        for (i, trial) in trials.iter().enumerate() {
            let seed =
                if self.seeds.len() > 1 { format!(", seed {}", trial.seed) } else { "".into() };
            let name = label(&trial.settings) + &seed;
            let earlier = self.earlier(trial, &name)?;
            if !self.quiet {
                let note = if earlier.is_some() { " (finished earlier)" } else { "" };
                say(format!("Run {} of {}: {}{note}", i + 1, trials.len(), printable(&name)));
            }
            if let Some(outcome) = earlier {
                outcomes.push(outcome);
                continue;
            }
            let train = |run: &mut Run| train(trial, run).map_err(|error| format!("{error:#}"));
            let Some(outcome) = self.run_one(trial, name, train)? else { break };
            outcomes.push(outcome);
            if self.folder.is_some() && Instant::now() >= report_due {
                let start = Instant::now();
                self.report(&trials, outcomes.clone())?;
                // So reports take a tenth of the time at most.
                report_due = start + 10 * start.elapsed();
            }
        }
        self.report(&trials, outcomes)
    }

    /// The outcome of a trial that an earlier try has finished.
    fn earlier(&self, trial: &Trial, name: &str) -> Result<Option<Outcome>> {
        let Some(folder) = trial.folder.as_ref().filter(|_| self.resumes) else { return Ok(None) };
        let own = (ranks::rank() == 0).then(|| finished::read(folder, name)).flatten();
        // The other ranks have no files, and take the figures that the table needs from rank 0.
        let figures = own.as_ref().map(|x| (x.steps, x.loss, x.error.clone()));
        let Some((steps, loss, error)) = ranks::gather(&figures)?.swap_remove(0) else {
            return Ok(None);
        };
        Ok(own.or(Some(Outcome { name: name.into(), steps, loss, error, ..Outcome::default() })))
    }

    /// Gives no outcome if the run was [stopped](Run::stop).
    fn run_one(
        &self,
        trial: &Trial,
        name: String,
        train: impl FnOnce(&mut Run) -> Result<(), String>,
    ) -> Result<Option<Outcome>> {
        let mut run = Run::new(name).watch(self.watch);
        if self.quiet {
            run.on_finding(|_| ());
        }
        run = if self.tensorboard { run.tensorboard() } else { run };
        if let Some(folder) = &trial.folder {
            run = if self.resumes { run.resuming_in(folder) } else { run.in_folder(folder) }?;
        }
        crate::seed(trial.seed);
        let failure = train(&mut run).err();
        // A failure of one rank alone leaves the ranks out of step, and then no more trials can run.
        let all = ranks::gather(&(failure.clone(), run.is_stopped));
        let all = all.map_err(|error| failure.map_or(error, |own| Error::op("sweep", own)))?;
        all.iter().filter_map(|(failure, _)| failure.as_ref()).for_each(|x| run.fail(x));
        let has_diverged = run.has_diverged;
        let outcome = run.finish()?;
        if all.iter().any(|&(_, is_stopped)| is_stopped) {
            return Ok(None);
        }
        // Any other failure, such as a full disk, may not come again.
        let is_final = outcome.steps > 0 && (outcome.error.is_none() || has_diverged);
        if let Some(folder) = trial.folder.as_ref().filter(|_| is_final) {
            finished::save(&outcome, folder)?;
        }
        Ok(Some(outcome))
    }

    /// Compares the first of the `trials`, which have these outcomes.
    fn report(&self, trials: &[Trial], outcomes: Vec<Outcome>) -> Result<Comparison> {
        let comparison = Comparison::new(&self.title, &self.seeds, &self.shown, trials, outcomes);
        self.folder.iter().try_for_each(|folder| comparison.write_report(folder.join(REPORT)))?;
        Ok(comparison)
    }
}
