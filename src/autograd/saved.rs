//! Where the tensors that an op saves wait for the backward pass.
//!
//! Usually they stay in the op's node. Inside [`offload`](crate::offload) they go to the host, and
//! inside [`recompute`](crate::recompute) they are dropped and made again.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::offloaded::{OffloadedActivations, Slots};
use crate::tensor::SavedTensor;
use crate::{Error, Result, Tensor};

/// What one op saved. The numbers count the ops of a segment or of an offloaded scope.
#[derive(Default)]
pub(super) enum Saved {
    Here(Slots),
    Recomputed(Arc<Mutex<Segment>>, usize),
    Offloaded(Arc<Mutex<OffloadedActivations>>, usize),
    #[default]
    Freed,
}

/// What a saved tensor is to its op, which a second derivative must know.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    Input(usize),
    Output,
    Other,
}

impl Origin {
    /// Finds the origin of `saved`, for which the op passed a tensor at `address`. The address tells
    /// apart inputs that have the same values, such as x and `x.detach()`.
    pub fn of(saved: &Tensor, address: usize, operands: &[Tensor], output: &Tensor) -> Self {
        if let Some(i) = operands.iter().position(|x| std::ptr::from_ref(x).addr() == address) {
            return Self::Input(i);
        }
        let is_same = |x: &Tensor| {
            x.shares_storage(saved)
                && (x.address(), x.shape(), x.strides())
                    == (saved.address(), saved.shape(), saved.strides())
        };
        let mut same = (0..operands.len()).filter(|&i| is_same(&operands[i]));
        match (same.next(), same.next()) {
            (Some(i), None) => Self::Input(i),
            (None, _) if is_same(output) => Self::Output,
            _ => Self::Other,
        }
    }
}

/// The ops of one call to [`recompute`](crate::recompute).
#[derive(Default)]
pub(super) struct Segment {
    /// Runs the ops again, and returns what they saved. It is called at most once.
    pub replay: Option<Box<dyn FnOnce() -> Result<Vec<Saved>> + Send>>,
    saved: Vec<Saved>,
}

/// One of the two runs of a segment's closure.
#[derive(Default)]
pub(super) struct SegmentRun {
    /// In the first run, nodes point to this segment. In the second it is `None`.
    pub segment: Option<Arc<Mutex<Segment>>>,
    /// There is an entry for each op that saved something, which only the second run fills.
    pub saved: Vec<Saved>,
    /// A hash of the ops, the saved shapes and the parameters' versions. Both runs must give the same.
    pub fingerprint: DefaultHasher,
    /// The values of the buffers that this run has read.
    pub buffers_read: Vec<Tensor>,
}

/// The scopes that decide where this thread's ops save their tensors.
#[derive(Default)]
pub(super) struct Saving {
    pub run: Option<SegmentRun>,
    /// In a second run, these are the values of buffers that the first run read, in their order.
    pub buffers_to_read: std::vec::IntoIter<Tensor>,
    pub offloading: Option<Arc<Mutex<OffloadedActivations>>>,
    pub last_offloaded: Weak<Mutex<OffloadedActivations>>,
}

thread_local!(pub(super) static SAVING: RefCell<Saving> = RefCell::default());

impl SegmentRun {
    /// Calls `change` with the innermost run, if this thread is in one.
    pub fn with(change: impl FnOnce(&mut Self)) {
        SAVING.with_borrow_mut(|saving| saving.run.as_mut().map(change));
    }
}

/// Lets go of the gathered weights among `slots`. The backward pass gathers them again.
fn released(mut slots: Slots) -> Slots {
    for slot in slots.iter_mut().flatten() {
        if let Some(sharded) = slot.released() {
            *slot = SavedTensor::new(&sharded);
        }
    }
    slots
}

impl Saved {
    /// Keeps what `op` saved in the way that the scopes around it ask for.
    pub fn new(op: &str, slots: Slots) -> Self {
        let slots = released(slots);
        SAVING.with_borrow_mut(|saving| match (&mut saving.run, &saving.offloading) {
            _ if slots.is_empty() => Self::Here(slots),
            (Some(run), _) => {
                for slot in &slots {
                    (op, slot.as_ref().map(|x| (x.shape(), x.dtype()))).hash(&mut run.fingerprint);
                }
                let Some(segment) = &run.segment else {
                    run.saved.push(Self::Here(slots));
                    return Self::Freed;
                };
                run.saved.push(Self::Freed);
                Self::Recomputed(segment.clone(), run.saved.len() - 1)
            }
            (None, Some(scope)) => {
                let saved = &mut scope.lock().saved;
                saved.push(slots);
                Self::Offloaded(scope.clone(), saved.len() - 1)
            }
            (None, None) => Self::Here(slots),
        })
    }

    /// Does what [`Saved::take`] does, and keeps the tensors for another backward pass.
    pub fn share(&mut self, op: &'static str) -> Result<Slots> {
        let slots = self.take(op)?;
        let kept = slots.iter().map(|x| x.as_deref().map(SavedTensor::new));
        *self = Self::Here(released(kept.collect()));
        Ok(slots)
    }

    /// Hands the tensors to the backward pass, after recomputing, fetching or gathering them if
    /// need be.
    pub fn take(&mut self, op: &'static str) -> Result<Slots> {
        let mut slots = self.take_slots(op)?;
        for slot in slots.iter_mut().flatten().filter(|x| x.is_sharded()) {
            *slot = SavedTensor::new(&slot.gathered()?);
        }
        Ok(slots)
    }

    fn take_slots(&mut self, op: &'static str) -> Result<Slots> {
        if matches!(self, Self::Here(slots) if slots.is_empty()) {
            return Ok(Vec::new());
        }
        match std::mem::take(self) {
            Self::Here(slots) => Ok(slots),
            Self::Offloaded(scope, number) => scope.lock().take(number),
            Self::Recomputed(segment, number) => {
                let mut segment = segment.lock();
                if let Some(replay) = segment.replay.take() {
                    segment.saved = replay()?;
                }
                segment.saved.get_mut(number).unwrap_or(&mut Self::Freed).take_slots(op)
            }
            Self::Freed => Err(Error::op(
                op,
                "an earlier backward pass freed what this op saved; detach what is carried from \
                 step to step, run the forward pass again, or run backward once: add the losses, \
                 and give one optimizer several groups; gradients_with_graph frees nothing",
            )),
        }
    }
}
