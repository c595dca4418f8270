//! The CPU matmul.
//!
//! A task computes one block of the output. It cuts k into runs of [`DEPTH`], and packs its rows of
//! A for each run. They stay in the L2 cache while one panel of B after another passes through L1.
//!
//! Where many blocks need the same columns of B, all threads pack those first, a slab at a time.
//! Otherwise each task packs a strip of B just before it is used. While a strip is multiplied, the
//! task prefetches all that the next strip needs, and the part of the output that this one goes to.
//!
//! Every element sums the same runs in the same order, however the blocks are dealt to threads.

use std::ops::Range;

use half::bf16;
use parking_lot::Mutex;

use super::gemm::{Epilogue, Gemm};
use super::pack::{STRIP, Unpacked, Word, pieces};
use super::prefetch::{Prefetcher, Region};
use super::tile::{self, DEPTH, OperandB, Output, PACKED_ROW, Tile};
use crate::device::math::{self, Number, Real};
use crate::device::simd::vectorized;
use crate::device::{parallel, scratch, threads};
use crate::tensor::host::{round_bf16, widen_bf16};
use crate::{DType, Tensor};

/// With at most this many rows, each task packs its own B.
const FEW_ROWS: usize = 512;
/// The most rows and columns in a block when each task packs its own B.
const OWN_BLOCK: [usize; 2] = [6 * tile::ROWS, 8 * STRIP];
/// The most rows and columns in a block when the tasks share a packed B.
const SHARED_BLOCK: [usize; 2] = [4 * tile::ROWS, 8 * STRIP];
/// The number of words of B that fit in a core's cache beside a block.
const CACHED: usize = 1 << 16;
/// The number of elements in a slab of packed B. If k is so long that such a slab would be very
/// narrow, it is one block wide instead.
const SLAB: usize = 1 << 21;

/// The rows and columns of the output that one task computes.
struct Block {
    rows: Range<usize>,
    columns: Range<usize>,
}

/// The product of matrix `i` of each stack.
struct MatrixProduct<'a, C> {
    gemm: &'a Gemm<'a>,
    out: &'a Tensor,
    i: usize,
    a: Unpacked<'a>,
    b: Unpacked<'a>,
    tile: Tile<C>,
}

pub(super) fn multiply<C: Real>(gemm: &Gemm, out: &Tensor) {
    with_tile(gemm, out, Tile::<C>::for_factors(gemm.a.dtype()));
}

/// Runs a grouped matmul, whose groups end at `ends`. If they divide k, `out` has a matrix for each
/// group. Otherwise they divide m, and `gemm.b` has a matrix for each.
pub(super) fn multiply_groups<C: Real>(gemm: &Gemm, ends: &Tensor, divides_k: bool, out: &Tensor) {
    let ends = ends.host().slice::<i64>(0, ends.len());
    let multiply_group = |group: usize| {
        let start = group.checked_sub(1).map_or(0, |before| ends[before] as usize);
        let len = ends[group] as usize - start;
        let own_matrix = |x: &Tensor| x.view(x.layout.narrow(0, group, 1));
        let own_range = |x: &Tensor, axis| x.view(x.layout.narrow(axis, start, len));
        let own_result = |x: &Tensor| if divides_k { own_matrix(x) } else { own_range(x, 1) };
        let a = &own_range(gemm.a, if divides_k { 2 } else { 1 });
        let b = &if divides_k { own_range(gemm.b, 1) } else { own_matrix(gemm.b) };
        let addend = gemm.epilogue.tensor().map(own_result);
        let gemm = &Gemm { a, b, epilogue: Epilogue::add(addend.as_ref()), ..*gemm };
        let out = &own_result(out);
        if len > 0 {
            return multiply::<C>(gemm, out);
        }
        // The sums of an empty group are zero.
        let rows = 0..out.shape()[1];
        for strip in pieces(0..out.shape()[2], STRIP) {
            finish(gemm, out, 0, rows.clone(), strip, &mut vec![C::zero(); rows.len() * STRIP]);
        }
    };
    // A thread takes whole groups, unless one of them has so many rows that the others would wait.
    let starts = [0].iter().chain(ends);
    let largest = ends.iter().zip(starts).map(|(end, start)| end - start).max();
    if largest.map(|rows| rows * 4 * threads() as i64) <= ends.last().copied() {
        parallel(ends.len(), multiply_group);
    } else {
        (0..ends.len()).for_each(multiply_group);
    }
}

