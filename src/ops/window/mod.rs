//! The sliding windows of images, with pooling and upsampling.
//!
//! `unfold`, also known as im2col, lays every window out as a column, so that an average is one
//! reduction. `fold` adds columns back onto the image. Max pooling has kernels of its own.

mod cpu;
mod cuda;

use super::{linear_map, require_float};
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::base::error::require;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::{DType, Result, Tensor};

/// The settings of a convolution or a pooling. Each pair is `[vertical, horizontal]`. An op refuses
/// a setting that it has no use for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Window {
    /// The number of pixels by which the window moves at a time.
    pub stride: [usize; 2],
    /// The number of pixels by which the window may reach past each edge.
    pub padding: [usize; 2],
    /// The distance between the pixels that a convolution's window covers.
    pub dilation: [usize; 2],
    /// The number of groups into which a convolution cuts its inputs and its outputs.
    pub groups: usize,
    /// The number of pixels that a transposed convolution adds at the bottom and at the right.
    pub output_padding: [usize; 2],
}

impl Window {
    /// Makes a window with the same stride and padding in both directions.
    pub const fn new(stride: usize, padding: usize) -> Self {
        Self::uneven([stride; 2], [padding; 2])
    }

    /// Makes a window with a stride and a padding for each direction.
    pub const fn uneven(stride: [usize; 2], padding: [usize; 2]) -> Self {
        Self { stride, padding, dilation: [1; 2], groups: 1, output_padding: [0; 2] }
    }

    /// Spreads a convolution's window over pixels that are this far apart.
    #[must_use]
    pub const fn dilation(self, dilation: [usize; 2]) -> Self {
        Self { dilation, ..self }
    }

    /// Connects each group of a convolution's outputs to one group of its inputs alone. With a
    /// group for each input, the convolution is depthwise.
    #[must_use]
    pub const fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Enlarges the result of a transposed convolution. With a stride, images of several sizes
    /// convolve to the same size, and this chooses among them.
    #[must_use]
    pub const fn output_padding(self, output_padding: [usize; 2]) -> Self {
        Self { output_padding, ..self }
    }
}

/// The sizes of a window's passage over a batch of images, `[batch, channels, …image]`. Its result
/// is `[batch, outputs, …out]`, and its unfolded columns are `[channels, …size, batch, …out]`.
///
/// Tap `t` of window `o` lies on pixel `o`·`stride` + `t`·`dilation` − `padding` of each axis.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    pub batch: usize,
    /// The number of channels of the image, in all groups.
    pub channels: usize,
    /// The number of channels of the result, in all groups.
    pub outputs: usize,
    pub groups: usize,
    pub image: [usize; 2],
    /// The number of taps of the window, down and across.
    pub size: [usize; 2],
    /// The height and width of the result.
    pub out: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

impl Geometry {
    /// Passes a window over images of `shape`, with as many outputs as channels. Errors name `x`.
    pub fn new(
        op: &'static str,
        x: &Tensor,
        shape: [usize; 4],
        size: [usize; 2],
        window: Window,
    ) -> Result<Self> {
        let Window { stride, padding, dilation, groups, .. } = window;
        let [batch, channels, height, width] = shape;
        let image = [height, width];
        let mut out = [0; 2];
        for i in [0, 1] {
            let sane = [size[i], stride[i], dilation[i]].iter().all(|n| (1..1 << 24).contains(n))
                && padding[i] < 1 << 24;
            require!(
                sane && (size[i] - 1) * dilation[i] < image[i] + 2 * padding[i],
                op,
                "a size of {size:?} with {window:?} does not fit {x:?}"
            );
            out[i] = (image[i] + 2 * padding[i] - (size[i] - 1) * dilation[i] - 1) / stride[i] + 1;
        }
        let plane = (height + 2 * padding[0]).saturating_mul(width + 2 * padding[1]);
        require!(plane < 1 << 28, op, "a plane of {x:?} with {window:?} has more than 2^28 pixels");
        let outputs = channels;
        Ok(Self { batch, channels, outputs, groups, image, size, out, stride, padding, dilation })
    }

    fn of_pooling(op: &'static str, x: &Tensor, size: [usize; 2], window: Window) -> Result<Self> {
        let Window { stride, padding, .. } = window;
        require_float(op, x)?;
        require!(x.rank() == 4, op, "expected [batch, channels, height, width], found {x:?}");
        require!(
            window == Window::uneven(stride, padding),
            op,
            "pooling takes only a stride and a padding, not {window:?}"
        );
        let geometry = Self::new(op, x, x.dims()?, size, window)?;
        let inside = (0..2).all(|i| padding[i] <= size[i] / 2 && geometry.image[i] > 0);
        require!(
            inside,
            op,
            "the padding {padding:?} is more than half the size {size:?}, or {x:?} is empty"
        );
        Ok(geometry)
    }

    /// The shape of the images.
    pub fn image_shape(&self) -> [usize; 4] {
        [self.batch, self.channels, self.image[0], self.image[1]]
    }

