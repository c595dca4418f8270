//! The backward pass.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::observed::Observed;
use super::{Backward, Forward, Gradients, Input, Node, Op, apply};
use crate::base::error::require;
use crate::tensor::map::ADD;
use crate::tensor::observer::{self, Detail};
use crate::tensor::reduce::sum_to;
use crate::tensor::{Context, Role};
use crate::{DType, Error, Phase, Precision, Result, Tensor, ranks};

/// The nodes of a node's inputs.
pub(super) fn sources(node: &Node) -> impl Iterator<Item = &Arc<Node>> {
    node.inputs.iter().filter_map(|input| input.node.as_ref())
}

/// Finds the node of `root` and every node that it depends on, by id, back to the id `oldest`.
pub(super) fn ancestry(root: &Tensor, oldest: u64) -> BTreeMap<u64, &Arc<Node>> {
    let mut nodes = BTreeMap::new();
    let mut pending = Vec::from_iter(&root.node);
    while let Some(node) = pending.pop() {
        if node.id >= oldest && nodes.insert(node.id, node).is_none() {
            pending.extend(sources(node));
        }
    }
    nodes
}

/// The node from which a backward pass starts.
pub(super) fn root_of(root: &Tensor) -> Result<&Node> {
    let untracked = "the loss depends on no parameter or tracked tensor; was it made in no_grad?";
    root.node.as_deref().ok_or_else(|| Error::op("backward", untracked))
}

/// The nodes of the tensors whose gradients are asked for.
pub(super) fn nodes_of<'a>(inputs: &[&'a Tensor]) -> Result<Vec<&'a Node>> {
    let untracked = |input| Error::op("backward", format!("the input {input:?} is not tracked"));
    inputs.iter().map(|&input| input.node.as_deref().ok_or_else(|| untracked(input))).collect()
}

/// The id of each of a node's inputs, if that input is among `nodes`.
pub(super) fn input_ids(node: &Node, nodes: &BTreeMap<u64, &Arc<Node>>) -> Vec<Option<u64>> {
    let ids = node.inputs.iter().map(|input| Some(input.node.as_ref()?.id));
    ids.map(|id| id.filter(|id| nodes.contains_key(id))).collect()
}

/// Whether a backward pass from `root` could make a gradient in `dtype`.
pub(crate) fn passes_through(root: &Tensor, dtype: DType) -> bool {
    let takes = |x: &Input| x.node.is_some() && [x.dtype, x.cast_dtype].contains(&dtype);
    root.dtype() == dtype || ancestry(root, 0).values().any(|node| node.inputs.iter().any(takes))
}

/// Whether any op that led to `root` ran in `precision`, either under its autocast or on 16-bit
/// tensors of its dtype.
pub(crate) fn ran_in(root: &Tensor, precision: Precision) -> bool {
    let is_cast = |node: &&Arc<Node>| node.op.is_some() && node.autocast == Some(precision.forward);
    ancestry(root, 0).values().any(is_cast)
        || precision.dtype().has_16_bits() && passes_through(root, precision.dtype())
}

/// Whether any op that led to `root` emulated a format, and did not multiply on FP8 tensor cores.
pub(crate) fn was_emulated(root: &Tensor) -> bool {
    let is_emulated =
        |node: &&Arc<Node>| node.simulated.is_some() && node.gradient_use.fp8_orders == [false; 2];
    ancestry(root, 0).values().any(is_emulated)
}

/// Finds the nodes on a path from `root` to a target, by id.
pub(super) fn between<'a>(root: &'a Tensor, targets: &[&Node]) -> BTreeMap<u64, &'a Arc<Node>> {
    let targets: HashSet<u64> = targets.iter().map(|target| target.id).collect();
    let mut nodes = ancestry(root, targets.iter().copied().min().unwrap_or(u64::MAX));
    let mut kept = HashSet::new();
    nodes.retain(|id, node| {
        let leads = targets.contains(id) || sources(node).any(|from| kept.contains(&from.id));
        leads && kept.insert(*id)
    });
    nodes
}

/// Sorts nodes from the newest to the oldest. A leaf comes right after the oldest op that reads it,
/// since its gradient is complete by then and can be handed over early.
fn in_order<'a>(nodes: &BTreeMap<u64, &'a Arc<Node>>) -> Vec<&'a Arc<Node>> {
    let mut order = Vec::new();
    let mut seen = HashSet::new();
    for node in nodes.values().filter(|node| node.op.is_some() || nodes.len() == 1) {
        let is_new = |leaf: &&Arc<Node>| {
            leaf.op.is_none() && nodes.contains_key(&leaf.id) && seen.insert(leaf.id)
        };
        order.extend(sources(node).filter(is_new).chain([*node]));
    }
    order.reverse();
    order
}

/// Returns the indices of the `targets` that [`run`] will reach from `root`, in the order in which it
/// hands their gradients over.
pub(crate) fn order_of(root: &Tensor, targets: &[&Node]) -> Vec<usize> {
    let indices: HashMap<u64, usize> = targets.iter().map(|target| target.id).zip(0..).collect();
    let order = in_order(&between(root, targets));
    order.into_iter().filter_map(|node| indices.get(&node.id).copied()).collect()
}

