//! `halfstep train`. A [`Plan`] checks the flags and the data, a [`TrainState`] holds the model,
//! and [`trainer::train`] takes the steps. This file opens the run's folder and saves the results.

mod best;
mod checkpointer;
mod defaults;
mod disk_space;
mod flags;
mod memory_planner;
mod plan;
mod previous;
mod progress;
mod recipe;
mod sample;
mod saving;
mod state;
mod summary;
mod trainer;

use anyhow::{Context, Result, bail};
use checkpointer::Checkpointer;
pub use flags::{FILE_LISTS, Flags, UpdateRule, cause, hiding, not_negative, positive, size};
use halfstep::checkpoint::Checkpoint;
use halfstep::lab::Run;
use halfstep::{Error, ranks};
pub use memory_planner::MemoryPlanner;
pub use plan::Plan;
pub use previous::Previous;
use serde_json::Value;
pub use state::TrainState;
pub use trainer::rehearse;

use crate::Failure;
use crate::folder::{CHECKPOINTS, Folder, MODEL, REPORT, TOKENIZER};
use crate::streams::plural;

/// How a run ended. Even one that saved its model may have an error, from a checkpoint or the log.
#[derive(Default)]
struct Ending {
    has_model: bool,
    signal: Option<u8>,
    error: Option<anyhow::Error>,
    each_rank: Vec<Value>,
    /// The bytes that the device's pool had reserved before the model was saved.
    reserved_bytes: Option<usize>,
}

/// Gives all ranks the error of the first rank that has one, so that they stop together and the
/// error is printed once.
pub fn together<T>(own: Result<T>) -> Result<T> {
    let words = own.as_ref().err().map(|error| format!("{error:#}"));
    let all = match ranks::gather(&words) {
        Ok(all) => all,
        Err(error) => return own.and(Err(error.into())),
    };
    let failed = all.iter().enumerate().find(|(_, x)| x.is_some() && all.len() > 1);
    let Some((rank, Some(first))) = failed else { return own };
    let is_shared = all.iter().all(|other| *other == all[rank]);
    bail!(Error::Ranks(if is_shared { first.clone() } else { format!("on rank {rank}: {first}") }))
}

/// Starts a run that writes no files and prints no findings.
pub fn quiet_run(watch: u64) -> Run {
    let mut run = Run::new("").watch(watch);
    run.on_finding(|_| ());
    run
}

pub fn run(flags: Flags) -> Result<(), Failure> {
    let plan = Plan::new(flags)?;
    let finished = plan.previous.finished.filter(|&steps| steps >= plan.flags.steps());
    if let Some(steps) = finished.filter(|_| !plan.previous.must_convert(&plan.flags)) {
        say!(
            "The run has finished at step {steps}, so nothing is changed. More --steps or --epochs extend it"
        );
        return Ok(());
    }
    let mut state = TrainState::new(plan)?;
    let folder = together(Folder::create(state.plan.flags.out.clone()))?;
    let name = folder.path.display();
    if let Err(error) = together(disk_space::check(&folder.path, &state)) {
        return Err(before_any_step(folder, error));
    }
    let (mut checkpointer, mut run) = together(open(&mut state, &folder))?;
    let ending = record(&mut state, &mut run, &mut checkpointer);
    let summary = summary::of(&state, run.findings(), &ending);
    let reported = run.finish().map(drop);
    if state.totals.steps == 0 {
        drop(checkpointer);
        return Err(before_any_step(folder, ending.error.expect("a run takes a step, or fails")));
    }
    // The summary is written last, since it marks the run as finished.
    let summarized = summary.and_then(|summary| folder.write_summary(summary));
    if reported.is_ok() {
        say!("The report is {}", folder.path.join(REPORT).display());
    }
    if !ending.has_model && ranks::rank() == 0 && folder.path.join(MODEL).exists() {
        say!("The run's model/ is still the one that it saved when it last finished");
    }
    match ending {
        Ending { error: Some(error), .. } => {
            if let Some(Error::Diverged(_)) = error.downcast_ref()
                && let Some(good) =
                    Checkpoint::all(&folder.path).into_iter().flatten().find(|x| x.is_healthy)
            {
                say!("The last healthy checkpoint is {}", good.path.display());
            }
            return Err(Failure::Run(error));
        }
        Ending { signal: Some(signal), .. } => {
            let step = state.totals.steps;
            say!("Stopped with a checkpoint of step {step}. To go on, add --resume --out {name}");
            return Err(Failure::Stopped(signal));
        }
        Ending { .. } => reported.map_err(Into::into).and(summarized).map_err(Failure::Run)?,
    }
    say!("Saved the run in {name}");
    summary::announce_best(&state);
    // The run is saved by now, so a failure of the sample is not a failure of the run.
    if let Err(error) =
        state.swap_best().and_then(|()| sample::print(&state, &checkpointer.signals))
    {
        say!("No sample: {error:#}");
    }
    checkpointer.signals.received_here().map_or(Ok(()), |signal| Err(Failure::Stopped(signal)))
}

