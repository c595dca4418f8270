//! Finding the data files in a folder, and their order.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::OnEvent;
use super::input::{EXTENSIONS, Name};
use crate::base::words::plural;
use crate::models::weight_files;

/// Folders may be nested this deep. The limit also ends a loop of links.
const MAX_DEPTH: usize = 16;
/// The names, up to the first dot, of files that describe data.
const NOTES: &str = "readme license licence copying notice citation changelog __macosx";
/// The JSON files that `datasets` and other tools keep beside data.
const METADATA: &str = "dataset_info dataset_infos dataset_dict state metadata dataset-metadata \
    meta manifest config datapackage croissant";
/// The words by which `datasets` knows the splits that are not for training.
const HELD_OUT: [&str; 8] =
    ["test", "testing", "eval", "evaluation", "validation", "valid", "val", "dev"];
const TRAINING: [&str; 2] = ["train", "training"];

/// Returns the data files in a folder and in the folders below it, in natural order. It leaves
/// out the `excluded` ones, whose paths are canonical.
pub fn files(
    folder: &Path,
    excluded: &HashSet<PathBuf>,
    on_event: OnEvent,
) -> Result<Vec<PathBuf>> {
    let mut all = Vec::new();
    walk(folder, 0, &mut all)?;
    all.retain(|path| !path.canonicalize().is_ok_and(|path| excluded.contains(&path)));
    all.sort_by_cached_key(|path| (Vec::from_iter(path.iter().map(natural)), path.clone()));
    let is_data = |path: &PathBuf| EXTENSIONS.contains(&Name::of(path).extension.as_str());
    let (mut files, others): (Vec<_>, Vec<_>) = all.into_iter().partition(is_data);
    if files.is_empty() {
        let found =
            if others.is_empty() { String::new() } else { format!(", only {}", some(&others)) };
        let but = if excluded.is_empty() { "" } else { ", beside the validation data," };
        bail!("the folder has no file{but} that ends in .{}{found}", EXTENSIONS.join(", ."));
    } else if !others.is_empty() {
        report!(on_event, Warning, "leaving out {}, of no known kind of data", some(&others));
    }

    let says = |path: &Path, words: &[&str]| {
        let own = path.strip_prefix(folder).unwrap_or(path).to_string_lossy().to_lowercase();
        own.split(|c: char| !c.is_alphabetic()).any(|word| words.contains(&word))
    };
    let is_held_out = |path: &PathBuf| says(path, &HELD_OUT) && !says(path, &TRAINING);
    let held_out = Vec::from_iter(files.iter().filter(|path| is_held_out(path)).cloned());
    if (1..files.len()).contains(&held_out.len()) {
        let names = some(&held_out);
        if files.iter().any(|path| says(path, &TRAINING)) {
            files.retain(|path| !is_held_out(path));
            report!(
                on_event,
                Warning,
                "reading only the training split, and leaving out {names}; name a file to read it"
            );
        } else {
            report!(
                on_event,
                Warning,
                "reading {names} too, which by name may be a test or validation split"
            );
        }
    }
    Ok(files)
}

fn some(paths: &[PathBuf]) -> String {
    match paths.len() - 1 {
        0 => paths[0].display().to_string(),
        more => format!("{} and {}", paths[0].display(), plural(more, "other file")),
    }
}

fn walk(folder: &Path, depth: usize, all: &mut Vec<PathBuf>) -> Result<()> {
    ensure!(
        depth <= MAX_DEPTH,
        "its folders are nested past the limit of {MAX_DEPTH}, or link in a loop"
    );
    for entry in folder.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let (stem, extension) = name.split_once('.').unwrap_or((&name, ""));
        let is_in = |names: &str| names.split_whitespace().any(|known| known == stem);
        // Spark's markers begin with an underscore and have no extension, and Office's locks begin
        // with `~$`.
        let is_hidden = stem.is_empty()
            || stem.starts_with("~$")
            || stem.starts_with('_') && extension.is_empty();
        if is_hidden || is_in(NOTES) || extension == "json" && is_in(METADATA) {
            continue;
        }
        let path = entry.path();
        if !path.is_dir() {
            all.push(path);
        } else if !is_output(&path) {
            walk(&path, depth + 1, all)?;
        }
    }
    Ok(())
}

/// Whether a folder holds a run, a sweep or a model, whose JSON files are not data.
fn is_output(folder: &Path) -> bool {
    let has = |name| folder.join(name).exists();
    has("metrics.jsonl") && (has(".lock") || has("report.html"))
        || has("sweep.json")
        || has("config.json") && !weight_files(folder).is_empty()
}

/// Returns a key by which `part2` comes before `part10`, in any case of the letters.
fn natural(name: &std::ffi::OsStr) -> Vec<(usize, Vec<u8>)> {
    let name = name.to_string_lossy().to_lowercase();
    let key = |run: &[u8]| {
        if !run[0].is_ascii_digit() {
            return (usize::MAX, run.to_vec());
        }
        let digits = Vec::from_iter(run.iter().copied().skip_while(|&digit| digit == b'0'));
        (digits.len(), digits)
    };
    name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).map(key).collect()
}
