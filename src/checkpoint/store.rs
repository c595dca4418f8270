//! Checkpoints on the disk. One is written beside `checkpoints/` and moved in when it is whole and
//! synced, so a kill at any moment leaves only whole ones there.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::View;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::contents::{Snapshot, State};
use crate::disk::sync;
use crate::{Error, Result};

const FORMAT_VERSION: u64 = 1;
/// This many of the newest are kept, and as many of the newest healthy ones.
const KEPT: usize = 2;
const ALL: &str = "checkpoints";
const PARTIAL: &str = "checkpoint.partial";
/// Where a checkpoint waits while another of the same step takes its place.
const REPLACED: &str = "checkpoint.replaced";
pub(super) const STATE: &str = "state.json";
pub(super) const TENSORS: &str = "tensors.safetensors";

/// The checksum is of the text of the rest.
#[derive(Serialize, Deserialize)]
struct Sealed {
    crc32c: u32,
    checkpoint: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Header<S> {
    format_version: u64,
    tensors_crc32c: u32,
    #[serde(flatten)]
    pub state: S,
}

/// The bytes of `state.json`.
fn seal(header: &Header<&State>) -> io::Result<Vec<u8>> {
    let checkpoint = serde_json::value::to_raw_value(header)?;
    let crc32c = crc32c::crc32c(checkpoint.get().as_bytes());
    Ok(serde_json::to_vec(&Sealed { crc32c, checkpoint })?)
}

/// The text of the header, if it is whole.
fn unseal(bytes: &[u8]) -> Option<Box<RawValue>> {
    let Sealed { crc32c, checkpoint } = serde_json::from_slice(bytes).ok()?;
    (crc32c == crc32c::crc32c(checkpoint.get().as_bytes())).then_some(checkpoint)
}

fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::file(path, error)
}

pub(super) fn place(folder: &Path, step: u64) -> PathBuf {
    folder.join(ALL).join(format!("step-{step:08}"))
}

pub(super) fn lock(folder: &Path) -> Result<File> {
    let path = folder.join(".lock");
    let file = fs::create_dir_all(folder)
        .and_then(|()| File::options().create(true).append(true).open(&path));
    let file = file.map_err(at(folder))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            Err(Error::file(folder, "another process is writing this run"))
        }
        outcome => outcome.map(|()| file).map_err(|error| Error::file(&path, error)),
    }
}

/// Of those in the folder, in order.
pub(super) fn steps(folder: &Path) -> Result<Vec<u64>> {
    let entries = match fs::read_dir(folder.join(ALL)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries
            .and_then(Iterator::collect::<io::Result<Vec<_>>>)
            .map_err(at(&folder.join(ALL)))?,
    };
    let step = |entry: &fs::DirEntry| {
        let step = entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok()?;
        (place(folder, step) == entry.path()).then_some(step)
    };
    let mut steps: Vec<u64> = entries.iter().filter_map(step).collect();
    steps.sort_unstable();
    Ok(steps)
}

fn map(path: &Path) -> io::Result<Mmap> {
    // SAFETY: the map is only read, and the lock keeps other runs from writing the file.
    unsafe { Mmap::map(&File::open(path)?) }
}

/// Takes a checkpoint out of its place at once, and then deletes it.
fn remove(folder: &Path, step: u64) -> Result<()> {
    let (old, partial) = (place(folder, step), folder.join("checkpoint.old"));
    _ = fs::remove_dir_all(&partial);
    fs::rename(&old, &partial).and_then(|()| fs::remove_dir_all(&partial)).map_err(at(&old))
}

/// Writes the file, and gives its checksum.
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

pub(super) fn write(
    folder: &Path,
    state: &State,
    tensors: Vec<(String, Snapshot)>,
    logs: &[(PathBuf, File)],
) -> Result<()> {
    let (partial, whole) = (folder.join(PARTIAL), place(folder, state.step));
    let fill = || {
        _ = fs::remove_dir_all(&partial);
        fs::create_dir(&partial).map_err(at(&partial))?;
        let [of_tensors, of_state] = [TENSORS, STATE].map(|name| partial.join(name));
        let tensors_crc32c = write_tensors(&of_tensors, tensors).map_err(at(&of_tensors))?;
        let header = Header { format_version: FORMAT_VERSION, tensors_crc32c, state };
        seal(&header).and_then(|bytes| fs::write(&of_state, bytes)).map_err(at(&of_state))?;
        logs.iter().try_for_each(|(path, file)| file.sync_data().map_err(at(path)))?;
        [&of_tensors, &of_state, &partial].into_iter().try_for_each(sync)
    };
    fill().inspect_err(|_| _ = fs::remove_dir_all(&partial))?;
    let replaced = folder.join(REPLACED);
    if whole.exists() {
        _ = fs::remove_dir_all(&replaced);
        fs::rename(&whole, &replaced).map_err(at(&whole))?;
    }
    fs::create_dir_all(folder.join(ALL))
        .and_then(|()| fs::rename(&partial, &whole))
        .map_err(at(&whole))?;
    sync(folder.join(ALL)).and_then(|()| sync(folder))?;
    _ = fs::remove_dir_all(replaced);
    prune(folder)
}

