//! Saving all that a run depends on, so that it can go on to the same bits.
//!
//! ```
//! use halfstep::checkpoint::Checkpoints;
//! use halfstep::nn::{Layer, Linear, Module};
//! use halfstep::optim::{AdamW, Optimizer};
//! use halfstep::{Device, Tensor};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let model = Linear::new(4, 1, Device::Cpu)?;
//! let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01));
//! let mut losses: Vec<f64> = Vec::new();
//! let mut checkpoints = Checkpoints::open(&folder)?.setting("batch", 8);
//! let done = checkpoints.resume(&model, &mut [&mut optimizer, &mut losses])?;
//! for step in done.unwrap_or(0) + 1..=100 {
//!     optimizer.backward(&model.forward(&Tensor::randn(&[8, 4], Device::Cpu)?)?.norm(..)?)?;
//!     losses.push(optimizer.step()?.loss);
//!     if step % 50 == 0 {
//!         checkpoints.save(step, &model, &mut [&mut optimizer, &mut losses])?;
//!     }
//! }
//! checkpoints.wait()?;
//! # Ok::<(), halfstep::Error>(())
//! ```

pub(crate) mod contents;
mod info;
mod signals;
mod store;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use contents::{Reader, Snapshot, State, Writer};
pub use info::Checkpoint;
use memmap2::Mmap;
pub use signals::Signals;

use crate::base::random::RngState;
use crate::device::is_dry;
use crate::nn::Module;
use crate::{Error, Result, disk, ranks};

/// What a checkpoint holds beside the model: an [`Optimizer`](crate::optim::Optimizer), a
/// [`Run`](crate::lab::Run), or any state of your own that `serde` can write as JSON and read again.
pub trait Part: contents::Stored {}

impl<T: contents::Stored> Part for T {}

/// The checkpoints of one run, in `checkpoints/` of its folder. The newest two are kept, and so are
/// the newest two from before the run began to blow up, if it did.
///
/// Among [ranks], all save and resume together, and only rank 0 touches the folder. The others get what
/// it saved, at any number of ranks.
#[must_use]
pub struct Checkpoints {
    folder: PathBuf,
    settings: BTreeMap<String, String>,
    writing: Option<JoinHandle<Result<()>>>,
    /// Whether any that are there now are this run's.
    is_own: bool,
    /// The step that was last saved or resumed from.
    newest: u64,
    _lock: Option<File>,
}

debug_with!([] Checkpoints, folder, settings);

