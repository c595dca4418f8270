//! The tokens of all data files in a row, and rows of them as tensors.

use std::ops::Range;

use halfstep::{Device, Result, Tensor};

use super::token_file::TokenFile;

/// Every id is below this.
pub const MOST_IDS: u32 = 1 << 24;
/// The bit that marks a token of a prompt, whose loss does not count.
pub const UNCOUNTED: u32 = 1 << 31;

/// Little-endian integers of 1, 2 or 4 bytes.
pub fn ids_in(bytes: &[u8], width: usize) -> impl Iterator<Item = u32> {
    // One of the three has them all. That way each has a loop of its own, which is several times as fast.
    let only = |own: usize| if own == width { bytes } else { &[] };
    let twos = only(2).as_chunks().0.iter().map(|&id| u16::from_le_bytes(id).into());
    let fours = only(4).as_chunks().0.iter().map(|&id| u32::from_le_bytes(id));
    only(1).iter().map(|&id| id.into()).chain(twos).chain(fours)
}

/// The tokens of one file.
pub enum Part {
    /// Ids, of which some may be [`UNCOUNTED`].
    Marked(Vec<u32>),
    /// As [`ids_in`] reads them.
    Narrow {
        bytes: Vec<u8>,
        width: usize,
    },
    File(TokenFile),
}

impl Part {
    pub fn len(&self) -> usize {
        match self {
            Self::Marked(ids) => ids.len(),
            Self::Narrow { bytes, width } => bytes.len() / width,
            Self::File(file) => file.len,
        }
    }

    fn read(&self, Range { start, end }: Range<usize>) -> Result<Vec<u32>> {
        match self {
            Self::Marked(ids) => Ok(ids[start..end].into()),
            Self::Narrow { bytes, width } => {
                Ok(ids_in(&bytes[start * width..end * width], *width).collect())
            }
            Self::File(file) => file.read(start..end),
        }
    }
}

/// A range in pieces that are quick to read, and take little memory.
fn pieces(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    const PIECE: usize = 1 << 16;
    range.clone().step_by(PIECE).map(move |start| start..range.end.min(start + PIECE))
}

#[derive(Default)]
pub struct Tokens {
    /// Each with the place of its first token, and its file's name.
    parts: Vec<(usize, String, Part)>,
    pub len: usize,
    pub largest: u32,
    pub has_prompts: bool,
    /// CRC-32C, by which a resumed run knows its data.
    pub checksum: u32,
}

impl Tokens {
    pub fn push(&mut self, name: &str, part: Part) -> Result<()> {
        if let Part::File(file) = &part {
            self.largest = self.largest.max(file.largest);
            self.checksum = match self.parts.len() {
                0 => file.checksum,
                _ => crc32c::crc32c_append(self.checksum, &file.checksum.to_le_bytes()),
            };
        } else {
            for piece in pieces(0..part.len()) {
                let ids = part.read(piece)?;
                self.largest = ids.iter().map(|id| id & !UNCOUNTED).fold(self.largest, u32::max);
                self.has_prompts |= ids.iter().fold(0, |all, id| all | id) >= UNCOUNTED;
                self.checksum = crc32c::crc32c_append(self.checksum, bytemuck::cast_slice(&ids));
            }
        }
        let start = self.len;
        self.len += part.len();
        self.parts.push((start, name.into(), part));
        Ok(())
    }

    fn marked(&self, range: Range<usize>) -> Result<Vec<u32>> {
        let first =
            self.parts.partition_point(|(start, _, part)| start + part.len() <= range.start);
        let mut ids = Vec::new();
        for (start, _, part) in self.parts[first..].iter().take_while(|x| x.0 < range.end) {
            let own = range.start.saturating_sub(*start)..part.len().min(range.end - start);
            ids.extend(part.read(own)?);
        }
        Ok(ids)
    }

    /// The names of the files that begin at this token or later.
    pub fn files_from(&self, place: usize) -> Vec<&str> {
        self.parts
            .iter()
            .filter(|(start, ..)| *start >= place)
            .map(|(_, name, _)| &**name)
            .collect()
    }

    pub fn is_on_disk(&self) -> bool {
        self.parts.iter().any(|(.., part)| matches!(part, Part::File(_)))
    }

    pub fn first(&self) -> Result<u32> {
        Ok(self.marked(0..1)?[0] & !UNCOUNTED)
    }

    /// The file, the index in it and the id of the first token that a vocabulary lacks.
    pub fn first_past(&self, vocabulary: usize) -> Result<Option<(&str, usize, u32)>> {
        for (_, name, part) in self.parts.iter().filter(|_| self.largest as usize >= vocabulary) {
            for piece in pieces(0..part.len()) {
                let ids = part.read(piece.clone())?.into_iter().map(|id| id & !UNCOUNTED);
                if let Some((at, id)) = piece.zip(ids).find(|&(_, id)| id as usize >= vocabulary) {
                    return Ok(Some((name, at, id)));
                }
            }
        }
        Ok(None)
    }

    /// How many targets count in a row. They are all its tokens but the first and those of a prompt.
    pub fn counted(&self, row: &Range<usize>) -> Result<usize> {
        let targets = row.start + 1..row.end;
        if !self.has_prompts {
            return Ok(targets.len());
        }
        Ok(self.marked(targets)?.into_iter().filter(|&id| id < UNCOUNTED).count())
    }

    /// The ids and the targets of some rows, padded to `len` positions, and how many targets count.
    /// Padding comes last, so under causal attention no token sees it.
    pub fn tensors(
        &self,
        rows: &[Range<usize>],
        len: usize,
        device: Device,
    ) -> Result<([Tensor; 2], usize)> {
        let (mut ids, mut targets) = (Vec::new(), Vec::new());
        for (i, row) in rows.iter().enumerate() {
            for pair in self.marked(row.clone())?.windows(2) {
                ids.push(i64::from(pair[0] & !UNCOUNTED));
                // The loss ignores a negative target.
                targets.push(if pair[1] < UNCOUNTED { pair[1].into() } else { -1i64 });
            }
            ids.resize((i + 1) * len, 0);
            targets.resize((i + 1) * len, -1);
        }
        let tensor = |values: &[i64]| Tensor::from_slice(values, &[rows.len(), len], device);
        Ok(([tensor(&ids)?, tensor(&targets)?], targets.iter().filter(|&&id| id >= 0).count()))
    }
}
