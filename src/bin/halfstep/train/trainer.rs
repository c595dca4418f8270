//! The training loop, with its validations, its checkpoints and its end.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use halfstep::lab::{Fault, Run};
use halfstep::models::LanguageModel;
use halfstep::optim::{Captured, Optimizer, Step};
use halfstep::ranks;
use halfstep::text::{Batches, MicroBatch, Score};

use super::checkpointer::Checkpointer;
use super::flags::Flags;
use super::progress::{Progress, Totals};
use super::setup::Setup;

pub struct Trainer<'a, 'k> {
    flags: &'a Flags,
    model: &'a dyn LanguageModel,
    optimizer: &'a mut Optimizer,
    batches: &'a Arc<Batches>,
    has_graph: bool,
    run: &'a mut Run,
    totals: &'a mut Totals,
    checkpointer: &'a mut Checkpointer<'k>,
}

impl<'a, 'k> Trainer<'a, 'k> {
    pub fn new(
        setup: &'a mut Setup,
        run: &'a mut Run,
        totals: &'a mut Totals,
        checkpointer: &'a mut Checkpointer<'k>,
    ) -> Self {
        let Setup { flags, model, optimizer, batches, has_graph, .. } = setup;
        let model = &**model;
        Self { flags, model, optimizer, batches, has_graph: *has_graph, run, totals, checkpointer }
    }

    /// Takes the remaining steps, and fails if the run has diverged. If a signal stops the run
    /// first, this saves a checkpoint and returns the signal's number.
    pub fn train(&mut self) -> Result<Option<u8>> {
        let steps = self.flags.steps();
        let device = self.model.device();
        let mut captured = Captured::new(self.flags.loss(self.model)).graph(self.has_graph);
        let mut progress = Progress::new(self.totals.steps, steps);
        self.run.on_finding(progress.warner());
        if !self.batches.corpus.is_on_disk() {
            // With the data in memory, a wait for a batch only means that the machine is busy.
            self.run.ignore(Fault::DataWait);
        }
        if self.totals.steps == 0 {
            self.run.baseline(|| probe(self.flags, self.model, self.optimizer, self.batches))?;
        }
        self.totals.planned = Some(steps);
        let mut ahead = self.batches.prefetch(self.totals.steps.into()..steps.into(), device)?;
        while self.is_unfinished() && self.optimizer.check().is_ok() {
            if !self.totals.owes_validation {
                let start = Instant::now();
                let batch =
                    ahead.next().expect("as many as the steps").map_err(|x| self.rescue(x))?;
                let work = |optimizer: &mut Optimizer| captured.step(optimizer, &batch);
                let step = self.run.step(self.model, self.optimizer, work)?;
                self.count(&step, start.elapsed().as_secs_f64())?;
                progress.update(self.totals, &step);
            }
            self.validate(&mut progress).map_err(|error| self.rescue(error))?;
            let memory = device.memory()?;
            self.totals.peak_bytes = self.totals.peak_bytes.max(memory.peak);
            self.totals.saved_bytes = self.totals.saved_bytes.max(memory.peak_saved);
            if let Err(error) = self.run.flush() {
                // The run goes on, because the weights are worth more than their log.
                self.totals.log_error.get_or_insert_with(|| {
                    say!("warning: the run goes on, though its log cannot be written: {error}");
                    error
                });
            }
            if !self.is_unfinished() {
                break;
            } else if let Some(signal) = self.checkpointer.signals.received() {
                self.checkpointer.reserved = None;
                return self.save_checkpoint().map(|()| Some(signal));
            }
            let Self { flags, model, optimizer, run, totals, checkpointer, .. } = self;
            checkpointer.after_step(
                flags,
                totals.steps,
                *model,
                &mut [*optimizer, *run, *totals],
            )?;
        }
        if let Some(why) = captured.obstacle() {
            say!("The step did not run as a CUDA graph, since {why}");
        }
        drop((captured, ahead));
        self.judge().map(|()| None)
    }

    fn is_unfinished(&self) -> bool {
        self.totals.steps < self.flags.steps() || self.totals.owes_validation
    }

