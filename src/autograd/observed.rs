//! Showing one op's backward pass to the observers. An ordinary step does not come here.

use super::offloaded::Slots;
use super::{Backward, Input, Node, Op};
use crate::tensor::observer::{self, InputGradient, OpBackward};
use crate::tensor::{Context, SavedTensor};
use crate::{Result, Tensor};

/// What an op's backward pass read and returned, kept until the observers have seen it.
pub(super) struct Observed {
    /// The gradient of the op's result.
    pub grad: Tensor,
    pub saved: Slots,
    /// The gradient that each input had from newer ops.
    pub earlier: Vec<Option<Tensor>>,
    pub inputs: Vec<InputGradient>,
}

impl Observed {
    /// Notes the gradient that the op `returned` for an input, and that input's `total` with it.
    pub fn add(&mut self, index: usize, input: &Input, returned: Tensor, total: Tensor) {
        let &Input { dtype, is_weight, .. } = input;
        let earlier = self.earlier[index].clone();
        self.inputs.push(InputGradient { index, dtype, is_weight, earlier, returned, total });
    }

    /// Tells the observers of the pass, and lets them run it again in FP32.
    pub fn report(self, node: &Node, op: &dyn Op) -> Result<()> {
        let Self { grad, saved, earlier, inputs } = &self;
        let unrounded = &|indices: &[usize]| {
            Context { widen_outputs: true, ..Context::current() }.replay(|| {
                let widened = |x: Option<&Tensor>| x.map(Tensor::widened).transpose();
                let saved =
                    saved.iter().map(|x| Ok(widened(x.as_deref())?.as_ref().map(SavedTensor::new)));
                let earlier = earlier.iter().map(|x| Ok(widened(x.as_ref())?.into()));
                let context = Backward {
                    inputs: &node.inputs,
                    wanted: &Vec::from_iter((0..node.inputs.len()).map(|i| indices.contains(&i))),
                    saved: &saved.collect::<Result<Vec<_>>>()?,
                    tied: None,
                    earlier: &earlier.collect::<Result<Vec<_>>>()?,
                    op,
                    recipe: node.simulated.as_ref().map(|x| x.0),
                    round: node.simulated.as_ref().map(|x| &x.1),
                };
                op.backward(&grad.widened()?, &context)
            })
        };
        let event = OpBackward { name: op.name(), grad, inputs, unrounded };
        observer::try_notify(|observer| observer.on_backward(&event))
    }
}
