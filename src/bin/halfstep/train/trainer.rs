//! The training loop, with its validations, its checkpoints and its end.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use halfstep::lab::{Fault, Run};
use halfstep::models::LanguageModel;
use halfstep::optim::{Captured, Optimizer, Step};
use halfstep::ranks;
use serde::{Deserialize, Serialize};

use super::batches::{Batches, Micro, loss};
use super::keeper::Keeper;
use super::progress::Progress;
use super::{Flags, Setup};
use crate::data::Score;

/// What the steps so far add up to. A loss that is not finite comes back from a checkpoint as none.
#[derive(Default, Serialize, Deserialize)]
pub struct Totals {
    pub steps: u32,
    /// What `--steps` was.
    pub planned: Option<u32>,
    pub skipped: u32,
    pub tokens: u64,
    pub seconds: f64,
    pub loss: Option<f64>,
    pub val_loss: Option<f64>,
    pub val_tokens: Option<usize>,
    /// Whether the latest step's validation is still to do, as it is when a signal has cut it short.
    #[serde(default)]
    pub owes_validation: bool,
    pub peak_bytes: usize,
    pub saved_bytes: usize,
    /// Why a step is first missing from the log.
    #[serde(skip)]
    pub log_error: Option<halfstep::Error>,
}

pub struct Trainer<'a, 'k> {
    flags: &'a Flags,
    model: &'a dyn LanguageModel,
    optimizer: &'a mut Optimizer,
    batches: &'a Arc<Batches>,
    has_graph: bool,
    run: &'a mut Run,
    totals: &'a mut Totals,
    keeper: &'a mut Keeper<'k>,
}

impl<'a, 'k> Trainer<'a, 'k> {
    pub fn new(
        setup: &'a mut Setup,
        run: &'a mut Run,
        totals: &'a mut Totals,
        keeper: &'a mut Keeper<'k>,
    ) -> Self {
        let Setup { flags, model, optimizer, batches, has_graph, .. } = setup;
        Self {
            flags,
            model: &**model,
            optimizer,
            batches,
            has_graph: *has_graph,
            run,
            totals,
            keeper,
        }
    }

    /// Takes the remaining steps, and fails if the run has diverged. If a signal stops it first, it
    /// gives that, once a checkpoint is on the disk.
    pub fn train(&mut self) -> Result<Option<u8>> {
        let (steps, device) = (self.flags.steps(), self.model.device());
        let mut captured = Captured::new(loss(self.model, self.flags)).graph(self.has_graph);
        let mut progress = Progress::new(self.totals.steps, steps);
        self.run.on_finding(progress.warner());
        if !self.batches.corpus.tokens.is_on_disk() {
            // Any wait is then for a core, on a busy machine.
            self.run.ignore(Fault::DataWait);
        }
        if self.totals.steps == 0 {
            self.run.baseline(|| probe(self.flags, self.model, self.optimizer, self.batches))?;
        }
        self.totals.planned = Some(steps);
        let mut ahead = self.batches.from(self.totals.steps..steps, device)?;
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
                // The weights are worth more than their log.
                self.totals.log_error.get_or_insert_with(|| {
                    say!("warning: the run goes on, though its log cannot be written: {error}");
                    error
                });
            }
            if !self.is_unfinished() {
                break;
            } else if let Some(signal) = self.keeper.signals.received() {
                self.keeper.reserved = None;
                return self.save_checkpoint().map(|()| Some(signal));
            }
            let Self { flags, model, optimizer, run, totals, keeper, .. } = self;
            keeper.tend(flags, totals.steps, *model, &mut [*optimizer, *run, *totals])?;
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
        let Self { model, optimizer, run, totals, keeper, .. } = self;
        keeper.save_now(totals.steps, *model, &mut [*optimizer, *run, *totals])
    }

    /// Keeps the steps so far, after an error between two of them. Among ranks it cannot, since the others
    /// may not have the error.
    fn rescue(&mut self, error: halfstep::Error) -> anyhow::Error {
        if ranks::count() == 1 && self.totals.steps > 0 && self.save_checkpoint().is_ok() {
            say!("Saved a checkpoint of step {}", self.totals.steps);
        }
        error.into()
    }

    fn count(&mut self, step: &Step, seconds: f64) -> halfstep::Result<()> {
        let totals = &mut *self.totals;
        totals.tokens += self.batches.tokens_in(totals.steps);
        totals.steps += 1;
        totals.skipped += u32::from(step.skipped);
        totals.seconds += seconds;
        totals.loss = Some(step.loss);
        let every = self.flags.eval_every.unwrap_or_default();
        let is_due = totals.steps == self.flags.steps() || totals.steps.is_multiple_of(every);
        totals.owes_validation = is_due && self.batches.held_out.len() > 0;
        self.run.log("tokens", totals.tokens as f64)?;
        self.run.log("step_ms", seconds * 1e3)
    }

    /// Takes the validation that is due, if one is. A signal leaves it to a resumed run.
    fn validate(&mut self, progress: &mut Progress) -> halfstep::Result<()> {
        if !self.totals.owes_validation {
            return Ok(());
        }
        let [earlier, last] = self.batches.validation_limits(self.flags);
        let windows = self.batches.validation(if self.totals.steps == self.flags.steps() {
            last
        } else {
            earlier
        });
        let goes_on = |done| {
            progress.validating(done, windows.batches());
            // Any collective call tells all ranks of a signal that one has had.
            ranks::gather(&()).map(|_| self.keeper.signals.received().is_none())
        };
        let score = self.optimizer.autocast(|| windows.score(self.model, goes_on))?;
        let Some(Score { loss, tokens }) = score else { return Ok(()) };
        self.totals.owes_validation = false;
        // An older run's held-out tokens may all lie in a prompt.
        if tokens > 0 {
            (self.totals.val_loss, self.totals.val_tokens) = (Some(loss), Some(tokens));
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
                // Its weights can then be looked at. This pushes out no healthy checkpoint.
                if self.totals.skipped < self.totals.steps {
                    _ = self.save_checkpoint();
                }
                Err(error.into())
            }
            Err(error) => Err(self.rescue(error)),
        }
    }
}

/// The model's losses on the batches of a few steps in the run's last twentieth. The start and the end
/// are both scored on those, so that the choice of batches has no part in their difference.
fn probe(
    flags: &Flags,
    model: &dyn LanguageModel,
    optimizer: &Optimizer,
    batches: &Batches,
) -> halfstep::Result<Vec<f64>> {
    let of_micro = |micro: &Micro| {
        let [ids, targets, weight] = micro.each_ref().map(|x| x.to_device(model.device()));
        let micro = [ids?, targets?, weight?];
        optimizer.autocast(|| loss(model, flags)(&micro))?.item()
    };
    let of_step = |step| {
        let total = batches.step(step)?.iter().map(of_micro).sum::<halfstep::Result<f64>>()?;
        Ok(total / flags.accumulate as f64)
    };
    let last = flags.steps().div_ceil(20);
    let (first, count) = (flags.steps() - last, last.min(8));
    (0..count).map(|i| of_step(first + i * (last / count))).collect()
}
