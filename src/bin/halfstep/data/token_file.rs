//! A `.bin` file of tokens. Rows are read from it as they are needed, so its size does not matter.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use super::tokens::{MOST_IDS, ids_in};
use super::width::Pairs;

/// llm.c's files start with 256 i32: a magic number, a version, and the count of tokens.
const HEADER_BYTES: usize = 1024;
/// Each magic number, with its version and the bytes of a token.
const HEADERS: [(i32, i32, usize); 2] = [(20240520, 1, 2), (20240801, 7, 4)];
const PIECE: usize = 1 << 18;

pub struct TokenFile {
    path: PathBuf,
    file: File,
    /// Where the tokens start, in bytes.
    start: usize,
    /// The bytes of one token, which is little-endian.
    width: usize,
    pub len: usize,
    pub largest: u32,
    pub checksum: u32,
    /// As it was when the checksum last held.
    stamp: Mutex<Stamp>,
}

/// What changes when a file is written to: its length, and its times.
type Stamp = (u64, Option<SystemTime>, [i64; 2]);

fn stamp(metadata: Metadata) -> Stamp {
    #[cfg(unix)]
    let changed = {
        use std::os::unix::fs::MetadataExt;
        [metadata.ctime(), metadata.ctime_nsec()]
    };
    #[cfg(not(unix))]
    let changed = [0; 2];
    (metadata.len(), metadata.modified().ok(), changed)
}

/// Reads without moving the file's cursor, so threads can share it.
fn read_at(file: &File, range: Range<usize>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; range.len()];
    #[cfg(unix)]
    std::os::unix::fs::FileExt::read_exact_at(file, &mut bytes, range.start as u64)?;
    #[cfg(windows)]
    if std::os::windows::fs::FileExt::seek_read(file, &mut bytes, range.start as u64)? < range.len()
    {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(bytes)
}

/// The bytes of a token in a file with no header: as its name says, or else as its contents do.
fn bare_width(path: &Path, file: &File, size: usize) -> Result<usize> {
    let name = path.to_string_lossy().to_lowercase();
    if let Some(width) =
        [2, 4].into_iter().find(|width| name.ends_with(&format!(".u{}.bin", 8 * width)))
    {
        return Ok(width);
    }
    let mut pairs = Pairs::default();
    for start in (0..size).step_by(PIECE) {
        pairs.add(&read_at(file, start..size.min(start + PIECE))?);
        if pairs.is_settled() {
            break;
        }
    }
    let width = pairs.width()?;
    if width == 4 {
        say!("Reading {} as tokens of 32 bits", path.display());
    }
    Ok(width)
}

/// Where the tokens start, and the bytes of each.
fn layout(path: &Path, file: &File, size: usize, is_legacy: bool) -> Result<(usize, usize)> {
    ensure!(size.is_multiple_of(2), "{size} bytes is odd, but a token takes 2");
    let head = read_at(file, 0..size.min(12))?;
    let words: Vec<_> = head.as_chunks().0.iter().map(|&x| i32::from_le_bytes(x)).collect();
    if let Some(&(_, known, width)) = HEADERS.iter().find(|x| words.first() == Some(&x.0)) {
        ensure!(size >= HEADER_BYTES, "the llm.c header is cut short");
        let (version, count, found) = (words[1], words[2], (size - HEADER_BYTES) / width);
        ensure!(version == known, "the llm.c header has version {version}, not {known}");
        ensure!(
            count.try_into() == Ok(found),
            "the header counts {count} tokens, but {found} follow"
        );
        return Ok((HEADER_BYTES, width));
    }
    let width = if is_legacy { 2 } else { bare_width(path, file, size)? };
    ensure!(
        size.is_multiple_of(width),
        "its tokens have 32 bits, but its {size} bytes end inside one"
    );
    Ok((0, width))
}

impl TokenFile {
    /// Reads it through once. With `is_legacy`, a file with no header holds u16 whatever it looks like.
    pub fn open(path: &Path, is_legacy: bool) -> Result<Self> {
        let file = File::open(path)?;
        let stamp = stamp(file.metadata()?);
        let size = usize::try_from(stamp.0)?;
        let (start, width) = layout(path, &file, size, is_legacy)?;
        let (path, len, stamp) = (path.into(), (size - start) / width, stamp.into());
        let mut tokens = Self { path, file, start, width, len, largest: 0, checksum: 0, stamp };
        (tokens.largest, tokens.checksum) = tokens.scan()?;
        let largest = tokens.largest;
        ensure!(largest < MOST_IDS, "the token id {largest} is past the limit of 2²⁴");
        Ok(tokens)
    }

    fn bytes(&self, tokens: Range<usize>) -> io::Result<Vec<u8>> {
        let [start, end] = [tokens.start, tokens.end].map(|at| self.start + at * self.width);
        read_at(&self.file, start..end)
    }

    /// The largest id, and the checksum.
    fn scan(&self) -> io::Result<(u32, u32)> {
        let (mut largest, mut checksum) = (0, 0);
        for start in (0..self.len).step_by(PIECE / self.width) {
            let bytes = self.bytes(start..self.len.min(start + PIECE / self.width))?;
            checksum = crc32c::crc32c_append(checksum, &bytes);
            largest = ids_in(&bytes, self.width).fold(largest, u32::max);
        }
        Ok((largest, checksum))
    }

    /// It fails if the file no longer holds the tokens that it was opened with.
    pub fn read(&self, range: Range<usize>) -> halfstep::Result<Vec<u32>> {
        let failed = |error| halfstep::Error::file(&self.path, error);
        loop {
            let known = *self.stamp.lock();
            let bytes = self.bytes(range.clone());
            let now = stamp(self.file.metadata().map_err(failed)?);
            if now == known {
                return Ok(ids_in(&bytes.map_err(failed)?, self.width).collect());
            }
            // It may only have been touched or renamed.
            if now.0 != known.0 || self.scan().ok() != Some((self.largest, self.checksum)) {
                let reason =
                    "the file has changed while it was in use; put the old one back to go on";
                return Err(halfstep::Error::file(&self.path, reason));
            }
            *self.stamp.lock() = now;
        }
    }
}
