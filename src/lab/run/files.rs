//! The files that a run writes as it goes.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;

use super::log::{Log, cut_to, lines_up_to};
use super::tensorboard::Events;
use crate::device::is_dry;
use crate::{Error, Result, ranks};

pub const REPORT: &str = "report.html";
pub const METRICS: &str = "metrics.jsonl";
pub const NUMERICS: &str = "numerics.jsonl";
pub const OUTCOME: &str = "outcome.json";
const LOGS: [&str; 2] = [METRICS, NUMERICS];
pub(super) const METRICS_LOG: usize = 0;
pub(super) const NUMERICS_LOG: usize = 1;

/// Makes the first of the folders `parent`/0001, `parent`/0002, … that does not exist yet, and
/// returns its path. Rank 0 makes it for all [ranks].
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
pub fn require_free(folder: &Path) -> Result<()> {
    match LOGS.iter().chain([&REPORT, &OUTCOME]).find(|x| folder.join(x).symlink_metadata().is_ok())
    {
        Some(name) if ranks::rank() == 0 => {
            Err(Error::file(folder, format!("it already holds a run ({name})")))
        }
        _ => Ok(()),
    }
}

/// Returns the step and the metrics in a line of `metrics.jsonl`, or `None` if the line is damaged.
pub(super) fn parse_line(line: &[u8]) -> Option<(u64, Vec<(String, f64)>)> {
    let Ok(Value::Object(mut line)) = serde_json::from_slice(line) else { return None };
    let step = line.shift_remove("step").and_then(|x| x.as_u64()).unwrap_or(0);
    let value = |x: Value| x.as_f64().or(x.as_bool().map(f64::from)).unwrap_or(f64::NAN);
    Some((step, line.into_iter().map(|(name, x)| (name, value(x))).collect()))
}

/// The open files in a run's folder.
pub(super) struct Files {
    pub folder: PathBuf,
    /// There is an entry for each of the [`LOGS`], which is opened when it is first needed.
    logs: [Option<Log>; 2],
    events: Option<Events>,
    /// After a resume, these are the lengths to cut the logs back to. The cut waits until something
    /// is added, so that a resume which fails loses nothing.
    cut: Option<[u64; 2]>,
    /// The step from which a new event file replaces the earlier ones.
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
            files.logs[METRICS_LOG] = Some(Log::open(folder, METRICS, true)?);
        }
        Ok(files)
    }

    /// Returns to a checkpoint that was saved after `step`, when the logs had these `lengths`.
    pub fn go_back(&mut self, lengths: [u64; 2], step: u64) {
        self.cut = Some(lengths);
        self.events = None;
        self.first_step = step + 1;
    }

    /// Whether the run has been resumed, and has written nothing since.
    pub fn is_untouched(&self) -> bool {
        self.cut.is_some()
    }

    /// Cuts the logs of a resumed run back to its checkpoint, unless that has been done.
    pub fn touch(&mut self) -> Result<()> {
        let Some(lengths) = self.cut else { return Ok(()) };
        // Any report or outcome here describes an earlier stop. If this run is killed, they must not
        // be mistaken for its own.
        _ = fs::remove_file(self.folder.join(REPORT));
        _ = fs::remove_file(self.folder.join(OUTCOME));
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

    /// Right after a resume from `step`, this removes that step's line from the log and returns its
    /// metrics, so that the line can be written again with more.
    pub fn take_back_line(&mut self, step: u64) -> Result<Vec<(String, f64)>> {
        let Some([len, _]) = &mut self.cut else { return Ok(Vec::new()) };
        let lines = lines_up_to(&self.folder.join(METRICS), *len)?;
        let last = lines.split_inclusive(|&byte| byte == b'\n').next_back().unwrap_or_default();
        let Some((_, metrics)) = parse_line(last).filter(|&(own, _)| own == step) else {
            return Ok(Vec::new());
        };
        *len = (lines.len() - last.len()) as u64;
        Ok(metrics)
    }

    /// Appends `lines` as JSON to the log at `index`, which is [`METRICS_LOG`] or [`NUMERICS_LOG`].
    pub fn append(&mut self, index: usize, lines: &[impl Serialize]) -> Result<()> {
        self.touch()?;
        let log = match &mut self.logs[index] {
            Some(log) => log,
            closed => closed.insert(Log::open(&self.folder, LOGS[index], false)?),
        };
        let mut bytes = Vec::new();
        for line in lines {
            serde_json::to_writer(&mut bytes, line).map_err(|error| log.error(error))?;
            bytes.push(b'\n');
        }
        log.write(&bytes)
    }

    pub fn events(&mut self) -> Result<&mut Events> {
        Ok(match &mut self.events {
            Some(events) => events,
            closed => closed.insert(Events::create(&self.folder, self.first_step)?),
        })
    }

    /// Returns the length of each log for a checkpoint, and adds the logs to `to_sync`, the files
    /// that must reach the disk before the checkpoint does.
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

    /// Removes the empty log of a run that wrote nothing, so that its folder can be used again.
    pub fn discard(self) {
        if let [Some(Log { path, file }), _] = self.logs {
            drop(file);
            _ = fs::remove_file(path);
        }
    }
}
