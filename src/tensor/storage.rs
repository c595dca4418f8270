//! The memory behind tensors.
//!
//! Storage is written once, by the kernel that makes it. The exceptions, such as an optimizer,
//! write storage that they alone refer to. So whatever is derived from the contents, such as a
//! weight's 16-bit copy, is kept here and cannot go stale.

use std::any::Any;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::bounds::Bounds;
use super::sharded::Source;
use super::{Context, Tensor, map, observer};
use crate::base::error::require;
use crate::base::shape::Layout;
use crate::device::{Buffer, Memory, is_dry};
use crate::{DType, Result};

/// What a storage holds, if it does not hold an activation. The pool counts bytes by role.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// The value of the parameter with this id. Its cast to 16 bits is cached.
    Weight(u64),
    /// The value of the FP32 parameter with this id, which a recipe stores in 16 bits.
    Narrowed(u64),
    Gradient,
    Optimizer,
}

impl Role {
    fn counter(self) -> fn(&mut Memory) -> &mut usize {
        match self {
            Self::Weight(_) | Self::Narrowed(_) => |memory| &mut memory.weights,
            Self::Gradient => |memory| &mut memory.gradients,
            Self::Optimizer => |memory| &mut memory.optimizer,
        }
    }
}

pub(super) struct Storage {
    pub buffer: Buffer,
    pub dtype: DType,
    pub bounds: Mutex<Option<Bounds>>,
    role: OnceLock<Role>,
    /// The values in another dtype: a weight's last cast, or what a kernel wrote beside a gradient.
    copy: Mutex<Option<Tensor>>,
    /// The partial sums that [`Tensor::keep_column_sums`] was given.
    column_sums: OnceLock<Tensor>,
    /// What [`Tensor::keep_codes`] was given.
    codes: Mutex<Option<Box<dyn Any + Send>>>,
    /// The number of [`SavedTensor`]s that refer to this storage.
    holds: AtomicUsize,
    /// What makes the contents of a sharded tensor, or makes those of a gathered one again.
    source: OnceLock<Arc<dyn Source>>,
}

impl Storage {
    pub fn new(buffer: Buffer, dtype: DType) -> Self {
        Self {
            buffer,
            dtype,
            bounds: None.into(),
            role: OnceLock::new(),
            copy: None.into(),
            column_sums: OnceLock::new(),
            codes: None.into(),
            holds: 0.into(),
            source: OnceLock::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.buffer.bytes / self.dtype.size()
    }

    fn count(&self, kind: fn(&mut Memory) -> &mut usize, sign: isize) {
        self.buffer.pool.count(kind, sign * self.buffer.bytes as isize);
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.role.get().inspect(|role| self.count(role.counter(), -1));
    }
}

impl Tensor {
    /// Gives this tensor's storage a role, unless it has one.
    pub(crate) fn with_role(self, role: Role) -> Self {
        if self.storage.role.set(role).is_ok() {
            self.storage.count(role.counter(), 1);
        }
        self
    }

    /// Makes a [sharded](super::sharded) tensor on this tensor's device.
    pub(crate) fn absent(&self, layout: Layout, dtype: DType, source: Arc<dyn Source>) -> Self {
        let storage = Arc::new(Storage::new(self.storage.buffer.absent(), dtype));
        let tensor = Self { storage, layout, node: None, module: self.module };
        tensor.set_source(source);
        tensor
    }

    pub(super) fn source(&self) -> Option<&Arc<dyn Source>> {
        self.storage.source.get()
    }

    /// Gives this tensor's storage a source, unless it has one.
    pub(super) fn set_source(&self, source: Arc<dyn Source>) {
        _ = self.storage.source.set(source);
    }

    /// Whether this tensor belongs to a dry run and so has no memory, like PyTorch's meta tensors.
    pub(crate) fn is_meta(&self) -> bool {
        self.storage.buffer.pool.is_dry
    }

    /// Fails if a real tensor is used in a dry run, or a dry run's tensor outside it.
    pub(crate) fn require_same_run(&self) -> Result<()> {
        require!(
            self.is_meta() == is_dry(),
            "memory",
            "a dry run must make all the tensors that it uses, and they are of no use outside it"
        );
        Ok(())
    }

    /// The id of the parameter whose value, or whose 16-bit copy, this is a view of.
    pub(crate) fn owner(&self) -> Option<u64> {
        match self.role()? {
            Role::Weight(id) | Role::Narrowed(id) => Some(id),
            _ => None,
        }
    }

    pub(crate) fn role(&self) -> Option<Role> {
        self.storage.role.get().copied()
    }

    /// The dtype that this tensor stands for, which its gradient has. For a [`Role::Narrowed`] weight
    /// that is FP32.
    pub(crate) fn nominal_dtype(&self) -> DType {
        if let Some(Role::Narrowed(_)) = self.role() { DType::F32 } else { self.dtype() }
    }

