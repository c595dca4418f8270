//! Packing copies parts of an operand into the layouts that the CPU's tiles read sequentially.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use half::bf16;

use super::layout::Order;
use super::microkernel::{DEPTH, OperandA, PACKED_ROW};
use super::prefetch::Region;
use super::tile::Tile;
use super::vector::{interleave, interleave_bf16};
use crate::device::math::Real;
use crate::device::scratch;
use crate::device::simd::vectorized;
use crate::tensor::host::{Host, widen_bf16};
use crate::{DType, Tensor};

/// The number of steps along k that are dealt to the panels together.
const DEALT: usize = 8;

/// Cuts `whole` into consecutive ranges of `size`, of which the last may be shorter.
pub(crate) fn pieces(whole: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(size).map(move |start| start..whole.end.min(start + size))
}

/// What one word of a packed operand holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Word {
    /// One element, widened to the accumulator's type if need be.
    Element,
    /// One element, rounded to TF32 as a GPU rounds it.
    Tf32,
    /// Two BF16 elements that are neighbors along k, for the dot instruction.
    Pair,
}

/// A matrix that is to be packed, seen as lines of words along k. The lines are the rows of A, or
/// the columns of B.
#[derive(Clone, Copy)]
pub(super) struct Unpacked<'a> {
    host: Host<'a>,
    address: usize,
    element_bytes: usize,
    start: usize,
    /// The order is `Rows` if each line is contiguous.
    order: Order,
    /// The length of a line, in elements.
    depth: usize,
    word: Word,
    /// Whether each word is one widened BF16 element. Packing widens those as it moves them.
    widens_bf16: bool,
}

impl<'a> Unpacked<'a> {
    /// Takes matrix `i` of a stack of `[batch, lines, depth]`.
    pub fn new(x: &'a Tensor, i: usize, word: Word) -> Self {
        Self {
            host: x.host(),
            address: x.address() as usize,
            element_bytes: x.dtype().size(),
            start: i * x.strides()[0],
            order: Order::of(x),
            depth: x.shape()[2],
            word,
            widens_bf16: word == Word::Element && x.dtype() == DType::BF16,
        }
    }

    /// The number of elements in a word.
    fn unit(&self) -> usize {
        if self.word == Word::Pair { 2 } else { 1 }
    }

    /// The number of words in a line.
    pub fn words(&self) -> usize {
        self.depth.div_ceil(self.unit())
    }

    /// Whether the words are stored as `C` already, so that they can be read where they lie.
    fn holds<C>(&self) -> bool {
        self.word == Word::Element && self.element_bytes == size_of::<C>()
    }

    /// The index of the first element of word `p` of `line`.
    #[inline(always)]
    fn at(&self, line: usize, p: usize) -> usize {
        match self.order {
            Order::Rows(stride) => self.start + line * stride + p * self.unit(),
            Order::Columns(stride) => self.start + p * self.unit() * stride + line,
        }
    }

    /// Fills `into` with the words that lie in memory from word `p` of `line` on.
    fn read<C: Real>(&self, line: usize, p: usize, into: &mut [C]) {
        if self.word == Word::Pair {
            return self.pair(self.at(line, p), self.depth - 2 * p, cast_slice_mut(into));
        }
        self.host.read(self.at(line, p), into);
        if self.word == Word::Tf32 {
            cast_slice_mut(into).iter_mut().for_each(|x| *x = round_to_tf32(*x));
        }
    }

