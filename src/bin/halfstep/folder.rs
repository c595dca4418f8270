//! A run's folder. Only rank 0 reads or writes it.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use halfstep::checkpoint::Checkpoint;
use halfstep::text::{Pretrained, TokenizerFiles, read_to_string};
use halfstep::{disk, ranks};
use serde_json::Value;

use crate::staging::Staging;

/// The version of the layout of the folder and its files.
const FORMAT_VERSION: u32 = 1;
pub const METRICS: &str = "metrics.jsonl";
pub const SUMMARY: &str = "summary.json";
pub const CHECKPOINTS: &str = "checkpoints";
const LOCK: &str = ".lock";
/// The built-in text may change between releases, so a run on it keeps a copy to resume with.
const TEXT: &str = "built-in.txt";
/// The folder of the tokenizer that goes with the checkpoints.
pub const TOKENIZER: &str = "checkpoint-tokenizer";
pub const MODEL: &str = "model";
pub const BEST: &str = Pretrained::BEST_SO_FAR;
pub const ADAPTER: &str = "adapter";
pub const REPORT: &str = "report.html";
pub const TRACE: &str = "trace.json";

pub struct Folder {
    pub path: PathBuf,
    /// The folders that this run made, innermost first.
    made: Vec<PathBuf>,
}

impl Folder {
    /// Fails if a new run in `path` would overwrite anything.
    pub fn check_free(path: Option<&Path>) -> Result<()> {
        let Some(path) = path.filter(|_| ranks::rank() == 0) else { return Ok(()) };
        let names = [
            METRICS,
            "numerics.jsonl",
            "outcome.json",
            "sweep.json",
            SUMMARY,
            TRACE,
            REPORT,
            TEXT,
            MODEL,
            BEST,
            ADAPTER,
            CHECKPOINTS,
            TOKENIZER,
        ];
        let is_taken = |name: &&str| path.join(name).symlink_metadata().is_ok();
        let Some(name) = names.into_iter().find(is_taken) else { return Ok(()) };
        let shown = path.display();
        ensure!(
            !holds_run(path) && !holds_sweep(path),
            "{shown} already holds a run ({name}); choose another --out, or add --resume to the command that began it"
        );
        bail!(
            "{shown} already holds {name}, which does not belong to a run that can be resumed; choose another --out"
        )
    }

    pub fn create(path: Option<PathBuf>) -> Result<Self> {
        let given = ranks::gather(&path.is_some())?[0];
        let path =
            if given { path.unwrap_or_default() } else { halfstep::lab::new_folder("runs")? };
        if ranks::rank() > 0 {
            return Ok(Self { path, made: Vec::new() });
        }
        let new = path.ancestors().filter(|&folder| !folder.exists() || (!given && folder == path));
        let made = new.map(Path::to_owned).collect();
        fs::create_dir_all(&path)
            .with_context(|| format!("cannot start a run in {}", path.display()))?;
        Ok(Self { path, made })
    }

    /// Removes the folders that a run made, if it logged no step and left them empty.
    pub fn discard(self) {
        if !self.made.is_empty() {
            _ = fs::remove_file(self.path.join(LOCK));
        }
        _ = self.made.iter().try_for_each(fs::remove_dir);
    }

    pub fn write_summary(&self, mut summary: Value) -> Result<()> {
        summary["format_version"] = FORMAT_VERSION.into();
        Ok(disk::write(self.path.join(SUMMARY), format!("{summary:#}\n"))?)
    }

    /// Begins to fill the folder `name`, which appears only when it is whole. The other ranks get `None`.
    pub fn stage(&self, name: &str) -> Result<Option<Staging>> {
        if ranks::rank() > 0 {
            return Ok(None);
        }
        let whole = self.path.join(name);
        // A run that was killed may have left a partial folder behind.
        _ = fs::remove_dir_all(whole.with_extension("partial"));
        Staging::claim(&whole).map(Some)
    }

    /// Saves what a checkpoint cannot be used without, which is the tokenizer and any built-in
    /// text.
    pub fn keep_inputs(&self, tokenizer: &TokenizerFiles, text: Option<&str>) -> Result<()> {
        text.map_or(Ok(()), |text| disk::write(self.path.join(TEXT), text))?;
        let Some(staging) = self.stage(TOKENIZER)? else { return Ok(()) };
        tokenizer.save(&staging.partial)?;
        staging.commit()
    }
}

/// Reads the folder's `summary.json`, or returns null if it cannot.
pub fn read_summary(folder: &Path) -> Value {
    let text = read_to_string(folder.join(SUMMARY), 256).unwrap_or_default();
    serde_json::from_str(&text).unwrap_or_default()
}

/// Whether the folder's `metrics.jsonl` is empty, or begins with a line that `train` wrote.
pub fn has_own_metrics(folder: &Path) -> bool {
    let Ok(file) = fs::File::open(folder.join(METRICS)) else { return false };
    let is_empty = file.metadata().is_ok_and(|file| file.len() == 0);
    let mut line = String::new();
    _ = BufReader::new(file.take(4096)).read_line(&mut line);
    let first: Value =
        serde_json::from_str(line.trim_start_matches('\u{feff}')).unwrap_or_default();

    is_empty || ["step", "loss_scale", "tokens"].iter().all(|key| first.get(key).is_some())
}

/// Whether `train` wrote the folder. File names alone do not tell, since other programs use the
/// same.
pub fn holds_run(folder: &Path) -> bool {
    let summary = read_summary(folder);
    let is_own = |checkpoint: &Checkpoint| checkpoint.settings.contains_key("--data");
    ["format_version", "skipped_steps", "settings"].iter().all(|key| summary.get(key).is_some())
        || Checkpoint::all(folder).is_ok_and(|all| all.iter().any(is_own))
        || folder.join(LOCK).exists() && has_own_metrics(folder)
}

/// Whether `compare` or `sweep` wrote the folder. A sweep that was killed has only its report.
pub fn holds_sweep(folder: &Path) -> bool {
    let has = |name| folder.join(name).exists();
    let is_own =
        read_to_string(folder.join(REPORT), 256).is_ok_and(|x| x.contains("<footer>halfstep "));
    is_own && ![METRICS, SUMMARY, MODEL, CHECKPOINTS].into_iter().any(has)
        || read_summary(folder)["variants"].is_array()
}

/// Returns the built-in text that the run in `folder` began with, if the run has a checkpoint.
pub fn kept_text(folder: &Path) -> Result<Option<String>> {
    let path = folder.join(TEXT);
    let is_kept = path.exists() && folder.join(CHECKPOINTS).exists();
    Ok(is_kept.then(|| read_to_string(path, 64)).transpose()?)
}
