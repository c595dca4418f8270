//! The ops of convolution, with their checks and gradients.

use super::{Geometry, dgrad, forward, plus_bias, wgrad};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::base::error::require;
use crate::ops::matmul::SumOver::{Columns, Rows};
use crate::ops::matmul::{Gemm, Quantized};
use crate::ops::{CAST_ADVICE, Window, require_float};
use crate::tensor::reduce::{ReduceOp, reduce};
use crate::{Result, Tensor};

/// Convolves `x` of `[batch, inputs, height, width]` with `weight` of
/// `[outputs, inputs / groups, rows, columns]`, and adds `bias` of `[outputs]`. The padding is
/// zeros. Dtypes are as in [`Tensor::matmul`].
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
    Kind { name: "conv2d", axes: 2, transposed: false }.apply(x, weight, bias, window)
}

/// Does what [`conv2d`] does, for `x` of `[batch, inputs, length]` and `weight` of
/// `[outputs, inputs / groups, size]`. Each pair in `window` must hold the same number twice.
pub fn conv1d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    window: Window,
) -> Result<Tensor> {
    Kind { name: "conv1d", axes: 1, transposed: false }.apply(x, weight, bias, window)
}

/// Spreads each pixel of `x`, which is `[batch, inputs, height, width]`, over a window of the
/// result, with `weight` of `[inputs, outputs / groups, rows, columns]`, and adds `bias` of
/// `[outputs]`. This is the gradient of [`conv2d`], so a stride enlarges the image, and a padding
/// crops it.
///
/// ```
/// use halfstep::ops::{self, Window};
/// use halfstep::{Device, Tensor};
///
/// let x = Tensor::randn(&[1, 8, 5, 5], Device::Cpu)?;
/// let weight = Tensor::randn(&[8, 4, 3, 3], Device::Cpu)?;
/// let doubled = Window::new(2, 1).output_padding([1, 1]);
/// assert_eq!(ops::conv_transpose2d(&x, &weight, None, doubled)?.shape(), [1, 4, 10, 10]);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn conv_transpose2d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    window: Window,
) -> Result<Tensor> {
    Kind { name: "conv_transpose2d", axes: 2, transposed: true }.apply(x, weight, bias, window)
}

/// Does what [`conv_transpose2d`] does, for `x` of `[batch, inputs, length]` and `weight` of
/// `[inputs, outputs / groups, size]`. Each pair in `window` must hold the same number twice.
pub fn conv_transpose1d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    window: Window,
) -> Result<Tensor> {
    Kind { name: "conv_transpose1d", axes: 1, transposed: true }.apply(x, weight, bias, window)
}

/// One of the four public convolutions.
#[derive(Clone, Copy)]
struct Kind {
    name: &'static str,
    /// The number of axes along which the window moves.
    axes: usize,
    transposed: bool,
}

impl Kind {
    fn apply(
        self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        window: Window,
    ) -> Result<Tensor> {
        let Self { name, axes, transposed } = self;
        let geometry = self.geometry(x, weight, window)?;
        let outputs = if transposed { geometry.channels } else { geometry.outputs };
        let fits = bias.is_none_or(|bias| bias.shape() == [outputs] && bias.dtype().is_float());
        require!(fits, name, "the bias {bias:?} does not fit the weight {weight:?}");
        let op = Conv { name, geometry, transposed };
        let apply = |x, weight| {
            autograd::apply(op, &[x, weight].into_iter().chain(bias).collect::<Vec<_>>())
        };
        if axes == 2 {
            return apply(x, weight);
        }
        apply(&x.unsqueeze(2)?, &weight.unsqueeze(2)?)?.squeeze(2)
    }

    /// Checks the shapes and the settings. A sequence counts as an image of one row, and the
    /// geometry of a transposed convolution is that of the convolution whose gradient it is.
    fn geometry(self, x: &Tensor, weight: &Tensor, window: Window) -> Result<Geometry> {
        let Self { name, axes, transposed } = self;
        let groups = window.groups;
        require_float(name, x)?;
        let expected = if axes == 2 { "height, width" } else { "length" };
        require!(x.rank() == axes + 2, name, "expected [batch, channels, {expected}], found {x:?}");
        let fits = weight.rank() == x.rank() && {
            let [first, second] = [0, 1].map(|axis| weight.shape()[axis]);
            let inputs = if transposed { first } else { second.saturating_mul(groups) };
            groups > 0 && first.is_multiple_of(groups) && x.shape()[1] == inputs
        };
        let grouping = if groups == 1 { String::new() } else { format!(" in {groups} groups") };
        require!(fits, name, "the input {x:?} does not fit the weight {weight:?}{grouping}");
        let window = if axes == 2 { window } else { along_a_row(name, window)? };
        let plane = |x: &Tensor| [if axes == 2 { x.shape()[2] } else { 1 }, x.shape()[axes + 1]];
        let [batch, outputs] = [x.shape()[0], weight.shape()[0]];
        let channels = weight.shape()[1].saturating_mul(groups);
        let size = plane(weight);
        let [height, width] = if transposed {
            enlarged(name, x, plane(x), size, window)?
        } else {
            let is_plain = window.output_padding == [0, 0];
            require!(is_plain, name, "only a transposed convolution takes an output padding");
            plane(x)
        };
        let geometry = Geometry::new(name, x, [batch, channels, height, width], size, window)?;
        // An output padding of a stride or more makes room for windows that `x` has no pixel for.
        Ok(Geometry { outputs, out: if transposed { plane(x) } else { geometry.out }, ..geometry })
    }
}

