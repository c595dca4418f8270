//! Fetching a model from the Hugging Face hub into its usual cache.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use halfstep::models::Config;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::ProgressBar;

use crate::data::NAMES;

/// The model's folder. If the cache has it whole, the network is not touched.
pub fn fetch(id: &str) -> Result<PathBuf> {
    let (owner, name) = hf_hub::split_id(id);
    let patience = std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|x| x.parse().ok());
    let patience = Duration::from_secs(patience.unwrap_or(60));
    let client =
        reqwest::Client::builder().user_agent(concat!("halfstep/", env!("CARGO_PKG_VERSION")));
    let client = client.read_timeout(patience).build()?;
    let repository =
        HFClient::builder().client(client).retry_max_attempts(2).build_sync()?.model(owner, name);
    let gather = |is_online| Source { repository: &repository, is_online, patience }.gather();
    let is_offline = std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|word| ["1", "on", "yes", "true"].contains(&word.to_lowercase().as_str()));
    // Another client may have fetched the weights alone.
    let has_tokenizer =
        |folder: &Path| ["tokenizer.json", "merges.txt"].iter().any(|x| folder.join(x).exists());
    let folder = match gather(false) {
        Ok(folder) if has_tokenizer(&folder) => Ok(folder),
        cached if is_offline => {
            cached.context("HF_HUB_OFFLINE is set, and the hub's cache lacks it")
        }
        cached => in_turn(id, || gather(true)).or_else(|error| cached.map_err(|_| error)),
    };
    folder
        .with_context(|| format!("{id} is no folder here, so it was taken for a model on the hub"))
}

/// Ranks on one machine all want the same files, and the client gives up on its own lock after 10 seconds.
fn in_turn(id: &str, download: impl FnOnce() -> Result<PathBuf>) -> Result<PathBuf> {
    let locks = hf_hub::resolve_cache_dir().join(".locks");
    let path = locks.join(format!("halfstep-{:08x}.lock", crc32c::crc32c(id.as_bytes())));
    let file = fs::create_dir_all(locks).and_then(|()| fs::File::create(&path));
    let _turn = file
        .and_then(|file| file.lock().map(|()| file))
        .with_context(|| format!("cannot lock {}", path.display()))?;
    download()
}

struct Source<'a> {
    repository: &'a HFRepositorySync<RepoTypeModel>,
    is_online: bool,
    patience: Duration,
}

impl Source<'_> {
    /// The weights come last, so that a cache that has them has the rest.
    fn gather(&self) -> Result<PathBuf> {
        let config = self.file("config.json", "main")?.context(if self.is_online {
            "there is no such model, or it has no config.json"
        } else {
            "there is no config.json"
        })?;
        let folder = config.parent().context("the cache has no folder")?;
        // All of one commit, and nothing large for a model that cannot run.
        let commit = folder.file_name().unwrap_or_default().to_string_lossy();
        Config::read(folder)?;
        NAMES.iter().try_for_each(|name| self.file(name, &commit).map(drop))?;
        if self.file("model.safetensors", &commit)?.is_none() {
            let index = self.file("model.safetensors.index.json", &commit)?;
            let index =
                index.context("it has no weights in safetensors, and a pickle is never read")?;
            let index: serde_json::Value = serde_json::from_slice(&fs::read(index)?)?;
            let shards =
                index["weight_map"].as_object().into_iter().flatten().filter_map(|x| x.1.as_str());
            for shard in shards.collect::<BTreeSet<_>>() {
                let is_plain = Path::new(shard).file_name().is_some_and(|name| name == shard);
                ensure!(
                    is_plain && self.file(shard, &commit)?.is_some(),
                    "its shard {shard:?} is missing"
                );
            }
        }
        Ok(folder.into())
    }

    fn file(&self, name: &str, revision: &str) -> Result<Option<PathBuf>> {
        let bar = ProgressBar::hidden();
        let (repository, revision, is_online) =
            (self.repository.clone(), revision.to_owned(), self.is_online);
        let (meter, (sender, done)) = (Meter(name.into(), bar.clone()), channel());
        std::thread::spawn(move || {
            let request = repository.download_file().filename(&meter.0).revision(revision);
            _ = sender.send(request.local_files_only(!is_online).progress(meter).send());
        });
        // The client's first request, which gives the length, has no limit of its own.
        let outcome = match done.recv_timeout(self.patience) {
            Ok(outcome) => outcome,
            Err(_) if is_online && bar.length().is_none() => {
                bail!("the hub has not answered in {:?}", self.patience)
            }
            Err(_) => done.recv()?,
        };
        bar.finish_and_clear();
        let path = match outcome {
            Ok(path) => path,
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => {
                return Ok(None);
            }
            Err(
                HFError::RepoNotFound { .. }
                | HFError::AuthRequired { .. }
                | HFError::Forbidden { .. },
            ) => {
                bail!("there is no such model, or it is private or gated and needs HF_TOKEN")
            }
            Err(error @ HFError::Request { .. }) => {
                let cause = anyhow!(error).root_cause().to_string();
                match bar.length() {
                    Some(_) => bail!("the download of {name} was interrupted ({cause}); try again"),
                    None => {
                        bail!("the hub cannot be reached ({cause}), and its cache lacks the model")
                    }
                }
            }
            Err(error) => bail!("{name}: {error}"),
        };
        // The client keeps whatever body it gets, such as an error page.
        let found = fs::metadata(&path)?.len();
        if let Some(expected) = bar.length().filter(|&bytes| bytes > 0 && bytes != found) {
            fs::remove_file(fs::canonicalize(&path)?)?;
            _ = fs::remove_file(&path);
            bail!(
                "the download of {name} was interrupted ({found} of {expected} bytes came); try again"
            );
        }
        Ok(Some(path))
    }
}

struct Meter(String, ProgressBar);

impl ProgressHandler for Meter {
    fn on_progress(&self, event: &ProgressEvent) {
        let (Self(name, bar), ProgressEvent::Download(event)) = (self, event) else { return };
        match event {
            &DownloadEvent::Start { total_bytes, .. } => {
                bar.set_length(total_bytes);
                if total_bytes >= 1 << 20 {
                    say!("Downloading {name}, {}", bytesize::ByteSize(total_bytes));
                    bar.set_style(crate::bar(0, "{bytes}/{total_bytes}").style());
                    bar.set_draw_target(indicatif::ProgressDrawTarget::stderr());
                }
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| bar.set_position(file.bytes_completed))
            }
            &DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                bar.set_position(bytes_completed)
            }
            DownloadEvent::Complete => {}
        }
    }
}
