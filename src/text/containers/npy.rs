//! Finding the tokens in a NumPy `.npy` file, which [`TokenFile`] then reads as they are needed.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use super::catching;
use crate::base::words::plural;
use crate::text::token_file::{Integers, TokenFile};

/// The header of an array of integers takes 128 bytes, or a few more with very many axes.
const MAX_HEADER: u64 = 1024;

pub fn open(path: &Path) -> Result<TokenFile> {
    let mut head = Vec::new();
    File::open(path)?.take(MAX_HEADER).read_to_end(&mut head)?;
    let len = match head[..] {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _, a, b, ..] => u32::from_le_bytes([a, b, 0, 0]),
        [0x93, b'N', b'U', b'M', b'P', b'Y', _, _, a, b, c, d, ..] => {
            u32::from_le_bytes([a, b, c, d])
        }
        _ => bail!("it does not begin with the header of a NumPy array"),
    };
    ensure!(
        u64::from(len) < MAX_HEADER,
        "its NumPy header is past the limit of {MAX_HEADER} bytes"
    );
    // The crate's parser takes exponential time over nested brackets, which only structs have.
    let brackets = head.iter().skip(10).take(len as usize).filter(|x| b"([{".contains(x)).count();
    ensure!(brackets <= 3, "its NumPy header is not that of an array of integers");

    let mut rest = &head[..];
    let header = catching(|| NpyHeader::from_reader(&mut rest));
    // The parser's own message draws the header over several lines.
    let header = header.ok().context("its NumPy header is damaged or cut short")?;
    let integers = match header.dtype() {
        DType::Plain(kind) if matches!(kind.type_char(), TypeChar::Int | TypeChar::Uint) => {
            Integers {
                width: kind.size_field() as usize,
                is_signed: kind.type_char() == TypeChar::Int,
                is_big_endian: kind.endianness() == Endianness::Big,
            }
        }
        other => bail!(
            "its NumPy dtype is {}, and tokens are integers; save them with .astype('uint32')",
            other.descr()
        ),
    };
    ensure!(
        header.order() == Order::C || header.shape().iter().filter(|&&size| size > 1).count() < 2,
        "its NumPy array is stored by columns; save numpy.ascontiguousarray of it"
    );
    let tokens = TokenFile::at(path, File::open(path)?, head.len() - rest.len(), integers)?;
    let counted = header.shape().iter().fold(1, |all: u64, &size| all.saturating_mul(size));
    ensure!(
        counted == tokens.len as u64,
        "its NumPy header counts {}, but the file has {}",
        plural(counted as usize, "token"),
        tokens.len
    );
    Ok(tokens)
}