fn with_tile<C: Real>(gemm: &Gemm, out: &Tensor, tile: Tile<C>) {
    let &[batch, m, n] = out.shape() else { unreachable!("a stack of matrices") };
    let word = match (tile.pairs, gemm.tf32) {
        (true, _) => Word::Pair,
        (_, true) => Word::Tf32,
        _ => Word::Element,
    };
    let columns_of_b = &gemm.b.view(gemm.b.layout.permute(&[0, 2, 1]));
    // With several matrices, each thread takes whole ones, and the inner `parallel` loops run on
    // that thread.
    parallel(batch, |i| {
        let a = Unpacked::new(gemm.a, i, word);
        let b = Unpacked::new(columns_of_b, i, word);
        let matrix = MatrixProduct { gemm, out, i, a, b, tile };
        let k = a.words();
        if m <= FEW_ROWS {
            return matrix.each_block(OWN_BLOCK, 0..n, None);
        }
        // If k is a single run, no partial sums are kept for a later run, so a block may be wide.
        let block = [SHARED_BLOCK[0], SHARED_BLOCK[1] * if k <= DEPTH { 8 } else { 1 }];
        for slab in pieces(0..n, (SLAB / k / block[1]).max(1) * block[1]) {
            scratch([slab.len().next_multiple_of(STRIP) * k], |[packed]: [&mut [C]; 1]| {
                let strips =
                    Mutex::new(pieces(slab.clone(), STRIP).zip(packed.chunks_mut(STRIP * k)));
                parallel(slab.len().div_ceil(STRIP), |_| {
                    let (columns, into) = strips.lock().next().expect("one per task");
                    b.pack_right(columns, 0..k, tile.columns, into);
                });
                matrix.each_block(block, slab, Some(packed));
            });
        }
    });
}

impl<C: Real> MatrixProduct<'_, C> {
    /// Cuts these columns of the output into even blocks, and computes each. The blocks are no
    /// larger than `largest`, and there are enough of them for the threads.
    fn each_block(&self, largest: [usize; 2], columns: Range<usize>, packed: Option<&[C]>) {
        let m = self.out.shape()[1];
        let n = columns.len();
        let mut down = m.div_ceil(largest[0]);
        let mut across = n.div_ceil(largest[1]);
        let shape = |down, across| {
            [
                m.div_ceil(down).next_multiple_of(self.tile.rows),
                n.div_ceil(across).next_multiple_of(STRIP),
            ]
        };
        let workers = if self.out.shape()[0] > 1 { 1 } else { threads() };
        let tasks = |[height, width]: [usize; 2]| m.div_ceil(height) * n.div_ceil(width);
        while tasks(shape(down, across)) < 8 * workers
            && !tasks(shape(down, across)).is_multiple_of(workers)
        {
            // Narrow blocks pack A more often, and short blocks read B more often.
            match shape(down, across) {
                [height, width] if width > STRIP && width >= height => across += 1,
                [height, _] if height > tile::ROWS => down += 1,
                [_, width] if width > STRIP => across += 1,
                _ => break,
            }
        }
        let [height, width] = shape(down, across);
        let down = m.div_ceil(height);
        let across = n.div_ceil(width);
        // If B fits in a thread's cache, the thread gets whole rows, as it does in the kernels
        // before and after this one.
        let by_rows = packed.is_some() && n * self.a.words() <= CACHED;
        let block_of = |task: usize| {
            let (row, column) =
                if by_rows { (task / across, task % across) } else { (task % down, task / down) };
            let top = row * height;
            let left = columns.start + column * width;
            Block { rows: top..m.min(top + height), columns: left..columns.end.min(left + width) }
        };
        let panels = packed.map(|packed| (columns.start, packed));
        parallel(down * across, |task| self.compute(block_of(task), block_of(task + 1), panels));
    }

    /// Computes `block`. `next` is the block that this thread is likely to take next. If B is
    /// packed already, `panels` has the first packed column and the panels from there on.
    fn compute(&self, block: Block, next: Block, panels: Option<(usize, &[C])>) {
        let Block { rows, columns } = block;
        let Self { a, b, tile, .. } = self;
        let k = a.words();
        let width = tile.columns;
        let height = rows.len().next_multiple_of(tile.rows);
        // The accumulators are stored strip by strip. With a single run, each strip is finished
        // before the next, so they all use the same memory.
        let strips = columns.len().div_ceil(STRIP);
        let per_strip = height * STRIP;
        let lengths =
            [height * PACKED_ROW, STRIP * DEPTH, per_strip * if k > DEPTH { strips } else { 1 }];
        scratch(lengths, |[packed_a, packed_b, sums]: [&mut [C]; 3]| {
            for run in pieces(0..k, DEPTH) {
                let left = a.pack_left(tile, rows.clone(), run.clone(), packed_a);
                let (next_rows, next_columns, next_run) = match run.end {
                    end if end < k => (&rows, &columns, end..k.min(end + DEPTH)),
                    _ => (&next.rows, &next.columns, 0..k.min(DEPTH)),
                };
                for (number, strip) in pieces(columns.clone(), STRIP).enumerate() {
                    let right = match panels {
                        Some((left, all)) => OperandB {
                            data: &all[(strip.start - left) * k + run.start * width..],
                            panel: k * width,
                            row: width,
                        },
                        None => {
                            b.pack_right(strip.clone(), run.clone(), width, packed_b);
                            OperandB { data: packed_b, panel: run.len() * width, row: width }
                        }
                    };
                    let (start, later) = if strip.end < columns.end {
                        (strip.end, &run)
                    } else {
                        (next_columns.start, &next_run)
                    };
                    let of_b = match panels {
                        None => b.region(&(start..start + STRIP), later),
                        // Each tile prefetches the panel to its right, which leaves only the first
                        // panel of a run to be prefetched here.
                        Some((left, all)) => {
                            let at = start.saturating_sub(left) * k + later.start * width;
                            let start = all.as_ptr().wrapping_add(at).addr();
                            let len = later.len() * width * size_of::<C>();
                            Region { start, stride: 0, rows: (number + 1) / strips, len }
                        }
                    };
                    let ends = [Some(self.out), self.gemm.epilogue.tensor()]
                        .into_iter()
                        .flatten()
                        .filter(|_| run.end == k);
                    let ends =
                        ends.map(|x| Unpacked::new(x, self.i, Word::Element).region(&rows, &strip));
                    let of_a = a.region(next_rows, &next_run).part(number, strips);
                    let steps = height / tile.rows * strip.len().div_ceil(width);
                    let mut prefetcher =
                        Prefetcher::new([of_a, of_b].into_iter().chain(ends), steps);

                    let sums = &mut sums[if k > DEPTH { number * per_strip } else { 0 }..];
                    let shape = [rows.len(), strip.len(), run.len()];
                    let c = Output { data: sums, row: STRIP };
                    tile.product_with_prefetch(shape, left, right, c, run.start > 0, || {
                        prefetcher.step()
                    });
                    if run.end == k {
                        finish(self.gemm, self.out, self.i, rows.clone(), strip, sums);
                    }
                }
            }
        });
    }
}

