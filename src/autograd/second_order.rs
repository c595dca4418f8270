//! A backward pass that builds a graph of its own, so that gradients can be differentiated again.
//!
//! The forward pass needs no preparation, though a few fused ops save their inputs for this alone. The
//! tensors that an op saved are outside the graph, so this pass first *ties* them to the nodes that they
//! came from. It then calls [`Op::differentiable_backward`], whose ops are recorded like those of a
//! forward pass.
//!
//! Gradients are FP32 throughout this pass, since no loss scale protects them yet. Only the products
//! of an op that ran in BF16 are computed in BF16 again. The loss scale applies to the later, plain
//! backward pass, which goes through both graphs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::backward::{ancestry, between, input_ids, nodes_of, root_of};
use super::saved::{Origin, SAVING};
use super::{Backward, Cast, Forward, Gradients, Input, Node, Op, apply};
use crate::base::error::require;
use crate::tensor::Context;
use crate::{DType, Error, Precision, Result, Tensor};

impl Tensor {
    /// Does what [`Tensor::gradients`] does, and makes the gradients part of the graph, so that a loss
    /// can depend on them. PyTorch calls this `create_graph=True`. The graph is not freed.
    ///
    /// The gradients are FP32 or wider. It is an error if this tensor was not computed from an input,
    /// unless it holds derivatives already: one that does not vary with an input has zeros for it.
    ///
    /// ```
    /// use halfstep::{Device, Tensor};
    ///
    /// let x = Tensor::from_slice(&[2.0f32], &[], Device::Cpu)?.tracked()?;
    /// let slope = x.pow(3)?.gradients_with_graph(&[&x])?.remove(0);
    /// assert_eq!(slope.gradients(&[&x])?[0].item()?, 12.0);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn gradients_with_graph(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        require!(self.len() == 1, "backward", "the loss must have one element, not be {self:?}");
        require!(
            SAVING.with_borrow(|saving| saving.run.is_none()),
            "backward",
            "gradients cannot be taken inside recompute; recompute the forward pass alone"
        );
        let seed = Tensor::ones(self.shape(), self.dtype().wide(), self.device())?;
        let gradients = run(self, seed, &nodes_of(inputs)?)?;
        let finish = |(gradient, x): (Option<Tensor>, &&Tensor)| {
            let gradient = gradient.map_or_else(|| unreached(self, x), Ok)?;
            // A gradient that is constant has derivatives too, which are zero.
            let gradient = if gradient.node.is_some() { gradient } else { gradient.tracked()? };
            apply(Tie::Derivative, &[&gradient])
        };
        let context = Context { no_grad: false, ..Context::current() };
        context.enter(|| gradients.into_iter().zip(inputs).map(finish).collect())
    }

    /// Returns the gradient of the sum of this tensor with respect to `x`, [as part of the
    /// graph](Tensor::gradients_with_graph). If each row of this tensor depends only on the same row
    /// of `x`, that is each row's derivative.
    ///
    /// ```
    /// use halfstep::{Device, Tensor};
    ///
    /// let x = Tensor::from_slice(&[1.0f32, 2.0], &[2], Device::Cpu)?.tracked()?;
    /// let curvature = x.pow(3)?.derivative(&x)?.derivative(&x)?;
    /// assert_eq!(curvature.to_vec::<f32>()?, [6.0, 12.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn derivative(&self, x: &Tensor) -> Result<Tensor> {
        let context = Context { no_grad: false, ..Context::current() };
        Ok(context.enter(|| self.sum(..))?.gradients_with_graph(&[x])?.remove(0))
    }
}

/// Returns the gradient of `root` with respect to a tensor `x` that the backward pass did not reach.
fn unreached(root: &Tensor, x: &Tensor) -> Result<Tensor> {
    let is_derivative =
        |node: &&Arc<Node>| node.op.as_ref().is_some_and(|op| op.name() == Tie::Derivative.name());
    require!(
        ancestry(root, 0).values().any(is_derivative),
        "derivative",
        "the result was not computed from {x:?}; track or slice that tensor before the forward pass, \
         and give that very tensor to the model"
    );
    Tensor::zeros(x.shape(), x.dtype().wide(), x.device())
}

