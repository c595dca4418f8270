//! The two ops behind every elementwise function. Each function is a [`Unary`] or a [`Binary`],
//! which gives the formulas of its value and its gradients. `kernels/elementwise.cu` has the same
//! formulas. Second derivatives have no kernels, and are closures of tensor ops.

use smallvec::SmallVec;

use super::require_float;
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::tensor::Context;
use crate::tensor::map::{Function, Input, PRODUCT};
use crate::{DType, Result, Tensor};

/// An argument of an operator or of another elementwise function, which is a tensor or a number.
///
/// Tensors broadcast by NumPy's rule. Mixed dtypes give the wider one, and FP16 with BF16 gives
/// FP32. A number keeps the tensor's dtype, except that integers give FP32 with a float, as they do
/// in any division or power. U8, which comparisons give, becomes I64 in a subtraction and in
/// arithmetic with an integer, so that `mask * 2 - 1` does not wrap.
///
/// ```
/// use halfstep::{DType, Device, Tensor};
///
/// let x = Tensor::arange(0..3, Device::Cpu)?;
/// assert_eq!((1 + (&x * &x)?)?.to_vec::<i64>()?, [1, 2, 5]);
/// assert_eq!((&x / 2)?.dtype(), DType::F32);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Operand(Value);

#[derive(Clone, Debug)]
enum Value {
    Tensor(Tensor),
    Float(f64),
    Integer(f64),
}

impl Operand {
    fn tensor(&self) -> Option<&Tensor> {
        if let Value::Tensor(tensor) = &self.0 { Some(tensor) } else { None }
    }

    /// The operand's value, unless it is a tensor.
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

/// Two operands as an op takes them: a number is stored here, and a tensor becomes an input of the
/// op. Side 0 is the left operand, and side 1 is the right.
#[derive(Clone, Copy)]
pub(super) struct BinaryArgs {
    numbers: [Option<f64>; 2],
    /// The dtype that the two operands promote to.
    pub dtype: DType,
}

impl BinaryArgs {
    pub fn of(operands: &[Operand; 2]) -> (Self, SmallVec<[&Tensor; 3]>) {
        let numbers = operands.each_ref().map(Operand::number);
        let tensors: SmallVec<[_; 3]> = operands.iter().filter_map(Operand::tensor).collect();
        let fractional = operands.iter().any(|operand| matches!(operand.0, Value::Float(_)));
        let dtype = tensors.iter().map(|x| x.dtype()).reduce(DType::promote).unwrap_or(DType::I64);
        let dtype = if fractional && !dtype.is_float() { DType::F32 } else { dtype };
        (Self { numbers, dtype }, tensors)
    }

    /// Rounds the numbers to the dtype.
    pub fn rounded(self) -> Self {
        let round = |x| if self.dtype.is_float() { self.dtype.nearest(x) } else { x };
        Self { numbers: self.numbers.map(|number| number.map(round)), ..self }
    }

    /// The index of a side among the op's inputs, if that side is a tensor.
    pub fn input(&self, side: usize) -> Option<usize> {
        self.numbers[side].is_none().then_some(if self.numbers[0].is_some() { 0 } else { side })
    }

    /// Returns a side's number, or else what `tensor` returns for the side's index among the
    /// inputs.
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

/// How the dtype of a function's result follows from that of its inputs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OutputDType {
    Same,
    /// The result is I64 in place of U8.
    Signed,
    /// Under autocast the result is FP32, because its range is too wide for 16 bits.
    Unrounded,
}

impl OutputDType {
    fn dtype(self, dtype: DType) -> DType {
        if self == Self::Unrounded { Context::unrounded(dtype) } else { dtype }
    }
}

/// A function of one tensor.
pub(super) struct Unary {
    pub value: &'static Function<1>,
    /// Computes the input's gradient from the result's gradient and the saved tensor.
    pub gradient: &'static Function<2>,
    /// Whether the saved tensor is the output, and not the input. The next op usually saves the
    /// output too, so the input then need not be kept.
    pub saves_output: bool,
    pub output: OutputDType,
    /// Computes the second derivative from the input. A piecewise linear function has none.
    pub curvature: Option<fn(&Tensor) -> Result<Tensor>>,
}

impl Unary {
    /// Describes a piecewise linear function that saves its input and keeps its dtype.
    pub const fn piecewise_linear(
        value: &'static Function<1>,
        gradient: &'static Function<2>,
    ) -> Self {
        Self { value, gradient, saves_output: false, output: OutputDType::Same, curvature: None }
    }

