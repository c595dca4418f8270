//! The files that a run writes as it goes.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;

use super::tensorboard::Events;
use crate::device::is_dry;
use crate::{Error, Result, disk, ranks};

pub(super) const REPORT: &str = "report.html";
pub(super) const METRICS: &str = "metrics.jsonl";
const LOGS: [&str; 2] = [METRICS, "numerics.jsonl"];

/// Makes the first of `parent`/0001, `parent`/0002, … that is not there. Rank 0 does so for all [ranks].
pub fn new_folder(parent: impl AsRef<Path>) -> Result<PathBuf> {
    ranks::on_first(|| make_next(parent.as_ref())).map(|name| parent.as_ref().join(name))
}

fn make_next(parent: &Path) -> Result<String> {
    if is_dry() {
        return Ok("0000".into());
    }
    fs::create_dir_all(parent).map_err(|error| Error::file(parent, error))?;
    let mut number = 0;
    loop {
        number += 1;
        let name = format!("{number:04}");
        let path = parent.join(&name);
        match fs::create_dir(&path) {
            Ok(()) => return Ok(name),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(Error::file(&path, error)),
        }
    }
}

/// Fails if `folder` has any file of a run.
pub(super) fn require_free(folder: &Path) -> Result<()> {
    match LOGS.iter().chain([&REPORT]).find(|x| folder.join(x).symlink_metadata().is_ok()) {
        Some(name) if ranks::rank() == 0 => {
            Err(Error::file(folder, format!("it already holds a run ({name})")))
        }
        _ => Ok(()),
    }
}

/// The step and the metrics in a line of `metrics.jsonl`, unless it is damaged.
pub(super) fn parse_line(line: &[u8]) -> Option<(u64, Vec<(String, f64)>)> {
    let Ok(Value::Object(mut line)) = serde_json::from_slice(line) else { return None };
    let step = line.shift_remove("step").and_then(|x| x.as_u64()).unwrap_or(0);
    let value = |x: Value| x.as_f64().or(x.as_bool().map(f64::from)).unwrap_or(f64::NAN);
    Some((step, line.into_iter().map(|(name, x)| (name, value(x))).collect()))
}

/// The lines that begin in the first `len` bytes. One may have grown since a checkpoint noted that length.
fn lines_up_to(path: &Path, len: u64) -> Result<Vec<u8>> {
    let (mut lines, len) = (as_written(path)?, len as usize);
    let rest = lines.iter().skip(len.saturating_sub(1)).position(|&byte| byte == b'\n');
    lines.truncate(if len == 0 { 0 } else { len + rest.unwrap_or(0) });
    Ok(lines)
}

/// A log without the byte order mark and carriage returns that an editor adds, since checkpoints know it by its length.
pub(super) fn as_written(path: &Path) -> Result<Vec<u8>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(Error::file(path, error)),
        bytes => bytes.unwrap_or_default(),
    };
    let lines = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    Ok(lines.iter().copied().filter(|&byte| byte != b'\r').collect())
}

/// A file to append to, each write to which goes straight to the system.
pub(super) struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    /// Of two runs that race for a file that must be `new`, only one gets it.
    pub fn open(folder: &Path, name: &str, new: bool) -> Result<Self> {
        let path = folder.join(name);
        let file = fs::create_dir_all(folder)
            .and_then(|()| File::options().append(true).create(true).create_new(new).open(&path));
        Ok(Self { file: file.map_err(|error| Error::file(&path, error))?, path })
    }

    fn error(&self, reason: impl ToString) -> Error {
        Error::file(&self.path, reason)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let before = self.len()?;
        self.file.write_all(bytes).map_err(|error| {
            // A full disk must not leave half a line.
            _ = self.file.set_len(before);
            self.error(error)
        })
    }

    fn len(&self) -> Result<u64> {
        self.file.metadata().map(|x| x.len()).map_err(|error| self.error(error))
    }
}

/// Cuts a log back to [`lines_up_to`]. One that has lost lines gets no padding, and its last one is ended.
fn cut_to(path: &Path, len: u64) -> Result<()> {
    let mut lines = lines_up_to(path, len)?;
    let failed = |error| Error::file(path, error);
    if lines.last().is_some_and(|&byte| byte != b'\n') {
        lines.push(b'\n');
    }
    if !fs::read(path).map_err(failed)?.starts_with(&lines) {
        return disk::write(path, lines);
    }
    // This needs no room on the disk.
    let file = File::options().write(true).open(path);
    file.and_then(|file| file.set_len(lines.len() as u64)).map_err(failed)
}

