//! A run's folder.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The version of the layout of the folder and its files.
const FORMAT_VERSION: u32 = 1;
const METRICS: &str = "metrics.jsonl";
const SUMMARY: &str = "summary.json";
const MODEL: &str = "model";
pub const TRACE: &str = "trace.json";

pub struct Folder {
    pub path: PathBuf,
    metrics: File,
    /// The folders that this run made, innermost first.
    made: Vec<PathBuf>,
}

/// Makes the first of runs/0001, runs/0002, … that is not there.
fn numbered() -> Result<PathBuf> {
    fs::create_dir_all("runs").context("runs")?;
    let mut number = 0;
    loop {
        number += 1;
        let path = Path::new("runs").join(format!("{number:04}"));
        match fs::create_dir(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => return made.with_context(|| path.display().to_string()).map(|()| path),
        }
    }
}

impl Folder {
    /// Fails if a run in `path` would overwrite anything.
    pub fn check_free(path: &Path) -> Result<()> {
        for name in [METRICS, SUMMARY, MODEL, TRACE] {
            let taken = path.join(name).symlink_metadata().is_ok();
            ensure!(
                !taken,
                "{} already holds a run ({name}); choose another --out",
                path.display()
            );
        }
        Ok(())
    }

    pub fn create(path: Option<PathBuf>) -> Result<Self> {
        let (given, path) = (path.is_some(), path.map_or_else(numbered, Ok)?);
        let new = path.ancestors().filter(|&folder| !folder.exists() || (!given && folder == path));
        let made = new.map(Path::to_owned).collect();
        // Of two runs that race for one folder, only one can create this file.
        let metrics = fs::create_dir_all(&path).and_then(|()| File::create_new(path.join(METRICS)));
        let metrics =
            metrics.with_context(|| format!("cannot start a run in {}", path.display()))?;
        Ok(Self { path, metrics, made })
    }

    /// Takes back a folder in which no step was logged, so that the same `--out` can be tried again.
    pub fn discard(self) {
        _ = fs::remove_file(self.path.join(METRICS))
            .and_then(|()| self.made.iter().try_for_each(fs::remove_dir));
    }

    pub fn log(&mut self, line: &Value) -> Result<()> {
        let written = self.metrics.write_all(format!("{line}\n").as_bytes());
        written.with_context(|| self.path.join(METRICS).display().to_string())
    }

    pub fn summarise(&self, mut summary: Value) -> Result<()> {
        summary["format_version"] = FORMAT_VERSION.into();
        let path = self.path.join(SUMMARY);
        fs::write(&path, format!("{summary:#}\n")).with_context(|| path.display().to_string())
    }

    /// Lets `write` fill `model/`, which appears only when it is whole.
    pub fn save_model(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let (partial, whole) = (self.path.join("model.partial"), self.path.join(MODEL));
        write(&partial).inspect_err(|_| _ = fs::remove_dir_all(&partial))?;
        fs::rename(&partial, &whole).with_context(|| whole.display().to_string())
    }
}
