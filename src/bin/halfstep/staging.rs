//! Filling a folder under another name, so that it appears under its own only when it is whole.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use halfstep::disk;
use halfstep::models::weight_files;

/// A folder that is being filled. Dropping it before [`Staging::commit`] removes what was written.
pub struct Staging {
    /// The folder to write into.
    pub partial: PathBuf,
    whole: PathBuf,
    is_moved: bool,
    _lock: Option<File>,
}

pub fn is_empty(folder: &Path) -> bool {
    folder.read_dir().map_or(!folder.exists(), |mut all| all.next().is_none())
}

/// Lists the files of weights that must leave the folder `old` before those of `new` move in, so that
/// a kill cannot leave a mix of two models. A single file is replaced in one step, and so may stay.
fn outdated_weights(old: &Path, new: &Path) -> Vec<PathBuf> {
    let old = weight_files(old);
    match (&old[..], &weight_files(new)[..]) {
        ([old], [new]) if old.file_name() == new.file_name() => Vec::new(),
        _ => old,
    }
}

impl Staging {
    /// Keeps other processes from writing `whole` until this is dropped.
    pub fn claim(whole: &Path) -> Result<Self> {
        let whole = fs::canonicalize(whole).or_else(|_| std::path::absolute(whole))?;
        let mut name = whole.file_name().unwrap_or_default().to_owned();
        name.push(".partial");
        let partial = whole.with_file_name(name);
        fs::create_dir_all(&partial)
            .with_context(|| format!("cannot make {}", partial.display()))?;
        // Some systems cannot lock a folder.
        let _lock = File::open(&partial).ok();
        if let Some(Err(TryLockError::WouldBlock)) = _lock.as_ref().map(File::try_lock) {
            bail!("another process is writing {}", whole.display());
        }
        ensure!(
            is_empty(&partial),
            "{} is in the way; remove it, if a command that was stopped left it",
            partial.display()
        );
        Ok(Self { partial, whole, is_moved: false, _lock })
    }

    /// Moves the folder into place. If it exists already, the new files replace those of the same
    /// names, new weights replace all the old ones, and any other files stay.
    pub fn commit(mut self) -> Result<()> {
        let Self { partial, whole, .. } = &self;
        let move_in = |file: fs::DirEntry| fs::rename(file.path(), whole.join(file.file_name()));
        let moved = if whole.exists() {
            outdated_weights(whole, partial)
                .iter()
                .try_for_each(fs::remove_file)
                .and_then(|()| fs::read_dir(partial))
                .and_then(|mut all| all.try_for_each(|file| move_in(file?)))
                .and_then(|()| fs::remove_dir(partial))
        } else {
            fs::rename(partial, whole)
        };
        moved.with_context(|| format!("cannot move {} into place", partial.display()))?;
        self.is_moved = true;
        Ok(self.whole.ancestors().take(2).try_for_each(disk::sync)?)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if !self.is_moved {
            _ = fs::remove_dir_all(&self.partial);
        }
    }
}
