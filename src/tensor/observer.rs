//! The one way in which instruments look at a thread's work.
//!
//! The core reports what happens with [`notify`], and knows no instrument by name. The profiler, the
//! watcher, the tracer of NaNs and graph capture each implement [`Observer`]. An observer changes no
//! bit of a result, and a thread without observers pays only for finding its list empty.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Tensor;
use super::context::Phase;
use super::round::RoundingStats;
use super::weight::Weight;
use crate::base::scoped::OnDrop;
use crate::device::{CudaLaunch, Memory, Timestamp};
use crate::{DType, Device, Precision, Result};

/// Something that the core reports only on request, because reporting it costs time.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    /// Each kernel launch is timed and reported.
    Launches,
    /// The results and gradients of ops are reported, and so are statistics from inside them.
    Values,
}

/// An instrument. It hears nothing of the work that it does itself inside one of these methods.
/// The phase and the module of an event are those of the current [context](super::context::Context).
#[allow(unused_variables)]
pub(crate) trait Observer {
    fn wants(&self, detail: Detail) -> bool {
        false
    }

    /// A kernel was launched between two timestamps.
    fn on_launch(&mut self, launch: &Launch, times: &Rc<[Timestamp; 2]>) {}

    /// The thread waited for a batch.
    fn on_wait(&mut self, start: Instant, length: Duration) {}

    /// A parameter is about to be read or written. `cell` is locked, and `weight` is its content.
    fn on_weight(&mut self, cell: &Arc<Mutex<Weight>>, weight: &Weight, is_written: bool) {}

    /// A cast of `weight` was answered with the `copy` that an earlier cast made.
    fn on_cached_cast(&mut self, weight: &Tensor, copy: &Tensor) {}

    /// An op that the user's model called has run its forward pass.
    fn on_op(&mut self, op: &OpForward) -> Result<()> {
        Ok(())
    }

    /// A backward pass from `loss` is about to begin.
    fn on_loss(&mut self, loss: &Tensor) -> Result<()> {
        Ok(())
    }

    /// The gradient of the node with this id is complete. `is_target` says that the caller asked for it.
    fn on_gradient(&mut self, node: u64, gradient: &Tensor, is_target: bool) -> Result<()> {
        Ok(())
    }

    /// An op has run its backward pass.
    fn on_backward(&mut self, op: &OpBackward) -> Result<()> {
        Ok(())
    }

    /// A tensor is being rounded. `measure` counts what that does to it.
    fn on_rounding(
        &mut self,
        site: Site,
        measure: &dyn Fn() -> Result<RoundingStats>,
    ) -> Result<()> {
        Ok(())
    }

    /// An op has measured something that only exists inside it.
    fn on_statistic(&mut self, op: &'static str, statistic: &Statistic) {}

    /// The user has given the result of the node with this id a name.
    fn on_tap(&mut self, node: u64, name: &str) {}
}

/// Names a tensor that is rounded, such as the `weight` of a `linear` in the forward pass.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub phase: Phase,
    pub op: &'static str,
    pub tensor: &'a str,
}

/// A figure from inside an op that tends to grow before training diverges.
#[derive(Clone)]
pub(crate) enum Statistic {
    /// The greatest logit of an attention.
    MaxLogit(f64),
    /// The log of the softmax's denominator, for each row that a cross entropy counted.
    LogZ(Vec<f64>),
}

/// The forward pass of one op.
pub(crate) struct OpForward<'a> {
    pub name: &'static str,
    pub inputs: &'a [&'a Tensor],
    /// The inputs as the op got them, after autocast.
    pub operands: &'a [Tensor],
    pub output: &'a Tensor,
    /// Runs the op again on the same operands and random draws, without rounding its result.
    pub unrounded: &'a dyn Fn() -> Result<Tensor>,
}

/// The backward pass of one op.
pub(crate) struct OpBackward<'a> {
    pub name: &'static str,
    /// The gradient of the op's result.
    pub grad: &'a Tensor,
    /// There is an entry for each input that got a gradient.
    pub inputs: &'a [InputGradient],
    /// Runs the pass again for the inputs with these indices, without rounding their gradients.
    pub unrounded: &'a dyn Fn(&[usize]) -> Result<Gradients>,
}

