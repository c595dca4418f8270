//! The three products of a convolution on a GPU. Each is a matmul whose left operand is a matrix of
//! [`Windows`], which the kernels gather from images that have their channels last in memory. The
//! results have their channels last too, so the next convolution can read them as they are.
//!
//! | Product | Left operand | Right operand |
//! |---|---|---|
//! | forward | the windows of X | W, as `[taps · channels, outputs]` |
//! | dgrad | the flipped windows of G | W, as `[taps · outputs, channels]` |
//! | wgrad | the windows of X, transposed | G, as `[windows, outputs]` |

use super::Geometry;
use crate::base::shape::Layout;
use crate::ops::matmul::{Epilogue, Gemm, Windows};
use crate::tensor::map::{self, ADD};
use crate::{DType, Result, Tensor};

fn permuted(x: &Tensor, axes: &[usize]) -> Tensor {
    x.view(x.layout.permute(axes))
}

/// Reshapes a contiguous tensor. Even an axis of one element gets its row-major stride, from which
/// the matmul tells the order of an operand.
fn viewed_as(x: &Tensor, shape: [usize; 3]) -> Tensor {
    x.view(Layout { offset: x.layout.offset, ..Layout::contiguous(&shape) })
}

impl Geometry {
    /// Whether the groups are so narrow that a tile of the matmul would be nearly all padding.
    fn is_direct(&self) -> bool {
        self.groups > 1 && self.channels.max(self.outputs) / self.groups <= 8
    }

    /// The number to a multiple of which a group's channels of `x` are filled up with zeros.
    fn unit(&self, x: &Tensor) -> usize {
        if self.is_direct() { 1 } else { x.pack() }
    }

    /// Views images as `[batch, height, width, groups, channels]`.
    fn by_group(&self, x: &Tensor) -> Result<Tensor> {
        let [batch, channels, height, width] = x.dims()?;
        let split = x.reshaped(&[batch, self.groups, channels / self.groups, height, width])?;
        Ok(permuted(&split, &[0, 3, 4, 1, 2]))
    }

    /// Arranges images as an operand, `[groups, pixels, channels]` with padded channels.
    fn pixels(&self, x: &Tensor) -> Result<Tensor> {
        as_matrices(&self.by_group(x)?.dense_by_tiles(3, self.unit(x), x.dtype())?)
    }

    /// Arranges filters of `[groups, results, channels, …taps]` as an operand,
    /// `[groups, taps · channels, results]` with padded channels.
    fn filters(&self, weight: &Tensor) -> Result<Tensor> {
        let by_tap = permuted(weight, &[0, 1, 3, 4, 2]);
        let dense = by_tap.dense_by_tiles(4, self.unit(weight), weight.dtype())?;
        let [groups, results, rows, columns, channels] = dense.dims()?;
        viewed_as(&dense, [groups, results, rows * columns * channels]).t()
    }

    /// Views the weight as `[groups, outputs, channels, …taps]`.
    fn grouped(&self, weight: &Tensor) -> Result<Tensor> {
        let [outputs, channels, rows, columns] = self.weight_shape();
        weight.reshaped(&[self.groups, outputs / self.groups, channels, rows, columns])
    }

    /// Describes the windows of the images, which have been arranged as `pixels`.
    fn windows_of(&self, pixels: &Tensor) -> Windows {
        Windows {
            batch: self.batch,
            image: self.image,
            channels: pixels.shape()[2],
            count: self.out,
            size: self.size,
            stride: self.stride,
            dilation: self.dilation,
            first_corner: self.padding.map(|padding| -(padding as isize)),
            is_flipped: false,
            is_transposed: false,
            pitch: None,
        }
    }