    /// Returns the words that [`read`](Self::read) would, and copies them to `buffer` only if they
    /// need converting.
    #[inline(always)]
    fn view<'b, C: Real>(&self, line: usize, p: usize, buffer: &'b mut [C]) -> &'b [C]
    where
        'a: 'b,
    {
        if self.holds::<C>() {
            return self.host.slice(self.at(line, p), buffer.len());
        }
        self.read(line, p, buffer);
        buffer
    }

    /// Reads BF16 pairs from the element `at` on. The line has `left` more elements along k, and a
    /// pair that reaches past them ends in 0.
    fn pair(&self, at: usize, left: usize, pairs: &mut [[u16; 2]]) {
        match self.order {
            Order::Rows(_) => {
                let len = left.min(2 * pairs.len());
                let (held, padding) = pairs.as_flattened_mut().split_at_mut(len);
                held.copy_from_slice(self.host.slice(at, len));
                padding.fill(0);
            }
            Order::Columns(stride) => {
                let (next, kept) = if left > 1 { (at + stride, !0) } else { (at, 0) };
                let [first, second] = [at, next].map(|at| self.host.slice::<u16>(at, pairs.len()));
                vectorized(
                    #[inline(always)]
                    || {
                        for ((pair, &a), &b) in pairs.iter_mut().zip(first).zip(second) {
                            *pair = [a, b & kept];
                        }
                    },
                );
            }
        }
    }

    /// The memory that `lines` take over one run of k.
    pub fn region(&self, lines: &Range<usize>, run: &Range<usize>) -> Region {
        let run = run.start * self.unit()..run.end * self.unit();
        let (stride, outer, inner) = match self.order {
            Order::Rows(stride) => (stride, lines, &run),
            Order::Columns(stride) => (stride, &run, lines),
        };
        let size = self.element_bytes;
        let at = self.start + outer.start * stride + inner.start;
        Region {
            start: self.address + at * size,
            stride: stride * size,
            rows: outer.len(),
            len: inner.len() * size,
        }
    }

    /// Packs columns of B over a range of k, as panels of `[run, width]` that start `panel` words apart.
    pub fn pack_right<C: Real>(
        &self,
        columns: Range<usize>,
        run: Range<usize>,
        width: usize,
        panel: usize,
        into: &mut [C],
    ) {
        if !columns.len().is_multiple_of(width) {
            // The padding reaches no result, but stray subnormals in it would be slow.
            into[columns.len() / width * panel..][..panel].fill(C::zero());
        }
        if let Order::Columns(_) = self.order {
            return self.spread(columns, run, width, panel, into);
        }
        if self.widens_bf16 {
            for four in pieces(0..columns.len(), 4) {
                let into = &mut into[four.start / width * panel + four.start % width..];
                let column = |j: usize| columns.start + (four.start + j).min(four.end - 1);
                let line = |j| self.host.slice(self.at(column(j), run.start), run.len());
                interleave_bf16(std::array::from_fn(line), into, width);
            }
            return;
        }
        scratch([4 * DEPTH], |[buffer]: [&mut [C]; 1]| {
            for four in pieces(0..columns.len(), 4) {
                let into = &mut into[four.start / width * panel + four.start % width..];
                for part in pieces(run.clone(), DEPTH) {
                    let mut buffers = buffer.chunks_mut(DEPTH);
                    let lines: [&[C]; 4] = std::array::from_fn(|j| {
                        let column = columns.start + (four.start + j).min(four.end - 1);
                        self.view(
                            column,
                            part.start,
                            &mut buffers.next().expect("four")[..part.len()],
                        )
                    });
                    interleave(lines, &mut into[(part.start - run.start) * width..], width);
                }
            }
        });
    }

    /// Packs rows of A over one run of k. They keep their order in memory, so nothing is
    /// transposed. Contiguous rows that need no conversion are left in place, if they fill whole tiles.
    pub fn pack_left<'b, C: Real>(
        &self,
        tile: &Tile<C>,
        rows: Range<usize>,
        run: Range<usize>,
        into: &'b mut [C],
    ) -> OperandA<'b, C>
    where
        'a: 'b,
    {
        if let Order::Rows(stride) = self.order
            && self.holds::<C>()
            && rows.len().is_multiple_of(tile.rows)
        {
            let len = (rows.len() - 1) * stride + run.len();
            return tile.rows_of(self.host.slice(self.at(rows.start, run.start), len), stride);
        }
        if let Order::Columns(_) = self.order {
            let panel = tile.rows * PACKED_ROW;
            self.spread(rows, run, tile.rows, panel, into);
            return OperandA { data: into, tile: panel, row: 1, depth: tile.rows };
        }
        for (row, into) in rows.zip(into.chunks_mut(PACKED_ROW)) {
            self.read(row, run.start, &mut into[..run.len()]);
        }
        tile.rows_of(into, PACKED_ROW)
    }

    /// Packs lines whose elements are interleaved in memory. Each panel takes `width` lines, and
    /// the panels start `panel` words apart.
    fn spread<C: Real>(
        &self,
        lines: Range<usize>,
        run: Range<usize>,
        width: usize,
        panel: usize,
        into: &mut [C],
    ) {
        let len = lines.len();
        scratch([DEALT * len], |[buffer]: [&mut [C]; 1]| {
            vectorized(
                #[inline(always)]
                || {
                    for part in pieces(run.clone(), DEALT) {
                        let into = &mut into[(part.start - run.start) * width..];
                        let at = self.at(lines.start, part.start);
                        let stride = self.at(lines.start, part.start + 1) - at;
                        let span = (part.len() - 1) * stride + len;
                        let shape = [part.len(), len];
                        if self.widens_bf16 {
                            let from = self.host.slice::<bf16>(at, span);
                            deal(from, stride, shape, into, width, panel, |x| C::of(widen_bf16(x)));
                            continue;
                        }
                        let (from, stride) = if self.holds::<C>() {
                            (self.host.slice(at, span), stride)
                        } else {
                            part.zip(buffer.chunks_mut(len))
                                .for_each(|(p, row)| self.read(lines.start, p, row));
                            (&*buffer, len)
                        };
                        deal(from, stride, shape, into, width, panel, |x| x);
                    }
                },
            );
        });
    }
}

