//! The operators `+`, `-`, `*` and `/`, with broadcasting and numbers.

use smallvec::SmallVec;

use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::tensor::map::{ADD, Function, Input, function};
use crate::{DType, Error, Result, Tensor, shape};

static SUB: Function<2> = function!("sub", |a, b| a - b, integers: a.wrapping_sub(b));
static MUL: Function<2> = function!("mul", |a, b| a * b, integers: a.wrapping_mul(b));
static DIV: Function<2> = function!("div", |a, b| a / b);
static DIVISOR_GRAD: Function<3> = function!("divisor_grad", |grad, a, b| -grad * (a / b / b));

/// The right side of `+`, `-`, `*` or `/` on a tensor: another tensor, or a number.
///
/// The operators broadcast by NumPy's rule, and return a [`Result`]. Mixed dtypes give the wider
/// one, and FP16 with BF16 gives FP32. A number keeps the tensor's dtype, except that integers give
/// FP32 with a float, as they do in any division.
#[derive(Clone, Debug)]
pub struct Operand(Value);

#[derive(Clone, Debug)]
enum Value {
    Tensor(Tensor),
    Float(f64),
    Integer(i32),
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
    i32 => Value::Integer,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Add,
    Sub,
    Mul,
    Div,
}

impl Kind {
    fn function(self) -> &'static Function<2> {
        match self {
            Self::Add => &ADD,
            Self::Sub => &SUB,
            Self::Mul => &MUL,
            Self::Div => &DIV,
        }
    }

    fn apply(self, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Tensor> {
        let (sides, mut tensors) = ([a.into().0, b.into().0], SmallVec::<[&Tensor; 2]>::new());
        let mut fractional = self == Self::Div;
        let numbers = sides.each_ref().map(|side| match side {
            Value::Tensor(tensor) => {
                tensors.push(tensor);
                None
            }
            Value::Float(number) => {
                fractional = true;
                Some(*number)
            }
            Value::Integer(number) => Some(f64::from(*number)),
        });
        let dtype = tensors[0].dtype().promote(tensors[tensors.len() - 1].dtype());
        let dtype = if fractional && !dtype.is_float() { DType::F32 } else { dtype };
        autograd::apply(Arithmetic { kind: self, numbers, dtype }, &tensors)
    }
}

struct Arithmetic {
    kind: Kind,
    /// The sides that are numbers. The op's inputs are the other sides.
    numbers: [Option<f64>; 2],
    dtype: DType,
}

impl Arithmetic {
    /// The input that a side is, if it is a tensor.
    fn input(&self, side: usize) -> usize {
        if self.numbers[0].is_some() { 0 } else { side }
    }

    fn side<'a>(&self, side: usize, tensor: impl FnOnce(usize) -> &'a Tensor) -> Input<'a> {
        self.numbers[side].map_or_else(|| tensor(self.input(side)).into(), Input::Number)
    }
}

impl Op for Arithmetic {
    fn name(&self) -> &'static str {
        self.kind.function().name
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let (a, b) = (&inputs[0], &inputs[inputs.len() - 1]);
        let misfit = || Error::op(self.name(), format!("{a:?} and {b:?} do not broadcast"));
        let shape = shape::broadcast(a.shape(), b.shape()).ok_or_else(misfit)?;
        match (self.kind, self.numbers) {
            (Kind::Mul, [None, None]) => {
                context.save_for(1, a);
                context.save_for(0, b);
            }
            (Kind::Div, [None, None]) => {
                context.save_for(1, a);
                context.save(b);
            }
            (Kind::Div, [Some(_), None]) => context.save(b),
            _ => {}
        }
        let out = Tensor::empty(&shape, self.dtype, a.device())?;
        let sides = [0, 1].map(|side| self.side(side, |input| &inputs[input]));
        self.kind.function().write(sides, &out).map(|()| out)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let value = |side| self.side(side, |slot| context.saved(slot));
        let gradient = |side| {
            context.gradient(self.input(side), |input| {
                if self.kind == Kind::Add || (self.kind, side) == (Kind::Sub, 0) {
                    return Ok(grad.clone());
                }
                // Terms that are still to be summed over a broadcast are not rounded first.
                let whole = input.shape[..] == *grad.shape();
                let out = grad.empty_like(if whole { input.dtype } else { input.dtype.wide() })?;
                match (self.kind, side) {
                    (Kind::Mul, _) => MUL.write([grad.into(), value(1 - side)], &out),
                    (Kind::Div, 0) => DIV.write([grad.into(), value(1)], &out),
                    (Kind::Div, _) => DIVISOR_GRAD.write([grad.into(), value(0), value(1)], &out),
                    _ => MUL.write([grad.into(), (-1.0).into()], &out),
                }?;
                Ok(out)
            })
        };
        (0..2).filter(|&side| self.numbers[side].is_none()).map(gradient).collect()
    }
}

macro_rules! operators {
    ($tensor:ty: $($trait:ident $method:ident),*) => {
        $(
            impl<T: Into<Operand>> std::ops::$trait<T> for $tensor {
                type Output = Result<Tensor>;

                fn $method(self, other: T) -> Result<Tensor> {
                    Kind::$trait.apply(self, other)
                }
            }

            impl std::ops::$trait<$tensor> for f64 {
                type Output = Result<Tensor>;

                fn $method(self, other: $tensor) -> Result<Tensor> {
                    Kind::$trait.apply(self, other)
                }
            }
        )*

        impl std::ops::Neg for $tensor {
            type Output = Result<Tensor>;

            fn neg(self) -> Result<Tensor> {
                Kind::Mul.apply(self, -1)
            }
        }
    };
}
operators!(Tensor: Add add, Sub sub, Mul mul, Div div);
operators!(&Tensor: Add add, Sub sub, Mul mul, Div div);
