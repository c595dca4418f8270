//! The value behind a parameter.

use super::Tensor;

/// What the clones of a [`Parameter`](crate::Parameter) share.
pub(crate) struct Weight {
    pub tensor: Tensor,
    /// This counts the writes, so that recomputation notices a weight that has changed.
    pub version: u64,
    pub frozen: bool,
}
