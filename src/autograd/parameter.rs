//! Weights and buffers: the only values that change.

use std::fmt;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::{Mode, Node, recompute};
use crate::error::require;
use crate::tensor::map::{Function, function};
use crate::{Result, Tensor};

/// A trainable tensor. Clones are the same parameter, which is how weights are tied.
///
/// An update never changes a tensor that [`Parameter::value`] gave out earlier.
#[derive(Clone)]
pub struct Parameter {
    pub(crate) leaf: Arc<Node>,
    current: Arc<Mutex<Version>>,
}

pub(crate) struct Version {
    pub tensor: Tensor,
    number: u64,
    frozen: bool,
}

impl Parameter {
    /// A parameter that starts with a copy of `value`.
    pub fn new(value: &Tensor) -> Result<Self> {
        require!(value.dtype().is_float(), "parameter", "expected floats, found {value:?}");
        let tensor = value.copied_as_weight(value.dtype())?;
        Ok(Self {
            leaf: Node::leaf(),
            current: Arc::new(Version { tensor, number: 0, frozen: false }.into()),
        })
    }

    /// The present value, through which gradients flow to this parameter.
    pub fn value(&self) -> Tensor {
        let current = self.current.lock();
        recompute::note(current.number);
        let mut value = current.tensor.detach();
        value.node = (!current.frozen).then(|| self.leaf.clone());
        value
    }

    /// Replaces the value with one of the same shape, converted to this parameter's dtype and device.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        let old = &mut self.write().tensor;
        require!(
            value.shape() == old.shape(),
            "set",
            "{value:?} does not fit the parameter {old:?}"
        );
        let converted = value.cast(old.dtype())?.moved(old.device())?;
        *old = converted.copied_as_weight(old.dtype())?;
        Ok(())
    }

    /// Whether gradients stop short of this parameter.
    pub fn is_frozen(&self) -> bool {
        self.current.lock().frozen
    }

    /// Freezes or thaws this parameter for later forward passes. A frozen one gets no gradient, so
    /// no optimizer moves it, decays it or keeps moments for it.
    pub fn set_frozen(&self, frozen: bool) {
        self.current.lock().frozen = frozen;
    }

    /// Locks the value in order to change it.
    pub(crate) fn write(&self) -> MutexGuard<'_, Version> {
        let mut current = self.current.lock();
        current.number += 1;
        current
    }

    /// The same for clones, and for no other parameter.
    pub(crate) fn id(&self) -> u64 {
        self.leaf.id
    }
}

impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Parameter({:?})", self.current.lock().tensor)
    }
}

static IF_FINITE: Function<2> =
    function!("if_finite", |new, old| if new.is_finite() { new } else { old });

/// State that a module keeps and saves but does not learn, such as a running mean. Clones are the
/// same buffer.
#[derive(Clone, Debug)]
pub struct Buffer(pub(crate) Parameter);

impl Buffer {
    /// A buffer that starts with a copy of `value`, which holds floats.
    pub fn new(value: &Tensor) -> Result<Self> {
        let parameter = Parameter::new(value)?;
        parameter.set_frozen(true);
        Ok(Self(parameter))
    }

    /// The present value.
    pub fn value(&self) -> Tensor {
        self.0.value()
    }

    /// Replaces the value with `next` of it, from inside a forward pass. A pass that
    /// [`recompute`](crate::recompute) repeats does not do so again, and an element that would not
    /// be finite stays as it was, so a batch that overflows spoils nothing.
    pub fn update(&self, next: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
        if Mode::current().replaying {
            return Ok(());
        }
        let old = self.0.current.lock().tensor.clone();
        let new = Mode::PLAIN.during(|| next(&old))?;
        require!(new.shape() == old.shape(), "update", "{new:?} does not fit the buffer {old:?}");
        let new = new.cast(old.dtype())?.moved(old.device())?;
        self.0.set(&IF_FINITE.like(&old, [(&new).into(), (&old).into()])?)
    }
}
