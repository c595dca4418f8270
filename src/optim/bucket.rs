//! How parameters' tensors lie in the buffers that go between ranks.
//!
//! A bucket is `[rows, width]`. Each parameter is cut into `rows` equal pieces, padded with zeros, which lie in its own
//! columns. With sharding there is a row for each rank, and otherwise just one.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use super::slot::Slot;
use crate::tensor::map;
use crate::{DType, Device, Result, Tensor, ranks};

/// A bucket closes once it has this many elements. Smaller ones start sooner, and larger ones pay less latency.
const ELEMENTS: usize = 1 << 21;

/// The elements in each of the `rows` pieces of `len`. They keep the alignment of the kernels' widest loads.
pub(super) fn piece_len(len: usize, rows: usize) -> usize {
    len.div_ceil(rows).next_multiple_of(8)
}

fn part(x: &Tensor, axis: usize, range: Range<usize>) -> Tensor {
    x.view(x.layout.narrow(axis, range.start, range.len()))
}

/// Calls `visit` with views of `whole`, which is contiguous, and of where they belong in `pieces`: first the full
/// rows, and then what is left.
pub(super) fn pair_up(
    whole: &Tensor,
    pieces: &Tensor,
    visit: impl Fn(&Tensor, &Tensor) -> Result<()>,
) -> Result<()> {
    let (flat, width) = (whole.reshaped(&[whole.len()])?, pieces.shape()[1]);
    let (full, left) = (flat.len() / width, flat.len() % width);
    if full > 0 {
        let rows = part(&flat, 0, 0..full * width).reshaped(&[full, width])?;
        visit(&rows, &part(pieces, 0, 0..full))?;
    }
    if left > 0 {
        let last = part(&part(pieces, 0, full..full + 1), 1, 0..left);
        visit(&part(&flat, 0, full * width..flat.len()).reshaped(&[1, left])?, &last)?;
    }
    Ok(())
}

/// Copies this rank's piece of each row of `whole` into the zeros of that row of `piece`.
pub(super) fn cut(whole: &Tensor, piece: &Tensor) -> Result<()> {
    let (len, width) = (whole.shape()[1], piece.shape()[1]);
    let own = len.min(ranks::rank() * width)..len.min((ranks::rank() + 1) * width);
    map::copy(&part(whole, 1, own.clone()), &part(piece, 1, 0..own.len()))
}

/// This rank's piece of `whole`, which is some rows of `len` elements, as `[rows, piece]`.
pub(super) fn piece_of(whole: &Tensor, len: usize) -> Result<Tensor> {
    let (rows, width) = (whole.len() / len, piece_len(len, ranks::count()));
    let piece = Tensor::zeros(&[rows, width], whole.dtype(), whole.device())?;
    cut(&whole.reshaped(&[rows, len])?, &piece).map(|()| piece)
}

/// The reverse, as `[rows, len]`. It is a collective.
pub(super) fn whole_of(piece: &Tensor, len: usize) -> Result<Tensor> {
    let (count, width) = (ranks::count(), piece_len(len, ranks::count()));
    let all = ranks::all_gather(&piece.reshaped(&[piece.len() / width, width])?)?;
    let rows =
        all.view(all.layout.permute(&[1, 0, 2])).reshaped(&[all.shape()[1], count * width])?;
    part(&rows, 1, 0..len).dense(piece.dtype())
}

#[derive(Hash)]
pub(super) struct Bucket {
    /// Places of slots, each with its columns.
    pub members: Vec<(usize, Range<usize>)>,
    rows: usize,
    /// Of its weights.
    pub dtype: DType,
}

impl Bucket {
    /// Those for the slots at `places`, newest parameter first, which is about the order of their gradients.
    pub fn all(slots: &[Slot], places: impl Iterator<Item = usize>, rows: usize) -> Vec<Self> {
        let (mut places, mut all) = (Vec::from_iter(places), Vec::<Self>::new());
        places.sort_by_key(|&place| std::cmp::Reverse(slots[place].parameter.id()));
        for (place, weight) in places.into_iter().map(|x| (x, slots[x].parameter.stored())) {
            let dtype = weight.dtype();
            if weight.is_empty() {
                continue;
            } else if all.last().is_none_or(|x| x.end() * rows >= ELEMENTS || x.dtype != dtype) {
                all.push(Self { members: Vec::new(), rows, dtype });
            }
            let last = all.last_mut().expect("pushed above");
            last.members.push((place, last.end()..last.end() + piece_len(weight.len(), rows)));
        }
        all
    }

    fn end(&self) -> usize {
        self.members.last().map_or(0, |(_, columns)| columns.end)
    }

    /// The same on all ranks that have the same bucket.
    pub fn mark(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }

    /// Its buffer, in which each rank has an equal part, or just one row of that.
    pub fn zeros(&self, is_whole: bool, dtype: DType, device: Device) -> Result<Tensor> {
        let width = self.end().next_multiple_of(8 * ranks::count() / self.rows);
        Tensor::zeros(&[if is_whole { self.rows } else { 1 }, width], dtype, device)
    }

    /// The row of `buffer` that this rank keeps.
    pub fn own_row(&self, buffer: &Tensor) -> Tensor {
        let row = ranks::rank() % self.rows;
        part(buffer, 0, row..row + 1)
    }

    /// Each member's place, with its columns of `buffer`.
    pub fn pieces(&self, buffer: &Tensor) -> impl Iterator<Item = (usize, Tensor)> {
        self.members.iter().map(move |(place, columns)| (*place, part(buffer, 1, columns.clone())))
    }
}
