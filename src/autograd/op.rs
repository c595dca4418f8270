//! What an op provides to be part of the graph. Built-in ops and users' ops are alike.

use std::cell::Cell;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Cast, Gradients, Node};
use crate::base::error::require;
use crate::base::shape::{self, Dims};
use crate::tensor::observer::Site;
use crate::tensor::round::Round;
use crate::tensor::{SavedTensor, each};
use crate::{DType, Device, Error, Phase, Precision, Result, Tensor};

/// A differentiable function of tensors, like PyTorch's `autograd.Function`.
///
/// [`apply`](crate::custom::apply) runs it. Both passes run outside the graph and outside autocast,
/// and may use any other op. This op leaves its input as it is, and reverses the gradient:
///
/// ```
/// use halfstep::custom::{Backward, Forward, Gradients, Op, apply};
/// use halfstep::{Device, Result, Tensor};
///
/// struct ReverseGradient;
///
/// impl Op for ReverseGradient {
///     fn name(&self) -> &'static str {
///         "reverse_gradient"
///     }
///
///     fn forward(&self, inputs: &[Tensor], _: &mut Forward) -> Result<Tensor> {
///         Ok(inputs[0].clone())
///     }
///
///     fn backward(&self, grad: &Tensor, _: &Backward) -> Result<Gradients> {
///         Ok(vec![Some((-grad)?)])
///     }
/// }
///
/// let x = Tensor::randn(&[2], Device::Cpu)?.tracked()?;
/// let loss = apply(ReverseGradient, &[&x])?.sum(..)?;
/// assert_eq!(loss.gradients(&[&x])?[0].to_vec::<f32>()?, [-1.0, -1.0]);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub trait Op: Send + Sync + 'static {
    /// The name of this op in errors and reports.
    fn name(&self) -> &'static str;

    /// Chooses the dtype in which `forward` takes the input with this index.
    fn cast(&self, _input: usize) -> Cast {
        Cast::Keep
    }

    /// Whether the op applies a simulated precision to its inputs itself, as matmul does through
    /// `Forward::factor`. This method is internal: only the library's own ops can call that.
    #[doc(hidden)]
    fn quantizes_operands(&self) -> bool {
        false
    }

    /// Whether the result is a view of the input, for which a sharded weight need not be gathered.
    /// This method is internal.
    #[doc(hidden)]
    fn is_view(&self) -> bool {
        false
    }

    /// Computes the result, and saves what `backward` needs in `context`. The inputs are on one
    /// device, and may be strided views.
    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor>;

    /// Computes the gradient of each input from `grad`, the gradient of the result. A gradient may
    /// have another float dtype than its input, and a shape that the input broadcasts to: the
    /// caller sums and rounds it.
    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients>;

    /// Computes the same gradients for [`Tensor::gradients_with_graph`], with ops that are recorded
    /// in the graph. `grad` and the saved tensors are then FP32 or wider.
    ///
    /// By default this calls `backward`. That is right if `backward` uses only tensor ops, on saved
    /// inputs and the saved result; otherwise a second derivative is an error. An op with its own
    /// kernels can give its [composed form](Backward::composed) here.
    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        self.backward(grad, context)
    }
}

/// What the graph knows of an op's input.
#[derive(Clone)]
pub struct Input {
    pub(super) node: Option<Arc<Node>>,
    pub(crate) shape: Dims,
    pub(crate) strides: Dims,
    pub(crate) dtype: DType,
    /// The dtype after the cast.
    pub(super) cast_dtype: DType,
    /// The rounding that a simulated precision gives this input, with its random draws fixed.
    pub(crate) round: Option<Round>,
    pub(crate) device: Device,
    pub(super) is_weight: bool,
}

debug_with!([] Input, shape, dtype);

impl Input {
    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The dtype before any cast. The input's gradient has this dtype too.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Whether gradients flow through this input.
    pub(crate) fn is_tracked(&self) -> bool {
        self.node.is_some()
    }

    /// What the op that made this input will derive from its gradient.
    pub(crate) fn gradient_use(&self) -> GradientUse {
        self.node.as_ref().map(|node| node.gradient_use).unwrap_or_default()
    }

    /// How the op that made this input will round its gradient, under a simulated precision.
    pub(crate) fn gradient_round(&self) -> Option<&Round> {
        Some(&self.node.as_ref()?.simulated.as_ref()?.1)
    }

    /// Casts `x`, which is this input of `op`, and rounds it as a simulated precision says.
    pub(super) fn convert(&self, op: &dyn Op, x: &Tensor) -> Result<Tensor> {
        convert(x, self.cast_dtype, self.round.as_ref(), self.site(op))
    }