/// Passes `seed`, the gradient of `root`, back through the graph. For each of `targets` that it
/// reaches, it calls `receive` with the target's index and its gradient.
///
/// Nodes run from the newest to the oldest, so gradients are summed in an order that the forward
/// pass fixed.
pub(crate) fn run(
    root: &Tensor,
    seed: Tensor,
    targets: &[&Node],
    mut receive: impl FnMut(usize, Tensor) -> Result<()>,
) -> Result<()> {
    observer::try_notify(|observer| observer.on_loss(root))?;
    let root_id = root_of(root)?.id;
    let mut indices = HashMap::<u64, Vec<usize>>::new();
    for (index, target) in targets.iter().enumerate() {
        indices.entry(target.id).or_default().push(index);
    }
    let nodes = between(root, targets);
    let mut grads = HashMap::from([(root_id, seed)]);
    let context = Context { phase: Phase::Backward, ..Context::internal() };
    for node in in_order(&nodes) {
        let Some(grad) = grads.remove(&node.id) else { continue };
        let indices = indices.get(&node.id);
        Context { module: node.module, tf32: node.tf32, ..context.clone() }.enter(|| {
            observer::try_notify(|observer| {
                observer.on_gradient(node.id, &grad, indices.is_some())
            })?;
            indices.into_iter().flatten().try_for_each(|&index| receive(index, grad.clone()))?;
            propagate(node, grad, &nodes, &mut grads)
        })?;
    }
    ranks::free_gathered()
}

/// Runs the backward pass of a node's op, and adds the results to the gradients of its inputs in
/// `grads`. Only the inputs that are among `nodes` get a gradient.
fn propagate(
    node: &Node,
    grad: Tensor,
    nodes: &BTreeMap<u64, &Arc<Node>>,
    grads: &mut HashMap<u64, Tensor>,
) -> Result<()> {
    let ids = input_ids(node, nodes);
    let wanted: Vec<_> = ids.iter().map(Option::is_some).collect();
    let Some(op) = node.op.as_deref().filter(|_| wanted.contains(&true)) else { return Ok(()) };
    let saved = node.saved.lock().take(op.name())?;
    // An input may already have a gradient from newer ops. The op may take that out of its cell and
    // add to it in its own kernel. If the op leaves it there, it is added below.
    let earlier: Vec<_> = ids.iter().map(|id| grads.remove(id.as_ref()?)).collect();
    let earlier_for_observers = observer::wanted(Detail::Values).then(|| earlier.clone());
    let earlier: Vec<_> = earlier.into_iter().map(Cell::new).collect();
    let context = Backward {
        inputs: &node.inputs,
        wanted: &wanted,
        saved: &saved,
        tied: None,
        earlier: &earlier,
        op,
        recipe: node.simulated.as_ref().map(|x| x.0),
        round: node.simulated.as_ref().map(|x| &x.1),
    };
    let mut results = op.backward(&grad, &context)?.into_iter();
    // Unless an observer needs them, the gradient and the saved tensors are freed here.
    let mut observed = earlier_for_observers.map(move |earlier| Observed {
        grad,
        saved,
        earlier,
        inputs: Vec::new(),
    });

    for (i, input) in node.inputs.iter().enumerate() {
        let result = results.next().flatten();
        let Some(id) = ids[i] else { continue };
        let returned = input.accept(op, result)?;
        // If the op broadcast this input, its gradient is summed back to the input's shape.
        let mut total = sum_to(&returned, &input.shape, input.dtype)?;
        // The gradient is back in `grads` if the op has this input twice.
        if let Some(earlier) = earlier[i].take().or_else(|| grads.remove(&id)) {
            total = ADD.to(input.dtype, [&earlier, &total])?;
        }
        if let Some(observed) = &mut observed {
            observed.add(i, input, returned, total.clone());
        }
        let is_parameter = input.is_weight && nodes[&id].op.is_none();
        grads.insert(id, if is_parameter { total.with_role(Role::Gradient) } else { total });
    }
    observed.map_or(Ok(()), |observed| observed.report(node, op))
}

impl Tensor {
    /// Computes the gradient of this one-element tensor with respect to each of `inputs`, which come from
    /// [`Tensor::tracked`], [`Parameter::value`](crate::Parameter::value) or ops on those. It is
    /// zero for an input that this tensor does not depend on.
    ///
    /// The pass frees what the graph saved, so it runs once per forward pass. A backward pass
    /// through a result is an error, unless it was detached: see [`Tensor::gradients_with_graph`].
    pub fn gradients(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        require!(self.len() == 1, "backward", "the loss must have one element, not be {self:?}");
        self.gradients_from(&Tensor::ones(self.shape(), self.dtype(), self.device())?, inputs)
    }

    /// Does what [`Tensor::gradients`] does, for a tensor of any shape whose own gradient is `seed`.
    pub fn gradients_from(&self, seed: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let fits = seed.shape() == self.shape() && seed.device() == self.device();
        require!(fits, "backward", "the gradient {seed:?} does not fit {self:?}");
        let targets = nodes_of(inputs)?;
        let mut found = vec![None; inputs.len()];
        run(self, seed.cast(self.dtype())?, &targets, |index, grad| {
            found[index] = Some(grad);
            Ok(())
        })?;
        let zeros = |x: &Tensor| Tensor::zeros(x.shape(), x.dtype(), x.device());
        let results =
            found.into_iter().zip(inputs).map(|(grad, x)| grad.map_or_else(|| zeros(x), Ok));
        results.map(|grad| apply(Derivative(grad?), &[self, seed])).collect()
    }
}

/// Ties a gradient to the graph that it depends on, so that a second pass does not silently take
/// it for a constant.
struct Derivative(Tensor);

impl Op for Derivative {
    fn name(&self) -> &'static str {
        "gradients"
    }

    fn forward(&self, _: &[Tensor], _: &mut Forward) -> Result<Tensor> {
        Ok(self.0.clone())
    }

    fn backward(&self, _: &Tensor, _: &Backward) -> Result<Gradients> {
        let reason = "a second derivative needs gradients_with_graph or derivative in place of \
                      gradients; to use a gradient as a constant, detach it";
        Err(Error::op(self.name(), reason))
    }
}
