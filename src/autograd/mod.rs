//! The graph of ops, and the backward pass through it.
//!
//! [`apply`] runs an op and adds a [`Node`] for it, and [`backward::run`] walks the nodes from the
//! newest to the oldest. A node points to the nodes of its inputs and not to their tensors. So a
//! tensor lives on only if an op saved it, and only until backward has used it.
//! `second_order.rs` has the backward pass that is itself recorded.

mod apply;
pub(crate) mod backward;
mod gradcheck;
mod observed;
mod offload;
mod offloaded;
mod op;
mod parameter;
mod reading;
mod recompute;
pub(crate) mod redirect;
mod saved;
mod second_order;

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use apply::apply;
pub use gradcheck::gradcheck;
pub use offload::offload;
pub(crate) use op::GradientUse;
pub use op::{Backward, Forward, Input, Op};
pub use parameter::{Buffer, Parameter};
use parking_lot::Mutex;
use reading::Reading;
pub(crate) use reading::require_trainable;
pub use recompute::recompute;
use saved::{Origin, Saved};
use smallvec::SmallVec;

use crate::base::error::require;
use crate::tensor::Context;
pub use crate::tensor::context::Cast;
pub use crate::tensor::observer::Gradients;
use crate::tensor::round::Round;
use crate::{Precision, Result, Rounding, Tensor};

/// An op that ran, or else a leaf, which is a parameter or a tracked tensor.
pub(crate) struct Node {
    /// Ids grow with time, so a node's id is greater than those of its inputs. All the leaves of one
    /// parameter have the same id.
    pub id: u64,
    op: Option<Box<dyn Op>>,
    inputs: Vec<Input>,
    saved: Mutex<Saved>,
    /// Where each saved tensor came from.
    origins: SmallVec<[Origin; 4]>,
    /// In a parameter's leaf, this says how its value was read.
    reading: Option<Reading>,
    /// The recipe of an op whose factors a simulated precision rounds, and how it rounds the gradient.
    simulated: Option<Box<(Precision, Round)>>,
    gradient_use: GradientUse,
    /// The module that the op belongs to, in both of its passes.
    module: Option<u64>,
    /// Whether the op's FP32 matmuls use TF32, in both of its passes.
    tf32: bool,
    /// The forward rounding of the autocast scope around the op, even if its module stays in FP32.
    autocast: Option<Rounding>,
}

impl Node {
    /// Makes a node with no op and no inputs, which [`apply`] then fills in.
    fn new(context: &Context) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            op: None,
            inputs: Vec::new(),
            saved: Mutex::new(Saved::Here(Vec::new())),
            origins: SmallVec::new(),
            reading: None,
            simulated: None,
            gradient_use: GradientUse::default(),
            module: context.module,
            tf32: context.tf32,
            autocast: None,
        }
    }

    fn leaf() -> Arc<Self> {
        Arc::new(Context::read(Self::new))
    }
}

/// A node drops its inputs through a worklist, since recursion would overflow the stack on a deep graph.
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
    /// Returns the same values as a new leaf of the graph, whose gradient [`Tensor::gradients`] can
    /// give. PyTorch calls this `detach().requires_grad_()`.
    pub fn tracked(&self) -> Result<Self> {
        require!(self.dtype().is_float(), "tracked", "only floats have gradients, not {self:?}");
        let mut leaf = self.detach();
        leaf.node = Some(Node::leaf());
        Ok(leaf)
    }
}