/// Turns the settings for a sequence into those for an image of one row.
fn along_a_row(op: &'static str, window: Window) -> Result<Window> {
    let Window { stride, padding, dilation, groups, output_padding } = window;
    let is_even = [stride, padding, dilation, output_padding].iter().all(|[a, b]| a == b);
    require!(is_even, op, "a sequence has one direction, but {window:?} differs between two");
    let row = Window::uneven([1, stride[1]], [0, padding[1]]).dilation([1, dilation[1]]);
    Ok(row.groups(groups).output_padding([0, output_padding[1]]))
}

/// Returns the height and width to which a transposed convolution takes those of `x`, `plane`.
fn enlarged(
    op: &'static str,
    x: &Tensor,
    plane: [usize; 2],
    size: [usize; 2],
    window: Window,
) -> Result<[usize; 2]> {
    let Window { stride, padding, dilation, output_padding, .. } = window;
    let mut image = [0; 2];
    for i in [0, 1] {
        require!(
            output_padding[i] < stride[i].max(dilation[i]),
            op,
            "the output padding must be less than the stride or the dilation, in {window:?}"
        );
        let span = |count: usize, step: usize| count.checked_sub(1)?.checked_mul(step);
        let length = || {
            let last = span(plane[i], stride[i])?.checked_add(span(size[i], dilation[i])?)?;
            last.checked_add(output_padding[i])?.checked_sub(padding[i].checked_mul(2)?)
        };
        let last = length().filter(|&last| last < 1 << 28);
        require!(last.is_some(), op, "a size of {size:?} with {window:?} does not fit {x:?}");
        image[i] = last.unwrap_or_default() + 1;
    }
    Ok(image)
}

/// The op of a convolution, or of its transpose. Its inputs are x, the weight and perhaps a bias.
struct Conv {
    name: &'static str,
    geometry: Geometry,
    /// Whether x has the shape of the geometry's result, and the op gives its images.
    transposed: bool,
}

impl Op for Conv {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cast(&self, input: usize) -> Cast {
        if input < 2 { Cast::Autocast } else { Cast::Keep }
    }

    fn quantizes_operands(&self) -> bool {
        true
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        if context.recipe.is_some() {
            return self.simulated_forward(inputs, context);
        }
        let [x, weight] = [&inputs[0], &inputs[1]];
        let dtype = x.dtype();
        let is_same = dtype == weight.dtype();
        require!(is_same, self.name, "{x:?} and {weight:?} differ in dtype; {CAST_ADVICE}");
        context.save_for(1, x);
        context.save_for(0, weight);
        let bias = inputs.get(2).map(|bias| bias.dense(dtype.wide())).transpose()?;
        if !self.transposed {
            return forward(&self.geometry, x, weight, bias.as_ref(), dtype);
        }
        let sums = if bias.is_some() { dtype.wide() } else { dtype };
        plus_bias(&dgrad(&self.geometry, x, weight, None, sums)?, bias.as_ref(), dtype)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        if context.recipe.is_some() {
            return self.simulated_backward(grad, context);
        }
        let g = &self.geometry;
        let grad = &context.factor(grad)?;
        let wide = grad.dtype().wide();
        Ok(vec![
            context.gradient(0, |x| {
                let weight = context.saved(1)?;
                let dtype = if x.dtype == grad.dtype() { x.dtype } else { wide };
                if self.transposed {
                    return forward(g, grad, weight, None, dtype);
                }
                let earlier = context.take_earlier(0).map(|x| x.cast(dtype)).transpose()?;
                dgrad(g, grad, weight, earlier.as_ref(), dtype)
            })?,
            context.gradient(1, |_| {
                let x = context.saved(0)?;
                if self.transposed { wgrad(g, x, grad, wide) } else { wgrad(g, grad, x, wide) }
            })?,
            context.gradient(2, |bias| {
                reduce(grad, ReduceOp::Sum(1.0), |axis| axis != 1, wide)?.reshaped(&bias.shape)
            })?,
        ])
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let &Self { name, geometry, transposed } = self;
        Ok(vec![
            context.gradient(0, |_| {
                // A simulated precision saved the weight as `weight_matrix` arranges it.
                let saved = context.saved(1)?.detach();
                let saved = if transposed && saved.rank() == 3 { saved.t()? } else { saved };
                let op = Self { name, geometry, transposed: !transposed };
                autograd::apply(op, &[grad, &context.input(1, &saved)?])
            })?,
            context.gradient(1, |_| {
                let x = &context.input(0, context.saved(0)?)?;
                let factors = if transposed { [x, grad] } else { [grad, x] };
                autograd::apply(WeightGradient(geometry), &factors)
            })?,
            context.gradient(2, |_| grad.sum([0, 2, 3]))?,
        ])
    }
}

