//! The files of a Hugging Face folder: JSON, and weights in one safetensors file or several.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use serde::de::DeserializeOwned;

use crate::{DType, Device, Error, Result, Tensor};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = fs::read(path).map_err(|error| Error::file(path, error))?;
    // A byte order mark overrides UTF-8.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    serde_json::from_str(&text).map_err(|error| Error::file(path, error))
}

struct Shard {
    path: PathBuf,
    bytes: Mmap,
    /// Where the tensors start, after the header.
    start: usize,
}

/// A folder's tensors, mapped but not yet read.
pub(super) struct Weights {
    folder: PathBuf,
    shards: Vec<Shard>,
    /// Those not yet taken, each with the number of its shard.
    pub left: BTreeMap<String, (usize, TensorInfo)>,
}

fn shard_names(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    if folder.join(WEIGHTS).exists() {
        Ok([WEIGHTS.into()].into())
    } else if folder.join(INDEX).exists() {
        Ok(read_json::<Index>(&folder.join(INDEX))?.weight_map.into_values().collect())
    } else if folder.join("pytorch_model.bin").exists() {
        Err(Error::file(folder, format!("the weights are a pickle; save them as {WEIGHTS}")))
    } else {
        Err(Error::file(folder, format!("there is no {WEIGHTS}")))
    }
}

fn open_shard(path: PathBuf) -> Result<(Shard, Metadata)> {
    // SAFETY: the map is only read, while the model loads. As with any mapped file, another
    // process must not shorten it meanwhile.
    let bytes = fs::File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
    let bytes = bytes.map_err(|error| Error::file(&path, error))?;
    let (header, metadata) = SafeTensors::read_metadata(&bytes)
        .map_err(|error| Error::file(&path, format!("damaged or cut short: {error}")))?;
    Ok((Shard { path, bytes, start: size_of::<u64>() + header }, metadata))
}

impl Weights {
    /// Opens a folder's weights, and drops `prefix` from the names that have it.
    pub fn open(folder: &Path, prefix: &str) -> Result<Self> {
        let mut weights = Self { folder: folder.into(), shards: Vec::new(), left: BTreeMap::new() };
        for name in shard_names(folder)? {
            let (shard, metadata) = open_shard(folder.join(name))?;
            for (name, info) in metadata.tensors() {
                let name = name.strip_prefix(prefix).unwrap_or(&name);
                if weights.left.insert(name.into(), (weights.shards.len(), info.clone())).is_some()
                {
                    return Err(Error::file(
                        &shard.path,
                        format!("the tensor {name} appears twice"),
                    ));
                }
            }
            weights.shards.push(shard);
        }
        Ok(weights)
    }

    /// Reads a tensor that must have `shape` and finite values, as FP32 on the CPU.
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let missing = || Error::file(&self.folder, format!("the tensor {name} is missing"));
        let (shard, info) = self.left.remove(name).ok_or_else(missing)?;
        let Shard { path, bytes, start } = &self.shards[shard];
        let wrong = |reason: String| Err(Error::file(path, format!("the tensor {name} {reason}")));
        let dtype = match info.dtype {
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::F32 => DType::F32,
            Dtype::F64 => DType::F64,
            other => return wrong(format!("is {other}, not F16, BF16, F32 or F64")),
        };
        if info.shape != shape {
            return wrong(format!(
                "has the shape {:?}, but config.json calls for {shape:?}",
                info.shape
            ));
        }
        let data = &bytes[start + info.data_offsets.0..start + info.data_offsets.1];
        let tensor = Tensor::from_bytes(data, dtype, shape, Device::Cpu)?.dense(DType::F32)?;
        if !tensor.host().slice::<f32>(0, tensor.len()).iter().all(|x| x.is_finite()) {
            return wrong("holds a value that is not finite".into());
        }
        Ok(tensor)
    }
}

/// An FP32 tensor that is read back from its device only when its turn comes to be written.
struct Written<'a>(Tensor, &'a std::cell::OnceCell<Error>);

impl safetensors::View for Written<'_> {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let values = self.0.to_vec::<f32>().map_err(|error| self.1.set(error)).unwrap_or_default();
        bytemuck::cast_slice(&values).to_vec().into()
    }

    fn data_len(&self) -> usize {
        self.0.len() * size_of::<f32>()
    }
}

/// Writes `config.json`, and the tensors in FP32.
pub(super) fn write(
    folder: &Path,
    config: &serde_json::Value,
    tensors: impl Iterator<Item = (String, Tensor)>,
) -> Result<()> {
    fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))?;
    let path = folder.join("config.json");
    fs::write(&path, format!("{config:#}\n")).map_err(|error| Error::file(&path, error))?;
    let (path, failure) = (folder.join(WEIGHTS), std::cell::OnceCell::new());
    let views = tensors.map(|(name, tensor)| (name, Written(tensor, &failure)));
    safetensors::serialize_to_file(views, Some([("format".into(), "pt".into())].into()), &path)
        .map_err(|error| Error::file(&path, error))?;
    failure.into_inner().map_or(Ok(()), Err)
}