    /// Whether to run a product of `channels` into `results` as a plain matmul, as a 1 × 1
    /// convolution allows. For few results it is not, because only Hopper's convolution has a tile
    /// that narrow.
    fn is_matmul(&self, channels: usize, results: usize) -> bool {
        let is_pointwise = [self.size, self.stride] == [[1; 2]; 2]
            && self.padding == [0; 2]
            && self.out == self.image;
        self.groups == 1 && is_pointwise && (results > 64 || !channels.is_multiple_of(64))
    }

    /// Multiplies the `windows` of the left operand of `gemm` by its right operand.
    fn multiply(&self, gemm: Gemm, windows: Windows, out: &Tensor) -> Result<()> {
        if self.is_direct() {
            return gemm.write_directly(windows, out);
        }
        Gemm { windows: Some(windows), ..gemm }.write(out)
    }
}

/// Views a contiguous `[…pixels, groups, channels]` as `[groups, pixels, channels]`.
fn as_matrices(x: &Tensor) -> Result<Tensor> {
    let [.., groups, channels] = x.dims::<5>()?;
    viewed_as(x, [x.len() / (groups * channels), groups, channels]).transpose(0, 1)
}

/// Gives images that two products will read the layout that both need, so that they are copied once.
/// Images whose channels need padding are left as they are.
pub(super) fn lay_out(g: &Geometry, x: &Tensor) -> Result<Tensor> {
    if !x.is_cuda() || x.is_empty() || !(x.shape()[1] / g.groups).is_multiple_of(g.unit(x)) {
        return Ok(x.detach());
    }
    Ok(permuted(&permuted(x, &[0, 2, 3, 1]).dense_by_tiles(3, 1, x.dtype())?, &[0, 3, 1, 2]))
}

pub(super) fn forward(
    g: &Geometry,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    let pixels = g.pixels(x)?;
    let filters = g.filters(&g.grouped(weight)?)?;
    let y = x.new_channels_last(&g.out_shape(), dtype)?;
    let gemm = Gemm { bias, ..Gemm::new(&pixels, &filters) };
    let out = as_matrices(&g.by_group(&y)?)?;
    if g.is_matmul(g.channels, g.outputs) {
        gemm.write(&out)?;
    } else {
        g.multiply(gemm, g.windows_of(&pixels), &out)?;
    }
    Ok(y)
}

/// The pixels along one axis that are a stride apart, and the taps that can lie on them. To those
/// pixels, the gradient is a convolution with a stride of 1.
#[derive(Clone, Copy)]
struct Phase {
    first_pixel: usize,
    pixels: usize,
    first_tap: usize,
    taps: usize,
    /// The distance between the taps in the weight, and between the windows that they belong to.
    tap_step: usize,
    window_step: usize,
    /// The window whose last tap lies on the first pixel.
    first_window: isize,
}

impl Phase {
    /// Lists the phases of an axis that a tap lies on.
    fn all(g: &Geometry, axis: usize) -> Vec<Self> {
        let [image, size, stride, padding, dilation] =
            [g.image, g.size, g.stride, g.padding, g.dilation].map(|pair| pair[axis]);
        let tap_step = (1..size).find(|step| (step * dilation).is_multiple_of(stride));
        let tap_step = tap_step.unwrap_or(size);
        let place = |tap: usize| (tap * dilation) as isize - padding as isize;
        let phase = |first_tap: usize| {
            let first_pixel = place(first_tap).rem_euclid(stride as isize);
            let taps = (size - first_tap).div_ceil(tap_step);
            let last_tap = first_tap + (taps - 1) * tap_step;
            Self {
                first_pixel: first_pixel as usize,
                pixels: image.saturating_sub(first_pixel as usize).div_ceil(stride),
                first_tap,
                taps,
                tap_step,
                window_step: tap_step * dilation / stride,
                first_window: (first_pixel - place(last_tap)) / stride as isize,
            }
        };
        (0..tap_step).map(phase).filter(|phase| phase.pixels > 0).collect()
    }

