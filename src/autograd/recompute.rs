//! Activation recomputation, which PyTorch calls activation checkpointing.
//!
//! Inside a segment, ops make their nodes as usual, but drop what they saved and keep only a number.
//! When backward first needs one of those tensors, the closure runs again, and what the ops save this
//! time is handed to the original nodes. Backward therefore walks the same graph, and sums in the
//! same order, as it would without recomputation.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use parking_lot::Mutex;

use super::saved::{SAVING, Saved, Segment, SegmentRun};
use crate::base::error::require;
use crate::base::scoped::with_field;
use crate::tensor::{Context, SavedTensor};
use crate::{Phase, Result, Tensor};

/// Returns the value that a buffer should read as. In a second run that is the value which the first
/// run read, since the buffer may have been updated in between.
pub(super) fn as_first_read(now: Tensor) -> Tensor {
    let value = SAVING.with_borrow_mut(|saving| saving.buffers_to_read.next()).unwrap_or(now);
    SegmentRun::with(|run| run.buffers_read.push(value.clone()));
    value
}

/// Runs `body`, which a second run will skip, without the segment around it taking note.
pub(super) fn unrepeated<R>(body: impl FnOnce() -> R) -> R {
    with_field(&SAVING, |saving| &mut saving.run, None, body).0
}

/// Adds `fact` to what the second run of the enclosing segment must repeat.
pub(super) fn must_repeat(fact: impl Hash) {
    SegmentRun::with(|run| fact.hash(&mut run.fingerprint));
}

/// Runs a segment's closure: for the first time if `segment` is given, and otherwise again.
fn run<T>(segment: Option<Arc<Mutex<Segment>>>, body: impl FnOnce() -> T) -> (T, SegmentRun) {
    let run = Some(SegmentRun { segment, ..SegmentRun::default() });
    let (result, run) = with_field(&SAVING, |saving| &mut saving.run, run, body);
    (result, run.unwrap_or_default())
}

/// Returns `body(input)`, but keeps only `input` for the backward pass, which runs `body` again to
/// get the rest. The gradients have the same bits as without it.
///
/// The second run has the first one's random stream, precision, modes, kernels and buffers. `body` may capture
/// modules and tensors, and may itself call `recompute`. If it does not repeat its ops, or a
/// parameter that it reads has changed, backward fails.
///
/// ```
/// use halfstep::{Device, Tensor, nn::{Layer, Linear}, recompute};
///
/// let layer = Linear::new(8, 8, Device::Cpu)?;
/// let x = Tensor::randn(&[4, 8], Device::Cpu)?;
/// let y = recompute(&x, move |x| layer.forward(x)?.gelu())?;
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn recompute<T>(
    input: &Tensor,
    body: impl Fn(&Tensor) -> Result<T> + Send + 'static,
) -> Result<T> {
    let context = Context::current();
    if context.no_grad {
        return body(input);
    }
    let is_tracked = input.node.is_some();
    let module = input.module;
    let mut saved_input = Saved::new("recompute", vec![Some(SavedTensor::new(input))]);
    let segment = Arc::<Mutex<Segment>>::default();
    let (result, SegmentRun { fingerprint, buffers_read, .. }) =
        run(Some(segment.clone()), || body(input));
    SegmentRun::with(|outer| outer.buffers_read.extend_from_slice(&buffers_read));
    must_repeat(fingerprint.finish());

    segment.lock().replay = Some(Box::new(move || {
        let saved = saved_input.take("recompute")?.pop().flatten().expect("saved above");
        let mut input = if is_tracked { saved.tracked()? } else { saved.detach() };
        input.module = module;
        let context = Context { replaying: true, phase: Phase::Recompute, ..context };
        let again = || run(None, || context.replay(|| body(&input)));
        let (result, second) = with_field(
            &SAVING,
            |saving| &mut saving.buffers_to_read,
            buffers_read.into_iter(),
            again,
        )
        .0;
        result?;
        require!(
            fingerprint.finish() == second.fingerprint.finish(),
            "recompute",
            "the closure did not repeat its forward pass: either its ops differ, or a parameter \
             that it reads changed before backward"
        );
        Ok(second.saved)
    }));
    result
}
