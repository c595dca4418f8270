//! Comparisons, and the op that selects by their results.

use super::pointwise::{BinaryArgs, Operand};
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::base::error::require;
use crate::device::math::Number;
use crate::tensor::map::{Function, IF_ELSE, function};
use crate::{DType, Result, Tensor};

#[inline(always)]
pub(super) fn truth<C: Number>(holds: bool) -> C {
    if holds { C::one() } else { C::zero() }
}

fn compare(function: &Function<2>, a: &Tensor, b: impl Into<Operand>) -> Result<Tensor> {
    let operands = [a.into(), b.into()];
    let (sides, tensors) = BinaryArgs::of(&operands);
    let other = tensors[tensors.len() - 1];
    require!(
        a.device() == other.device(),
        function.name,
        "the inputs are on different devices: {tensors:?}"
    );
    // An integer tensor is compared with a float as a float. The kernel would not convert it, since
    // its result is U8.
    let a = if tensors.len() == 1 { &a.cast(sides.dtype)? } else { a };
    let side = |side| sides.rounded().get(side, |input| Ok([a, other][input]));
    function.to(DType::U8, [side(0)?, side(1)?])
}

/// Comparisons return U8, with 1 where they hold. NaN is unequal to everything.
impl Tensor {
    /// Tests whether each element is less than `other`.
    pub fn lt(&self, other: impl Into<Operand>) -> Result<Self> {
        compare(&function!("lt", |a, b| truth(a < b), integers: truth(a < b)), self, other)
    }

    /// Tests whether each element is at most `other`.
    pub fn le(&self, other: impl Into<Operand>) -> Result<Self> {
        compare(&function!("le", |a, b| truth(a <= b), integers: truth(a <= b)), self, other)
    }

    /// Tests whether each element is greater than `other`.
    pub fn gt(&self, other: impl Into<Operand>) -> Result<Self> {
        compare(&function!("gt", |a, b| truth(a > b), integers: truth(a > b)), self, other)
    }

    /// Tests whether each element is at least `other`.
    pub fn ge(&self, other: impl Into<Operand>) -> Result<Self> {
        compare(&function!("ge", |a, b| truth(a >= b), integers: truth(a >= b)), self, other)
    }

    /// Tests whether each element equals `other`.
    pub fn eq(&self, other: impl Into<Operand>) -> Result<Self> {
        compare(&function!("eq", |a, b| truth(a == b), integers: truth(a == b)), self, other)
    }

    /// Tests whether each element differs from `other`.
    pub fn ne(&self, other: impl Into<Operand>) -> Result<Self> {
        compare(&function!("ne", |a, b| truth(a != b), integers: truth(a != b)), self, other)
    }

    /// Returns `yes` where this U8 tensor is not 0, and `no` elsewhere, as PyTorch's `where` does.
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
        let (sides, mut tensors) = BinaryArgs::of(&operands);
        tensors.push(self);
        autograd::apply(IfElse(sides), &tensors)
    }
}

/// The op of [`Tensor::if_else`]. The condition is its last input.
struct IfElse(BinaryArgs);

impl Op for IfElse {
    fn name(&self) -> &'static str {
        "if_else"
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let condition = &inputs[inputs.len() - 1];
        let side = |side| self.0.get(side, |i| Ok(&inputs[i]));
        context.save(condition);
        IF_ELSE.to(self.0.dtype, [condition.into(), side(0)?, side(1)?])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let condition = context.saved(0)?;
        let masked =
            |side| if side == 0 { condition.if_else(grad, 0) } else { condition.if_else(0, grad) };
        let tensors = (0..2).filter_map(|side| Some((self.0.input(side)?, side)));
        tensors.map(|(input, side)| context.gradient(input, |_| masked(side))).collect()
    }
}
