//! When a run saves checkpoints, and how it resumes from one.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use halfstep::check::Machine;
use halfstep::checkpoint::{Checkpoints, Part, Signals};
use halfstep::lab::Run;
use halfstep::{Error, ranks};

use super::best::BestWeights;
use super::flags::Curve;
use super::{Plan, TrainState, disk_space, previous, together};
use crate::folder::Folder;
use crate::streams::plural;

const INTERVAL: Duration = Duration::from_secs(600);

pub struct Checkpointer<'a> {
    pub folder: &'a Folder,
    pub signals: Signals,
    /// A file that reserves disk space for the model until the model is saved.
    pub reserved: Option<File>,
    checkpoints: Checkpoints,
    /// Whether the tokenizer and any built-in text have been saved.
    has_kept_inputs: bool,
    /// The time at which the next checkpoint is due, unless `--checkpoint-every` is given.
    due: Instant,
}

impl<'a> Checkpointer<'a> {
    pub fn open(folder: &'a Folder, state: &TrainState) -> Result<Self> {
        let Plan { flags, settings, previous, .. } = &state.plan;
        let mut checkpoints = Checkpoints::open(&folder.path)?;
        // Whether `--steps` may change is for `resume` to judge, so the old value is given here.
        // The runs of a sweep store it even at the start, since their length may never change.
        let known = if previous.has_checkpoint { &previous.settings } else { settings };
        let steps =
            known.get_key_value("--steps").filter(|_| previous.has_checkpoint || flags.is_trial);
        for (name, value) in previous::fixed(settings).iter().chain(steps) {
            checkpoints = checkpoints.setting(name, value);
        }
        Ok(Self {
            folder,
            signals: Signals::catch()?,
            reserved: disk_space::reserve(&folder.path, state),
            checkpoints,
            has_kept_inputs: false,
            // A rank that dies takes the others with it, so several ranks save their first step.
            due: Instant::now() + if ranks::count() > 1 { Duration::ZERO } else { INTERVAL },
        })
    }

    /// Restores the newest whole checkpoint, if there is one.
    pub fn resume(&mut self, state: &mut TrainState, run: &mut Run) -> Result<()> {
        let TrainState {
            plan: Plan { flags, previous, .. }, model, optimizer, totals, best, ..
        } = state;
        let name = self.folder.path.display();
        let steps = flags.steps();
        let mut parts: Vec<&mut dyn Part> = vec![optimizer, run, totals];
        parts.extend(best.as_mut().map(BestWeights::part));
        if self.checkpoints.resume(&**model, &mut parts)?.is_none() {
            ensure!(
                !previous.has_model || flags.is_trial,
                "{name} has a finished model and no whole checkpoint, and starting over would replace it; choose another --out, or remove its model/"
            );
            say!("There is no whole checkpoint in {name}, so the run starts at step 1");
            return Ok(());
        }
        let planned = totals.planned.or(previous.number("--steps")).unwrap_or(steps);
        let has_finished =
            previous.finished.is_some() || previous.has_model && totals.steps == planned;
        let is_extended = has_finished && steps > planned;
        ensure!(
            steps == planned || is_extended || flags.schedule == Curve::Constant,
            "cannot resume: --steps was {planned}, and is now {steps}"
        );
        ensure!(
            totals.steps <= steps,
            "cannot resume: the run has taken {}, which is past --steps",
            plural(totals.steps, "step")
        );
        say!("Resuming from the checkpoint of step {}", totals.steps);
        if is_extended && flags.schedule == Curve::Cosine {
            say!("From here on, the rate follows a cosine over all {steps} steps");
        }
        Ok(())
    }

    /// Saves a checkpoint if one is due. It is called after each step but the last. A failure to
    /// save does not end the run, because ending it would lose as much as any later mishap could.
    pub fn after_step(&mut self, state: &mut TrainState, run: &mut Run) -> Result<()> {
        let is_due = match state.plan.flags.checkpoint_every {
            Some(every) => state.totals.steps.is_multiple_of(every),
            None => ranks::gather(&(Instant::now() >= self.due))?[0],
        };
        warn(if is_due { self.checkpoints.wait() } else { self.checkpoints.poll() });
        if is_due {
            // To write in the background, rank 0 needs memory for a copy of everything.
            let has_memory = Machine::free_memory() / 2 > state.checkpoint_bytes();
            warn(self.save(state, run, ranks::gather(&has_memory)?[0]));
            self.due = Instant::now() + INTERVAL;
        }
        Ok(())
    }

    /// Saves a checkpoint, and waits until it is on the disk. A failure is returned on all ranks.
    pub fn save_now(&mut self, state: &mut TrainState, run: &mut Run) -> Result<()> {
        warn(self.checkpoints.wait());
        together(self.save(state, run, false))
    }

    /// Saves a checkpoint after an error between two steps, and returns the error. Among ranks it
    /// cannot save, since the others may not have the error.
    pub fn rescue(&mut self, state: &mut TrainState, run: &mut Run, error: Error) -> anyhow::Error {
        if ranks::count() == 1 && state.totals.steps > 0 && self.save_now(state, run).is_ok() {
            say!("Saved a checkpoint of step {}", state.totals.steps);
        }
        error.into()
    }

    fn save(&mut self, state: &mut TrainState, run: &mut Run, in_background: bool) -> Result<()> {
        let Plan { flags, previous, batches, .. } = &state.plan;
        if !self.has_kept_inputs {
            let text = flags.data.is_empty().then(|| previous.built_in_text());
            together(self.folder.keep_inputs(&batches.corpus.tokenizer_files, text))?;
            self.has_kept_inputs = true;
        }
        disk_space::clear_for_checkpoint(&self.folder.path, state.checkpoint_bytes());
        let save = if in_background { Checkpoints::save } else { Checkpoints::save_now };
        let TrainState { model, optimizer, totals, best, .. } = state;
        let step = totals.steps.into();
        let mut parts: Vec<&mut dyn Part> = vec![optimizer, run, totals];
        parts.extend(best.as_mut().map(BestWeights::part));
        Ok(save(&mut self.checkpoints, step, &**model, &mut parts)?)
    }
}

fn warn(saved: Result<(), impl std::fmt::Display>) {
    if let Err(error) = saved {
        say!("warning: a checkpoint was not saved, and the run goes on without it: {error:#}");
    }
}
