//! The tokens of all data files as one sequence, and rows of that sequence as tensors.

use std::ops::Range;

use super::token_file::TokenFile;
use super::width::ids_in;
use crate::{Device, Result, Tensor};

/// This bit of an id marks a token of a prompt, which does not count in the loss.
pub const MASKED: u32 = 1 << 31;

/// The tokens of one file.
pub enum Part {
    /// Ids in memory, some of which may be marked as [`MASKED`].
    Marked(Vec<u32>),
    /// Ids in memory that take `width` bytes each, which [`ids_in`] reads.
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

    pub fn read(&self, Range { start, end }: Range<usize>) -> Result<Vec<u32>> {
        match self {
            Self::Marked(ids) => Ok(ids[start..end].into()),
            Self::Narrow { bytes, width } => {
                Ok(ids_in(&bytes[start * width..end * width], *width).collect())
            }
            Self::File(file) => file.read(start..end),
        }
    }
}

/// Splits a range into pieces that are quick to read and take little memory.
pub fn pieces(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    const PIECE: usize = 1 << 16;
    range.clone().step_by(PIECE).map(move |start| start..range.end.min(start + PIECE))
}

#[derive(Default)]
pub struct Tokens {
    /// The parts in order, each with the index of its first token and the name of its file.
    pub parts: Vec<(usize, String, Part)>,
    pub len: usize,
    pub largest: u32,
    pub has_prompts: bool,
    /// The CRC-32C of the tokens, by which a resumed run recognizes its data.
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
                self.largest = ids.iter().map(|id| id & !MASKED).fold(self.largest, u32::max);
                self.has_prompts |= ids.iter().fold(0, |all, id| all | id) >= MASKED;
                self.checksum = crc32c::crc32c_append(self.checksum, bytemuck::cast_slice(&ids));
            }
        }
        let start = self.len;
        self.len += part.len();
        self.parts.push((start, name.into(), part));
        Ok(())
    }

    /// Reads a range of ids, with their [`MASKED`] bits.
    pub fn marked(&self, range: Range<usize>) -> Result<Vec<u32>> {
        let range = range.start.min(range.end)..range.end;
        let first =
            self.parts.partition_point(|(start, _, part)| start + part.len() <= range.start);
        let mut ids = Vec::new();
        for (start, _, part) in self.parts[first..].iter().take_while(|x| x.0 < range.end) {
            let own = range.start.saturating_sub(*start)..part.len().min(range.end - start);
            ids.extend(part.read(own)?);
        }
        Ok(ids)
    }

    /// Counts the targets of a row that enter the loss. Every token is one, except the row's first
    /// and those of a prompt.
    pub fn counted(&self, row: &Range<usize>) -> Result<usize> {
        let targets = row.start + 1..row.end;
        if !self.has_prompts {
            return Ok(targets.len());
        }
        Ok(self.marked(targets)?.into_iter().filter(|&id| id < MASKED).count())
    }

    /// Returns the ids and the targets of some rows, padded to `len` positions, and how many of the
    /// targets enter the loss. Padding comes last, so under causal attention no token sees it.
    pub fn tensors(
        &self,
        rows: &[Range<usize>],
        len: usize,
        device: Device,
    ) -> Result<([Tensor; 2], usize)> {
        let mut ids = Vec::new();
        let mut targets = Vec::new();
        for (i, row) in rows.iter().enumerate() {
            for pair in self.marked(row.clone())?.windows(2) {
                ids.push(i64::from(pair[0] & !MASKED));
                // The loss ignores a negative target.
                targets.push(if pair[1] < MASKED { pair[1].into() } else { -1i64 });
            }
            ids.resize((i + 1) * len, 0);
            targets.resize((i + 1) * len, -1);
        }
        let tensor = |values: &[i64]| Tensor::from_slice(values, &[rows.len(), len], device);
        Ok(([tensor(&ids)?, tensor(&targets)?], targets.iter().filter(|&&id| id >= 0).count()))
    }
}
