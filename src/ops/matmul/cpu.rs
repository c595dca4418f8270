//! The CPU matmul.
//!
//! A task takes a block of the output. For each run of the depth it packs its rows of A, which stay
//! in the second-level cache while one panel of B after another passes through the first. Where
//! many blocks need the same columns of B, all threads pack those first, a slab at a time.
//! Otherwise each task packs a strip just before it is used. While a strip is multiplied, all that the
//! next one needs is fetched, and so is the part of the output that this one goes to.
//! Every element sums the same runs in the same order, however the blocks fall to threads.

use std::ops::Range;

use parking_lot::Mutex;

use super::ahead::{Ahead, Region};
use super::pack::{Factor, STRIP, Word};
use super::product::{Product, Then};
use super::tile::{self, DEPTH, PACKED_ROW, Right, Tile};
use crate::Tensor;
use crate::device::math::{self, Real};
use crate::device::simd::vectorized;
use crate::device::{parallel, scratch, threads};

/// With at most this many rows, each task packs its own B.
const FEW_ROWS: usize = 512;
/// The most rows and columns in a task's block, when it does and when it does not.
const OWN_BLOCK: [usize; 2] = [6 * tile::ROWS, 8 * STRIP];
const SHARED_BLOCK: [usize; 2] = [4 * tile::ROWS, 8 * STRIP];
/// Words of B that stay in a core's cache beside a block.
const CACHED: usize = 1 << 16;
/// Elements in a slab of packed B, unless the depth is so great that this would be a sliver.
const SLAB: usize = 1 << 21;

pub(super) fn pieces(whole: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(size).map(move |start| start..whole.end.min(start + size))
}

/// One matrix of the stack.
struct Job<'a, C> {
    p: &'a Product<'a>,
    out: &'a Tensor,
    i: usize,
    a: Factor<'a>,
    b: Factor<'a>,
    tile: Tile<C>,
}

pub(super) fn product<C: Real>(p: &Product, out: &Tensor) {
    with_tile(p, out, Tile::<C>::for_factors(p.a.dtype()));
}

fn with_tile<C: Real>(p: &Product, out: &Tensor, tile: Tile<C>) {
    let &[batch, m, n] = out.shape() else { unreachable!("a stack of matrices") };
    let word = match (tile.pairs, p.tf32) {
        (true, _) => Word::Pair,
        (_, true) => Word::Tf32,
        _ => Word::Element,
    };
    let columns_of_b = &p.b.view(p.b.layout.permute(&[0, 2, 1]));
    // With several matrices, each thread takes whole ones, and the inner loops run in place.
    parallel(batch, |i| {
        let [a, b] = [p.a, columns_of_b].map(|x| Factor::new(x, i, word));
        let (job, k) = (Job { p, out, i, a, b, tile }, a.words());
        if m <= FEW_ROWS {
            return job.each_block(OWN_BLOCK, 0..n, None);
        }
        // With one run, no sums wait for the next, and a block may be wide.
        let block = [SHARED_BLOCK[0], SHARED_BLOCK[1] * if k <= DEPTH { 8 } else { 1 }];
        for slab in pieces(0..n, (SLAB / k / block[1]).max(1) * block[1]) {
            scratch([slab.len().next_multiple_of(STRIP) * k], |[packed]: [&mut [C]; 1]| {
                let strips =
                    Mutex::new(pieces(slab.clone(), STRIP).zip(packed.chunks_mut(STRIP * k)));
                parallel(slab.len().div_ceil(STRIP), |_| {
                    let (columns, into) = strips.lock().next().expect("one per task");
                    b.pack_right(columns, 0..k, tile.columns, into);
                });
                job.each_block(block, slab, Some(packed));
            });
        }
    });
}