    /// Converts these values to `dtype`, outside the graph. Every view of a weight shares one copy.
    pub(crate) fn cast(&self, dtype: DType) -> Result<Self> {
        let id = match self.owner() {
            _ if dtype == self.dtype() => return Ok(self.detach()),
            _ if self.is_sharded() => return self.gathered_as(dtype),
            None => return self.kept_copy(dtype).map_or_else(|| map::converted(self, dtype), Ok),
            Some(id) => id,
        };
        let mut kept = self.storage.copy.lock();
        let copy = match kept.take().filter(|copy| copy.dtype() == dtype) {
            Some(copy) => {
                observer::notify(|observer| observer.on_cached_cast(self, &copy));
                copy
            }
            None => {
                let whole = self.whole();
                let again = move |whole: &Self| whole.cast(dtype);
                whole.copied(dtype)?.with_role(Role::Weight(id)).derived_from(&whole, || again)
            }
        };
        Ok(kept.insert(copy).view(self.layout.clone()))
    }

    /// Keeps `copy`, which a kernel filled with this tensor's values in another dtype, so that a
    /// later [`Tensor::cast`] needs no launch. Both tensors must be contiguous and fill their storage.
    pub(crate) fn keep_copy(&self, copy: &Self) {
        *self.storage.copy.lock() = Some(copy.detach());
    }

    fn kept_copy(&self, dtype: DType) -> Option<Self> {
        // The watcher's second run of an op must get a new copy, which it makes in FP32.
        if Context::read(|context| context.widen_outputs) {
            return None;
        }
        let kept = self.storage.copy.lock();
        let usable = |copy: &&Self| copy.dtype() == dtype && self.layout.is_contiguous();
        Some(kept.as_ref().filter(usable)?.view(self.layout.clone()))
    }

    /// Keeps `parts`, an FP32 tensor of `[parts, width]` whose rows add up to the sum of this
    /// tensor's rows. A kernel that writes a gradient can thus spare a bias a pass over it.
    pub(crate) fn keep_column_sums(&self, parts: &Self) {
        _ = self.storage.column_sums.set(parts.detach());
    }

    /// Returns the partial sums that were [kept](Tensor::keep_column_sums), if this view still has all those rows.
    pub(crate) fn column_sums(&self) -> Option<Self> {
        let parts = self.storage.column_sums.get()?;
        let is_whole = self.layout.is_contiguous() && self.len() == self.storage.len();
        (is_whole && self.shape().last() == parts.shape().last()).then(|| parts.clone())
    }

    /// Keeps these values in FP8, or what a kernel has measured for that, until they are taken or the
    /// storage is written. Only the FP8 matmul knows their type.
    pub(crate) fn keep_codes(&self, codes: Box<dyn Any + Send>) {
        *self.storage.codes.lock() = Some(codes);
    }

    pub(crate) fn take_codes(&self) -> Option<Box<dyn Any + Send>> {
        self.storage.codes.lock().take()
    }

    /// The address and the dtype of a weight's cached copy.
    pub(super) fn copy_placement(&self) -> Option<(u64, DType)> {
        self.storage.copy.lock().as_ref().map(|copy| (copy.address(), copy.dtype()))
    }

    /// Makes a weight safe to write in place, by moving it to new storage if any other
    /// tensor shares its own. Returns the kept copy, if there is one: the caller writes that too.
    pub(crate) fn unshare(&mut self) -> Result<Option<Self>> {
        let Some(storage) = Arc::get_mut(&mut self.storage) else {
            let role = self.role().expect("a weight");
            *self = self.copied(self.dtype())?.with_role(role);
            return Ok(None);
        };
        storage.codes = None.into();
        let kept = storage.copy.get_mut();
        kept.take_if(|copy| {
            !copy.dtype().has_16_bits() || Arc::get_mut(&mut copy.storage).is_none()
        });
        // The caller will not rewrite casts of the copy, so they are dropped.
        kept.iter().for_each(|copy| *copy.storage.copy.lock() = None);
        Ok(kept.clone())
    }

    /// Whether a kernel may overwrite this tensor: nothing else refers to its storage. If so, all
    /// that was derived from the old contents is forgotten.
    pub(crate) fn claim(&mut self) -> bool {
        let storage = Arc::get_mut(&mut self.storage).filter(|x| x.source.get().is_none());
        let Some(storage) = storage else { return false };
        storage.bounds = None.into();
        storage.copy = None.into();
        storage.codes = None.into();
        storage.column_sums.take();
        self.node = None;
        true
    }

    /// Returns these values contiguous, in storage that a kernel may overwrite.
    pub(crate) fn into_owned(mut self) -> Result<Self> {
        let usable = self.layout.is_contiguous() && self.owner().is_none() && self.claim();
        if usable { Ok(self) } else { self.copied(self.dtype()) }
    }
}

/// A tensor kept for a backward pass. A storage counts once as saved bytes, however many
/// of these refer to it.
pub(crate) struct SavedTensor(Tensor);

impl SavedTensor {
    pub fn new(tensor: &Tensor) -> Self {
        if tensor.owner().is_none() && tensor.storage.holds.fetch_add(1, Ordering::Relaxed) == 0 {
            tensor.storage.count(|memory| &mut memory.saved, 1);
        }
        Self(tensor.detach())
    }
}

impl Drop for SavedTensor {
    fn drop(&mut self) {
        if self.owner().is_none() && self.storage.holds.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.storage.count(|memory| &mut memory.saved, -1);
        }
    }
}

impl Deref for SavedTensor {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}
