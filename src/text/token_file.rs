//! Reading a `.bin` or `.npy` file of tokens. Rows are read as they are needed, so the file may
//! have any size.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;

use super::OnEvent;
use super::width::{MAX_IDS, Pairs, ids_in};
use crate::base::words::plural;

/// The files of llm.c start with 256 i32, which hold a magic number, a version and a token count.
const HEADER_BYTES: usize = 1024;
/// The known magic numbers, each with its version and the bytes that a token takes.
const HEADERS: [(i32, i32, usize); 2] = [(20240520, 1, 2), (20240801, 7, 4)];
const PIECE: usize = 1 << 18;

/// How a file stores each token.
#[derive(Clone, Copy)]
pub struct Integers {
    /// The bytes that one token takes.
    pub width: usize,
    pub is_signed: bool,
    pub is_big_endian: bool,
}

impl Integers {
    /// Reads ids. One that is negative or does not fit in 32 bits becomes at least 2³¹.
    fn ids(self, bytes: &[u8]) -> Vec<u32> {
        let Self { width, is_signed, is_big_endian } = self;
        if !is_big_endian && (width == 4 || width < 4 && !is_signed) {
            return ids_in(bytes, width).collect();
        }
        let id = |bytes: &[u8]| {
            let push = |high: u64, &byte: &u8| high << 8 | u64::from(byte);
            let id = if is_big_endian {
                bytes.iter().fold(0, push)
            } else {
                bytes.iter().rfold(0, push)
            };
            let is_negative = is_signed && id >> (8 * width - 1) == 1;
            u32::try_from(id).ok().filter(|_| !is_negative).unwrap_or(u32::MAX)
        };
        bytes.chunks_exact(width).map(id).collect()
    }
}

pub struct TokenFile {
    path: PathBuf,
    file: File,
    /// The offset of the first token, in bytes.
    start: usize,
    integers: Integers,
    pub len: usize,
    pub largest: u32,
    pub checksum: u32,
    /// The file's stamp at the last time that its checksum was right.
    stamp: Mutex<Stamp>,
}

/// The metadata that changes when a file is written to.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    size: u64,
    modified: Option<SystemTime>,
    /// Unix's `ctime` in seconds and nanoseconds, which no program can set back.
    #[cfg(unix)]
    changed: [i64; 2],
}

fn stamp(metadata: Metadata) -> Stamp {
    #[cfg(unix)]
    use std::os::unix::fs::MetadataExt;
    Stamp {
        size: metadata.len(),
        modified: metadata.modified().ok(),
        #[cfg(unix)]
        changed: [metadata.ctime(), metadata.ctime_nsec()],
    }
}

/// Reads a range of bytes without moving the file's cursor, so that threads can share the file.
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

/// Finds the bytes that a token takes in a file with no header, from its name or else its contents.
fn bare_width(path: &Path, file: &File, size: usize, on_event: OnEvent) -> Result<usize> {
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
        report!(on_event, Notice, "Reading {} as tokens of 32 bits", path.display());
    }
    Ok(width)
}

/// Returns the bytes that a token takes, if the file begins with llm.c's header.
fn width_in_header(file: &File, size: usize) -> Result<Option<usize>> {
    let head = read_at(file, 0..size.min(12))?;
    let words: Vec<_> = head.as_chunks().0.iter().map(|&x| i32::from_le_bytes(x)).collect();
    let Some(&(_, known, width)) = HEADERS.iter().find(|x| words.first() == Some(&x.0)) else {
        return Ok(None);
    };
    ensure!(size >= HEADER_BYTES, "the llm.c header is cut short");
    ensure!(words[1] == known, "the llm.c header has version {}, not {known}", words[1]);
    let found = (size - HEADER_BYTES) / width;
    ensure!(
        words[2].try_into() == Ok(found),
        "the header counts {}, but the file has {found}",
        plural(words[2] as u32 as usize, "token")
    );
    Ok(Some(width))
}