    /// The name under which observers see this input of `op` being rounded.
    fn site(&self, op: &dyn Op) -> Site<'static> {
        let tensor = if self.is_weight { "weight" } else { "input" };
        Site { phase: Phase::Forward, op: op.name(), tensor }
    }

    /// Returns what `op` gave as this input's gradient, unless that is missing or does not fit.
    pub(super) fn accept(&self, op: &dyn Op, gradient: Option<Tensor>) -> Result<Tensor> {
        let gradient = gradient.ok_or_else(|| Error::op(op.name(), "a gradient is missing"))?;
        let both = shape::broadcast(&self.shape, gradient.shape());
        let fits = both.is_some_and(|both| both[..] == *gradient.shape())
            && gradient.dtype().is_float()
            && gradient.device() == self.device;
        require!(
            fits,
            op.name(),
            "the gradient {gradient:?} does not fit an input of {:?} on {}",
            self.shape,
            self.device
        );
        Ok(gradient)
    }

    /// Describes a tensor of this shape in FP32 or wider, outside the graph.
    pub(crate) fn widened(&self) -> Self {
        Self { node: None, dtype: self.dtype.wide(), ..self.clone() }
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
    /// Whether a GPU will quantize the gradient to FP8 by rows, and whether by columns.
    pub fp8_orders: [bool; 2],
}

/// The context in which an op's forward pass saves tensors for its backward pass.
///
/// Each call that saves a tensor takes the next slot, and slots are numbered from 0. A product
/// needs each factor only for the gradient of the other:
///
/// ```
/// # use halfstep::custom::{Backward, Forward, Gradients, Op, apply};
/// # use halfstep::{Device, Result, Tensor};
/// # struct Multiply;
/// # impl Op for Multiply {
/// # fn name(&self) -> &'static str { "multiply" }
/// fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
///     context.save_for(1, &inputs[0]); // Slot 0 stays empty unless input 1 takes a gradient.
///     context.save_for(0, &inputs[1]); // This is slot 1.
///     &inputs[0] * &inputs[1]
/// }
/// # fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
/// #     assert!(context.saved(0).is_err());
/// #     Ok(vec![Some((grad * context.saved(1)?)?), None])
/// # }
/// # }
/// # let x = Tensor::from_slice(&[2.0f32], &[], Device::Cpu)?.tracked()?;
/// # let constant = Tensor::from_slice(&[3.0f32], &[], Device::Cpu)?;
/// # assert_eq!(apply(Multiply, &[&x, &constant])?.gradients(&[&x])?[0].item()?, 3.0);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub struct Forward<'a> {
    op: &'a dyn Op,
    pub(crate) inputs: &'a [Input],
    /// The recipe, if it is a simulated one that rounds this op's factors.
    pub(crate) recipe: Option<Precision>,
    pub(super) saved: Vec<Option<SavedTensor>>,
    /// The address of the `Tensor` that the op passed for each slot.
    pub(super) addresses: SmallVec<[usize; 6]>,
    pub(crate) gradient_use: GradientUse,
}

debug_with!(['a] Forward<'a>);

impl<'a> Forward<'a> {
    pub(super) fn new(op: &'a dyn Op, inputs: &'a [Input], recipe: Option<Precision>) -> Self {
        let gradient_use = GradientUse::default();
        Self { op, inputs, recipe, saved: Vec::new(), addresses: SmallVec::new(), gradient_use }
    }

    /// Rounds `x`, which is the input with this index, if the precision is simulated. An op that
    /// [quantizes its operands](Op::quantizes_operands) gets such an input as the caller gave it.
    pub(crate) fn factor(&self, input: usize, x: &Tensor) -> Result<Tensor> {
        let input = &self.inputs[input];
        if input.round.is_some() { input.convert(self.op, x) } else { Ok(x.clone()) }
    }

    /// The name under which observers see the input with this index being rounded.
    pub(crate) fn site(&self, input: usize) -> Site<'static> {
        self.inputs[input].site(self.op)
    }

    /// The dtype in which to return a product that was computed in `dtype`. A simulated precision
    /// computes in FP32, and returns its wide format.
    pub(crate) fn result_dtype(&self, dtype: DType) -> DType {
        self.recipe.map_or(dtype, Precision::dtype)
    }

    /// Whether the input with this index takes a gradient.
    pub fn tracks(&self, input: usize) -> bool {
        self.inputs.get(input).is_some_and(Input::is_tracked)
    }

    /// Saves `tensor` in the next slot.
    pub fn save(&mut self, tensor: &Tensor) {
        self.save_if((0..self.inputs.len()).any(|input| self.tracks(input)), tensor);
    }

    /// Saves `tensor` in the next slot, or leaves the slot empty if `input` takes no gradient.
    pub fn save_for(&mut self, input: usize, tensor: &Tensor) {
        self.save_if(self.tracks(input), tensor);
    }

    /// Saves `tensors` in the next slots.
    pub(crate) fn save_all(&mut self, tensors: &[&Tensor]) {
        tensors.iter().for_each(|tensor| self.save(tensor));
    }

    pub(crate) fn save_if(&mut self, needed: bool, tensor: &Tensor) {
        self.saved.push(needed.then(|| SavedTensor::new(tensor)));
        self.addresses.push(std::ptr::from_ref(tensor).addr());
    }
}

