//! Tensors whose values are not in this process's memory, because the ranks hold a shard each.
//!
//! A *sharded* tensor has a shape, a dtype and a device, and its views are sharded too. Whatever
//! reads its values gets a *gathered* tensor from its [`Source`]. That one remembers the source, so an
//! op that saves it for backward can [release](Tensor::released) it.

use std::sync::Arc;

use super::Tensor;
use crate::{DType, Result};

/// Makes the contents of a storage whenever they are needed.
pub(crate) trait Source: Send + Sync {
    /// Returns a view of a storage with those contents in `dtype`. This is a collective.
    fn make(&self, dtype: DType) -> Result<Tensor>;

    /// Returns this rank's shard, if the contents are the ranks' shards of `len` elements in all.
    fn shard(&self, _len: usize) -> Option<&Tensor> {
        None
    }
}

/// A function of a sharded tensor, such as a weight's FP8 codes.
struct Derived<F>(Tensor, F);

impl<F: Fn(&Tensor) -> Result<Tensor> + Send + Sync> Source for Derived<F> {
    fn make(&self, _: DType) -> Result<Tensor> {
        self.1(&self.0.gathered()?)
    }
}

impl Tensor {
    /// Whether this tensor's values have to be [gathered](Tensor::gathered) before they can be read.
    pub(crate) fn is_sharded(&self) -> bool {
        self.storage.buffer.is_absent()
    }

    /// Returns this rank's shard as `[1, length]`, if this is all of a sharded tensor, in its order.
    pub(crate) fn shard(&self) -> Option<Self> {
        let is_whole = self.is_sharded() && self.layout.is_contiguous();
        self.source().filter(|_| is_whole)?.shard(self.len()).cloned()
    }

    /// Returns what this rank holds of a parameter's whole value, which is its shard or else all of it.
    pub(crate) fn local(self) -> Self {
        self.shard().unwrap_or(self)
    }

    /// Returns these values in this process's memory, outside the graph. For a sharded tensor this is
    /// a collective.
    pub(crate) fn gathered(&self) -> Result<Self> {
        self.gathered_as(self.dtype())
    }

    /// Does what [`Tensor::gathered`] does, but a sharded tensor travels and arrives in `dtype`.
    pub(crate) fn gathered_as(&self, dtype: DType) -> Result<Self> {
        let Some(source) = self.source().filter(|_| self.is_sharded()) else {
            return Ok(self.detach());
        };
        let whole = source.make(dtype)?;
        whole.set_source(source.clone());
        Ok(Self { module: self.module, ..whole.view(self.layout.clone()) })
    }

    /// Returns a gathered tensor as a sharded one again, which takes no memory.
    pub(crate) fn released(&self) -> Option<Self> {
        let source = self.source()?.clone();
        let absent = self.absent(self.layout.clone(), self.dtype(), source);
        Some(self.role().into_iter().fold(absent, Self::with_role))
    }

    /// Notes that `again` makes this tensor from `input`, with the same bits and the same layout. If
    /// `input` was gathered, this tensor can then be released as well.
    pub(crate) fn derived_from<F>(self, input: &Self, again: impl FnOnce() -> F) -> Self
    where
        F: Fn(&Self) -> Result<Self> + Send + Sync + 'static,
    {
        if let Some(input) = input.released() {
            self.set_source(Arc::new(Derived(input, again())));
        }
        self
    }
}
