//! Finding a model and its tokenizer by name.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::adapter::AdapterFolder;
use super::{Event, OnEvent, Reader, Tokenizer, TokenizerFiles, read_to_string, split_hub_id};
use crate::checkpoint::Checkpoint;
use crate::models::{Config, LanguageModel, weights_checksum};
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
    /// The Hugging Face folder or the checkpoint that holds the weights. For an adapter, it is the base's.
    pub folder: PathBuf,
    /// The model's settings. To train the model, call [`Config::load`] with `folder`.
    pub config: Config,
    /// The files to save beside a tuned copy of the model.
    pub tokenizer_files: TokenizerFiles,
    /// The folder of the adapter, if one was opened. `config` then has its LoRA settings, and loads
    /// the model with that adapter, so that training goes on with it.
    pub adapter: Option<PathBuf>,
    /// The name by which an adapter finds the weights in `folder` from any working directory, for
    /// [`LanguageModel::save_adapters`]. It is their id on the hub, or else their absolute path.
    pub base_name: String,
}

impl Pretrained {
    /// The folder in which a run that stopped or diverged has the weights that `--keep-best` kept.
    pub const BEST_SO_FAR: &str = "best-so-far";
    /// The file in which an adapter's folder may have the [`weights_checksum`] of its base, in
    /// hexadecimal. The adapter then opens with no other base.
    pub const BASE_CHECKSUM: &str = "base_checksum.txt";

    /// Opens a Hugging Face folder, a checkpoint, the folder of a run of `halfstep train`, a LoRA
    /// adapter's folder, or a model or an adapter on the hub. A run stands for its `model/`, or else for its newest whole checkpoint.
    ///
    /// `NAME` or `OWNER/NAME` is an id on the hub unless its first part exists as a path. A branch, a
    /// tag or a commit may follow as `@REVISION`. Such a model is downloaded into the cache that `transformers` uses, which needs the feature `hub`.
    pub fn open(name: impl AsRef<Path>, on_event: impl Fn(Event)) -> Result<Self> {
        let name = name.as_ref();
        let folder = find(name, &on_event)?;
        if AdapterFolder::is_at(&folder) {
            return Self::of_adapter(folder, &on_event);
        }
        Self::of_model(name, folder, &on_event)
    }

    /// Opens a model as [`open`](Self::open) does, but downloads no weights from the hub. That is
    /// enough for a [dry run](crate::memory::needs) of its `config`.
    pub fn open_without_weights(name: impl AsRef<Path>, on_event: impl Fn(Event)) -> Result<Self> {
        let name = name.as_ref();
        #[cfg(feature = "hub")]
        if is_hub_id(name) {
            let wanted = super::hub::Wanted::Tokenizer;
            let folder = super::hub::fetch_files(&name.to_string_lossy(), wanted, &on_event)?;
            if folder.join("config.json").exists() {
                return Self::of_model(name, folder, &on_event);
            }
        }
        Self::open(name, on_event)
    }

    /// Opens the adapter in `folder` with its base. The adapter's own tokenizer comes first.
    fn of_adapter(folder: PathBuf, on_event: OnEvent) -> Result<Self> {
        let adapter = AdapterFolder::open(&folder)?;
        let in_base = |error| {
            let key = "base_model_name_or_path in adapter_config.json";
            Error::file(&folder, format!("its base, the {key}, cannot be opened: {error}"))
        };
        let base_folder = find(&adapter.base, on_event).map_err(in_base)?;
        if AdapterFolder::is_at(&base_folder) {
            return Err(in_base(Error::file(&adapter.base, "it is an adapter too")));
        }
        require_own_base(&folder, &base_folder)?;
        let mut model = Self::of_model(&adapter.base, base_folder, on_event).map_err(in_base)?;
        adapter.attach_to(&mut model.config);
        let own = TokenizerFiles::read(&folder, &model.config)?;
        model.tokenizer_files.override_with(own, &folder);
        Ok(Self { adapter: Some(folder), ..model })
    }

