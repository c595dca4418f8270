//! Whether the disk has room for what a run will save.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use halfstep::checkpoint::Checkpoint;
use halfstep::ranks;

use super::TrainState;

/// Returns the bytes that are free in a folder, or `u64::MAX` if that is not known.
#[cfg_attr(not(unix), expect(unused_variables))]
pub fn free_bytes(folder: &Path) -> u64 {
    // Some remote file systems report no size, as 0 blocks in all.
    #[cfg(unix)]
    if let Some(disk) = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0) {
        // Some blocks are reserved for root.
        let is_root = rustix::process::geteuid().is_root();
        return disk.f_frsize.saturating_mul(if is_root { disk.f_bfree } else { disk.f_bavail });
    }
    u64::MAX
}

/// Returns the most bytes that one file may have, which `ulimit -f` sets.
fn max_file_bytes() -> u64 {
    #[cfg(unix)]
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Fsize).current {
        return limit;
    }
    u64::MAX
}

/// The approximate sizes of a line of `metrics.jsonl`, and of the small files that a run ends with.
const LINE_BYTES: u64 = 200;
const SMALL_FILES_BYTES: u64 = 1 << 20;

/// Reserves disk space for the model, so that checkpoints, the log and other programs cannot use it
/// up. The space is free again when the file is dropped or the process dies. Only Linux reserves any.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn reserve(folder: &Path, state: &TrainState) -> Option<File> {
    if ranks::rank() > 0 {
        return None;
    }
    let file = tempfile::tempfile_in(folder).ok()?;
    let model = state.model_bytes();
    // The log needs some of what is left.
    let bytes = model + SMALL_FILES_BYTES.min(free_bytes(folder).saturating_sub(model) / 2);
    #[cfg(target_os = "linux")]
    rustix::fs::fallocate(
        &file,
        rustix::fs::FallocateFlags::empty(),
        0,
        bytes.min(max_file_bytes()),
    )
    .ok()?;
    Some(file)
}

/// If a new checkpoint of this size would not fit, deletes those older than the newest healthy one.
pub fn clear_for_checkpoint(folder: &Path, bytes: u64) {
    if ranks::rank() == 0 && free_bytes(folder) < bytes + bytes / 10 {
        let all = Checkpoint::all(folder).unwrap_or_default();
        for old in all.iter().skip_while(|checkpoint| !checkpoint.is_healthy).skip(1) {
            _ = std::fs::remove_dir_all(&old.path);
        }
    }
}

/// Checks the disk before step 1. It fails if the model will not fit, and warns if a checkpoint may
/// not.
pub fn check(folder: &Path, state: &TrainState) -> Result<()> {
    if ranks::rank() > 0 {
        return Ok(());
    }
    let free = ByteSize(free_bytes(folder));
    let largest = ByteSize(max_file_bytes());
    let name = folder.display();
    let model = ByteSize(state.model_bytes());
    let checkpoint = ByteSize(state.checkpoint_bytes());
    let too_large = format!("too large for the limit of {largest} on a file (ulimit -f)");
    ensure!(
        model <= largest,
        "model.safetensors would take {model} and a checkpoint's tensors.safetensors {checkpoint}, which is {too_large}"
    );
    ensure!(
        model <= free,
        "there is no room on the disk for the model: it takes {model}, and {name} has {free} of space free"
    );
    // Two checkpoints are kept, and a third is written before the oldest is deleted.
    let flags = &state.plan.flags;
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
