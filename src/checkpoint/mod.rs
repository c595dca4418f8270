//! Saving everything that a run depends on, so that a resumed run gives the same bits as an
//! unbroken one.
//!
//! This loop starts at step 1 in an empty folder, and otherwise after its newest checkpoint:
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
//! assert_eq!(losses.len(), 100);
//! # Ok::<(), halfstep::Error>(())
//! ```

pub(crate) mod contents;
mod ema;
mod info;
mod signals;
mod store;

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use contents::{Reader, Settings, State, Writer};
pub use info::Checkpoint;
pub use signals::Signals;

use crate::base::random::RngState;
use crate::device::is_dry;
use crate::nn::{Module, all_of};
use crate::ranks::pieces::{led_by_first, together};
use crate::{Error, Result, disk, ranks};

/// Something that a checkpoint holds beside the model: an [`Optimizer`](crate::optim::Optimizer), a
/// [`Run`](crate::lab::Run), an [`Ema`](crate::nn::Ema), or any state of your own that `serde` can
/// write as JSON and read again.
pub trait Part: contents::Stored {}

impl<T: contents::Stored> Part for T {}

/// The checkpoints of one run, in `checkpoints/` of its folder. The newest two are kept. If the run
/// diverges, the newest two from before that are kept too. The [module's page](self) has a whole
/// loop.
///
/// With several [ranks], all of them save and resume together, but only rank 0 touches the folder.
/// Tensors travel between it and the others one at a time. The file has them whole, so the number of
/// ranks, and what they shard, may differ from that of the saved run.
#[must_use]
pub struct Checkpoints {
    folder: PathBuf,
    settings: Settings,
    /// The thread that is writing the latest checkpoint.
    writing: Option<JoinHandle<Result<()>>>,
    /// Whether the folder is free of checkpoints from an earlier run that this one has not resumed.
    is_own: bool,
    /// The step that was last saved or resumed from.
    newest: u64,
    _lock: Option<store::Lock>,
}

debug_with!([] Checkpoints, folder, settings);

