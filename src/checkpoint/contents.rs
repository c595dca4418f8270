//! What is in a checkpoint, and how each part gets in and out. `docs/long-runs.md` states the format.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::PathBuf;

use safetensors::{Dtype, SafeTensors, View};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::random::RngState;
use crate::nn::{DTYPES, Module, all_of};
use crate::{DType, Device, Error, Parameter, Result, Tensor, ranks};

/// What the names of the model's tensors start with.
pub(super) const MODEL: &str = "model.";

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    pub step: u64,
    pub settings: BTreeMap<String, String>,
    pub random: RngState,
    pub frozen: BTreeSet<String>,
    /// If a part saw the run blowing up, the first step whose weights are suspect.
    #[serde(default)]
    pub unhealthy_from: Option<u64>,
    pub parts: Vec<Value>,
}

impl State {
    pub fn is_healthy(&self) -> bool {
        self.unhealthy_from.is_none_or(|from| self.step < from)
    }
}

/// Changes a part, which can no longer fail.
pub type Commit<'a> = Box<dyn FnOnce() + 'a>;

/// The methods of [`Part`](super::Part), which only this crate can name.
pub trait Stored {
    fn save(&mut self, to: &mut Writer) -> Result<Value>;
    fn load(&mut self, saved: Value, from: &Reader) -> Result<Commit<'_>>;
}

pub(crate) fn to_json(state: impl Serialize) -> Result<Value> {
    serde_json::to_value(state)
        .map_err(|error| Error::op("checkpoint", format!("JSON cannot hold this state: {error}")))
}

pub(crate) fn from_json<T: DeserializeOwned>(saved: Value) -> Result<T> {
    serde_json::from_value(saved).map_err(|error| {
        Error::Mismatch(format!("a part is not of the kind that was saved there: {error}"))
    })
}

impl<T: Serialize + DeserializeOwned> Stored for T {
    fn save(&mut self, _: &mut Writer) -> Result<Value> {
        let saved = to_json(&*self)?;
        // Now, and not when the run has been lost.
        T::deserialize(&saved).map_err(|error| Error::op("checkpoint", format!("this state would not load again ({error}); JSON has no infinity or NaN, so use an Option")))?;
        Ok(saved)
    }

    fn load(&mut self, saved: Value, _: &Reader) -> Result<Commit<'_>> {
        from_json(saved).map(|saved| Box::new(|| *self = saved) as Commit)
    }
}

/// How a setting has changed, if it has.
fn difference(name: &str, then: Option<&String>, now: Option<&String>) -> Option<String> {
    let [was, is] = [then, now].map(|value| value.map_or("not set", String::as_str));
    (was != is).then(|| format!("{name} was {was}, and is now {is}"))
}

/// Fails with each setting that differs.
pub(crate) fn require_same(
    then: &BTreeMap<String, String>,
    now: &BTreeMap<String, String>,
) -> Result<()> {
    let names: BTreeSet<_> = then.keys().chain(now.keys()).collect();
    let differs = |name: &String| difference(name, then.get(name), now.get(name));
    let differences: Vec<_> = names.into_iter().filter_map(differs).collect();
    if differences.is_empty() { Ok(()) } else { Err(Error::Mismatch(differences.join("; "))) }
}

/// A tensor that is to be written.
pub struct Snapshot {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Values,
}

pub enum Values {
    /// The next step may change these.
    Live(Tensor),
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

    /// The same in the host's memory, where no later step can change it.
    pub(crate) fn copied(mut self) -> Result<Self> {
        if let Values::Live(x) = &self.values {
            self.values = Values::Copied(x.to_bytes()?);
        }
        Ok(self)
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
        // The file is then too short, which its writer finds.
        self.bytes().unwrap_or_default()
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

/// Gathers a checkpoint. Only rank 0 keeps the tensors.
pub struct Writer {
    /// Every parameter and buffer, by path.
    pub(crate) model: Vec<(String, Parameter)>,
    pub(super) tensors: Vec<(String, Snapshot)>,
    /// Files that must be on the disk before the checkpoint is.
    pub(crate) logs: Vec<(PathBuf, File)>,
    /// How many of the latest steps left weights that a part takes to be blowing up.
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

    pub(super) fn frozen(&self) -> BTreeSet<String> {
        self.model.iter().filter(|(_, x)| x.is_frozen()).map(|(path, _)| path.clone()).collect()
    }

    /// Adds a tensor that belongs to the parameter at `path`, and gives its name.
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

    /// On the CPU.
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

    /// Each parameter with its saved value, which is read only as it is asked for.
    pub(super) fn model(&self) -> Result<impl Iterator<Item = Result<(&Parameter, Tensor)>>> {
        let shape = |name: &str, shape: &[usize]| (name.to_owned(), format!("{shape:?}"));
        let saved = self
            .tensors
            .iter()
            .filter_map(|(name, x)| Some(shape(name.strip_prefix(MODEL)?, x.shape())));
        let saved: BTreeMap<_, _> = saved.collect();
        let own: BTreeMap<_, _> =
            self.model.iter().map(|(path, x)| shape(path, x.stored().shape())).collect();
        let differs = |path: &String| {
            difference(&format!("the shape of {path}"), saved.get(path), own.get(path))
        };
        // One difference is enough to tell, where there may be hundreds.
        if let Some(first) = saved.keys().chain(own.keys()).find_map(differs) {
            return Err(Error::Mismatch(first));
        }
        let read = |path: &str| self.tensor(&format!("{MODEL}{path}"));
        Ok(self.model.iter().map(move |(path, x)| Ok((x, read(path)?))))
    }

    pub(super) fn freeze(&self, frozen: &BTreeSet<String>) {
        self.model.iter().for_each(|(path, x)| x.set_frozen(frozen.contains(path)));
    }
}
