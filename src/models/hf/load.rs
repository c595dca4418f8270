//! Reading a config, and making its model with new weights or with a folder's.
//!
//! A checkpoint reads like a Hugging Face folder, if the model's settings were saved with it.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::format::WeightFormat;
use super::json::Json;
use super::storage::{self, Storage};
use super::{ADAPTER_CONFIG, CONFIG, files, read_json};
use crate::checkpoint::Checkpoint;
use crate::models::decoder::builder::Source;
use crate::models::decoder::lora::Lora;
use crate::models::families::model::AnyModel;
use crate::models::{Builder, Config, LanguageModel};
use crate::nn::foreign;
use crate::nn::weights::Weights;
use crate::{Device, Error, Result};

/// A checkpoint stores each key of `config.json` as a setting whose name starts with this.
const SETTING: &str = "the model's ";
/// The same for each setting of the adapters that is not the default.
const LORA_SETTING: &str = "the adapters' ";

/// Returns the settings of `checkpoint` whose names start with `prefix`, by the rest of their names.
fn settings_in(checkpoint: &Checkpoint, prefix: &str) -> Map<String, Value> {
    let entry = |(name, value): (&String, &String)| {
        Some((name.strip_prefix(prefix)?.to_owned(), serde_json::from_str(value).ok()?))
    };
    checkpoint.settings.iter().filter_map(entry).collect()
}

/// Opens the checkpoint in `folder`, or returns `None` if that is a model's own folder.
fn checkpoint(folder: &Path) -> Result<Option<Checkpoint>> {
    foreign::refuse_file(folder)?;
    let is_checkpoint = Checkpoint::is_at(folder) && !folder.join(CONFIG).exists();
    is_checkpoint.then(|| Checkpoint::open(folder)).transpose()
}

