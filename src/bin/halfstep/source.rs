//! The model that `--from` names.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use halfstep::models::{Config, LanguageModel};
use halfstep::{Device, Precision};

use crate::data::Corpus;

/// A model whose settings have been read, but not yet its weights.
pub struct Source {
    pub folder: PathBuf,
    pub config: Config,
}

impl Source {
    pub fn open(from: &Path) -> Result<Self> {
        let folder = folder(from)?;
        Ok(Self { config: Config::read(&folder)?, folder })
    }

    /// A data file as tokens that the model has.
    pub fn corpus(&self, data: &Path) -> Result<Corpus> {
        let corpus = Corpus::read(data, Some(&self.folder))?;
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
fn folder(from: &Path) -> Result<PathBuf> {
    let name = from.display();
    if let Some(id) = hub_id(from) {
        #[cfg(feature = "hub")]
        return crate::hub::fetch(id);
        #[cfg(not(feature = "hub"))]
        anyhow::bail!(
            "{id}: there is no such model folder, and this build lacks the feature `hub`"
        );
    }
    ensure!(from.is_dir(), "{name}: there is no such model folder");
    let meant = [from.join("model"), from.with_file_name("model")]
        .into_iter()
        .find(|x| x.is_dir() && x != from);
    if let Some(meant) = meant.filter(|_| !from.join("config.json").exists()) {
        anyhow::bail!("{name} has no config.json; did you mean {}?", meant.display());
    }
    Ok(from.into())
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
