//! Cutting a tensor into one shard for each rank, and putting it together again.
//!
//! Shards are consecutive runs of the flattened tensor. They all have the same length, so the last
//! ones are padded with zeros.

use std::ops::Range;

use crate::tensor::map;
use crate::{Result, Tensor, ranks};

/// The range that this rank has of `len` elements, when each shard has room for `width`.
pub fn own_range(len: usize, width: usize) -> Range<usize> {
    len.min(ranks::rank() * width)..len.min((ranks::rank() + 1) * width)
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
    let own = own_range(whole.shape()[1], shard.shape()[1]);
    map::copy(&slice(whole, 1, own.clone()), &slice(shard, 1, 0..own.len()))
}

/// Reads `whole` as rows of `len` elements, and returns this rank's shard of each row, of `width`.
pub fn own_shard(whole: &Tensor, len: usize, width: usize) -> Result<Tensor> {
    let rows = whole.len() / len;
    let shard = Tensor::zeros(&[rows, width], whole.dtype(), whole.device())?;
    copy_own_shard(&whole.reshaped(&[rows, len])?, &shard).map(|()| shard)
}

/// Undoes [`own_shard`]: gathers every rank's shard into `[rows, len]`. This is a collective.
pub fn gather_shards(shard: &Tensor, len: usize) -> Result<Tensor> {
    let [rows, width] = shard.dims()?;
    let all = ranks::all_gather(shard)?;
    let padded =
        all.view(all.layout.permute(&[1, 0, 2])).reshaped(&[rows, ranks::count() * width])?;
    slice(&padded, 1, 0..len).dense(shard.dtype())
}

/// Returns this rank's shard of packed moments, which has room for `blocks` of their blocks.
pub fn own_blocks(whole: &Tensor, blocks: usize) -> Result<Tensor> {
    let [_, count, record] = whole.dims()?;
    let shard = Tensor::zeros(&[blocks, count, record], whole.dtype(), whole.device())?;
    let own = own_range(whole.shape()[0], blocks);
    map::copy(&slice(whole, 0, own.clone()), &slice(&shard, 0, 0..own.len())).map(|()| shard)
}

/// Undoes [`own_blocks`] for moments that have `blocks` blocks in all. This is a collective.
pub fn gather_blocks(shard: &Tensor, blocks: usize) -> Result<Tensor> {
    let [each, count, record] = shard.dims()?;
    let padded = ranks::all_gather(shard)?.reshaped(&[ranks::count() * each, count, record])?;
    slice(&padded, 0, 0..blocks).dense(shard.dtype())
}
