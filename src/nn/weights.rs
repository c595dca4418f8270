//! Reading weights from safetensors files.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use half::f16;
use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::foreign;
use super::writing::{self, own_dtype, stored_dtype};
use crate::base::words::{first_few, printable};
use crate::tensor::Context;
use crate::{DType, Device, Error, Result, Tensor};

/// One safetensors file, or one tensor that was inserted.
struct Shard {
    path: PathBuf,
    bytes: Bytes,
    /// The offset at which the tensors' data starts, after the header.
    start: usize,
}

enum Bytes {
    Owned(Vec<u8>),
    /// The map of a file, with the file's length and its time of change when it was opened.
    Mapped(Mmap, fs::File, Stamp),
}

impl Shard {
    fn data(&self, info: &TensorInfo) -> Result<&[u8]> {
        let all: &[u8] = match &self.bytes {
            Bytes::Owned(bytes) => bytes,
            Bytes::Mapped(map, file, opened) if stamp(file).ok() == Some(*opened) => map,
            // Reading the map of a file that has become shorter would kill the process.
            _ => return Err(Error::file(&self.path, "it was overwritten after it was opened")),
        };
        Ok(&all[self.start + info.data_offsets.0..self.start + info.data_offsets.1])
    }

    /// Gives back the pages that have been read, which would otherwise count as this process's memory.
    fn release(&self) {
        #[cfg(unix)]
        if let Bytes::Mapped(map, ..) = &self.bytes {
            // SAFETY: the map is never written, so a page that is read again has the same bytes.
            _ = unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
    }
}

type Stamp = (u64, Option<SystemTime>);

fn stamp(file: &fs::File) -> io::Result<Stamp> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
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
    /// The decoder of each key whose tensor is stored as codes.
    pub decoders: BTreeMap<String, Box<Decoder>>,
}

/// A part of a tensor, given by a range along each of its first axes. No ranges give all of it.
pub type Window = [Range<usize>];

/// Turns codes into values. They are a window of a tensor with the given shape.
type Decoder = dyn Fn(&Tensor, &[usize], &Window) -> Result<Tensor> + Send + Sync;

/// Returns the bytes of a window of the tensor that has this `shape` and `data`.
fn bytes_in<'a>(data: &'a [u8], shape: &[usize], window: &Window) -> Cow<'a, [u8]> {
    let [range, rest @ ..] = window else { return data.into() };
    let row = data.len() / shape[0].max(1);
    let rows = &data[range.start * row..range.end * row];
    if rest.is_empty() || rows.is_empty() {
        return rows.into();
    }
    Vec::from_iter(rows.chunks(row).map(|row| bytes_in(row, &shape[1..], rest))).concat().into()
}

/// Maps a file into memory, to be read.
pub fn map_file(path: &Path) -> Result<Mmap> {
    if path.is_dir() {
        return Err(Error::file(path, foreign::describe_folder(path)));
    }
    // SAFETY: the map is only read, while its tensors load. As with any mapped file, another process
    // must not shorten it meanwhile.
    let bytes = fs::File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
    bytes.map_err(|error| Error::file(path, error))
}

/// Reads the header of the safetensors file at `path`, and returns its length too.
pub fn read_header(path: &Path, bytes: &[u8]) -> Result<(usize, Metadata)> {
    SafeTensors::read_metadata(bytes).map_err(|error| {
        let error = printable(&error.to_string());
        let damaged = || format!("not safetensors, or damaged or cut short: {error}");
        Error::file(path, foreign::describe_file(path, bytes).unwrap_or_else(damaged))
    })
}

impl Weights {
    pub fn new(source: &Path, prefix: &str) -> Self {
        Self {
            source: source.into(),
            shards: Vec::new(),
            prefix: prefix.into(),
            left: BTreeMap::new(),
            decoders: BTreeMap::new(),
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
            weights.add(path)?;
        }
        Ok(weights)
    }

