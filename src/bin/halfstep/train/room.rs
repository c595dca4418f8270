//! Whether the disk has room for what a run will save.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use halfstep::checkpoint::Checkpoint;
use halfstep::ranks;

use super::Setup;

/// The bytes that are free in a folder, and the most that one file may have. What is not known is no limit.
#[cfg(unix)]
fn limits(folder: &Path) -> [u64; 2] {
    use rustix::process::{Resource, getrlimit};
    // A file system that tells no size, as some remote ones do, has 0 blocks in all.
    let disk = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0);
    // Some blocks are kept for root alone.
    let is_root = rustix::process::geteuid().is_root();
    let free =
        disk.map(|x| x.f_frsize.saturating_mul(if is_root { x.f_bfree } else { x.f_bavail }));
    [free, getrlimit(Resource::Fsize).current].map(|limit| limit.unwrap_or(u64::MAX))
}

#[cfg(not(unix))]
fn limits(_: &Path) -> [u64; 2] {
    [u64::MAX; 2]
}

/// About the bytes of a line of `metrics.jsonl`, and of the small files that a run ends with.
const LINE_BYTES: u64 = 200;
const SMALL_FILES_BYTES: u64 = 1 << 20;

/// Takes room on the disk for the model, so that neither checkpoints, nor the log, nor another program
/// can use it up. The room is free again when the file is dropped, or when the process dies.
pub fn reserve(folder: &Path, setup: &Setup) -> Option<File> {
    let file = (ranks::rank() == 0).then(|| tempfile::tempfile_in(folder).ok()).flatten()?;
    let ([free, largest], model) = (limits(folder), setup.model_bytes());
    // The log needs some of what is left.
    let bytes = model + SMALL_FILES_BYTES.min(free.saturating_sub(model) / 2);
    #[cfg(target_os = "linux")]
    rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, bytes.min(largest))
        .ok()?;
    Some(file)
}

/// Whether the disk has twice this room, which allows for an estimate's error.
pub fn has_plenty(folder: &Path, bytes: u64) -> bool {
    limits(folder)[0] / 2 > bytes
}

/// If a new checkpoint of this size would not fit, deletes those that a healthy newer one makes needless.
pub fn clear_for_checkpoint(folder: &Path, bytes: u64) {
    if ranks::rank() == 0 && limits(folder)[0] < bytes + bytes / 10 {
        let all = Checkpoint::all(folder).unwrap_or_default();
        for old in all.iter().skip_while(|checkpoint| !checkpoint.is_healthy).skip(1) {
            _ = std::fs::remove_dir_all(&old.path);
        }
    }
}

/// Before step 1: fails if the model cannot be saved, and warns if a checkpoint cannot.
pub fn check(folder: &Path, setup: &Setup) -> Result<()> {
    if ranks::rank() > 0 {
        return Ok(());
    }
    let ([free, largest], name) = (limits(folder).map(ByteSize), folder.display());
    let [model, checkpoint] = [setup.model_bytes(), setup.checkpoint_bytes()].map(ByteSize);
    let too_large = format!("too large for the limit of {largest} on a file (ulimit -f)");
    ensure!(
        model <= largest,
        "model.safetensors would take {model} and a checkpoint's tensors.safetensors {checkpoint}, which is {too_large}"
    );
    ensure!(
        model <= free,
        "there is no room on the disk for the model: it takes {model}, and {name} has {free} of space free"
    );
    // Two are kept, and a third is written before the oldest goes.
    let flags = &setup.flags;
    let planned = flags
        .checkpoint_every
        .map_or(3, |x| flags.steps().checked_div(x).map_or(1, |n| n.clamp(1, 3)));
    let more = (planned as usize).saturating_sub(Checkpoint::all(folder)?.len()).max(1);
    let log = LINE_BYTES * u64::from(flags.steps());
    let needed = ByteSize(model.0 + more as u64 * checkpoint.0 + log);
    if checkpoint > largest {
        say!(
            "warning: there is no room for a checkpoint: its tensors.safetensors takes {checkpoint}, which is {too_large}. The model will be saved"
        );
    } else if needed > free {
        say!(
            "warning: there is too little room on the disk: the model, the checkpoints and the log may take {needed}, and {name} has {free} of space free. The model will be saved first"
        );
    }
    Ok(())
}
