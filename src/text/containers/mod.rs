//! The readers of the feature `containers`: gzip, zstd, Parquet and NumPy's `.npy`.

pub mod compressed;
pub mod npy;
pub mod parquet;

use anyhow::{Result, anyhow};

use super::input::MAX_TEXT_MIB;
use super::tokenizer::guarded;

/// The most bytes that a file of this size may unpack to. Text shrinks far less than the ratio
/// here, so only a decompression bomb meets it, and does so long before it fills the memory.
fn unpacked_limit(packed: u64) -> u64 {
    packed.saturating_mul(200).clamp(256 << 20, MAX_TEXT_MIB << 20)
}

fn past_limit(limit: u64) -> anyhow::Error {
    anyhow!("it unpacks to more than {} MiB, the limit for a file of its size", limit >> 20)
}

/// Runs a call of a crate that panics on some damaged files.
fn catching<R, E: Into<anyhow::Error>>(work: impl FnOnce() -> Result<R, E>) -> Result<R> {
    guarded(work).map_err(|_| anyhow!("its parts contradict each other"))?.map_err(Into::into)
}
