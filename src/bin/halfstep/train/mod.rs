//! `halfstep train`: the loop, and what it leaves behind.

mod batches;
mod budget;
mod flags;
mod folder;
mod keeper;
mod progress;
mod setup;
mod team;

use std::time::Instant;

use anyhow::{Result, ensure};
pub use batches::loss;
pub use budget::Budget;
pub use flags::{Flags, cause, hiding, not_negative, size};
pub use folder::{Folder, REPORT, TRACE, write_whole};
use halfstep::lab::{Finding, Run};
use halfstep::models::{Generator, Sampling};
use halfstep::optim::Captured;
use halfstep::ranks;
use keeper::Keeper;
use progress::Progress;
pub use progress::quiet_run;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
pub use setup::{Plan, Setup};
pub use team::together;

use crate::data::text;
use crate::{Failure, hardware};

const SAMPLE_TEMPERATURE: f64 = 0.8;

/// What the steps so far add up to. A loss that is not finite comes back from a checkpoint as none.
#[derive(Default, Serialize, Deserialize)]
pub struct Totals {
    steps: u32,
    skipped: u32,
    tokens: u64,
    seconds: f64,
    loss: Option<f64>,
    val_loss: Option<f64>,
    peak_bytes: usize,
    saved_bytes: usize,
}

pub fn run(flags: Flags) -> Result<(), Failure> {
    let mut setup = Setup::new(flags).map_err(Failure::Input)?;
    let folder = together(Folder::create(setup.flags.out.clone())).map_err(Failure::Input)?;
    let mut totals = Totals::default();
    let (mut keeper, mut run) =
        together(open(&mut setup, &folder, &mut totals)).map_err(Failure::Input)?;
    let outcome = record(&mut setup, &folder, &mut run, &mut totals, Some(&mut keeper))
        .inspect_err(|error| run.fail(error));
    let reported = run.finish();
    match outcome {
        Err(error) if totals.steps == 0 => return Err(before_any_step(folder, error)),
        _ if reported.is_ok() => say!("The report is {}", folder.path.join(REPORT).display()),
        _ => {}
    }
    if let Some(signal) = outcome.map_err(Failure::Run)? {
        say!(
            "Stopped with a checkpoint of step {}. To go on, add --resume --out {}",
            totals.steps,
            folder.path.display()
        );
        if folder.has_model() {
            say!("Its model/ is still the one from its earlier end");
        }
        return Err(Failure::Stopped(signal));
    }
    reported.map_err(|error| Failure::Run(error.into()))?;
    say!("Saved the run in {}", folder.path.display());
    // The run is whole by now, whatever becomes of the sample.
    if let Err(error) = sample(&setup, &keeper) {
        say!("No sample: {error:#}");
    }
    keeper.signal().map_or(Ok(()), |signal| Err(Failure::Stopped(signal)))
}

/// Takes the folder, and with `--resume` goes back to its checkpoint.
fn open(setup: &mut Setup, folder: &Folder, totals: &mut Totals) -> Result<(Keeper, Run)> {
    let (mut keeper, name) = (together(Keeper::open(&folder.path, setup))?, folder.path.display());
    let run = Run::new(name.to_string()).watch(setup.flags.watch);
    let run = if setup.flags.tensorboard { run.tensorboard() } else { run };
    if !setup.flags.resume {
        return Ok((keeper, run.in_folder(&folder.path)?));
    }
    let mut run = run.resuming_in(&folder.path)?;
    if keeper.resume(setup, &mut run, totals)? {
        say!("Resuming from the checkpoint of step {}", totals.steps);
    } else {
        ensure!(
            !folder.has_model(),
            "{name} has a finished model and no whole checkpoint, and starting over would replace it; choose another --out, or remove its model/"
        );
        say!("There is no whole checkpoint in {name}, so the run starts at step 1");
    }
    Ok((keeper, run))
}

/// Trains, and gives the signal that stopped it if one did. It saves the model of a run that reaches its end, and the
/// summary of any that took a step.
pub fn record(
    setup: &mut Setup,
    folder: &Folder,
    run: &mut Run,
    totals: &mut Totals,
    keeper: Option<&mut Keeper>,
) -> Result<Option<u8>> {
    let (mut outcome, mut each) = (train(setup, run, totals, keeper), Vec::new());
    if totals.steps == 0 {
        return outcome;
    } else if outcome.is_ok() && ranks::count() > 1 {
        outcome = team::summary(setup, totals).map(|all| each = all).and(outcome);
    }
    if let Ok(None) = outcome {
        outcome = save(setup, folder).map(|()| None);
    }
    let summary = summary(setup, totals, run.findings(), each, outcome.as_ref().err());
    let written = summary.and_then(|json| folder.summarise(json));
    let signal = outcome.and_then(|signal| written.map(|()| signal))?;
    if totals.skipped > 0 {
        say!("Skipped {} of {} steps for non-finite gradients", totals.skipped, totals.steps);
    }
    if totals.loss.into_iter().chain(totals.val_loss).any(|loss| !loss.is_finite()) {
        say!("warning: the last loss is not finite, so the model has diverged; lower --lr");
    }
    Ok(signal)
}

/// `model/` comes last, since it marks a finished run.
fn save(Setup { flags, model, files, .. }: &Setup, folder: &Folder) -> Result<()> {
    if let (Some(_), Some(base)) = (flags.lora, &flags.from) {
        folder.replace(folder::ADAPTER, |path| {
            Ok(model.save_adapters(path, &base.to_string_lossy())?)
        })?;
    }
    folder.replace(folder::MODEL, |path| {
        model.save(path)?;
        files.save(path)
    })
}