/// Applies the bias and the epilogue to a strip's accumulators, and stores them in matrix `i`.
pub(super) fn finish<C: Real>(
    gemm: &Gemm,
    out: &Tensor,
    i: usize,
    rows: Range<usize>,
    strip: Range<usize>,
    sums: &mut [C],
) {
    let len = strip.len();
    let bias = gemm.bias.map_or(&[][..], |bias| bias.host().slice::<C>(strip.start, len));
    // A thin product, such as an adapter's, spends most of its time here, so BF16 is converted in line.
    let is_plain = matches!(gemm.epilogue, Epilogue::Store | Epilogue::Add(_));
    let is_plain_bf16 = is_plain
        && gemm.epilogue.tensor().into_iter().chain([out]).all(|x| x.dtype() == DType::BF16);
    let [(out, out_start, out_stride), (other, other_start, other_stride)] =
        [out, gemm.epilogue.tensor().unwrap_or(out)]
            .map(|x| (x.host(), i * x.strides()[0] + strip.start, x.strides()[1]));
    let mut buffers = [[C::zero(); STRIP]; 2];
    let [first, second] = buffers.each_mut().map(|buffer| &mut buffer[..len]);
    vectorized(
        #[inline(always)]
        || {
            for (row, sums) in rows.zip(sums.chunks_mut(STRIP)) {
                let sums = &mut sums[..len];
                let at = other_start + row * other_stride;
                math::add(sums, bias);
                if is_plain_bf16 {
                    if let Epilogue::Add(_) = gemm.epilogue {
                        let terms = other.slice::<bf16>(at, len);
                        sums.iter_mut().zip(terms).for_each(|(x, &y)| *x += C::of(widen_bf16(y)));
                    }
                    // SAFETY: each task has its own block of the output.
                    let values =
                        unsafe { out.slice_mut::<bf16>(out_start + row * out_stride, len) };
                    values.iter_mut().zip(sums).for_each(|(x, y)| *x = round_bf16(f32::of(*y)));
                    continue;
                }
                match gemm.epilogue {
                    Epilogue::Add(_) => math::add(sums, other.view(at, second)),
                    Epilogue::Multiply(_) => {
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
                        |values| match gemm.epilogue {
                            Epilogue::Activate(kind, _) => other.fill(at, second, |derivatives| {
                                kind.with_derivative(sums, values, derivatives)
                            }),
                            _ => math::copy(sums, values),
                        },
                    );
                }
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::super::layout::operand;
    use super::*;
    use crate::{DType, Device};

    /// The emulated tile lets every processor test the packing for the BF16 dot instruction.
    #[test]
    fn pairs_give_the_sums_of_single_elements() -> crate::Result<()> {
        // The values are small integers, whose sums are exact in any order.
        let integers = |shape: [usize; 2], transposed| {
            let x = (Tensor::randn(&[1, shape[0], shape[1]], Device::Cpu)? * 4)?;
            let x = x.to_dtype(DType::I32)?.to_dtype(DType::BF16)?;
            operand(&if transposed { x.t()?.contiguous()?.t()? } else { x })
        };
        for [m, k, n] in [[1, 1, 1], [9, 7, 35], [30, 1030, 70], [401, 515, 67]] {
            for order in 0..4 {
                let a = integers([m, k], order < 2)?;
                let b = integers([k, n], order % 2 == 0)?;
                let out = Tensor::empty(&[1, m, n], DType::F32, Device::Cpu)?;
                with_tile(&Gemm::new(&a, &b), &out, Tile::emulated_pairs());
                let exact = a.to_dtype(DType::F64)?.matmul(&b.to_dtype(DType::F64)?)?;
                assert_eq!(out.to_vec::<f64>()?, exact.to_vec::<f64>()?, "{m}, {k}, {n}, {order}");
            }
        }
        Ok(())
    }
}
