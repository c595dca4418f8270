//! The contents of a checkpoint, and how each part is saved and loaded. `docs/long-runs.md`
//! describes the format.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use safetensors::tensor::Metadata;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::random::RngState;
use crate::nn::writing::own_dtype;
use crate::nn::{Module, all_of};
use crate::ranks::pieces::{join_on_first, send_from_first};
use crate::{DType, Device, Error, Parameter, Result, Tensor};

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
    /// The shape of the whole tensor.
    pub shape: Vec<usize>,
    pub values: Values,
    /// If the values are only this rank's shard, the number of rows of which it has a run each.
    pub shard_rows: Option<usize>,
}

pub enum Values {
    /// The values are still in the tensor, where the next step may change them.
    Live(Tensor),
    /// The values have been copied to the host.
    Copied(Vec<u8>),
}

impl Snapshot {
    /// Takes a tensor, which may be a sharded parameter's value.
    pub(crate) fn of(x: &Tensor) -> Self {
        let values = Values::Live(x.detach().local());
        let shard_rows = x.is_sharded().then_some(1);
        Self { dtype: x.dtype(), shape: x.shape().into(), values, shard_rows }
    }

    /// Says that the values are this rank's shard of a tensor that has this `shape` and so many `rows`.
    pub(crate) fn set_whole(&mut self, shape: &[usize], rows: usize) {
        self.shape = shape.into();
        self.shard_rows = Some(rows);
    }

    /// Returns the whole tensor's bytes. For a shard this is a collective, and only rank 0 gets them.
    pub(crate) fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        let own = match &self.values {
            Values::Live(x) => Cow::Owned(x.to_bytes()?),
            Values::Copied(bytes) => Cow::Borrowed(&bytes[..]),
        };
        let Some(rows) = self.shard_rows else { return Ok(own) };
        let len = self.shape.iter().product::<usize>() * self.dtype.size();
        join_on_first(&own, rows, len).map(Cow::Owned)
    }

    /// Copies the [bytes](Self::bytes) to the host's memory, where no later step can change them.
    pub(crate) fn copy_to_host(&mut self) -> Result<()> {
        if let Cow::Owned(bytes) = self.bytes()? {
            self.values = Values::Copied(bytes);
            self.shard_rows = None;
        }
        Ok(())
    }
}

/// Collects the contents of a checkpoint.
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
        let tensors =
            model.iter().map(|(path, x)| (format!("{MODEL}{path}"), Snapshot::of(&x.stored())));
        Ok(Self { tensors: tensors.collect(), model, logs: Vec::new(), unhealthy_steps: 0 })
    }

    /// Whether rank 0 needs the other ranks in order to write the tensors.
    pub(super) fn has_shards(&self) -> bool {
        self.tensors.iter().any(|(_, x)| x.shard_rows.is_some())
    }

    /// Adds a tensor that belongs to the parameter at `path`, and returns its name in the file.
    pub(crate) fn add(&mut self, path: &str, tensor: Snapshot) -> String {
        let name = format!("state.{}.{path}", self.tensors.len());
        self.tensors.push((name.clone(), tensor));
        name
    }
}

/// A checkpoint's open file of tensors.
pub(super) struct TensorFile {
    pub path: PathBuf,
    pub file: File,
    /// The offset at which the tensors' data starts, after the header.
    pub start: usize,
}

/// Hands out a checkpoint's tensors. Among ranks, all must read the same ones in the same order.
pub struct Reader {
    pub(crate) model: Vec<(String, Parameter)>,
    pub(super) header: Metadata,
    /// Only rank 0 has the file. It sends each tensor to the others as it is read.
    pub(super) file: Option<TensorFile>,
}

debug_with!([] Reader);

impl Reader {
    /// Returns a tensor's dtype and shape, without reading it.
    pub(crate) fn describe(&self, name: &str) -> Result<(DType, &[usize])> {
        let missing = || Error::Mismatch(format!("the checkpoint has no {name}"));
        let info = self.header.info(name).ok_or_else(missing)?;
        let unknown = || Error::Mismatch(format!("{name} is {}", info.dtype));
        Ok((own_dtype(info.dtype).ok_or_else(unknown)?, &info.shape))
    }

    /// Reads a tensor to the CPU.
    pub(crate) fn tensor(&self, name: &str) -> Result<Tensor> {
        self.read(name, None)
    }

    /// Reads this rank's shard of a tensor to the CPU. It has `shape`, and a run of each of the
    /// tensor's `rows`.
    pub(crate) fn shard(&self, name: &str, rows: usize, shape: &[usize]) -> Result<Tensor> {
        self.read(name, Some((rows, shape)))
    }

    /// Reads what this rank holds of a tensor with the shape of `parameter`, which is its shard if the
    /// parameter is sharded.
    pub(crate) fn local(&self, name: &str, parameter: &Parameter) -> Result<Tensor> {
        let own = parameter.local();
        self.read(name, parameter.is_sharded().then_some((1, own.shape())))
    }

    fn read(&self, name: &str, shard: Option<(usize, &[usize])>) -> Result<Tensor> {
        let (dtype, whole) = self.describe(name)?;
        let (start, end) = self.header.info(name).expect("it has been described").data_offsets;
        let mut position = start;
        let read = |buffer: &mut [u8]| {
            let TensorFile { path, file, start } = self.file.as_ref().expect("rank 0 has the file");
            let mut file = file;
            file.seek(SeekFrom::Start((start + position) as u64))
                .and_then(|_| file.read_exact(buffer))
                .map_err(|error| Error::file(path, error))?;
            position += buffer.len();
            Ok(())
        };
        let shape = shard.map_or(whole, |(_, shape)| shape);
        let own_len = shape.iter().product::<usize>() * dtype.size();
        let bytes = send_from_first(read, end - start, shard.map(|(rows, _)| (rows, own_len)))?;
        Tensor::from_bytes(&bytes, dtype, shape, Device::Cpu)
    }

    /// Fails unless the saved model has the tensors and the shapes that this one has.
    pub(super) fn require_same_shapes(&self) -> Result<()> {
        let setting =
            |path: &str, shape: &[usize]| (format!("the shape of {path}"), format!("{shape:?}"));
        let saved = self.header.tensors().into_iter();
        let saved =
            saved.filter_map(|(name, x)| Some(setting(name.strip_prefix(MODEL)?, &x.shape)));
        let own = self.model.iter().map(|(path, x)| setting(path, x.stored().shape()));
        // Only the first difference is reported, because there may be hundreds.
        let first = differences(&saved.collect(), &own.collect()).into_iter().next();
        first.map_or(Ok(()), |first| Err(Error::Mismatch(first)))
    }

    /// Gives the model its saved values, one tensor at a time.
    pub(super) fn restore_weights(&self) -> Result<()> {
        for (path, parameter) in &self.model {
            let mut value = self.local(&format!("{MODEL}{path}"), parameter)?;
            if parameter.is_sharded() {
                value = Tensor::from_shard(&value, parameter.stored().shape());
            }
            parameter.set(&value)?;
        }
        Ok(())
    }
}
