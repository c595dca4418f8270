//! Cutting a tensor into one shard for each rank, and putting it together again.
//!
//! Shards are consecutive runs of the flattened tensor. They all have the same length, so the last
//! ones are padded with zeros.

use std::ops::Range;
use std::sync::Arc;

use super::Collective;
use crate::base::shape::Layout;
use crate::tensor::map;
use crate::tensor::sharded::Source;
use crate::{DType, Device, Result, Tensor, ranks};

/// In a sharded tensor of at least this many elements, a shard's length is a multiple of [`LONG_UNIT`].
pub const LONG_LEN: usize = 4096;
pub const LONG_UNIT: usize = 256;

/// The length of each rank's shard in a [sharded](crate::tensor::sharded) tensor of `len` elements. It
/// keeps the alignment of the kernels' widest loads, and cuts no block of moments that may be packed.
pub fn shard_len(len: usize) -> usize {
    len.div_ceil(ranks::count()).next_multiple_of(if len < LONG_LEN { 8 } else { LONG_UNIT })
}

/// A shard of values that are not those of a parameter, and the length of the whole.
struct PlainShard(Tensor, usize);

impl Source for PlainShard {
    fn make(&self, dtype: DType) -> Result<Tensor> {
        let work = Collective::AllGather.start(gather_buffer(&self.0, dtype)?, self.1 as u64)?;
        Ok(work.wait()?[0].clone())
    }

    fn shard(&self, len: usize) -> Option<&Tensor> {
        (len == self.1).then_some(&self.0)
    }
}

impl Tensor {
    /// Makes a sharded tensor of `shape`, of which this rank has the `shard` of `[1, length]`.
    pub(crate) fn from_shard(shard: &Self, shape: &[usize]) -> Self {
        let layout = Layout::contiguous(shape);
        let source = Arc::new(PlainShard(shard.detach(), layout.len()));
        shard.absent(layout, shard.dtype(), source)
    }

    /// Makes a sharded tensor without any communication. `read` is given this rank's range of the
    /// flattened tensor, which may be empty, and returns those values in any shape, dtype and device.
    pub(crate) fn from_own_range(
        shape: &[usize],
        dtype: DType,
        device: Device,
        read: impl FnOnce(Range<usize>) -> Result<Self>,
    ) -> Result<Self> {
        let len = shape.iter().product();
        let shard = Self::zeros(&[1, shard_len(len)], dtype, device)?;
        let own = own_range(len, shard.len());
        let values = read(own.clone())?.reshaped(&[1, own.len()])?.dense(dtype)?.moved(device)?;
        map::copy(&values, &slice(&shard, 1, 0..own.len()))?;
        Ok(Self::from_shard(&shard, shape))
    }

    /// Makes a contiguous copy. With `shards` the copy is sharded, unless it is empty. If this tensor
    /// is not sharded yet, that is a collective, in which each rank takes its shard of rank 0's values.
    pub(crate) fn copy_to(&self, dtype: DType, device: Device, shards: bool) -> Result<Self> {
        if !shards || self.is_empty() {
            // A weight's cast would stay with the weight, so this copies in its place.
            let here = if dtype == DType::F64 { self.moved(device)? } else { self.detach() };
            return here.copied(dtype)?.moved(device);
        } else if let Some(shard) = self.shard() {
            return Ok(Self::from_shard(&shard.copy_to(dtype, device, false)?, self.shape()));
        }
        let own = [self.gathered()?];
        let first = ranks::firsts(&own, |_| "a sharded parameter".into())?.next();
        let whole = first.transpose()?.flatten().unwrap_or_else(|| own[0].clone());
        let flat = whole.reshaped(&[whole.len()])?;
        Self::from_own_range(self.shape(), dtype, device, |range| Ok(slice(&flat, 0, range)))
    }
}

/// Makes the buffer of an all-gather, with a row for each rank, and puts `shard` into this rank's.
pub(super) fn gather_buffer(shard: &Tensor, dtype: DType) -> Result<Tensor> {
    let buffer = Tensor::allocate(&[ranks::count(), shard.len()], dtype, shard.device())?;
    map::copy(shard, &slice(&buffer, 0, ranks::rank()..ranks::rank() + 1)).map(|()| buffer)
}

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

/// Copies this rank's part of `whole` into `shard`, which is `[1, length]` and must hold zeros.
pub fn copy_own_shard(whole: &Tensor, shard: &Tensor) -> Result<()> {
    let own = own_range(whole.len(), shard.len());
    let flat = whole.reshaped(&[1, whole.len()])?;
    map::copy(&slice(&flat, 1, own.clone()), &slice(shard, 1, 0..own.len()))
}