    /// Returns the key in `left` of the tensor at `path`.
    pub fn key<'a>(&self, path: &'a str) -> &'a str {
        path.strip_prefix(&self.prefix).unwrap_or(path)
    }

    /// Returns the shape of the tensor at `path`, if it is there and has not been taken.
    pub fn shape(&self, path: &str) -> Option<&[usize]> {
        self.left.get(self.key(path)).map(|(_, info)| &info.shape[..])
    }

    fn add(&mut self, path: PathBuf) -> Result<()> {
        let map = map_file(&path)?;
        let opened = fs::File::open(&path).and_then(|file| stamp(&file).map(|x| (file, x)));
        let (file, stamp) = opened.map_err(|error| Error::file(&path, error))?;
        let (header, metadata) = read_header(&path, &map)?;
        for (name, info) in metadata.tensors() {
            let name = self.key(&name);
            if self.left.insert(name.into(), (self.shards.len(), info.clone())).is_some() {
                return Err(Error::file(
                    &path,
                    format!("the tensor {} appears twice", printable(name)),
                ));
            }
        }
        let bytes = Bytes::Mapped(map, file, stamp);
        self.shards.push(Shard { path, bytes, start: size_of::<u64>() + header });
        Ok(())
    }

    /// Fails if `tensor`, which was read under `name`, holds an infinity or a NaN.
    pub fn require_finite(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let dtype = tensor.dtype();
        if dtype.is_float()
            && !tensor.is_empty()
            && !(tensor.min(..)?.item()?.is_finite() && tensor.max(..)?.item()?.is_finite())
        {
            let reason = format!("the tensor {name} holds a value that is not finite in {dtype}");
            return Err(Error::file(&self.source, reason));
        }
        Ok(())
    }

    /// Lists a tied tensor under `name` alone, whether it is stored as `name`, as `other` or as both.
    /// If it is stored as both, the two must be equal.
    pub fn tie(&mut self, name: &str, other: &str) -> Result<()> {
        let name = self.key(name);
        let Some(twin) = self.left.get(other).cloned() else { return Ok(()) };
        let kept = self.left.get(name).cloned();
        if kept.is_some() {
            let read = |name| {
                let tensor = self.fitted(name, &twin.1.shape, DType::F32, &[])?;
                self.require_finite(name, &tensor).map(|()| tensor)
            };
            if read(name)?.ne(read(other)?)?.max(..)?.item()? != 0.0 {
                let reason = format!("tie_word_embeddings is true, but {name} and {other} differ");
                return Err(Error::file(&self.source, reason));
            }
        }
        self.left.remove(other);
        self.left.insert(name.into(), kept.unwrap_or(twin));
        Ok(())
    }

    /// Returns the file and the description of the tensor with this key.
    fn find(&self, name: &str) -> Result<(&Shard, &TensorInfo)> {
        let Some((shard, info)) = self.left.get(name) else {
            let others = first_few(&Vec::from_iter(self.left.keys()));
            let reason = format!("the tensor {name} is missing; the others are {others}");
            return Err(Error::file(&self.source, reason));
        };
        Ok((&self.shards[*shard], info))
    }

    /// Fails unless the tensor with this key has `shape`, and can be read in `dtype`.
    pub fn require_fit(&self, name: &str, shape: &[usize], dtype: DType) -> Result<()> {
        let (Shard { path, .. }, info) = self.find(name)?;
        let wrong = |reason: String| Err(Error::file(path, format!("the tensor {name} {reason}")));
        let converts = |own: DType| own == dtype || own.is_float() && dtype.is_float();
        let is_fp8 = matches!(info.dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2) && dtype.is_float();
        if !is_fp8 && !own_dtype(info.dtype).is_some_and(converts) {
            let wanted = if dtype.is_float() { "F8, F16, BF16, F32 or F64" } else { "U8" };
            return wrong(format!("is {}, not {wanted}", info.dtype));
        } else if info.shape != shape {
            let stored = printable(&format!("{:?}", info.shape));
            return wrong(format!("has the shape {stored}, but the model has {shape:?}"));
        }
        Ok(())
    }

    /// Reads a window of the tensor with this key to the CPU in `dtype`. The tensor must have `shape`.
    pub fn fitted(
        &self,
        name: &str,
        shape: &[usize],
        dtype: DType,
        window: &Window,
    ) -> Result<Tensor> {
        self.require_fit(name, shape, dtype)?;
        let stored = self.read(name, window)?;
        let Some(decode) = self.decoders.get(name) else { return stored.dense(dtype) };
        match Context::internal().enter(|| decode(&stored.dense(DType::F32)?, shape, window)) {
            Ok(values) => values.dense(dtype),
            Err(error) => {
                let reason = format!("the tensor {name} cannot be read: {error}");
                Err(Error::file(&self.find(name)?.0.path, reason))
            }
        }
    }

    /// Reads a window of the tensor with this key to the CPU, in its own dtype or else in one that
    /// holds its values.
    pub fn read(&self, name: &str, window: &Window) -> Result<Tensor> {
        let (shard, info) = self.find(name)?;
        let data = bytes_in(shard.data(info)?, &info.shape, window);
        let sizes = window.iter().map(Range::len).chain(info.shape[window.len()..].iter().copied());
        let wrong = |reason: &str| Error::file(&shard.path, format!("the tensor {name} {reason}"));
        let tensor = widened(&data, info.dtype, &Vec::from_iter(sizes), wrong);
        shard.release();
        tensor
    }

    /// Adds a copy of `tensor` under this key.
    pub fn insert(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let bytes = tensor.dense(tensor.nominal_dtype())?.to_bytes()?;
        let dtype = stored_dtype(tensor.nominal_dtype());
        let info =
            TensorInfo { dtype, shape: tensor.shape().into(), data_offsets: (0, bytes.len()) };
        self.left.insert(name.into(), (self.shards.len(), info));
        self.shards.push(Shard { path: self.source.clone(), bytes: Bytes::Owned(bytes), start: 0 });
        Ok(())
    }

    /// Writes the tensors that are left to one file, with the bytes that they have.
    pub fn save(&self, path: &Path) -> Result<()> {
        let all = Vec::from_iter(&self.left);
        let entries = all.iter().map(|(name, (_, info))| (name.as_str(), info.dtype, &*info.shape));
        writing::write_bytes(path, entries, |index| {
            let (_, (shard, info)) = all[index];
            self.shards[*shard].data(info).map(Cow::Borrowed)
        })
    }
}