    /// Describes any other function that saves its input and keeps its dtype.
    pub const fn new(
        value: &'static Function<1>,
        gradient: &'static Function<2>,
        curvature: fn(&Tensor) -> Result<Tensor>,
    ) -> Self {
        Self { curvature: Some(curvature), ..Self::piecewise_linear(value, gradient) }
    }

    /// Computes the input's gradient from `grad` and the `saved` tensor, within the graph.
    pub fn apply_gradient(&'static self, grad: &Tensor, saved: &Tensor) -> Result<Tensor> {
        let saved = if self.curvature.is_some() { saved.clone() } else { saved.detach() };
        autograd::apply(UnaryGradient(self), &[grad, &saved])
    }

    pub fn apply(&'static self, x: &Tensor) -> Result<Tensor> {
        if self.value.i64.is_none() {
            require_float(self.value.name, x)?;
        }
        autograd::apply(UnaryOp { unary: self, dtype: self.output.dtype(x.dtype()) }, &[x])
    }
}

struct UnaryOp {
    unary: &'static Unary,
    dtype: DType,
}

impl Op for UnaryOp {
    fn name(&self) -> &'static str {
        self.unary.value.name
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let out = self.unary.value.to(self.dtype, [&inputs[0]])?;
        context.save(if self.unary.saves_output { &out } else { &inputs[0] });
        Ok(out)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let inputs = [grad, context.saved(0)?];
        Ok(vec![context.gradient(0, |x| self.unary.gradient.to(x.dtype, inputs))?])
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        Ok(vec![Some(self.unary.apply_gradient(grad, context.saved(0)?)?)])
    }
}

/// The op of [`Unary::apply_gradient`], which computes grad·f′(x) from the inputs grad and x.
struct UnaryGradient(&'static Unary);

impl Op for UnaryGradient {
    fn name(&self) -> &'static str {
        self.0.gradient.name
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        context.save_for(1, &inputs[0]);
        context.save(&inputs[1]);
        self.0.gradient.to(inputs[0].dtype(), [&inputs[0], &inputs[1]])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let x = context.saved(1)?;
        let of_x = |curvature: fn(&Tensor) -> Result<Tensor>| {
            context.gradient(1, |_| grad * context.saved(0)? * curvature(x)?)
        };
        Ok(vec![
            context.gradient(0, |_| self.0.apply_gradient(grad, x))?,
            self.0.curvature.map_or(Ok(None), of_x)?,
        ])
    }
}

