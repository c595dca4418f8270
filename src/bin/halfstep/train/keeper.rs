//! When a run saves checkpoints, and what a resumed one must share with it.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use halfstep::checkpoint::{Checkpoints, Signals};
use halfstep::lab::Run;
use halfstep::models::LanguageModel;
use halfstep::optim::Optimizer;
use serde_json::{Value, json};

use super::flags::{Curve, Flags};
use super::{Setup, Totals};

const INTERVAL: Duration = Duration::from_secs(600);

/// Settings that change no bit of the training, or that something else stands for.
const FREE: [&str; 16] = [
    "eval_every",
    "checkpoint_every",
    "resume",
    "watch",
    "tensorboard",
    "sample",
    "recompute",
    "offload",
    "memory",
    "data",
    "from",
    "model",
    "layers",
    "heads",
    "width",
    "qk_layernorm",
];

pub struct Keeper {
    checkpoints: Checkpoints,
    signals: Signals,
    last: Instant,
}

/// Of a model folder's weights.
fn checksum(folder: &Path) -> std::io::Result<u32> {
    let mut files =
        folder.read_dir()?.map(|file| Ok(file?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| path.extension().is_some_and(|end| end == "safetensors"));
    files.sort();
    let mut sum = crc32c::Crc32cWriter::new(std::io::sink());
    for path in files {
        std::io::copy(&mut std::fs::File::open(path)?, &mut sum)?;
    }
    Ok(sum.crc32c())
}

impl Keeper {
    pub fn open(folder: &Path, setup: &Setup) -> Result<Self> {
        let (tokens, config) = (&setup.batches.tokens, setup.model.config());
        let ([layers, width, _], mut checkpoints) = (config.shape(), Checkpoints::open(folder)?);
        let Value::Object(settings) = json!(setup.flags) else {
            unreachable!("flags are a struct")
        };
        for (key, value) in settings.iter().filter(|(key, _)| !FREE.contains(&key.as_str())) {
            // At a constant rate, a run can be made longer.
            if key != "steps" || setup.flags.schedule == Curve::Cosine {
                checkpoints = checkpoints.setting(&format!("--{}", key.replace('_', "-")), value);
            }
        }
        let Value::Object(model) = config.to_json() else { unreachable!("a config is an object") };
        let checkpoints = model.iter().fold(checkpoints, |all, (key, value)| {
            all.setting(&format!("the model's {key}"), value)
        });
        let checkpoints =
            checkpoints.setting("--layers", layers).setting("--width", width).setting(
                "--data",
                format!("{} tokens with the checksum {:08x}", tokens.len, tokens.checksum),
            );
        let checkpoints = match &setup.base {
            Some(base) => checkpoints
                .setting("--from", format!("weights with the checksum {:08x}", checksum(base)?)),
            None => checkpoints,
        };
        Ok(Self { checkpoints, signals: Signals::catch()?, last: Instant::now() })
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

    pub fn signal(&self) -> Option<u8> {
        self.signals.received()
    }

    /// After each step. Gives the signal that asks the run to stop, once its checkpoint is on the disk.
    pub fn tend(
        &mut self,
        flags: &Flags,
        model: &dyn LanguageModel,
        (optimizer, run): (&mut Optimizer, &mut Run),
        totals: &mut Totals,
    ) -> Result<Option<u8>> {
        let (step, signal) = (totals.steps, self.signal());
        let is_last = step == flags.steps;
        let is_due = flags
            .checkpoint_every
            .map_or(self.last.elapsed() >= INTERVAL, |every| step.is_multiple_of(every));
        if is_due || is_last || signal.is_some() {
            self.checkpoints.save(step.into(), model, &mut [optimizer, run, totals])?;
            self.last = Instant::now();
        }
        if is_last || signal.is_some() {
            self.checkpoints.wait()
        } else {
            self.checkpoints.check()
        }?;
        Ok(signal.filter(|_| !is_last))
    }
}
