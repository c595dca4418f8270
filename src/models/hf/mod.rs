//! Hugging Face folders: a `config.json`, and weights in one safetensors file or in several shards.

pub mod export;
pub mod format;
pub mod json;
mod load;
pub mod stacks;
pub mod storage;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;
use storage::Storage;

use crate::nn::foreign;
use crate::nn::weights::{self, Lazy, Weights};
use crate::{Error, Result, disk};

const CONFIG: &str = "config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// What `peft` puts before the path of each tensor of an adapter.
pub const ADAPTER_PREFIX: &str = "base_model.model.";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The limit on the size of a config or an index.
const MAX_JSON_BYTES: u64 = 16 << 20;

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let mut bytes = Vec::new();
    let read =
        fs::File::open(path).and_then(|file| file.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Error::file(path, error))? as u64 > MAX_JSON_BYTES {
        let limit = MAX_JSON_BYTES >> 20;
        return Err(Error::file(path, format!("it is past the limit of {limit} MiB")));
    }
    // The text is UTF-8, unless a byte order mark says otherwise.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    serde_json::from_str(&text).map_err(|error| Error::file(path, error))
}

/// Creates `folder`, unless this is a dry run or a rank that does not write.
fn create(folder: &Path) -> Result<()> {
    if !disk::is_writable() {
        return Ok(());
    }
    fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))
}

fn write_json(folder: &Path, name: &str, config: &Value) -> Result<()> {
    create(folder)?;
    disk::write(folder.join(name), format!("{config:#}\n"))
}

/// Writes a model's folder.
pub fn write_model(folder: &Path, config: &Value, tensors: Vec<Lazy>) -> Result<()> {
    create(folder)?;
    // The weights come first, so that a full disk leaves an earlier model with its own config.
    weights::write(&folder.join(WEIGHTS), tensors)?;
    let mut config = config.clone();
    config.as_object_mut().map(|keys| keys.shift_remove(storage::FILE));
    write_json(folder, CONFIG, &config)
}

/// Opens a folder's weights, and drops `prefix` from the names that have it.
fn open_weights(folder: &Path, prefix: &str) -> Result<Weights> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let has = |name: &str| folder.join(name).exists();
    let refuse = |reason| Err(Error::file(folder, reason));
    let config = if has(CONFIG) { read_json(&folder.join(CONFIG))? } else { Default::default() };
    let storage = Storage::take_from(&mut json::Json(config))?;
    // A folder that was saved from such a model may have the key, and yet the usual file.
    let named = storage.file.as_deref().filter(|&name| has(name) || !has(WEIGHTS));
    let file = named.unwrap_or(if has(WEIGHTS) { WEIGHTS } else { INDEX });
    let index = folder.join(file);
    let names: BTreeSet<String> = if has(ADAPTER_CONFIG) {
        return refuse(format!(
            "there is a peft adapter beside the weights ({ADAPTER_CONFIG}), which would be ignored; merge it with peft's merge_and_unload, or move it away"
        ));
    } else if !file.ends_with(".json") {
        [file.into()].into()
    } else if has(file) || named.is_some() {
        read_json::<Index>(&index)?.weight_map.into_values().collect()
    } else if has("pytorch_model.bin") || has("pytorch_model.bin.index.json") {
        return refuse(format!(
            "the weights are a pickle; convert them to {WEIGHTS} in Python, with from_pretrained \
             and then save_pretrained of transformers"
        ));
    } else {
        return refuse(format!("there is no {WEIGHTS}{}", foreign::other_weights(folder)));
    };
    for name in names.iter().filter(|&name| name != file) {
        if Path::new(name).file_name() != Some(name.as_ref()) {
            return Err(Error::file(
                &index,
                format!("the shard {name:?} is not a file of this folder"),
            ));
        }
    }
    let mut weights = Weights::open(folder, names.iter().map(|name| folder.join(name)), prefix)?;
    // Older folders also hold each block's causal mask or rotary frequencies, which are not weights.
    let constants = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"];
    weights.left.retain(|name, _| !constants.iter().any(|end| name.ends_with(end)));
    storage.apply(&mut weights).map(|()| weights)
}
