//! Writing safetensors files, one tensor at a time.

use std::borrow::Cow;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::ranks::free_gathered;
use crate::ranks::pieces::{join_on_first, led_by_first};
use crate::{DType, Device, Error, Parameter, Result, Tensor, disk};

/// Each safetensors dtype that can be read and written, with the matching [`DType`].
const DTYPES: [(Dtype, DType); 7] = [
    (Dtype::U8, DType::U8),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
];

pub fn stored_dtype(dtype: DType) -> Dtype {
    DTYPES.iter().find(|(_, own)| *own == dtype).expect("all are listed").0
}

/// Returns the dtype of a stored tensor, if it is one that tensors can have.
pub fn own_dtype(dtype: Dtype) -> Option<DType> {
    DTYPES.iter().find(|(stored, _)| *stored == dtype).map(|(_, own)| *own)
}

/// Returns all of a parameter's stored value. That of a sharded parameter comes on the CPU.
pub type Whole<'a> = &'a dyn Fn(&Parameter) -> Result<Tensor>;

/// Runs `save`, which writes `parameters` to files. If some are sharded, this is a collective:
/// `save` runs on rank 0 alone, and the other ranks send their shard of each parameter that it reads.
pub fn with_whole(parameters: &[Parameter], save: impl FnOnce(Whole) -> Result<()>) -> Result<()> {
    let sharded = Vec::from_iter(parameters.iter().filter(|x| x.is_sharded()));
    if sharded.is_empty() {
        return save(&|parameter| Ok(parameter.stored()));
    }
    // Weights that the last forward pass gathered would only take room.
    free_gathered()?;
    let join = |index: usize| {
        let x = sharded[index].stored();
        join_on_first(&sharded[index].local().to_bytes()?, 1, x.len() * x.dtype().size())
    };
    led_by_first(join, |ask| {
        save(&|parameter| {
            let x = parameter.stored();
            match sharded.iter().position(|other| other.id() == parameter.id()) {
                Some(index) => Tensor::from_bytes(&ask(index)?, x.dtype(), x.shape(), Device::Cpu),
                None => Ok(x),
            }
        })
    })
}

/// A tensor that is computed, or read back from its device, only when it is about to be written.
pub struct Lazy<'a> {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub value: Box<dyn Fn() -> Result<Tensor> + 'a>,
}

impl<'a> Lazy<'a> {
    pub fn tensor(name: String, x: Tensor) -> Self {
        let shape = x.shape().into();
        Self { name, dtype: x.dtype(), shape, value: Box::new(move || Ok(x.clone())) }
    }

    /// Wraps a parameter. An FP32 one that is held in 16 bits is written as FP32.
    pub fn parameter(name: String, parameter: Parameter, whole: Whole<'a>) -> Self {
        let stored = parameter.stored();
        let dtype = stored.nominal_dtype();
        let value = Box::new(move || whole(&parameter)?.dense(dtype));
        Self { name, dtype, shape: stored.shape().into(), value }
    }

    /// The size of the tensor in a file.
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

/// A tensor's name, dtype and shape in a file.
pub type Entry<'a> = (&'a str, Dtype, &'a [usize]);

/// Writes a safetensors file of weights, with the guarantees of [`disk::write`].
pub fn write(path: &Path, tensors: Vec<Lazy>) -> Result<()> {
    let entries = tensors.iter().map(|x| (&*x.name, stored_dtype(x.dtype), &*x.shape));
    write_bytes(path, entries, |index| Ok((tensors[index].value)()?.to_bytes()?.into()))
}

/// Does what [`write`] does, and gets each tensor's bytes by its index in `entries`.
pub fn write_bytes<'a, 'b>(
    path: &Path,
    entries: impl Iterator<Item = Entry<'a>>,
    bytes_of: impl Fn(usize) -> Result<Cow<'b, [u8]>>,
) -> Result<()> {
    disk::write_with(path, |partial| {
        let file = File::create(partial).map_err(|error| Error::file(path, error))?;
        serialize(file, path, Some("pt"), entries, bytes_of)
    })
}

/// Writes the contents of the safetensors file at `path` to `out`, as the crate `safetensors` lays
/// them out. Unlike that crate's writer, it stops at a tensor that cannot be read.
pub fn serialize<'a, 'b>(
    out: impl Write,
    path: &Path,
    format: Option<&str>,
    entries: impl Iterator<Item = Entry<'a>>,
    bytes_of: impl Fn(usize) -> Result<Cow<'b, [u8]>>,
) -> Result<()> {
    let mut entries = Vec::from_iter(entries.enumerate());
    // The widest dtypes come first, which keeps every tensor aligned.
    entries.sort_by_key(|&(_, (name, dtype, _))| (std::cmp::Reverse(dtype), name));
    let mut infos = Vec::new();
    let mut end = 0;
    for &(_, (name, dtype, shape)) in &entries {
        if name == "__metadata__" {
            return Err(Error::file(path, "safetensors keeps the name __metadata__ for itself"));
        }
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        infos.push((
            name.into(),
            TensorInfo { dtype, shape: shape.into(), data_offsets: (start, end) },
        ));
    }
    let keys = format.map(|format| [("format".into(), format.into())].into());
    let metadata = Metadata::new(keys, infos).map_err(|error| Error::file(path, error))?;
    let mut header = serde_json::to_vec(&metadata).map_err(|error| Error::file(path, error))?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let failed = |error| Error::file(path, error);
    let mut out = BufWriter::new(out);
    out.write_all(&(header.len() as u64).to_le_bytes()).map_err(failed)?;
    out.write_all(&header).map_err(failed)?;
    for (index, _) in entries {
        out.write_all(&bytes_of(index)?).map_err(failed)?;
    }
    out.flush().map_err(failed)
}
