//! Cutting a tensor into one shard for each rank, and putting it together again.
//!
//! Shards are consecutive runs of the flattened tensor. They all have the same length, so the last
//! ones are padded with zeros.

use std::ops::Range;

use crate::tensor::map;
use crate::{Result, Tensor, ranks};

/// The length of each of the `count` shards of `len` elements. It is a multiple of 8, which keeps
/// the alignment that the kernels' widest loads need.
pub fn shard_len(len: usize, count: usize) -> usize {
    len.div_ceil(count).next_multiple_of(8)
}

/// Returns a view of a range along one axis, without going through autograd.
pub fn slice(x: &Tensor, axis: usize, range: Range<usize>) -> Tensor {
    x.view(x.layout.narrow(axis, range.start, range.len()))
}

/// Calls `visit` with views of the contiguous tensor `whole`, and with the matching views of
/// `shards`, which has one shard in each row. The first call has the full rows, and the second has
/// the remainder.
pub fn zip_with_shards(
    whole: &Tensor,
    shards: &Tensor,
    visit: impl Fn(&Tensor, &Tensor) -> Result<()>,
) -> Result<()> {
    let flat = whole.reshaped(&[whole.len()])?;
    let width = shards.shape()[1];
    let full = flat.len() / width;
    let remainder = flat.len() % width;
    if full > 0 {
        let rows = slice(&flat, 0, 0..full * width).reshaped(&[full, width])?;
        visit(&rows, &slice(shards, 0, 0..full))?;
    }
    if remainder > 0 {
        let last = slice(&slice(shards, 0, full..full + 1), 1, 0..remainder);
        visit(&slice(&flat, 0, full * width..flat.len()).reshaped(&[1, remainder])?, &last)?;
    }
    Ok(())
}

/// Copies this rank's shard of each row of `whole` into that row of `shard`, which must hold zeros.
pub fn copy_own_shard(whole: &Tensor, shard: &Tensor) -> Result<()> {
    let len = whole.shape()[1];
    let width = shard.shape()[1];
    let own = len.min(ranks::rank() * width)..len.min((ranks::rank() + 1) * width);
    map::copy(&slice(whole, 1, own.clone()), &slice(shard, 1, 0..own.len()))
}

/// Reads `whole` as rows of `len` elements, and returns this rank's shard of each row.
pub fn own_shard(whole: &Tensor, len: usize) -> Result<Tensor> {
    let rows = whole.len() / len;
    let shape = [rows, shard_len(len, ranks::count())];
    let shard = Tensor::zeros(&shape, whole.dtype(), whole.device())?;
    copy_own_shard(&whole.reshaped(&[rows, len])?, &shard).map(|()| shard)
}

/// Undoes [`own_shard`]: gathers every rank's shard into `[rows, len]`. This is a collective.
pub fn gather_shards(shard: &Tensor, len: usize) -> Result<Tensor> {
    let width = shard_len(len, ranks::count());
    let rows = shard.len() / width;
    let all = ranks::all_gather(&shard.reshaped(&[rows, width])?)?;
    let padded =
        all.view(all.layout.permute(&[1, 0, 2])).reshaped(&[rows, ranks::count() * width])?;
    slice(&padded, 1, 0..len).dense(shard.dtype())
}
