//! The backward pass.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Backward, Forward, Gradients, Mode, Node, Op, apply, culprit, watch};
use crate::error::require;
use crate::tensor::Role;
use crate::tensor::launch::ORIGIN;
use crate::tensor::map::ADD;
use crate::tensor::reduce::sum_to;
use crate::{DType, Error, Phase, Precision, Result, Tensor};

fn sources(node: &Node) -> impl Iterator<Item = &Node> {
    node.inputs.iter().filter_map(|input| input.node.as_deref())
}

/// `root` and every node that it depends on, by id.
fn ancestry(root: &Node) -> BTreeMap<u64, &Node> {
    let (mut nodes, mut pending) = (BTreeMap::new(), vec![root]);
    while let Some(node) = pending.pop() {
        if nodes.insert(node.id, node).is_none() {
            pending.extend(sources(node));
        }
    }
    nodes
}

/// Whether a backward pass from `root` could make a gradient in `dtype`.
pub(crate) fn passes_through(root: &Tensor, dtype: DType) -> bool {
    let takes = |node: &&Node| {
        node.inputs.iter().any(|x| x.node.is_some() && [x.dtype, x.taken].contains(&dtype))
    };
    root.dtype() == dtype
        || root.node.as_ref().is_some_and(|root| ancestry(root).values().any(takes))
}

/// Whether any op that led to `root` ran in `precision`: under its autocast, or on 16-bit tensors
/// of its dtype.
pub(crate) fn ran_in(root: &Tensor, precision: Precision) -> bool {
    let is_cast = |node: &&Node| node.op.is_some() && node.autocast == Some(precision.forward);
    root.node.as_ref().is_some_and(|root| ancestry(root).values().any(is_cast))
        || precision.dtype().has_16_bits() && passes_through(root, precision.dtype())
}

/// The nodes on a path from `root` to a target, by id.
fn between<'a>(root: &'a Node, targets: &HashMap<u64, Vec<usize>>) -> BTreeMap<u64, &'a Node> {
    let (mut nodes, mut kept) = (ancestry(root), HashSet::new());
    nodes.retain(|id, node| {
        let leads = targets.contains_key(id) || sources(node).any(|from| kept.contains(&from.id));
        leads && kept.insert(*id)
    });
    nodes
}

/// Newest first, but a leaf comes right after the oldest op that reads it, since its gradient is whole by then.
fn in_order<'a>(nodes: &BTreeMap<u64, &'a Node>) -> Vec<&'a Node> {
    let (mut order, mut seen) = (Vec::new(), HashSet::new());
    for node in nodes.values().filter(|node| node.op.is_some() || nodes.len() == 1) {
        let is_new = |leaf: &&Node| {
            leaf.op.is_none() && nodes.contains_key(&leaf.id) && seen.insert(leaf.id)
        };
        order.extend(sources(node).filter(is_new).chain([*node]));
    }
    order.reverse();
    order
}

