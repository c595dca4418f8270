//! The graph of ops.
//!
//! A node points to the nodes of its inputs, not to their tensors, so a tensor lives on only if
//! an op saved it, and only until backward has used it.

pub(crate) mod backward;
mod culprit;
mod gradcheck;
mod mode;
mod offload;
mod op;
mod parameter;
mod recompute;
pub(crate) mod watch;

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use culprit::Culprit;
pub use gradcheck::gradcheck;
pub(crate) use mode::{Mode, Regime};
pub use mode::{autocast, eval_mode, no_grad};
pub use offload::offload;
pub(crate) use op::GradientUse;
pub use op::{Backward, Cast, Forward, Gradients, Input, Op, apply};
pub(crate) use parameter::Uses;
pub use parameter::{Buffer, Parameter};
use parking_lot::Mutex;
use recompute::Saved;
pub use recompute::recompute;

use crate::error::require;
use crate::tensor::launch::{ORIGIN, Origin};
use crate::tensor::round::Round;
use crate::{Result, Rounding, Tensor};

/// An op that ran, or a leaf: a parameter or a tracked tensor.
pub(crate) struct Node {
    /// Grows with time, so that every node's is above those of its inputs.
    id: u64,
    op: Option<Box<dyn Op>>,
    inputs: Vec<Input>,
    saved: Mutex<Saved>,
    origin: Origin,
    /// What a simulated precision does to the gradient that reaches a matmul.
    round: Option<Round>,
    gradient_use: GradientUse,
    /// The rounding of the autocast scope in which the op ran.
    autocast: Option<Rounding>,
}

impl Node {
    fn new(
        op: Option<Box<dyn Op>>,
        inputs: Vec<Input>,
        saved: Saved,
        round: Option<Round>,
        gradient_use: GradientUse,
    ) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        Arc::new(Self {
            id,
            op,
            inputs,
            saved: saved.into(),
            origin: ORIGIN.get(),
            round,
            gradient_use,
            autocast: Mode::current().autocast.map(|precision| precision.forward),
        })
    }

    fn leaf() -> Arc<Self> {
        Self::new(None, Vec::new(), Saved::Here(Vec::new()), None, GradientUse::default())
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

impl Tensor {
    /// The same values as a new leaf of the graph, whose gradient [`Tensor::gradients`] can give.
    pub fn tracked(&self) -> Result<Self> {
        require!(self.dtype().is_float(), "tracked", "only floats have gradients, not {self:?}");
        let mut leaf = self.detach();
        leaf.node = Some(Node::leaf());
        Ok(leaf)
    }
}
