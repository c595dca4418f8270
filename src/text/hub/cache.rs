//! One model's part of the hub's cache, with the layout and the locks of `huggingface_hub`.
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG               a file's contents
//! models--OWNER--NAME/snapshots/COMMIT/FILE    a link to the blob
//! models--OWNER--NAME/.no_exist/COMMIT/FILE    an empty file: the commit has no such file
//! models--OWNER--NAME/refs/REVISION            the commit of a branch or tag, as last fetched
//! .locks/models--OWNER--NAME/ETAG.lock         held while the blob is downloaded
//! ```

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::text::OnEvent;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// What the cache knows of one file of a commit.
#[derive(PartialEq)]
pub enum Entry {
    Present,
    Absent,
    Unknown,
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// Returns the commit that a revision pointed to when it was fetched. A whole hash is its own commit.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if revision.len() == 40 && revision.bytes().all(|x| matches!(x, b'0'..=b'9' | b'a'..=b'f'))
        {
            return Some(revision.into());
        }
        Some(fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim().into())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        let refs = path.parent().unwrap_or(&self.folder);
        let write = || -> io::Result<()> {
            let mut file = temporary(refs)?;
            file.write_all(commit.as_bytes())?;
            Ok(file.persist(&path).map(drop)?)
        };
        write().with_context(|| cannot_write(refs))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn entry(&self, commit: &str, name: &str) -> Entry {
        if self.snapshot(commit).join(name).is_file() {
            Entry::Present
        } else if self.folder.join(".no_exist").join(commit).join(name).is_file() {
            Entry::Absent
        } else {
            Entry::Unknown
        }
    }

    /// Records that a commit has no such file. If that fails, it only costs a request on the next
    /// run.
    pub fn mark_absent(&self, commit: &str, name: &str) {
        let path = self.folder.join(".no_exist").join(commit).join(name);
        _ = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create(&path));
    }

    /// Puts a file into a snapshot. If its blob is not there yet, `download` is called with a file
    /// that may already hold the first part of the blob, and whose position is at its start.
    pub fn store(
        &self,
        commit: &str,
        name: &str,
        etag: &str,
        on_event: OnEvent,
        download: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let lock = self.lock(name, etag, on_event);
        if self.entry(commit, name) == Entry::Present {
            return Ok(());
        }
        let blobs = self.folder.join("blobs");
        let blob = blobs.join(etag);
        if !blob.is_file() {
            fs::create_dir_all(&blobs).with_context(|| cannot_write(&blobs))?;
            // With the lock, the download continues the partial file of an earlier process. Without
            // the lock, or if that file belongs to another user, it starts a file of its own.
            let shared = blobs.join(format!("{etag}.incomplete"));
            let open =
                || File::options().write(true).create(true).truncate(false).open(&shared).ok();
            let moved = match lock.as_ref().and_then(|_| open()) {
                Some(mut file) => {
                    download(&mut file)?;
                    fs::rename(&shared, &blob)
                }
                None => {
                    let mut file = temporary(&blobs).with_context(|| cannot_write(&blobs))?;
                    download(file.as_file_mut())?;
                    file.persist(&blob).map(drop).map_err(io::Error::from)
                }
            };
            moved.with_context(|| cannot_write(&blobs))?;
        }
        let snapshot = self.snapshot(commit);
        link(&blob, &snapshot, name).with_context(|| cannot_write(&snapshot))
    }

    /// Locks a blob, after waiting for any other process that downloads it, such as another rank.
    /// It returns `None` where locks do not work, as on some network file systems.
    fn lock(&self, name: &str, etag: &str, on_event: OnEvent) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let path = self.locks.join(format!("{etag}.lock"));
        // Windows cannot lock a file that is open only for appending.
        let writable = File::options().read(true).append(true).create(true).open(&path);
        let file = writable.or_else(|_| File::open(&path)).ok()?;
        // Other users who share the cache through a group must be able to open the lock for
        // writing.
        #[cfg(unix)]
        drop(file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o664)));
        match file.try_lock() {
            Ok(()) => Some(file),
            Err(fs::TryLockError::WouldBlock) => {
                report!(on_event, Notice, "Waiting for another process that downloads {name}");
                file.lock().ok().map(|()| file)
            }
            Err(fs::TryLockError::Error(_)) => None,
        }
    }
}

fn cannot_write(folder: &Path) -> String {
    format!("cannot write to {}", folder.display())
}

/// Creates a temporary file in `folder` that has the permissions of an ordinary file. It is deleted
/// unless it is persisted.
fn temporary(folder: &Path) -> io::Result<NamedTempFile> {
    fs::create_dir_all(folder)?;
    let create = |path: &Path| File::create_new(path);
    tempfile::Builder::new().suffix(".incomplete").make_in(folder, create)
}

/// Makes `snapshot/name` a link to a blob, or a copy of it where there are no symbolic links.
fn link(blob: &Path, snapshot: &Path, name: &str) -> io::Result<()> {
    let path = snapshot.join(name);
    fs::create_dir_all(path.parent().unwrap_or(snapshot))?;
    #[cfg(unix)]
    {
        let up = "../".repeat(1 + name.split('/').count());
        let relative = Path::new(&up).join("blobs").join(blob.file_name().unwrap_or_default());
        // This fails if the link exists already, and that link now leads to the blob.
        _ = std::os::unix::fs::symlink(relative, &path);
    }
    if !path.is_file() {
        let mut copy = temporary(snapshot)?;
        io::copy(&mut File::open(blob)?, &mut copy)?;
        copy.persist(path)?;
    }
    Ok(())
}
