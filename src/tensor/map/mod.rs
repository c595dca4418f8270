//! The elementwise kernel: one function over operands of any dtypes and strides, with broadcasting.

pub(crate) mod cpu;
mod cuda;

use smallvec::SmallVec;

use super::Tensor;
use super::launch::Kernel;
use crate::base::shape::{self, Dims, Layout};
use crate::{DType, Error, Result};

/// An input of an elementwise function.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Tensor(&'a Tensor),
    Number(f64),
}

impl<'a> From<&'a Tensor> for Input<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<f64> for Input<'_> {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl<'a> Input<'a> {
    fn tensor(self) -> Option<&'a Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }
}

/// An elementwise function of `N` numbers, with a CPU loop for each type of arithmetic. On a GPU it is
/// the kernel `map_<name>` of `kernels/elementwise.cu`, or `map_<name>_i64` for integers.
pub(crate) struct Function<const N: usize> {
    pub name: &'static str,
    pub f32: cpu::Loop<f32, N>,
    pub f64: cpu::Loop<f64, N>,
    pub i64: Option<cpu::Loop<i64, N>>,
}

/// Makes a [`Function`] from an expression for floats, and optionally one for integers.
macro_rules! function {
    ($name:literal, |$($x:ident),+| $float:expr $(, integers: $integer:expr)?) => {
        function!(@parts $name, [$($x),+], $float, $($integer)?)
    };
    (@parts $name:literal, $x:tt, $float:expr, $($integer:expr)?) => {
        $crate::tensor::map::Function {
            name: $name,
            f32: function!(@loop $x, $float),
            f64: function!(@loop $x, $float),
            i64: function!(@optional $x, $($integer)?),
        }
    };
    (@optional $x:tt,) => { None };
    (@optional $x:tt, $body:expr) => { Some(function!(@loop $x, $body)) };
    (@loop $x:tt, $body:expr) => {
        |out, inputs| $crate::tensor::map::cpu::each(out, inputs, #[inline(always)] |$x| $body)
    };
}
pub(crate) use function;

static COPY: Function<1> = function!("copy", |x| x, integers: x);
pub(crate) static IF_ELSE: Function<3> = function!(
    "if_else",
    |c, a, b| if c != 0.0 { a } else { b },
    integers: if c != 0 { a } else { b }
);
pub(crate) static ADD: Function<2> = function!("add", |a, b| a + b, integers: a.wrapping_add(b));
pub(crate) static PRODUCT: Function<2> =
    function!("mul", |a, b| a * b, integers: a.wrapping_mul(b));

/// Writes `from`, broadcast and converted, into the view `to`.
pub(crate) fn copy<'a>(from: impl Into<Input<'a>>, to: &Tensor) -> Result<()> {
    COPY.write([from.into()], to)
}

/// Converts `x` to a new tensor of `dtype`.
pub(crate) fn converted(x: &Tensor, dtype: DType) -> Result<Tensor> {
    COPY.to(dtype, [x])
}

/// An axis of the walk over the output: its size, and the stride of the output and each input.
#[derive(Clone, Copy)]
struct Axis<const N: usize> {
    size: usize,
    out: usize,
    inputs: [usize; N],
}

/// One call of a function.
struct Map<'a, const N: usize> {
    inputs: [Input<'a>; N],
    out: &'a Tensor,
    /// The axes start with the innermost, and there is at least one.
    /// Axes that every operand steps through evenly are merged.
    axes: SmallVec<[Axis<N>; 5]>,
}

impl<const N: usize> Function<N> {
    /// Computes a new tensor of `dtype`, in the shape that the inputs broadcast to. At least one input
    /// must be a tensor. The result is contiguous, unless an input of its shape has its
    /// [channels last](Tensor::is_channels_last).
    pub fn to<'a>(&self, dtype: DType, inputs: [impl Into<Input<'a>>; N]) -> Result<Tensor> {
        let inputs = inputs.map(Into::into);
        let tensors: SmallVec<[&Tensor; 4]> = inputs.iter().filter_map(|x| x.tensor()).collect();
        let shape =
            tensors.iter().try_fold(Dims::new(), |shape, x| shape::broadcast(&shape, x.shape()));
        let shape =
            shape.ok_or_else(|| Error::op(self.name, format!("{tensors:?} do not broadcast")))?;
        let out = if tensors.iter().any(|x| x.is_channels_last() && *x.shape() == *shape) {
            tensors[0].new_channels_last(&shape, dtype)?
        } else {
            tensors[0].new_empty(&shape, dtype)?
        };
        self.write(inputs, &out).map(|()| out)
    }

    /// Fills the view `out`, which nothing else may refer to yet.
    pub fn write(&self, inputs: [Input; N], out: &Tensor) -> Result<()> {
        let is_sharded = |x: &Input| x.tensor().is_some_and(Tensor::is_sharded);
        if let Some(i) = inputs.iter().position(is_sharded) {
            let gathered = inputs[i].tensor().expect("it is sharded").gathered()?;
            let mut inputs = inputs;
            inputs[i] = Input::Tensor(&gathered);
            return self.write(inputs, out);
        }
        let mut strides = [(); N].map(|()| Dims::from_elem(0, out.rank()));
        for (strides, input) in strides.iter_mut().zip(inputs) {
            if let Some(tensor) = input.tensor() {
                let misfit = || Error::op(self.name, format!("{tensor:?} does not fit {out:?}"));
                *strides = tensor.layout.broadcast_to(out.shape()).ok_or_else(misfit)?.strides;
            }
        }
        let mut axes = SmallVec::<[Axis<N>; 5]>::new();
        let order = match out.is_channels_last() {
            true => Layout::channels_last_order(out.rank()),
            false => (0..out.rank()).collect(),
        };
        for (i, size) in
            order.iter().rev().map(|&i| (i, out.shape()[i])).filter(|&(_, size)| size != 1)
        {
            let axis =
                Axis { size, out: out.strides()[i], inputs: strides.each_ref().map(|s| s[i]) };
            match axes.last_mut() {
                Some(inner)
                    if axis.out == inner.out * inner.size
                        && axis.inputs == inner.inputs.map(|stride| stride * inner.size) =>
                {
                    inner.size *= size;
                }
                _ => axes.push(axis),
            }
        }
        if axes.is_empty() {
            axes.push(Axis { size: 1, out: 1, inputs: [1; N] });
        }
        let map = Map { inputs, out, axes };
        let tensors: SmallVec<[&Tensor; 4]> = inputs.iter().filter_map(|x| x.tensor()).collect();
        let widest = tensors.iter().map(|tensor| tensor.dtype()).fold(out.dtype(), DType::max);
        let integers = self.i64.filter(|_| !widest.is_float());
        Kernel { name: self.name, inputs: &tensors, outputs: &[out], flops: out.len() }.launch(
            || match integers {
                Some(integers) => cpu::run(&map, integers),
                None if widest == DType::F64 => cpu::run(&map, self.f64),
                None => cpu::run(&map, self.f32),
            },
            |gpu| cuda::run(gpu, &map, self.name, integers.is_some()),
        )
    }
}
