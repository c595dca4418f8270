//! Checkpoints on the disk. Each is written beside `checkpoints/`, and is moved in once it is
//! complete and synced. A kill at any moment therefore leaves only complete checkpoints there.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::View;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::contents::{FORMAT_VERSION, Snapshot, State, Writer};
use crate::disk::sync;
use crate::{Error, Result};

/// This many of the newest checkpoints are kept, and so are this many of the newest healthy ones.
const KEPT: usize = 2;
const ALL: &str = "checkpoints";
/// The folder in which a checkpoint is written.
const PARTIAL: &str = "checkpoint.partial";
/// The folder to which a checkpoint moves while another one of the same step replaces it.
const REPLACED: &str = "checkpoint.replaced";
pub const STATE: &str = "state.json";
pub const TENSORS: &str = "tensors.safetensors";

/// The outer object of `state.json`. The checksum covers the text of `checkpoint`.
#[derive(Serialize, Deserialize)]
struct Checksummed {
    crc32c: u32,
    checkpoint: Box<RawValue>,
}

/// Writes `state.json`.
fn write_state(path: &Path, state: &State) -> io::Result<()> {
    let checkpoint = serde_json::value::to_raw_value(state)?;
    let crc32c = crc32c::crc32c(checkpoint.get().as_bytes());
    fs::write(path, serde_json::to_vec(&Checksummed { crc32c, checkpoint })?)
}

/// Returns the text of the inner object, if it matches its checksum.
fn verified_text(bytes: &[u8]) -> Option<Box<RawValue>> {
    let Checksummed { crc32c, checkpoint } = serde_json::from_slice(bytes).ok()?;
    (crc32c == crc32c::crc32c(checkpoint.get().as_bytes())).then_some(checkpoint)
}

/// Returns a function that adds `path` to an I/O error.
fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::file(path, error)
}

/// The folder of the checkpoint of `step`, in the run's `folder`.
pub fn path_of(folder: &Path, step: u64) -> PathBuf {
    folder.join(ALL).join(format!("step-{step:08}"))
}

/// A run's lock. Closing its file would not release it while a forked child still has that file open.
pub struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

/// Creates the run's folder if need be, and locks it until the result is dropped.
pub fn lock_and_recover(folder: &Path) -> Result<Lock> {
    let path = folder.join(".lock");
    fs::create_dir_all(folder).map_err(at(folder))?;
    let file = File::options().create(true).append(true).open(&path).map_err(at(folder))?;
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Error::file(folder, "another process is writing this run"),
        error => Error::file(&path, error),
    })?;
    // If a process was killed while it replaced a checkpoint, the old one is put back. The rename
    // fails, as it should, if the replacement is in place.
    let replaced = folder.join(REPLACED);
    if let Ok(Ok(state)) = read_state(&replaced) {
        _ = fs::rename(replaced, path_of(folder, state.step));
    }
    Ok(Lock(file))
}

/// Lists the steps of the run's checkpoints, in ascending order.
pub fn steps(folder: &Path) -> Result<Vec<u64>> {
    let entries = match fs::read_dir(folder.join(ALL)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries
            .and_then(Iterator::collect::<io::Result<Vec<_>>>)
            .map_err(at(&folder.join(ALL)))?,
    };
    let step = |entry: &fs::DirEntry| {
        let step = entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok()?;
        (path_of(folder, step) == entry.path()).then_some(step)
    };
    let mut steps: Vec<u64> = entries.iter().filter_map(step).collect();
    steps.sort_unstable();
    Ok(steps)
}

/// Deletes a checkpoint. It is first renamed, so that a kill cannot leave half of it in place.
fn remove(folder: &Path, step: u64) -> Result<()> {
    let old = path_of(folder, step);
    let trash = folder.join("checkpoint.old");
    _ = fs::remove_dir_all(&trash);
    fs::rename(&old, &trash).and_then(|()| fs::remove_dir_all(&trash)).map_err(at(&old))
}

/// Writes the file of tensors, and returns its checksum.
fn write_tensors(path: &Path, tensors: Vec<(String, Snapshot)>) -> io::Result<u32> {
    let data_len: usize = tensors.iter().map(|(_, x)| x.data_len()).sum();
    safetensors::serialize_to_file(tensors, None, path).map_err(io::Error::other)?;
    let mut file = File::open(path)?;
    let mut header_len = [0; 8];
    file.read_exact(&mut header_len)?;
    let mut checksum = crc32c::Crc32cWriter::new_with_seed(io::sink(), crc32c::crc32c(&header_len));
    if io::copy(&mut file, &mut checksum)? != u64::from_le_bytes(header_len) + data_len as u64 {
        return Err(io::Error::other("a tensor could not be read back from its device"));
    }
    Ok(checksum.crc32c())
}

