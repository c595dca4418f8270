//! The CPU matmul.
//!
//! A thread packs a part of B that fills half of its L2 cache, and multiplies one band of A's rows
//! after another by it, in the order of `schedule.rs`. Meanwhile it prefetches the next band, the
//! place of this band's result, and a share of the next part of B.
//!
//! Every element sums the same runs of k in the same order, however the work is dealt to threads.

use super::epilogue::{finish, mirror};
use super::gemm::{Epilogue, Gemm};
use super::microkernel::{DEPTH, OperandB, Output, PACKED_ROW, Product};
use super::pack::{Unpacked, Word, pieces};
use super::schedule::{BAND, Schedule, Step};
use super::tile::Tile;
use crate::Tensor;
use crate::device::math::Real;
use crate::device::{parallel, parallel_shares, scratch, threads};

/// A product, with all that its threads share.
struct Matmul<'a, C> {
    gemm: &'a Gemm<'a>,
    /// The transpose of B, whose lines run along k as those of A do.
    columns_of_b: &'a Tensor,
    out: &'a Tensor,
    word: Word,
    tile: Tile<C>,
    schedule: Schedule,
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
        if len > 0 && a.shape()[2] > 0 {
            return multiply::<C>(gemm, out);
        }
        // Sums without terms are zero.
        let &[_, m, n] = out.shape() else { unreachable!("a stack of matrices") };
        let mut zeros = vec![C::zero(); m * n];
        finish(gemm, out, 0, 0..m, 0..n, Output { data: &mut zeros, row: n.max(1) });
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
    let k = Unpacked::new(gemm.a, 0, word).words();
    let schedule = Schedule::new([batch, m, n, k], threads());
    let matmul = Matmul { gemm, columns_of_b, out, word, tile, schedule };
    let per_task = schedule.steps_per_task();
    parallel_shares(schedule.tasks(), |tasks| {
        matmul.run(tasks.flat_map(|task| task * per_task..(task + 1) * per_task));
    });
}

