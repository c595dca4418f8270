//! Ops on images: convolution, pooling and upsampling.
//!
//! `unfold` lays every window out as a column, so that a convolution is one matmul and an average
//! one reduction; `fold` adds columns back onto the image. Max pooling has kernels of its own.

mod cpu;
mod cuda;

use super::matmul::product::{Product, matrix};
use super::{CAST_ONE, linear_map, require_float};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::base::error::require;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::tensor::map::ADD;
use crate::tensor::reduce::{ReduceOp, reduce};
use crate::{DType, Result, Tensor};

/// How a window moves over an image, as `[vertical, horizontal]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Window {
    /// How far it moves at a time.
    pub stride: [usize; 2],
    /// How far it may reach past each edge.
    pub padding: [usize; 2],
}

impl Window {
    /// The same stride and padding in both directions.
    pub const fn new(stride: usize, padding: usize) -> Self {
        Self::uneven([stride; 2], [padding; 2])
    }

    /// A stride and a padding for each direction.
    pub const fn uneven(stride: [usize; 2], padding: [usize; 2]) -> Self {
        Self { stride, padding }
    }
}

/// An image of `[batch, channels, …image]` and its columns, `[channels, …size, batch, …out]`.
#[derive(Clone, Copy)]
struct Geometry {
    batch: usize,
    channels: usize,
    image: [usize; 2],
    size: [usize; 2],
    out: [usize; 2],
    window: Window,
}

impl Geometry {
    fn new(op: &'static str, x: &Tensor, size: [usize; 2], window: Window) -> Result<Self> {
        require_float(op, x)?;
        require!(x.rank() == 4, op, "expected [batch, channels, height, width], found {x:?}");
        let ([batch, channels, height, width], mut out) = (x.dims()?, [0; 2]);
        let image = [height, width];
        for i in [0, 1] {
            let (stride, padding) = (window.stride[i], window.padding[i]);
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
        let (geometry, padding) = (Self::new(op, x, size, window)?, window.padding);
        let inside = (0..2).all(|i| padding[i] <= size[i] / 2 && geometry.image[i] > 0);
        require!(
            inside,
            op,
            "the padding {padding:?} is more than half the size {size:?}, or {x:?} is empty"
        );
        Ok(geometry)
    }

    fn columns(&self) -> [usize; 6] {
        [self.channels, self.size[0], self.size[1], self.batch, self.out[0], self.out[1]]
    }

    /// The windows of `x`, with zeros past its edges.
    fn unfold(&self, x: &Tensor) -> Result<Tensor> {
        let (x, columns) =
            (&x.dense(x.dtype())?, Tensor::empty(&self.columns(), x.dtype(), x.device())?);
        Kernel { name: "unfold", inputs: &[x], outputs: &[&columns], flops: 0 }.launch(
            || with_real!(x.dtype(), cpu::unfold(self, x, &columns)),
            |gpu| cuda::run(gpu, "unfold", self, [x, &columns]),
        )?;
        Ok(columns)
    }

    /// For each pixel, the sum of the entries of `columns` that `unfold` copies it to.
    fn fold(&self, columns: &Tensor, dtype: DType) -> Result<Tensor> {
        let (columns, [height, width]) = (&columns.dense(columns.dtype())?, self.image);
        let x =
            Tensor::empty(&[self.batch, self.channels, height, width], dtype, columns.device())?;
        Kernel { name: "fold", inputs: &[columns], outputs: &[&x], flops: columns.len() }.launch(
            || with_real!(dtype, cpu::fold(self, columns, &x)),
            |gpu| cuda::run(gpu, "fold", self, [columns, &x]),
        )?;
        Ok(x)
    }
}

/// The convolution of `x`, `[batch, inputs, height, width]`, with `weight`, `[outputs, inputs, rows,
/// columns]`, plus `bias`, `[outputs]`. Padding is zeros. Dtypes are as in [`Tensor::matmul`].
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

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let (x, weight, Geometry { batch, out, .. }) = (&inputs[0], &inputs[1], self.0);
        require!(
            x.dtype() == weight.dtype(),
            self.name(),
            "{x:?} and {weight:?} differ in dtype; {CAST_ONE}"
        );
        // The columns are several times the size of the image, so backward makes them again.
        context.save_for(1, x);
        context.save_for(0, weight);
        let sums = Product::of(&matrix(weight, 1)?, &matrix(&self.0.unfold(x)?, 3)?)
            .to(x.dtype().wide())?;
        let sums = sums.reshaped(&[weight.shape()[0], batch, out[0], out[1]])?.transpose(0, 1)?;
        match inputs.get(2) {
            Some(bias) => {
                ADD.to(x.dtype(), [(&sums).into(), (&bias.reshaped(&[bias.len(), 1, 1])?).into()])
            }
            None => sums.copied(x.dtype()),
        }
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let (grad, wide) =
            (matrix(&context.factor(grad)?.transpose(0, 1)?, 1)?, grad.dtype().wide());
        Ok(vec![
            context.gradient(0, |x| {
                self.0.fold(
                    &Product::of(&matrix(context.saved(1)?, 1)?.t()?, &grad).to(wide)?,
                    x.dtype,
                )
            })?,
            context.gradient(1, |weight| {
                let columns = matrix(&self.0.unfold(context.saved(0)?)?, 3)?;
                Product::of(&grad, &columns.t()?).to(wide)?.reshaped(&weight.shape)
            })?,
            context.gradient(2, |_| {
                reduce(&grad, ReduceOp::Sum(1.0), |axis| axis == 2, wide)?
                    .reshaped(&grad.shape()[1..2])
            })?,
        ])
    }
}

struct MaxPool(Geometry);

impl Op for MaxPool {
    fn name(&self) -> &'static str {
        "max_pool2d"
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let (g, x) = (&self.0, &inputs[0].dense(inputs[0].dtype())?);
        let out = Tensor::empty(&[g.batch, g.channels, g.out[0], g.out[1]], x.dtype(), x.device())?;
        // Where in its plane each result came from.
        let places = &out.empty_like(DType::I32)?;
        let flops = out.len() * g.size[0] * g.size[1];
        Kernel { name: self.name(), inputs: &[x], outputs: &[&out, places], flops }.launch(
            || with_real!(x.dtype(), cpu::max_pool(g, x, &out, places)),
            |gpu| cuda::run(gpu, "max_pool", g, [x, places, &out]),
        )?;
        context.save(places);
        Ok(out)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let (g, grad, places) = (&self.0, &grad.dense(grad.dtype())?, context.saved(0)?);
        let dx = Tensor::empty(&context.inputs[0].shape, grad.dtype(), grad.device())?;
        let (name, flops) = ("max_pool2d_grad", grad.len());
        Kernel { name, inputs: &[grad, places], outputs: &[&dx], flops }.launch(
            || with_real!(grad.dtype(), cpu::max_pool_grad(g, grad, places, &dx)),
            |gpu| cuda::run(gpu, "max_pool_grad", g, [grad, places, &dx]),
        )?;
        Ok(vec![Some(dx)])
    }
}

/// Ops on images of `[batch, channels, height, width]`.
impl Tensor {
    /// The greatest element of each window of `size`. In a tie, the first gets the gradient.
    pub fn max_pool2d(&self, size: [usize; 2], window: Window) -> Result<Self> {
        autograd::apply(MaxPool(Geometry::of_pooling("max_pool2d", self, size, window)?), &[self])
    }

    /// The mean of each window of `size`. Padding counts as zeros.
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