/// The gradient of a convolution's weight, as an op on the result's gradient and the images. With
/// [`Conv`] and its transpose, it gives derivatives of every order.
struct WeightGradient(Geometry);

impl WeightGradient {
    /// Computes both gradients from `grad`, which has the weight's shape, and from the op's inputs.
    fn gradients(
        &self,
        grad: &Tensor,
        context: &Backward,
        input: impl Fn(usize) -> Result<Tensor>,
    ) -> Result<Gradients> {
        let conv = |transposed| Conv { name: self.name(), geometry: self.0, transposed };
        Ok(vec![
            context.gradient(0, |_| autograd::apply(conv(false), &[&input(1)?, grad]))?,
            context.gradient(1, |_| autograd::apply(conv(true), &[&input(0)?, grad]))?,
        ])
    }
}

impl Op for WeightGradient {
    fn name(&self) -> &'static str {
        "conv_wgrad"
    }

    fn cast(&self, _input: usize) -> Cast {
        Cast::Autocast
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        context.save_for(1, &inputs[0]);
        context.save_for(0, &inputs[1]);
        wgrad(&self.0, &inputs[0], &inputs[1], inputs[0].dtype().wide())
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        self.gradients(&context.factor(grad)?, context, |i| context.saved(i).cloned())
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        self.gradients(grad, context, |i| context.input(i, context.saved(i)?))
    }
}

/// The passes under a simulated precision, which are those of a linear layer on matrices.
impl Conv {
    fn simulated_forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let x = Quantized::input(0, inputs, context, Columns, |x| self.input_matrix(x))?;
        let weight = Quantized::input(1, inputs, context, Columns, |x| self.weight_matrix(x))?;
        x.require_same_dtype(&weight)?;
        // The windows are several times the size of the image, so they are not saved. The backward
        // pass unfolds the image again.
        context.save_for(1, &inputs[0]);
        context.save_for(0, &weight.values);
        let wide = x.dtype().wide();
        let sums = Gemm::new(&weight.left(Columns)?, &x.right(Columns)?).run(wide)?;
        let g = &self.geometry;
        let sums = if self.transposed { g.fold(&sums, wide) } else { g.out_from(&sums) }?;
        plus_bias(&sums, inputs.get(2), context.result_dtype(x.dtype()))
    }

    fn simulated_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let g = &self.geometry;
        let wide = grad.dtype().wide();
        let arrange =
            |x: &Tensor| if self.transposed { g.image_matrix(x) } else { g.out_matrix(x) };
        let rounded = Quantized::gradient(grad, context, arrange)?;
        Ok(vec![
            context.gradient(0, |x| {
                let weight = Quantized::saved(1, 1, context, Columns)?;
                let sums = Gemm::new(&weight.left(Rows)?, &rounded.right(Columns)?).run(wide)?;
                if self.transposed { g.out_from(&sums) } else { g.fold(&sums, x.dtype) }
            })?,
            context.gradient(1, |weight| {
                let x = Quantized::again(0, context.saved(0)?, context, |x| self.input_matrix(x))?;
                let sums =
                    Gemm::new(&rounded.mixed()?.left(Rows)?, &x.mixed()?.right(Rows)?).run(wide)?;
                if self.transposed { sums.t()? } else { sums }.reshaped(&weight.shape)
            })?,
            context.gradient(2, |bias| {
                let sums = if self.transposed {
                    // The matrix repeats the pixels that several windows cover.
                    reduce(grad, ReduceOp::Sum(1.0), |axis| axis != 1, wide)
                } else {
                    let by_channel = rounded.for_bias(grad, context, arrange)?.t()?;
                    reduce(&by_channel, ReduceOp::Sum(1.0), |axis| axis == 2, wide)
                };
                sums?.reshaped(&bias.shape)
            })?,
        ])
    }

    /// Arranges x as matrices whose rows the forward product sums over.
    fn input_matrix(&self, x: &Tensor) -> Result<Tensor> {
        if self.transposed { self.geometry.out_matrix(x) } else { self.geometry.image_matrix(x) }
    }

    /// Arranges the weight as matrices whose rows the forward product sums over.
    fn weight_matrix(&self, weight: &Tensor) -> Result<Tensor> {
        let matrix = self.geometry.weight_matrix(weight)?;
        if self.transposed { matrix.t() } else { Ok(matrix) }
    }
}
