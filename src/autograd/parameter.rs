//! Weights: the only values that change.

use std::fmt;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::{Node, recompute};
use crate::error::require;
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
}

impl Parameter {
    /// A parameter that starts with a copy of `value`.
    pub fn new(value: &Tensor) -> Result<Self> {
        require!(value.dtype().is_float(), "parameter", "expected floats, found {value:?}");
        let tensor = value.copied_as_weight(value.dtype())?;
        Ok(Self { leaf: Node::leaf(), current: Arc::new(Version { tensor, number: 0 }.into()) })
    }

    /// The present value, through which gradients flow to this parameter.
    pub fn value(&self) -> Tensor {
        let current = self.current.lock();
        recompute::note(current.number);
        let mut value = current.tensor.detach();
        value.node = Some(self.leaf.clone());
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
