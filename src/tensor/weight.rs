//! The value behind a parameter.

use std::sync::Weak;

use super::Tensor;

/// What the clones of a [`Parameter`](crate::Parameter) share.
pub(crate) struct Weight {
    pub tensor: Tensor,
    /// This counts the writes, so that recomputation notices a weight that has changed.
    pub version: u64,
    pub frozen: bool,
    /// A token of each optimizer that the parameter has joined, which lives as long as that does.
    pub optimizers: Vec<Weak<()>>,
    /// Whether a module holds the parameter in a field that `impl_module!` lists after the semicolon.
    pub is_unlisted: bool,
}
