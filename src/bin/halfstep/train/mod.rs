//! `halfstep train`: the loop, and what it leaves behind.

mod batches;
mod corpus;
mod flags;
mod folder;
mod progress;
mod setup;
mod text;
mod tokenizer;

use std::time::Instant;

use anyhow::Result;
pub use flags::{Flags, cause};
pub use folder::{Folder, REPORT, TRACE};
use halfstep::lab::{Finding, Run};
use halfstep::ops::CrossEntropy;
use halfstep::optim::Captured;
use progress::Progress;
use serde_json::{Value, json};
pub use setup::{Plan, Setup};

use crate::{Failure, hardware};

const SAMPLE_TEMPERATURE: f64 = 0.8;

/// What the steps so far add up to.
#[derive(Default)]
pub struct Totals {
    steps: u32,
    skipped: u32,
    tokens: u64,
    seconds: f64,
    loss: Option<f64>,
    val_loss: Option<f64>,
}

pub fn run(flags: Flags) -> Result<(), Failure> {
    let mut setup = Setup::new(flags).map_err(Failure::Input)?;
    let folder = Folder::create(setup.flags.out.clone()).map_err(Failure::Input)?;
    let run = Run::new(folder.path.display().to_string()).watch(setup.flags.watch);
    let run = if setup.flags.tensorboard { run.tensorboard() } else { run };
    let mut run = run.in_folder(&folder.path).map_err(|error| Failure::Input(error.into()))?;
    let mut totals = Totals::default();
    let outcome =
        record(&mut setup, &folder, &mut run, &mut totals).inspect_err(|error| run.fail(error));
    let reported = run.finish();
    match outcome {
        Err(error) if totals.steps == 0 => return Err(before_any_step(folder, error)),
        _ if reported.is_ok() => say!("The report is {}", folder.path.join(REPORT).display()),
        _ => {}
    }
    outcome.and(reported.map_err(Into::into)).map_err(Failure::Run)?;
    say!("Saved the run in {}", folder.path.display());
    // The run is whole by now, whatever becomes of the sample.
    if let Err(error) = sample(&setup) {
        say!("No sample: {error:#}");
    }
    Ok(())
}

/// Trains. It saves the model of a run that succeeds, and the summary of any that took a step.
pub fn record(
    setup: &mut Setup,
    folder: &Folder,
    run: &mut Run,
    totals: &mut Totals,
) -> Result<()> {
    let outcome = train(setup, run, totals);
    if totals.steps == 0 {
        return outcome;
    }
    let Setup { model, files, .. } = setup;
    let outcome = outcome.and_then(|()| {
        folder.save_model(|path| {
            model.save(path)?;
            files.save(path)
        })
    });
    let summary = summary(setup, totals, run.findings(), outcome.as_ref().err());
    outcome.and(summary.and_then(|json| folder.summarise(json)))?;
    if totals.skipped > 0 {
        say!("Skipped {} of {} steps for non-finite gradients", totals.skipped, totals.steps);
    }
    if totals.loss.into_iter().chain(totals.val_loss).any(|loss| !loss.is_finite()) {
        say!("warning: the last loss is not finite, so the model has diverged; lower --lr");
    }
    Ok(())
}

/// Removes the folder of a run that has nothing to show.
pub fn before_any_step(folder: Folder, error: anyhow::Error) -> Failure {
    folder.discard();
    if matches!(error.downcast_ref(), Some(halfstep::Error::OutOfMemory { .. })) {
        let cure = "the model is too large for memory; try a smaller --batch, or --recompute all";
        return Failure::Input(error.context(cure));
    }
    Failure::Run(error)
}

fn train(setup: &mut Setup, run: &mut Run, totals: &mut Totals) -> Result<()> {
    let Setup { flags, model, optimizer, batches, eval_every, .. } = setup;
    let (device, parameters) = (model.device(), model.config().parameter_count());
    say!(
        "Training {parameters} parameters in {} on {device} ({})",
        flags.precision(),
        device.describe()?
    );
    let loss = CrossEntropy::new().z_loss(flags.z_loss);
    let mut captured = Captured::new(|[ids, targets]| model.loss_by(loss, ids, targets));
    let mut progress = Progress::new(flags.steps);
    run.on_finding(progress.warner());
    for number in 1..=flags.steps {
        let start = Instant::now();
        let batch = batches.step(number - 1)?;
        let step = run.step(&**model, optimizer, |optimizer| captured.step(optimizer, &batch))?;
        let seconds = start.elapsed().as_secs_f64();

        let due = number == flags.steps || number.is_multiple_of(*eval_every);
        let val_loss =
            if due { optimizer.autocast(|| batches.validation_loss(&**model))? } else { None };
        *totals = Totals {
            steps: number,
            skipped: totals.skipped + u32::from(step.skipped),
            tokens: totals.tokens + batches.tokens_per_step(),
            seconds: totals.seconds + seconds,
            loss: Some(step.loss),
            val_loss: val_loss.or(totals.val_loss),
        };
        run.log("tokens", totals.tokens as f64)?;
        run.log("step_ms", seconds * 1e3)?;
        val_loss.map_or(Ok(()), |loss| run.log("val_loss", loss))?;
        run.flush()?;
        progress.update(number, &step, totals.tokens as f64 / totals.seconds, val_loss);
        optimizer.check()?;
    }
    if let Some(why) = captured.obstacle() {
        say!("The step did not run as a CUDA graph, since {why}");
    }
    Ok(())
}

fn summary(
    setup: &Setup,
    totals: &Totals,
    findings: &[Finding],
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
        "peak_bytes": memory.peak,
        "reserved_bytes": memory.reserved,
        "saved_bytes": memory.peak_saved,
        "settings": setup.flags,
    });
    for (key, value) in hardware::description(device)?.as_object().into_iter().flatten() {
        summary[key] = value.clone();
    }
    Ok(summary)
}

fn sample(setup: &Setup) -> Result<()> {
    let Setup { model, optimizer, batches, sample: count, .. } = setup;
    let Some(tokenizer) = setup.files.tokenizer()?.filter(|_| *count > 0) else { return Ok(()) };
    let prompt = [batches.first_token()];
    let draw = || model.sample(&prompt, *count, SAMPLE_TEMPERATURE, tokenizer.vocabulary());
    let text = tokenizer.decode(&[&prompt, &optimizer.autocast(draw)?[..]].concat())?;
    say!("A sample:\n");
    // The data's control characters must not drive the terminal.
    show!("{}", text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}"));
    Ok(())
}
