//! Finds the reads of a parameter through which a script silently trains nothing.

use std::sync::Weak;

use parking_lot::Mutex;

use super::backward::{ancestry, sources};
use crate::base::error::require;
use crate::tensor::weight::Weight;
use crate::{Result, Tensor};

/// One call of [`Parameter::value`](crate::Parameter::value), as its leaf remembers it.
pub(super) struct Reading {
    pub weight: Weak<Mutex<Weight>>,
    /// The weight's version at the time.
    pub version: u64,
    /// Whether a closure of [`Sequential::map`](crate::nn::Sequential::map) made the call.
    pub is_in_closure: bool,
}

/// Fails if `loss` depends on an old value of a parameter that is being trained, or on a parameter that
/// a module hides from every optimizer. `is_trained` tells the former by their ids.
pub(crate) fn require_trainable(loss: &Tensor, is_trained: impl Fn(u64) -> bool) -> Result<()> {
    let nodes = ancestry(loss, 0);
    for leaf in nodes.values().flat_map(|node| sources(node)).chain(&loss.node) {
        let Some(reading) = &leaf.reading else { continue };
        let Some(weight) = reading.weight.upgrade() else { continue };
        let Weight { tensor, version, frozen, optimizers, is_unlisted, .. } = &*weight.lock();
        let is_settled = *frozen || optimizers.iter().any(|optimizer| optimizer.strong_count() > 0);
        require!(
            *version == reading.version || !is_trained(leaf.id),
            "backward",
            "the loss uses a value of the parameter {tensor:?} from before its last update; call \
             value() in each forward pass, or detach a value that is meant to stay fixed"
        );
        require!(
            !reading.is_in_closure || is_settled,
            "backward",
            "a closure of Sequential::map uses the parameter {tensor:?}, which no optimizer \
             trains; add its layer with Sequential::then, or freeze it if it is meant to stay fixed"
        );
        require!(
            !*is_unlisted || is_settled,
            "backward",
            "no optimizer trains the parameter {tensor:?}, since impl_module! has its field after the \
             semicolon; move the field before it, or freeze it if it is meant to stay fixed"
        );
    }
    Ok(())
}
