//! Finding a model and its tokenizer by name.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Event, OnEvent, Reader, Tokenizer, TokenizerFiles, is_repository_id, read_to_string};
use crate::checkpoint::Checkpoint;
use crate::models::{Config, LanguageModel};
use crate::{Device, Error, Precision, Result};

/// A saved model whose config and tokenizer files have been read, but not yet its weights.
///
/// ```no_run
/// use halfstep::models::Sampling;
/// use halfstep::text::Pretrained;
/// use halfstep::{Device, Precision};
///
/// let pretrained = Pretrained::open("HuggingFaceTB/SmolLM2-135M", |_| ())?;
/// let tokenizer = pretrained.tokenizer()?;
/// let model = pretrained.load_frozen(Precision::FP32, Device::best())?;
/// let ids = model.generate(&tokenizer.encode_prompt("Once upon")?, &Sampling::new(20))?;
/// println!("{}", tokenizer.decode(&ids)?);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pretrained {
    /// The Hugging Face folder or the checkpoint that holds the weights.
    pub folder: PathBuf,
    /// The model's settings. To train the model, call [`Config::load`] with `folder`.
    pub config: Config,
    /// The files to save beside a tuned copy of the model.
    pub tokenizer_files: TokenizerFiles,
}

impl Pretrained {
    /// Opens a Hugging Face folder, a checkpoint, the folder of a run of `halfstep train`, or a
    /// model on the hub. A run stands for its `model/`, or else for its newest whole checkpoint.
    ///
    /// `NAME` or `OWNER/NAME` is an id on the hub unless its first part exists as a path. Such a
    /// model is downloaded into the cache that `transformers` uses, which needs the feature `hub`.
    pub fn open(name: impl AsRef<Path>, on_event: impl Fn(Event)) -> Result<Self> {
        let folder = find(name.as_ref(), &on_event)?;
        let config = Config::read(&folder)?;
        let mut tokenizer_files = match folder.join("config.json").exists() {
            true => TokenizerFiles::read(&folder, &config)?,
            false => files_of_checkpoint(&Checkpoint::open(&folder)?, &config, &on_event)?,
        };
        tokenizer_files.model = folder.clone();
        Ok(Self { folder, config, tokenizer_files })
    }

    /// Loads the model's tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.tokenizer_files.load()
    }

    /// Returns a reader that tokenizes data with this model's tokenizer.
    pub fn reader(&self) -> Reader {
        Reader { tokenizer: Some(self.tokenizer_files.clone()), ..Reader::default() }
    }

    /// Loads the model for inference, with its weights frozen and held in `precision`. Run it under
    /// [`autocast`](crate::autocast) in the same precision.
    pub fn load_frozen(
        &self,
        precision: Precision,
        device: Device,
    ) -> Result<Box<dyn LanguageModel>> {
        device.require(precision)?;
        let mut config = self.config.clone();
        config.freeze_in(precision);
        config.load(&self.folder, device)
    }
}

/// Finds the folder with the model's weights. For an id on the hub, it is in the hub's cache.
fn find(from: &Path, on_event: OnEvent) -> Result<PathBuf> {
    let refuse = |reason: &str| Err(Error::file(from, reason));
    if is_hub_id(from) {
        #[cfg(feature = "hub")]
        return super::hub::fetch_checked(
            &from.to_string_lossy(),
            &|folder| Config::read(folder).map(drop),
            on_event,
        );
        #[cfg(not(feature = "hub"))]
        return refuse("there is no such model folder, and this build lacks the feature `hub`");
    }
    crate::nn::foreign::refuse_file(from)?;
    if !from.is_dir() {
        return refuse("there is no such model folder");
    } else if from.join("config.json").exists() || Checkpoint::is_at(from) {
        return Ok(from.into());
    } else if from.join("model").is_dir() {
        return Ok(from.join("model"));
    }
    for checkpoint in Checkpoint::all(from)? {
        if let Err(error) = checkpoint.verify() {
            report!(on_event, Warning, "{error}");
            continue;
        }
        let name = from.display();
        let step = checkpoint.step;
        report!(
            on_event,
            Notice,
            "{name} has no model/, so this takes its checkpoint of step {step}"
        );
        return Ok(checkpoint.path);
    }
    let merged = from.with_file_name("model");
    let hint =
        if merged.is_dir() { format!("; did you mean {}?", merged.display()) } else { "".into() };
    let fault = match from.join("adapter_config.json").exists() {
        true => "it holds a peft adapter (adapter_config.json), and not a whole model",
        false => "it has no config.json, no model/ and no whole checkpoint",
    };
    refuse(&format!("{fault}{hint}"))
}

/// Reads the tokenizer from the checkpoint's run, since a checkpoint has none of its own.
fn files_of_checkpoint(
    checkpoint: &Checkpoint,
    config: &Config,
    on_event: OnEvent,
) -> Result<TokenizerFiles> {
    let path = checkpoint.path.canonicalize().map_err(|why| Error::file(&checkpoint.path, why))?;
    let run = path.ancestors().nth(2).unwrap_or(&path);
    if !checkpoint.is_healthy {
        report!(on_event, Warning, "the run was blowing up by step {}", checkpoint.step);
        if let Some(good) = Checkpoint::all(run).unwrap_or_default().iter().find(|x| x.is_healthy) {
            report!(on_event, Notice, "The last healthy checkpoint is {}", good.path.display());
        }
    }
    let folders = ["checkpoint-tokenizer", "model"].map(|name| run.join(name));
    if let Some(folder) = folders.iter().find(|folder| folder.is_dir()) {
        return TokenizerFiles::read(folder, config);
    }
    // An older run kept no tokenizer, but its summary names the model or the data that gave it one.
    let summary = read_to_string(run.join("summary.json"), 256).unwrap_or_default();
    let settings = &serde_json::from_str::<Value>(&summary).unwrap_or_default()["settings"];
    if let Some(from) = settings["from"].as_str() {
        return Ok(Pretrained::open(from, on_event)?.tokenizer_files);
    }
    let data = settings["data"].as_str().map_or(run.join("built-in.txt"), PathBuf::from);
    let corpus = Reader { is_legacy: true, ..Reader::default() }.read(&[data], on_event).ok();
    let same = corpus.filter(|x| checkpoint.settings.get("--data") == Some(&x.fingerprint()));
    Ok(same.map(|corpus| corpus.tokenizer_files).unwrap_or_default())
}

/// Whether a name has the form NAME or OWNER/NAME, and its first part is not a path that exists.
fn is_hub_id(name: &Path) -> bool {
    let id = name.to_string_lossy();
    is_repository_id(&id) && id.split('/').next().is_some_and(|first| !Path::new(first).exists())
}