pub(super) struct Files {
    pub folder: PathBuf,
    /// As in [`LOGS`].
    logs: [Option<Log>; 2],
    events: Option<Events>,
    /// What to cut the logs back to before anything is added, so that a resume which fails loses nothing.
    cut: Option<[u64; 2]>,
    first_step: u64,
}

impl Files {
    pub fn open(folder: &Path, resumes: bool) -> Result<Self> {
        let mut files = Self {
            folder: folder.into(),
            logs: [None, None],
            events: None,
            cut: resumes.then_some([0; 2]),
            first_step: 0,
        };
        if !resumes {
            require_free(folder)?;
            files.logs[0] = Some(Log::open(folder, LOGS[0], true)?);
        }
        Ok(files)
    }

    pub fn go_back(&mut self, lengths: [u64; 2], step: u64) {
        (self.cut, self.events, self.first_step) = (Some(lengths), None, step + 1);
    }

    /// Whether it has been resumed, and has written nothing since.
    pub fn is_untouched(&self) -> bool {
        self.cut.is_some()
    }

    /// Cuts the logs of a resumed run back to its checkpoint, if that is still to do.
    pub fn touch(&mut self) -> Result<()> {
        let Some(lengths) = self.cut else { return Ok(()) };
        // It is of an earlier stop, and a kill must not leave it to pass for this run's.
        _ = fs::remove_file(self.folder.join(REPORT));
        for (i, len) in lengths.into_iter().enumerate() {
            let path = self.folder.join(LOGS[i]);
            if path.exists() {
                cut_to(&path, len)?;
                self.logs[i] = Some(Log::open(&self.folder, LOGS[i], false)?);
            }
        }
        self.cut = None;
        Ok(())
    }

    /// Right after a resume from `step`, gives that step's metrics, and leaves them out of the log.
    pub fn take_back_line(&mut self, step: u64) -> Result<Vec<(String, f64)>> {
        let Some([len, _]) = &mut self.cut else { return Ok(Vec::new()) };
        let lines = lines_up_to(&self.folder.join(METRICS), *len)?;
        let last = lines.split_inclusive(|&byte| byte == b'\n').next_back().unwrap_or_default();
        let Some((_, metrics)) = parse_line(last).filter(|line| line.0 == step) else {
            return Ok(Vec::new());
        };
        *len = (lines.len() - last.len()) as u64;
        Ok(metrics)
    }

    fn log(&mut self, which: usize) -> Result<&mut Log> {
        self.touch()?;
        let log = self.logs[which]
            .take()
            .map_or_else(|| Log::open(&self.folder, LOGS[which], false), Ok)?;
        Ok(self.logs[which].insert(log))
    }

    fn lines(&mut self, which: usize, lines: &[impl Serialize]) -> Result<()> {
        let (log, mut bytes) = (self.log(which)?, Vec::new());
        for line in lines {
            serde_json::to_writer(&mut bytes, line).map_err(|error| log.error(error))?;
            bytes.push(b'\n');
        }
        log.write(&bytes)
    }

    pub fn metrics(&mut self, line: &impl Serialize) -> Result<()> {
        self.lines(0, &[line])
    }

    pub fn numerics(&mut self, lines: &[impl Serialize]) -> Result<()> {
        self.lines(1, lines)
    }

    pub fn events(&mut self) -> Result<&mut Events> {
        let events =
            self.events.take().map_or_else(|| Events::create(&self.folder, self.first_step), Ok)?;
        Ok(self.events.insert(events))
    }

    /// Of the logs, each of which it adds to those `to_sync`.
    pub fn lengths(&mut self, to_sync: &mut Vec<(PathBuf, File)>) -> Result<[u64; 2]> {
        if let Some(lengths) = self.cut {
            return Ok(lengths);
        }
        let mut lengths = [0; 2];
        for (len, log) in lengths.iter_mut().zip(&self.logs) {
            let Some(log) = log else { continue };
            let file = log.file.try_clone().map_err(|error| log.error(error))?;
            to_sync.push((log.path.clone(), file));
            *len = log.len()?;
        }
        Ok(lengths)
    }

    pub fn metrics_up_to(&self, len: u64) -> Result<Vec<u8>> {
        lines_up_to(&self.folder.join(METRICS), len)
    }

    /// Takes back the file of a run that wrote nothing, so that its folder can be used again.
    pub fn discard(self) {
        if let [Some(Log { path, file }), _] = self.logs {
            drop(file);
            _ = fs::remove_file(path);
        }
    }
}
