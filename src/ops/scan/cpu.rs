//! The CPU kernel of running sums and products.

use super::Combine;
use crate::Tensor;
use crate::device::math::Number;
use crate::device::{parallel_ranges, scratch};

/// Scans each row of the contiguous matrix `x`. Floats accumulate in F64, since a long row is one
/// chain of roundings.
pub(super) fn scan(combine: Combine, x: &Tensor, out: &Tensor) {
    match (combine, x.dtype().is_float()) {
        (Combine::Sum, true) => scan_with(x, out, |a: f64, b| a + b),
        (Combine::Product, true) => scan_with(x, out, |a: f64, b| a * b),
        (Combine::Sum, false) => scan_with(x, out, i64::wrapping_add),
        (Combine::Product, false) => scan_with(x, out, i64::wrapping_mul),
    }
}

fn scan_with<C: Number>(x: &Tensor, out: &Tensor, combine: impl Fn(C, C) -> C + Sync) {
    let width = x.shape()[1];
    parallel_ranges(x.shape()[0], width, |rows| {
        scratch([rows.len() * width], |[values]: [&mut [C]; 1]| {
            x.host().read(rows.start * width, values);
            for row in values.chunks_mut(width) {
                let mut running = row[0];
                for value in &mut row[1..] {
                    running = combine(running, *value);
                    *value = running;
                }
            }
            // SAFETY: each task has its own rows of the output.
            unsafe { out.host().write(rows.start * width, values) };
        });
    });
}
