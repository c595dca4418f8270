//! What an op provides to be part of the graph. Built-in ops and users' ops are alike.

use std::cell::Cell;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Mode, Node, Saved, culprit, watch};
use crate::error::require;
use crate::random::Position;
use crate::shape::{self, Dims};
use crate::tensor::Held;
use crate::tensor::launch::{ORIGIN, Origin};
use crate::tensor::round::Round;
use crate::{DType, Device, Error, Phase, Result, Tensor};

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
    saved: Vec<Option<Held>>,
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
        self.saved.push(needed.then(|| Held::new(tensor)));
    }
}

/// What an op's backward pass may read.
pub struct Backward<'a> {
    pub(crate) inputs: &'a [Input],
    pub(super) wanted: &'a [bool],
    pub(super) saved: &'a [Option<Held>],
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
        let dtype = first.map_or(grad.dtype(), |input| self.inputs[input].taken);
        converted(grad, dtype, self.round, (Phase::Backward, self.op.name(), "output gradient"))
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

/// `x` in `dtype`, or rounded by `round`. The watcher is told of any rounding, under these names.
fn converted(
    x: &Tensor,
    dtype: DType,
    round: Option<Round>,
    (phase, op, tensor): (Phase, &'static str, &str),
) -> Result<Tensor> {
    let round = round.filter(|round| !round.rounding.is_exact());
    let narrows = dtype.has_16_bits() && dtype != x.dtype();
    if let Some(round) = round.or(narrows.then(|| watch::stored(dtype))) {
        watch::note(phase, op, tensor, round, || Ok(x.clone()))?;
    }
    round.map_or_else(|| x.cast(dtype), |round| round.apply(x, dtype))
}

/// Runs `op` on `tensors`, and adds it to the graph if a gradient can flow through it.
pub fn apply(op: impl Op, tensors: &[&Tensor]) -> Result<Tensor> {
    apply_boxed(Box::new(op), tensors)
}

/// Not generic, so that it is compiled once for all ops.
fn apply_boxed(op: Box<dyn Op>, tensors: &[&Tensor]) -> Result<Tensor> {
    let together = tensors.iter().all(|tensor| tensor.device() == tensors[0].device());
    require!(together, op.name(), "the inputs are on different devices: {tensors:?}");
    let owner = tensors.iter().find_map(|tensor| tensor.owner()).or(ORIGIN.get().owner);
    let mode = Mode::current().of_module(owner);
    ORIGIN.set(Origin { owner, tf32: mode.tf32 });
    let (mut cast, mut simulated) = (SmallVec::<[Tensor; 4]>::new(), None);
    for (i, tensor) in tensors.iter().enumerate() {
        let is_factor = op.cast(i) == Cast::Autocast && tensor.dtype().wide() == DType::F32;
        let precision = mode.autocast.filter(|precision| is_factor && precision.is_simulated());
        let round = precision.map(|precision| Round::new(precision.forward));
        let site =
            (Phase::Forward, op.name(), if tensor.owner().is_some() { "weight" } else { "input" });
        cast.push(converted(tensor, mode.dtype(op.cast(i), tensor.dtype()), round, site)?);
        simulated = simulated.or(precision);
    }
    let round = simulated.map(|precision| Round::new(precision.backward));
    let describe = |(tensor, cast): (&&Tensor, &Tensor)| Input {
        taken: cast.dtype(),
        node: tensor.node.clone().filter(|_| mode.tracking),
        shape: tensor.layout.shape.clone(),
        strides: tensor.layout.strides.clone(),
        dtype: tensor.nominal_dtype(),
        device: tensor.device(),
        is_weight: tensor.owner().is_some(),
    };
    let inputs: Vec<Input> = tensors.iter().zip(&cast).map(describe).collect();
    let (mut context, position) = (Forward::new(&inputs), Position::current());
    let mut output =
        Mode { autocast: None, tracking: false, inside: true, ..mode }.during(|| {
            let output = op.forward(&cast, &mut context)?;
            if !mode.inside && watch::is_on() {
                watch::forward(&*op, (&cast, &inputs), position, &output)?;
            }
            if !mode.inside {
                culprit::follow(Phase::Forward, op.name(), tensors, &output)?;
            }
            Ok::<_, Error>(output)
        })?;
    output.node = None;
    if output.dtype().is_float() && inputs.iter().any(|input| input.node.is_some()) {
        // A simulated precision rounds the gradient in its own way.
        let gradient_use = if round.is_some() { Default::default() } else { context.gradient_use };
        let saved = Saved::new(op.name(), context.saved);
        output.node = Some(Node::new(Some(op), inputs, saved, round, gradient_use));
    }
    Ok(output)
}
