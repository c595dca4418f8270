//! Unpacking gzip and zstd.

use std::io::Read;

use anyhow::{Result, bail};

use super::{past_limit, unpacked_limit};

/// Unpacks all members of a gzip file.
pub fn gzip(packed: &[u8]) -> Result<Vec<u8>> {
    unpack("gzip", flate2::bufread::MultiGzDecoder::new(packed), packed.len())
}

/// Unpacks all frames of a zstd file.
pub fn zstd(packed: &[u8]) -> Result<Vec<u8>> {
    let mut decoder = zstd::Decoder::with_buffer(packed)?;
    // Large dumps are often packed with `zstd --long=31`.
    decoder.window_log_max(31)?;
    unpack("zstd", decoder, packed.len())
}

fn unpack(format: &str, decoder: impl Read, packed: usize) -> Result<Vec<u8>> {
    let limit = unpacked_limit(packed as u64);
    let mut bytes = Vec::new();
    if let Err(error) = decoder.take(limit + 1).read_to_end(&mut bytes) {
        let line = 1 + memchr::memchr_iter(b'\n', &bytes).count();
        bail!(
            "its {format} data is damaged or cut short, and unpacks only up to line {line}: {error}"
        );
    }
    if bytes.len() as u64 > limit {
        return Err(past_limit(limit));
    }
    bytes.shrink_to_fit();
    Ok(bytes)
}
