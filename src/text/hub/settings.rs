//! The environment variables of the hub's client, read as `huggingface_hub` reads them.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};

/// Returns the value of the first of these variables that holds more than white space.
pub fn first(variables: &[&str]) -> Option<String> {
    let values = variables.iter().filter_map(|variable| env::var(variable).ok());
    values.map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
}

fn is_on(variable: &str) -> bool {
    let word = first(&[variable]).unwrap_or_default().to_lowercase();
    ["1", "on", "yes", "true"].contains(&word.as_str())
}

/// Returns the path in a variable, with a leading `~` replaced by the home folder.
fn path(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

/// The folder that holds every cached model.
pub fn cache() -> Result<PathBuf> {
    let named = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    let cache = named.or_else(|| Some(home()?.join("hub")));
    cache.context("there is no home folder for the hub's cache; set HF_HOME")
}

/// Returns the name of the variable that forbids using the network, if one is set.
pub fn offline_variable() -> Option<&'static str> {
    let variables = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"];
    variables.into_iter().find(|variable| is_on(variable))
}

pub fn endpoint() -> String {
    let endpoint = first(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
    endpoint.trim_end_matches('/').into()
}

/// The user's access token, from the environment or from the file that `hf auth login` writes.
pub fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(|| {
        let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        let token = fs::read_to_string(file).ok()?.trim().to_owned();
        (!token.is_empty()).then_some(token)
    })
}

/// How long a request waits for the hub to send anything.
pub fn timeout() -> Duration {
    let seconds = first(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|text| text.parse::<u32>().ok());
    Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(60).into())
}