    pub fn save_checkpoint(&mut self) -> Result<()> {
        let Self { model, optimizer, run, totals, checkpointer, .. } = self;
        checkpointer.save_now(totals.steps, *model, &mut [*optimizer, *run, *totals])
    }

    /// Saves a checkpoint after an error between two steps, and returns the error. Among ranks it
    /// cannot save, since the others may not have the error.
    fn rescue(&mut self, error: halfstep::Error) -> anyhow::Error {
        if ranks::count() == 1 && self.totals.steps > 0 && self.save_checkpoint().is_ok() {
            say!("Saved a checkpoint of step {}", self.totals.steps);
        }
        error.into()
    }

    fn count(&mut self, step: &Step, seconds: f64) -> halfstep::Result<()> {
        let totals = &mut *self.totals;
        totals.tokens += self.batches.tokens_in(totals.steps.into());
        totals.steps += 1;
        totals.skipped += u32::from(step.skipped);
        totals.seconds += seconds;
        totals.loss = Some(step.loss);
        let every = self.flags.eval_every.unwrap_or_default();
        let is_due = totals.steps == self.flags.steps() || totals.steps.is_multiple_of(every);
        totals.owes_validation = is_due && self.batches.held_out_tokens() > 0;
        self.run.log("tokens", totals.tokens as f64)?;
        self.run.log("step_ms", seconds * 1e3)
    }

    /// Runs the validation that is due, if any. If a signal interrupts it, a resumed run does it
    /// again.
    fn validate(&mut self, progress: &mut Progress) -> halfstep::Result<()> {
        if !self.totals.owes_validation {
            return Ok(());
        }
        let is_last = self.totals.steps == self.flags.steps();
        let rows = self.batches.validation(self.flags.validation_tokens(self.batches, is_last));
        let goes_on = |done| {
            progress.validating(done, rows.batches());
            // Any collective call tells all ranks of a signal that one of them has received.
            ranks::gather(&()).map(|_| self.checkpointer.signals.received().is_none())
        };
        let score = self.optimizer.autocast(|| rows.score_while(self.model, goes_on))?;
        let Some(Score { loss, tokens, .. }) = score else { return Ok(()) };
        self.totals.owes_validation = false;
        // In a legacy run, all the held-out tokens may lie in a prompt.
        if tokens > 0 {
            self.totals.val_loss = Some(loss);
            self.totals.val_tokens = Some(tokens);
            self.run.log("val_loss", loss)?;
            progress.validated(loss);
        }
        Ok(())
    }

    fn judge(&mut self) -> Result<()> {
        let probe = || probe(self.flags, self.model, self.optimizer, self.batches);
        match self.run.verdict(probe) {
            Ok(()) => Ok(()),
            Err(error @ halfstep::Error::Diverged(_)) => {
                // Save the diverged weights for inspection. This never replaces a healthy
                // checkpoint.
                if self.totals.skipped < self.totals.steps {
                    _ = self.save_checkpoint();
                }
                Err(error.into())
            }
            Err(error) => Err(self.rescue(error)),
        }
    }
}

/// Computes the model's losses on the batches of a few steps in the run's last twentieth. The run
/// is scored on these at its start and at its end, so that the choice of batches does not affect
/// the difference.
fn probe(
    flags: &Flags,
    model: &dyn LanguageModel,
    optimizer: &Optimizer,
    batches: &Batches,
) -> halfstep::Result<Vec<f64>> {
    let of_micro = |micro: &MicroBatch| {
        let [ids, targets, weight] = micro.each_ref().map(|x| x.to_device(model.device()));
        optimizer.autocast(|| flags.loss(model)(&[ids?, targets?, weight?]))?.item()
    };
    let of_step = |step| {
        let total = batches.step(step)?.iter().map(of_micro).sum::<halfstep::Result<f64>>()?;
        Ok(total / flags.accumulate as f64)
    };
    let last = flags.steps().div_ceil(20);
    let first = flags.steps() - last;
    let count = last.min(8);
    (0..count).map(|i| of_step((first + i * (last / count)).into())).collect()
}
