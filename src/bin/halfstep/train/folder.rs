//! A run's folder, which only rank 0 looks at or writes.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use halfstep::ranks;
use serde_json::Value;

use crate::data::{BUILT_IN, text};

/// The version of the layout of the folder and its files.
const FORMAT_VERSION: u32 = 1;
const METRICS: &str = "metrics.jsonl";
const SUMMARY: &str = "summary.json";
const CHECKPOINTS: &str = "checkpoints";
const LOCK: &str = ".lock";
/// The built-in text may change between releases, so a run on it keeps a copy to resume with.
const TEXT: &str = "built-in.txt";
pub const MODEL: &str = "model";
pub const ADAPTER: &str = "adapter";
pub const REPORT: &str = "report.html";
pub const TRACE: &str = "trace.json";

pub struct Folder {
    pub path: PathBuf,
    /// The folders that this run made, innermost first.
    made: Vec<PathBuf>,
}

impl Folder {
    /// Fails if a run in `path` would overwrite anything but a run that it `resumes`.
    pub fn check_free(path: Option<&Path>, resumes: bool) -> Result<()> {
        let Some(path) = path else { return Ok(()) };
        let has_checkpoints = path.join(CHECKPOINTS).exists();
        let has_begun = path.join(LOCK).exists() && path.join(METRICS).exists();
        if ranks::rank() > 0 || resumes && (has_checkpoints || has_begun) {
            return Ok(());
        }
        let or = if has_checkpoints { ", or go on with it by train --resume" } else { "" };
        for name in [METRICS, SUMMARY, MODEL, ADAPTER, TRACE, REPORT, CHECKPOINTS, TEXT] {
            let taken = path.join(name).symlink_metadata().is_ok();
            ensure!(
                !taken,
                "{} already holds a run ({name}); choose another --out{or}",
                path.display()
            );
        }
        Ok(())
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

    /// Takes back a folder in which no step was logged, if it is empty.
    pub fn discard(self) {
        if !self.made.is_empty() {
            _ = fs::remove_file(self.path.join(LOCK));
        }
        _ = self.made.iter().try_for_each(fs::remove_dir);
    }

    pub fn has_model(&self) -> bool {
        ranks::rank() == 0 && self.path.join(MODEL).exists()
    }

    pub fn summarise(&self, mut summary: Value) -> Result<()> {
        if ranks::rank() > 0 {
            return Ok(());
        }
        summary["format_version"] = FORMAT_VERSION.into();
        let path = self.path.join(SUMMARY);
        fs::write(&path, format!("{summary:#}\n")).with_context(|| path.display().to_string())
    }

    /// As [`write_whole`], after removing what a killed run left.
    pub fn replace(&self, name: &str, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if ranks::rank() > 0 {
            return Ok(());
        }
        let whole = self.path.join(name);
        _ = fs::remove_dir_all(whole.with_extension("partial"));
        write_whole(&whole, write)
    }
}

/// A copy counts once a checkpoint has followed it, since a kill may have cut it short before.
fn has_text(folder: &Path) -> bool {
    [TEXT, CHECKPOINTS].iter().all(|name| folder.join(name).exists())
}

/// The built-in text that the run in `folder` began with.
pub fn kept_text(folder: Option<&Path>) -> Result<Option<String>> {
    let path = folder.filter(|x| ranks::rank() == 0 && has_text(x)).map(|x| x.join(TEXT));
    let read = path.map(|path| text::read(&path, 64).with_context(|| path.display().to_string()));
    Ok(ranks::gather(&super::together(read.transpose())?)?.swap_remove(0))
}

/// Goes before a checkpoint.
pub fn keep_text(folder: &Path) -> Result<()> {
    if ranks::rank() > 0 || has_text(folder) {
        return Ok(());
    }
    let path = folder.join(TEXT);
    fs::File::create(&path)
        .and_then(|mut file| file.write_all(BUILT_IN.as_bytes()).and_then(|()| file.sync_all()))
        .with_context(|| path.display().to_string())
}

/// Lets `write` fill a folder, which appears only when it is whole. If it is there already, each file
/// is replaced, and the user's own stay.
pub fn write_whole(whole: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let whole = &fs::canonicalize(whole).or_else(|_| std::path::absolute(whole))?;
    let mut name = whole.file_name().unwrap_or_default().to_owned();
    name.push(".partial");
    let partial = &whole.with_file_name(name);
    _ = fs::remove_dir(partial);
    ensure!(
        !partial.exists(),
        "{} is in the way; remove it, if a command that was stopped left it",
        partial.display()
    );
    fs::create_dir_all(partial).with_context(|| format!("cannot make {}", partial.display()))?;
    write(partial).inspect_err(|_| _ = fs::remove_dir_all(partial))?;
    let move_in = |file: fs::DirEntry| fs::rename(file.path(), whole.join(file.file_name()));
    let moved = if whole.exists() {
        fs::read_dir(partial)
            .and_then(|mut all| all.try_for_each(|file| move_in(file?)))
            .and_then(|()| fs::remove_dir(partial))
    } else {
        fs::rename(partial, whole)
    };
    moved.with_context(|| format!("cannot move {} into place", partial.display()))
}
