//! Fetching a model from the Hugging Face hub into the cache that `transformers` uses. This module
//! needs the feature `hub`.

mod cache;
mod client;
mod settings;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cache::{Cache, Entry};
use client::{Client, Lookup};

use super::files::NAMES;
use super::{Event, OnEvent, in_file, is_repository_id};

/// Downloads the config, the tokenizer and the safetensors weights of a model of any architecture, and
/// returns their folder in the cache. If the cache has all of them, the network is not used. A folder
/// that exists is returned as it is.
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
    fetch_checked(id, &|_| Ok(()), &on_event)
}

/// A test of a folder that has only its `config.json` so far.
type CheckConfig<'a> = &'a dyn Fn(&Path) -> crate::Result<()>;

/// Fetches a model if its config passes `check`, so that nothing large is downloaded in vain.
pub(super) fn fetch_checked(
    id: &str,
    check: CheckConfig,
    on_event: OnEvent,
) -> crate::Result<PathBuf> {
    let guess = "it is no folder here, so it was taken for a model on the hub";
    in_file(id, || resolve(id, check, on_event).context(guess))
}

fn resolve(id: &str, check: CheckConfig, on_event: OnEvent) -> Result<PathBuf> {
    ensure!(is_repository_id(id), "an id there has the form NAME or OWNER/NAME");
    let cache = Cache::new(&settings::cache()?, id);
    let cached = from_cache(&cache, check);
    if let Ok(Snapshot { folder, is_whole: true }) = cached {
        return Ok(folder);
    }
    if let Some(variable) = settings::offline_variable() {
        let lacking = || format!("{variable} is set, and the hub's cache lacks it");
        return Ok(cached.with_context(lacking)?.folder);
    }
    from_hub(&cache, id, check, on_event).or_else(|error| match cached {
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

fn from_cache(cache: &Cache, check: CheckConfig) -> Result<Snapshot> {
    let commit = cache.main().context("there is no config.json")?;
    let folder = cache.snapshot(&commit);
    let mut is_whole = true;
    gather(&folder, check, |name| {
        let entry = cache.entry(&commit, name);
        // A sharded model is whole even if nothing is known of the single file of weights, because
        // Python's client does not always ask for that file.
        is_whole &= entry != Entry::Unknown || name == WEIGHTS;
        Ok(entry == Entry::Present)
    })?;
    Ok(Snapshot { folder, is_whole })
}

/// Fetches what the cache lacks of the newest commit, and then points `refs/main` at that commit.
fn from_hub(cache: &Cache, id: &str, check: CheckConfig, on_event: OnEvent) -> Result<PathBuf> {
    let client = Client::new(id, on_event)?;
    let Lookup::Found { commit, .. } = client.look_up("main", "config.json")? else {
        bail!("there is no such model, or it has no config.json");
    };

    let folder = cache.snapshot(&commit);
    gather(&folder, check, |name| match cache.entry(&commit, name) {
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
    cache.set_main(&commit)?;
    Ok(folder)
}

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Calls `obtain` with the name of each file that the model needs. It must answer whether the file
/// is now in `folder`.
fn gather(
    folder: &Path,
    check: CheckConfig,
    mut obtain: impl FnMut(&str) -> Result<bool>,
) -> Result<()> {
    ensure!(obtain("config.json")?, "there is no config.json");
    check(folder)?;
    // Loading refuses a model that has an adapter beside it, so the adapter's config is fetched
    // too.
    for name in NAMES.into_iter().chain(["adapter_config.json"]) {
        obtain(name)?;
    }
    if obtain(WEIGHTS)? {
        return Ok(());
    }
    ensure!(obtain(INDEX)?, "it has no weights in safetensors, and a pickle is never read");
    let index: serde_json::Value = serde_json::from_slice(&fs::read(folder.join(INDEX))?)
        .with_context(|| format!("its {INDEX} is damaged"))?;
    let places = index["weight_map"].as_object().into_iter().flatten();
    let shards: BTreeSet<_> = places.filter_map(|(_, shard)| shard.as_str()).collect();
    for shard in shards {
        ensure!(is_file_name(shard) && obtain(shard)?, "its shard {shard:?} is missing");
    }
    Ok(())
}

/// Whether a name that came from the hub stays inside the folder that it is joined to.
fn is_file_name(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|last| last == name)
}
