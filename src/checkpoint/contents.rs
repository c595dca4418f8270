//! The contents of a checkpoint, and how each part is saved and loaded. `docs/long-runs.md`
//! describes the format.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::PathBuf;

use safetensors::{Dtype, SafeTensors, View};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::random::RngState;
use crate::nn::{Module, all_of, weights::DTYPES};
use crate::{DType, Device, Error, Parameter, Result, Tensor, ranks};

pub(super) const FORMAT_VERSION: u64 = 1;

/// The prefix of the names of the model's tensors.
pub(super) const MODEL: &str = "model.";

/// The names and values of settings, which are compared as text.
pub type Settings = BTreeMap<String, String>;

/// Everything in a checkpoint except its tensors. This is the inner object of `state.json`.
#[derive(Serialize, Deserialize)]
pub(super) struct State {
    pub format_version: u64,
    /// The checksum of the file of tensors. It is filled in when that file has been written.
    pub tensors_crc32c: u32,
    pub step: u64,
    pub settings: Settings,
    pub random: RngState,
    /// The paths of the frozen parameters.
    pub frozen: BTreeSet<String>,
    /// The first step whose weights are suspect, if a part saw the run diverging. The key may be
    /// absent.
    pub unhealthy_from: Option<u64>,
    pub parts: Vec<Value>,
}

impl State {
    pub fn is_healthy(&self) -> bool {
        self.unhealthy_from.is_none_or(|from| self.step < from)
    }
}

/// The second half of loading a part, which changes the part and cannot fail.
pub type Commit<'a> = Box<dyn FnOnce() + 'a>;

/// The methods of [`Part`](super::Part), which only this crate can name.
pub trait Stored {
    /// Returns the part's JSON, and adds any tensors of the part to the writer.
    fn save(&mut self, to: &mut Writer) -> Result<Value>;
    /// Checks what was saved and prepares to restore it. The part changes only when the result is
    /// called.
    fn load(&mut self, saved: Value, from: &Reader) -> Result<Commit<'_>>;
}

pub fn to_json(state: impl Serialize) -> Result<Value> {
    serde_json::to_value(state)
        .map_err(|error| Error::op("checkpoint", format!("JSON cannot hold this state: {error}")))
}

pub fn from_json<T: DeserializeOwned>(saved: Value) -> Result<T> {
    serde_json::from_value(saved).map_err(|error| {
        Error::Mismatch(format!("a part is not of the kind that was saved there: {error}"))
    })
}

impl<T: Serialize + DeserializeOwned> Stored for T {
    fn save(&mut self, _: &mut Writer) -> Result<Value> {
        let saved = to_json(&*self)?;
        // State that cannot be loaded is refused now, and not later when the run depends on it.
        T::deserialize(&saved).map_err(|error| {
            Error::op("checkpoint", format!(
                "this state would not load again ({error}); JSON has no infinity or NaN, so use \
                 an Option"
            ))
        })?;
        Ok(saved)
    }

    fn load(&mut self, saved: Value, _: &Reader) -> Result<Commit<'_>> {
        from_json(saved).map(|saved| Box::new(|| *self = saved) as Commit)
    }
}

/// Describes each setting that has changed, in the order of their names.
fn differences(then: &Settings, now: &Settings) -> Vec<String> {
    let describe = |name| {
        let was = then.get(name).map_or("not set", String::as_str);
        let is = now.get(name).map_or("not set", String::as_str);
        (was != is).then(|| format!("{name} was {was}, and is now {is}"))
    };
    BTreeSet::from_iter(then.keys().chain(now.keys())).into_iter().filter_map(describe).collect()
}

/// Fails if any setting differs, and names each one that does.
pub fn require_same(then: &Settings, now: &Settings) -> Result<()> {
    let differences = differences(then, now);
    if differences.is_empty() { Ok(()) } else { Err(Error::Mismatch(differences.join("; "))) }
}

/// A tensor that is to be written.
pub struct Snapshot {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Values,
}

pub enum Values {
    /// The values are still in the tensor, where the next step may change them.
    Live(Tensor),
    /// The values have been copied to the host.
    Copied(Vec<u8>),
}

impl Snapshot {
    pub(crate) fn of(x: &Tensor) -> Self {
        Self { dtype: x.dtype(), shape: x.shape().into(), values: Values::Live(x.detach()) }
    }

