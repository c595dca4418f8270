//! `halfstep train`: a run from its folder to what it leaves there.

mod batches;
mod budget;
mod earlier;
mod flags;
mod keeper;
mod plan;
mod progress;
mod room;
mod setup;
mod summary;
mod team;
mod trainer;

use anyhow::{Context, Result, bail};
pub use batches::loss;
pub use budget::Budget;
pub use earlier::Earlier;
pub use flags::{Flags, cause, hiding, not_negative, size};
use halfstep::checkpoint::Signals;
use halfstep::lab::Run;
use halfstep::models::{Generator, Sampling};
use halfstep::{Error, ranks};
use keeper::Keeper;
pub use plan::Plan;
pub use progress::quiet_run;
use serde_json::Value;
pub use setup::Setup;
pub use team::together;
use trainer::{Totals, Trainer};

use crate::Failure;
use crate::data::text;
use crate::folder::{self, ADAPTER, CHECKPOINTS, Folder, MODEL, REPORT, TOKENIZER};

const SAMPLE_TEMPERATURE: f64 = 0.8;

/// How a run ended. One that has saved its model still has an error if a checkpoint or the log could not be written.
#[derive(Default)]
struct Ending {
    has_model: bool,
    signal: Option<u8>,
    error: Option<anyhow::Error>,
    each_rank: Vec<Value>,
}

impl Ending {
    fn status(&self) -> &'static str {
        match self {
            Self { has_model: true, .. } => "finished",
            Self { error: None, .. } => "stopped",
            Self { .. } => "failed",
        }
    }
}

pub fn run(flags: Flags) -> Result<(), Failure> {
    let plan = Plan::new(flags).map_err(Failure::Input)?;
    if let Some(steps) = plan.earlier.finished.filter(|&steps| steps >= plan.flags.steps()) {
        say!(
            "The run has finished at step {steps}, so nothing is changed. A larger --steps extends it"
        );
        return Ok(());
    }
    let mut setup = Setup::new(plan).map_err(Failure::Input)?;
    let folder = together(Folder::create(setup.flags.out.clone())).map_err(Failure::Input)?;
    let name = folder.path.display();
    if let Err(error) = together(room::check(&folder.path, &setup)) {
        return Err(before_any_step(folder, error));
    }
    let mut totals = Totals::default();
    let (mut keeper, mut run) =
        together(open(&mut setup, &folder, &mut totals)).map_err(Failure::Input)?;
    let ending = record(&mut setup, &mut run, &mut totals, &mut keeper);
    let summary = summary::of(&setup, &totals, run.findings(), &ending);
    let reported = run.finish().map(|_| ()).map_err(anyhow::Error::from);
    if totals.steps == 0 {
        drop(keeper);
        return Err(before_any_step(folder, ending.error.expect("a run takes a step, or fails")));
    }
    // The summary comes last, since it marks a finished run.
    let summarised = summary.and_then(|summary| folder.summarise(summary));
    if reported.is_ok() {
        say!("The report is {}", folder.path.join(REPORT).display());
    }
    if !ending.has_model && folder.has_model() {
        say!("Its model/ is still the one from its earlier end");
    }
    match ending {
        Ending { error: Some(error), .. } => {
            if let Some(Error::Diverged(_)) = error.downcast_ref() {
                folder::name_healthy_checkpoint(&folder.path);
            }
            return Err(Failure::Run(error));
        }
        Ending { signal: Some(signal), .. } => {
            say!(
                "Stopped with a checkpoint of step {}. To go on, add --resume --out {name}",
                totals.steps
            );
            return Err(Failure::Stopped(signal));
        }
        Ending { .. } => reported.and(summarised).map_err(Failure::Run)?,
    }
    say!("Saved the run in {name}");
    // The run is whole by now, whatever becomes of the sample.
    if let Err(error) = sample(&setup, &keeper.signals) {
        say!("No sample: {error:#}");
    }
    keeper.signals.received_here().map_or(Ok(()), |signal| Err(Failure::Stopped(signal)))
}

/// One run of a sweep, which has made its `run`.
pub fn trial(flags: Flags, run: &mut Run) -> Result<()> {
    let folder = together(Folder::create(flags.out.clone()))?;
    let (mut setup, mut totals) = (Setup::new(Plan::new(flags)?)?, Totals::default());
    together(room::check(&folder.path, &setup))?;
    let mut keeper = together(Keeper::open(&folder, &setup))?;
    if setup.earlier.has_checkpoint {
        together(keeper.resume(&mut setup, run, &mut totals))?;
    }
    let ending = record(&mut setup, run, &mut totals, &mut keeper);
    drop(keeper);
    let summary = || folder.summarise(summary::of(&setup, &totals, run.findings(), &ending)?);
    let summarised = if totals.steps > 0 { summary() } else { Ok(()) };
    if ending.has_model && summarised.is_ok() && ranks::rank() == 0 {
        // A sweep has many runs, and nothing goes on from a finished one.
        for name in [CHECKPOINTS, TOKENIZER] {
            _ = std::fs::remove_dir_all(folder.path.join(name));
        }
    }
    ending.error.map_or(summarised, Err)
}

