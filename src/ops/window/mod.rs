//! Ops on images: convolution, pooling and upsampling.
//!
//! `unfold`, also known as im2col, lays every window out as a column, so that a convolution is one
//! matmul and an average is one reduction. `fold` adds columns back onto the image. Max pooling has
//! kernels of its own.

mod cpu;
mod cuda;

use super::matmul::SumOver::{Columns, Rows};
use super::matmul::layout::matrix;
use super::matmul::{Gemm, Quantized};
use super::{CAST_ADVICE, linear_map, require_float};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::base::error::require;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::tensor::map::ADD;
use crate::tensor::reduce::{ReduceOp, reduce};
use crate::{DType, Result, Tensor};

/// The stride and the padding of a convolution or a pooling, each as `[vertical, horizontal]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Window {
    /// The number of pixels by which the window moves at a time.
    pub stride: [usize; 2],
    /// The number of pixels by which the window may reach past each edge.
    pub padding: [usize; 2],
}

impl Window {
    /// Makes a window with the same stride and padding in both directions.
    pub const fn new(stride: usize, padding: usize) -> Self {
        Self::uneven([stride; 2], [padding; 2])
    }

    /// Makes a window with a stride and a padding for each direction.
    pub const fn uneven(stride: [usize; 2], padding: [usize; 2]) -> Self {
        Self { stride, padding }
    }
}

/// The sizes of a batch of images, `[batch, channels, …image]`, and of its unfolded columns,
/// `[channels, …size, batch, …out]`.
#[derive(Clone, Copy)]
struct Geometry {
    batch: usize,
    channels: usize,
    image: [usize; 2],
    /// The height and width of the window.
    size: [usize; 2],
    /// The height and width of the output.
    out: [usize; 2],
    window: Window,
}

impl Geometry {
    fn new(op: &'static str, x: &Tensor, size: [usize; 2], window: Window) -> Result<Self> {
        require_float(op, x)?;
        require!(x.rank() == 4, op, "expected [batch, channels, height, width], found {x:?}");
        let [batch, channels, height, width] = x.dims()?;
        let mut out = [0; 2];
        let image = [height, width];
        for i in [0, 1] {
            let stride = window.stride[i];
            let padding = window.padding[i];
            let sane =
                [size[i], stride].iter().all(|n| (1..1 << 24).contains(n)) && padding < 1 << 24;
            require!(
                sane && size[i] <= image[i] + 2 * padding,
                op,
                "a size of {size:?} with {window:?} does not fit {x:?}"
            );
            out[i] = (image[i] + 2 * padding - size[i]) / stride + 1;
        }
        let plane = (height + 2 * window.padding[0]).saturating_mul(width + 2 * window.padding[1]);
        require!(plane < 1 << 28, op, "a plane of {x:?} with {window:?} has more than 2^28 pixels");
        Ok(Self { batch, channels, image, size, out, window })
    }

    fn of_pooling(op: &'static str, x: &Tensor, size: [usize; 2], window: Window) -> Result<Self> {
        let geometry = Self::new(op, x, size, window)?;
        let padding = window.padding;
        let inside = (0..2).all(|i| padding[i] <= size[i] / 2 && geometry.image[i] > 0);
        require!(
            inside,
            op,
            "the padding {padding:?} is more than half the size {size:?}, or {x:?} is empty"
        );
        Ok(geometry)
    }

