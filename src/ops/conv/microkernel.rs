//! The inner loops of the CPU's convolutions, which read the windows straight from a [`Band`].

use super::sweep::{Band, Sweep};
use crate::device::math::{self, Real};
use crate::device::simd::vectorized;
use crate::ops::matmul::microkernel::Gathered;
use crate::ops::matmul::tile::Tile;
use crate::ops::matmul::vector::interleave;

/// The number of pixels whose sums [`Microkernel::Direct`] keeps in registers. It may read this far
/// past the end of the bands.
pub(super) const LANES: usize = 32;

/// A way to multiply windows with a panel, which is the weights or gradients of a few outputs.
#[derive(Clone, Copy)]
pub(super) enum Microkernel<C> {
    /// The matmul's tile has vectors along the outputs, and broadcasts each pixel.
    Tile(Tile<C>),
    /// A group with few outputs, as in a depthwise convolution, would leave those vectors nearly
    /// empty. So a panel is one output, and the vectors run along the band, as if a window started
    /// at each of its pixels.
    Direct,
}

impl<C: Real> Microkernel<C> {
    /// Chooses by the shape alone, since the two sum in different orders.
    pub fn of(sweep: &Sweep) -> Self {
        if sweep.outputs as f64 * sweep.pixels_per_window() <= 7.0 {
            return Self::Direct;
        }
        Self::Tile(Tile::for_factors(C::DTYPE))
    }

    /// The number of outputs in a panel.
    pub fn width(&self) -> usize {
        if let Self::Tile(tile) = self { tile.columns } else { 1 }
    }

    /// The number of rows that are computed together.
    pub fn height(&self) -> usize {
        if let Self::Tile(tile) = self { tile.rows } else { 1 }
    }

    /// The number of sums that [`convolve`](Self::convolve) keeps for one panel.
    pub fn sums_of(&self, band: &Band) -> usize {
        match self {
            Self::Tile(tile) => band.corners.len().next_multiple_of(tile.rows) * tile.columns,
            Self::Direct => starts(band).next_multiple_of(LANES),
        }
    }

    /// Adds each window's products with a panel of weights to `sums`. The `windows` have a row for
    /// each corner, and a column for each tap.
    pub fn convolve(&self, windows: Gathered<C>, weights: &[C], sums: &mut [C]) {
        if let Self::Tile(tile) = self {
            return tile.add_gathered_product(windows, weights, sums);
        }
        vectorized(
            #[inline(always)]
            || {
                for (i, sums) in sums.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    let mut held = *sums;
                    for (offset, &weight) in windows.columns.iter().zip(weights) {
                        let pixels = &windows.data[i * LANES + offset..][..LANES];
                        math::add_times(&mut held, pixels, weight);
                    }
                    *sums = held;
                }
            },
        );
    }

    /// Arranges the `sums` of [`convolve`](Self::convolve) as a line for each output, `stride` apart,
    /// with an element for each window.
    pub fn windows_to_lines(&self, band: &Band, sums: &[C], lines: &mut [C], stride: usize) {
        match self {
            Self::Tile(_) => self.rows_to_lines(sums, lines, stride),
            Self::Direct => lines.iter_mut().zip(&band.corners).for_each(|(x, &at)| *x = sums[at]),
        }
    }

    /// Transposes `sums`, whose rows are a panel wide, to lines that are `stride` apart. The stride
    /// must leave room for a multiple of four rows.
    pub fn rows_to_lines(&self, sums: &[C], lines: &mut [C], stride: usize) {
        let width = self.width();
        if width == 1 {
            return lines[..sums.len()].copy_from_slice(sums);
        }
        for (i, four) in sums.chunks(4 * width).enumerate() {
            let row = |j: usize| &four[(j * width).min(four.len() - width)..][..width];
            interleave([row(0), row(1), row(2), row(3)], &mut lines[4 * i..], stride);
        }
    }

    /// The length of the panel that [`pack_lines`](Self::pack_lines) makes.
    pub fn panel_of(&self, band: &Band) -> usize {
        if let Self::Tile(tile) = self { band.corners.len() * tile.columns } else { starts(band) }
    }

    /// Makes a panel of gradients from a line for each output, with an element for each window.
    pub fn pack_lines(&self, band: &Band, lines: &[C], stride: usize, panel: &mut [C]) {
        let Self::Tile(tile) = self else {
            panel.fill(C::zero());
            return lines.iter().zip(&band.corners).for_each(|(&x, &at)| panel[at] = x);
        };
        for i in (0..tile.columns).step_by(4) {
            let line = |j: usize| &lines[(i + j) * stride..][..band.corners.len()];
            interleave([line(0), line(1), line(2), line(3)], &mut panel[i..], tile.columns);
        }
    }

    /// Adds each tap's products with a panel of gradients to its row of `sums`. The `taps` have a
    /// row for each tap, and a column for each corner.
    pub fn correlate(&self, taps: Gathered<C>, gradients: &[C], sums: &mut [C]) {
        if let Self::Tile(tile) = self {
            return tile.add_gathered_product(taps, gradients, sums);
        }
        vectorized(
            #[inline(always)]
            || {
                for (sum, &offset) in sums.iter_mut().zip(taps.rows) {
                    *sum += math::dot(gradients, &taps.data[offset..][..gradients.len()]);
                }
            },
        );
    }
}

/// The number of pixels from the band's first corner to its last.
fn starts(band: &Band) -> usize {
    band.corners[band.corners.len() - 1] + 1
}
