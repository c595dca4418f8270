//! Running an op's forward pass, and adding it to the graph.

use std::sync::Arc;

use smallvec::SmallVec;

use super::op::{Forward, Input, Op};
use super::saved::{Origin, Saved};
use super::{Cast, Node};
use crate::base::error::require;
use crate::tensor::Context;
use crate::tensor::observer::{self, Detail, OpForward};
use crate::tensor::round::{Factor, Round};
use crate::{DType, Error, Precision, Result, Tensor};

/// Runs `op` on `tensors`, and adds it to the graph if a gradient can flow through it.
/// The [module's page](crate::custom) has an example.
pub fn apply(op: impl Op, tensors: &[&Tensor]) -> Result<Tensor> {
    apply_boxed(Box::new(op), tensors).map_err(|error| with_weights(error, tensors))
}

/// Makes an op's error name the parameters among its inputs.
#[cold]
fn with_weights(error: Error, tensors: &[&Tensor]) -> Error {
    tensors.iter().fold(error, |error, tensor| tensor.blame(error))
}

/// This function is not generic, so that it is compiled once for all ops.
fn apply_boxed(op: Box<dyn Op>, tensors: &[&Tensor]) -> Result<Tensor> {
    let together = tensors.iter().all(|tensor| tensor.device() == tensors[0].device());
    require!(together, op.name(), "the inputs are on different devices: {tensors:?}");
    let autocast = Context::read(|context| context.autocast.map(|precision| precision.forward));
    let context = Context::for_op(tensors);
    let autocast_recipe = context.autocast.filter(|recipe| recipe.is_simulated());
    let factors = autocast_recipe.map(|_| factors_of(&*op, tensors)).unwrap_or_default();
    let recipe = autocast_recipe.filter(|_| factors.iter().any(Option::is_some));
    recipe.map_or(Ok(()), Precision::check)?;
    let inside = Context { autocast: None, no_grad: true, inside_op: true, ..context.clone() };
    inside.enter(|| {
        // A simulated precision makes its random draws here: for each input, then for the gradient.
        let describe = |(i, tensor): (usize, &&Tensor)| {
            let round =
                recipe.and_then(|recipe| Some(Round::of_factor(factors[i]?, recipe, &context)));
            let cast = if round.is_some() { Cast::Widen } else { op.cast(i) };
            Input {
                node: tensor.node.clone().filter(|_| !context.no_grad),
                shape: tensor.layout.shape.clone(),
                strides: tensor.layout.strides.clone(),
                dtype: tensor.nominal_dtype(),
                cast_dtype: context.dtype(cast, tensor.dtype()),
                round,
                device: tensor.device(),
                is_weight: tensor.owner().is_some(),
            }
        };
        let inputs: Vec<Input> = tensors.iter().enumerate().map(describe).collect();
        let simulated =
            recipe.map(|recipe| Box::new((recipe, Round::of_factor(Factor::G, recipe, &context))));

        // A sharded weight is rounded before it travels, unless an observer wants to see that happen.
        let mut gathered = SmallVec::<[Option<Tensor>; 4]>::new();
        for (input, x) in inputs.iter().zip(tensors) {
            let gather = || {
                let narrows = input.cast_dtype.size() < x.dtype().size();
                let is_rounded = narrows && !observer::wanted(Detail::Values);
                x.gathered_as(if is_rounded { input.cast_dtype } else { x.dtype() })
            };
            gathered.push((x.is_sharded() && !op.is_view()).then(gather).transpose()?);
        }
        let present = gathered.iter().zip(tensors).map(|(whole, &x)| whole.as_ref().unwrap_or(x));
        let tensors = &SmallVec::<[&Tensor; 4]>::from_iter(present)[..];

        let mut operands = SmallVec::<[Tensor; 4]>::new();
        for (input, tensor) in inputs.iter().zip(tensors) {
            let is_left_to_op = input.round.is_some() && op.quantizes_operands();
            operands.push(if is_left_to_op {
                tensor.detach()
            } else {
                input.convert(&*op, tensor)?
            });
        }

        let at_start =
            (!context.inside_op && observer::wanted(Detail::Values)).then(Context::current);
        let mut forward = Forward::new(&*op, &inputs, recipe);
        let mut output = op.forward(&operands, &mut forward)?;
        if let Some(at_start) = at_start.filter(|_| !output.is_sharded()) {
            let unrounded = &|| {
                Context { widen_outputs: true, ..at_start.clone() }.replay(|| {
                    let wide = operands.iter().map(Tensor::widened).collect::<Result<Vec<_>>>()?;
                    op.forward(&wide, &mut Forward::new(&*op, &inputs, recipe))
                })
            };
            let event = OpForward {
                name: op.name(),
                inputs: tensors,
                operands: &operands,
                output: &output,
                unrounded,
            };
            observer::try_notify(|observer| observer.on_op(&event))?;
        }

        output.module = context.module;
        output.node = None;
        if output.dtype().is_float() && inputs.iter().any(|input| input.node.is_some()) {
            let mut node = Node::new(&context);
            node.gradient_use = forward.gradient_use;
            for (slot, &address) in forward.saved.iter().zip(&forward.addresses) {
                let origin = slot.as_ref().map(|x| Origin::of(x, address, &operands, &output));
                node.origins.push(origin.unwrap_or(Origin::Other));
            }
            node.saved = Saved::new(op.name(), forward.saved).into();
            node.simulated = simulated;
            node.autocast = autocast;
            node.inputs = inputs;
            node.op = Some(op);
            output.node = Some(Arc::new(node));
        }
        Ok(output)
    })
}

/// Says which inputs of `op` are the X or the W of its products. W is the factor that is a parameter.
/// In a matmul that has none, it is the second factor.
fn factors_of(op: &dyn Op, tensors: &[&Tensor]) -> Vec<Option<Factor>> {
    let is_factor =
        |i: usize| op.cast(i) == Cast::Autocast && tensors[i].dtype().wide() == DType::F32;
    let is_parameter = |i: usize| is_factor(i) && tensors[i].owner().is_some();
    let second_is_w = op.quantizes_operands() && !(0..tensors.len()).any(is_parameter);
    let factor = |i| if is_parameter(i) || i == 1 && second_is_w { Factor::W } else { Factor::X };
    (0..tensors.len()).map(|i| is_factor(i).then(|| factor(i))).collect()
}