/// Trains one run of a sweep, and logs it to the `run` that the sweep has made.
pub fn trial(flags: Flags, run: &mut Run) -> Result<()> {
    let folder = together(Folder::create(flags.out.clone()))?;
    let mut state = TrainState::new(Plan::new(flags)?)?;
    together(disk_space::check(&folder.path, &state))?;
    let mut checkpointer = together(Checkpointer::open(&folder, &state))?;
    if state.plan.previous.has_checkpoint {
        together(checkpointer.resume(&mut state, run))?;
    }
    let ending = record(&mut state, run, &mut checkpointer);
    drop(checkpointer);
    let summary = || folder.write_summary(summary::of(&state, run.findings(), &ending)?);
    let summarized = if state.totals.steps > 0 { summary() } else { Ok(()) };
    if ending.has_model && summarized.is_ok() && ranks::rank() == 0 {
        // A sweep has many runs and never extends a finished one, so its checkpoints are deleted.
        for name in [CHECKPOINTS, TOKENIZER] {
            _ = std::fs::remove_dir_all(folder.path.join(name));
        }
    }
    ending.error.map_or(summarized, Err)
}

/// Locks the run's folder, and with `--resume` restores its checkpoint.
fn open<'a>(state: &mut TrainState, folder: &'a Folder) -> Result<(Checkpointer<'a>, Run)> {
    let mut checkpointer = together(Checkpointer::open(folder, state))?;
    let run = Run::new(folder.path.display().to_string()).watch(state.plan.flags.watch);
    let run = if state.plan.flags.tensorboard { run.tensorboard() } else { run };
    if !state.plan.flags.resume {
        return Ok((checkpointer, run.in_folder(&folder.path)?));
    }
    let mut run = run.resuming_in(&folder.path)?;
    // If resuming is refused, stopping the run keeps it from being judged and given a report.
    checkpointer.resume(state, &mut run).inspect_err(|_| run.stop())?;
    Ok((checkpointer, run))
}

/// Trains, and saves the model of a run that reaches its end without diverging.
fn record(state: &mut TrainState, run: &mut Run, checkpointer: &mut Checkpointer) -> Ending {
    let mut ending = Ending::default();
    let mut all = || {
        summary::announce(state)?;
        summary::describe(state, run)?;
        ending.signal = trainer::train(state, run, checkpointer)?;
        ending.reserved_bytes = Some(state.plan.device.memory()?.reserved);
        if ranks::count() > 1 {
            ending.each_rank = summary::each_rank(state)?;
        }
        if ending.signal.is_some() {
            run.stop();
            return Ok(());
        }
        let folder = checkpointer.folder;
        let bytes = state.model_bytes() + state.checkpoint_bytes();
        if run.has_blown_up() && state.plan.previous.has_model {
            _ = checkpointer.save_now(state, run);
            bail!(Error::Diverged("it blew up in its last steps; lower the learning rate".into()));
        }
        // Normally the checkpoint is saved before the model, so that a kill between the two loses
        // nothing. But if the disk is nearly full, the model matters more and goes first.
        checkpointer.reserved = None;
        // Asking for twice the room allows for the error of the estimate.
        let has_plenty = disk_space::free_bytes(&folder.path) / 2 > bytes;
        if !ranks::gather(&has_plenty)?[0] {
            saving::model(state, folder)?;
            ending.has_model = true;
        }
        let is_trial = state.plan.flags.is_trial;
        let saved = if is_trial { Ok(()) } else { checkpointer.save_now(state, run) };
        if !ending.has_model {
            saving::model(state, folder)?;
            ending.has_model = true;
        }
        saved.context("the model is saved, but not the last checkpoint")?;
        let logged = state.totals.log_error.take().map_or(Ok(()), Err);
        logged.context("the model is saved, but the log lacks some steps")
    };
    ending.error = all().err();
    checkpointer.reserved = None;
    if let Err(error) = saving::best_so_far(state, checkpointer.folder, &ending) {
        say!("warning: the best weights are not saved: {error:#}");
    }
    if let Some((_, loss)) = state.totals.best {
        run.set_loss(loss);
    }
    if let Some(error) = ending.error.as_ref().filter(|_| !ending.has_model) {
        run.fail(error);
    }
    if state.totals.skipped > 0 {
        let steps = plural(state.totals.steps, "step");
        say!("Skipped {} of {steps} for non-finite gradients", state.totals.skipped);
    }
    ending
}

/// Removes the folder of a run that failed before its first step, and chooses the kind of failure.
pub fn before_any_step(folder: Folder, error: anyhow::Error) -> Failure {
    folder.discard();
    if matches!(error.downcast_ref(), Some(Error::OutOfMemory { .. })) {
        let cure = "the model is too large for memory; try a smaller --batch or --context";
        return Failure::Input(error.context(cure));
    }
    Failure::Run(error)
}
