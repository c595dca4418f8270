//! `halfstep compare` and `halfstep sweep`: `train` under several settings.

use anyhow::{Context, Result, anyhow, ensure};
use halfstep::checkpoint::{Checkpoints, Signals};
use halfstep::lab::{Run, Sweep, Trial};
use halfstep::{Precision, ranks};
use serde_json::json;

use crate::folder::{self, Folder, REPORT};
use crate::train::{self, Plan, Previous};
use crate::{Command, Failure, streams};

/// The flags that are the same for all runs of a sweep.
const FIXED: [&str; 7] =
    ["resume", "checkpoint-every", "out", "watch", "tensorboard", "sample", "threads"];

#[derive(clap::Args)]
#[command(mut_args = train::hiding(&["sample"]))]
#[command(mut_arg("resume", |flag| flag.help("Go on with the sweep in --out. Its finished runs stay as they are")))]
pub struct Flags {
    /// The recipes to run [default for compare: fp32 and --precision, or else fp32,bf16,fp16]
    #[arg(long, value_name = "A,B,…", value_delimiter = ',', value_parser = recipe)]
    precisions: Vec<String>,
    /// A flag of train with the values to run, such as lr=1e-3,1e-2 or betas=0.9:0.95,0.9:0.99. It may repeat
    #[arg(long, value_name = "KEY=A,B,…")]
    set: Vec<String>,
    /// Runs of each setting, from --seed up
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    seeds: u16,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub train: train::Flags,
}

impl Flags {
    /// Returns the keys of the TOML file as flags, but leaves out `precision` if `--precisions` is
    /// given.
    pub fn words_in_file(&self) -> Result<Vec<String>> {
        let mut words = self.train.words_in_file()?;
        words.retain(|word| self.precisions.is_empty() || !word.starts_with("--precision="));
        Ok(words)
    }
}

/// Checks the name of a recipe. The name keeps its spelling, because it names the run's folder.
fn recipe(word: &str) -> halfstep::Result<String> {
    word.parse().map(|_: Precision| word.trim().to_lowercase())
}

pub fn compare(mut flags: Flags) -> Result<(), Failure> {
    if flags.precisions.is_empty() {
        let usual = flags.train.hardware.open()?.default_precision();
        let others =
            flags.train.precision.take().map_or(vec![usual, Precision::FP16], |one| vec![one]);
        flags.precisions =
            [Precision::FP32].iter().chain(&others).map(Precision::to_string).collect();
        flags.precisions.dedup();
    }
    run("Precisions compared", flags)
}

pub fn run(title: &str, flags: Flags) -> Result<(), Failure> {
    let (sweep, trials) = train::together(listed(title, &flags))?;
    let begun = check(&flags, &trials)?;
    let folder = train::together(Folder::create(flags.train.out.clone()))?;
    // No checkpoint is saved in the sweep's own folder, but the lock keeps a second process out.
    let _lock = train::together(Checkpoints::open(&folder.path).map_err(Into::into))?;
    let signals = Signals::catch().map_err(|error| Failure::Run(error.into()))?;
    let run_one = |trial: &Trial, run: &mut Run| {
        // Any collective call tells all ranks of a signal that one of them has received.
        ranks::gather(&())?;
        if signals.received().is_some() {
            run.stop();
            return Ok(());
        }
        train::trial(flags_of(trial, &begun)?, run).inspect_err(|error| say!("failed: {error:#}"))
    };
    let sweep = if flags.train.resume {
        sweep.resuming_in(&folder.path)
    } else {
        sweep.in_folder(&folder.path)
    };
    let table = sweep.run(run_one).map_err(|error| Failure::Run(error.into()))?;

    // The table is shown and saved even if the sweep was stopped, or if none of its runs succeeded.
    let signal = signals.received().filter(|_| table.unfinished > 0);
    let mut runs = table.variants.iter().flat_map(|variant| &variant.runs);
    let has_failed = signal.is_none() && runs.all(|run| run.error.is_some());
    let error = has_failed.then_some("every run failed");
    let mut summary = json!(table);
    summary["status"] =
        if has_failed { "failed" } else { signal.map_or("finished", |_| "stopped") }.into();
    summary["error"] = error.into();
    summary["simulated"] = table.variants.iter().any(|variant| variant.simulated).into();
    streams::show_as(flags.json, &summary, &table);
    folder.write_summary(summary).map_err(Failure::Run)?;
    if flags.train.watch == 0 {
        say!("Add --watch 100 to see what rounding did to each module");
    }
    say!("The report is {}", folder.path.join(REPORT).display());
    if let Some(signal) = signal {
        let name = folder.path.display();
        say!("Stopped before the sweep's end. To go on, add --resume --out {name}");
        return Err(Failure::Stopped(signal));
    }
    error.map_or(Ok(()), |error| Err(Failure::Run(anyhow!(error))))
}

