//! The CPU kernels of unfolding and pooling. A plane is one channel of one image.

use std::array::from_fn;
use std::hint::select_unpredictable;

use super::Geometry;
use crate::Tensor;
use crate::device::math::{Real, is_nan};
use crate::device::simd::vectorized;
use crate::device::{parallel_ranges, scratch};

impl Geometry {
    /// The width of a plane with its padding.
    fn padded_width(&self) -> usize {
        self.image[1] + 2 * self.padding[1]
    }

    /// The index at which row `y` of the image starts in a padded plane.
    fn row(&self, y: usize) -> usize {
        (y + self.padding[0]) * self.padded_width() + self.padding[1]
    }

    /// Calls `task` for each plane, with the plane's index, a buffer for the plane with its
    /// padding, and a buffer for one value of each of its windows.
    fn each_plane<C: Real>(&self, task: impl Fn(usize, &mut [C], &mut [C]) + Sync) {
        let padded = (self.image[0] + 2 * self.padding[0]) * self.padded_width();
        let windows = self.out[0] * self.out[1];
        let size = windows * self.size[0] * self.size[1];
        parallel_ranges(self.batch * self.channels, size, |planes| {
            scratch([padded, windows], |[padded, values]| {
                planes.for_each(|plane| task(plane, padded, values))
            });
        });
    }

    /// Reads a plane of `x`, and fills its padding with `outside`.
    fn load<C: Real>(&self, x: &Tensor, plane: usize, outside: C, padded: &mut [C]) {
        let [height, width] = self.image;
        if self.padding == [0, 0] {
            return x.host().read(plane * height * width, padded);
        }
        padded.fill(outside);
        let into = &mut padded[self.row(0)..];
        x.host().read_rows(plane * height * width, width, self.image, into, self.padded_width());
    }

    /// Yields two indices for each tap, which is one position within the window: where the tap's
    /// values for `plane` start in the columns, and where the first of them lies in the padded
    /// plane.
    fn tap_starts(&self, plane: usize) -> impl Iterator<Item = (usize, usize)> {
        let image = plane / self.channels;
        let channel = plane % self.channels;
        let taps = self.taps();
        (0..taps).map(move |tap| {
            let start = ((channel * taps + tap) * self.batch + image) * self.out[0] * self.out[1];
            let y = tap / self.size[1] * self.dilation[0];
            (start, y * self.padded_width() + tap % self.size[1] * self.dilation[1])
        })
    }
}

pub(super) fn unfold<C: Real>(g: &Geometry, x: &Tensor, columns: &Tensor) {
    let [down, across] = g.stride;
    g.each_plane::<C>(|plane, padded, values| {
        g.load(x, plane, C::zero(), padded);
        for (start, first) in g.tap_starts(plane) {
            for (into, from) in
                values.chunks_mut(g.out[1]).zip(padded[first..].chunks(down * g.padded_width()))
            {
                match across {
                    1 => into.copy_from_slice(&from[..into.len()]),
                    _ => {
                        into.iter_mut().zip(from.iter().step_by(across)).for_each(|(y, &x)| *y = x)
                    }
                }
            }
            // SAFETY: each task has its own planes.
            unsafe { columns.host().write(start, values) };
        }
    });
}

pub(super) fn fold<C: Real>(g: &Geometry, columns: &Tensor, x: &Tensor) {
    let [height, width] = g.image;
    let [down, across] = g.stride;
    g.each_plane::<C>(|plane, padded, values| {
        padded.fill(C::zero());
        for (start, first) in g.tap_starts(plane) {
            let rows = columns.host().view(start, values).chunks(g.out[1]);
            for (from, sums) in rows.zip(padded[first..].chunks_mut(down * g.padded_width())) {
                match across {
                    1 => sums.iter_mut().zip(from).for_each(|(sum, &x)| *sum += x),
                    _ => sums.iter_mut().step_by(across).zip(from).for_each(|(sum, &x)| *sum += x),
                }
            }
        }
        let sums = &padded[g.row(0)..];
        // SAFETY: each task has its own planes.
        unsafe {
            x.host().write_rows(plane * height * width, width, g.image, sums, g.padded_width())
        };
    });
}

/// The top left corner of a pooling window.
#[derive(Clone, Copy)]
struct Corner {
    /// The corner's index in the padded plane.
    in_padded: usize,
    /// The corner's index in the image, which is negative if the corner lies in the top padding.
    in_image: i32,
    /// The index in the image of the window's first pixel that is not padding.
    first_pixel: i32,
}

pub(super) fn max_pool<C: Real>(g: &Geometry, x: &Tensor, out: &Tensor, indices: &Tensor) {
    let width = g.image[1] as i32;
    let Geometry { stride, padding, .. } = *g;
    let corner = |window: usize| {
        let y = window / g.out[1] * stride[0];
        let x = window % g.out[1] * stride[1];
        let top = y as i32 - padding[0] as i32;
        let left = x as i32 - padding[1] as i32;
        Corner {
            in_padded: y * g.padded_width() + x,
            in_image: top * width + left,
            first_pixel: top.max(0) * width + left.max(0),
        }
    };
    let count = g.out[0] * g.out[1];
    let eights: Vec<[_; 8]> =
        (0..count).step_by(8).map(|i| from_fn(|j| corner((i + j).min(count - 1)))).collect();
    g.each_plane::<C>(|plane, padded, values| {
        g.load(x, plane, C::neg_infinity(), padded);
        // SAFETY: each task has its own planes.
        let indices = unsafe { indices.host().slice_mut::<i32>(plane * count, count) };
        vectorized(
            #[inline(always)]
            || {
                for ((corners, values), indices) in
                    eights.iter().zip(values.chunks_mut(8)).zip(indices.chunks_mut(8))
                {
                    let mut best = [C::neg_infinity(); 8];
                    let mut index = corners.map(|corner| corner.first_pixel);
                    for y in 0..g.size[0] {
                        for x in 0..g.size[1] {
                            let tap = &padded[y * g.padded_width() + x..];
                            let shift = y as i32 * width + x as i32;
                            let seen: [C; 8] = from_fn(|i| tap[corners[i].in_padded]);
                            let wins: [bool; 8] = from_fn(|i| {
                                !is_nan(best[i]) & (is_nan(seen[i]) | (seen[i] > best[i]))
                            });
                            best = from_fn(|i| select_unpredictable(wins[i], seen[i], best[i]));
                            index = from_fn(|i| {
                                select_unpredictable(wins[i], corners[i].in_image + shift, index[i])
                            });
                        }
                    }
                    values.iter_mut().zip(best).for_each(|(value, best)| *value = best);
                    indices.iter_mut().zip(index).for_each(|(to, index)| *to = index);
                }
            },
        );
        // SAFETY: each task has its own planes.
        unsafe { out.host().write(plane * count, values) };
    });
}

pub(super) fn max_pool_grad<C: Real>(g: &Geometry, grad: &Tensor, indices: &Tensor, dx: &Tensor) {
    g.each_plane::<C>(|plane, sums, buffer| {
        let sums = &mut sums[..g.image[0] * g.image[1]];
        let at = plane * buffer.len();
        sums.fill(C::zero());
        let indices = indices.host().slice::<i32>(at, buffer.len());
        for (&index, &term) in indices.iter().zip(grad.host().view(at, buffer)) {
            sums[index as usize] += term;
        }
        // SAFETY: each task has its own planes.
        unsafe { dx.host().write(plane * sums.len(), sums) };
    });
}
