//! When a run saves checkpoints, and how it goes back to one.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use halfstep::checkpoint::{Checkpoints, Part, Signals};
use halfstep::lab::Run;
use halfstep::models::LanguageModel;
use halfstep::ranks;

use super::flags::{Curve, Flags};
use super::{Setup, Totals, earlier, room, together};
use crate::data::{BUILT_IN, Files};
use crate::folder::Folder;
use crate::hardware;

const INTERVAL: Duration = Duration::from_secs(600);

pub struct Keeper<'a> {
    pub folder: &'a Folder,
    pub signals: Signals,
    /// It holds the model's room on the disk until that is saved.
    pub reserved: Option<File>,
    checkpoints: Checkpoints,
    /// The tokenizer and any built-in text, until the first checkpoint has saved them.
    inputs: Option<(Files, Option<String>)>,
    /// About how many bytes a checkpoint has.
    size: u64,
    /// When the clock asks for the next checkpoint.
    due: Instant,
}

impl<'a> Keeper<'a> {
    pub fn open(folder: &'a Folder, setup: &Setup) -> Result<Self> {
        let Setup { flags, settings, earlier, batches, .. } = setup;
        let mut checkpoints = Checkpoints::open(&folder.path)?;
        // A sweep's runs keep their length. Others may not, which `resume` judges, so here it must match.
        let known = if earlier.has_checkpoint { &earlier.settings } else { settings };
        let steps =
            known.get_key_value("--steps").filter(|_| earlier.has_checkpoint || flags.is_trial);
        for (name, value) in earlier::fixed(settings).iter().chain(steps) {
            checkpoints = checkpoints.setting(name, value);
        }
        let text = flags.data.is_empty().then(|| earlier.text.clone().unwrap_or(BUILT_IN.into()));
        Ok(Self {
            folder,
            signals: Signals::catch()?,
            reserved: room::reserve(&folder.path, setup),
            checkpoints,
            inputs: Some((batches.corpus.files.clone(), text)),
            size: setup.checkpoint_bytes(),
            // A rank that dies takes the others with it, and none can save then. So a job saves its first step.
            due: Instant::now() + if ranks::count() > 1 { Duration::ZERO } else { INTERVAL },
        })
    }

    /// Goes back to the newest whole checkpoint, if there is one.
    pub fn resume(&mut self, setup: &mut Setup, run: &mut Run, totals: &mut Totals) -> Result<()> {
        let Setup { flags, earlier, model, optimizer, .. } = setup;
        let (name, steps) = (self.folder.path.display(), flags.steps());
        if self.checkpoints.resume(&**model, &mut [optimizer, run, totals])?.is_none() {
            ensure!(
                !earlier.has_model || flags.is_trial,
                "{name} has a finished model and no whole checkpoint, and starting over would replace it; choose another --out, or remove its model/"
            );
            say!("There is no whole checkpoint in {name}, so the run starts at step 1");
            return Ok(());
        }
        let planned = totals.planned.or(earlier.number("--steps")).unwrap_or(steps);
        let has_finished =
            earlier.finished.is_some() || earlier.has_model && totals.steps == planned;
        let is_extended = has_finished && steps > planned;
        ensure!(
            steps == planned || is_extended || flags.schedule == Curve::Constant,
            "cannot resume: --steps was {planned}, and is now {steps}"
        );
        ensure!(
            totals.steps <= steps,
            "cannot resume: the run has taken {} steps, which is past --steps",
            totals.steps
        );
        say!("Resuming from the checkpoint of step {}", totals.steps);
        if is_extended && flags.schedule == Curve::Cosine {
            say!("From here on, the rate follows a cosine over all {steps} steps");
        }
        Ok(())
    }

    /// After each step but the last. A checkpoint that cannot be written does not end the run, which
    /// would lose as much as any later mishap could.
    pub fn tend(
        &mut self,
        flags: &Flags,
        step: u32,
        model: &dyn LanguageModel,
        parts: &mut [&mut dyn Part],
    ) -> Result<()> {
        let is_due = match flags.checkpoint_every {
            Some(every) => step.is_multiple_of(every),
            None => ranks::gather(&(Instant::now() >= self.due))?[0],
        };
        warn(
            if is_due { self.checkpoints.wait() } else { self.checkpoints.poll() }
                .map_err(Into::into),
        );
        if is_due {
            // Writing in the background takes a copy of everything.
            let has_memory = hardware::free_memory() / 2 > self.size;
            warn(self.save(step, model, parts, has_memory));
            self.due = Instant::now() + INTERVAL;
        }
        Ok(())
    }

    /// Saves a checkpoint, and waits until it is on the disk. If that fails, it does on all ranks.
    pub fn save_now(
        &mut self,
        step: u32,
        model: &dyn LanguageModel,
        parts: &mut [&mut dyn Part],
    ) -> Result<()> {
        warn(self.checkpoints.wait().map_err(Into::into));
        together(self.save(step, model, parts, false))
    }

    fn save(
        &mut self,
        step: u32,
        model: &dyn LanguageModel,
        parts: &mut [&mut dyn Part],
        in_background: bool,
    ) -> Result<()> {
        if let Some((tokenizer, text)) = &self.inputs {
            together(self.folder.keep_inputs(tokenizer, text.as_deref()))?;
            self.inputs = None;
        }
        room::clear_for_checkpoint(&self.folder.path, self.size);
        let save = if in_background { Checkpoints::save } else { Checkpoints::save_now };
        Ok(save(&mut self.checkpoints, step.into(), model, parts)?)
    }
}

fn warn(saved: Result<()>) {
    if let Err(error) = saved {
        say!("warning: a checkpoint was not saved, and the run goes on without it: {error:#}");
    }
}