    /// The shape of the result.
    pub fn out_shape(&self) -> [usize; 4] {
        [self.batch, self.outputs, self.out[0], self.out[1]]
    }

    /// The number of taps of the window.
    pub fn taps(&self) -> usize {
        self.size[0] * self.size[1]
    }

    /// Copies each window of `x` to a column, with zeros past the image's edges.
    pub fn unfold(&self, x: &Tensor) -> Result<Tensor> {
        let x = &x.to_contiguous()?;
        let Self { batch, channels, size, out, .. } = *self;
        let shape = [channels, size[0], size[1], batch, out[0], out[1]];
        let columns = x.new_empty(&shape, x.dtype())?;
        Kernel { name: "unfold", inputs: &[x], outputs: &[&columns], flops: 0 }.launch(
            || with_real!(x.dtype(), cpu::unfold(self, x, &columns)),
            |gpu| cuda::run(gpu, "unfold", self, [x, &columns]),
        )?;
        Ok(columns)
    }

    /// Gives each pixel the sum of the entries of `columns` that `unfold` would copy it to.
    pub fn fold(&self, columns: &Tensor, dtype: DType) -> Result<Tensor> {
        let columns = &columns.to_contiguous()?;
        let x = columns.new_empty(&self.image_shape(), dtype)?;
        Kernel { name: "fold", inputs: &[columns], outputs: &[&x], flops: columns.len() }.launch(
            || with_real!(dtype, cpu::fold(self, columns, &x)),
            |gpu| cuda::run(gpu, "fold", self, [columns, &x]),
        )?;
        Ok(x)
    }
}

struct MaxPool(Geometry);

impl Op for MaxPool {
    fn name(&self) -> &'static str {
        "max_pool2d"
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let g = &self.0;
        let x = &inputs[0].to_contiguous()?;
        let out = x.new_empty(&g.out_shape(), x.dtype())?;
        // This tensor takes the index of each maximum within its plane.
        let indices = &out.empty_like(DType::I32)?;
        let flops = out.len() * g.taps();
        Kernel { name: self.name(), inputs: &[x], outputs: &[&out, indices], flops }.launch(
            || with_real!(x.dtype(), cpu::max_pool(g, x, &out, indices)),
            |gpu| cuda::run(gpu, "max_pool", g, [x, indices, &out]),
        )?;
        context.save(indices);
        Ok(out)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let g = &self.0;
        let grad = &grad.to_contiguous()?;
        let indices = context.saved(0)?;
        let dx = grad.new_empty(&context.inputs[0].shape, grad.dtype())?;
        let flops = grad.len();
        Kernel { name: "max_pool2d_grad", inputs: &[grad, indices], outputs: &[&dx], flops }
            .launch(
                || with_real!(grad.dtype(), cpu::max_pool_grad(g, grad, indices, &dx)),
                |gpu| cuda::run(gpu, "max_pool_grad", g, [grad, indices, &dx]),
            )?;
        Ok(vec![Some(dx)])
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let indices = context.saved(0)?.flatten(2)?;
        let maxima = |x: &[Tensor]| x[0].flatten(2)?.gather(2, &indices)?.reshape(grad.shape());
        context.composed(grad, &[None], maxima)
    }
}

/// Ops on images of `[batch, channels, height, width]`.
impl Tensor {
    /// Returns the greatest element of each window of `size`. In a tie, the first gets the
    /// gradient.
    ///
    /// ```
    /// use halfstep::{Device, Tensor, ops::Window};
    ///
    /// let image = Tensor::from_slice(&[1.0f32, 4.0, 3.0, 2.0], &[1, 1, 2, 2], Device::Cpu)?;
    /// assert_eq!(image.max_pool2d([2, 2], Window::new(2, 0))?.item()?, 4.0);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn max_pool2d(&self, size: [usize; 2], window: Window) -> Result<Self> {
        autograd::apply(MaxPool(Geometry::of_pooling("max_pool2d", self, size, window)?), &[self])
    }

    /// Returns the mean of each window of `size`. The padding counts as zeros.
    pub fn avg_pool2d(&self, size: [usize; 2], window: Window) -> Result<Self> {
        let geometry = Geometry::of_pooling("avg_pool2d", self, size, window)?;
        let fold = move |grad: &Self, x: &autograd::Input| geometry.fold(grad, x.dtype);
        let columns = linear_map("avg_pool2d", self, move |x| geometry.unfold(x), fold)?;
        columns.mean([1, 2])?.to_dtype(self.dtype())?.transpose(0, 1)
    }

    /// Repeats each pixel `factor` times in both directions.
    pub fn upsample_nearest2d(&self, factor: usize) -> Result<Self> {
        let fits = self.rank() == 4 && (1..1 << 16).contains(&factor);
        require!(fits, "upsample_nearest2d", "cannot enlarge {self:?} by {factor}");
        let [batch, channels, height, width] = self.dims()?;
        self.reshape(&[batch, channels, height, 1, width, 1])?
            .broadcast_to(&[batch, channels, height, factor, width, factor])?
            .reshape(&[batch, channels, height * factor, width * factor])
    }
}