/// The context of an op's backward pass, which has the tensors that its forward pass saved.
///
/// This is the backward pass of the product in the example of [`Forward`]. It computes only the
/// gradients that are wanted, and so reads only the slots that were filled:
///
/// ```
/// # use halfstep::custom::{Backward, Forward, Gradients, Op, apply};
/// # use halfstep::{Device, Result, Tensor, gradcheck};
/// # struct Multiply;
/// # impl Op for Multiply {
/// # fn name(&self) -> &'static str { "multiply" }
/// # fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
/// #     context.save_for(1, &inputs[0]);
/// #     context.save_for(0, &inputs[1]);
/// #     &inputs[0] * &inputs[1]
/// # }
/// fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
///     Ok(vec![
///         context.gradient(0, |_| grad * context.saved(1)?)?,
///         context.gradient(1, |_| grad * context.saved(0)?)?,
///     ])
/// }
/// # }
/// # let x = Tensor::randn(&[3], Device::Cpu)?;
/// # let y = Tensor::randn(&[3], Device::Cpu)?;
/// # gradcheck(&[&x, &y], |x| apply(Multiply, &[&x[0], &x[1]]))?;
/// # Ok::<(), halfstep::Error>(())
/// ```
pub struct Backward<'a> {
    pub(crate) inputs: &'a [Input],
    pub(super) wanted: &'a [bool],
    pub(super) saved: &'a [Option<SavedTensor>],
    /// In a pass that is recorded, these are the saved tensors as parts of the graph.
    pub(super) tied: Option<&'a [Option<Tensor>]>,
    pub(super) earlier: &'a [Cell<Option<Tensor>>],
    pub(super) op: &'a dyn Op,
    /// The recipe, if it is a simulated one that rounds this op's factors.
    pub(crate) recipe: Option<Precision>,
    /// The rounding that a simulated precision gives the gradient.
    pub(crate) round: Option<&'a Round>,
}

debug_with!(['a] Backward<'a>, inputs);

impl Backward<'_> {
    /// The tensor that the forward pass saved in a slot.
    pub fn saved(&self, slot: usize) -> Result<&Tensor> {
        let held = match self.tied {
            Some(tied) => tied.get(slot).and_then(Option::as_ref),
            None => self.saved.get(slot).and_then(Option::as_deref),
        };
        held.ok_or_else(|| Error::op("backward", format!("the op saved nothing in slot {slot}")))
    }

    /// Prepares `grad` as a factor of this op's matrix products. The result has the dtype of the
    /// op's [autocast](Cast::Autocast) inputs, and is rounded as a simulated precision says.
    pub fn factor(&self, grad: &Tensor) -> Result<Tensor> {
        if self.tied.is_some() {
            return Ok(grad.clone());
        }
        let first = (0..self.inputs.len()).find(|&input| self.op.cast(input) == Cast::Autocast);
        let dtype = first.map_or(grad.dtype(), |input| self.inputs[input].cast_dtype);
        convert(grad, dtype, self.round, self.site())
    }

    /// The name under which observers see the gradient being rounded.
    pub(crate) fn site(&self) -> Site<'static> {
        Site { phase: Phase::Backward, op: self.op.name(), tensor: "output gradient" }
    }

    /// The tensors in the first `N` slots.
    pub fn saved_all<const N: usize>(&self) -> Result<[&Tensor; N]> {
        each(&std::array::from_fn(|slot| slot), |&slot| self.saved(slot))
    }

    /// Takes the gradient that `input` has accumulated from newer ops, in its own shape and dtype.
    /// The op must then add it to the gradient that it returns, which its kernel can do for free.
    pub(crate) fn take_earlier(&self, input: usize) -> Option<Tensor> {
        self.earlier.get(input)?.take()
    }

    /// Whether the op has this input and its gradient is wanted.
    pub(crate) fn wants(&self, input: usize) -> bool {
        self.wanted.get(input) == Some(&true)
    }

    /// Computes the gradient of `input`, if the op has that input and its gradient is wanted.
    pub fn gradient(
        &self,
        input: usize,
        compute: impl FnOnce(&Input) -> Result<Tensor>,
    ) -> Result<Option<Tensor>> {
        self.wants(input).then(|| compute(&self.inputs[input])).transpose()
    }
}

/// Converts `x` to `dtype`, through the simulated rounding `round` if there is one, and reports any
/// rounding to the observers.
fn convert(x: &Tensor, dtype: DType, round: Option<&Round>, site: Site) -> Result<Tensor> {
    let round = round.filter(|round| !round.rounding.is_exact());
    let narrows = dtype.has_16_bits() && dtype != x.dtype();
    if let Some(round) = round.or(narrows.then(|| Round::to_dtype(dtype)).as_ref()) {
        round.report(site, || Ok(x.clone()))?;
    }
    round.map_or_else(|| x.cast(dtype), |round| round.apply(x, dtype))
}