/// Passes `seed`, the gradient of `root`, back through the graph, and calls `receive` with the
/// place and the gradient of each target that it reaches.
///
/// Nodes run newest first, so gradients are summed in an order that the forward pass fixed.
pub(crate) fn run(
    root: &Tensor,
    seed: Tensor,
    targets: &[&Node],
    mut receive: impl FnMut(usize, Tensor) -> Result<()>,
) -> Result<()> {
    culprit::judge(Phase::Forward, root)?;
    let untracked = "the loss depends on no parameter or tracked tensor; was it made in no_grad?";
    let root = root.node.as_deref().ok_or_else(|| Error::op("backward", untracked))?;
    let mut places = HashMap::<u64, Vec<usize>>::new();
    for (place, target) in targets.iter().enumerate() {
        places.entry(target.id).or_default().push(place);
    }
    let nodes = between(root, &places);
    let mut grads = HashMap::from([(root.id, seed)]);
    let mut visit = |node: &Node| -> Result<()> {
        let Some(grad) = grads.remove(&node.id) else { return Ok(()) };
        ORIGIN.set(node.origin);
        watch::gradient_of(node, &grad)?;
        for &place in places.get(&node.id).into_iter().flatten() {
            culprit::judge(Phase::Backward, &grad)?;
            receive(place, grad.clone())?;
        }
        let ids = node.inputs.iter().map(|input| Some(input.node.as_ref()?.id));
        let ids: Vec<_> = ids.map(|id| id.filter(|id| nodes.contains_key(id))).collect();
        let wanted: Vec<_> = ids.iter().map(Option::is_some).collect();
        let Some(op) = node.op.as_ref().filter(|_| wanted.contains(&true)) else { return Ok(()) };
        let saved = node.saved.lock().take(op.name())?;
        let earlier = ids.iter().map(|id| id.and_then(|id| grads.remove(&id)));
        let earlier: Vec<_> = earlier.collect();
        // Only a trace keeps them past the op.
        let traced = culprit::is_on().then(|| (grad.clone(), earlier.clone()));
        let earlier: Vec<_> = earlier.into_iter().map(Cell::new).collect();
        let context = Backward {
            inputs: &node.inputs,
            wanted: &wanted,
            saved: &saved,
            earlier: &earlier,
            op: &**op,
            round: node.round,
        };
        ORIGIN.set(node.origin);
        let mode = Mode { tf32: node.origin.tf32, ..Mode::PLAIN };
        let run = if watch::is_on() { watch::backward } else { <dyn Op>::backward };
        let mut results = mode.during(|| run(&**op, &grad, &context))?.into_iter();
        drop((grad, saved));
        for (i, ((input, id), earlier)) in node.inputs.iter().zip(ids).zip(earlier).enumerate() {
            let (result, Some(id)) = (results.next().flatten(), id) else { continue };
            let result = result.ok_or_else(|| Error::op(op.name(), "a gradient is missing"))?;
            require!(
                input.takes(&result),
                op.name(),
                "the gradient {result:?} does not fit an input of {:?} on {}",
                input.shape,
                input.device
            );
            let mut total = sum_to(&result, &input.shape, input.dtype)?;
            // An op may have one input twice.
            if let Some(earlier) = earlier.into_inner().or_else(|| grads.remove(&id)) {
                total = ADD.like(&total, [(&earlier).into(), (&total).into()])?;
            }
            if let Some((grad, earlier)) = &traced {
                let from: Vec<_> = earlier[i].iter().chain([grad]).collect();
                culprit::follow(Phase::Backward, op.name(), &from, &total)?;
            }
            let is_final =
                input.is_weight && input.node.as_ref().is_some_and(|node| node.op.is_none());
            grads.insert(id, if is_final { total.with_role(Role::Gradient) } else { total });
        }
        Ok(())
    };
    let all = || in_order(&nodes).into_iter().try_for_each(&mut visit);
    Phase::Backward.during(|| Mode::PLAIN.during(all)).inspect(|()| ORIGIN.set(Default::default()))
}

impl Tensor {
    /// The gradient of this one-element tensor with respect to each of `inputs`, which come from
    /// [`Tensor::tracked`], [`Parameter::value`](crate::Parameter::value) or ops on those. It is
    /// zero for an input that this tensor does not depend on.
    ///
    /// The pass frees what the graph saved, so it runs once per forward pass. Second derivatives
    /// are not supported: a backward pass through a result is an error, unless it was detached.
    pub fn gradients(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        require!(self.len() == 1, "backward", "the loss must have one element, not be {self:?}");
        self.gradients_from(&Tensor::ones(self.shape(), self.dtype(), self.device())?, inputs)
    }

    /// As [`Tensor::gradients`], for a tensor of any shape whose own gradient is `seed`.
    pub fn gradients_from(&self, seed: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let fits = seed.shape() == self.shape() && seed.device() == self.device();
        require!(fits, "backward", "the gradient {seed:?} does not fit {self:?}");
        let mut targets = Vec::new();
        for input in inputs {
            let untracked = || Error::op("backward", format!("the input {input:?} is not tracked"));
            targets.push(input.node.as_deref().ok_or_else(untracked)?);
        }
        let mut found = vec![None; inputs.len()];
        run(self, seed.cast(self.dtype())?, &targets, |place, grad| {
            found[place] = Some(grad);
            Ok(())
        })?;
        let zeros = |x: &Tensor| Tensor::zeros(x.shape(), x.dtype(), x.device());
        let results =
            found.into_iter().zip(inputs).map(|(grad, x)| grad.map_or_else(|| zeros(x), Ok));
        results.map(|grad| apply(Derivative(grad?), &[self, seed])).collect()
    }
}

/// Ties a gradient to the graph that it depends on, so that a second pass does not take it for a
/// constant in silence.
struct Derivative(Tensor);

impl Op for Derivative {
    fn name(&self) -> &'static str {
        "gradients"
    }

    fn forward(&self, _: &[Tensor], _: &mut Forward) -> Result<Tensor> {
        Ok(self.0.clone())
    }

    fn backward(&self, _: &Tensor, _: &Backward) -> Result<Gradients> {
        let reason =
            "a second derivative is not supported; to use a gradient as a constant, detach it";
        Err(Error::op(self.name(), reason))
    }
}
