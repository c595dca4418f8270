//! The two ops behind every elementwise function, each driven by a table entry: its value, and how
//! its gradients are computed. `kernels/elementwise.cu` has the same formulas.

use smallvec::SmallVec;

use super::require_float;
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::tensor::Context;
use crate::tensor::map::{Function, Input};
use crate::{DType, Result, Tensor};

/// A tensor or a number, as the operators and the other elementwise functions take either.
///
/// Tensors broadcast by NumPy's rule. Mixed dtypes give the wider one, and FP16 with BF16 gives
/// FP32. A number keeps the tensor's dtype, except that integers give FP32 with a float, as they do
/// in any division or power. U8, which comparisons give, becomes I64 in a subtraction and in
/// arithmetic with an integer, so that `mask * 2 - 1` does not wrap.
#[derive(Clone, Debug)]
pub struct Operand(Value);

#[derive(Clone, Debug)]
enum Value {
    Tensor(Tensor),
    Float(f64),
    Integer(f64),
}

impl Operand {
    /// Its value, unless it is a tensor.
    pub(super) fn number(&self) -> Option<f64> {
        match self.0 {
            Value::Tensor(_) => None,
            Value::Float(number) | Value::Integer(number) => Some(number),
        }
    }
}

macro_rules! operands {
    ($($type:ty => $value:expr),* $(,)?) => {$(
        impl From<$type> for Operand {
            fn from(x: $type) -> Self {
                Self($value(x))
            }
        }
    )*};
}
operands! {
    Tensor => Value::Tensor,
    &Tensor => |x: &Tensor| Value::Tensor(x.clone()),
    f64 => Value::Float,
    f32 => |x: f32| Value::Float(x.into()),
    i32 => |x: i32| Value::Integer(x.into()),
    i64 => |x| Value::Integer(x as f64),
    usize => |x| Value::Integer(x as f64),
}

/// Two operands as an op takes them: the numbers are its settings, and the tensors its inputs.
#[derive(Clone, Copy)]
pub(super) struct Sides {
    numbers: [Option<f64>; 2],
    /// What the two promote to.
    pub dtype: DType,
}

impl Sides {
    pub fn of(operands: &[Operand; 2]) -> (Self, SmallVec<[&Tensor; 3]>) {
        let (mut tensors, mut fractional) = (SmallVec::<[&Tensor; 3]>::new(), false);
        let numbers = operands.each_ref().map(|operand| match &operand.0 {
            Value::Tensor(tensor) => {
                tensors.push(tensor);
                None
            }
            Value::Float(number) => {
                fractional = true;
                Some(*number)
            }
            Value::Integer(number) => Some(*number),
        });
        let dtype = tensors.iter().map(|x| x.dtype()).reduce(DType::promote).unwrap_or(DType::I64);
        let dtype = if fractional && !dtype.is_float() { DType::F32 } else { dtype };
        (Self { numbers, dtype }, tensors)
    }

    /// With the numbers as the dtype holds them.
    pub fn rounded(self) -> Self {
        let round = |x| if self.dtype.is_float() { self.dtype.nearest(x) } else { x };
        Self { numbers: self.numbers.map(|number| number.map(round)), ..self }
    }

    /// The input that a side is, if it is a tensor.
    pub fn input(&self, side: usize) -> Option<usize> {
        self.numbers[side].is_none().then_some(if self.numbers[0].is_some() { 0 } else { side })
    }

    /// A side's number, or what `tensor` gives for its input.
    pub fn get<'a>(
        &self,
        side: usize,
        tensor: impl FnOnce(usize) -> Result<&'a Tensor>,
    ) -> Result<Input<'a>> {
        match self.input(side) {
            Some(input) => tensor(input).map(Input::Tensor),
            None => Ok(Input::Number(self.numbers[side].unwrap_or_default())),
        }
    }
}

/// What a function makes of its inputs' dtype.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gives {
    Same,
    /// I64 in place of U8.
    Signed,
    /// Under autocast, FP32: its range is too wide for 16 bits.
    Unrounded,
}

impl Gives {
    fn dtype(self, dtype: DType) -> DType {
        if self == Self::Unrounded { Context::unrounded(dtype) } else { dtype }
    }
}

