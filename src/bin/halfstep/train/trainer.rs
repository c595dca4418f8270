//! The training loop, with its validations, its checkpoints and its verdict.

use std::time::Instant;

use anyhow::Result;
use halfstep::checkpoint::Signals;
use halfstep::lab::{Fault, Run};
use halfstep::optim::{Captured, Optimizer, Step};
use halfstep::text::{PackedBatch, Score};
use halfstep::{Error, ranks};

use super::progress::Progress;
use super::{Checkpointer, Plan, TrainState};

/// Takes the remaining steps, and fails if the run has diverged. If a signal stops the run first,
/// this saves a checkpoint and returns the signal's number.
pub fn train(
    state: &mut TrainState,
    run: &mut Run,
    checkpointer: &mut Checkpointer,
) -> Result<Option<u8>> {
    let model = state.model.clone();
    let Plan { flags, batches, device, .. } = &state.plan;
    let steps = flags.steps();
    let mut captured = Captured::new(flags.loss(&*model)).graphs(state.graphs);
    let mut progress = Progress::new(state.totals.steps, steps);
    run.on_finding(progress.warner());
    if !batches.corpus.is_on_disk() {
        // With the data in memory, a wait for a batch only means that the machine is busy.
        run.ignore(Fault::DataWait);
    }
    if state.totals.steps == 0 {
        let mut initial = None;
        // Inside the baseline, a validation changes no bit of the training.
        run.baseline(|| {
            initial = validate_start(state, &checkpointer.signals, &mut progress)?;
            probe(state)
        })?;
        state.totals.initial_val_loss = initial.filter(|loss| loss.is_finite());
    }
    state.totals.planned = Some(steps);
    let mut ahead = batches.prefetch_packed(state.totals.steps.into()..steps.into(), *device)?;
    let is_unfinished = |x: &TrainState| x.totals.steps < steps || x.totals.owes_validation;
    while is_unfinished(state) && state.optimizer.check().is_ok() {
        if !state.totals.owes_validation {
            let start = Instant::now();
            let batch = ahead.next().expect("there is a batch for each step");
            let batch = batch.map_err(|error| checkpointer.rescue(state, run, error))?;
            let work = |optimizer: &mut Optimizer| captured.step(optimizer, &batch);
            let step = run.step(&*model, &mut state.optimizer, work)?;
            count(state, run, &step, start.elapsed().as_secs_f64())?;
            progress.update(&state.totals, &step);
        }
        if state.totals.owes_validation {
            validate(state, run, &checkpointer.signals, &mut progress)
                .map_err(|error| checkpointer.rescue(state, run, error))?;
        }
        let memory = model.device().memory()?;
        let totals = &mut state.totals;
        totals.peak_bytes = totals.peak_bytes.max(memory.peak);
        totals.saved_bytes = totals.saved_bytes.max(memory.peak_saved);
        if let Some(error) = run.flush().err().filter(|_| totals.log_error.is_none()) {
            // The weights are worth more than their log.
            say!("warning: the run goes on, though its log cannot be written: {error}");
            totals.log_error = Some(error);
        }
        if !is_unfinished(state) {
            break;
        } else if let Some(signal) = checkpointer.signals.received() {
            checkpointer.reserved = None;
            return checkpointer.save_now(state, run).map(|()| Some(signal));
        }
        checkpointer.after_step(state, run)?;
    }
    captured.obstacle().inspect(|why| say!("The step did not run as a CUDA graph, since {why}"));
    drop((captured, ahead));
    match run.verdict(|| probe(state)) {
        Ok(()) => Ok(None),
        Err(error @ Error::Diverged(_)) => {
            // The diverged weights are saved for inspection. They never replace healthy ones.
            if state.totals.skipped < state.totals.steps {
                _ = checkpointer.save_now(state, run);
            }
            Err(error.into())
        }
        Err(error) => Err(checkpointer.rescue(state, run, error)),
    }
}

/// Takes the same steps as [`train`], to the bit, but prints nothing and saves nothing.
pub fn rehearse(state: &mut TrainState, run: &mut Run) -> Result<()> {
    let model = state.model.clone();
    let Plan { flags, batches, device, .. } = &state.plan;
    let mut captured = Captured::new(flags.loss(&*model)).graphs(state.graphs);
    run.baseline(|| probe(state))?;
    for batch in batches.prefetch_packed(0..flags.steps().into(), *device)? {
        if state.optimizer.check().is_err() {
            break;
        }
        let batch = batch?;
        let step = run.step(&*model, &mut state.optimizer, |x| captured.step(x, &batch))?;
        count(state, run, &step, 0.0)?;
        // Even the earlier validations are needed, since they draw stochastic roundings.
        if state.totals.owes_validation {
            score(state, run, |_, _| Ok(true))?;
        }
    }
    drop(captured);
    Ok(run.verdict(|| probe(state))?)
}

