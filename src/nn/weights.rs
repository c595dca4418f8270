//! Reading and writing weights in safetensors files.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::{DType, Device, Error, Result, Tensor, disk};

/// Each safetensors dtype that can be read and written, with the matching [`DType`].
pub const DTYPES: [(Dtype, DType); 7] = [
    (Dtype::U8, DType::U8),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
];

/// One safetensors file.
struct Shard {
    path: PathBuf,
    bytes: Box<dyn AsRef<[u8]>>,
    /// The offset at which the tensors' data starts, after the header.
    start: usize,
}

/// The tensors of one file or several. The files are mapped, and each tensor is read when it is taken.
pub struct Weights {
    /// The file or folder that messages name.
    pub source: PathBuf,
    shards: Vec<Shard>,
    /// The start of a path that a stored name may leave out, such as `transformer.`.
    pub prefix: String,
    /// The tensors that have not been taken yet, each with the index of its shard. Their names
    /// do not have the prefix.
    pub left: BTreeMap<String, (usize, TensorInfo)>,
}

/// Maps a file into memory, to be read.
pub fn map_file(path: &Path) -> Result<Mmap> {
    if path.is_dir() {
        return Err(Error::file(path, "this is a folder, not a safetensors file"));
    }
    // SAFETY: the map is only read, while its tensors load. As with any mapped file, another process
    // must not shorten it meanwhile.
    let bytes = fs::File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
    bytes.map_err(|error| Error::file(path, error))
}

impl Weights {
    fn new(source: &Path, prefix: &str) -> Self {
        Self {
            source: source.into(),
            shards: Vec::new(),
            prefix: prefix.into(),
            left: BTreeMap::new(),
        }
    }

    /// Opens `files`, and drops `prefix` from the names that have it.
    pub fn open(
        source: &Path,
        files: impl IntoIterator<Item = PathBuf>,
        prefix: &str,
    ) -> Result<Self> {
        let mut weights = Self::new(source, prefix);
        for path in files {
            let bytes = map_file(&path)?;
            weights.add(path, Box::new(bytes))?;
        }
        Ok(weights)
    }

    /// Serializes `tensors` in memory, and opens them as if they were a file.
    pub fn in_memory(source: &Path, tensors: Vec<Lazy>, prefix: &str) -> Result<Self> {
        let mut weights = Self::new(source, prefix);
        let failure = OnceCell::new();
        let views =
            tensors.into_iter().map(|x| (x.name.clone(), Writer { tensor: x, failure: &failure }));
        let bytes = safetensors::serialize(views, None).map_err(|x| Error::file(source, x))?;
        failure.into_inner().map_or(Ok(()), Err)?;
        weights.add(source.into(), Box::new(bytes)).map(|()| weights)
    }

