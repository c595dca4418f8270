//! The CPU matmul: both factors are packed, widened to FP32 on the way, so that tiles read them
//! from the caches in order.
//!
//! B is packed once for all threads, a slab of columns at a time, into panels one tile wide. A
//! task then takes a block of the output. For each run of the depth it packs its rows of A, which
//! stay in the second-level cache while one panel of B after another passes through the first.
//! Every element sums the same runs in the same order, however the blocks fall to threads.

use std::ops::Range;

use parking_lot::Mutex;

use super::tile::{self, DEPTH, Left, PACKED_ROW, Right, Tile};
use super::{Order, Product};
use crate::device::math::Real;
use crate::device::simd::vectorized;
use crate::device::{parallel, scratch, threads};
use crate::tensor::host::Host;

/// How many rows ahead packing asks for. The processor does not foresee such long strides.
const AHEAD: usize = 8;
/// The most rows and columns in a task's block.
const BLOCK: [usize; 2] = [4 * tile::ROWS, 16 * tile::COLUMNS];
/// Elements in a slab of packed B, unless the depth is so great that this would be a sliver.
const SLAB: usize = 1 << 21;
/// Columns of B that are packed together.
const STRIP: usize = 2 * tile::COLUMNS;

/// One matrix of a stack.
#[derive(Clone, Copy)]
struct Matrix<'a> {
    host: Host<'a>,
    start: usize,
    order: Order,
}

fn pieces(whole: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(size).map(move |start| start..whole.end.min(start + size))
}

pub(super) fn product<C: Real>(p: &Product) {
    let &[batch, m, n] = p.out.shape() else { unreachable!("a stack of matrices") };
    let (k, tile) = (p.a.shape()[2], Tile::<C>::best());
    let slab_columns = (SLAB / k / BLOCK[1]).max(1) * BLOCK[1];
    // With several matrices, each thread takes whole ones, and the inner loops run in place.
    parallel(batch, |i| {
        let [a, b] = [p.a, p.b].map(|x| Matrix {
            host: x.host(),
            start: i * x.strides()[0],
            order: Order::of(x),
        });
        for slab in pieces(0..n, slab_columns) {
            scratch([slab.len().next_multiple_of(STRIP) * k], |[packed]: [&mut [C]; 1]| {
                let strips =
                    Mutex::new(pieces(slab.clone(), STRIP).zip(packed.chunks_mut(STRIP * k)));
                parallel(slab.len().div_ceil(STRIP), |_| {
                    let (columns, into) = strips.lock().next().expect("one per task");
                    pack_b(b, columns, k, tile.columns, into);
                });
                let [rows, columns] = block_shape(m, slab.len(), tile.rows);
                let down = m.div_ceil(rows);
                parallel(down * slab.len().div_ceil(columns), |task| {
                    let (top, left) = (task % down * rows, task / down * columns);
                    let columns = slab.start + left..slab.end.min(slab.start + left + columns);
                    block(p, &tile, i, a, &packed[left * k..], top..m.min(top + rows), columns);
                });
            });
        }
    });
}

/// Even blocks, as large as the caches like, but enough of them to keep the threads busy.
fn block_shape(m: usize, n: usize, tile_rows: usize) -> [usize; 2] {
    let (mut down, mut across) = (m.div_ceil(BLOCK[0]), n.div_ceil(BLOCK[1]));
    let shape = |down, across| {
        [m.div_ceil(down).next_multiple_of(tile_rows), n.div_ceil(across).next_multiple_of(STRIP)]
    };
    while down * across < 4 * (threads() - 1) {
        // Narrow blocks pack A more often, and low ones read B more often.
        match shape(down, across) {
            [_, columns] if columns > 2 * STRIP => across *= 2,
            [rows, _] if rows > tile::ROWS => down *= 2,
            _ => break,
        }
    }
    shape(down, across)
}

/// Packs at most a strip of columns as panels of `[k, width]`.
fn pack_b<C: Real>(b: Matrix, columns: Range<usize>, k: usize, width: usize, into: &mut [C]) {
    if columns.len() < STRIP {
        // What the padding holds reaches no result, but stray subnormals would be slow.
        into.fill(C::zero());
    }
    match b.order {
        Order::Rows(stride) => {
            let mut buffer = [C::zero(); STRIP];
            for p in 0..k {
                b.host.prefetch(b.start + (p + AHEAD) * stride + columns.start, columns.len());
                let row =
                    b.host.view(b.start + p * stride + columns.start, &mut buffer[..columns.len()]);
                spread(row, width, &mut into[p * width..], k * width);
            }
        }
        Order::Columns(stride) => scratch([4 * DEPTH], |[buffer]: [&mut [C]; 1]| {
            for four in pieces(0..columns.len(), 4) {
                let panel = &mut into[four.start / width * width * k + four.start % width..];
                for run in pieces(0..k, DEPTH) {
                    let mut buffers = buffer.chunks_mut(DEPTH);
                    let lines: [&[C]; 4] = std::array::from_fn(|j| {
                        let column = columns.start + (four.start + j).min(four.end - 1);
                        let buffer = &mut buffers.next().expect("four")[..run.len()];
                        b.host.view(b.start + column * stride + run.start, buffer)
                    });
                    tile::interleave(lines, &mut panel[run.start * width..], width);
                }
            }
        }),
    }
}

