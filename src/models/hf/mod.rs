//! Hugging Face folders: a `config.json`, and weights in one safetensors file or in several shards.

pub mod export;
pub mod files;
pub mod format;
pub mod json;
mod load;
pub mod stacks;
pub mod storage;

use std::fs;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Result, disk};

const CONFIG: &str = "config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// What `peft` puts before the path of each tensor of an adapter.
pub const ADAPTER_PREFIX: &str = "base_model.model.";
/// The limit on the size of a config or an index.
const MAX_JSON_BYTES: u64 = 16 << 20;

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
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