    /// Returns the key in `left` of the tensor at `path`.
    pub fn key<'a>(&self, path: &'a str) -> &'a str {
        path.strip_prefix(&self.prefix).unwrap_or(path)
    }

    fn add(&mut self, path: PathBuf, bytes: Box<dyn AsRef<[u8]>>) -> Result<()> {
        let (header, metadata) = SafeTensors::read_metadata((*bytes).as_ref())
            .map_err(|error| Error::file(&path, format!("damaged or cut short: {error}")))?;
        for (name, info) in metadata.tensors() {
            let name = self.key(&name);
            if self.left.insert(name.into(), (self.shards.len(), info.clone())).is_some() {
                return Err(Error::file(&path, format!("the tensor {name} appears twice")));
            }
        }
        self.shards.push(Shard { path, bytes, start: size_of::<u64>() + header });
        Ok(())
    }

    /// Takes the tensor `name` to the CPU in `dtype`. It must have `shape` and finite values.
    pub fn take(&mut self, name: &str, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let tensor = self.take_any(name, shape, dtype)?;
        if dtype.is_float()
            && !tensor.is_empty()
            && !(tensor.min(..)?.item()?.is_finite() && tensor.max(..)?.item()?.is_finite())
        {
            let name = self.key(name);
            let reason = format!("the tensor {name} holds a value that is not finite in {dtype}");
            return Err(Error::file(&self.source, reason));
        }
        Ok(tensor)
    }

    /// Lists a tied tensor under `name` alone, whether it is stored as `name`, as `other` or as both.
    /// If it is stored as both, the two must be equal.
    pub fn tie(&mut self, name: &str, other: &str) -> Result<()> {
        let name = self.key(name);
        let Some(twin) = self.left.get(other).cloned() else { return Ok(()) };
        let kept = self.left.get(name).cloned();
        if kept.is_some() {
            let mut take = |name| self.take(name, &twin.1.shape, DType::F32);
            if take(name)?.ne(take(other)?)?.max(..)?.item()? != 0.0 {
                let reason = format!("tie_word_embeddings is true, but {name} and {other} differ");
                return Err(Error::file(&self.source, reason));
            }
        }
        self.left.remove(other);
        self.left.insert(name.into(), kept.unwrap_or(twin));
        Ok(())
    }

    /// Takes a tensor as [`Weights::take`] does, but allows values that are not finite.
    pub fn take_any(&mut self, name: &str, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let name = self.key(name);
        let missing = || Error::file(&self.source, format!("the tensor {name} is missing"));
        let (shard, info) = self.left.remove(name).ok_or_else(missing)?;
        let Shard { path, bytes, start } = &self.shards[shard];
        let wrong = |reason: String| Err(Error::file(path, format!("the tensor {name} {reason}")));
        let Some(&(_, stored)) = DTYPES.iter().find(|(name, own)| {
            *name == info.dtype && (*own == dtype || own.is_float() && dtype.is_float())
        }) else {
            let wanted = if dtype.is_float() { "F16, BF16, F32 or F64" } else { "U8" };
            return wrong(format!("is {}, not {wanted}", info.dtype));
        };
        if info.shape != shape {
            return wrong(format!("has the shape {:?}, but the model has {shape:?}", info.shape));
        }
        let data = &(**bytes).as_ref()[start + info.data_offsets.0..start + info.data_offsets.1];
        Tensor::from_bytes(data, stored, shape, Device::Cpu)?.dense(dtype)
    }
}

/// A tensor that is computed, or read back from its device, only when it is about to be written.
pub struct Lazy<'a> {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub value: Box<dyn Fn() -> Result<Tensor> + 'a>,
}

impl Lazy<'_> {
    /// Wraps `x`. An FP32 weight that is held in 16 bits is written as FP32.
    pub fn tensor(name: String, x: Tensor) -> Self {
        let dtype = x.nominal_dtype();
        Self { name, dtype, shape: x.shape().into(), value: Box::new(move || x.dense(dtype)) }
    }
}

/// Gives a [`Lazy`] tensor to the safetensors serializer.
struct Writer<'a> {
    tensor: Lazy<'a>,
    /// The first error in computing a tensor, which the serializer's interface has no way to return.
    failure: &'a OnceCell<Error>,
}

impl safetensors::View for Writer<'_> {
    fn dtype(&self) -> Dtype {
        DTYPES.iter().find(|(_, dtype)| *dtype == self.tensor.dtype).expect("all are listed").0
    }

    fn shape(&self) -> &[usize] {
        &self.tensor.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let bytes = (self.tensor.value)().and_then(|x| x.to_bytes());
        bytes.map_err(|error| self.failure.set(error)).unwrap_or_default().into()
    }

    fn data_len(&self) -> usize {
        self.tensor.shape.iter().product::<usize>() * self.tensor.dtype.size()
    }
}

/// Writes a safetensors file, with the guarantees of [`disk::write`].
pub fn write<'a>(path: &Path, tensors: impl IntoIterator<Item = Lazy<'a>>) -> Result<()> {
    disk::write_with(path, |partial| {
        let failure = OnceCell::new();
        let views =
            tensors.into_iter().map(|x| (x.name.clone(), Writer { tensor: x, failure: &failure }));
        let metadata = Some([("format".into(), "pt".into())].into());
        safetensors::serialize_to_file(views, metadata, partial)
            .map_err(|error| write_error(path, error))?;
        failure.into_inner().map_or(Ok(()), Err)
    })
}

/// Says why the safetensors file at `path` could not be written.
pub fn write_error(path: &Path, error: SafeTensorError) -> Error {
    match error {
        SafeTensorError::IoError(error) => Error::file(path, error),
        other => Error::file(path, other),
    }
}