    /// Keeps this phase's taps along an axis of a weight.
    fn taps_of(&self, weight: &Layout, axis: usize) -> Layout {
        let mut kept = weight.narrow(axis, self.first_tap, self.taps);
        kept.strides[axis] *= self.tap_step;
        kept
    }
}

/// With a stride, most taps miss any one pixel. So each pair of a vertical and a horizontal
/// [`Phase`] is a product of its own, which writes its pixels in place.
pub(super) fn dgrad(
    g: &Geometry,
    grad: &Tensor,
    weight: &Tensor,
    earlier: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    let pixels = g.pixels(grad)?;
    let dx = grad.new_channels_last(&g.image_shape(), dtype)?;
    let matrices = as_matrices(&g.by_group(&dx)?)?;
    if g.is_matmul(g.outputs, g.channels) {
        let earlier = earlier.map(|x| g.pixels(x)?.narrow(2, 0, g.channels)).transpose()?;
        let grads = pixels.narrow(2, 0, g.outputs)?;
        let weight = weight.reshaped(&[1, g.outputs, g.channels])?;
        let epilogue = Epilogue::add(earlier.as_ref());
        return Gemm { epilogue, ..Gemm::new(&grads, &weight) }.write(&matrices).map(|()| dx);
    }
    let weight = permuted(&g.grouped(weight)?, &[0, 2, 1, 3, 4]);
    let phases = [0, 1].map(|axis| Phase::all(g, axis));
    if (0..2).any(|axis| phases[axis].len() < g.stride[axis].min(g.image[axis])) {
        map::copy(0.0, &dx.whole())?;
    }
    let [height, width] = g.image;
    let pitch = [height * width, g.stride[0] * width, g.stride[1]];
    let pairs = phases[0].iter().flat_map(|&y| phases[1].iter().map(move |&x| [y, x]));
    for pair @ [y, x] in pairs {
        let windows = Windows {
            batch: g.batch,
            image: g.out,
            channels: pixels.shape()[2],
            count: pair.map(|phase| phase.pixels),
            size: pair.map(|phase| phase.taps),
            stride: [1; 2],
            dilation: pair.map(|phase| phase.window_step),
            first_corner: pair.map(|phase| phase.first_window),
            is_flipped: true,
            is_transposed: false,
            pitch: (g.stride != [1; 2]).then_some(pitch),
        };
        let filters = g.filters(&weight.view(x.taps_of(&y.taps_of(&weight.layout, 3), 4)))?;
        let first = y.first_pixel * width + x.first_pixel;
        let out = matrices.view(matrices.layout.narrow(1, first, windows.rows()));
        g.multiply(Gemm::new(&pixels, &filters), windows, &out)?;
    }
    earlier.map_or(Ok(dx.clone()), |earlier| ADD.to(dtype, [&dx, earlier]))
}

pub(super) fn wgrad(g: &Geometry, grad: &Tensor, x: &Tensor, dtype: DType) -> Result<Tensor> {
    let shape @ [outputs, channels, rows, columns] = g.weight_shape();
    let outputs = outputs / g.groups;
    let pixels = g.pixels(x)?;
    let grads = g.pixels(grad)?.narrow(2, 0, outputs)?;
    let windows = Windows { is_transposed: true, ..g.windows_of(&pixels) };
    if g.is_matmul(channels, outputs.min(channels)) {
        // With its operands swapped, this plain matmul gives the weight's own layout.
        return Gemm::new(&grads.t()?, &pixels.narrow(2, 0, channels)?)
            .run(dtype)?
            .reshaped(&shape);
    }
    let sums = x.new_empty(&[rows, columns, windows.channels, g.groups, outputs], dtype.wide())?;
    g.multiply(Gemm::new(&pixels.t()?, &grads), windows, &as_matrices(&sums)?)?;
    let by_output = permuted(&sums.narrow(2, 0, channels)?, &[3, 4, 2, 0, 1]);
    by_output.dense_by_tiles(2, 1, dtype)?.reshaped(&shape)
}