/// Removes the folder of a run that has nothing to show.
pub fn before_any_step(folder: Folder, error: anyhow::Error) -> Failure {
    folder.discard();
    if matches!(error.downcast_ref(), Some(halfstep::Error::OutOfMemory { .. })) {
        let cure = "the model is too large for memory; try a smaller --batch or --context";
        return Failure::Input(error.context(cure));
    }
    Failure::Run(error)
}

/// Says what is about to be trained, and how.
fn announce(setup: &Setup) -> Result<()> {
    let Setup { flags, model, batches, savings, carrier, .. } = setup;
    let (device, config, precision) = (model.device(), model.config(), flags.precision());
    let of = flags.lora.map(|_| format!("{} of ", setup.learnt())).unwrap_or_default();
    let parameters = config.parameter_count();
    say!(
        "Training {of}{parameters} parameters in {precision} on {device} ({})",
        device.describe()?
    );
    if let Some(carrier) = carrier {
        let (ranks, rows) = (ranks::count(), batches.rows());
        say!("Ranks: {ranks}, with {rows} rows a step in all. Gradients go through {carrier}");
    }
    if flags.memory.is_some() {
        let and = if savings.optimizer {
            format!(", and the optimizer and {} blocks are offloaded", savings.offloaded)
        } else {
            String::new()
        };
        let (recomputed, layers) = (savings.recomputed, config.layers());
        say!("To fit --memory, {recomputed} of {layers} blocks are recomputed{and}");
    }
    Ok(())
}

fn train(
    setup: &mut Setup,
    run: &mut Run,
    totals: &mut Totals,
    mut keeper: Option<&mut Keeper>,
) -> Result<Option<u8>> {
    announce(setup)?;
    let Setup { flags, model, optimizer, batches, eval_every, has_graph, .. } = setup;
    let device = model.device();
    let mut captured = Captured::new(loss(&**model, flags)).graph(*has_graph);
    let mut progress = Progress::new(totals.steps, flags.steps);
    run.on_finding(progress.warner());
    let mut ahead = batches.from(totals.steps..flags.steps, device)?;
    while totals.steps < flags.steps {
        let (start, number) = (Instant::now(), totals.steps + 1);
        let batch = ahead.next().expect("as many as the steps")?;
        let step = run.step(&**model, optimizer, |optimizer| captured.step(optimizer, &batch))?;
        let seconds = start.elapsed().as_secs_f64();

        let due = number == flags.steps || number.is_multiple_of(*eval_every);
        let val_loss = if due {
            optimizer.autocast(|| batches.validation().loss(&**model, || ()))?
        } else {
            None
        };
        let memory = device.memory()?;
        *totals = Totals {
            steps: number,
            skipped: totals.skipped + u32::from(step.skipped),
            tokens: totals.tokens + batches.tokens_per_step(),
            seconds: totals.seconds + seconds,
            loss: Some(step.loss),
            val_loss: val_loss.or(totals.val_loss),
            peak_bytes: totals.peak_bytes.max(memory.peak),
            saved_bytes: totals.saved_bytes.max(memory.peak_saved),
        };
        run.log("tokens", totals.tokens as f64)?;
        run.log("step_ms", seconds * 1e3)?;
        val_loss.map_or(Ok(()), |loss| run.log("val_loss", loss))?;
        run.flush()?;
        progress.update(number, &step, totals.tokens as f64 / totals.seconds, val_loss);
        optimizer.check()?;
        if let Some(keeper) = &mut keeper
            && let Some(signal) = keeper.tend(flags, &**model, (optimizer, run), totals)?
        {
            return Ok(Some(signal));
        }
    }
    if let Some(why) = captured.obstacle() {
        say!("The step did not run as a CUDA graph, since {why}");
    }
    Ok(None)
}

fn summary(
    setup: &Setup,
    totals: &Totals,
    findings: &[Finding],
    each_rank: Vec<Value>,
    error: Option<&anyhow::Error>,
) -> Result<Value> {
    let device = setup.model.device();
    let memory = device.memory()?;
    let mut summary = json!({
        "error": error.map(|error| format!("{error:#}")),
        "parameters": setup.model.config().parameter_count() as u64,
        "findings": findings,
        "steps": totals.steps,
        "skipped_steps": totals.skipped,
        "loss": totals.loss,
        "val_loss": totals.val_loss,
        "tokens_per_s": totals.tokens as f64 / totals.seconds,
        "peak_bytes": totals.peak_bytes,
        "reserved_bytes": memory.reserved,
        "saved_bytes": totals.saved_bytes,
        "optimizer_bytes": setup.optimizer.state_bytes(),
        "ranks": ranks::count(),
        "each_rank": each_rank,
        "carrier": setup.carrier,
        "savings": setup.savings,
        "settings": setup.flags,
    });
    for (key, value) in hardware::description(device)?.as_object().into_iter().flatten() {
        summary[key] = value.clone();
    }
    Ok(summary)
}

fn sample(setup: &Setup, keeper: &Keeper) -> Result<()> {
    let Setup { flags, model, optimizer, batches, sample: count, .. } = setup;
    let Some(tokenizer) = setup.files.tokenizer()?.filter(|_| *count > 0 && ranks::rank() == 0)
    else {
        return Ok(());
    };
    let (mut ids, mut generator) = (vec![batches.first_token()], Generator::new(&**model, 1));
    let sampling = Sampling::new(*count).temperature(SAMPLE_TEMPERATURE).seed(flags.seed);
    generator.add(&ids, &sampling.vocabulary(tokenizer.vocabulary()))?;
    while !generator.is_done() && keeper.signal().is_none() {
        ids.extend(optimizer.autocast(|| generator.step())?.iter().map(|token| token.id));
    }
    let text = tokenizer.decode(&ids)?;
    say!("A sample:\n");
    show!("{}", text::printable(&text));
    Ok(())
}
