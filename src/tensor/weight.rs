//! The value behind a parameter.

use super::Tensor;

/// What the clones of a [`Parameter`](crate::Parameter) share.
pub(crate) struct Weight {
    pub tensor: Tensor,
    /// This counts the writes, so that recomputation notices a weight that has changed.
    pub version: u64,
    pub frozen: bool,
    /// Whether the parameter has joined an optimizer.
    pub has_optimizer: bool,
}
