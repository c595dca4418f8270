//! When a run saves checkpoints, and what a resumed one must share with it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use halfstep::checkpoint::{Checkpoints, Signals};
use halfstep::lab::Run;
use halfstep::models::LanguageModel;
use halfstep::optim::Optimizer;
use halfstep::ranks;

use super::flags::{Curve, Flags};
use super::{Setup, Totals, folder, together};

const INTERVAL: Duration = Duration::from_secs(600);

/// Settings that a resumed run may change.
const FREE: [&str; 8] = [
    "--eval-every",
    "--checkpoint-every",
    "--resume",
    "--watch",
    "--shard",
    "--reduce-dtype",
    "--batch",
    "--accumulate",
];

pub struct Keeper {
    folder: PathBuf,
    checkpoints: Checkpoints,
    signals: Signals,
    /// When the clock asks for the next checkpoint.
    due: Instant,
}

impl Keeper {
    pub fn open(folder: &Path, Setup { flags, settings, batches, .. }: &Setup) -> Result<Self> {
        let rows = "the global batch (--batch × --accumulate × ranks)";
        let mut checkpoints = Checkpoints::open(folder)?.setting(rows, batches.rows());
        for (name, value) in settings.iter().filter(|(name, _)| !FREE.contains(&name.as_str())) {
            // At a constant rate, a run can be made longer.
            if name != "--steps" || flags.schedule == Curve::Cosine {
                checkpoints = checkpoints.setting(name, value);
            }
        }
        // A rank that dies takes the others with it, and none can save then. So a job saves its first step.
        let due = Instant::now() + if ranks::count() > 1 { Duration::ZERO } else { INTERVAL };
        Ok(Self { folder: folder.into(), checkpoints, signals: Signals::catch()?, due })
    }

    /// Goes back to the newest whole checkpoint, and says whether there was one.
    pub fn resume(
        &mut self,
        setup: &mut Setup,
        run: &mut Run,
        totals: &mut Totals,
    ) -> Result<bool> {
        let found =
            self.checkpoints.resume(&*setup.model, &mut [&mut setup.optimizer, run, totals]);
        let found = found.map_err(|error| match error.to_string() {
            words if words.contains("--warmup was") => {
                anyhow!("{words}. The default --warmup follows --steps, so give the old one")
            }
            _ => error.into(),
        })?;
        ensure!(
            totals.steps <= setup.flags.steps,
            "cannot resume: the run has taken {} steps, which is past --steps",
            totals.steps
        );
        Ok(found.is_some())
    }

    /// For the time after the last step.
    pub fn signal(&self) -> Option<u8> {
        self.signals.received_here()
    }

    /// After each step. Gives the signal that asks the run to stop, once its checkpoint is on the disk.
    pub fn tend(
        &mut self,
        flags: &Flags,
        model: &dyn LanguageModel,
        (optimizer, run): (&mut Optimizer, &mut Run),
        totals: &mut Totals,
    ) -> Result<Option<u8>> {
        let (step, is_last) = (totals.steps, totals.steps == flags.steps);
        let is_due = match flags.checkpoint_every {
            Some(every) => step.is_multiple_of(every),
            None => ranks::gather(&(Instant::now() >= self.due))?[0],
        };
        let signal = self.signals.received();
        if is_due || is_last || signal.is_some() {
            if flags.data.is_none() {
                together(folder::keep_text(&self.folder))?;
            }
            self.checkpoints.save(step.into(), model, &mut [optimizer, run, totals])?;
            self.due = Instant::now() + INTERVAL;
        }
        if is_last || signal.is_some() {
            self.checkpoints.wait()
        } else {
            self.checkpoints.poll()
        }?;
        Ok(signal.filter(|_| !is_last))
    }
}
