//! Checkpoints on the disk. Each is written beside `checkpoints/`, and is moved in once it is
//! complete and synced. A kill at any moment therefore leaves only complete checkpoints there.

use std::borrow::Cow;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crc32c::Crc32cWriter;
use safetensors::tensor::Metadata;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::contents::{FORMAT_VERSION, State, TensorFile, Writer};
use crate::disk::{self, sync};
use crate::nn::weights::{map_file, read_header};
use crate::nn::writing::{serialize, stored_dtype};
use crate::ranks::while_busy;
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
    // Windows cannot lock a file that is open only for appending.
    let file = File::options().create(true).read(true).append(true).open(&path);
    let file = file.map_err(at(folder))?;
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
    fs::rename(&old, &trash)
        .and_then(|()| while_busy(|| fs::remove_dir_all(&trash)))
        .map_err(at(&old))
}

/// Writes the file of tensors, and returns its checksum.
fn write_tensors<'a>(
    path: &Path,
    writer: &Writer,
    bytes_of: impl Fn(usize) -> Result<Cow<'a, [u8]>>,
) -> Result<u32> {
    let mut file = Crc32cWriter::new(File::create(path).map_err(at(path))?);
    let entries =
        writer.tensors.iter().map(|(name, x)| (&**name, stored_dtype(x.dtype), &*x.shape));
    serialize(&mut file, path, None, entries, bytes_of).map(|()| file.crc32c())
}

/// Writes a checkpoint and moves it into place, after syncing the writer's logs. It then deletes
/// old checkpoints. `bytes_of` gives the bytes of the writer's tensor with some index.
pub fn write<'a>(
    folder: &Path,
    mut state: State,
    writer: &Writer,
    bytes_of: impl Fn(usize) -> Result<Cow<'a, [u8]>>,
) -> Result<()> {
    let partial = folder.join(PARTIAL);
    let target = path_of(folder, state.step);
    let fill = || {
        _ = fs::remove_dir_all(&partial);
        fs::create_dir(&partial).map_err(at(&partial))?;
        let tensors_file = partial.join(TENSORS);
        let state_file = partial.join(STATE);
        state.tensors_crc32c = write_tensors(&tensors_file, writer, bytes_of)?;
        write_state(&state_file, &state).map_err(at(&state_file))?;
        writer.logs.iter().try_for_each(|(path, file)| file.sync_data().map_err(at(path)))?;
        [&tensors_file, &state_file, &partial].into_iter().try_for_each(sync)
    };
    while_busy(fill).inspect_err(|_| _ = fs::remove_dir_all(&partial))?;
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

/// Returns what `read` makes of the file at `path`, or `None` if that does not exist.
fn if_present<T>(path: &Path, read: impl FnOnce(&Path) -> io::Result<T>) -> Result<Option<T>> {
    match read(path) {
        Err(x) if matches!(x.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        result => result.map(Some).map_err(at(path)),
    }
}

/// Reads `state.json` of the checkpoint at `checkpoint`.
pub fn read_state(checkpoint: &Path) -> OrDamaged<State> {
    let path = checkpoint.join(STATE);
    let Some(bytes) = if_present(&path, |path| fs::read(path))? else {
        return Ok(Err(format!("{STATE} is missing")));
    };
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

/// Reads the state of the checkpoint at `checkpoint`, and checks its tensors against their checksum.
pub fn read(checkpoint: &Path) -> OrDamaged<State> {
    let Some(checksum) = if_present(&checkpoint.join(TENSORS), |path| disk::checksum([path]))?
    else {
        return Ok(Err(format!("{TENSORS} is missing")));
    };
    Ok(read_state(checkpoint)?.and_then(|state| match checksum == state.tensors_crc32c {
        true => Ok(state),
        false => Err(format!("{TENSORS} is cut short or fails its checksum")),
    }))
}

/// Opens the tensors of the checkpoint at `checkpoint`, and reads their header.
pub fn open_tensors(checkpoint: &Path) -> Result<(Metadata, TensorFile)> {
    let path = checkpoint.join(TENSORS);
    let (len, header) = read_header(&path, &map_file(&path)?)?;
    let file = File::open(&path).map_err(at(&path))?;
    Ok((header, TensorFile { path, file, start: size_of::<u64>() + len }))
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