impl Checkpoints {
    /// Opens a run's folder, and creates it if need be. The folder is locked against other
    /// processes until the result is dropped.
    ///
    /// ```
    /// use halfstep::checkpoint::Checkpoints;
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// let checkpoints = Checkpoints::open(&folder)?.setting("batch", 32);
    /// assert!(Checkpoints::open(&folder).is_err()); // The folder is locked.
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref().to_owned();
        let _lock = disk::is_writable().then(|| store::lock_and_recover(&folder)).transpose()?;
        let is_own = _lock.is_none() || store::steps(&folder)?.is_empty();
        Ok(Self { folder, settings: Settings::new(), writing: None, is_own, newest: 0, _lock })
    }

    /// Records a setting that a resumed run must share, such as the batch size or a checksum of the
    /// data.
    pub fn setting(mut self, name: &str, value: impl Display) -> Self {
        self.settings.insert(name.into(), value.to_string());
        self
    }

    /// Restores the newest intact checkpoint and returns its step, or returns `None` if there is
    /// none. It restores the model's parameters and buffers, this thread's random stream, and
    /// `parts`, which must be in the order in which they were saved. A damaged checkpoint is
    /// reported on stderr and moved to `damaged/`.
    ///
    /// Call it when everything is built, just before the first step. It fails if a setting or a
    /// shape differs from the saved one.
    ///
    /// ```
    /// # use halfstep::checkpoint::Checkpoints;
    /// # use halfstep::nn::{Linear, Module};
    /// # use halfstep::optim::{AdamW, Optimizer};
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let model = Linear::new(4, 1, halfstep::Device::Cpu)?;
    /// # let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01));
    /// let mut checkpoints = Checkpoints::open(&folder)?;
    /// let mut best_loss = 2.5;
    /// assert_eq!(checkpoints.resume(&model, &mut [&mut optimizer, &mut best_loss])?, None);
    /// checkpoints.save(10, &model, &mut [&mut optimizer, &mut best_loss])?;
    ///
    /// best_loss = 0.0;
    /// assert_eq!(checkpoints.resume(&model, &mut [&mut optimizer, &mut best_loss])?, Some(10));
    /// assert_eq!(best_loss, 2.5);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn resume(
        &mut self,
        model: &(impl Module + ?Sized),
        parts: &mut [&mut dyn Part],
    ) -> Result<Option<u64>> {
        if is_dry() {
            return Ok(None);
        }
        self.wait()?;
        let mut file = None;
        let newest = ranks::on_first(|| {
            let Some(state) = self.newest_intact()? else { return Ok(None) };
            let (header, own) = store::open_tensors(&store::path_of(&self.folder, state.step))?;
            file = Some(own);
            Ok(Some((state, header)))
        })?;
        let step = newest.as_ref().map(|(state, _)| state.step);
        if let Some((state, header)) = newest {
            self.restore(state, &Reader { model: all_of(model)?, header, file }, parts)?;
        }
        self.is_own = true;
        self.newest = step.unwrap_or(0);
        Ok(step)
    }

    /// Reads the newest checkpoint that is not damaged, and sets aside any newer ones.
    fn newest_intact(&self) -> Result<Option<State>> {
        for step in store::steps(&self.folder)?.into_iter().rev() {
            let damage = match store::read(&store::path_of(&self.folder, step))? {
                Ok(state) if state.step != step => format!("it holds step {}", state.step),
                Ok(intact) => return Ok(Some(intact)),
                Err(damage) => damage,
            };
            let path = store::set_aside(&self.folder, step)?;
            _ = writeln!(
                std::io::stderr(),
                "warning: the checkpoint of step {step} is damaged ({damage}), and is now in {}",
                path.display()
            );
        }
        Ok(None)
    }

    fn restore(&self, state: State, reader: &Reader, parts: &mut [&mut dyn Part]) -> Result<()> {
        contents::require_same(&state.settings, &self.settings)?;
        if state.parts.len() != parts.len() {
            return Err(Error::Mismatch(format!(
                "the number of parts was {}, and is now {}",
                state.parts.len(),
                parts.len()
            )));
        }
        // Settings, shapes and parts are checked before anything changes.
        reader.require_same_shapes()?;
        let each = parts.iter_mut().zip(state.parts).map(|(part, saved)| part.load(saved, reader));
        each.collect::<Result<Vec<_>>>()?.into_iter().for_each(|commit| commit());
        reader.restore_weights()?;
        reader.model.iter().for_each(|(path, x)| x.set_frozen(state.frozen.contains(path)));
        state.random.resume();
        Ok(())
    }

    /// Saves a checkpoint in the background. Call it between two steps. It copies everything to the
    /// host, and a thread then writes the copy while training goes on. But no rank may hold all of a
    /// [sharded](crate::nn::shard_weights) model, so that is saved as by [`save_now`](Self::save_now).
    ///
    /// It first waits for the previous save, and returns that one's error if it failed. A step that
    /// is older than the last one saved is refused.
    ///
    /// ```
    /// # use halfstep::checkpoint::Checkpoints;
    /// # use halfstep::nn::{Linear, Module};
    /// # use halfstep::optim::{AdamW, Optimizer};
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let model = Linear::new(4, 1, halfstep::Device::Cpu)?;
    /// # let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01));
    /// let mut checkpoints = Checkpoints::open(&folder)?;
    /// checkpoints.save(100, &model, &mut [&mut optimizer])?;
    /// checkpoints.wait()?;
    /// assert!(folder.path().join("checkpoints/step-00000100/state.json").exists());
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn save(
        &mut self,
        step: u64,
        model: &(impl Module + ?Sized),
        parts: &mut [&mut dyn Part],
    ) -> Result<()> {
        let Some((state, mut writer)) = self.collect(step, model, parts)? else { return Ok(()) };
        if writer.model.iter().any(|(_, x)| x.is_sharded()) {
            return self.write(state, &writer);
        }
        // The thread gets only copies on the host, and keeps none of the model's tensors alive.
        writer.model.clear();
        writer.tensors.retain(|(_, x)| ranks::rank() == 0 || x.shard_rows.is_some());
        writer.tensors.iter_mut().try_for_each(|(_, x)| x.copy_to_host())?;
        if ranks::rank() > 0 {
            return Ok(());
        }
        let folder = self.folder.clone();
        let write = move || store::write(&folder, state, &writer, |i| writer.tensors[i].1.bytes());
        let thread = std::thread::Builder::new().spawn(write);
        self.writing = Some(thread.map_err(|error| Error::file(&self.folder, error))?);
        Ok(())
    }

    /// Saves a checkpoint, which is on the disk when this returns. Unlike [`save`](Self::save), it
    /// needs no memory for a copy of everything.
    pub fn save_now(
        &mut self,
        step: u64,
        model: &(impl Module + ?Sized),
        parts: &mut [&mut dyn Part],
    ) -> Result<()> {
        let Some((state, writer)) = self.collect(step, model, parts)? else { return Ok(()) };
        self.write(state, &writer)
    }

    /// Writes a checkpoint on rank 0. The other ranks send their shard of each tensor when its turn comes.
    fn write(&self, state: State, writer: &Writer) -> Result<()> {
        let bytes_of = |index: usize| writer.tensors[index].1.bytes();
        let is_shard = |index: usize| writer.tensors[index].1.shard_rows.is_some();
        if writer.has_shards() {
            led_by_first(bytes_of, |ask| {
                let bytes_of = |index| if is_shard(index) { ask(index) } else { bytes_of(index) };
                store::write(&self.folder, state, writer, bytes_of)
            })
        } else if ranks::rank() == 0 {
            store::write(&self.folder, state, writer, bytes_of)
        } else {
            Ok(())
        }
    }

    /// Collects a checkpoint's contents, unless this is a dry run.
    fn collect(
        &mut self,
        step: u64,
        model: &(impl Module + ?Sized),
        parts: &mut [&mut dyn Part],
    ) -> Result<Option<(State, Writer)>> {
        if is_dry() {
            return Ok(None);
        }
        let allowed = self.wait().and_then(|()| self.require_allowed(step));
        let mut writer = Writer::new(model)?;
        let parts = Vec::from_iter(parts.iter_mut().map(|part| part.save(&mut writer)));
        let mut parts = allowed.and_then(|()| parts.into_iter().collect());
        if writer.has_shards() {
            // If one rank gave up here alone, the others would wait to exchange shards with it.
            parts = together(parts);
        }
        let parts = parts?;
        self.newest = step;
        let frozen = writer.model.iter().filter(|(_, x)| x.is_frozen());
        let state = State {
            format_version: contents::FORMAT_VERSION,
            tensors_crc32c: 0,
            step,
            settings: self.settings.clone(),
            random: RngState::current(),
            frozen: frozen.map(|(path, _)| path.clone()).collect(),
            unhealthy_from: writer.unhealthy_steps.checked_sub(1).map(|x| step.saturating_sub(x)),
            parts,
        };
        Ok(Some((state, writer)))
    }

    /// Fails if a checkpoint of `step` would not be the one that a resume takes.
    fn require_allowed(&self, step: u64) -> Result<()> {
        let refuse = |reason: &str| Err(Error::file(&self.folder, reason));
        if !self.is_own {
            return refuse(
                "it holds an earlier run's checkpoints; resume from them, or choose another folder",
            );
        } else if step < self.newest {
            let newest = self.newest;
            return refuse(&format!(
                "step {step} is older than the checkpoint of step {newest}, which a resume would \
                 take; count steps over the whole run"
            ));
        }
        Ok(())
    }

    /// Fails if the last save has failed by now. It does not wait.
    pub fn poll(&mut self) -> Result<()> {
        let is_finished = self.writing.as_ref().is_some_and(JoinHandle::is_finished);
        if is_finished { self.wait() } else { Ok(()) }
    }

    /// Waits until the last save is on the disk. Dropping `Checkpoints` also waits, but it cannot
    /// report an error.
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