impl<C: Real> Matmul<'_, C> {
    fn a(&self, step: &Step) -> Unpacked<'_> {
        Unpacked::new(self.gemm.a, step.matrix, self.word)
    }

    fn b(&self, step: &Step) -> Unpacked<'_> {
        Unpacked::new(self.columns_of_b, step.matrix, self.word)
    }

    /// Takes the steps with these indices, on this thread.
    fn run(&self, steps: impl Iterator<Item = usize>) {
        let Self { gemm, out, tile, schedule, .. } = self;
        let Schedule { bands, width, depth, .. } = *schedule;
        // The extra row puts the panels in different cache sets.
        let panel = (depth + 1) * tile.columns;
        // A band's sums are kept only if a later slice adds to them.
        let kept = if schedule.steps_per_task() > 1 { bands } else { 1 };
        let lengths = [BAND * PACKED_ROW, width / tile.columns * panel, kept * BAND * width];
        let mut lines = [0; 2].map(|_| Vec::with_capacity(4096));
        scratch(lengths, |[packed_a, packed_b, sums]: [&mut [C]; 3]| {
            let mut packed = None;
            for index in steps {
                let step = &schedule.step(index);
                let Step { matrix, rows, columns, slice, .. } = step;
                // Of a symmetric result, a band computes what lies from its square of the diagonal on.
                let first = columns.start.max(if gemm.is_symmetric { rows.start } else { 0 });
                if rows.is_empty() || first >= columns.end {
                    continue;
                }
                if packed.replace(step.part_of_b()) != Some(step.part_of_b()) {
                    self.b(step).pack_right(
                        columns.clone(),
                        slice.clone(),
                        tile.columns,
                        panel,
                        packed_b,
                    );
                }
                let sums = &mut sums[step.band % kept * BAND * width..];
                self.list_prefetches(index, step, sums, &mut lines);

                let skipped_panels = (first - columns.start) / tile.columns;
                let skipped = skipped_panels * tile.columns;
                let runs = slice.len().div_ceil(DEPTH);
                for (number, run) in pieces(slice.clone(), DEPTH).enumerate() {
                    let data = &packed_b[skipped_panels * panel + number * DEPTH * tile.columns..];
                    let share =
                        |len: usize| len * number / runs..(len * (number + 1)).div_ceil(runs);
                    tile.run(Product {
                        shape: [rows.len(), columns.len() - skipped, run.len()],
                        a: self.a(step).pack_left(tile, rows.clone(), run.clone(), packed_a),
                        b: OperandB { data, panel, row: tile.columns },
                        c: Output { data: &mut sums[skipped..], row: width },
                        accumulate: run.start > 0,
                        prefetch: Some(lines.each_ref().map(|lines| &lines[share(lines.len())])),
                    });
                }
                if !step.is_last {
                    continue;
                }
                let own = Output { data: &mut sums[first - columns.start..], row: width };
                finish(gemm, out, *matrix, rows.clone(), first..columns.end, own);
                let beyond = first.max(rows.end)..columns.end;
                if gemm.is_symmetric && !beyond.is_empty() {
                    let data = &mut sums[beyond.start - columns.start..];
                    mirror(out, *matrix, rows.clone(), beyond, Output { data, row: width });
                }
            }
        });
    }

    /// Lists the cache lines that `step` is to prefetch for reading and for writing. Each list begins
    /// with the step's `sums`, so that it is never empty.
    fn list_prefetches(&self, index: usize, step: &Step, sums: &[C], lines: &mut [Vec<usize>; 2]) {
        for list in lines.iter_mut() {
            list.clear();
            list.push(sums.as_ptr().addr());
        }
        let [inputs, outputs] = lines;
        let next = &self.schedule.step(index + 1);
        self.a(next).region(&next.rows, &next.slice).list(inputs);
        if step.is_last {
            let region =
                |x| Unpacked::new(x, step.matrix, Word::Element).region(&step.rows, &step.columns);
            region(self.out).list(outputs);
            match self.gemm.epilogue {
                Epilogue::Store => {}
                Epilogue::Add(x) | Epilogue::Multiply(x) => region(x).list(inputs),
                Epilogue::Activate(_, x) => region(x).list(outputs),
            }
        }
        let bands = self.schedule.bands;
        let later = &self.schedule.step(index + bands);
        if later.part_of_b() != step.part_of_b() {
            self.b(later).region(&later.columns, &later.slice).part(step.band, bands).list(inputs);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::layout::operand;
    use super::*;
    use crate::device::math;
    use crate::{DType, Device, Result};

    /// Makes an operand of small integers, whose sums are exact in any order.
    fn integers(shape: [usize; 3], dtype: DType, is_transposed: bool) -> Result<Tensor> {
        let x = (Tensor::randn(&shape, Device::Cpu)? * 4)?;
        let x = x.to_dtype(DType::I32)?.to_dtype(dtype)?;
        operand(&if is_transposed { x.t()?.contiguous()?.t()? } else { x })
    }

    fn assert_exact(gemm: Gemm, tile: Tile<f32>) -> Result<()> {
        let [batch, m, k] = gemm.a.dims()?;
        let n = gemm.b.shape()[2];
        let out = Tensor::full(f64::NAN, &[batch, m, n], DType::F32, Device::Cpu)?;
        with_tile(&gemm, &out, tile);
        let a = gemm.a.to_vec::<f32>()?;
        let columns = gemm.b.t()?.to_vec::<f32>()?;
        for (i, &sum) in out.to_vec::<f32>()?.iter().enumerate() {
            let row = &a[i / n * k..][..k];
            let column = &columns[(i / (m * n) * n + i % n) * k..][..k];
            assert_eq!(sum, math::dot(row, column), "element {i} of {batch}, {m}, {n}, {k}");
        }
        Ok(())
    }

    /// The emulated tile lets every processor test the packing for the BF16 dot instruction.
    #[test]
    fn every_layout_and_word_gives_the_exact_sums() -> Result<()> {
        let tile = Tile::for_factors(DType::F32);
        let words = [
            (DType::F32, tile),
            (DType::F16, tile),
            (DType::BF16, tile),
            (DType::BF16, Tile::emulated_pairs()),
        ];
        for [m, k, n] in [[1, 1, 1], [9, 7, 35], [30, 1030, 70], [100, 515, 67], [26, 300, 530]] {
            for (dtype, tile) in words {
                for order in 0..4 {
                    let a = integers([2, m, k], dtype, order < 2)?;
                    let b = integers([2, k, n], dtype, order % 2 == 0)?;
                    assert_exact(Gemm::new(&a, &b), tile)?;
                }
            }
        }
        Ok(())
    }

    #[test]
    fn the_mirrored_half_of_a_gram_matrix_is_exact() -> Result<()> {
        for [side, k] in [[1, 3], [24, 5], [25, 40], [128, 128], [290, 600], [530, 8]] {
            let x = integers([2, side, k], DType::F32, side % 2 == 0)?;
            let transposed = x.t()?;
            let gemm = Gemm { is_symmetric: true, ..Gemm::new(&x, &transposed) };
            assert_exact(gemm, Tile::for_factors(DType::F32))?;
        }
        Ok(())
    }
}
