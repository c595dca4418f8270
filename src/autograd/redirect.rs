//! Scopes in which some parameters stand for others, which is how a module is copied.
//!
//! Inside a scope, a redirected parameter reads, writes and clones as its target. So the `clone` of a
//! module, in a scope that leads to fresh parameters, is a deep copy. A layer that cannot be cloned,
//! as in a `Sequential`, is shared instead, and always runs in such a scope.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use super::{Node, Parameter};
use crate::tensor::{Context, Role, kept};
use crate::{Error, Result, Tensor};

/// The redirect of each redirected parameter, by that parameter's id.
pub(crate) type Targets = Arc<HashMap<u64, Redirect>>;

pub(crate) struct Redirect {
    /// The redirected parameter's leaf, which tells whether that parameter still exists.
    from: Weak<Node>,
    to: Parameter,
}

/// A scope, as the [`Context`] holds it.
struct Scope {
    targets: Targets,
    /// The scope around this one, which may redirect the targets in turn.
    outer: Option<Arc<Scope>>,
    /// A trainable parameter that a closure has read in this scope, though it has no copy.
    shared: OnceLock<Parameter>,
}

/// Runs `body` with these parameters redirected.
pub(crate) fn redirected<R>(targets: &Targets, body: impl FnOnce() -> R) -> R {
    let mut context = Context::current();
    let outer = context.redirects.take().and_then(|scope| scope.downcast().ok());
    context.redirects =
        Some(Arc::new(Scope { targets: targets.clone(), outer, shared: OnceLock::new() }));
    context.enter(body)
}

/// Returns the redirects of all present scopes as those of one, or `None` outside any scope.
pub(crate) fn current() -> Option<Targets> {
    let scope = Context::read(|context| context.redirects.clone())?.downcast::<Scope>().ok()?;
    if scope.outer.is_none() {
        return Some(scope.targets.clone());
    }
    let all = scope.and_outer().flat_map(|scope| scope.targets.iter());
    // Without the filter, a copy of a copy would list the parameters of every generation before it.
    let live = all.filter(|(_, redirect)| redirect.from.strong_count() > 0);
    let joined = live.filter_map(|(&id, redirect)| {
        Some((id, Redirect { from: redirect.from.clone(), to: scope.follow(id)?.handle() }))
    });
    Some(Arc::new(joined.collect()))
}

/// Fails if a closure of a copied `Sequential` has just read a parameter that the copy shares with its
/// original, and so would follow.
pub(crate) fn require_unshared() -> Result<()> {
    let scope = Context::read(|context| context.redirects.clone());
    let scope = scope.as_ref().and_then(|scope| scope.downcast_ref::<Scope>());
    let Some(shared) = scope.and_then(|scope| scope.shared.get()) else { return Ok(()) };
    let reason = format!(
        "a closure of Sequential::map uses {shared:?}, which this copy shares with its original; add \
         its layer with Sequential::then, or freeze it if it is meant to be shared"
    );
    Err(Error::op("deep_copy", reason))
}

/// Makes an independent copy of each of `originals`, and returns the redirects to those copies.
pub(crate) fn to_copies(mut originals: Vec<Parameter>) -> Result<Targets> {
    // The copies get their ids in the originals' order, which reports and gradient buckets follow.
    originals.sort_by_key(Parameter::id);
    let redirects = originals.iter().map(|original| {
        let redirect = Redirect { from: Arc::downgrade(&original.leaf), to: original.duplicate()? };
        Ok((original.id(), redirect))
    });
    Context::internal().enter(|| redirects.collect::<Result<_>>()).map(Arc::new)
}

impl Scope {
    fn and_outer(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.outer.as_deref())
    }

    /// Whether `parameter` is one of the copies, as the clone of a redirected one is.
    fn leads_to(&self, parameter: &Parameter) -> bool {
        let mut redirects = self.and_outer().flat_map(|scope| scope.targets.values());
        redirects.any(|redirect| redirect.to.leaf.id == parameter.leaf.id)
    }

    /// Follows the parameter with this id through this scope and those around it.
    fn follow(&self, id: u64) -> Option<&Parameter> {
        self.and_outer().fold(None, |so_far: Option<&Parameter>, scope| {
            let next = scope.targets.get(&so_far.map_or(id, |target| target.leaf.id));
            next.map(|redirect| &redirect.to).or(so_far)
        })
    }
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
            let scope = context.redirects.as_ref()?.downcast_ref::<Scope>()?;
            scope.follow(self.leaf.id).map(Self::handle)
        })
    }

    /// Notes that this parameter was read as itself, for [`require_unshared`].
    pub(super) fn note_undirected_read(&self) {
        Context::read(|context| {
            let scope = context.redirects.as_ref().filter(|_| context.in_closure);
            if let Some(scope) = scope.and_then(|scope| scope.downcast_ref::<Scope>())
                && !self.is_frozen()
                && !scope.leads_to(self)
            {
                _ = scope.shared.set(self.handle());
            }
        });
    }

    /// Makes an independent parameter with this one's value, storage format and freezing.
    fn duplicate(&self) -> Result<Self> {
        let stored = self.stored();
        let is_narrowed = matches!(stored.role(), Some(Role::Narrowed(_)));
        let value = stored.copy_to(stored.dtype(), stored.device(), stored.is_sharded())?;
        let copy = Self::owning(value, is_narrowed);
        self.bucket_len().map_or(Ok(()), |len| copy.shard(len))?;
        copy.set_frozen(self.is_frozen());
        kept::inherit(self.id(), copy.id());
        Ok(copy)
    }

    /// Takes `value` as it is. It must be contiguous, have the shape and dtype of [`Parameter::local`],
    /// and be the only tensor of its storage. It may be on another device.
    pub(crate) fn replace(&self, value: Tensor) {
        let own = self.clone();
        let old = &mut own.write().tensor;
        *old = value.without_module().with_role(old.role().expect("a weight"));
    }
}
