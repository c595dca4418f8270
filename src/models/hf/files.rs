//! The files that hold a model's weights: one safetensors file, or several shards with an index.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::storage::Storage;
use super::{read_json, write_json};
use crate::nn::writing::{self, Lazy};
use crate::{Error, Result, disk};

pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// A shard has at most this many bytes, unless it is a single tensor. This is the default of
/// `transformers` 4.
const MAX_SHARD_BYTES: usize = 5_000_000_000;

/// Returns the names of the safetensors files of the model in `folder`, or `None` if it has no
/// such weights. `has` tells whether a file is in the folder, and may first fetch it.
pub fn find<E: From<Error>>(
    folder: &Path,
    storage: &Storage,
    mut has: impl FnMut(&str) -> Result<bool, E>,
) -> Result<Option<BTreeSet<String>>, E> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    // A folder that was saved from a model with a named file may have the key, and yet the usual file.
    let named = storage.file.as_deref().map(|name| name.trim_start_matches("./"));
    for name in named.into_iter().chain([WEIGHTS, INDEX]) {
        if !has(name)? {
            continue;
        } else if !name.ends_with(".json") {
            return Ok(Some([name.into()].into()));
        }
        let index = folder.join(name);
        let shards = BTreeSet::from_iter(read_json::<Index>(&index)?.weight_map.into_values());
        for shard in &shards {
            if Path::new(shard).file_name() != Some(shard.as_ref()) || !has(shard)? {
                let reason = format!("the shard {shard:?} is not a file of this folder");
                return Err(Error::file(&index, reason).into());
            }
        }
        return Ok(Some(shards));
    }
    Ok(None)
}

/// Lists the files in `folder` that [`save`](crate::models::LanguageModel::save) writes weights to:
/// `model.safetensors`, or shards such as `model-00001-of-00004.safetensors` and their index.
///
/// ```
/// use halfstep::models::{Gpt, GptConfig, weight_files};
///
/// # let folder = tempfile::tempdir().unwrap();
/// Gpt::new(&GptConfig::new(50, 32, 1, 2, 16), halfstep::Device::Cpu)?.save(&folder)?;
/// assert_eq!(weight_files(&folder), [folder.path().join("model.safetensors")]);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn weight_files(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let is_shard = |name: &str| {
        let (number, count) = name.strip_prefix("model-")?.split_once("-of-")?;
        let count = count.strip_suffix(".safetensors")?.parse().ok()?;
        Some(name == shard_name(number.parse().ok()?, count))
    };
    let is_known = |name: &str| [WEIGHTS, INDEX].contains(&name) || is_shard(name) == Some(true);
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let known = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_known));
    let mut files = Vec::from_iter(known.map(|entry| entry.path()));
    files.sort();
    files
}

/// Returns the CRC-32C of all the safetensors files in `folder`, in the order of their names.
pub fn weights_checksum(folder: impl AsRef<Path>) -> Result<u32> {
    let folder = folder.as_ref();
    let checksum = || -> std::io::Result<u32> {
        let paths = folder.read_dir()?.map(|entry| entry.map(|entry| entry.path()));
        let mut paths = paths.collect::<Result<BTreeSet<_>, _>>()?;
        paths.retain(|path| path.extension().is_some_and(|end| end == "safetensors"));
        disk::checksum(paths)
    };
    checksum().map_err(|error| Error::file(folder, error))
}

fn shard_name(number: usize, count: usize) -> String {
    format!("model-{number:05}-of-{count:05}.safetensors")
}

/// Puts the tensors, in their order, into shards of at most `limit` bytes.
fn split(tensors: Vec<Lazy>, limit: usize) -> Vec<Vec<Lazy>> {
    let mut shards = vec![Vec::new()];
    let mut bytes = 0;
    for tensor in tensors {
        if bytes > 0 && bytes + tensor.bytes() > limit {
            shards.push(Vec::new());
            bytes = 0;
        }
        bytes += tensor.bytes();
        shards.last_mut().expect("there is always a shard").push(tensor);
    }
    shards
}

/// Writes weights into `folder`, in shards that have at most one in so many `shares` of their bytes.
/// An earlier model's weights go only once all the new ones are on the disk, and the two never mix.
pub fn write(folder: &Path, tensors: Vec<Lazy>, shares: usize) -> Result<()> {
    if !disk::is_writable() {
        return Ok(());
    }
    let remove = |file: &PathBuf| fs::remove_file(file).map_err(|error| Error::file(file, error));
    let old = weight_files(folder);
    let total_size: usize = tensors.iter().map(Lazy::bytes).sum();
    let mut shards = split(tensors, total_size.div_ceil(shares).min(MAX_SHARD_BYTES));
    if shards.len() == 1 {
        writing::write(&folder.join(WEIGHTS), shards.remove(0))?;
        return old.iter().filter(|file| !file.ends_with(WEIGHTS)).try_for_each(remove);
    }
    let names = Vec::from_iter((1..=shards.len()).map(|number| shard_name(number, shards.len())));
    let mut weight_map = BTreeMap::new();
    for (shard, name) in shards.iter().zip(&names) {
        weight_map.extend(shard.iter().map(|tensor| (tensor.name.clone(), name)));
    }
    let staged = |name: &String| folder.join(format!("{name}.new"));
    let mut each = shards.into_iter().zip(&names);
    each.try_for_each(|(shard, name)| writing::write(&staged(name), shard))
        .inspect_err(|_| names.iter().for_each(|name| _ = remove(&staged(name))))?;
    old.iter().try_for_each(remove)?;
    for name in &names {
        let path = folder.join(name);
        fs::rename(staged(name), &path).map_err(|error| Error::file(&path, error))?;
    }
    let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
    write_json(folder, INDEX, &index)
}
