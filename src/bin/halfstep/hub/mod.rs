//! Fetching a model from the Hugging Face hub into the cache that `transformers` uses.

mod cache;
mod client;
mod settings;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use halfstep::models::Config;

use crate::data::NAMES;
use cache::{Cache, Entry};
use client::{Client, Lookup};

/// The model's folder. If the cache has it whole, the network is not touched.
pub fn fetch(id: &str) -> Result<PathBuf> {
    resolve(id)
        .with_context(|| format!("{id} is no folder here, so it was taken for a model on the hub"))
}

fn resolve(id: &str) -> Result<PathBuf> {
    let cache = Cache::new(&settings::cache()?, id);
    let cached = from_cache(&cache);
    if let Ok(Snapshot { folder, is_whole: true }) = cached {
        return Ok(folder);
    }
    if let Some(variable) = settings::offline_variable() {
        let lacking = || format!("{variable} is set, and the hub's cache lacks it");
        return Ok(cached.with_context(lacking)?.folder);
    }
    from_hub(&cache, id).or_else(|error| match cached {
        Ok(snapshot) => {
            say!("Using the cached files of {id}, though the hub may have more: {error:#}");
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

fn from_cache(cache: &Cache) -> Result<Snapshot> {
    let commit = cache.main().context("there is no config.json")?;
    let folder = cache.snapshot(&commit);
    let mut is_whole = true;
    gather(&folder, |name| {
        let entry = cache.entry(&commit, name);
        // Shards are whole without word on the single file, which Python does not always ask for.
        is_whole &= entry != Entry::Unknown || name == WEIGHTS;
        Ok(entry == Entry::Present)
    })?;
    Ok(Snapshot { folder, is_whole })
}

/// Fetches what the cache lacks of the newest commit, and then points `refs/main` at that commit.
fn from_hub(cache: &Cache, id: &str) -> Result<PathBuf> {
    let client = Client::new(id)?;
    let Lookup::Found(config) = client.look_up("main", "config.json")? else {
        bail!("there is no such model, or it has no config.json");
    };
    let commit = config.commit;
    let folder = cache.snapshot(&commit);
    gather(&folder, |name| match cache.entry(&commit, name) {
        Entry::Present => Ok(true),
        Entry::Absent => Ok(false),
        Entry::Unknown => match client.look_up(&commit, name)? {
            Lookup::Found(remote) => {
                let download = |file: &mut _| client.download(&commit, name, remote.size, file);
                cache.store(&commit, name, &remote.etag, download).map(|()| true)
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

/// Asks for each file of a model. `obtain` says whether the file is now in `folder`.
fn gather(folder: &Path, mut obtain: impl FnMut(&str) -> Result<bool>) -> Result<()> {
    ensure!(obtain("config.json")?, "there is no config.json");
    // Nothing large is fetched for a model that cannot run.
    Config::read(folder)?;
    // Loading refuses a model that has an adapter beside it, so it has to be seen.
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
