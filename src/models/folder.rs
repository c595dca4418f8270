//! The files of a Hugging Face folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::nn::weights::{self, Lazy, Weights};
use crate::ops::Activation;
use crate::{Error, Result, disk};

pub(super) const CONFIG: &str = "config.json";
pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The largest of any one size. It keeps their products from overflowing.
const MAX_SIZE: usize = 1 << 24;
/// Even a dry run takes time for each block.
const MAX_LAYERS: usize = 10_000;
/// Of a config or an index.
const MAX_JSON_BYTES: u64 = 16 << 20;

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let mut bytes = Vec::new();
    let read =
        fs::File::open(path).and_then(|file| file.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Error::file(path, error))? as u64 > MAX_JSON_BYTES {
        let limit = MAX_JSON_BYTES >> 20;
        return Err(Error::file(path, format!("it is past the limit of {limit} MiB")));
    }
    // A byte order mark overrides UTF-8.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    serde_json::from_str(&text).map_err(|error| Error::file(path, error))
}

pub(super) fn write_json(folder: &Path, name: &str, config: &Value) -> Result<()> {
    if !disk::is_writable() {
        return Ok(());
    }
    fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))?;
    disk::write(folder.join(name), format!("{config:#}\n"))
}

pub(super) fn write_model(folder: &Path, config: &Value, tensors: Vec<Lazy>) -> Result<()> {
    if !disk::is_writable() {
        return Ok(());
    }
    fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))?;
    // The weights come first, so that a full disk leaves an earlier model with its own config.
    weights::write(&folder.join(WEIGHTS), tensors)?;
    write_json(folder, CONFIG, config)
}

/// Opens a folder's weights, and drops `prefix` from the names that have it.
pub(super) fn open_weights(folder: &Path, prefix: &str) -> Result<Weights> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let has = |name: &str| folder.join(name).exists();
    let names: BTreeSet<String> = if has(ADAPTER_CONFIG) {
        let reason = format!(
            "there is a peft adapter beside the weights ({ADAPTER_CONFIG}), which would be ignored; merge it with peft's merge_and_unload, or move it away"
        );
        return Err(Error::file(folder, reason));
    } else if has(WEIGHTS) {
        [WEIGHTS.into()].into()
    } else if has(INDEX) {
        read_json::<Index>(&folder.join(INDEX))?.weight_map.into_values().collect()
    } else if has("pytorch_model.bin") || has("pytorch_model.bin.index.json") {
        let reason = format!("the weights are a pickle; save them as {WEIGHTS}");
        return Err(Error::file(folder, reason));
    } else {
        return Err(Error::file(folder, format!("there is no {WEIGHTS}")));
    };
    if let Some(name) =
        names.iter().find(|&name| Path::new(name).file_name() != Some(name.as_ref()))
    {
        return Err(Error::file(
            &folder.join(INDEX),
            format!("the shard {name:?} is not a file of this folder"),
        ));
    }
    let mut weights = Weights::open(folder, names.iter().map(|name| folder.join(name)), prefix)?;
    // Older folders hold constants: each block's causal mask, or its rotary frequencies.
    let constants = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"];
    weights.left.retain(|name, _| !constants.iter().any(|end| name.ends_with(end)));
    Ok(weights)
}

/// The keys of a `config.json`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Json(pub Map<String, Value>);

fn unsupported(key: &str, value: &Value) -> Error {
    Error::Setting(format!("{key} {value} is not supported"))
}

impl Json {
    /// For a new model, where `transformers` would otherwise assume a published tokenizer's ids.
    pub fn without_token_ids() -> Self {
        let keys = ["bos_token_id", "eos_token_id"];
        Self(keys.into_iter().map(|key| (key.into(), Value::Null)).collect())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        let wrong = |error| Error::Setting(format!("{key} is wrong: {error}"));
        self.0.get(key).map_or(Ok(default), |value| T::deserialize(value).map_err(wrong))
    }

    /// Fails if `key` has any value but null and the one that is implemented.
    pub fn require(&self, key: &str, implemented: Value) -> Result<()> {
        let same = |value: &Value| {
            *value == implemented || (value.is_number() && value.as_f64() == implemented.as_f64())
        };
        match self.0.get(key) {
            Some(value) if !value.is_null() && !same(value) => Err(unsupported(key, value)),
            _ => Ok(()),
        }
    }

    /// A dropout rate.
    pub fn rate(&self, key: &str, default: f64) -> Result<f64> {
        let rate = self.get(key, default)?;
        if (0.0..1.0).contains(&rate) { Ok(rate) } else { Err(unsupported(key, &rate.into())) }
    }

    pub fn activation(&self, key: &str, default: Activation) -> Result<Activation> {
        let name = self.get(key, String::from(default.name()))?;
        Activation::named(&name).ok_or_else(|| unsupported(key, &name.into()))
    }

    /// These keys with those of the object `own` in their place, for FP32 weights.
    pub fn with(&self, own: Value) -> Value {
        let mut all = self.0.clone();
        all.extend(own.as_object().cloned().unwrap_or_default());
        // The older name of `dtype` would describe the weights as they were loaded.
        all.shift_remove("torch_dtype");
        all.insert("dtype".into(), "float32".into());
        all.into()
    }
}

fn check_count(name: &str, count: usize, most: usize) -> Result<()> {
    if (1..=most).contains(&count) {
        Ok(())
    } else {
        Err(Error::Setting(format!("the {name} must be from 1 to {most}, not {count}")))
    }
}

pub(super) fn check_sizes(sizes: &[(&str, usize)]) -> Result<()> {
    sizes.iter().try_for_each(|&(name, size)| check_count(name, size, MAX_SIZE))
}

pub(super) fn check_layers(key: &str, layers: usize) -> Result<()> {
    check_count(&format!("number of layers ({key})"), layers, MAX_LAYERS)
}

pub(super) fn check_rates(key: &str, epsilon: f64, dropout: f64) -> Result<()> {
    if !(0.0..f64::from(f32::MAX)).contains(&epsilon) {
        Err(Error::Setting(format!("{key} must be finite and not negative, not {epsilon}")))
    } else if !(0.0..1.0).contains(&dropout) {
        Err(Error::Setting(format!(
            "the dropout rate must be at least 0 and below 1, not {dropout}"
        )))
    } else {
        Ok(())
    }
}