/// What the gradient of a function of one tensor is computed from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reads {
    Input,
    /// The next op usually saves this too, so the input need not be kept.
    Output,
}

/// A function of one tensor. Its gradient takes the incoming one, and the input or the output.
pub(super) struct Unary {
    pub value: &'static Function<1>,
    pub gradient: (&'static Function<2>, Reads),
    pub gives: Gives,
}

impl Unary {
    pub fn apply(&'static self, x: &Tensor) -> Result<Tensor> {
        if self.value.i64.is_none() {
            require_float(self.value.name, x)?;
        }
        autograd::apply((self, self.gives.dtype(x.dtype())), &[x])
    }
}

#[doc(hidden)]
impl Op for (&'static Unary, DType) {
    fn name(&self) -> &'static str {
        self.0.value.name
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let out = self.0.value.to(self.1, [(&inputs[0]).into()])?;
        context.save(if self.0.gradient.1 == Reads::Input { &inputs[0] } else { &out });
        Ok(out)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let inputs = [grad.into(), context.saved(0)?.into()];
        Ok(vec![context.gradient(0, |x| self.0.gradient.0.to(x.dtype, inputs))?])
    }
}

/// How the gradient of one side of a [`Binary`] follows from the incoming one.
#[derive(Clone, Copy)]
pub(super) enum Slope {
    /// It is the same. Also for a side that is always a number.
    One,
    /// A function of it and this number.
    Constant(&'static Function<2>, f64),
    /// A function of it and the side of this number.
    Of(&'static Function<2>, usize),
    /// A function of it and both sides, in this order.
    OfBoth(&'static Function<3>, [usize; 2]),
}

/// A function of two operands.
pub(super) struct Binary {
    pub value: &'static Function<2>,
    pub slopes: [Slope; 2],
    pub gives: Gives,
}

impl Binary {
    /// One of the operands is a tensor.
    pub fn apply(&'static self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Tensor> {
        let operands = [a.into(), b.into()];
        let (mut sides, tensors) = Sides::of(&operands);
        let has_no_version = !sides.dtype.is_float() && self.value.i64.is_none();
        sides.dtype = self.gives.dtype(if has_no_version { DType::F32 } else { sides.dtype });
        if sides.dtype == DType::U8 && (tensors.len() == 1 || self.gives == Gives::Signed) {
            sides.dtype = DType::I64;
        }
        autograd::apply((self, sides), &tensors)
    }
}

#[doc(hidden)]
impl Op for (&'static Binary, Sides) {
    fn name(&self) -> &'static str {
        self.0.value.name
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let (binary, sides) = self;
        let reads = |of: usize, side: usize| match binary.slopes[of] {
            Slope::One | Slope::Constant(..) => false,
            Slope::Of(_, read) => read == side,
            Slope::OfBoth(..) => true,
        };
        let tracked =
            [0, 1].map(|side| sides.input(side).is_some_and(|input| context.tracks(input)));
        let needed = [0, 1]
            .map(|side| sides.input(side).map(|_| (0..2).any(|of| tracked[of] && reads(of, side))));
        if needed.contains(&Some(true)) {
            for (needed, x) in needed.into_iter().flatten().zip(inputs) {
                context.save_if(needed, x);
            }
        }
        let side = |side| sides.get(side, |input| Ok(&inputs[input]));
        binary.value.to(sides.dtype, [side(0)?, side(1)?])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let (binary, sides) = self;
        let side = |side| sides.get(side, |slot| context.saved(slot));
        let gradient = |(slope, input)| {
            context.gradient(input, |x| {
                // Terms that are still to be summed over a broadcast are not rounded first.
                let dtype = if x.shape() == grad.shape() { x.dtype } else { x.dtype.wide() };
                match slope {
                    Slope::One => Ok(grad.clone()),
                    Slope::Constant(function, number) => {
                        function.to(dtype, [grad.into(), number.into()])
                    }
                    Slope::Of(function, read) => function.to(dtype, [grad.into(), side(read)?]),
                    Slope::OfBoth(function, [a, b]) => {
                        function.to(dtype, [grad.into(), side(a)?, side(b)?])
                    }
                }
            })
        };
        (0..2)
            .filter_map(|side| Some((binary.slopes[side], sides.input(side)?)))
            .map(gradient)
            .collect()
    }
}