/// The steps and states of the checkpoints whose `state.json` is whole, the newest first. A step's loss
/// comes before its update, so it may take a later checkpoint to tell that one is unhealthy.
pub(super) fn states(folder: &Path) -> Result<Vec<(u64, State)>> {
    let (mut all, mut from) = (Vec::new(), None);
    for step in steps(folder)?.into_iter().rev() {
        if let Ok(Header { mut state, .. }) = header(&place(folder, step))? {
            from = from.into_iter().chain(state.unhealthy_from).min();
            state.unhealthy_from = from;
            all.push((step, state));
        }
    }
    Ok(all)
}

/// Deletes all but the newest checkpoints. Those of a run that blows up push out no healthy one.
fn prune(folder: &Path) -> Result<()> {
    let healthy = states(folder)?.into_iter().filter(|(_, state)| state.is_healthy());
    let healthy: Vec<_> = healthy.map(|(step, _)| step).take(KEPT).collect();
    let older = steps(folder)?.into_iter().rev().skip(KEPT);
    older.filter(|step| !healthy.contains(step)).try_for_each(|step| remove(folder, step))
}

/// Puts a checkpoint back, if a kill came after it had left its place and before its successor got there.
pub(super) fn recover(folder: &Path) {
    let replaced = folder.join(REPLACED);
    if let Ok(Ok(header)) = header(&replaced) {
        // This fails, as it should, if the successor is there.
        _ = fs::rename(replaced, place(folder, header.state.step));
    }
}

/// The inner error says how a checkpoint is damaged. One that merely cannot be read now is not.
type OrDamaged<T> = Result<Result<T, String>>;

fn open(path: &Path) -> Result<Option<Mmap>> {
    match map(path) {
        Err(x) if matches!(x.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        bytes => bytes.map(Some).map_err(at(path)),
    }
}

/// Reads `state.json` of the checkpoint in the folder `whole`.
pub(super) fn header(whole: &Path) -> OrDamaged<Header<State>> {
    let path = whole.join(STATE);
    let Some(sealed) = open(&path)? else { return Ok(Err(format!("{STATE} is missing"))) };
    let Some(text) = unseal(&sealed) else {
        return Ok(Err(format!("{STATE} is cut short or fails its checksum")));
    };
    let unreadable = |error| Error::file(&path, error);
    let any: serde_json::Value = serde_json::from_str(text.get()).map_err(unreadable)?;
    let version = &any["format_version"];
    if *version != FORMAT_VERSION {
        let reason = format!(
            "its format {version} is from a newer halfstep; this one reads {FORMAT_VERSION}"
        );
        return Err(Error::file(whole, reason));
    }
    serde_json::from_value(any).map(Ok).map_err(unreadable)
}

/// Reads both files of the checkpoint in the folder `whole`.
pub(super) fn read(whole: &Path) -> OrDamaged<(State, Mmap)> {
    let Some(tensors) = open(&whole.join(TENSORS))? else {
        return Ok(Err(format!("{TENSORS} is missing")));
    };
    Ok(header(whole)?.and_then(|header| match crc32c::crc32c(&tensors) == header.tensors_crc32c {
        true => Ok((header.state, tensors)),
        false => Err(format!("{TENSORS} is cut short or fails its checksum")),
    }))
}

/// Moves a damaged checkpoint out of the way, and gives its new place.
pub(super) fn set_aside(folder: &Path, step: u64) -> Result<PathBuf> {
    let old = place(folder, step);
    let free = (1..)
        .map(|n| folder.join(format!("damaged/step-{step:08}-{n}")))
        .find(|path| !path.exists())
        .unwrap_or_default();
    fs::create_dir_all(folder.join("damaged"))
        .and_then(|()| fs::rename(&old, &free))
        .map_err(at(&old))?;
    Ok(free)
}