impl<C: Real> Job<'_, C> {
    /// Cuts these columns into even blocks: at most `largest`, and enough for the threads.
    fn each_block(&self, largest: [usize; 2], columns: Range<usize>, packed: Option<&[C]>) {
        let (m, n) = (self.out.shape()[1], columns.len());
        let (mut down, mut across) = (m.div_ceil(largest[0]), n.div_ceil(largest[1]));
        let shape = |down, across| {
            [
                m.div_ceil(down).next_multiple_of(self.tile.rows),
                n.div_ceil(across).next_multiple_of(STRIP),
            ]
        };
        let team = if self.out.shape()[0] > 1 { 1 } else { threads() };
        let tasks = |[height, width]: [usize; 2]| m.div_ceil(height) * n.div_ceil(width);
        while tasks(shape(down, across)) < 8 * team
            && !tasks(shape(down, across)).is_multiple_of(team)
        {
            // Narrow blocks pack A more often, and low ones take B more often.
            match shape(down, across) {
                [height, width] if width > STRIP && width >= height => across += 1,
                [height, _] if height > tile::ROWS => down += 1,
                [_, width] if width > STRIP => across += 1,
                _ => break,
            }
        }
        let [height, width] = shape(down, across);
        let (down, across) = (m.div_ceil(height), n.div_ceil(width));
        // A thread's share is whole rows if B fits its cache, as in the kernels before and after.
        let by_rows = packed.is_some() && n * self.a.words() <= CACHED;
        let place = |task: usize| {
            let (row, column) =
                if by_rows { (task / across, task % across) } else { (task % down, task / down) };
            let (top, left) = (row * height, columns.start + column * width);
            [top..m.min(top + height), left..columns.end.min(left + width)]
        };
        let panels = packed.map(|packed| (columns.start, packed));
        parallel(down * across, |task| self.block(place(task), place(task + 1), panels));
    }

    /// `next` is the block that this thread is likely to take next. `panels` are those of B from
    /// some column on, if they are packed.
    fn block(
        &self,
        [rows, columns]: [Range<usize>; 2],
        next: [Range<usize>; 2],
        panels: Option<(usize, &[C])>,
    ) {
        let Self { a, b, tile, .. } = self;
        let (k, width, height) = (a.words(), tile.columns, rows.len().next_multiple_of(tile.rows));
        // The sums lie strip by strip. With one run, each strip is done before the next.
        let (strips, per_strip) = (columns.len().div_ceil(STRIP), height * STRIP);
        let lengths =
            [height * PACKED_ROW, STRIP * DEPTH, per_strip * if k > DEPTH { strips } else { 1 }];
        scratch(lengths, |[packed_a, packed_b, sums]: [&mut [C]; 3]| {
            for run in pieces(0..k, DEPTH) {
                let left = a.pack_left(tile, rows.clone(), run.clone(), packed_a);
                let (next_rows, next_columns, next_run) = match run.end {
                    end if end < k => (&rows, &columns, end..k.min(end + DEPTH)),
                    _ => (&next[0], &next[1], 0..k.min(DEPTH)),
                };
                for (number, strip) in pieces(columns.clone(), STRIP).enumerate() {
                    let right = match panels {
                        Some((left, all)) => Right {
                            data: &all[(strip.start - left) * k + run.start * width..],
                            panel: k * width,
                            row: width,
                        },
                        None => {
                            b.pack_right(strip.clone(), run.clone(), width, packed_b);
                            Right { data: packed_b, panel: run.len() * width, row: width }
                        }
                    };
                    let (start, later) = if strip.end < columns.end {
                        (strip.end, &run)
                    } else {
                        (next_columns.start, &next_run)
                    };
                    let of_b = match panels {
                        None => b.region(&(start..start + STRIP), later),
                        // Tiles fetch the panel to their right, so only a run's first is missing.
                        Some((left, all)) => {
                            let at = start.saturating_sub(left) * k + later.start * width;
                            let start = all.as_ptr().wrapping_add(at).addr();
                            let len = later.len() * width * size_of::<C>();
                            Region { start, stride: 0, rows: (number + 1) / strips, len }
                        }
                    };
                    let ends = [Some(self.out), self.p.then.tensor()]
                        .into_iter()
                        .flatten()
                        .filter(|_| run.end == k);
                    let ends =
                        ends.map(|x| Factor::new(x, self.i, Word::Element).region(&rows, &strip));
                    let of_a = a.region(next_rows, &next_run).part(number, strips);
                    let steps = height / tile.rows * strip.len().div_ceil(width);
                    let mut ahead = Ahead::new([of_a, of_b].into_iter().chain(ends), steps);

                    let sums = &mut sums[if k > DEPTH { number * per_strip } else { 0 }..];
                    let shape = [rows.len(), strip.len(), run.len()];
                    tile.product_while(shape, left, right, (sums, STRIP), run.start > 0, || {
                        ahead.step()
                    });
                    if run.end == k {
                        self.finish(rows.clone(), strip, sums);
                    }
                }
            }
        });
    }

    /// Takes a strip's sums through the epilogue, and stores them.
    fn finish(&self, rows: Range<usize>, strip: Range<usize>, sums: &mut [C]) {
        let (Self { p, out, i, .. }, len) = (self, strip.len());
        let bias = p.bias.map_or(&[][..], |bias| bias.host().slice::<C>(strip.start, len));
        let [(out, out_start, out_stride), (other, other_start, other_stride)] =
            [out, p.then.tensor().unwrap_or(out)]
                .map(|x| (x.host(), i * x.strides()[0] + strip.start, x.strides()[1]));
        let mut buffers = [[C::zero(); STRIP]; 2];
        let [first, second] = buffers.each_mut().map(|buffer| &mut buffer[..len]);
        vectorized(
            #[inline(always)]
            || {
                for (row, sums) in rows.zip(sums.chunks_mut(STRIP)) {
                    let (sums, at) = (&mut sums[..len], other_start + row * other_stride);
                    math::add(sums, bias);
                    match p.then {
                        Then::Add(_) => math::add(sums, other.view(at, second)),
                        Then::Times(_) => {
                            sums.iter_mut().zip(other.view(at, second)).for_each(|(x, &y)| *x *= y)
                        }
                        _ => {}
                    }
                    // SAFETY: each task has its own block of each output.
                    unsafe {
                        out.fill(
                            out_start + row * out_stride,
                            first,
                            #[inline(always)]
                            |values| match p.then {
                                Then::Activate(kind, _) => other.fill(at, second, |slopes| {
                                    kind.with_slope(sums, values, slopes)
                                }),
                                _ => math::copy(sums, values),
                            },
                        );
                    }
                }
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::super::product::operand;
    use super::*;
    use crate::{DType, Device};

    /// So packing for the BF16 dot instruction is tested on every processor.
    #[test]
    fn pairs_give_the_sums_of_single_elements() -> crate::Result<()> {
        // Small integers, whose sums are exact in any order.
        let integers = |shape: [usize; 2], transposed| {
            let x = (Tensor::randn(&[1, shape[0], shape[1]], Device::Cpu)? * 4)?;
            let x = x.to_dtype(DType::I32)?.to_dtype(DType::BF16)?;
            operand(&if transposed { x.t()?.contiguous()?.t()? } else { x })
        };
        for [m, k, n] in [[1, 1, 1], [9, 7, 35], [30, 1030, 70], [401, 515, 67]] {
            for order in 0..4 {
                let (a, b) = (integers([m, k], order < 2)?, integers([k, n], order % 2 == 0)?);
                let out = Tensor::empty(&[1, m, n], DType::F32, Device::Cpu)?;
                with_tile(&Product::of(&a, &b), &out, Tile::emulated_pairs());
                let exact = a.to_dtype(DType::F64)?.matmul(&b.to_dtype(DType::F64)?)?;
                assert_eq!(out.to_vec::<f64>()?, exact.to_vec::<f64>()?, "{m}, {k}, {n}, {order}");
            }
        }
        Ok(())
    }
}
