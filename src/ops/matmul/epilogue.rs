//! The end of a CPU matmul, which applies the bias and the [`Epilogue`] and stores the result.

use std::ops::Range;

use super::gemm::{Epilogue, Gemm};
use super::microkernel::Output;
use super::vector::interleave;
use crate::Tensor;
use crate::device::math::{self, Real};
use crate::device::scratch;
use crate::device::simd::vectorized;

/// Turns `sums` into these rows and columns of matrix `i` of `out`.
pub(super) fn finish<C: Real>(
    gemm: &Gemm,
    out: &Tensor,
    i: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    sums: Output<C>,
) {
    let len = columns.len();
    let bias = gemm.bias.map_or(&[][..], |bias| bias.host().slice::<C>(columns.start, len));
    let [(out, out_start, out_stride), (other, other_start, other_stride)] =
        [out, gemm.epilogue.tensor().unwrap_or(out)]
            .map(|x| (x.host(), i * x.strides()[0] + columns.start, x.strides()[1]));
    scratch([len; 2], |[first, second]: [&mut [C]; 2]| {
        vectorized(
            #[inline(always)]
            || {
                for (row, sums) in rows.zip(sums.data.chunks_mut(sums.row)) {
                    let sums = &mut sums[..len];
                    let at = other_start + row * other_stride;
                    let out_at = out_start + row * out_stride;
                    math::add(sums, bias);
                    match gemm.epilogue {
                        Epilogue::Store => {}
                        Epilogue::Add(_) => math::add(sums, other.view(at, second)),
                        Epilogue::Multiply(_) => {
                            sums.iter_mut().zip(other.view(at, second)).for_each(|(x, &y)| *x *= y)
                        }
                        Epilogue::Activate(kind, _) => {
                            // SAFETY: each task has its own part of each output.
                            unsafe {
                                out.fill(out_at, first, |values| {
                                    other.fill(at, second, |derivatives| {
                                        kind.with_derivative(sums, values, derivatives)
                                    })
                                });
                            }
                            continue;
                        }
                    }
                    // SAFETY: each task has its own part of the output.
                    unsafe { out.write(out_at, sums) };
                }
            },
        );
    });
}

/// Stores the transpose of `sums`, which are these rows and columns of matrix `i` of a symmetric
/// `out`. The number of rows is a multiple of 4.
pub(super) fn mirror<C: Real>(
    out: &Tensor,
    i: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    sums: Output<C>,
) {
    let height = rows.len();
    scratch([columns.len() * height], |[transposed]: [&mut [C]; 1]| {
        for first in (0..height).step_by(4) {
            let line = |j| &sums.data[(first + j) * sums.row..][..columns.len()];
            interleave(std::array::from_fn(line), &mut transposed[first..], height);
        }
        let stride = out.strides()[1];
        let at = i * out.strides()[0] + columns.start * stride + rows.start;
        // SAFETY: no task computes these elements, and only this one has their mirror images.
        unsafe { out.host().write_rows(at, stride, [columns.len(), height], transposed, height) };
    });
}
