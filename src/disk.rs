//! Atomic file writes, so that a kill, a power cut or a full disk never leaves half of a file.
//!
//! Everything that halfstep saves goes through here. Among [ranks] only rank 0 writes, and a
//! [dry run](crate::memory::needs) writes nothing.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;

use crc32c::Crc32cWriter;

use crate::{Error, Result, device, ranks};

/// Whether this thread may change files.
pub(crate) fn is_writable() -> bool {
    ranks::rank() == 0 && !device::is_dry()
}

/// Writes a file atomically. It replaces an earlier file only once all of it is on the disk.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("notes.txt");
/// halfstep::disk::write(&path, "the loss fell")?;
/// assert_eq!(std::fs::read_to_string(path).unwrap(), "the loss fell");
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn write(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> Result<()> {
    let path = path.as_ref();
    write_with(path, |partial| fs::write(partial, bytes).map_err(|error| Error::file(path, error)))
}

/// Writes a file atomically. `fill` creates it at a temporary path, and it is then renamed to
/// `path`.
pub(crate) fn write_with(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if !is_writable() {
        return Ok(());
    }
    // A pipe or a device, such as /dev/stdout, must not be replaced.
    if path.metadata().is_ok_and(|kind| !kind.is_file() && !kind.is_dir()) {
        return fill(path);
    }
    let mut partial = path.to_owned();
    partial.as_mut_os_string().push(".partial");
    ranks::while_busy(|| fill(&partial))
        .and_then(|()| sync(&partial))
        .and_then(|()| fs::rename(&partial, path).map_err(|error| Error::file(path, error)))
        .inspect_err(|_| _ = fs::remove_file(&partial))?;
    sync(path.parent().filter(|folder| folder.is_dir()).unwrap_or(".".as_ref()))
}

/// Waits until a file's contents, or a folder's list of names, are on the disk.
pub fn sync(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    if path.is_dir() {
        // Some systems cannot sync a folder, so errors are ignored. Each file is still whole there.
        _ = File::open(path).and_then(|folder| folder.sync_all());
        return Ok(());
    }
    let sync = || File::options().write(true).open(path)?.sync_all();
    ranks::while_busy(sync).map_err(|error| Error::file(path, error))
}

/// Returns the CRC-32C of the contents of these files, one after another.
pub(crate) fn checksum(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> io::Result<u32> {
    ranks::while_busy(|| {
        let mut sum = Crc32cWriter::new(io::sink());
        for path in paths {
            io::copy(&mut BufReader::with_capacity(1 << 20, File::open(path)?), &mut sum)?;
        }
        Ok(sum.crc32c())
    })
}