/// Copies each `width` elements of `from` to the next multiple of `stride` in `into`.
#[inline(always)]
fn spread<C: Real>(from: &[C], width: usize, into: &mut [C], stride: usize) {
    // With the width a constant, each copy is a few moves rather than a call.
    #[inline(always)]
    fn fixed<C: Real, const WIDTH: usize>(from: &[C], into: &mut [C], stride: usize) {
        let (whole, rest) = from.as_chunks::<WIDTH>();
        for (i, part) in whole.iter().enumerate() {
            into[i * stride..][..WIDTH].copy_from_slice(part);
        }
        for (i, &x) in rest.iter().enumerate() {
            into[whole.len() * stride + i] = x;
        }
    }
    match width {
        4 => fixed::<C, 4>(from, into, stride),
        6 => fixed::<C, 6>(from, into, stride),
        8 => fixed::<C, 8>(from, into, stride),
        16 => fixed::<C, 16>(from, into, stride),
        32 => fixed::<C, 32>(from, into, stride),
        _ => unreachable!("no tile has a side of {width}"),
    }
}

/// Packs rows of A over one run of the depth. Each order is kept, so that nothing is transposed.
fn pack_a<'a, C: Real>(
    a: Matrix,
    tile: &Tile<C>,
    rows: Range<usize>,
    run: Range<usize>,
    into: &'a mut [C],
) -> Left<'a, C> {
    match a.order {
        Order::Rows(stride) => {
            for (row, into) in rows.zip(into.chunks_mut(PACKED_ROW)) {
                a.host.prefetch(a.start + (row + 2) * stride + run.start, run.len());
                a.host.read(a.start + row * stride + run.start, &mut into[..run.len()]);
            }
            tile.rows_of(into, PACKED_ROW)
        }
        Order::Columns(stride) => {
            let (mut buffer, panel) = ([C::zero(); BLOCK[0]], tile.rows * PACKED_ROW);
            for (i, p) in run.enumerate() {
                a.host.prefetch(a.start + (p + AHEAD) * stride + rows.start, rows.len());
                let column =
                    a.host.view(a.start + p * stride + rows.start, &mut buffer[..rows.len()]);
                spread(column, tile.rows, &mut into[i * tile.rows..], panel);
            }
            Left { data: into, tile: panel, row: 1, depth: tile.rows }
        }
    }
}

/// Computes one block of matrix `i` of the output, from the panels of B that start at its left.
fn block<C: Real>(
    p: &Product,
    tile: &Tile<C>,
    i: usize,
    a: Matrix,
    panels: &[C],
    rows: Range<usize>,
    columns: Range<usize>,
) {
    let (k, width) = (p.a.shape()[2], tile.columns);
    let (height, stride) =
        (rows.len().next_multiple_of(tile.rows), columns.len().next_multiple_of(width) + 16);
    scratch([height * PACKED_ROW, height * stride], |[packed, sums]: [&mut [C]; 2]| {
        for run in pieces(0..k, DEPTH) {
            let left = pack_a(a, tile, rows.clone(), run.clone(), packed);
            let right = Right { data: &panels[run.start * width..], panel: k * width, row: width };
            tile.product(
                [rows.len(), columns.len(), run.len()],
                left,
                right,
                (sums, stride),
                run.start > 0,
            );
        }
        let bias = p.bias.map(|bias| bias.host().slice::<C>(columns.start, columns.len()));
        for (row, sums) in rows.zip(sums.chunks_mut(stride)) {
            let sums = &mut sums[..columns.len()];
            if let Some(bias) = bias {
                vectorized(
                    #[inline(always)]
                    || sums.iter_mut().zip(bias).for_each(|(sum, &bias)| *sum += bias),
                );
            }
            let at = i * p.out.strides()[0] + row * p.out.strides()[1] + columns.start;
            // SAFETY: each task has its own block of the output.
            unsafe { p.out.host().write(at, sums) };
        }
    });
}
