//! The model that `--from` names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use halfstep::checkpoint::Checkpoint;
use halfstep::models::{Config, LanguageModel};
use halfstep::{Device, Precision};

use crate::data::{Base, Corpus, Files, Reading};
use crate::folder::{self, MODEL, TOKENIZER};

/// A model whose settings and tokenizer have been read, but not yet its weights.
pub struct Source {
    /// A Hugging Face folder, or a checkpoint.
    pub folder: PathBuf,
    pub config: Config,
    pub files: Files,
}

impl Source {
    pub fn open(from: &Path) -> Result<Self> {
        let folder = find(from)?;
        let config = Config::read(&folder)?;
        let files = match folder.join("config.json").exists() {
            true => Files::read(&folder, &config)?,
            false => files_of_checkpoint(&Checkpoint::open(&folder)?, &config)?,
        };
        Ok(Self { folder, config, files })
    }

    pub fn base(&self) -> Base<'_> {
        Some((&self.folder, &self.files))
    }

    /// Data files as tokens that the model has.
    pub fn corpus(&self, data: &[PathBuf]) -> Result<Arc<Corpus>> {
        let corpus = Corpus::read(data, self.base(), Reading::default())?;
        corpus.check_ids(self.config.vocabulary())?;
        Ok(corpus)
    }

    /// Loads the model only to run it, in `precision`.
    pub fn frozen(&self, precision: Precision, device: Device) -> Result<Box<dyn LanguageModel>> {
        device.require(precision)?;
        let mut config = self.config.clone();
        config.freeze_in(precision);
        Ok(config.load(&self.folder, device)?)
    }
}

/// Its folder, which for a name on the hub is in the hub's cache.
fn find(from: &Path) -> Result<PathBuf> {
    let name = from.display();
    if let Some(id) = hub_id(from) {
        #[cfg(feature = "hub")]
        return crate::hub::fetch(id);
        #[cfg(not(feature = "hub"))]
        bail!("{id}: there is no such model folder, and this build lacks the feature `hub`");
    }
    ensure!(from.is_dir(), "{name}: there is no such model folder");
    if from.join("config.json").exists() || Checkpoint::is_at(from) {
        return Ok(from.into());
    } else if from.join(MODEL).is_dir() {
        return Ok(from.join(MODEL));
    }
    for checkpoint in Checkpoint::all(from)? {
        match checkpoint.verify() {
            Ok(()) => {
                say!(
                    "{name} has no model/, so this takes its checkpoint of step {}",
                    checkpoint.step
                );
                return Ok(checkpoint.path);
            }
            Err(error) => say!("warning: {error}"),
        }
    }
    let merged = from.with_file_name(MODEL);
    let hint =
        if merged.is_dir() { format!("; did you mean {}?", merged.display()) } else { "".into() };
    if from.join("adapter_config.json").exists() {
        bail!("{name} holds a peft adapter (adapter_config.json), and not a whole model{hint}");
    }
    bail!("{name} has no config.json, no model/ and no whole checkpoint{hint}")
}

/// A checkpoint has no tokenizer of its own, but its run has one.
fn files_of_checkpoint(checkpoint: &Checkpoint, config: &Config) -> Result<Files> {
    let path = std::fs::canonicalize(&checkpoint.path)?;
    let run = path.ancestors().nth(2).unwrap_or(&path);
    if !checkpoint.is_healthy {
        say!("warning: the run was blowing up by step {}", checkpoint.step);
        folder::name_healthy_checkpoint(run);
    }
    if let Some(folder) = [TOKENIZER, MODEL].map(|name| run.join(name)).iter().find(|x| x.is_dir())
    {
        return Files::read(folder, config);
    }
    // A run from before tokenizers were kept tells in its summary where it got its own.
    let settings = &folder::read_summary(run)["settings"];
    let corpus = match ["from", "data"].map(|key| settings[key].as_str().map(PathBuf::from)) {
        [Some(from), _] => return Ok(Source::open(&from)?.files),
        [_, Some(data)] => {
            Corpus::read(&[data], None, Reading { is_legacy: true, is_estimate: false }).ok()
        }
        _ => folder::kept_text(run)?.and_then(|text| Corpus::built_in(Some(&text), None).ok()),
    };
    let is_same = |x: &Arc<Corpus>| checkpoint.settings.get("--data") == Some(&x.fingerprint());
    Ok(corpus.filter(is_same).map(|corpus| corpus.files.clone()).unwrap_or_default())
}

/// NAME or OWNER/NAME, unless it starts like a path that is here.
fn hub_id(from: &Path) -> Option<&str> {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let (id, first) = (from.to_str()?, from.iter().next()?);
    (id.split('/').count() <= 2 && id.split('/').all(is_word) && !Path::new(first).exists())
        .then_some(id)
}

/// Tokens in a window: as `given`, or the model's own up to 256.
pub fn context(given: Option<usize>, config: &Config) -> Result<usize> {
    let (context, most) = (given.unwrap_or(config.context().min(256)), config.context());
    ensure!(context <= most, "--context {context} is past the model's {most} positions");
    Ok(context)
}
