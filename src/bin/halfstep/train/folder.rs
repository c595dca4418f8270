//! A run's folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The version of the layout of the folder and its files.
const FORMAT_VERSION: u32 = 1;
const METRICS: &str = "metrics.jsonl";
const SUMMARY: &str = "summary.json";
const CHECKPOINTS: &str = "checkpoints";
const MODEL: &str = "model";
pub const REPORT: &str = "report.html";
pub const TRACE: &str = "trace.json";

pub struct Folder {
    pub path: PathBuf,

    /// The folders that this run made, innermost first.
    made: Vec<PathBuf>,
}

impl Folder {
    /// Fails if a run in `path` would overwrite anything.
    pub fn check_free(path: &Path) -> Result<()> {
        for name in [METRICS, SUMMARY, MODEL, TRACE, REPORT, CHECKPOINTS] {
            let taken = path.join(name).symlink_metadata().is_ok();
            ensure!(
                !taken,
                "{} already holds a run ({name}); choose another --out, or to go on with it add --resume",
                path.display()
            );
        }
        Ok(())
    }

    pub fn create(path: Option<PathBuf>) -> Result<Self> {
        let (given, path) =
            (path.is_some(), path.map_or_else(|| halfstep::lab::new_folder("runs"), Ok)?);
        let new = path.ancestors().filter(|&folder| !folder.exists() || (!given && folder == path));
        let made = new.map(Path::to_owned).collect();
        fs::create_dir_all(&path)
            .with_context(|| format!("cannot start a run in {}", path.display()))?;
        Ok(Self { path, made })
    }

    /// Takes back a folder in which no step was logged, if it is empty.
    pub fn discard(self) {
        if !self.made.is_empty() {
            _ = fs::remove_file(self.path.join(".lock"));
        }
        _ = self.made.iter().try_for_each(fs::remove_dir);
    }

    pub fn has_model(&self) -> bool {
        self.path.join(MODEL).exists()
    }

    pub fn summarise(&self, mut summary: Value) -> Result<()> {
        summary["format_version"] = FORMAT_VERSION.into();
        let path = self.path.join(SUMMARY);
        fs::write(&path, format!("{summary:#}\n")).with_context(|| path.display().to_string())
    }

    /// Lets `write` fill `model/`, which appears only when it is whole.
    pub fn save_model(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let (partial, whole) = (self.path.join("model.partial"), self.path.join(MODEL));
        _ = fs::remove_dir_all(&partial);
        write(&partial).inspect_err(|_| _ = fs::remove_dir_all(&partial))?;
        // A resumed run's, which its last checkpoint can give again.
        _ = fs::remove_dir_all(&whole);
        fs::rename(&partial, &whole).with_context(|| whole.display().to_string())
    }
}
