//! Where the watcher looks at ops.
//!
//! A kernel rounds its result as it stores it, so the value before rounding never exists in memory.
//! To see it, an op with a 16-bit result is run again as a shadow: on the same inputs, widened, and
//! with every 16-bit tensor that it asks for made in FP32. What a shadow gives is only counted.

use std::cell::RefCell;
use std::collections::HashMap;

use super::{Backward, Forward, Gradients, Input, Node, Op};
use crate::random::Position;
use crate::tensor::launch::ORIGIN;
use crate::tensor::reduce::sum_to;
use crate::tensor::round::{Census, Round};
use crate::tensor::{Held, without_16_bits};
use crate::{DType, Format, Phase, Result, Tensor, scoped};

/// Which tensor a reading is of.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    /// As in [`Origin`](crate::tensor::launch::Origin).
    pub owner: Option<u64>,
    pub phase: Phase,
    pub op: &'static str,
    pub tensor: String,
}

/// What a thread saw while it was watched, in the order of the passes.
#[derive(Default)]
pub(crate) struct Watch {
    pub readings: Vec<(Site, Census)>,
    /// The greatest attention logit of each attention.
    pub logits: Vec<(Site, f64)>,
    /// Log Z of each row that counted, for each cross entropy.
    pub normalisers: Vec<(Site, Vec<f64>)>,
    /// The names of tapped tensors, by node.
    taps: HashMap<u64, Vec<String>>,
}

thread_local!(static WATCH: RefCell<Option<Watch>> = RefCell::default());

impl Watch {
    pub fn of<R>(body: impl FnOnce() -> R) -> (R, Self) {
        let (result, watch) = scoped::with(&WATCH, Some(Self::default()), body);
        (result, watch.unwrap_or_default())
    }

    pub fn with<R>(change: impl FnOnce(&mut Self) -> R) -> Option<R> {
        WATCH.with_borrow_mut(|watch| watch.as_mut().map(change))
    }
}

impl Site {
    /// In the op that is running.
    pub fn here(phase: Phase, op: &'static str, tensor: &str) -> Self {
        Self { owner: ORIGIN.get().owner, phase, op, tensor: tensor.into() }
    }
}

/// A recomputed pass was seen the first time.
pub(crate) fn is_on() -> bool {
    Watch::with(|_| ()).is_some() && Phase::current() != Phase::Recompute
}

/// If the thread is watched, counts what `round` does to the tensor that `before` gives.
pub(crate) fn note(
    phase: Phase,
    op: &'static str,
    tensor: &str,
    round: Round,
    before: impl FnOnce() -> Result<Tensor>,
) -> Result<()> {
    if is_on() {
        let site = Site::here(phase, op, tensor);
        let census = round.census(&before()?)?;
        Watch::with(|watch| watch.readings.push((site, census)));
    }
    Ok(())
}

/// The rounding that storing in `dtype` is.
pub(crate) fn stored(dtype: DType) -> Round {
    Round::new(Format::of(dtype))
}

/// Shows `x` to the watcher under a name of your choice, and its gradient too. It changes nothing,
/// and does nothing in a step that is not [watched](crate::lab::Run::watch).
pub fn tap(name: &str, x: &Tensor) -> Result<()> {
    if let Some(node) = x.node.as_ref().filter(|_| is_on()) {
        Watch::with(|watch| watch.taps.entry(node.id).or_default().push(name.into()));
    }
    note(Phase::Forward, TAP, name, stored(x.dtype()), || x.cast(DType::F32))
}

pub(crate) const TAP: &str = "tap";

/// `None` if the op cannot run in FP32. Its rounded result then has to do.
fn shadow<R>(position: Position, body: impl FnOnce() -> Result<R>) -> Option<R> {
    let origin = ORIGIN.get();
    let result = scoped::with(&WATCH, None, || position.replay(|| without_16_bits(body))).0;
    ORIGIN.set(origin);
    result.ok()
}

/// Counts the result of an op that began at `position` in the random stream.
pub(super) fn forward(
    op: &dyn Op,
    (tensors, inputs): (&[Tensor], &[Input]),
    position: Position,
    output: &Tensor,
) -> Result<()> {
    let is_view = tensors.iter().any(|x| x.shares_storage(output));
    if is_view || output.dtype().wide() != DType::F32 || output.owner().is_some() {
        return Ok(());
    }
    let again = || {
        let wide = tensors.iter().map(Tensor::widened).collect::<Result<Vec<_>>>()?;
        op.forward(&wide, &mut Forward::new(inputs))
    };
    let before = output.dtype().has_16_bits().then(|| shadow(position, again)).flatten();
    let before = || Ok(before.unwrap_or_else(|| output.clone()));
    note(Phase::Forward, op.name(), "output", stored(output.dtype()), before)
}

pub(super) fn gradient_of(node: &Node, grad: &Tensor) -> Result<()> {
    for name in Watch::with(|watch| watch.taps.remove(&node.id)).flatten().unwrap_or_default() {
        note(Phase::Backward, TAP, &name, stored(grad.dtype()), || Ok(grad.clone()))?;
    }
    Ok(())
}

/// Runs an op's backward pass, and counts the gradients of all but weights, which the optimizer has.
pub(super) fn backward(op: &dyn Op, grad: &Tensor, context: &Backward) -> Result<Gradients> {
    let peek = |cell: &std::cell::Cell<Option<Tensor>>| {
        let earlier = cell.take();
        cell.set(earlier.clone());
        earlier
    };
    let earlier: Vec<_> = context.earlier.iter().map(peek).collect();
    let results = op.backward(grad, context)?;
    let counted = |i: usize| {
        let (input, result) = (&context.inputs[i], results.get(i)?.as_ref()?);
        let passed_on = result.shares_storage(grad) && result.dtype() == input.dtype;
        let fits = input.dtype.wide() == DType::F32 && input.takes(result);
        (context.wanted[i] && !input.is_weight && !passed_on && fits).then_some(result)
    };
    let count = context.inputs.len();
    let wanted: Vec<_> =
        (0..count).map(|i| counted(i).is_some_and(|x| x.dtype().has_16_bits())).collect();
    let again = || {
        let widened = |x: Option<&Tensor>| x.map(Tensor::widened).transpose();
        let saved =
            context.saved.iter().map(|x| Ok(widened(x.as_deref())?.as_ref().map(Held::new)));
        let earlier = earlier.iter().map(|x| Ok(widened(x.as_ref())?.into()));
        let context = Backward {
            wanted: &wanted,
            saved: &saved.collect::<Result<Vec<_>>>()?,
            earlier: &earlier.collect::<Result<Vec<_>>>()?,
            ..*context
        };
        op.backward(&grad.widened()?, &context)
    };
    let wide = wanted.contains(&true).then(|| shadow(Position::current(), again)).flatten();
    for (i, input) in context.inputs.iter().enumerate() {
        let Some(result) = counted(i) else { continue };
        let wide = wide.as_ref().filter(|_| wanted[i]).and_then(|wide| wide.get(i)?.as_ref());
        let before = || sum_to(wide.unwrap_or(result), &input.shape, DType::F32);
        let round = stored(input.dtype.min(result.dtype()));
        note(Phase::Backward, op.name(), "input gradient", round, before)?;
    }
    Ok(results)
}