/// Takes the folder, and with `--resume` goes back to its checkpoint.
fn open<'a>(
    setup: &mut Setup,
    folder: &'a Folder,
    totals: &mut Totals,
) -> Result<(Keeper<'a>, Run)> {
    let mut keeper = together(Keeper::open(folder, setup))?;
    let run = Run::new(folder.path.display().to_string()).watch(setup.flags.watch);
    let run = if setup.flags.tensorboard { run.tensorboard() } else { run };
    if !setup.flags.resume {
        return Ok((keeper, run.in_folder(&folder.path)?));
    }
    let mut run = run.resuming_in(&folder.path)?;
    // A run that is refused has not ended, and so is not judged and gets no report.
    keeper.resume(setup, &mut run, totals).inspect_err(|_| run.stop())?;
    Ok((keeper, run))
}

/// Trains, and saves the model of a run that reaches its end without diverging.
fn record(setup: &mut Setup, run: &mut Run, totals: &mut Totals, keeper: &mut Keeper) -> Ending {
    let mut ending = Ending::default();
    let mut all = || {
        summary::announce(setup)?;
        ending.signal = Trainer::new(setup, run, totals, keeper).train()?;
        if ranks::count() > 1 {
            ending.each_rank = team::summary(setup, totals)?;
        }
        if ending.signal.is_some() {
            run.stop();
            return Ok(());
        }
        let (folder, bytes) = (keeper.folder, setup.model_bytes() + setup.checkpoint_bytes());
        if run.has_blown_up() && setup.earlier.has_model {
            _ = Trainer::new(setup, run, totals, keeper).save_checkpoint();
            bail!(Error::Diverged("it blew up in its last steps; lower the learning rate".into()));
        }
        // With the checkpoint first, a kill between the two loses nothing. But on a full disk the model matters more.
        keeper.reserved = None;
        if !ranks::gather(&room::has_plenty(&folder.path, bytes))?[0] {
            together(save_model(setup, folder))?;
            ending.has_model = true;
        }
        let saved = match setup.flags.is_trial {
            true => Ok(()),
            false => Trainer::new(setup, run, totals, keeper).save_checkpoint(),
        };
        if !ending.has_model {
            together(save_model(setup, folder))?;
            ending.has_model = true;
        }
        saved.context("the model is saved, but not the last checkpoint")?;
        let logged = totals.log_error.take().map_or(Ok(()), Err);
        logged.context("the model is saved, but the log lacks some steps")
    };
    ending.error = all().err();
    keeper.reserved = None;
    if let Some(error) = ending.error.as_ref().filter(|_| !ending.has_model) {
        run.fail(error);
    }
    if totals.skipped > 0 {
        say!("Skipped {} of {} steps for non-finite gradients", totals.skipped, totals.steps);
    }
    ending
}

fn save_model(Setup { flags, base, model, batches, .. }: &Setup, folder: &Folder) -> Result<()> {
    // For a name on the hub, that name says more than its place in the cache.
    let base = flags.from.as_ref().filter(|from| !from.exists()).or(base.as_ref());
    if let (Some(_), Some(base)) = (flags.lora, base) {
        folder.replace(ADAPTER, |path| Ok(model.save_adapters(path, &base.to_string_lossy())?))?;
    }
    folder.replace(MODEL, |path| {
        model.save(path)?;
        batches.corpus.files.save(path)
    })
}

/// Removes the folder of a run that has nothing to show.
pub fn before_any_step(folder: Folder, error: anyhow::Error) -> Failure {
    folder.discard();
    if matches!(error.downcast_ref(), Some(Error::OutOfMemory { .. })) {
        let cure = "the model is too large for memory; try a smaller --batch or --context";
        return Failure::Input(error.context(cure));
    }
    Failure::Run(error)
}

fn sample(setup: &Setup, signals: &Signals) -> Result<()> {
    let Setup { flags, model, optimizer, batches, .. } = setup;
    let (count, corpus) = (flags.sample.unwrap_or_default().into(), &batches.corpus);
    let Some(tokenizer) = corpus.files.tokenizer()?.filter(|_| count > 0 && ranks::rank() == 0)
    else {
        return Ok(());
    };
    let (mut ids, mut generator) = (vec![corpus.tokens.first()?], Generator::new(&**model, 1));
    let sampling = Sampling::new(count).temperature(SAMPLE_TEMPERATURE).seed(flags.seed);
    generator.add(&ids, &sampling.vocabulary(tokenizer.vocabulary()))?;
    while !generator.is_done() && signals.received_here().is_none() {
        ids.extend(optimizer.autocast(|| generator.step())?.iter().map(|token| token.id));
    }
    let text = tokenizer.decode(&ids)?;
    say!("A sample:\n");
    show!("{}", text::printable(&text));
    Ok(())
}