/// How the gradient of one side of a [`Binary`] is computed from `grad`, the result's gradient.
/// Each f is given twice: as a kernel, and as tensor ops for second derivatives.
#[derive(Clone, Copy)]
pub(super) enum Derivative {
    /// The gradient is `grad`. This also serves for a side that is always a number.
    One,
    /// The gradient is −`grad`.
    MinusOne,
    /// The gradient is f(`grad`, the side with this index).
    Of(usize, &'static Function<2>, fn(&Tensor, &Tensor) -> Result<Tensor>),
    /// The gradient is f(`grad`, left, right).
    OfBoth(&'static Function<3>, fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>),
    /// The gradient is f(`grad`, right, left).
    OfSwapped(&'static Function<3>, fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>),
}

/// Computes the gradients of both sides from `grad`, left and right in one kernel. It returns `None`
/// for tensors that the kernel does not take.
pub(super) type JointGradient = fn([&Tensor; 3]) -> Result<Option<[Tensor; 2]>>;

/// A function of two operands.
pub(super) struct Binary {
    value: &'static Function<2>,
    /// There is an entry for each side.
    derivatives: [Derivative; 2],
    joint_gradient: Option<JointGradient>,
    output: OutputDType,
}

impl Binary {
    /// Describes a function that keeps the dtype that its operands promote to.
    pub const fn new(value: &'static Function<2>, left: Derivative, right: Derivative) -> Self {
        Self { value, derivatives: [left, right], joint_gradient: None, output: OutputDType::Same }
    }

    /// Adds a faster way to both gradients, for a function whose derivatives read both sides.
    pub const fn with_joint_gradient(self, gradient: JointGradient) -> Self {
        Self { joint_gradient: Some(gradient), ..self }
    }

    pub const fn with_output(self, output: OutputDType) -> Self {
        Self { output, ..self }
    }

    /// Applies the function. At least one of the operands must be a tensor.
    pub fn apply(&'static self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Tensor> {
        let operands = [a.into(), b.into()];
        let (mut sides, tensors) = BinaryArgs::of(&operands);
        let has_no_version = !sides.dtype.is_float() && self.value.i64.is_none();
        sides.dtype = self.output.dtype(if has_no_version { DType::F32 } else { sides.dtype });
        if sides.dtype == DType::U8 && (tensors.len() == 1 || self.output == OutputDType::Signed) {
            sides.dtype = DType::I64;
        }
        autograd::apply(BinaryOp { binary: self, sides }, &tensors)
    }
}

struct BinaryOp {
    binary: &'static Binary,
    sides: BinaryArgs,
}

impl Op for BinaryOp {
    fn name(&self) -> &'static str {
        self.binary.value.name
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let Self { binary, sides } = self;
        // A side is saved only if the gradient of a tracked side reads it.
        let reads = |of: usize, side: usize| match binary.derivatives[of] {
            Derivative::One | Derivative::MinusOne => false,
            Derivative::Of(read, ..) => read == side,
            Derivative::OfBoth(..) | Derivative::OfSwapped(..) => true,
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
        if let Some(joint) = self.binary.joint_gradient
            && context.wants(0)
            && context.wants(1)
            && let Some(both) = joint([grad, context.saved(0)?, context.saved(1)?])?
        {
            return Ok(both.map(Some).into());
        }
        let side = |side| self.sides.get(side, |slot| context.saved(slot));
        self.gradients(context, |derivative, x| {
            // Terms that are still to be summed over a broadcast are not rounded first.
            let dtype = if x.shape() == grad.shape() { x.dtype } else { x.dtype.wide() };
            match derivative {
                Derivative::One => Ok(grad.clone()),
                Derivative::MinusOne => PRODUCT.to(dtype, [grad.into(), Input::Number(-1.0)]),
                Derivative::Of(read, f, _) => f.to(dtype, [grad.into(), side(read)?]),
                Derivative::OfBoth(f, _) => f.to(dtype, [grad.into(), side(0)?, side(1)?]),
                Derivative::OfSwapped(f, _) => f.to(dtype, [grad.into(), side(1)?, side(0)?]),
            }
        })
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let side = |side| match self.sides.get(side, |slot| context.saved(slot))? {
            Input::Tensor(x) => Ok(x.clone()),
            Input::Number(number) => Tensor::full(number, &[], grad.dtype(), grad.device()),
        };
        self.gradients(context, |derivative, _| match derivative {
            Derivative::One => Ok(grad.clone()),
            Derivative::MinusOne => -grad,
            Derivative::Of(read, _, f) => f(grad, &side(read)?),
            Derivative::OfBoth(_, f) => f(grad, &side(0)?, &side(1)?),
            Derivative::OfSwapped(_, f) => f(grad, &side(1)?, &side(0)?),
        })
    }
}

impl BinaryOp {
    /// Calls `compute` for each side whose gradient is wanted.
    fn gradients(
        &self,
        context: &Backward,
        compute: impl Fn(Derivative, &autograd::Input) -> Result<Tensor>,
    ) -> Result<Gradients> {
        let tensors = (0..2).filter_map(|side| Some((side, self.sides.input(side)?)));
        let gradient = |(side, input): (usize, usize)| {
            context.gradient(input, |x| compute(self.binary.derivatives[side], x))
        };
        tensors.map(gradient).collect()
    }
}