/// Writes a checkpoint and moves it into place, after syncing the writer's logs. It then deletes
/// old checkpoints.
pub fn write(folder: &Path, mut state: State, writer: Writer) -> Result<()> {
    let partial = folder.join(PARTIAL);
    let target = path_of(folder, state.step);
    let fill = || {
        _ = fs::remove_dir_all(&partial);
        fs::create_dir(&partial).map_err(at(&partial))?;
        let tensors_file = partial.join(TENSORS);
        let state_file = partial.join(STATE);
        state.tensors_crc32c =
            write_tensors(&tensors_file, writer.tensors).map_err(at(&tensors_file))?;
        write_state(&state_file, &state).map_err(at(&state_file))?;
        writer.logs.iter().try_for_each(|(path, file)| file.sync_data().map_err(at(path)))?;
        [&tensors_file, &state_file, &partial].into_iter().try_for_each(sync)
    };
    fill().inspect_err(|_| _ = fs::remove_dir_all(&partial))?;
    let replaced = folder.join(REPLACED);
    if target.exists() {
        _ = fs::remove_dir_all(&replaced);
        fs::rename(&target, &replaced).map_err(at(&target))?;
    }
    fs::create_dir_all(folder.join(ALL))
        .and_then(|()| fs::rename(&partial, &target))
        .map_err(at(&target))?;
    sync(folder.join(ALL)).and_then(|()| sync(folder))?;
    _ = fs::remove_dir_all(replaced);
    prune(folder)
}

/// Returns the step and the state of each checkpoint whose `state.json` is intact, the newest
/// first. A step's loss is measured before its update, so it may take a later checkpoint to show
/// that an earlier one is unhealthy.
pub fn states(folder: &Path) -> Result<Vec<(u64, State)>> {
    let mut all = Vec::new();
    let mut from = None;
    for step in steps(folder)?.into_iter().rev() {
        if let Ok(mut state) = read_state(&path_of(folder, step))? {
            from = from.into_iter().chain(state.unhealthy_from).min();
            state.unhealthy_from = from;
            all.push((step, state));
        }
    }
    Ok(all)
}

/// Deletes all but the newest checkpoints. The checkpoints of a diverging run never push out the
/// newest healthy ones.
fn prune(folder: &Path) -> Result<()> {
    let healthy = states(folder)?.into_iter().filter(|(_, state)| state.is_healthy());
    let healthy: Vec<_> = healthy.map(|(step, _)| step).take(KEPT).collect();
    let older = steps(folder)?.into_iter().rev().skip(KEPT);
    older.filter(|step| !healthy.contains(step)).try_for_each(|step| remove(folder, step))
}

/// The inner error says how a checkpoint is damaged. The outer error is for a checkpoint that
/// cannot be read at the moment, which is no reason to set it aside.
type OrDamaged<T> = Result<Result<T, String>>;

/// Maps a file, or returns `None` if it does not exist.
fn open(path: &Path) -> Result<Option<Mmap>> {
    // SAFETY: the map is only read, and the lock keeps other runs from writing the file.
    match File::open(path).and_then(|file| unsafe { Mmap::map(&file) }) {
        Err(x) if matches!(x.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        bytes => bytes.map(Some).map_err(at(path)),
    }
}

/// Reads `state.json` of the checkpoint at `checkpoint`.
pub fn read_state(checkpoint: &Path) -> OrDamaged<State> {
    let path = checkpoint.join(STATE);
    let Some(bytes) = open(&path)? else { return Ok(Err(format!("{STATE} is missing"))) };
    let Some(text) = verified_text(&bytes) else {
        return Ok(Err(format!("{STATE} is cut short or fails its checksum")));
    };
    let unreadable = |error| Error::file(&path, error);
    let any: serde_json::Value = serde_json::from_str(text.get()).map_err(unreadable)?;
    let version = &any["format_version"];
    if *version != FORMAT_VERSION {
        let reason = format!(
            "its format {version} is from a newer halfstep; this one reads {FORMAT_VERSION}"
        );
        return Err(Error::file(checkpoint, reason));
    }
    serde_json::from_value(any).map(Ok).map_err(unreadable)
}

/// Reads both files of the checkpoint at `checkpoint`.
pub fn read(checkpoint: &Path) -> OrDamaged<(State, Mmap)> {
    let Some(tensors) = open(&checkpoint.join(TENSORS))? else {
        return Ok(Err(format!("{TENSORS} is missing")));
    };
    Ok(read_state(checkpoint)?.and_then(|state| {
        match crc32c::crc32c(&tensors) == state.tensors_crc32c {
            true => Ok((state, tensors)),
            false => Err(format!("{TENSORS} is cut short or fails its checksum")),
        }
    }))
}

/// Moves a damaged checkpoint out of the way, and returns its new path.
pub fn set_aside(folder: &Path, step: u64) -> Result<PathBuf> {
    let old = path_of(folder, step);
    let free = (1..)
        .map(|n| folder.join(format!("damaged/step-{step:08}-{n}")))
        .find(|path| !path.exists())
        .unwrap_or_default();
    fs::create_dir_all(folder.join("damaged"))
        .and_then(|()| fs::rename(&old, &free))
        .map_err(at(&old))?;
    Ok(free)
}
