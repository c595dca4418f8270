//! Tokens in memory or in a mapped file, and what one pass over them tells.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use halfstep::{Device, Tensor};
use memmap2::Mmap;

/// llm.c's files start with 256 i32: this number, a version, and the count of tokens.
const HEADER_MAGIC: i32 = 20240520;
const HEADER_BYTES: usize = 1024;
/// What its files of 32-bit tokens start with.
const WIDE_MAGIC: i32 = 20240801;

enum Store {
    Owned(Vec<u32>),
    /// Little-endian u16, from this byte on.
    Mapped(Mmap, usize),
}

pub struct Tokens {
    store: Store,
    pub len: usize,
    pub largest: u32,
    pub has_prompts: bool,
    /// CRC-32C, by which a resumed run knows its data.
    pub checksum: u32,
}

impl From<Vec<u32>> for Tokens {
    fn from(ids: Vec<u32>) -> Self {
        Self {
            len: ids.len(),
            largest: ids.iter().map(|id| id & !Self::UNCOUNTED).max().unwrap_or(0),
            has_prompts: ids.iter().any(|id| id & Self::UNCOUNTED != 0),
            checksum: crc32c::crc32c(bytemuck::cast_slice(&ids)),
            store: Store::Owned(ids),
        }
    }
}

impl Tokens {
    /// The bit that marks a token of a prompt, whose loss does not count.
    pub const UNCOUNTED: u32 = 1 << 31;

    /// A file of u16 tokens, bare or after llm.c's header.
    pub fn map(path: &Path) -> Result<Self> {
        let mut file = File::open(path)?;
        ensure!(file.metadata()?.is_file(), "a token file must be a regular file");
        // SAFETY: the map is only read. As with any mapped file, nothing must shorten it meanwhile.
        let bytes = unsafe { Mmap::map(&file) }?;
        #[cfg(unix)]
        bytes.advise(memmap2::Advice::Random).ok();
        let start = header_len(&bytes)?;
        // Read, and not through the map, so that the pass leaves nothing in this process.
        file.seek(SeekFrom::Start(start as u64))?;
        let (mut piece, mut largest, mut checksum) = (Vec::new(), [0u16; 2], 0);
        while (&file).take(1 << 18).read_to_end(&mut piece)? > 0 {
            checksum = crc32c::crc32c_append(checksum, &piece);
            piece.resize(piece.len().next_multiple_of(4), 0);
            let pairs = piece.as_chunks::<4>().0.iter().map(|&pair| u32::from_le_bytes(pair));
            largest = pairs.fold(largest, |[even, odd], pair| {
                [even.max(pair as u16), odd.max((pair >> 16) as u16)]
            });
            piece.clear();
        }
        let len = (bytes.len() - start) / 2;
        if len >= 64 && largest[1] == 0 {
            say!("warning: every second token is 0, as if the file held wider integers than u16");
        }
        Ok(Self {
            store: Store::Mapped(bytes, start),
            len,
            largest: largest[0].max(largest[1]).into(),
            has_prompts: false,
            checksum,
        })
    }

    pub fn ids(&self, range: Range<usize>) -> impl Iterator<Item = u32> {
        self.marked(range).map(|id| id & !Self::UNCOUNTED)
    }

    pub fn counted(&self, range: Range<usize>) -> usize {
        if self.has_prompts {
            self.marked(range).filter(|&id| id < Self::UNCOUNTED).count()
        } else {
            range.len()
        }
    }

    /// The ids and targets of rows of `len` tokens, and how many of the targets count.
    pub fn rows(
        &self,
        starts: &[usize],
        len: usize,
        device: Device,
    ) -> halfstep::Result<([Tensor; 2], usize)> {
        let ids: Vec<_> =
            starts.iter().flat_map(|&start| self.ids(start..start + len)).map(i64::from).collect();
        // The mark is the sign bit, and the loss ignores a negative target.
        let targets = starts.iter().flat_map(|&start| self.marked(start + 1..start + 1 + len));
        let targets: Vec<_> = targets.map(|id| i64::from(id as i32).max(-1)).collect();
        let [ids_on, targets_on] =
            [&ids, &targets].map(|x| Tensor::from_slice(x, &[starts.len(), len], device));
        Ok(([ids_on?, targets_on?], targets.iter().filter(|&&id| id >= 0).count()))
    }

    fn marked(&self, range: Range<usize>) -> impl Iterator<Item = u32> {
        range.map(|i| match &self.store {
            Store::Owned(ids) => ids[i],
            Store::Mapped(bytes, start) => {
                u16::from_le_bytes(bytes[*start..].as_chunks().0[i]).into()
            }
        })
    }
}

fn header_len(bytes: &[u8]) -> Result<usize> {
    ensure!(bytes.len().is_multiple_of(2), "{} bytes is odd, but a token takes 2", bytes.len());
    let words = bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word));
    match words.take(3).collect::<Vec<_>>()[..] {
        [WIDE_MAGIC, ..] => bail!("llm.c's files of 32-bit tokens are not supported"),
        [HEADER_MAGIC, version, count] if bytes.len() >= HEADER_BYTES => {
            ensure!(version == 1, "the llm.c header has version {version}, not 1");
            let found = (bytes.len() - HEADER_BYTES) / 2;
            ensure!(
                count.try_into() == Ok(found),
                "the header counts {count} tokens, but {found} follow"
            );
            Ok(HEADER_BYTES)
        }
        [HEADER_MAGIC, ..] => bail!("the llm.c header is cut short"),
        _ => Ok(0),
    }
}
