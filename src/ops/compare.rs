//! Comparisons, and choosing by their results.

use super::pointwise::{Operand, Sides};
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::base::error::require;
use crate::device::math::Number;
use crate::tensor::map::{Function, IF_ELSE, function};
use crate::{DType, Result, Tensor};

#[inline(always)]
pub(super) fn truth<C: Number>(holds: bool) -> C {
    if holds { C::one() } else { C::zero() }
}

static LT: Function<2> = function!("lt", |a, b| truth(a < b), integers: truth(a < b));
static LE: Function<2> = function!("le", |a, b| truth(a <= b), integers: truth(a <= b));
static GT: Function<2> = function!("gt", |a, b| truth(a > b), integers: truth(a > b));
static GE: Function<2> = function!("ge", |a, b| truth(a >= b), integers: truth(a >= b));
static EQ: Function<2> = function!("eq", |a, b| truth(a == b), integers: truth(a == b));
static NE: Function<2> = function!("ne", |a, b| truth(a != b), integers: truth(a != b));

fn compare(function: &Function<2>, a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Tensor> {
    let operands = [a.into(), b.into()];
    let (sides, tensors) = Sides::of(&operands);
    let (first, last) = (tensors[0], tensors[tensors.len() - 1]);
    require!(
        first.device() == last.device(),
        function.name,
        "the inputs are on different devices: {tensors:?}"
    );
    // Integers meet a float number as floats, which the U8 result would not bring about.
    let first = if tensors.len() == 1 { &first.cast(sides.dtype)? } else { first };
    let side = |side| sides.rounded().get(side, |input| Ok([first, last][input]));
    function.to(DType::U8, [side(0)?, side(1)?])
}

/// Comparisons give U8, with 1 where they hold. NaN is unequal to everything.
impl Tensor {
    /// Where this is less than `other`.
    pub fn lt(&self, other: impl Into<Operand>) -> Result<Self> {
        compare(&LT, self, other)
    }

    /// Where this is at most `other`.
    pub fn le(&self, other: impl Into<Operand>) -> Result<Self> {
        compare(&LE, self, other)
    }

    /// Where this is greater than `other`.
    pub fn gt(&self, other: impl Into<Operand>) -> Result<Self> {
        compare(&GT, self, other)
    }

    /// Where this is at least `other`.
    pub fn ge(&self, other: impl Into<Operand>) -> Result<Self> {
        compare(&GE, self, other)
    }

    /// Where this equals `other`.
    pub fn eq(&self, other: impl Into<Operand>) -> Result<Self> {
        compare(&EQ, self, other)
    }

    /// Where this differs from `other`.
    pub fn ne(&self, other: impl Into<Operand>) -> Result<Self> {
        compare(&NE, self, other)
    }

    /// `yes` where this U8 tensor is not 0, and `no` elsewhere: PyTorch's `where`.
    ///
    /// ```
    /// # use halfstep::{Device, Tensor};
    /// let x = Tensor::arange(0..4, Device::Cpu)?;
    /// assert_eq!(x.lt(2)?.if_else(&x, -1)?.to_vec::<i64>()?, [0, 1, -1, -1]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn if_else(&self, yes: impl Into<Operand>, no: impl Into<Operand>) -> Result<Self> {
        require!(self.dtype() == DType::U8, "if_else", "the condition must be u8, not {self:?}");
        let operands = [yes.into(), no.into()];
        let (sides, mut tensors) = Sides::of(&operands);
        tensors.push(self);
        autograd::apply(IfElse(sides), &tensors)
    }
}

/// The condition is the last input.
struct IfElse(Sides);

impl Op for IfElse {
    fn name(&self) -> &'static str {
        "if_else"
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let (condition, side) =
            (&inputs[inputs.len() - 1], |side| self.0.get(side, |i| Ok(&inputs[i])));
        context.save(condition);
        IF_ELSE.to(self.0.dtype, [condition.into(), side(0)?, side(1)?])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let condition = context.saved(0)?.into();
        let masked = [[condition, grad.into(), 0.0.into()], [condition, 0.0.into(), grad.into()]];
        let tensors = (0..2).filter_map(|side| Some((self.0.input(side)?, masked[side])));
        tensors
            .map(|(input, masked)| context.gradient(input, |_| IF_ELSE.like(grad, masked)))
            .collect()
    }
}
