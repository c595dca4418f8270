//! Scopes in which some parameters stand for others, which is how a module is copied.
//!
//! Inside a scope, a redirected parameter reads, writes and clones as its target. So the `clone` of a
//! module, in a scope that leads to fresh parameters, is a deep copy. A layer that cannot be cloned,
//! as in a `Sequential`, is shared instead, and always runs in such a scope.

use std::collections::HashMap;
use std::sync::Arc;

use super::Parameter;
use crate::tensor::{Context, Role};
use crate::{Result, Tensor};

/// The target of each redirected parameter, by that parameter's id.
pub(crate) type Targets = Arc<HashMap<u64, Parameter>>;

/// A scope, as the [`Context`] holds it.
struct Scope {
    targets: Targets,
    /// The scope around this one, which may redirect the targets in turn.
    outer: Option<Arc<Scope>>,
}

/// Runs `body` with these parameters redirected.
pub(crate) fn redirected<R>(targets: &Targets, body: impl FnOnce() -> R) -> R {
    let mut context = Context::current();
    let outer = context.redirects.take().and_then(|scope| scope.downcast().ok());
    context.redirects = Some(Arc::new(Scope { targets: targets.clone(), outer }));
    context.enter(body)
}

/// Runs `body` outside every scope.
pub(crate) fn undirected<R>(body: impl FnOnce() -> R) -> R {
    Context { redirects: None, ..Context::current() }.enter(body)
}

pub(crate) fn is_redirecting() -> bool {
    Context::read(|context| context.redirects.is_some())
}

impl Clone for Parameter {
    fn clone(&self) -> Self {
        self.target().unwrap_or_else(|| self.handle())
    }
}

impl Parameter {
    /// Returns the parameter that this one stands for, if it is redirected.
    pub(super) fn target(&self) -> Option<Self> {
        Context::read(|context| {
            let innermost = context.redirects.as_ref()?.downcast_ref::<Scope>();
            let scopes = std::iter::successors(innermost, |scope| scope.outer.as_deref());
            let follow = |so_far: &'_ Self, scope: &Scope| {
                scope.targets.get(&so_far.leaf.id).map(Self::handle)
            };
            scopes.fold(None, |target, scope| {
                follow(target.as_ref().unwrap_or(self), scope).or(target)
            })
        })
    }

    /// Makes an independent parameter with this one's value, storage format and freezing.
    pub(crate) fn duplicate(&self) -> Result<Self> {
        let stored = self.stored();
        let is_narrowed = matches!(stored.role(), Some(Role::Narrowed(_)));
        let copy = Self::owning(stored.copied(stored.dtype())?, is_narrowed);
        copy.set_frozen(self.is_frozen());
        Ok(copy)
    }

    /// Takes `value` as it is. It must be contiguous, have the stored shape and dtype, and be the only
    /// tensor of its storage. It may be on another device.
    pub(crate) fn replace(&self, value: Tensor) {
        let own = self.clone();
        let old = &mut own.write().tensor;
        *old = value.without_module().with_role(old.role().expect("a weight"));
    }
}
