//! Files that only grow while a run goes on, and that a resume cuts back to a checkpoint.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::{Error, Result, disk};

/// A file to append to. It has no buffer, so each write goes straight to the operating system.
pub(super) struct Log {
    pub path: PathBuf,
    pub file: File,
}

impl Log {
    /// Opens or creates the file. If it must be `new` and two runs race for it, only one gets it.
    pub fn open(folder: &Path, name: &str, new: bool) -> Result<Self> {
        let path = folder.join(name);
        let file = fs::create_dir_all(folder)
            .and_then(|()| File::options().append(true).create(true).create_new(new).open(&path));
        Ok(Self { file: file.map_err(|error| Error::file(&path, error))?, path })
    }

    pub fn error(&self, reason: impl ToString) -> Error {
        Error::file(&self.path, reason)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let before = self.len()?;
        self.file.write_all(bytes).map_err(|error| {
            // A full disk must not leave half a line.
            _ = self.file.set_len(before).or_else(|_| truncate(&self.path, before));
            self.error(error)
        })
    }

    pub fn len(&self) -> Result<u64> {
        self.file.metadata().map(|x| x.len()).map_err(|error| self.error(error))
    }
}

/// Reads a log as the run wrote it, without the byte order mark and the carriage returns that an
/// editor may have added. That matters because a checkpoint records a log's length in bytes. A log
/// that does not exist reads as empty.
pub fn as_written(path: &Path) -> Result<Vec<u8>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(Error::file(path, error)),
        bytes => bytes.unwrap_or_default(),
    };
    let lines = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    Ok(lines.iter().copied().filter(|&byte| byte != b'\r').collect())
}

/// Reads the lines that begin in the first `len` bytes of a log. The last of them may have grown
/// since a checkpoint recorded that length.
pub(super) fn lines_up_to(path: &Path, len: u64) -> Result<Vec<u8>> {
    let mut lines = as_written(path)?;
    let len = len as usize;
    let rest = lines.iter().skip(len.saturating_sub(1)).position(|&byte| byte == b'\n');
    lines.truncate(if len == 0 { 0 } else { len + rest.unwrap_or(0) });
    Ok(lines)
}

/// Cuts a log back to the [lines up to](lines_up_to) `len`. A log that is shorter than that is not
/// padded, but its last line gets its newline.
pub(super) fn cut_to(path: &Path, len: u64) -> Result<()> {
    let mut lines = lines_up_to(path, len)?;
    let failed = |error| Error::file(path, error);
    if lines.last().is_some_and(|&byte| byte != b'\n') {
        lines.push(b'\n');
    }
    if !fs::read(path).map_err(failed)?.starts_with(&lines) {
        return disk::write(path, lines);
    }
    // Truncating the file in place works even when the disk is full.
    truncate(path, lines.len() as u64).map_err(failed)
}

/// Opens the file anew to shorten it, which Windows refuses for one that is open for appending.
fn truncate(path: &Path, len: u64) -> std::io::Result<()> {
    File::options().write(true).open(path)?.set_len(len)
}
