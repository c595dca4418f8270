//! Ops on images: convolution, pooling and upsampling.
//!
//! Two kernels serve them. `unfold` lays every window out as a column, so that a convolution is one
//! matmul and a pooling one reduction; `fold` adds columns back onto the image.

mod cpu;
mod cuda;

use super::matmul::multiply;
use super::{linear_map, require_float};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::error::require;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::tensor::map::ADD;
use crate::tensor::reduce::{Fold, reduce};
use crate::{DType, Result, Tensor};

/// How a window moves over an image, as `[vertical, horizontal]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// How far it moves at a time.
    pub stride: [usize; 2],
    /// How far it may reach past each edge.
    pub padding: [usize; 2],
}

impl Window {
    /// The same stride and padding in both directions.
    pub fn new(stride: usize, padding: usize) -> Self {
        Self { stride: [stride; 2], padding: [padding; 2] }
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
        Ok(Self { batch, channels, image, size, out, window })
    }

    fn columns(&self) -> [usize; 6] {
        [self.channels, self.size[0], self.size[1], self.batch, self.out[0], self.out[1]]
    }

    /// The windows of `x`, with `outside` past its edges.
    fn unfold(&self, x: &Tensor, outside: f64) -> Result<Tensor> {
        let (x, columns) =
            (&x.dense(x.dtype())?, Tensor::empty(&self.columns(), x.dtype(), x.device())?);
        Kernel { name: "unfold", inputs: &[x], outputs: &[&columns], flops: 0 }.launch(
            || with_real!(x.dtype(), cpu::unfold(self, x, outside, &columns)),
            |gpu| cuda::unfold(gpu, self, x, outside, &columns),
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
            |gpu| cuda::fold(gpu, self, columns, &x),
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

/// `x` as a stack of one matrix, whose rows are its first `axes` axes.
fn matrix(x: &Tensor, axes: usize) -> Result<Tensor> {
    let (rows, columns) = x.shape().split_at(axes);
    x.reshaped(&[1, rows.iter().product(), columns.iter().product()])
}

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
            "{x:?} and {weight:?} differ in dtype; cast one, or use autocast"
        );
        // The columns are several times the size of the image, so backward makes them again.
        context.save_for(1, x);
        context.save_for(0, weight);
        let sums = multiply(
            &matrix(weight, 1)?,
            &matrix(&self.0.unfold(x, 0.0)?, 3)?,
            None,
            x.dtype().wide(),
        )?;
        let sums = sums.reshaped(&[weight.shape()[0], batch, out[0], out[1]])?.transpose(0, 1)?;
        match inputs.get(2) {
            Some(bias) => {
                ADD.to(x.dtype(), [(&sums).into(), (&bias.reshaped(&[bias.len(), 1, 1])?).into()])
            }
            None => sums.copied(x.dtype()),
        }
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let (grad, wide) = (matrix(&grad.transpose(0, 1)?, 1)?, grad.dtype().wide());
        Ok(vec![
            context.gradient(0, |x| {
                self.0.fold(
                    &multiply(&matrix(context.saved(1)?, 1)?.t()?, &grad, None, wide)?,
                    x.dtype,
                )
            })?,
            context.gradient(1, |weight| {
                let columns = matrix(&self.0.unfold(context.saved(0)?, 0.0)?, 3)?;
                multiply(&grad, &columns.t()?, None, wide)?.reshaped(&weight.shape)
            })?,
            context.gradient(2, |_| {
                reduce(&grad, Fold::Sum(1.0), |axis| axis == 2, wide)?.reshaped(&grad.shape()[1..2])
            })?,
        ])
    }
}

/// Ops on images of `[batch, channels, height, width]`.
impl Tensor {
    /// The greatest element of each window of `size`. In a tie, the first gets the gradient.
    pub fn max_pool2d(&self, size: [usize; 2], window: Window) -> Result<Self> {
        self.windows("max_pool2d", size, window, f64::NEG_INFINITY)?.max([1, 2])?.transpose(0, 1)
    }

    /// The mean of each window of `size`. Padding counts as zeros.
    pub fn avg_pool2d(&self, size: [usize; 2], window: Window) -> Result<Self> {
        self.windows("avg_pool2d", size, window, 0.0)?
            .mean([1, 2])?
            .to_dtype(self.dtype())?
            .transpose(0, 1)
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

    fn windows(
        &self,
        op: &'static str,
        size: [usize; 2],
        window: Window,
        outside: f64,
    ) -> Result<Self> {
        let geometry = Geometry::new(op, self, size, window)?;
        let inside = (0..2).all(|i| window.padding[i] <= size[i] / 2);
        require!(
            inside,
            op,
            "the padding {:?} is more than half the size {size:?}",
            window.padding
        );
        linear_map(
            op,
            self,
            move |x| geometry.unfold(x, outside),
            move |grad, x| geometry.fold(grad, x.dtype),
        )
    }
}