    /// Copies each window of `x` to a column, with zeros past the image's edges.
    fn unfold(&self, x: &Tensor) -> Result<Tensor> {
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
    fn fold(&self, columns: &Tensor, dtype: DType) -> Result<Tensor> {
        let columns = &columns.to_contiguous()?;
        let [height, width] = self.image;
        let x = columns.new_empty(&[self.batch, self.channels, height, width], dtype)?;
        Kernel { name: "fold", inputs: &[columns], outputs: &[&x], flops: columns.len() }.launch(
            || with_real!(dtype, cpu::fold(self, columns, &x)),
            |gpu| cuda::run(gpu, "fold", self, [columns, &x]),
        )?;
        Ok(x)
    }
}

/// Convolves `x` of `[batch, inputs, height, width]` with `weight` of
/// `[outputs, inputs, rows, columns]`, and adds `bias` of `[outputs]`. The padding is zeros. Dtypes
/// are as in [`Tensor::matmul`].
///
/// ```
/// use halfstep::ops::{self, Window};
/// use halfstep::{DType, Device, Tensor};
///
/// let image = Tensor::ones(&[1, 1, 4, 4], DType::F32, Device::Cpu)?;
/// let filter = Tensor::ones(&[1, 1, 3, 3], DType::F32, Device::Cpu)?;
/// let y = ops::conv2d(&image, &filter, None, Window::new(2, 1))?; // stride 2, padding 1
/// assert_eq!(y.shape(), [1, 1, 2, 2]);
/// assert_eq!(y.to_vec::<f32>()?, [4.0, 6.0, 6.0, 9.0]);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn conv2d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    window: Window,
) -> Result<Tensor> {
    let fits = weight.rank() == 4 && x.shape().get(1) == Some(&weight.shape()[1]);
    require!(fits, "conv2d", "the input {x:?} does not fit the weight {weight:?}");
    let [outputs, _, rows, columns] = weight.dims()?;
    let fits = bias.is_none_or(|bias| bias.shape() == [outputs] && bias.dtype().is_float());
    require!(fits, "conv2d", "the bias {bias:?} does not fit the weight {weight:?}");
    let op = Conv(Geometry::new("conv2d", x, [rows, columns], window)?);
    autograd::apply(op, &[x, weight].into_iter().chain(bias).collect::<Vec<_>>())
}

struct Conv(Geometry);

impl Op for Conv {
    fn name(&self) -> &'static str {
        "conv2d"
    }

    fn cast(&self, input: usize) -> Cast {
        if input < 2 { Cast::Autocast } else { Cast::Keep }
    }

    fn quantizes_operands(&self) -> bool {
        true
    }

    /// A convolution is a linear layer whose X has a row for each window of the image.
    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let Geometry { batch, out, .. } = self.0;
        let x = Quantized::input(0, inputs, context, Columns, |x| self.windows(x))?;
        let weight = Quantized::input(1, inputs, context, Columns, |x| matrix(x, 1))?;
        require!(
            x.dtype() == weight.dtype(),
            self.name(),
            "{:?} and {:?} differ in dtype; {CAST_ADVICE}",
            inputs[0],
            inputs[1]
        );
        // The windows are several times the size of the image, so they are not saved. The backward
        // pass unfolds the image again.
        context.save_for(1, &inputs[0]);
        context.save_for(0, &weight.values);
        let sums = Gemm::new(&weight.left(Columns)?, &x.right(Columns)?).run(x.dtype().wide())?;
        let sums =
            sums.reshaped(&[inputs[1].shape()[0], batch, out[0], out[1]])?.transpose(0, 1)?;
        let dtype = context.result_dtype(x.dtype());
        match inputs.get(2) {
            Some(bias) => ADD.to(dtype, [&sums, &bias.reshaped(&[bias.len(), 1, 1])?]),
            None => sums.copied(dtype),
        }
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let wide = grad.dtype().wide();
        let by_window = |grad: &Tensor| matrix(&grad.transpose(0, 1)?, 1)?.t();
        let g = Quantized::gradient(grad, context, by_window)?;
        Ok(vec![
            context.gradient(0, |x| {
                let weight = Quantized::saved(1, 1, context, Columns)?;
                let windows = Gemm::new(&weight.left(Rows)?, &g.right(Columns)?).run(wide)?;
                self.0.fold(&windows, x.dtype)
            })?,
            context.gradient(1, |weight| {
                let x = Quantized::again(0, context.saved(0)?, context, |x| self.windows(x))?;
                Gemm::new(&g.mixed()?.left(Rows)?, &x.mixed()?.right(Rows)?)
                    .run(wide)?
                    .reshaped(&weight.shape)
            })?,
            context.gradient(2, |bias| {
                let by_channel = g.for_bias(grad, context, by_window)?.t()?;
                reduce(&by_channel, ReduceOp::Sum(1.0), |axis| axis == 2, wide)?
                    .reshaped(&bias.shape)
            })?,
        ])
    }
}

impl Conv {
    /// Unfolds the image `x` to a stack of one matrix, with a row for each window.
    fn windows(&self, x: &Tensor) -> Result<Tensor> {
        matrix(&self.0.unfold(x)?, 3)?.t()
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
        let out = x.new_empty(&[g.batch, g.channels, g.out[0], g.out[1]], x.dtype())?;
        // This tensor takes the index of each maximum within its plane.
        let indices = &out.empty_like(DType::I32)?;
        let flops = out.len() * g.size[0] * g.size[1];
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
