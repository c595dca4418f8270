//! The layout of the buffers in which several parameters' tensors travel between ranks together.
//!
//! A bucket's buffer is `[rows, width]`. Each parameter has its own columns, and is cut into one
//! shard for each row. With sharding there is a row for each rank, and otherwise there is just one
//! row.

use std::ops::Range;

use crate::optim::param_state::ParamState;
use crate::ranks::shard::slice;
use crate::{DType, Device, Result, Tensor, ranks};

/// A bucket is full once it has this many elements, unless its weights are sharded. Smaller buckets
/// would be sent sooner, and larger ones would pay the network's latency less often.
const CAPACITY: usize = 1 << 21;

/// The layout of one buffer. The ranks compare its hash, to check that they are sending the same
/// bucket.
#[derive(Hash)]
pub struct Bucket {
    /// The index of each parameter, with its columns.
    pub members: Vec<(usize, Range<usize>)>,
    rows: usize,
    /// The dtype of the members' weights.
    pub dtype: DType,
}

impl Bucket {
    /// Puts the parameters at `indices` into buckets. The newest parameter comes first, because
    /// backward computes gradients in about that order.
    pub fn newest_first(
        params: &[ParamState],
        indices: impl Iterator<Item = usize>,
        rows: usize,
    ) -> Vec<Self> {
        let mut indices = Vec::from_iter(indices);
        indices.sort_by_key(|&index| std::cmp::Reverse(params[index].parameter.id()));
        Self::in_order(params, indices, rows)
    }

    /// Puts the parameters at `indices` into buckets, in that order.
    pub fn in_order(params: &[ParamState], indices: Vec<usize>, rows: usize) -> Vec<Self> {
        let mut all = Vec::<Self>::new();
        for index in indices {
            let capacity = params[index].parameter.bucket_len().unwrap_or(CAPACITY);
            let weight = params[index].parameter.stored();
            let dtype = weight.dtype();
            if weight.is_empty() {
                continue;
            } else if all.last().is_none_or(|x| x.end() * rows >= capacity || x.dtype != dtype) {
                all.push(Self { members: Vec::new(), rows, dtype });
            }
            let last = all.last_mut().expect("there is a bucket with room");
            last.members.push((index, last.end()..last.end() + params[index].shard_len(rows)));
        }
        all
    }

    /// The first column that no member uses.
    fn end(&self) -> usize {
        self.members.last().map_or(0, |(_, columns)| columns.end)
    }

    /// The width of the buffer. It is padded so that a collective can give each rank an equal part.
    pub fn width(&self) -> usize {
        self.end().next_multiple_of(8 * ranks::count() / self.rows)
    }

    /// Allocates the bucket's buffer.
    pub fn zeros(&self, dtype: DType, device: Device) -> Result<Tensor> {
        Tensor::zeros(&[self.rows, self.width()], dtype, device)
    }

    /// The row of `buffer` that this rank keeps.
    pub fn own_row(&self, buffer: &Tensor) -> Tensor {
        let row = ranks::rank() % self.rows;
        slice(buffer, 0, row..row + 1)
    }

    /// Returns each member's index, with a view of its columns of `buffer`.
    pub fn views(&self, buffer: &Tensor) -> impl Iterator<Item = (usize, Tensor)> {
        self.members.iter().map(move |(index, columns)| (*index, slice(buffer, 1, columns.clone())))
    }
}
