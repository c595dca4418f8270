//! Weights in safetensors files.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};

use crate::{DType, Device, Error, Parameter, Result, Tensor, disk};

pub(crate) const DTYPES: [(Dtype, DType); 7] = [
    (Dtype::U8, DType::U8),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
];

struct Shard {
    path: PathBuf,
    bytes: Box<dyn AsRef<[u8]>>,
    /// Where the tensors start, after the header.
    start: usize,
}

/// The tensors of one file or several, mapped but not yet read.
pub(crate) struct Weights {
    /// The file or folder that messages name.
    pub source: PathBuf,
    shards: Vec<Shard>,
    /// Those not yet taken, each with the number of its shard.
    pub left: BTreeMap<String, (usize, TensorInfo)>,
}

impl Weights {
    fn new(source: &Path) -> Self {
        Self { source: source.into(), shards: Vec::new(), left: BTreeMap::new() }
    }

    /// Opens `files`, and drops `prefix` from the names that have it.
    pub fn open(
        source: &Path,
        files: impl IntoIterator<Item = PathBuf>,
        prefix: &str,
    ) -> Result<Self> {
        let mut weights = Self::new(source);
        for path in files {
            // SAFETY: the map is only read, while the model loads. As with any mapped file, another
            // process must not shorten it meanwhile.
            let bytes = fs::File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
            let bytes = bytes.map_err(|error| Error::file(&path, error))?;
            weights.add(path, Box::new(bytes), prefix)?;
        }
        Ok(weights)
    }

    /// The same for tensors that are in no file.
    pub fn in_memory(source: &Path, tensors: Vec<Lazy>, prefix: &str) -> Result<Self> {
        let (mut weights, failure) = (Self::new(source), OnceCell::new());
        let views = tensors.into_iter().map(|x| (x.name.clone(), Written(x, &failure)));
        let bytes = safetensors::serialize(views, None).map_err(|x| Error::file(source, x))?;
        failure.into_inner().map_or(Ok(()), Err)?;
        weights.add(source.into(), Box::new(bytes), prefix).map(|()| weights)
    }

    fn add(&mut self, path: PathBuf, bytes: Box<dyn AsRef<[u8]>>, prefix: &str) -> Result<()> {
        let (header, metadata) = SafeTensors::read_metadata((*bytes).as_ref())
            .map_err(|error| Error::file(&path, format!("damaged or cut short: {error}")))?;
        for (name, info) in metadata.tensors() {
            let name = name.strip_prefix(prefix).unwrap_or(&name);
            if self.left.insert(name.into(), (self.shards.len(), info.clone())).is_some() {
                return Err(Error::file(&path, format!("the tensor {name} appears twice")));
            }
        }
        self.shards.push(Shard { path, bytes, start: size_of::<u64>() + header });
        Ok(())
    }

    /// Reads a tensor that must have `shape` and finite values, to the CPU in `dtype`.
    pub fn take(&mut self, name: &str, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let tensor = self.take_any(name, shape, dtype)?;
        let ends = || Ok::<_, Error>([tensor.min(..)?.item()?, tensor.max(..)?.item()?]);
        if dtype.is_float() && !tensor.is_empty() && !ends()?.iter().all(|x| x.is_finite()) {
            let reason = format!("the tensor {name} holds a value that is not finite in {dtype}");
            return Err(Error::file(&self.source, reason));
        }
        Ok(tensor)
    }

    /// Leaves a tensor that has two names under the first. If it is stored under both, they must agree.
    pub fn tie(&mut self, name: &str, other: &str) -> Result<()> {
        let Some(twin) = self.left.get(other).cloned() else { return Ok(()) };
        let kept = self.left.get(name).cloned();
        if kept.is_some() {
            let [first, second] =
                [name, other].map(|name| self.take(name, &twin.1.shape, DType::F32));
            if first?.ne(second?)?.max(..)?.item()? != 0.0 {
                let reason = format!("tie_word_embeddings is true, but {name} and {other} differ");
                return Err(Error::file(&self.source, reason));
            }
        }
        self.left.remove(other);
        self.left.insert(name.into(), kept.unwrap_or(twin));
        Ok(())
    }

    /// As [`Weights::take`], with any values.
    pub fn take_any(&mut self, name: &str, shape: &[usize], dtype: DType) -> Result<Tensor> {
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

/// A tensor that is made, or read back from its device, only when its turn comes to be written.
pub(crate) struct Lazy<'a> {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub value: Box<dyn Fn() -> Result<Tensor> + 'a>,
}

impl Lazy<'_> {
    /// In the dtype that it stands for.
    pub fn tensor(name: String, x: Tensor) -> Self {
        let (dtype, shape) = (x.nominal_dtype(), x.shape().into());
        Self { name, dtype, shape, value: Box::new(move || x.dense(dtype)) }
    }

    pub fn parameter(name: String, x: &Parameter) -> Self {
        Self::tensor(name, x.stored())
    }
}

struct Written<'a>(Lazy<'a>, &'a OnceCell<Error>);

impl safetensors::View for Written<'_> {
    fn dtype(&self) -> Dtype {
        DTYPES.iter().find(|(_, dtype)| *dtype == self.0.dtype).expect("all are listed").0
    }

    fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let bytes = (self.0.value)().and_then(|x| x.to_bytes());
        bytes.map_err(|error| self.1.set(error)).unwrap_or_default().into()
    }

    fn data_len(&self) -> usize {
        self.0.shape.iter().product::<usize>() * self.0.dtype.size()
    }
}

/// Writes a safetensors file, as [`disk::write`] does any other.
pub(crate) fn write<'a>(path: &Path, tensors: impl IntoIterator<Item = Lazy<'a>>) -> Result<()> {
    disk::write_with(path, |partial| {
        let failure = OnceCell::new();
        let views = tensors.into_iter().map(|x| (x.name.clone(), Written(x, &failure)));
        let metadata = Some([("format".into(), "pt".into())].into());
        safetensors::serialize_to_file(views, metadata, partial)
            .map_err(|error| Error::file(path, error))?;
        failure.into_inner().map_or(Ok(()), Err)
    })
}
