//! A model in a checkpoint, which reads like a Hugging Face folder if its settings were saved with it.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::builder::Builder;
use super::folder::{self, Json};
use super::holding::Holding;
use super::{Config, export};
use crate::checkpoint::Checkpoint;
use crate::nn::weights::Weights;
use crate::ops::Packed;
use crate::{Device, Error, Result};

/// What the name of each setting starts with, before its key in `config.json`.
const SETTING: &str = "the model's ";

/// The checkpoint in `folder`, unless that is a model's own folder.
pub(super) fn checkpoint(folder: &Path) -> Result<Option<Checkpoint>> {
    let is_one = Checkpoint::is_at(folder) && !folder.join(folder::CONFIG).exists();
    is_one.then(|| Checkpoint::open(folder)).transpose()
}

/// The keys of `config.json`, from a checkpoint's settings.
pub(super) fn json(checkpoint: &Checkpoint) -> Result<Json> {
    let entry = |(name, value): (&String, &String)| {
        Some((name.strip_prefix(SETTING)?.to_owned(), serde_json::from_str(value).ok()?))
    };
    let json = Json(checkpoint.settings.iter().filter_map(entry).collect());
    if json.0.is_empty() {
        let reason = "this checkpoint was saved without a language model's settings";
        return Err(Error::file(&checkpoint.path, reason));
    }
    Ok(json)
}

impl Config {
    /// These settings as names and values. Give each to [`Checkpoints::setting`], and then a resumed run
    /// must have the same model, and [`Config::read`] and [`Config::load`] take a checkpoint's folder.
    ///
    /// [`Checkpoints::setting`]: crate::checkpoint::Checkpoints::setting
    pub fn settings(&self) -> BTreeMap<String, String> {
        let Value::Object(json) = self.to_json() else { unreachable!("a config is an object") };
        json.iter().map(|(key, value)| (format!("{SETTING}{key}"), value.to_string())).collect()
    }

    /// The weights in a model's folder, or in a checkpoint as the model would have been saved.
    pub(super) fn open_weights(&self, folder: &Path) -> Result<Weights> {
        let Some(checkpoint) = checkpoint(folder)? else {
            return folder::open_weights(folder, self.prefix());
        };
        let weights = checkpoint.weights(self.prefix())?;
        let shape = |part: &str| {
            let found = weights.left.iter().find(|(name, _)| name.contains(part));
            found.map(|(_, (_, info))| info.shape.clone())
        };
        let rank = shape(".lora_A.").and_then(|shape| shape.first().copied());
        // The embedding's codes always have 8 bits, so it takes a block's to tell.
        let codes = shape("_proj.codes").and_then(|shape| shape.last().copied());
        let bits = codes.map(|bytes| if bytes == Packed::GROUP { 8 } else { 4 });
        if rank.is_none() && bits.is_none() {
            return Ok(weights);
        }
        let mut trained = self.clone();
        *trained.holding_mut() = Holding { rank, bits, ..Holding::default() };
        let model = trained
            .build_from(Builder { weights: Some(weights), ..trained.builder(Device::Cpu) })?;
        Weights::in_memory(folder, export::merged_tensors(&*model)?, self.prefix())
    }
}