    pub(crate) fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        match &self.values {
            Values::Live(x) => x.to_bytes().map(Cow::Owned),
            Values::Copied(bytes) => Ok(Cow::Borrowed(bytes)),
        }
    }

    /// Copies the values to the host's memory, where no later step can change them.
    pub(crate) fn copy_to_host(&mut self) -> Result<()> {
        if let Values::Live(x) = &self.values {
            self.values = Values::Copied(x.to_bytes()?);
        }
        Ok(())
    }
}

impl View for Snapshot {
    fn dtype(&self) -> Dtype {
        DTYPES.iter().find(|(_, dtype)| *dtype == self.dtype).expect("all are listed").0
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        // This method cannot return an error. A failed read leaves the file too short instead,
        // which `store::write_tensors` detects.
        self.bytes().unwrap_or_default()
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

/// Collects the contents of a checkpoint. Only rank 0 keeps the tensors.
pub struct Writer {
    /// Every parameter and buffer of the model, with its path.
    pub(crate) model: Vec<(String, Parameter)>,
    pub(super) tensors: Vec<(String, Snapshot)>,
    /// Files that must be on the disk before the checkpoint is.
    pub(crate) logs: Vec<(PathBuf, File)>,
    /// The number of latest steps whose weights some part considers to be diverging.
    pub(crate) unhealthy_steps: u64,
}

debug_with!([] Writer);

impl Writer {
    pub(super) fn new(model: &(impl Module + ?Sized)) -> Result<Self> {
        let model = all_of(model)?;
        let tensors = model
            .iter()
            .filter(|_| ranks::rank() == 0)
            .map(|(path, x)| (format!("{MODEL}{path}"), Snapshot::of(&x.stored())));
        Ok(Self { tensors: tensors.collect(), model, logs: Vec::new(), unhealthy_steps: 0 })
    }

    /// Adds a tensor that belongs to the parameter at `path`, and returns its name in the file.
    pub(crate) fn add(&mut self, path: &str, tensor: Snapshot) -> String {
        let name = format!("state.{}.{path}", self.tensors.len());
        if ranks::rank() == 0 {
            self.tensors.push((name.clone(), tensor));
        }
        name
    }
}

/// Hands out a checkpoint's tensors.
pub struct Reader<'a> {
    pub(crate) model: Vec<(String, Parameter)>,
    tensors: SafeTensors<'a>,
}

debug_with!(['a] Reader<'a>);

impl<'a> Reader<'a> {
    pub(super) fn new(model: &(impl Module + ?Sized), bytes: &'a [u8]) -> Result<Self> {
        let tensors = SafeTensors::deserialize(bytes)
            .map_err(|error| Error::Mismatch(format!("the tensors do not load: {error}")))?;
        Ok(Self { model: all_of(model)?, tensors })
    }

    /// Reads a tensor to the CPU.
    pub(crate) fn tensor(&self, name: &str) -> Result<Tensor> {
        let view = self
            .tensors
            .tensor(name)
            .map_err(|_| Error::Mismatch(format!("the checkpoint has no {name}")))?;
        let dtype = DTYPES
            .iter()
            .find(|(known, _)| *known == view.dtype())
            .ok_or_else(|| Error::Mismatch(format!("{name} is {}", view.dtype())))?;
        Tensor::from_bytes(view.data(), dtype.1, view.shape(), Device::Cpu)
    }

    /// Checks the model's shapes, and returns each parameter with its saved value. A value is read
    /// only when the iterator reaches it.
    pub(super) fn weights(&self) -> Result<impl Iterator<Item = Result<(&Parameter, Tensor)>>> {
        let setting =
            |path: &str, shape: &[usize]| (format!("the shape of {path}"), format!("{shape:?}"));
        let saved = self
            .tensors
            .iter()
            .filter_map(|(name, x)| Some(setting(name.strip_prefix(MODEL)?, x.shape())));
        let own = self.model.iter().map(|(path, x)| setting(path, x.stored().shape()));
        // Only the first difference is reported, because there may be hundreds.
        if let Some(first) = differences(&saved.collect(), &own.collect()).first() {
            return Err(Error::Mismatch(first.clone()));
        }
        Ok(self.model.iter().map(|(path, x)| Ok((x, self.tensor(&format!("{MODEL}{path}"))?))))
    }
}
