//! The value behind a parameter.

use std::sync::{Arc, Weak};

use super::Tensor;
use crate::base::shape::Layout;

/// What the clones of a [`Parameter`](crate::Parameter) share.
pub(crate) struct Weight {
    /// The whole value, or with `sharding` this rank's shard of it as `[1, length]`.
    pub tensor: Tensor,
    pub sharding: Option<Arc<Sharding>>,
    /// This counts the writes, so that recomputation notices a weight that has changed.
    pub version: u64,
    pub frozen: bool,
    /// A token of each optimizer that the parameter has joined, which lives as long as that does.
    pub optimizers: Vec<Weak<()>>,
    /// Whether a module holds the parameter in a field that `impl_module!` lists after the semicolon.
    pub is_unlisted: bool,
}

/// Describes a weight that is split among the ranks.
pub(crate) struct Sharding {
    /// The layout of the whole weight.
    pub layout: Layout,
    /// The number by which all ranks know the weight. Ids can differ among the ranks.
    pub number: u64,
    /// The number of elements of its model that travel together.
    pub bucket_len: usize,
}
