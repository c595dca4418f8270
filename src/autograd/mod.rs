//! The graph of ops, and what an op must provide to be part of it.
//!
//! A node points to the nodes of its inputs, not to their tensors, so a tensor lives on only if
//! an op saved it, and only until backward has used it.

pub(crate) mod backward;
mod mode;
mod parameter;
mod recompute;

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use mode::Mode;
pub use mode::{autocast, no_grad};
pub use parameter::Parameter;
use parking_lot::Mutex;
use recompute::Saved;
pub use recompute::recompute;
use smallvec::SmallVec;

use crate::error::require;
use crate::shape::Dims;
use crate::tensor::Held;
use crate::{DType, Error, Result, Tensor};

/// The dtype in which an op takes an input. The cast is part of the op, not a node of its own, so
/// that the gradient of an FP32 weight can leave the accumulator without being rounded.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cast {
    /// As it is.
    Keep,
    /// The autocast precision, inside an autocast scope.
    Autocast,
    /// FP32, if it has 16 bits.
    Widen,
}

/// One gradient per input, `None` where none is wanted.
pub(crate) type Gradients = Vec<Option<Tensor>>;

/// A differentiable function of tensors. Both passes run outside the graph and outside autocast.
pub(crate) trait Op: Send + Sync + 'static {
    fn name(&self) -> &'static str;

    fn cast(&self, _input: usize) -> Cast {
        Cast::Keep
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor>;

    /// A gradient may have another float dtype than its input, and a shape that the input
    /// broadcasts to: the caller sums and rounds it.
    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients>;
}

/// What the graph knows of an op's input.
pub(crate) struct Input {
    node: Option<Arc<Node>>,
    pub shape: Dims,
    pub strides: Dims,
    /// The dtype before any cast, which is that of its gradient.
    pub dtype: DType,
}

/// An op's means to save tensors for its backward pass.
pub(crate) struct Forward<'a> {
    inputs: &'a [Input],
    saved: Vec<Option<Held>>,
}

impl Forward<'_> {
    /// Saves `tensor` in the next slot.
    pub fn save(&mut self, tensor: &Tensor) {
        let needed = self.inputs.iter().any(|input| input.node.is_some());
        self.saved.push(needed.then(|| Held::new(tensor)));
    }

    /// Saves `tensor` in the next slot, or leaves that empty if `input` takes no gradient.
    pub fn save_for(&mut self, input: usize, tensor: &Tensor) {
        self.saved.push(self.inputs[input].node.is_some().then(|| Held::new(tensor)));
    }
}

/// What an op's backward pass may read.
pub(crate) struct Backward<'a> {
    pub inputs: &'a [Input],
    wanted: &'a [bool],
    saved: &'a [Option<Held>],
}

impl Backward<'_> {
    /// The tensor in a slot that the forward pass filled.
    pub fn saved(&self, slot: usize) -> &Tensor {
        self.saved[slot].as_ref().expect("the op saved this slot")
    }

    /// Computes the gradient of `input`, if the op has that input and its gradient is wanted.
    pub fn gradient(
        &self,
        input: usize,
        compute: impl FnOnce(&Input) -> Result<Tensor>,
    ) -> Result<Option<Tensor>> {
        (self.wanted.get(input) == Some(&true)).then(|| compute(&self.inputs[input])).transpose()
    }
}

/// An op that ran, or a leaf: a parameter or a tracked tensor.
pub(crate) struct Node {
    /// Grows with time, so that every node's is above those of its inputs.
    id: u64,
    op: Option<Box<dyn Op>>,
    inputs: Vec<Input>,
    saved: Mutex<Saved>,
}

impl Node {
    fn new(op: Option<Box<dyn Op>>, inputs: Vec<Input>, saved: Saved) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self { id: NEXT.fetch_add(1, Ordering::Relaxed), op, inputs, saved: saved.into() })
    }

    fn leaf() -> Arc<Self> {
        Self::new(None, Vec::new(), Saved::Here(Vec::new()))
    }
}

/// Drops through a worklist, since recursion would overflow the stack on a deep graph.
impl Drop for Node {
    fn drop(&mut self) {
        type Parts = (Vec<Input>, Saved);
        thread_local!(static PENDING: RefCell<Option<Vec<Parts>>> = const { RefCell::new(None) });
        let parts = (std::mem::take(&mut self.inputs), std::mem::take(self.saved.get_mut()));
        let outermost = PENDING.try_with(|pending| {
            let mut pending = pending.borrow_mut();
            let outermost = pending.is_none();
            pending.get_or_insert_default().push(parts);
            outermost
        });
        if outermost == Ok(true) {
            while let Some(parts) = PENDING.with_borrow_mut(|pending| pending.as_mut()?.pop()) {
                drop(parts);
            }
            PENDING.set(None);
        }
    }
}

/// Runs `op`, and adds it to the graph if a gradient can flow through it.
pub(crate) fn apply(op: impl Op, tensors: &[&Tensor]) -> Result<Tensor> {
    let together = tensors.iter().all(|tensor| tensor.device() == tensors[0].device());
    require!(together, op.name(), "the inputs are on different devices: {tensors:?}");
    let mode = Mode::current();
    let mut cast = SmallVec::<[Tensor; 4]>::new();
    for (i, tensor) in tensors.iter().enumerate() {
        cast.push(tensor.cast(mode.dtype(op.cast(i), tensor.dtype()))?);
    }
    let describe = |tensor: &&Tensor| Input {
        node: tensor.node.clone().filter(|_| mode.tracking),
        shape: tensor.layout.shape.clone(),
        strides: tensor.layout.strides.clone(),
        dtype: tensor.dtype(),
    };
    let inputs: Vec<Input> = tensors.iter().map(describe).collect();
    let mut context = Forward { inputs: &inputs, saved: Vec::new() };
    let mut output = Mode::PLAIN.during(|| op.forward(&cast, &mut context))?;
    if output.dtype().is_float() && inputs.iter().any(|input| input.node.is_some()) {
        let saved = Saved::new(op.name(), context.saved);
        output.node = Some(Node::new(Some(Box::new(op)), inputs, saved));
    }
    Ok(output)
}

impl Tensor {
    /// The same values as a new leaf of the graph, whose gradient [`Tensor::gradients`] can give.
    pub fn tracked(&self) -> Result<Self> {
        if !self.dtype().is_float() {
            return Err(Error::op("tracked", format!("only floats have gradients, not {self:?}")));
        }
        let mut leaf = self.detach();
        leaf.node = Some(Node::leaf());
        Ok(leaf)
    }
}
