//! Looking at a checkpoint without resuming from it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::contents::{MODEL, State};
use super::store::{self, STATE, TENSORS};
use crate::nn::weights::Weights;
use crate::{Error, Result};

/// One checkpoint on the disk. Reading it takes no lock, and changes nothing.
///
/// ```
/// use halfstep::checkpoint::{Checkpoint, Checkpoints};
/// # let folder = tempfile::tempdir().unwrap();
/// # let model = halfstep::nn::Linear::new(4, 1, halfstep::Device::Cpu)?;
///
/// Checkpoints::open(&folder)?.setting("batch", 8).save_now(100, &model, &mut [])?;
/// let newest = &Checkpoint::all(&folder)?[0];
/// assert_eq!(newest.step, 100);
/// assert_eq!(newest.settings["batch"], "8");
/// newest.verify()?;
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The checkpoint's folder, such as `RUN/checkpoints/step-00000100`.
    pub path: PathBuf,
    /// The step after which it was saved.
    pub step: u64,
    /// The names and values that were given to
    /// [`Checkpoints::setting`](super::Checkpoints::setting).
    pub settings: BTreeMap<String, String>,
    /// Whether the run was training normally, and not diverging, when the checkpoint was saved.
    pub is_healthy: bool,
}

fn damaged(path: &Path, damage: String) -> Error {
    Error::file(path, format!("the checkpoint is damaged: {damage}"))
}

impl Checkpoint {
    /// Whether a folder has a checkpoint's files, which may be damaged.
    pub fn is_at(path: impl AsRef<Path>) -> bool {
        [STATE, TENSORS].iter().all(|name| path.as_ref().join(name).exists())
    }

    /// Reads the checkpoint in this folder, without its tensors.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let state = store::read_state(path)?.map_err(|damage| damaged(path, damage))?;
        Ok(Self::new(path.into(), state))
    }

    /// Lists the checkpoints of the run in `folder`, the newest first. A checkpoint whose
    /// `state.json` is damaged is left out.
    pub fn all(folder: impl AsRef<Path>) -> Result<Vec<Self>> {
        let new = |(step, state)| Self::new(store::path_of(folder.as_ref(), step), state);
        Ok(store::states(folder.as_ref())?.into_iter().map(new).collect())
    }

    fn new(path: PathBuf, state: State) -> Self {
        Self { path, step: state.step, is_healthy: state.is_healthy(), settings: state.settings }
    }

    /// Reads all the tensors, and fails unless they match their checksum.
    pub fn verify(&self) -> Result<()> {
        store::read(&self.path)?.map(drop).map_err(|damage| damaged(&self.path, damage))
    }

    /// Returns the model's tensors, with `prefix` removed from the paths that have it.
    pub(crate) fn weights(&self, prefix: &str) -> Result<Weights> {
        self.verify()?;
        let mut weights = Weights::open(&self.path, [self.path.join(TENSORS)], "")?;
        weights.prefix = prefix.into();
        for (name, tensor) in std::mem::take(&mut weights.left) {
            if let Some(path) = name.strip_prefix(MODEL) {
                weights.left.insert(weights.key(path).into(), tensor);
            }
        }
        Ok(weights)
    }
}