    /// Opens the whole model in `folder`, which was found by `name`.
    fn of_model(name: &Path, folder: PathBuf, on_event: OnEvent) -> Result<Self> {
        let config = Config::read(&folder)?;
        let mut tokenizer_files = match folder.join("config.json").exists() {
            true => TokenizerFiles::read(&folder, &config)?,
            false => files_of_checkpoint(&Checkpoint::open(&folder)?, &config, on_event)?,
        };
        tokenizer_files.model = folder.clone();
        let base_name = match is_hub_id(name) {
            true => name.into(),
            false => folder.canonicalize().map_err(|error| Error::file(&folder, error))?,
        };
        let base_name = base_name.to_string_lossy().into();
        Ok(Self { folder, config, tokenizer_files, adapter: None, base_name })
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
    /// [`autocast`](crate::autocast) in the same precision. An adapter is merged into the weights,
    /// unless those are quantized.
    pub fn load_frozen(
        &self,
        precision: Precision,
        device: Device,
    ) -> Result<Box<dyn LanguageModel>> {
        device.require(precision)?;
        let mut config = self.config.clone();
        config.freeze_in(precision);
        config.format_mut().lora.is_merged = self.adapter.is_some() && config.bits().is_none();
        config.load(&self.folder, device)
    }
}

/// Fails if the adapter in `folder` is known to have been trained on other weights than those in
/// `base`. That happens when a run is extended, since its `model/` is then replaced.
fn require_own_base(folder: &Path, base: &Path) -> Result<()> {
    let file = folder.join(Pretrained::BASE_CHECKSUM);
    if !file.exists() {
        return Ok(());
    }
    let then = u32::from_str_radix(read_to_string(&file, 1)?.trim(), 16);
    let then = then.map_err(|_| Error::file(&file, "it does not hold a checksum"))?;
    if weights_checksum(base)? == then {
        return Ok(());
    }
    let reason = format!(
        "the weights in {} are not those that the adapter was trained on; use the model/ of the \
         adapter's run, which needs no base, or delete {} to put the adapter on these weights",
        base.display(),
        Pretrained::BASE_CHECKSUM
    );
    Err(Error::file(folder, reason))
}

impl TokenizerFiles {
    /// Opens a tokenizer without its model, to train a new model with it. `name` is a file in the
    /// form of `tokenizer.json`, a Hugging Face folder of any architecture, the folder of a run, or an
    /// id on the hub, of which no weights are downloaded. A file named `tokenizer.json` comes with
    /// the configs beside it, which name its end token and its chat template.
    pub fn open(name: impl AsRef<Path>, on_event: impl Fn(Event)) -> Result<Self> {
        let name = name.as_ref();
        if name.is_file() && !name.ends_with("tokenizer.json") {
            return Self::in_file(name);
        }
        let folder = match name {
            _ if name.is_file() => name.with_file_name("."),
            #[cfg(feature = "hub")]
            _ if is_hub_id(name) => {
                let id = name.to_string_lossy();
                super::hub::fetch_files(&id, super::hub::Wanted::Tokenizer, &on_event)?
            }
            _ if !name.is_dir() => {
                return Err(Error::file(name, "there is no such file or folder"));
            }
            _ if name.join("checkpoints").is_dir() || name.join("model").is_dir() => {
                return Ok(Pretrained::open(name, on_event)?.tokenizer_files);
            }
            _ => name.into(),
        };
        Self::alone(&folder, name)
    }
}

/// Finds the folder with the model's weights. For an id on the hub, it is in the hub's cache.
fn find(from: &Path, on_event: OnEvent) -> Result<PathBuf> {
    let refuse = |reason: &str| Err(Error::file(from, reason));
    if is_hub_id(from) {
        #[cfg(feature = "hub")]
        return super::hub::fetch_files(
            &from.to_string_lossy(),
            super::hub::Wanted::Model(&|folder| Config::read(folder).map(drop)),
            on_event,
        );
        #[cfg(not(feature = "hub"))]
        return refuse("there is no such model folder, and this build lacks the feature `hub`");
    }
    crate::nn::foreign::refuse_file(from)?;
    if !from.is_dir() {
        return refuse("there is no such model folder");
    } else if from.join("config.json").exists()
        || Checkpoint::is_at(from)
        || AdapterFolder::is_at(from)
    {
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
        let best = from.join(Pretrained::BEST_SO_FAR);
        if best.is_dir() {
            let best = best.display();
            report!(on_event, Notice, "The step with the lowest validation loss is {best}");
        }
        return Ok(checkpoint.path);
    }
    let merged = from.with_file_name("model");
    let hint =
        if merged.is_dir() { format!("; did you mean {}?", merged.display()) } else { "".into() };
    refuse(&format!("it has no config.json, no model/ and no whole checkpoint{hint}"))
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

/// Whether a name has the form of an id on the hub, and its first part is not a path that exists.
fn is_hub_id(name: &Path) -> bool {
    let id = name.to_string_lossy();
    split_hub_id(&id).is_some()
        && id.split('/').next().is_some_and(|first| !Path::new(first).exists())
}