/// Builds the sweep and lists its runs. It fails unless their folders are free.
fn listed(title: &str, flags: &Flags) -> Result<(Sweep, Vec<Trial>)> {
    ensure!(flags.set.len() + flags.precisions.len() > 0, "give --set KEY=A,B,… at least once");
    ensure!(
        flags.precisions.is_empty() || flags.train.precision.is_none(),
        "give --precision or --precisions, not both"
    );
    let out = flags.train.out.as_deref();
    let resumes = flags.train.resume;
    ensure!(!resumes || out.is_some(), "--resume needs --out, the folder of the sweep");
    let first = flags.train.seed;
    let seeds = (0..flags.seeds).map(|i| first.wrapping_add(i.into()));
    let mut sweep = Sweep::new(title).watch(flags.train.watch).seeds(seeds);
    if flags.train.tensorboard {
        sweep = sweep.tensorboard();
    }
    if !flags.precisions.is_empty() {
        sweep = sweep.set("precision", &flags.precisions);
    }
    let mut has_seeds = flags.seeds > 1;
    for word in &flags.set {
        let (key, values) =
            word.split_once('=').with_context(|| format!("--set {word:?} is not KEY=A,B,…"))?;
        let key = train::Flags::key(key)?;
        let values = values.split(',').map(str::trim);
        ensure!(!FIXED.contains(&&*key), "--{key} is the same for all runs, so it cannot be --set");
        ensure!(
            key != "keep-fp32" || flags.train.keep_fp32.is_empty(),
            "give keep-fp32 in --set, or as a flag or key, not both"
        );
        if key == "seed" {
            ensure!(!std::mem::replace(&mut has_seeds, true), "the seeds are given twice");
            let seeds = values.map(|x| x.parse().with_context(|| format!("the seed {x:?}")));
            sweep = sweep.seeds(seeds.collect::<Result<Vec<_>>>()?);
        } else {
            sweep = sweep.set(key, values);
        }
    }
    Folder::check_free(out.filter(|out| !resumes || !folder::holds_sweep(out)))?;
    // `resuming_in` turns off the library's check of the folders, because they are checked below.
    let trials = out.map_or(sweep.clone(), |out| sweep.clone().resuming_in(out)).trials()?;
    for trial in &trials {
        let is_own = |path| folder::holds_run(path) || folder::has_own_metrics(path);
        Folder::check_free(trial.folder.as_deref().filter(|&path| !resumes || !is_own(path)))?;
    }
    // With one seed, a run uses its combination's folder. With several, each has a folder inside
    // that.
    let has_several = trials.iter().any(|trial| trial.seed != trials[0].seed);
    for own in trials.iter().filter_map(|trial| trial.folder.as_deref()).filter(|_| resumes) {
        let is_seed =
            |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().starts_with("seed-");
        let differs = match has_several {
            true => own.with_file_name(folder::METRICS).exists(),
            false => own.read_dir().into_iter().flatten().flatten().any(is_seed),
        };
        let before = if has_several { "one seed" } else { "several seeds" };
        ensure!(
            !differs,
            "cannot resume: the sweep was begun with {before}; give the same --seeds"
        );
    }
    Ok((sweep, trials))
}

/// Fails unless each run has good settings and data, which must match on all ranks and match any
/// run that is resumed. It returns what each run has left in its folder.
fn check(flags: &Flags, trials: &[Trial]) -> Result<Vec<Previous>> {
    ranks::require_same([
        ("--precisions", flags.precisions.join(",")),
        ("--set", flags.set.join(" ")),
        ("--seeds", flags.seeds.to_string()),
        ("--resume", flags.train.resume.to_string()),
    ])?;
    let mut begun = Vec::new();
    for trial in trials {
        begun.push(Previous::read(trial.folder.as_deref().filter(|_| flags.train.resume))?);
    }
    for (trial, previous) in trials.iter().zip(&begun) {
        if trial.seed == trials[0].seed || !previous.settings.is_empty() {
            let steps = Plan::new(train::together(flags_of(trial, &begun))?)?.flags.steps();
            let taken = previous.planned.unwrap_or(steps);
            ensure!(taken == steps, "cannot resume: --steps was {taken}, and is now {steps}");
        }
    }
    Ok(begun)
}

/// Parses the command line again, with a trial's settings added at its end. All runs keep the
/// defaults of those that have `begun`.
fn flags_of(trial: &Trial, begun: &[Previous]) -> Result<train::Flags> {
    let settings = trial.settings.iter().map(|(key, value)| format!("--{key}={value}"));
    let words: Vec<_> = settings.chain([format!("--seed={}", trial.seed)]).collect();
    let (Command::Compare(flags) | Command::Sweep(flags)) = crate::command(&words)? else {
        unreachable!("the subcommand is the same")
    };
    let mut flags = flags.train;
    for (name, files) in [("data", &mut flags.data), ("val-data", &mut flags.val_data)] {
        if trial.settings.iter().any(|(key, _)| key == name) {
            // The trial's file takes the place of the others, and is not added to them.
            files.drain(..files.len() - 1);
        }
    }
    flags.out = trial.folder.clone();
    flags.sample = Some(0);
    flags.is_trial = true;
    flags.reader.is_legacy = begun.iter().any(Previous::is_legacy);
    flags.has_old_tuning = begun.iter().any(Previous::has_old_tuning);
    Ok(flags)
}
