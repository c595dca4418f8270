//! `halfstep compare` and `halfstep sweep`: `train` under several settings.

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use halfstep::Precision;
use halfstep::lab::{Run, Sweep, Trial};
use serde_json::json;

use crate::train::{self, Folder, Plan, Setup};
use crate::{Command, Failure};

/// They hold for the whole sweep.
const FIXED: [&str; 7] =
    ["resume", "checkpoint-every", "out", "watch", "tensorboard", "sample", "threads"];

#[derive(clap::Args)]
#[command(mut_args = train::hiding(&["sample", "resume", "checkpoint_every"]))]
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
    /// `--precisions` overrides the file's `precision`.
    pub fn words_in_file(&self) -> Result<Vec<OsString>> {
        let mut words = self.train.words_in_file()?;
        words.retain(|word| {
            self.precisions.is_empty() || !word.to_string_lossy().starts_with("--precision=")
        });
        Ok(words)
    }
}

/// It keeps its spelling, which names its folder.
fn recipe(word: &str) -> halfstep::Result<String> {
    word.parse().map(|_: Precision| word.trim().to_lowercase())
}

pub fn compare(mut flags: Flags) -> Result<(), Failure> {
    if flags.precisions.is_empty() {
        let usual = flags.train.hardware.open().map_err(Failure::Input)?.default_precision();
        let others =
            flags.train.precision.take().map_or(vec![usual, Precision::FP16], |one| vec![one]);
        flags.precisions =
            [Precision::FP32].iter().chain(&others).map(Precision::to_string).collect();
        flags.precisions.dedup();
    }
    run("Precisions compared", flags)
}

pub fn run(title: &str, flags: Flags) -> Result<(), Failure> {
    let (sweep, trials) = train::together(listed(title, &flags)).map_err(Failure::Input)?;
    check(&flags, &trials).map_err(Failure::Input)?;
    let folder =
        train::together(Folder::create(flags.train.out.clone())).map_err(Failure::Input)?;
    let all = || {
        let table = sweep
            .in_folder(&folder.path)
            .run(|trial, run| run_one(trial, run).inspect_err(|error| say!("failed: {error:#}")))?;
        if flags.json {
            show!("{:#}", json!(table))
        } else {
            show!("{table}")
        }
        folder.summarise(json!(table))
    };
    all().map_err(Failure::Run)?;
    if flags.train.watch == 0 {
        say!("Add --watch 100 to see what rounding did to each module");
    }
    say!("The report is {}", folder.path.join(train::REPORT).display());
    Ok(())
}

fn run_one(trial: &Trial, run: &mut Run) -> Result<()> {
    let folder = train::together(Folder::create(trial.folder.clone()))?;
    let mut setup = Setup::new(flags_of(trial)?)?;
    train::record(&mut setup, &folder, run, &mut train::Totals::default(), None).map(drop)
}

/// The sweep and its runs, whose folders are free.
fn listed(title: &str, flags: &Flags) -> Result<(Sweep, Vec<Trial>)> {
    ensure!(flags.set.len() + flags.precisions.len() > 0, "give --set KEY=A,B,… at least once");
    ensure!(
        flags.precisions.is_empty() || flags.train.precision.is_none(),
        "give --precision or --precisions, not both"
    );
    ensure!(!flags.train.resume, "a sweep saves no checkpoints, so it cannot --resume");
    let first = flags.train.seed;
    let seeds = (0..flags.seeds).map(|i| first.wrapping_add(i.into()));
    let mut sweep = Sweep::new(title).watch(flags.train.watch).seeds(seeds);
    sweep = if flags.train.tensorboard { sweep.tensorboard() } else { sweep };
    if !flags.precisions.is_empty() {
        sweep = sweep.set("precision", &flags.precisions);
    }
    let mut has_seeds = flags.seeds > 1;
    for word in &flags.set {
        let (key, values) =
            word.split_once('=').with_context(|| format!("--set {word:?} is not KEY=A,B,…"))?;
        let (key, values) = (train::Flags::key(key)?, values.split(',').map(str::trim));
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
    let out = flags.train.out.as_deref();
    Folder::check_free(out, false)?;
    let trials = out.map_or(sweep.clone(), |out| sweep.clone().in_folder(out)).trials()?;
    for trial in &trials {
        Folder::check_free(trial.folder.as_deref(), false)?;
    }
    Ok((sweep, trials))
}

/// Fails unless each run has good settings and data, and the same ones on all ranks.
fn check(flags: &Flags, trials: &[Trial]) -> Result<()> {
    let lists = [
        ("--precisions", flags.precisions.join(",")),
        ("--set", flags.set.join(" ")),
        ("--seeds", flags.seeds.to_string()),
    ];
    halfstep::ranks::require_same(lists)?;
    for trial in trials.iter().filter(|trial| trial.seed == trials[0].seed) {
        Plan::new(train::together(flags_of(trial))?)?;
    }
    Ok(())
}

/// The command line again, with a trial's settings after it.
fn flags_of(trial: &Trial) -> Result<train::Flags> {
    let settings = trial.settings.iter().map(|(key, value)| format!("--{key}={value}"));
    let words: Vec<_> =
        settings.chain([format!("--seed={}", trial.seed)]).map(OsString::from).collect();
    let (Command::Compare(flags) | Command::Sweep(flags)) = crate::command(&words)? else {
        unreachable!("the subcommand is the same")
    };
    let mut flags = flags.train;
    (flags.out, flags.sample) = (None, Some(0));
    Ok(flags)
}