/// Adds a step to the totals and to the log.
fn count(state: &mut TrainState, run: &mut Run, step: &Step, seconds: f64) -> halfstep::Result<()> {
    let TrainState { plan: Plan { flags, batches, device, .. }, totals, .. } = state;
    totals.padding += batches.padding_in(totals.steps.into(), *device);
    totals.tokens += batches.tokens_in(totals.steps.into());
    totals.steps += 1;
    totals.skipped += u32::from(step.skipped);
    totals.seconds += seconds;
    totals.loss = Some(step.loss);
    let every = flags.eval_every.unwrap_or_default();
    let is_due = totals.steps == flags.steps() || totals.steps.is_multiple_of(every);
    totals.owes_validation = is_due && batches.held_out_tokens() > 0;
    run.log("tokens", totals.tokens as f64)?;
    run.log("step_ms", seconds * 1e3)
}

/// Measures the validation loss. If a signal interrupts that, a resumed run does it again.
fn validate(
    state: &mut TrainState,
    run: &mut Run,
    signals: &Signals,
    progress: &mut Progress,
) -> halfstep::Result<()> {
    if let Some(loss) = score(state, run, until_signal(signals, progress))? {
        progress.validated(loss);
    }
    Ok(())
}

/// Measures the validation loss before step 1, on the tokens of the validations before the last. It
/// belongs to no step, so the log does not get it.
fn validate_start(
    state: &TrainState,
    signals: &Signals,
    progress: &mut Progress,
) -> halfstep::Result<Option<f64>> {
    let Plan { flags, batches, .. } = &state.plan;
    if flags.eval_every == Some(0) || batches.held_out_tokens() == 0 {
        return Ok(None);
    }
    let score = score_held_out(state, false, until_signal(signals, progress))?;
    let loss = score.filter(|score| score.tokens > 0).map(|score| score.loss);
    Ok(loss.inspect(|&loss| progress.validated(loss)))
}

/// Returns a callback that shows a validation's progress, and lets it go on until a signal comes.
fn until_signal(
    signals: &Signals,
    progress: &mut Progress,
) -> impl FnMut(usize, usize) -> halfstep::Result<bool> {
    |done, batches| {
        progress.validating(done, batches);
        // Any collective call tells all ranks of a signal that one of them has received.
        ranks::gather(&()).map(|_| signals.received().is_none())
    }
}

/// Scores the held-out tokens, unless `goes_on` says to stop. That is called with the number of
/// batches that are done, and the number of all.
fn score_held_out(
    state: &TrainState,
    is_last: bool,
    mut goes_on: impl FnMut(usize, usize) -> halfstep::Result<bool>,
) -> halfstep::Result<Option<Score>> {
    let TrainState { plan: Plan { flags, batches, .. }, model, optimizer, .. } = state;
    let rows = batches.validation(flags.validation_tokens(batches, is_last));
    optimizer.autocast(|| rows.score_while(&**model, |done| goes_on(done, rows.batches())))
}

/// Validates the latest step: it logs the loss, and keeps the weights if they are the best so far.
fn score(
    state: &mut TrainState,
    run: &mut Run,
    goes_on: impl FnMut(usize, usize) -> halfstep::Result<bool>,
) -> halfstep::Result<Option<f64>> {
    let score = score_held_out(state, state.totals.steps == state.plan.flags.steps(), goes_on)?;
    let TrainState { totals, best, .. } = state;
    totals.owes_validation = score.is_none();
    // In a legacy run, all the held-out tokens may lie in a prompt.
    let Some(Score { loss, tokens: tokens @ 1.., .. }) = score else { return Ok(None) };
    totals.val_loss = Some(loss);
    totals.val_tokens = Some(tokens);
    if let Some(best) = best
        && loss < totals.best.map_or(f64::INFINITY, |(_, lowest)| lowest)
    {
        best.keep()?;
        totals.best = Some((totals.steps, loss));
    }
    run.log("val_loss", loss).map(|()| Some(loss))
}

/// Computes the losses on the batches of a few steps in the run's last twentieth. The start and the
/// end of the run are both scored on these, so the choice of batches does not affect the difference.
fn probe(state: &TrainState) -> halfstep::Result<Vec<f64>> {
    let TrainState { plan: Plan { flags, batches, device, .. }, model, optimizer, .. } = state;
    let of_micro = |micro: &PackedBatch| {
        let [ids, positions, places, targets, weight] =
            micro.each_ref().map(|x| x.to_device(*device));
        let micro = [ids?, positions?, places?, targets?, weight?];
        optimizer.autocast(|| flags.loss(&**model)(&micro))?.item()
    };
    let of_step = |step: u32| {
        let micro_batches = batches.packed_step(step.into(), *device)?;
        let total: halfstep::Result<f64> = micro_batches.iter().map(of_micro).sum();
        Ok(total? / flags.accumulate as f64)
    };
    let last = flags.steps().div_ceil(20);
    let count = last.min(8);
    (0..count).map(|i| of_step(flags.steps() - last + i * (last / count))).collect()
}
