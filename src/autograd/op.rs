//! What an op provides to be part of the graph. Built-in ops and users' ops are alike.

use std::cell::Cell;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Cast, Gradients, Node};
use crate::base::shape::{self, Dims};
use crate::tensor::SavedTensor;
use crate::tensor::observer::Site;
use crate::tensor::round::Round;
use crate::{DType, Device, Error, Phase, Result, Tensor};

/// A differentiable function of tensors, which [`apply`](crate::custom::apply) runs. Both passes run outside the graph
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
    pub(super) cast_dtype: DType,
    pub(crate) device: Device,
    pub(super) is_weight: bool,
}

debug_with!([] Input, shape, dtype);

impl Input {
    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The dtype before any cast, which is that of its gradient.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// What the op that made this input will derive from its gradient.
    pub(crate) fn gradient_use(&self) -> GradientUse {
        self.node.as_ref().map(|node| node.gradient_use).unwrap_or_default()
    }

    /// Whether an op may give this as the gradient.
    pub(super) fn takes(&self, gradient: &Tensor) -> bool {
        let both = shape::broadcast(&self.shape, gradient.shape());
        both.is_some_and(|both| both[..] == *gradient.shape())
            && gradient.dtype().is_float()
            && gradient.device() == self.device
    }
}

/// What an op's backward pass will derive from the gradient of its result. The kernel that writes
/// that gradient may write these too, and leave them with [`Tensor::keep_copy`] and
/// [`Tensor::keep_column_sums`].
#[derive(Clone, Copy, Default)]
pub(crate) struct GradientUse {
    /// The gradient will be rounded to this dtype.
    pub dtype: Option<DType>,
    /// The rounded gradient will be summed over all axes but the last, for a bias.
    pub column_sums: bool,
}

/// An op's means to save tensors for its backward pass. Slots are numbered from 0.
pub struct Forward<'a> {
    inputs: &'a [Input],
    pub(super) saved: Vec<Option<SavedTensor>>,
    pub(crate) gradient_use: GradientUse,
}

debug_with!(['a] Forward<'a>);

impl<'a> Forward<'a> {
    pub(super) fn new(inputs: &'a [Input]) -> Self {
        Self { inputs, saved: Vec::new(), gradient_use: GradientUse::default() }
    }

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
        self.saved.push(needed.then(|| SavedTensor::new(tensor)));
    }
}

/// What an op's backward pass may read.
pub struct Backward<'a> {
    pub(crate) inputs: &'a [Input],
    pub(super) wanted: &'a [bool],
    pub(super) saved: &'a [Option<SavedTensor>],
    pub(super) earlier: &'a [Cell<Option<Tensor>>],
    pub(super) op: &'a dyn Op,
    pub(super) round: Option<Round>,
}

debug_with!(['a] Backward<'a>, inputs);

impl Backward<'_> {
    /// The tensor that the forward pass saved in a slot.
    pub fn saved(&self, slot: usize) -> Result<&Tensor> {
        let held = self.saved.get(slot).and_then(Option::as_deref);
        held.ok_or_else(|| Error::op("backward", format!("the op saved nothing in slot {slot}")))
    }

    /// `grad` as a factor of this op's products: in the dtype of its [autocast](Cast::Autocast)
    /// inputs, and rounded as a simulated precision says.
    pub fn factor(&self, grad: &Tensor) -> Result<Tensor> {
        let first = (0..self.inputs.len()).find(|&input| self.op.cast(input) == Cast::Autocast);
        let dtype = first.map_or(grad.dtype(), |input| self.inputs[input].cast_dtype);
        let site = Site { phase: Phase::Backward, op: self.op.name(), tensor: "output gradient" };
        convert(grad, dtype, self.round, site)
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

/// Converts `x` to `dtype`, through the simulated rounding `round` if there is one, and reports any
/// rounding to the observers.
pub(super) fn convert(
    x: &Tensor,
    dtype: DType,
    round: Option<Round>,
    site: Site,
) -> Result<Tensor> {
    let round = round.filter(|round| !round.rounding.is_exact());
    let narrows = dtype.has_16_bits() && dtype != x.dtype();
    if let Some(round) = round.or(narrows.then(|| Round::to_dtype(dtype))) {
        round.report(site, || Ok(x.clone()))?;
    }
    round.map_or_else(|| x.cast(dtype), |round| round.apply(x, dtype))
}
