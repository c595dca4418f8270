//! The left operand of a convolution, which is a matrix of windows that is never stored.

use bytemuck::{NoUninit, Pod, Zeroable};

use crate::device::{Gpu, Im2col, TensorMap, index};
use crate::{Result, Tensor};

/// A matrix with a row for each window of some images, and a column for each channel of each tap.
/// Each pair is `[vertical, horizontal]`.
///
/// A GPU reads it from the images' pixels, which are matrices of `[groups, pixels, channels]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Windows {
    pub batch: usize,
    pub image: [usize; 2],
    /// The number of channels in one group.
    pub channels: usize,
    /// The number of windows in an image.
    pub count: [usize; 2],
    /// The number of taps in a window.
    pub size: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    /// The top left pixel of the first window.
    pub first_corner: [isize; 2],
    /// Whether the taps run from the bottom right to the top left.
    pub is_flipped: bool,
    /// Whether the operand is the transpose of this matrix, and is given the pixels transposed.
    pub is_transposed: bool,
    /// If the rows of the result are scattered, these are the numbers of rows from one image to the
    /// next, from one window to that below it, and from one window to that beside it.
    pub pitch: Option<[usize; 3]>,
}

/// A divisor with its reciprocal. It mirrors `Divisor` in `kernels/conv.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    pub fn new(value: usize) -> Result<Self> {
        let value = index(value)?;
        let power = u64::from(value).next_power_of_two();
        let multiplier = ((power - u64::from(value)) << 32) / u64::from(value) + 1;
        Ok(Self { value, multiplier: multiplier as u32, shift: power.ilog2() })
    }
}

/// This struct mirrors `Windows` in `kernels/conv.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
pub(super) struct Arguments {
    divisors: [Divisor; 4],
    pairs: [[u32; 2]; 3],
    first_corner: [i32; 2],
    last_tap: u32,
    is_flipped: u32,
    pitch: [u32; 3],
    is_scattered: u32,
}

impl Windows {
    pub fn rows(&self) -> usize {
        self.batch * self.count[0] * self.count[1]
    }

    /// The sizes m and k of a product that has this operand on its left.
    pub(super) fn shape(&self) -> [usize; 2] {
        let columns = self.size[0] * self.size[1] * self.channels;
        if self.is_transposed { [columns, self.rows()] } else { [self.rows(), columns] }
    }

    pub(super) fn pixels(&self) -> usize {
        self.batch * self.image[0] * self.image[1]
    }

    /// Returns small windows on the same code path, for the trial of a Hopper kernel. They differ
    /// between the two directions in everything that TMA is told.
    pub(super) fn for_trial(&self) -> Self {
        Self {
            batch: 3,
            image: [9, 10],
            channels: 64,
            count: [5, 9],
            size: [2, 2],
            stride: [2, 1],
            dilation: [3, 4],
            first_corner: [-1, -2],
            ..*self
        }
    }

    /// Returns these windows with a result whose rows are adjacent, on the same code path.
    pub(super) fn with_dense_result(self) -> Self {
        let [down, across] = self.count;
        Self { pitch: self.pitch.and(Some([down * across, across, 1])), ..self }
    }

    pub(super) fn arguments(&self) -> Result<Arguments> {
        let Self { count, size, .. } = *self;
        // The kernels count pixels in 32 bits, and each of the other numbers is smaller.
        let pitch = self.pitch.unwrap_or_default();
        index(self.pixels().max(self.batch * pitch[0]))?;
        let [across, down, channels, taps] =
            [count[1], count[0], self.channels, size[1]].map(Divisor::new);
        Ok(Arguments {
            divisors: [across?, down?, channels?, taps?],
            pairs: [self.image, self.stride, self.dilation].map(|pair| pair.map(|x| x as u32)),
            first_corner: self.first_corner.map(|x| x as i32),
            last_tap: index(size[0] * size[1] - 1)?,
            is_flipped: self.is_flipped.into(),
            pitch: pitch.map(|x| x as u32),
            is_scattered: self.pitch.is_some().into(),
        })
    }

    /// Returns the path of TMA over the windows, if it is within TMA's limits.
    pub(super) fn im2col(&self) -> Option<Im2col> {
        let last_corner =
            [0, 1].map(|i| self.first_corner[i] + ((self.count[i] - 1) * self.stride[i]) as isize);
        let reach = [0, 1].map(|i| (self.size[i] - 1) * self.dilation[i]);
        Im2col::new(self.image, [self.first_corner, last_corner], self.stride, reach)
            .filter(|_| self.channels.is_multiple_of(64))
    }

    /// Describes `pixels` to TMA, for copies of `rows` windows at a time.
    pub(super) fn map(&self, gpu: &Gpu, pixels: &Tensor, rows: usize) -> Option<TensorMap> {
        let channels = pixels.shape()[0] * self.channels;
        self.im2col()?.map(gpu, pixels.address(), self.batch, channels, rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reciprocal_divides_exactly_up_to_the_largest_index() -> Result<()> {
        let most = i32::MAX as u32;
        for value in (1..300).chain([3136, 65535, 65537, (1 << 30) + 1, most]) {
            let Divisor { multiplier, shift, .. } = Divisor::new(value as usize)?;
            let last_multiple = most / value * value;
            for x in [0, value - 1, value, last_multiple - 1, last_multiple, most] {
                let high = ((u64::from(x) * u64::from(multiplier)) >> 32) as u32;
                assert_eq!((high + x) >> shift, x / value, "{x} / {value}");
            }
        }
        Ok(())
    }
}
