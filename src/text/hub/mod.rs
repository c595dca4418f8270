//! Fetching a model from the Hugging Face hub into the cache that `transformers` uses. This module
//! needs the feature `hub`.

mod cache;
mod client;
mod settings;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cache::{Cache, Entry};
use client::{Client, Lookup};

use super::files::NAMES;
use super::{Event, OnEvent, in_file, split_hub_id};
use crate::models::hf::files::{self, WEIGHTS};
use crate::models::hf::storage::Storage;
use crate::models::hf::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};

/// Downloads the config, the tokenizer and the safetensors weights of a model of any architecture, and
/// returns their folder in the cache. If the cache has all of them, the network is not used. A folder
/// that exists is returned as it is. `id` may end in `@REVISION`, which is a branch, a tag or a commit.
///
/// ```no_run
/// let folder = halfstep::text::hub::fetch("timm/resnet18.a1_in1k", |_| ())?;
/// assert!(folder.join("model.safetensors").exists());
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn fetch(id: &str, on_event: impl Fn(Event)) -> crate::Result<PathBuf> {
    if Path::new(id).is_dir() {
        return Ok(id.into());
    }
    fetch_files(id, Wanted::Model(&|_| Ok(())), &on_event)
}

/// A test of a folder that has only its `config.json` so far.
type CheckConfig<'a> = &'a dyn Fn(&Path) -> crate::Result<()>;

/// Which of a repository's files are fetched.
#[derive(Clone, Copy)]
pub(super) enum Wanted<'a> {
    /// The whole model, if its config passes the test, so that nothing large is downloaded in vain.
    Model(CheckConfig<'a>),
    /// The tokenizer's files, and any `config.json`.
    Tokenizer,
}

/// Fetches the `wanted` files, and returns their folder in the cache.
pub(super) fn fetch_files(id: &str, wanted: Wanted, on_event: OnEvent) -> crate::Result<PathBuf> {
    let guess = "it is no folder here, so it was taken for a model on the hub";
    in_file(id, || resolve(id, wanted, on_event).context(guess))
}

fn resolve(id: &str, wanted: Wanted, on_event: OnEvent) -> Result<PathBuf> {
    let form = "an id there has the form NAME or OWNER/NAME, with an optional @REVISION";
    let (repository, revision) = split_hub_id(id).context(form)?;
    let cache = Cache::new(&settings::cache()?, repository);
    let cached = from_cache(&cache, revision, wanted);
    if let Ok(Snapshot { folder, is_whole: true }) = cached {
        return Ok(folder);
    }
    if let Some(variable) = settings::offline_variable() {
        let lacking = || format!("{variable} is set, and the hub's cache lacks it");
        return Ok(cached.with_context(lacking)?.folder);
    }
    from_hub(&cache, repository, revision, wanted, on_event).or_else(|error| match cached {
        Ok(snapshot) => {
            report!(
                on_event,
                Notice,
                "Using the cached files of {id}, though the hub may have more: {error:#}"
            );
            Ok(snapshot.folder)
        }
        Err(_) => Err(error),
    })
}

/// The cached files of one commit, which include its weights.
struct Snapshot {
    folder: PathBuf,
    /// Whether each file that the cache lacks is known to be absent from the hub too.
    is_whole: bool,
}

fn from_cache(cache: &Cache, revision: &str, wanted: Wanted) -> Result<Snapshot> {
    let commit = cache.commit(revision).context("there is no config.json")?;
    let folder = cache.snapshot(&commit);
    let mut is_whole = true;
    gather(&folder, wanted, |name| {
        let entry = cache.entry(&commit, name);
        // A sharded model is whole even if nothing is known of the single file of weights, because
        // Python's client does not always ask for that file.
        is_whole &= entry != Entry::Unknown || name == WEIGHTS;
        Ok(entry == Entry::Present)
    })?;
    Ok(Snapshot { folder, is_whole })
}

/// Fetches what the cache lacks of the revision's commit, and then points the revision at that commit.
fn from_hub(
    cache: &Cache,
    id: &str,
    revision: &str,
    wanted: Wanted,
    on_event: OnEvent,
) -> Result<PathBuf> {
    let client = Client::new(id, on_event)?;
    let config = match client.look_up(revision, "config.json")? {
        Lookup::Absent { .. } if matches!(wanted, Wanted::Tokenizer) => {
            client.look_up(revision, "tokenizer.json")?
        }
        Lookup::Absent { .. } => client.look_up(revision, ADAPTER_CONFIG)?,
        found => found,
    };
    let Lookup::Found { commit, .. } = config else {
        bail!("there is no such model, or it has no config.json");
    };

    let folder = cache.snapshot(&commit);
    gather(&folder, wanted, |name| match cache.entry(&commit, name) {
        Entry::Present => Ok(true),
        Entry::Absent => Ok(false),
        Entry::Unknown => match client.look_up(&commit, name)? {
            Lookup::Found { etag, size, .. } => {
                let download = |file: &mut _| client.download(&commit, name, size, file);
                cache.store(&commit, name, &etag, on_event, download).map(|()| true)
            }
            Lookup::Absent { is_certain } => {
                if is_certain {
                    cache.mark_absent(&commit, name);
                }
                Ok(false)
            }
        },
    })?;
    cache.set_commit(revision, &commit)?;
    Ok(folder)
}

/// Calls `obtain` with the name of each file that the model needs. It must answer whether the file
/// is now in `folder`.
fn gather(
    folder: &Path,
    wanted: Wanted,
    mut obtain: impl FnMut(&str) -> Result<bool>,
) -> Result<()> {
    let has_config = obtain("config.json")?;
    let Wanted::Model(check) = wanted else {
        return NAMES.into_iter().try_for_each(|name| obtain(name).map(drop));
    };
    if has_config {
        check(folder)?;
    }
    let has_adapter = obtain(ADAPTER_CONFIG)?;
    ensure!(has_config || has_adapter, "there is no config.json");
    for name in NAMES {
        obtain(name)?;
    }
    // Some adapters come with a copy of their base's config.
    let has_weights = has_config
        && files::find(folder, &Storage::read(folder)?, &mut obtain)?.is_some()
        || has_adapter && obtain(ADAPTER_WEIGHTS)?;
    ensure!(has_weights, "it has no weights in safetensors, and a pickle is never read");
    Ok(())
}

/// Whether a name that came from the hub stays inside the folder that it is joined to.
fn is_file_name(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|last| last == name)
}
