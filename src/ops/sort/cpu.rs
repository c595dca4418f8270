//! The CPU kernel of sorting.

use super::Direction;
use crate::Tensor;
use crate::device::math::Number;
use crate::device::{parallel_ranges, scratch};

/// Returns a word that is in the order of `x`. Both zeros are equal, and every NaN is greatest.
fn word<C: Number>(x: C) -> u64 {
    const SIGN: u64 = 1 << 63;
    if !C::DTYPE.is_float() {
        return i64::of(x) as u64 ^ SIGN;
    }
    match f64::of(x) {
        x if x.is_nan() => u64::MAX,
        x if x < 0.0 => !x.to_bits(),
        x => x.to_bits() | SIGN,
    }
}

/// Fills each row of `out` with the first of the indices that sort that row of `x`.
pub(super) fn order<C: Number>(x: &Tensor, direction: Direction, out: &Tensor) {
    let width = x.shape()[1];
    let count = out.shape()[1];
    let flip = if direction == Direction::Descending { u64::MAX } else { 0 };
    parallel_ranges(x.shape()[0], width, |rows| {
        // No two keys are equal, since each ends with its index. So any sort of them is stable.
        let mut keys = Vec::<u128>::with_capacity(width);
        scratch([width], |[buffer]: [&mut [C]; 1]| {
            for row in rows {
                let values = x.host().view(row * width, buffer).iter().zip(0..);
                keys.clear();
                keys.extend(values.map(|(&x, index)| u128::from(word(x) ^ flip) << 64 | index));
                if count < width {
                    keys.select_nth_unstable(count);
                }
                keys[..count].sort_unstable();
                // SAFETY: each task has its own rows of the output.
                let indices = unsafe { out.host().slice_mut::<i64>(row * count, count) };
                indices.iter_mut().zip(&keys).for_each(|(index, &key)| *index = key as i64);
            }
        });
    });
}
