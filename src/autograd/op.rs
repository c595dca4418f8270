//! What an op provides to be part of the graph. Built-in ops and users' ops are alike.

use std::cell::Cell;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Mode, Node, Saved};
use crate::error::require;
use crate::shape::Dims;
use crate::tensor::Held;
use crate::tensor::launch::{ORIGIN, Origin};
use crate::{DType, Device, Error, Result, Tensor};

/// The dtype in which an op takes an input. Integers and F64 are never cast.
///
/// The cast is part of the op, so that the gradient of an FP32 weight need not be rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cast {
    /// As it is.
    Keep,
    /// The autocast precision, inside an autocast scope.
    Autocast,
    /// FP32, if it has 16 bits.
    Widen,
}

/// One gradient per input, `None` where none is wanted.
pub type Gradients = Vec<Option<Tensor>>;

/// A differentiable function of tensors, which [`apply`] runs. Both passes run outside the graph
/// and outside autocast, and may use any other op.
pub trait Op: Send + Sync + 'static {
    /// What errors call this op.
    fn name(&self) -> &'static str;

    /// The dtype in which `forward` takes the input of this number.
    fn cast(&self, _input: usize) -> Cast {
        Cast::Keep
    }

    /// Computes the result, and saves what `backward` needs in `context`. The inputs are on one
    /// device, and may be strided views.
    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor>;

    /// Turns the result's gradient into the inputs'. A gradient may have another float dtype than
    /// its input, and a shape that the input broadcasts to: the caller sums and rounds it.
    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients>;
}

/// What the graph knows of an op's input.
pub struct Input {
    pub(super) node: Option<Arc<Node>>,
    pub(crate) shape: Dims,
    pub(crate) strides: Dims,
    pub(crate) dtype: DType,
    /// The dtype after the cast.
    pub(super) taken: DType,
    pub(crate) device: Device,
}

impl Input {
    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The dtype before any cast, which is that of its gradient.
    pub fn dtype(&self) -> DType {
        self.dtype
    }
}

/// An op's means to save tensors for its backward pass. Slots are numbered from 0.
pub struct Forward<'a> {
    inputs: &'a [Input],
    saved: Vec<Option<Held>>,
}

impl Forward<'_> {
    /// Whether the input of this number takes a gradient.
    pub fn tracks(&self, input: usize) -> bool {
        self.inputs.get(input).is_some_and(|input| input.node.is_some())
    }

    /// Saves `tensor` in the next slot.
    pub fn save(&mut self, tensor: &Tensor) {
        self.save_if((0..self.inputs.len()).any(|input| self.tracks(input)), tensor);
    }

    /// Saves `tensor` in the next slot, or leaves that empty if `input` takes no gradient.
    pub fn save_for(&mut self, input: usize, tensor: &Tensor) {
        self.save_if(self.tracks(input), tensor);
    }

    pub(crate) fn save_if(&mut self, needed: bool, tensor: &Tensor) {
        self.saved.push(needed.then(|| Held::new(tensor)));
    }
}

/// What an op's backward pass may read.
pub struct Backward<'a> {
    pub(crate) inputs: &'a [Input],
    pub(super) wanted: &'a [bool],
    pub(super) saved: &'a [Option<Held>],
    pub(super) earlier: &'a [Cell<Option<Tensor>>],
}

impl Backward<'_> {
    /// The tensor that the forward pass saved in a slot.
    pub fn saved(&self, slot: usize) -> Result<&Tensor> {
        let held = self.saved.get(slot).and_then(Option::as_deref);
        held.ok_or_else(|| Error::op("backward", format!("the op saved nothing in slot {slot}")))
    }

    /// The tensors in the first `N` slots.
    pub fn saved_all<const N: usize>(&self) -> Result<[&Tensor; N]> {
        let all = (0..N).map(|slot| self.saved(slot)).collect::<Result<SmallVec<[_; 8]>>>()?;
        Ok(std::array::from_fn(|slot| all[slot]))
    }

    /// The gradient that `input` has from newer ops, in its own shape and dtype. An op that takes
    /// it must add it to its own, which its kernel can do on the way.
    pub(crate) fn take_earlier(&self, input: usize) -> Option<Tensor> {
        self.earlier[input].take()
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

/// Runs `op` on `tensors`, and adds it to the graph if a gradient can flow through it.
pub fn apply(op: impl Op, tensors: &[&Tensor]) -> Result<Tensor> {
    let together = tensors.iter().all(|tensor| tensor.device() == tensors[0].device());
    require!(together, op.name(), "the inputs are on different devices: {tensors:?}");
    let mode = Mode::current();
    let owner = tensors.iter().find_map(|tensor| tensor.owner()).or(ORIGIN.get().owner);
    ORIGIN.set(Origin { owner, tf32: mode.tf32 });
    let mut cast = SmallVec::<[Tensor; 4]>::new();
    for (i, tensor) in tensors.iter().enumerate() {
        cast.push(tensor.cast(mode.dtype(op.cast(i), tensor.dtype()))?);
    }
    let describe = |(tensor, cast): (&&Tensor, &Tensor)| Input {
        taken: cast.dtype(),
        node: tensor.node.clone().filter(|_| mode.tracking),
        shape: tensor.layout.shape.clone(),
        strides: tensor.layout.strides.clone(),
        dtype: tensor.dtype(),
        device: tensor.device(),
    };
    let inputs: Vec<Input> = tensors.iter().zip(&cast).map(describe).collect();
    let mut context = Forward { inputs: &inputs, saved: Vec::new() };
    let inside = Mode { autocast: None, tracking: false, ..mode };
    let mut output = inside.during(|| op.forward(&cast, &mut context))?;
    output.node = None;
    if output.dtype().is_float() && inputs.iter().any(|input| input.node.is_some()) {
        let saved = Saved::new(op.name(), context.saved);
        output.node = Some(Node::new(Some(Box::new(op)), inputs, saved));
    }
    Ok(output)
}
