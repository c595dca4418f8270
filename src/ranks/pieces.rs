//! Moving tensors between rank 0, which reads and writes the files, and the ranks' shards.
//!
//! The bytes travel on the host, a chunk at a time, so they take nothing from any pool. Only rank 0
//! ever has a whole tensor, and it has one at a time.

use std::ops::Range;

use super::shard::own_range;
use super::{broadcast, comm, count, gather, rank};
use crate::{Error, Result};

/// The most bytes that travel at once.
const CHUNK: usize = 16 << 20;

/// Cuts the range up to `len` into ranges of at most `size`.
fn chunks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// Copies the bytes that two runs of one row have in common. Each comes with its start in the row.
fn copy_overlap((from, from_start): (&[u8], usize), (to, to_start): (&mut [u8], usize)) {
    let start = from_start.max(to_start);
    let end = (from_start + from.len()).min(to_start + to.len());
    if start < end {
        to[start - to_start..end - to_start]
            .copy_from_slice(&from[start - from_start..end - from_start]);
    }
}

/// Joins the ranks' shards of a tensor of `len` bytes, and returns it on rank 0. The other ranks get
/// no bytes. The tensor has so many `rows`, and `shard` has this rank's padded run of each.
pub fn join_on_first(shard: &[u8], rows: usize, len: usize) -> Result<Vec<u8>> {
    let mut whole = vec![0; if rank() == 0 { len } else { 0 }];
    let Some(comm) = comm().filter(|_| len > 0) else { return Ok(whole) };
    let width = shard.len() / rows;
    let row_len = whole.len() / rows;
    for (row, own) in shard.chunks(width).enumerate() {
        let to = &mut whole[row * row_len..][..row_len];
        for range in chunks(width, CHUNK.div_ceil(count())) {
            let piece = own[range.clone()].to_vec();
            let pieces = comm.submit(move |group| group.gather(&piece, len as u64)).wait()?;
            for (rank, piece) in pieces.iter().enumerate() {
                copy_overlap((piece, rank * width + range.start), (to, 0));
            }
        }
    }
    Ok(whole)
}

/// Sends rank 0's tensor of `len` bytes to the ranks. `read` fills a buffer with its next bytes, and is
/// called only there. With the number of the tensor's rows and the bytes of a `shard`, a rank keeps only
/// its shard, as [`join_on_first`] takes it.
pub fn send_from_first(
    mut read: impl FnMut(&mut [u8]) -> Result<()>,
    len: usize,
    shard: Option<(usize, usize)>,
) -> Result<Vec<u8>> {
    let (rows, own_len) = shard.unwrap_or((1, len));
    let mut own = vec![0; own_len];
    if len == 0 {
        return Ok(own);
    }
    let width = own_len / rows;
    let start = if shard.is_some() { own_range(len / rows, width).start } else { 0 };
    for to in own.chunks_mut(width) {
        for range in chunks(len / rows, CHUNK) {
            let mut chunk = Vec::new();
            if rank() == 0 {
                chunk.resize(range.len(), 0);
                read(&mut chunk)?;
            }
            copy_overlap((&broadcast(&chunk)?, range.start), (to, start));
        }
    }
    Ok(own)
}

/// Runs `work` on rank 0 alone, and gives its result to all ranks. Whenever it calls its argument with
/// a number, all ranks call `collective` with that number. So rank 0 may ask in any order, and may
/// stop at any point, as when its disk is full.
pub fn led_by_first<T>(
    collective: impl Fn(usize) -> Result<T>,
    work: impl FnOnce(&dyn Fn(usize) -> Result<T>) -> Result<()>,
) -> Result<()> {
    let announce = |request: Option<usize>| Ok(gather(&request)?[0]);
    if rank() == 0 {
        let result = work(&|number| announce(Some(number)).and_then(|_| collective(number)));
        let ended = announce(None);
        return together(result.and(ended.map(drop)));
    }
    while let Some(number) = announce(None)? {
        collective(number)?;
    }
    together(Ok(()))
}

/// Returns this rank's result, unless it is fine and another rank's is not.
pub fn together<T>(own: Result<T>) -> Result<T> {
    let errors = gather(&own.as_ref().err().map(Error::to_string));
    let value = own?;
    match errors?.into_iter().enumerate().find_map(|(rank, error)| Some((rank, error?))) {
        Some((rank, error)) => Err(Error::Ranks(format!("rank {rank} failed: {error}"))),
        None => Ok(value),
    }
}