/// Makes a tensor on the CPU from stored bytes. `wrong` makes the error from what is wrong with them.
pub fn widened(
    data: &[u8],
    dtype: Dtype,
    shape: &[usize],
    wrong: impl Fn(&str) -> Error,
) -> Result<Tensor> {
    if let Some(own) = own_dtype(dtype) {
        return Tensor::from_bytes(data, own, shape, Device::Cpu);
    }
    let floats = |decode: fn(u8) -> f32| {
        Tensor::from_slice(&Vec::from_iter(data.iter().map(|&x| decode(x))), shape, Device::Cpu)
    };
    let integers = |is_signed: bool| {
        let widen = |bytes: &[u8]| {
            let is_negative = is_signed && bytes[bytes.len() - 1] >= 0x80;
            let mut wide = [if is_negative { 0xff } else { 0 }; 16];
            wide[..bytes.len()].copy_from_slice(bytes);
            i64::try_from(i128::from_le_bytes(wide)).ok()
        };
        let values: Option<Vec<_>> = data.chunks(dtype.bitsize() / 8).map(widen).collect();
        let values = values.ok_or_else(|| wrong("holds a value that is too large for I64"))?;
        Tensor::from_slice(&values, shape, Device::Cpu)
    };
    match dtype {
        Dtype::BOOL => Tensor::from_bytes(data, DType::U8, shape, Device::Cpu),
        Dtype::I8 | Dtype::I16 => integers(true),
        Dtype::U16 | Dtype::U32 | Dtype::U64 => integers(false),
        // E5M2 is the high byte of FP16.
        Dtype::F8_E5M2 => floats(|code| f16::from_bits(u16::from(code) << 8).to_f32()),
        // E4M3's fields fit in FP16's, whose exponent has a bias that is greater by 8.
        Dtype::F8_E4M3 => floats(|code| match u16::from(code) {
            code if code & 0x7f == 0x7f => f32::NAN,
            code => 256.0 * f16::from_bits((code & 0x80) << 8 | (code & 0x7f) << 7).to_f32(),
        }),
        Dtype::F8_E8M0 => floats(|code| match code {
            0xff => f32::NAN,
            _ => libm::ldexpf(1.0, i32::from(code) - 127),
        }),
        _ => Err(wrong(&format!("is {dtype}, which cannot be read"))),
    }
}

/// Says why the safetensors file at `path` could not be written.
pub fn write_error(path: &Path, error: SafeTensorError) -> Error {
    match error {
        SafeTensorError::IoError(error) => Error::file(path, error),
        other => Error::file(path, other),
    }
}
