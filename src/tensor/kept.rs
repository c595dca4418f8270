//! The modules that optimizers keep in FP32, for autocast scopes that are not their own.
//!
//! A model must run in the same formats when it is evaluated under the free
//! [`autocast`](crate::autocast), or called in another optimizer's scope, as when it is trained.

use std::collections::{BTreeMap, HashSet};

use parking_lot::RwLock;

/// Whether each parameter is kept in FP32, by id. Only the parameters of optimizers that keep some
/// module are listed.
static KEPT: RwLock<BTreeMap<u64, bool>> = RwLock::new(BTreeMap::new());

/// Notes that an optimizer of these `parameters` keeps those in `kept`. That replaces what another
/// optimizer said of them.
pub(crate) fn announce(parameters: impl Iterator<Item = u64>, kept: Option<&HashSet<u64>>) {
    if kept.is_none() && KEPT.read().is_empty() {
        return;
    }
    let mut all = KEPT.write();
    let Some(kept) = kept else { return parameters.for_each(|id| _ = all.remove(&id)) };
    all.extend(parameters.chain(kept.iter().copied()).map(|id| (id, kept.contains(&id))));
}

/// Whether the parameter with this id is kept in FP32. It is `None` if its optimizer keeps nothing.
pub(crate) fn status(parameter: u64) -> Option<bool> {
    KEPT.read().get(&parameter).copied()
}

/// Gives the copy of a parameter the status of its original.
pub(crate) fn inherit(original: u64, copy: u64) {
    if let Some(is_kept) = status(original) {
        KEPT.write().insert(copy, is_kept);
    }
}