/// Passes `seed`, the gradient of `root`, back to `targets`, in the order of a plain backward pass.
fn run(root: &Tensor, seed: Tensor, targets: &[&Node]) -> Result<Gradients> {
    let mut grads = HashMap::from([(root_of(root)?.id, seed)]);
    let nodes = between(root, targets);
    let mut found = vec![None; targets.len()];
    for node in nodes.values().rev() {
        let Some(grad) = grads.remove(&node.id) else { continue };
        for (found, _) in found.iter_mut().zip(targets).filter(|(_, x)| x.id == node.id) {
            *found = Some(grad.clone());
        }
        context_of(node).enter(|| propagate(node, &grad, &nodes, &mut grads))?;
    }
    Ok(found)
}

/// The context in which the backward pass of a node's op is recorded.
fn context_of(node: &Node) -> Context {
    let op = node.op.as_deref();
    let is_bf16_factor = |(i, input): (usize, &Input)| {
        let dtype = node.simulated.as_ref().map_or(input.cast_dtype, |x| x.0.dtype());
        dtype == DType::BF16 && op.is_some_and(|op| op.cast(i) == Cast::Autocast)
    };
    Context {
        autocast: node.inputs.iter().enumerate().any(is_bf16_factor).then_some(Precision::BF16),
        tf32: node.tf32,
        module: node.module,
        no_grad: false,
        differentiating: op.map(Op::name),
        ..Context::current()
    }
}

/// Records the backward pass of a node's op, and adds the results to the gradients of its inputs in
/// `grads`. Only the inputs that are among `nodes` get a gradient.
fn propagate(
    node: &Arc<Node>,
    grad: &Tensor,
    nodes: &BTreeMap<u64, &Arc<Node>>,
    grads: &mut HashMap<u64, Tensor>,
) -> Result<()> {
    let ids = input_ids(node, nodes);
    let wanted: Vec<_> = ids.iter().map(Option::is_some).collect();
    let Some(op) = node.op.as_deref().filter(|_| wanted.contains(&true)) else { return Ok(()) };
    let saved = node.saved.lock().share(op.name())?;
    let slots = saved.iter().zip(&node.origins);
    let tied = slots.map(|(x, &origin)| x.as_ref().map(|x| tie(node, op, origin, x)).transpose());
    let context = Backward {
        inputs: &node.inputs,
        wanted: &wanted,
        saved: &saved,
        tied: Some(&tied.collect::<Result<Vec<_>>>()?),
        earlier: &[],
        op,
        recipe: None,
        round: None,
    };
    let mut results = op.differentiable_backward(grad, &context)?.into_iter();
    for (input, id) in node.inputs.iter().zip(ids) {
        let result = results.next().flatten();
        let Some(id) = id else { continue };
        let returned = input.accept(op, result)?;
        let total = sum_to(&returned.to_dtype(input.dtype.wide())?, &input.shape)?;
        let total = if let Some(earlier) = grads.remove(&id) { (earlier + total)? } else { total };
        grads.insert(id, total);
    }
    Ok(())
}

/// Undoes a broadcast from `shape`, within the graph.
fn sum_to(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    if x.len() == shape.iter().product::<usize>() {
        return x.reshape(shape);
    }
    let added = x.rank() - shape.len();
    let summed = (0..x.rank()).filter(|&axis| axis < added || shape[axis - added] == 1);
    x.sum(&Vec::from_iter(summed.map(|axis| axis as isize))[..])?.reshape(shape)
}

/// Returns a tensor that the op of `node` saved, as a part of the graph.
fn tie(node: &Arc<Node>, op: &dyn Op, origin: Origin, saved: &Tensor) -> Result<Tensor> {
    match origin {
        _ if !saved.dtype().is_float() => Ok(saved.detach()),
        Origin::Input(i) => tied(Tie::Input, &node.inputs[i..=i], saved),
        Origin::Output => {
            let mut output = saved.detach();
            output.node = Some(node.clone());
            output.to_dtype(saved.dtype().wide())
        }
        Origin::Other => tied(Tie::Unknown(op.name()), &node.inputs, saved),
    }
}

