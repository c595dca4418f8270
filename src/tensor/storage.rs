//! The memory behind tensors.
//!
//! Storage is written once, by the kernel that makes it. The one exception is an optimizer, which
//! updates storage that it alone refers to. So whatever is derived from the contents, such as a
//! weight's 16-bit copy, is kept here and cannot go stale.

use std::ops::{Deref, RangeInclusive};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Tensor;
use crate::device::Buffer;
use crate::shape::Layout;
use crate::{DType, Device, Result};

pub(super) struct Storage {
    pub buffer: Buffer,
    pub dtype: DType,
    /// The least and greatest value of integers that came from the host.
    pub bounds: OnceLock<(i64, i64)>,
    /// Whether this is a parameter's, and so neither an activation nor cast anew at each use.
    is_weight: bool,
    /// A weight's values in the dtype that it was last cast to.
    copy: Mutex<Option<Tensor>>,
    /// How many [`Held`] refer to this.
    holds: AtomicUsize,
}

impl Storage {
    pub fn new(len: usize, dtype: DType, device: Device) -> Result<Self> {
        let buffer = device.pool()?.allocate(len * dtype.size())?;
        let (bounds, copy, holds) = Default::default();
        Ok(Self { buffer, dtype, bounds, is_weight: false, copy, holds })
    }

    pub fn len(&self) -> usize {
        self.buffer.bytes / self.dtype.size()
    }
}

impl Tensor {
    /// These values in `dtype`, outside the graph. Every view of a weight shares one copy.
    pub(crate) fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.detach());
        } else if !self.storage.is_weight {
            return self.copied(dtype);
        }
        let mut kept = self.storage.copy.lock();
        let copy = match kept.take().filter(|copy| copy.dtype() == dtype) {
            Some(copy) => copy,
            None => self.view(Layout::contiguous(&[self.storage.len()])).copied_as_weight(dtype)?,
        };
        Ok(kept.insert(copy).view(self.layout.clone()))
    }

    /// A contiguous copy, marked as a weight.
    pub(crate) fn copied_as_weight(&self, dtype: DType) -> Result<Self> {
        let mut copy = self.copied(dtype)?;
        Arc::get_mut(&mut copy.storage).expect("a fresh tensor").is_weight = true;
        Ok(copy)
    }

    /// Makes a contiguous tensor safe to write in place, by moving it to new storage if any other
    /// tensor shares its own. Returns the kept copy, if there is one: the caller writes that too.
    pub(crate) fn unshare(&mut self) -> Result<Option<Self>> {
        let Some(storage) = Arc::get_mut(&mut self.storage) else {
            *self = self.copied_as_weight(self.dtype())?;
            return Ok(None);
        };
        let kept = storage.copy.get_mut();
        kept.take_if(|copy| copy.dtype().size() != 2 || Arc::get_mut(&mut copy.storage).is_none());
        // Casts of the copy are not rewritten.
        kept.iter().for_each(|copy| *copy.storage.copy.lock() = None);
        Ok(kept.clone())
    }

    /// Whether a kernel may overwrite this tensor: nothing else refers to its storage. If so, all
    /// that was derived from the old contents is forgotten.
    pub(crate) fn claim(&mut self) -> bool {
        let Some(storage) = Arc::get_mut(&mut self.storage) else { return false };
        (storage.bounds, storage.copy, self.node) = Default::default();
        true
    }

    /// The first of these integers that is outside `range`, with its place. Bounds noted on the
    /// way to a GPU usually answer without a read-back.
    pub(crate) fn first_outside(&self, range: RangeInclusive<i64>) -> Result<Option<(usize, i64)>> {
        let inside = |(least, most): &(i64, i64)| range.contains(least) && range.contains(most);
        if self.storage.bounds.get().is_some_and(inside) {
            return Ok(None);
        }
        Ok(self.to_vec::<i64>()?.into_iter().enumerate().find(|(_, id)| !range.contains(id)))
    }
}

/// A tensor kept for a backward pass. While any is, its storage counts once as saved bytes.
pub(crate) struct Held(Tensor);

impl Held {
    pub fn new(tensor: &Tensor) -> Self {
        let Storage { buffer, is_weight, holds, .. } = &*tensor.storage;
        if !is_weight && holds.fetch_add(1, Ordering::Relaxed) == 0 {
            buffer.pool.count_saved(buffer.bytes as isize);
        }
        Self(tensor.detach())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let Storage { buffer, is_weight, holds, .. } = &*self.0.storage;
        if !is_weight && holds.fetch_sub(1, Ordering::Relaxed) == 1 {
            buffer.pool.count_saved(-(buffer.bytes as isize));
        }
    }
}

impl Deref for Held {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}