/// Converts a matrix whose rows are `stride` apart, and deals its columns out to panels of `width`
/// that start `panel` words apart.
#[inline(always)]
fn deal<T: Copy, C>(
    from: &[T],
    stride: usize,
    shape: [usize; 2],
    into: &mut [C],
    width: usize,
    panel: usize,
    convert: impl Fn(T) -> C,
) {
    // With a constant width, each copy compiles to a few moves rather than a call.
    #[inline(always)]
    fn fixed<T: Copy, C, const WIDTH: usize>(
        from: &[T],
        stride: usize,
        [rows, len]: [usize; 2],
        into: &mut [C],
        panel: usize,
        convert: impl Fn(T) -> C,
    ) {
        assert!((rows - 1) * stride + len <= from.len());
        for i in 0..len.div_ceil(WIDTH) {
            let into = &mut into[i * panel..].as_chunks_mut::<WIDTH>().0[..rows];
            let columns = i * WIDTH..len.min((i + 1) * WIDTH);
            if columns.len() < WIDTH {
                for (row, into) in into.iter_mut().enumerate() {
                    into.iter_mut()
                        .zip(&from[row * stride..][columns.clone()])
                        .for_each(|(y, &x)| *y = convert(x));
                }
                continue;
            }
            for (row, into) in into.iter_mut().enumerate() {
                // SAFETY: the assertion covers the last row.
                let part = unsafe {
                    from.as_ptr().add(row * stride + columns.start).cast::<[T; WIDTH]>().read()
                };
                *into = std::array::from_fn(|j| convert(part[j]));
            }
        }
    }
    match width {
        4 => fixed::<T, C, 4>(from, stride, shape, into, panel, convert),
        6 => fixed::<T, C, 6>(from, stride, shape, into, panel, convert),
        8 => fixed::<T, C, 8>(from, stride, shape, into, panel, convert),
        16 => fixed::<T, C, 16>(from, stride, shape, into, panel, convert),
        32 => fixed::<T, C, 32>(from, stride, shape, into, panel, convert),
        _ => unreachable!("no tile has a side of {width}"),
    }
}

/// Rounds to the nearest TF32 number, with ties away from zero.
pub(crate) fn round_to_tf32(x: f32) -> f32 {
    if x.is_finite() { f32::from_bits((x.to_bits() + 0x1000) & !0x1fff) } else { x }
}