impl TokenFile {
    /// Opens a `.bin` file. With `is_legacy`, a file with no header is taken to hold u16, whatever
    /// it looks like.
    pub fn open(path: &Path, is_legacy: bool, on_event: OnEvent) -> Result<Self> {
        let file = File::open(path)?;
        let size = usize::try_from(file.metadata()?.len())?;
        ensure!(
            size.is_multiple_of(2),
            "its size of {} is odd, but a token takes 2",
            plural(size, "byte")
        );
        let header = width_in_header(&file, size)?;
        let width = match header {
            Some(width) => width,
            None if is_legacy => 2,
            None => bare_width(path, &file, size, on_event)?,
        };
        ensure!(
            header.is_some() || size.is_multiple_of(width),
            "its tokens have 32 bits, but its {size} bytes end inside one"
        );
        let start = header.map_or(0, |_| HEADER_BYTES);
        Self::at(path, file, start, Integers { width, is_signed: false, is_big_endian: false })
    }

    /// Takes the tokens from the byte `start` to the end of a file, and reads them through once for
    /// their checksum.
    pub fn at(path: &Path, file: File, start: usize, integers: Integers) -> Result<Self> {
        let stamp = stamp(file.metadata()?);
        let path = path.into();
        let len = usize::try_from(stamp.size)?.saturating_sub(start) / integers.width;
        let stamp = stamp.into();
        let mut tokens = Self { path, file, start, integers, len, largest: 0, checksum: 0, stamp };
        (tokens.largest, tokens.checksum) = tokens.scan()?;
        let largest = tokens.largest;
        if integers.is_signed || integers.width > 4 {
            for piece in tokens.pieces().filter(|_| largest >= MAX_IDS) {
                let ids = integers.ids(&tokens.bytes(piece.clone())?);
                if let Some((at, _)) = piece.zip(ids).find(|&(_, id)| id >= MAX_IDS) {
                    bail!("the token id at index {at} is negative, or past the limit of 2²⁴");
                }
            }
        }
        ensure!(largest < MAX_IDS, "the token id {largest} is past the limit of 2²⁴");
        Ok(tokens)
    }

    /// Splits the tokens into ranges that take [`PIECE`] bytes each.
    fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        let step = PIECE / self.integers.width;
        (0..self.len).step_by(step).map(move |start| start..self.len.min(start + step))
    }

    fn bytes(&self, tokens: Range<usize>) -> io::Result<Vec<u8>> {
        let [start, end] =
            [tokens.start, tokens.end].map(|at| self.start + at * self.integers.width);
        read_at(&self.file, start..end)
    }

    /// Reads the whole file, and returns its largest id and its checksum.
    fn scan(&self) -> io::Result<(u32, u32)> {
        let mut largest = 0;
        let mut checksum = 0;
        for piece in self.pieces() {
            let bytes = self.bytes(piece)?;
            checksum = crc32c::crc32c_append(checksum, &bytes);
            largest = self.integers.ids(&bytes).into_iter().fold(largest, u32::max);
        }
        Ok((largest, checksum))
    }

    /// Reads a range of tokens. It fails if the file no longer holds the tokens that it was opened
    /// with.
    pub fn read(&self, range: Range<usize>) -> crate::Result<Vec<u32>> {
        let failed = |error| crate::Error::file(&self.path, error);
        loop {
            let known = *self.stamp.lock();
            let bytes = self.bytes(range.clone());
            let now = stamp(self.file.metadata().map_err(failed)?);
            if now == known {
                return Ok(self.integers.ids(&bytes.map_err(failed)?));
            }
            // The stamp also changes when the file is only touched or renamed, so check the
            // contents.
            if now.size != known.size || self.scan().ok() != Some((self.largest, self.checksum)) {
                let reason =
                    "the file has changed while it was in use; put the old one back to go on";
                return Err(crate::Error::file(&self.path, reason));
            }
            *self.stamp.lock() = now;
        }
    }
}