/// Returns `values`, widened, as the result of a new node that has these `inputs`.
fn tied(tie: Tie, inputs: &[Input], values: &Tensor) -> Result<Tensor> {
    let is_narrow = values.dtype().has_16_bits();
    let mut result = if is_narrow { values.copied(DType::F32)? } else { values.detach() };
    if inputs.iter().any(|input| input.node.is_some()) {
        let mut node = Context::read(Node::new);
        node.inputs = inputs.to_vec();
        node.op = Some(Box::new(tie));
        result.node = Some(Arc::new(node));
    }
    Ok(result)
}

/// The op of a node that links a tensor to the graph, and computes nothing.
enum Tie {
    /// The tensor has the values of the node's one input.
    Input,
    /// The op with this name computed the tensor from the node's inputs, in a way that is not known.
    Unknown(&'static str),
    /// The tensor is the node's one input, marked as a result of [`Tensor::gradients_with_graph`].
    Derivative,
}

impl Op for Tie {
    fn name(&self) -> &'static str {
        if let Self::Derivative = self { "derivative" } else { "saved" }
    }

    fn forward(&self, inputs: &[Tensor], _: &mut Forward) -> Result<Tensor> {
        Ok(inputs[0].clone())
    }

    fn backward(&self, grad: &Tensor, _: &Backward) -> Result<Gradients> {
        let Self::Unknown(op) = self else { return Ok(vec![Some(grad.clone())]) };
        let reason = "a second derivative cannot pass through a saved tensor that is neither an \
                      input nor the result; save the inputs and compute that tensor in backward, \
                      or implement differentiable_backward";
        Err(Error::op(op, reason))
    }
}

/// These methods serve [`Op::differentiable_backward`].
impl Backward<'_> {
    /// Returns the op's input with this index as a part of the graph, in FP32 or wider. `values` are
    /// that input's elements as the op saved them, in any shape.
    pub fn input(&self, input: usize, values: &Tensor) -> Result<Tensor> {
        let inputs = self.inputs.get(input..=input).unwrap_or_default();
        let fits =
            inputs.first().is_some_and(|x| values.len() == x.shape.iter().product::<usize>());
        require!(fits, self.op.name(), "{values:?} cannot be input {input} of {:?}", self.inputs);
        tied(Tie::Input, inputs, &values.reshaped(&inputs[0].shape)?)
    }

    /// Computes the op's gradients by differentiating `function`, which computes the op's result
    /// from other ops. `values` has an entry for each of the op's inputs, as [`Backward::input`] takes
    /// it. An input on which no gradient depends, such as a bias, may be `None`, and then reads as zeros.
    pub fn composed(
        &self,
        grad: &Tensor,
        values: &[Option<&Tensor>],
        function: impl FnOnce(&[Tensor]) -> Result<Tensor>,
    ) -> Result<Gradients> {
        let mut inputs = Vec::new();
        for (i, (input, values)) in self.inputs.iter().zip(values).enumerate() {
            let dtype = if input.dtype.is_float() { input.dtype.wide() } else { input.dtype };
            let zeros = || Tensor::zeros(&input.shape, dtype, input.device);
            inputs.push(self.input(i, &values.map_or_else(zeros, |x| Ok(x.detach()))?)?);
        }
        let result = function(&inputs)?;
        let fits = result.shape() == grad.shape();
        require!(fits, self.op.name(), "the composed form gives {result:?}, but the op {grad:?}");
        let wanted = Vec::from_iter((0..inputs.len()).filter(|&i| self.wants(i)));
        let targets = Vec::from_iter(wanted.iter().map(|&i| &inputs[i]));
        let mut gradients = vec![None; inputs.len()];
        for (i, gradient) in
            wanted.into_iter().zip(run(&result, grad.clone(), &nodes_of(&targets)?)?)
        {
            let zeros = || Tensor::zeros(inputs[i].shape(), inputs[i].dtype(), inputs[i].device());
            gradients[i] = Some(gradient.map_or_else(zeros, Ok)?);
        }
        Ok(gradients)
    }
}