impl Config {
    /// Reads `config.json` in a Hugging Face folder, or the [settings](Config::settings) in a
    /// checkpoint's folder. A missing key gets its default in `transformers`, and a setting that is not
    /// implemented is refused by name. As in `transformers`, a loaded model has no dropout until you
    /// [ask for it](Config::use_own_dropout).
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let Some(checkpoint) = checkpoint(folder)? else {
            let path = folder.join(CONFIG);
            return Self::from_json(Json(read_json(&path)?), folder)
                .map_err(|error| Error::file(&path, error));
        };
        let json = Json(settings_in(&checkpoint, SETTING));
        if json.0.is_empty() {
            let reason = "this checkpoint was saved without a language model's settings";
            return Err(Error::file(&checkpoint.path, reason));
        }
        let mut config =
            Self::from_json(json, folder).map_err(|error| Error::file(folder, error))?;
        // A checkpoint's weights are unpacked as they load.
        *config.format_mut() = WeightFormat::default();
        Ok(config)
    }

    /// Returns these settings as names and values. If you give each to [`Checkpoints::setting`], a
    /// resumed run must have the same model, and [`Config::read`] and [`Config::load`] accept a
    /// checkpoint's folder.
    ///
    /// [`Checkpoints::setting`]: crate::checkpoint::Checkpoints::setting
    pub fn settings(&self) -> BTreeMap<String, String> {
        let Value::Object(mut json) = self.to_json() else { unreachable!("a config is an object") };
        // Stored checkpoints have this key among their settings, though no saved folder has it.
        json.extend(self.storage().file.clone().map(|name| (storage::FILE.into(), name.into())));
        let own = json.iter().map(|(key, value)| (format!("{SETTING}{key}"), value.to_string()));
        // Defaults are left out, so that a checkpoint from before they could be set still matches.
        let mut lora = self.format().lora.clone();
        lora.alpha.take_if(|alpha| self.lora_rank().is_some_and(|rank| rank as f64 == *alpha));
        let [lora, usual] = [json!(self.lora_rank().map(|_| lora)), json!(Lora::default())];
        let lora = lora.as_object().into_iter().flatten().filter(|&(key, x)| *x != usual[key]);
        own.chain(lora.map(|(key, x)| (format!("{LORA_SETTING}{key}"), x.to_string()))).collect()
    }

    /// Makes a model with these settings and new weights.
    pub fn create(&self, device: Device) -> Result<Box<dyn LanguageModel>> {
        Ok(Box::new(self.build(None, device, AnyModel::build)?))
    }

    /// Makes a model with these settings and the weights in `folder`, which may be sharded and in any
    /// float dtype. Every tensor must be there, and every one that is there must be used.
    ///
    /// ```
    /// use halfstep::Device;
    /// use halfstep::models::{Config, GptConfig};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let folder = folder.path();
    /// Config::Gpt(GptConfig::new(50, 32, 1, 2, 16)).create(Device::Cpu)?.save(folder)?;
    /// let model = Config::read(folder)?.load(folder, Device::Cpu)?;
    /// assert_eq!(model.config().vocabulary(), 50);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn load(&self, folder: impl AsRef<Path>, device: Device) -> Result<Box<dyn LanguageModel>> {
        Ok(Box::new(self.build(Some(folder.as_ref()), device, AnyModel::build)?))
    }

    /// Makes a model of your own, with the weights in `folder` or else with new ones. To load a
    /// quantized folder, get the config from [`Config::read`].
    ///
    /// `make` gets each layer from the [`Builder`]. It is also given the config for the model's
    /// [`config`](LanguageModel::config) to return. [`CustomConfig`](crate::models::CustomConfig) has an
    /// example.
    pub fn build<M>(
        &self,
        folder: Option<&Path>,
        device: Device,
        make: impl FnOnce(Self, &mut Builder) -> Result<M>,
    ) -> Result<M> {
        self.check()?;
        let mut config = self.clone();
        let format = config.format_mut();
        if format.frozen_dtype.is_some_and(|dtype| dtype.size() == 2) {
            format.origin = folder.and_then(|folder| std::path::absolute(folder).ok());
        }
        let source = folder.map(|folder| self.open_weights(folder)).transpose()?;
        let mut builder = Builder::new(source, format, device)?;
        if format.lora.is_merged {
            format.lora_rank = None;
            format.lora = Lora::default();
        }
        let model = make(config, &mut builder)?;
        builder.finish().map(|()| model)
    }

    /// Opens the weights in a model's folder or in a checkpoint.
    pub(crate) fn open_weights(&self, folder: &Path) -> Result<Source> {
        let prefix = self.spec().map_or("", |spec| spec.prefix);
        let Some(checkpoint) = checkpoint(folder)? else {
            let storage = match self.storage() {
                own if own.folder.as_deref() == Some(folder) => own,
                _ => &Storage::read(folder)?,
            };
            return Ok(Source { weights: open_folder(folder, storage, prefix)?, trained: None });
        };
        let weights = checkpoint.weights(prefix)?;
        // A checkpoint does not record the adapters' rank, so the shapes of its tensors have to tell.
        let factors = weights.left.iter().filter(|(name, _)| name.ends_with(".lora_B.weight"));
        let lora_rank = factors.filter_map(|(_, (_, info))| info.shape.last().copied()).min();
        let lora = serde_json::from_value(settings_in(&checkpoint, LORA_SETTING).into());
        let lora = lora.map_err(|error| Error::file(folder, error))?;
        let trained = WeightFormat { lora_rank, lora, ..WeightFormat::default() };
        Ok(Source { weights, trained: Some(trained) })
    }
}

/// Opens the weights of a model's own folder, and drops `prefix` from the names that have it.
fn open_folder(folder: &Path, storage: &Storage, prefix: &str) -> Result<Weights> {
    let has = |name: &str| folder.join(name).exists();
    let refuse = |reason| Err(Error::file(folder, reason));
    if has(ADAPTER_CONFIG) {
        return refuse(format!(
            "there is a peft adapter beside the weights ({ADAPTER_CONFIG}), which would be ignored; merge it with peft's merge_and_unload, or move it away"
        ));
    }
    let Some(names) = files::find(folder, storage, |name| Ok::<_, Error>(has(name)))? else {
        let file = storage.file.as_deref().unwrap_or(files::WEIGHTS);
        return refuse(match has("pytorch_model.bin") || has("pytorch_model.bin.index.json") {
            true => format!(
                "the weights are a pickle; convert them to {file} in Python, with from_pretrained \
                 and then save_pretrained of transformers"
            ),
            false if !files::weight_files(folder).is_empty() => {
                format!("there are shards of weights, but no {}", files::INDEX)
            }
            false => format!("there is no {file}{}", foreign::other_weights(folder)),
        });
    };
    let mut weights = Weights::open(folder, names.iter().map(|name| folder.join(name)), prefix)?;
    // Older folders also hold each block's causal mask or rotary frequencies, which are not weights.
    let constants = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"];
    weights.left.retain(|name, _| !constants.iter().any(|end| name.ends_with(end)));
    storage.apply(&mut weights).map(|()| weights)
}
