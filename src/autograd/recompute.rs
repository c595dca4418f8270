//! Activation recomputation.
//!
//! Inside a segment, ops make their nodes as usual, but keep a numbered ticket in place of what
//! they saved. The first ticket that backward presents runs the closure again, and what the ops
//! save this time is handed to the original nodes. Backward therefore walks the same graph, and
//! sums in the same order, as it would without recomputation.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use parking_lot::Mutex;

use super::offload::{self, Parcel};
use super::{Mode, Regime};
use crate::error::require;
use crate::random::Position;
use crate::tensor::Held;
use crate::tensor::launch::ORIGIN;
use crate::{Error, Phase, Result, Tensor, scoped};

pub(super) type Slots = Vec<Option<Held>>;

/// What one op saved.
#[derive(Default)]
pub(super) enum Saved {
    Here(Slots),
    Ticket(Arc<Mutex<Segment>>, usize),
    Away(Arc<Mutex<Parcel>>, usize),
    #[default]
    Freed,
}

#[derive(Default)]
pub(super) struct Segment {
    /// Fills `saved`. It runs at most once.
    replay: Option<Box<dyn FnOnce() -> Result<Vec<Saved>> + Send>>,
    saved: Vec<Saved>,
}

/// A run of a segment's closure.
#[derive(Default)]
struct Run {
    /// Where tickets point, on the first run. On the second, ops save into `saved`.
    segment: Option<Arc<Mutex<Segment>>>,
    saved: Vec<Saved>,
    /// Of the ops, saved shapes and parameter versions, which both runs must share.
    fingerprint: DefaultHasher,
}

thread_local! {
    static RUN: RefCell<Option<Run>> = RefCell::default();
    /// The values of buffers that a first run reads, and those that are left for a second.
    static READ: RefCell<Option<Vec<Tensor>>> = RefCell::default();
    static TO_READ: RefCell<std::vec::IntoIter<Tensor>> = RefCell::default();
}

/// The value of a buffer, which may have changed since the first run.
pub(super) fn as_first_read(now: Tensor) -> Tensor {
    let value = TO_READ.with_borrow_mut(Iterator::next).unwrap_or(now);
    READ.with_borrow_mut(|read| read.as_mut().map(|read| read.push(value.clone())));
    value
}

/// Runs `body`, which only a first run does, unseen by the segments around it.
pub(super) fn unrepeated<R>(body: impl FnOnce() -> R) -> R {
    scoped::with(&RUN, None, || scoped::with(&READ, None, body).0).0
}

/// Adds `fact` to what the second run of the enclosing segment must repeat.
pub(super) fn note(fact: impl Hash) {
    RUN.with_borrow_mut(|run| run.as_mut().map(|run| fact.hash(&mut run.fingerprint)));
}

fn run<T>(segment: Option<Arc<Mutex<Segment>>>, body: impl FnOnce() -> T) -> (T, Vec<Saved>, u64) {
    let (result, run) = scoped::with(&RUN, Some(Run { segment, ..Run::default() }), body);
    let run = run.unwrap_or_default();
    (result, run.saved, run.fingerprint.finish())
}

impl Saved {
    pub fn new(op: &str, slots: Slots) -> Self {
        RUN.with_borrow_mut(|run| {
            let Some(run) = run.as_mut().filter(|_| !slots.is_empty()) else {
                return offload::keep(slots);
            };
            for slot in &slots {
                (op, slot.as_ref().map(|x| (x.shape(), x.dtype()))).hash(&mut run.fingerprint);
            }
            let (kept, given) = match &run.segment {
                Some(segment) => (Self::Freed, Self::Ticket(segment.clone(), run.saved.len())),
                None => (Self::Here(slots), Self::Freed),
            };
            run.saved.push(kept);
            given
        })
    }

    pub fn take(&mut self, op: &'static str) -> Result<Slots> {
        if matches!(self, Self::Here(slots) if slots.is_empty()) {
            return Ok(Vec::new());
        }
        match std::mem::take(self) {
            Self::Here(slots) => Ok(slots),
            Self::Away(parcel, number) => parcel.lock().take(number),
            Self::Ticket(segment, number) => {
                let mut segment = segment.lock();
                if let Some(replay) = segment.replay.take() {
                    segment.saved = replay()?;
                }
                segment.saved.get_mut(number).unwrap_or(&mut Self::Freed).take(op)
            }
            Self::Freed => Err(Error::op(
                op,
                "an earlier backward pass freed what this op saved; detach what is carried from \
                 step to step, run the forward pass again, or run backward once: add the losses, \
                 and give one optimizer several groups",
            )),
        }
    }
}

/// Returns `body(input)`, but keeps only `input` for the backward pass, which runs `body` again to
/// get the rest. The gradients have the same bits as without it.
///
/// The second run has the first one's random stream, autocast precision and buffers. `body` may capture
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
    let (mode, position, tracked) = (Mode::current(), Position::current(), input.node.is_some());
    if !mode.tracking {
        return body(input);
    }
    let mut saved_input = Saved::new("recompute", vec![Some(Held::new(input))]);
    let (segment, regime, origin) =
        (Arc::<Mutex<Segment>>::default(), Regime::current(), ORIGIN.get());
    let first_run = || run(Some(segment.clone()), || body(input));
    let ((result, _, first), read) = scoped::with(&READ, Some(Vec::new()), first_run);
    let read = read.unwrap_or_default();
    READ.with_borrow_mut(|outer| outer.as_mut().map(|outer| outer.extend_from_slice(&read)));
    note(first);

    segment.lock().replay = Some(Box::new(move || {
        let held = saved_input.take("recompute")?.pop().flatten().expect("saved above");
        let input = if tracked { held.tracked()? } else { held.detach() };
        let mode = Mode { replaying: true, ..mode };
        ORIGIN.set(origin);
        let again = || Phase::Recompute.during(|| mode.during(|| position.replay(|| body(&input))));
        let (result, saved, second) =
            scoped::with(&TO_READ, read.into_iter(), || regime.during(|| run(None, again))).0;
        result?;
        require!(
            first == second,
            "recompute",
            "the closure did not repeat its forward pass: either its ops differ, or a parameter \
             that it reads changed before backward"
        );
        Ok(saved)
    }));
    result
}