impl Checkpoints {
    /// Makes the folder if need be, and keeps other processes out of it until this is dropped.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref().to_owned();
        let _lock = disk::is_writable().then(|| store::lock(&folder)).transpose()?;
        if _lock.is_some() {
            store::recover(&folder);
        }
        let is_own = _lock.is_none() || store::steps(&folder)?.is_empty();
        Ok(Self { folder, settings: BTreeMap::new(), writing: None, is_own, newest: 0, _lock })
    }

    /// Names something that a resumed run must share, such as the batch size or a checksum of the data.
    pub fn setting(mut self, name: &str, value: impl Display) -> Self {
        self.settings.insert(name.into(), value.to_string());
        self
    }

    /// Restores the newest whole checkpoint and gives its step, or `None` if there is none: the model's
    /// parameters and buffers, this thread's random stream, and `parts` in the order in which they were
    /// saved. A damaged one is reported on stderr, and moved to `damaged/`.
    ///
    /// Call it when all is built, just before the first step. If a setting or a shape differs, it fails.
    pub fn resume(
        &mut self,
        model: &(impl Module + ?Sized),
        parts: &mut [&mut dyn Part],
    ) -> Result<Option<u64>> {
        if is_dry() {
            return Ok(None);
        }
        self.wait()?;
        let mut own = None;
        let state = ranks::on_first(|| {
            let (state, tensors) = self.newest_whole()?.unzip();
            own = tensors;
            Ok(state)
        })?;
        let step = state.as_ref().map(|state| state.step);
        if let Some(state) = state {
            let own = own.as_deref().unwrap_or_default();
            let received = if ranks::count() > 1 { ranks::broadcast(own)? } else { Vec::new() };
            let tensors = if ranks::rank() == 0 { own } else { &received };
            self.restore(state, &Reader::new(model, tensors)?, parts)?;
        }
        (self.is_own, self.newest) = (true, step.unwrap_or(0));
        Ok(step)
    }

    fn newest_whole(&self) -> Result<Option<(State, Mmap)>> {
        for step in store::steps(&self.folder)?.into_iter().rev() {
            let in_place = |(state, tensors): (State, Mmap)| match state.step == step {
                true => Ok((state, tensors)),
                false => Err(format!("it holds step {}", state.step)),
            };
            match store::read(&store::place(&self.folder, step))?.and_then(in_place) {
                Ok(whole) => return Ok(Some(whole)),
                Err(damage) => {
                    let place = store::set_aside(&self.folder, step)?;
                    _ = writeln!(
                        std::io::stderr(),
                        "warning: the checkpoint of step {step} is damaged ({damage}), and is now in {}",
                        place.display()
                    );
                }
            }
        }
        Ok(None)
    }

    fn restore(&self, state: State, reader: &Reader, parts: &mut [&mut dyn Part]) -> Result<()> {
        contents::require_same(&state.settings, &self.settings)?;
        if state.parts.len() != parts.len() {
            let (saved, given) = (state.parts.len(), parts.len());
            return Err(Error::Mismatch(format!(
                "{saved} parts were saved, and {given} are given"
            )));
        }
        // Settings, shapes and parts are checked before anything changes.
        let weights = reader.model()?;
        let each = parts.iter_mut().zip(state.parts).map(|(part, saved)| part.load(saved, reader));
        each.collect::<Result<Vec<_>>>()?.into_iter().for_each(|commit| commit());
        for weight in weights {
            weight.and_then(|(parameter, value)| parameter.set(&value))?;
        }
        reader.freeze(&state.frozen);
        state.random.resume();
        Ok(())
    }

    /// Copies everything to the host, between two steps, and leaves a thread to write it. It first waits
    /// for the save before, and gives that one's error. A step that is older than the last one saved is refused.
    pub fn save(
        &mut self,
        step: u64,
        model: &(impl Module + ?Sized),
        parts: &mut [&mut dyn Part],
    ) -> Result<()> {
        let Some((state, Writer { tensors, logs, .. })) = self.gather(step, model, parts)? else {
            return Ok(());
        };
        let copied = |(name, x): (String, Snapshot)| Ok((name, x.copied()?));
        let tensors = tensors.into_iter().map(copied).collect::<Result<_>>()?;
        let folder = self.folder.clone();
        let thread = std::thread::Builder::new()
            .spawn(move || store::write(&folder, &state, tensors, &logs));
        self.writing = Some(thread.map_err(|error| Error::file(&self.folder, error))?);
        Ok(())
    }

    /// As [`save`](Self::save), but the checkpoint is on the disk when this returns. It needs no
    /// memory for a copy of everything.
    pub fn save_now(
        &mut self,
        step: u64,
        model: &(impl Module + ?Sized),
        parts: &mut [&mut dyn Part],
    ) -> Result<()> {
        let Some((state, writer)) = self.gather(step, model, parts)? else { return Ok(()) };
        store::write(&self.folder, &state, writer.tensors, &writer.logs)
    }

    /// Collects a checkpoint's contents, and gives them if this thread is the one to write them.
    fn gather(
        &mut self,
        step: u64,
        model: &(impl Module + ?Sized),
        parts: &mut [&mut dyn Part],
    ) -> Result<Option<(State, Writer)>> {
        if is_dry() {
            return Ok(None);
        }
        self.wait()?;
        let refuse = |reason: &str| Err(Error::file(&self.folder, reason));
        if !self.is_own {
            return refuse(
                "it holds an earlier run's checkpoints; resume from them, or choose another folder",
            );
        } else if step < self.newest {
            let newest = self.newest;
            return refuse(&format!(
                "step {step} is older than the checkpoint of step {newest}, which a resume would take; count steps over the whole run"
            ));
        }
        let mut writer = Writer::new(model)?;
        let parts = parts.iter_mut().map(|part| part.save(&mut writer)).collect::<Result<_>>()?;
        self.newest = step;
        let state = State {
            step,
            settings: self.settings.clone(),
            random: RngState::current(),
            frozen: writer.frozen(),
            unhealthy_from: writer.unhealthy_steps.checked_sub(1).map(|x| step.saturating_sub(x)),
            parts,
        };
        Ok((ranks::rank() == 0).then_some((state, writer)))
    }

    /// Fails if the last save has failed by now. It does not wait.
    pub fn poll(&mut self) -> Result<()> {
        let is_finished = self.writing.as_ref().is_some_and(JoinHandle::is_finished);
        if is_finished { self.wait() } else { Ok(()) }
    }

    /// Waits until the last save is on the disk. Dropping this waits too, but cannot tell you of an error.
    pub fn wait(&mut self) -> Result<()> {
        self.writing.take().map_or(Ok(()), |thread| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        self.writing.take().map(JoinHandle::join);
    }
}
