//! The product of two FP8 matrices on the CPU, with the short accumulator of a GPU's tensor cores.
//!
//! Tensor cores sum a run of products and the accumulator in one step. They align all those terms
//! to the largest exponent, and cut each toward zero to 13 fraction bits. The exact sum of the cut
//! terms is then cut to 13 fraction bits too. A run is 32 products on an H100, and 16 on Ada.

use super::super::epilogue::finish;
use super::super::gemm::{Fp8Factors, Gemm};
use super::super::microkernel::Output;
use super::{BLOCK, Fp8, magnitudes};
use crate::device::simd::vectorized;
use crate::device::{parallel, scratch};
use crate::{Accumulator, Group, Tensor};

const FRACTION_BITS: u32 = 13;
/// The bits of an FP32 number that hold its exponent.
const EXPONENT: u32 = 0x7f80_0000;
/// No product has so low a power as this, 2⁻⁶⁴, which stands for that of a run of zeros.
const FLOOR: f32 = f32::from_bits(63 << 23);
/// The number of rows in one task.
const ROWS: usize = 32;
/// The number of columns in one task, which make a strip.
const STRIP: usize = 64;

/// One number for each column of a strip of the result.
type Strip = [f32; STRIP];

/// Lists the value of each code, with the power of two that its exponent stands for. A subnormal
/// value counts at the least exponent, and zero has none.
fn decoded(x: &Fp8) -> [[f32; 2]; 256] {
    let magnitudes = magnitudes(x.rounding.format);
    let least_normal = x.rounding.format.params().range()[1];
    std::array::from_fn(|code| {
        let magnitude = magnitudes[code % 128];
        let power = f32::from_bits(magnitude.max(least_normal).to_bits() & EXPONENT);
        [
            if code < 128 { magnitude } else { -magnitude },
            if magnitude == 0.0 { 0.0 } else { power },
        ]
    })
}

/// Adds one run of products to the short `sums`. `b` has a strip of values and a strip of powers for
/// each entry of `a`.
#[inline(always)]
fn add_run(sums: &mut Strip, a: impl Iterator<Item = [f32; 2]> + Clone, b: &[[Strip; 2]]) {
    let mut largest = sums.map(|sum| f32::from_bits(sum.to_bits() & EXPONENT).max(FLOOR));
    for ([_, power], [_, powers]) in a.clone().zip(b) {
        for (largest, other) in largest.iter_mut().zip(powers) {
            *largest = if power * other > *largest { power * other } else { *largest };
        }
    }
    let units = largest.map(|power| (1 << FRACTION_BITS) as f32 / power);
    // In these units the cut terms are whole numbers whose sum is below 2²¹, so it is exact.
    let mut cut: Strip = std::array::from_fn(|j| (sums[j] * units[j]).trunc() + 0.0);
    for ([value, _], [values, _]) in a.zip(b) {
        for j in 0..STRIP {
            cut[j] += (value * values[j] * units[j]).trunc();
        }
    }
    for j in 0..STRIP {
        sums[j] = f32::from_bits(cut[j].to_bits() & !0 << (23 - FRACTION_BITS)) / units[j];
    }
}

/// Computes the product with its epilogue, by the operations of `kernels/fp8.cuh`. Without promotion,
/// a short sum goes on for as long as the scales stay the same.
pub(in super::super) fn multiply(gemm: &Gemm, factors: Fp8Factors, out: &Tensor) {
    let Fp8Factors { a, b, accumulator, .. } = factors;
    let &[_, m, n] = out.shape() else { unreachable!("a stack of one matrix") };
    let k = a.codes.shape()[2];
    let (run, promoted) = match accumulator {
        Accumulator::H100 { promoted } => (32, promoted),
        Accumulator::Ada { promoted } => (16, promoted),
        Accumulator::Native => unreachable!("the CPU's own products are not in FP8"),
    };
    let [a_layout, b_layout] = [a, b].map(Fp8::layout);
    let has_blocks = a_layout.block_stride + b_layout.block_stride > 0;
    let span = if promoted || has_blocks { BLOCK } else { k };
    let scales_last = b.rounding.group() == Group::Row;
    let [a_table, b_table] = [a, b].map(decoded);
    let [a_codes, b_codes] = [a, b].map(|x| x.codes.host().slice::<u8>(0, x.codes.len()));
    let [a_scales, b_scales] = [a, b].map(|x| x.scales.host().slice::<f32>(0, x.scales.len()));
    let across = n.div_ceil(STRIP);
    parallel(m.div_ceil(ROWS) * across, |task| {
        let rows = task / across * ROWS..m.min((task / across + 1) * ROWS);
        let columns = task % across * STRIP..n.min((task % across + 1) * STRIP);
        // Lanes past the last column repeat it.
        let column = |j: usize| (columns.start + j).min(n - 1);
        let b_scale = |block| -> Strip {
            std::array::from_fn(|j| b_scales[b_layout.index(column(j), block)])
        };
        scratch([2 * k * STRIP, ROWS * STRIP], |[packed, totals]: [&mut [f32]; 2]| {
            let packed = packed.as_chunks_mut::<STRIP>().0.as_chunks_mut::<2>().0;
            for j in 0..STRIP {
                for (to, &code) in packed.iter_mut().zip(&b_codes[column(j) * k..]) {
                    [to[0][j], to[1][j]] = b_table[usize::from(code)];
                }
            }
            totals.fill(0.0);
            vectorized(
                #[inline(always)]
                || {
                    for (row, totals) in rows.clone().zip(totals.as_chunks_mut::<STRIP>().0) {
                        let spans = a_codes[row * k..][..k].chunks(span).zip(packed.chunks(span));
                        for (block, (codes, packed)) in spans.enumerate() {
                            let mut sums = [0.0; STRIP];
                            for (codes, packed) in codes.chunks(run).zip(packed.chunks(run)) {
                                let values = codes.iter().map(|&code| a_table[usize::from(code)]);
                                add_run(&mut sums, values, packed);
                            }
                            let of_row = a_scales[a_layout.index(row, block)];
                            let of_columns =
                                if scales_last { [1.0; STRIP] } else { b_scale(block) };
                            for j in 0..STRIP {
                                totals[j] = sums[j].mul_add(of_row * of_columns[j], totals[j]);
                            }
                        }
                        if scales_last {
                            totals.iter_mut().zip(b_scale(0)).for_each(|(x, scale)| *x *= scale);
                        }
                    }
                },
            );
            finish(
                gemm,
                out,
                0,
                rows.clone(),
                columns.clone(),
                Output { data: totals, row: STRIP },
            );
        });
    });
}
