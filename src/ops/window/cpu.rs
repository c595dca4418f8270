use super::Geometry;
use crate::Tensor;
use crate::device::math::Real;
use crate::device::{parallel_ranges, scratch};

impl Geometry {
    /// The width of a plane with its padding.
    fn padded_width(&self) -> usize {
        self.image[1] + 2 * self.window.padding[1]
    }

    /// Where a row of the image starts in a padded plane.
    fn row(&self, y: usize) -> usize {
        (y + self.window.padding[0]) * self.padded_width() + self.window.padding[1]
    }

    /// Calls `task` for each plane, which is one channel of one image, with its number, room for it
    /// with its padding, and room for one value of each of its windows.
    fn each_plane<C: Real>(&self, task: impl Fn(usize, &mut [C], &mut [C]) + Sync) {
        let padded = (self.image[0] + 2 * self.window.padding[0]) * self.padded_width();
        let windows = self.out[0] * self.out[1];
        parallel_ranges(
            self.batch * self.channels,
            windows * self.size[0] * self.size[1],
            |planes| {
                scratch([padded, windows], |[padded, values]| {
                    planes.for_each(|plane| task(plane, padded, values))
                });
            },
        );
    }

    /// For each place in the window: where its values for a plane start in the columns, and where
    /// the first of them lies in the padded plane.
    fn taps(&self, plane: usize) -> impl Iterator<Item = (usize, usize)> {
        let (image, channel, taps) =
            (plane / self.channels, plane % self.channels, self.size[0] * self.size[1]);
        (0..taps).map(move |tap| {
            let start = ((channel * taps + tap) * self.batch + image) * self.out[0] * self.out[1];
            (start, tap / self.size[1] * self.padded_width() + tap % self.size[1])
        })
    }
}

pub(super) fn unfold<C: Real>(g: &Geometry, x: &Tensor, outside: f64, columns: &Tensor) {
    let ([height, width], [down, across]) = (g.image, g.window.stride);
    g.each_plane::<C>(|plane, padded, values| {
        padded.fill(C::of(outside));
        for y in 0..height {
            x.host().read((plane * height + y) * width, &mut padded[g.row(y)..][..width]);
        }
        for (start, first) in g.taps(plane) {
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
    let ([height, width], [down, across]) = (g.image, g.window.stride);
    g.each_plane::<C>(|plane, padded, values| {
        padded.fill(C::zero());
        for (start, first) in g.taps(plane) {
            let rows = columns.host().view(start, values).chunks(g.out[1]);
            for (from, sums) in rows.zip(padded[first..].chunks_mut(down * g.padded_width())) {
                match across {
                    1 => sums.iter_mut().zip(from).for_each(|(sum, &x)| *sum += x),
                    _ => sums.iter_mut().step_by(across).zip(from).for_each(|(sum, &x)| *sum += x),
                }
            }
        }
        for y in 0..height {
            // SAFETY: each task has its own planes.
            unsafe { x.host().write((plane * height + y) * width, &padded[g.row(y)..][..width]) };
        }
    });
}
