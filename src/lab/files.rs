//! The files that a run writes as it goes.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::tensorboard::Events;
use crate::{Error, Result};

pub(super) const REPORT: &str = "report.html";
pub(super) const METRICS: &str = "metrics.jsonl";
const NUMERICS: &str = "numerics.jsonl";

/// Makes the first of `parent`/0001, `parent`/0002, … that is not there.
pub fn new_folder(parent: impl AsRef<Path>) -> Result<PathBuf> {
    let parent = parent.as_ref();
    fs::create_dir_all(parent).map_err(|error| Error::file(parent, error))?;
    let mut number = 0;
    loop {
        number += 1;
        let path = parent.join(format!("{number:04}"));
        match fs::create_dir(&path) {
            Ok(()) => return Ok(path),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(Error::file(&path, error)),
        }
    }
}

/// Fails if `folder` has any file of a run.
pub(super) fn require_free(folder: &Path) -> Result<()> {
    match [METRICS, NUMERICS, REPORT].iter().find(|x| folder.join(x).symlink_metadata().is_ok()) {
        Some(name) => Err(Error::file(folder, format!("it already holds a run ({name})"))),
        None => Ok(()),
    }
}

/// A new file, each write to which goes straight to the system.
pub(super) struct Log(PathBuf, File);

impl Log {
    /// Of two runs that race for one file, only one gets it.
    pub fn create(folder: &Path, name: &str) -> Result<Self> {
        let path = folder.join(name);
        let file = fs::create_dir_all(folder).and_then(|()| File::create_new(&path));
        Ok(Self(path.clone(), file.map_err(|error| Error::file(&path, error))?))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.1.write_all(bytes).map_err(|error| Error::file(&self.0, error))
    }

    fn lines(&mut self, lines: &[impl Serialize]) -> Result<()> {
        let mut bytes = Vec::new();
        for line in lines {
            serde_json::to_writer(&mut bytes, line).map_err(|error| Error::file(&self.0, error))?;
            bytes.push(b'\n');
        }
        self.write(&bytes)
    }
}

pub(super) struct Files {
    pub folder: PathBuf,
    metrics: Log,
    numerics: Option<Log>,
    events: Option<Events>,
}

impl Files {
    pub fn create(folder: &Path) -> Result<Self> {
        require_free(folder)?;
        let metrics = Log::create(folder, METRICS)?;
        Ok(Self { folder: folder.into(), metrics, numerics: None, events: None })
    }

    pub fn metrics(&mut self, line: &impl Serialize) -> Result<()> {
        self.metrics.lines(&[line])
    }

    pub fn numerics(&mut self, lines: &[impl Serialize]) -> Result<()> {
        let log = self.numerics.take().map_or_else(|| Log::create(&self.folder, NUMERICS), Ok)?;
        self.numerics.insert(log).lines(lines)
    }

    pub fn events(&mut self) -> Result<&mut Events> {
        let events = self.events.take().map_or_else(|| Events::create(&self.folder), Ok)?;
        Ok(self.events.insert(events))
    }

    /// Takes back the file of a run that wrote nothing, so that its folder can be used again.
    pub fn discard(self) {
        let Log(path, file) = self.metrics;
        drop(file);
        _ = fs::remove_file(path);
    }
}
