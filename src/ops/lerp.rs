//! Linear interpolation, in one kernel.

use super::pointwise::{BinaryArgs, Operand};
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::tensor::map::{Function, Input, function};
use crate::{DType, Result, Tensor};

/// The formula starts from the nearer end, so that the weights 0 and 1 give the ends exactly.
static LERP: Function<3> = function!("lerp", |start, end, weight| if weight < 0.5 {
    weight.mul_add(end - start, start)
} else {
    (weight - 1.0).mul_add(end - start, end)
});

impl Tensor {
    /// Computes (1 − `weight`)·`self` + `weight`·`end`, where `weight` is a number or a tensor. The
    /// tensors broadcast and promote as in a sum, and integers give FP32.
    ///
    /// ```
    /// # use halfstep::{Device, Tensor};
    /// let start = Tensor::from_slice(&[0.0f32, 8.0], &[2], Device::Cpu)?;
    /// let end = Tensor::from_slice(&[4.0f32, 4.0], &[2], Device::Cpu)?;
    /// assert_eq!(start.lerp(&end, 0.25)?.to_vec::<f32>()?, [1.0, 7.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn lerp(&self, end: &Self, weight: impl Into<Operand>) -> Result<Self> {
        let operands = [end.into(), weight.into()];
        let (_, mut tensors) = BinaryArgs::of(&operands);
        tensors.insert(0, self);
        let dtype = tensors.iter().map(|x| x.dtype()).fold(DType::U8, DType::promote);
        let dtype = if dtype.is_float() { dtype } else { DType::F32 };
        autograd::apply(Lerp { weight: operands[1].number(), dtype }, &tensors)
    }
}

/// The op of [`Tensor::lerp`]. A weight that is no number is its third input.
struct Lerp {
    weight: Option<f64>,
    dtype: DType,
}

impl Op for Lerp {
    fn name(&self) -> &'static str {
        LERP.name
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        if let [start, end, weight] = inputs {
            context.save_for(2, start);
            context.save_for(2, end);
            context.save(weight);
        }
        let weight = self.weight.map_or_else(|| Input::Tensor(&inputs[2]), Input::Number);
        LERP.to(self.dtype, [Input::Tensor(&inputs[0]), Input::Tensor(&inputs[1]), weight])
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let input = |i| context.saved(i)?.to_dtype(self.dtype.wide());
        let grad = &grad.to_dtype(grad.dtype().wide())?;
        Ok(match self.weight {
            Some(weight) => vec![
                context.gradient(0, |_| grad * (1.0 - weight))?,
                context.gradient(1, |_| grad * weight)?,
            ],
            None => vec![
                context.gradient(0, |_| grad * (1.0 - input(2)?))?,
                context.gradient(1, |_| grad * input(2)?)?,
                context.gradient(2, |_| grad * (input(1)? - input(0)?))?,
            ],
        })
    }
}