/// One gradient per input, `None` where none is wanted.
pub type Gradients = Vec<Option<Tensor>>;

/// What an op's backward pass gave to one of its inputs.
pub(crate) struct InputGradient {
    pub index: usize,
    pub dtype: DType,
    pub is_weight: bool,
    /// The gradient that the input had from newer ops.
    pub earlier: Option<Tensor>,
    /// The gradient as the op returned it.
    pub returned: Tensor,
    /// The input's gradient so far, in its own shape and dtype.
    pub total: Tensor,
}

/// A kernel that ran, as [`record_launches`](crate::record_launches) reports it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// What the kernel computes, such as `matmul`. It is the same on both devices.
    pub name: &'static str,
    /// The part of the step in which it ran.
    pub phase: Phase,
    /// The device on which it ran.
    pub device: Device,
    /// The floating-point operations that the result calls for.
    pub flops: usize,
    /// The bytes of its inputs and outputs.
    pub bytes: usize,
    /// The moment at which it began.
    pub start: Instant,
    /// How long it took, by the device's own clock.
    pub time: Duration,
    /// The device's byte counts as it ran.
    pub memory: Memory,
    /// The CUDA kernels that did its work on a GPU, in their order.
    pub cuda: Vec<CudaLaunch>,
    /// The format that a matmul or attention multiplies in. Other kernels compute in FP32.
    pub(crate) precision: Precision,
    pub(crate) module: Option<u64>,
}

/// What a thread can be kept waiting by.
#[derive(Clone, Copy)]
pub(crate) enum Wait {
    Data,
    OtherRanks,
}

#[derive(Default)]
struct Observers {
    active: Vec<Rc<RefCell<dyn Observer>>>,
    /// The time spent on each kind of [`Wait`]. It is summed here because waits also happen between
    /// steps, when no observer is active.
    waited: [Duration; 2],
}

thread_local!(static OBSERVERS: RefCell<Observers> = RefCell::default());

/// Runs `body` with a new observer added to this thread's observers, and then gives the observer back.
pub(crate) fn observe<O: Observer + Default + 'static, R>(body: impl FnOnce() -> R) -> (R, O) {
    let observer = Rc::<RefCell<O>>::default();
    OBSERVERS.with_borrow_mut(|all| all.active.push(observer.clone()));
    let _remove = OnDrop(|| drop(OBSERVERS.with_borrow_mut(|all| all.active.pop())));
    (body(), observer.take())
}

/// Whether any observer asks for `detail`.
pub(crate) fn wanted(detail: Detail) -> bool {
    OBSERVERS.with_borrow(|all| {
        all.active.iter().any(|observer| observer.try_borrow().is_ok_and(|x| x.wants(detail)))
    })
}

/// Tells each observer of an event, and stops at the first one that fails.
pub(crate) fn try_notify(mut event: impl FnMut(&mut dyn Observer) -> Result<()>) -> Result<()> {
    for observer in OBSERVERS.with_borrow(|all| all.active.clone()) {
        // An observer that is borrowed is the one whose own work caused this event.
        if let Ok(mut observer) = observer.try_borrow_mut() {
            event(&mut *observer)?;
        }
    }
    Ok(())
}

/// Tells each observer of an event.
pub(crate) fn notify(mut event: impl FnMut(&mut dyn Observer)) {
    _ = try_notify(|observer| {
        event(observer);
        Ok(())
    });
}

impl Wait {
    /// Changes the time that this thread has spent on this kind of wait.
    pub fn update(self, update: impl FnOnce(&mut Duration)) {
        // A rank also waits while its process exits, when thread-locals may be gone.
        _ = OBSERVERS.try_with(|all| update(&mut all.borrow_mut().waited[self as usize]));
    }

    /// Returns the time spent on this kind of wait since the last call.
    pub fn take(self) -> Duration {
        OBSERVERS.with_borrow_mut(|all| std::mem::take(&mut all.waited[self as usize]))
    }
}
