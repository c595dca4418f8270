//! Weights and buffers: the only values that change.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::{Node, Reading, recompute};
use crate::base::error::require;
use crate::base::shape::Layout;
use crate::tensor::map::{self, Function, function};
use crate::tensor::weight::{Sharding, Weight};
use crate::tensor::{Context, Role, observer};
use crate::{DType, Device, Result, Tensor, ranks};

/// A trainable tensor. Clones are the same parameter, which is how weights are tied.
/// [`deep_copy`](crate::nn::Module::deep_copy) makes an independent one.
///
/// An update never changes a tensor that [`Parameter::value`] gave out earlier.
///
/// ```
/// use halfstep::{Device, Parameter, Tensor};
///
/// let weight = Parameter::new(&Tensor::from_slice(&[3.0f32], &[1], Device::Cpu)?)?;
/// let loss = weight.value().pow(2)?.sum(..)?;
/// assert_eq!(loss.gradients(&[&weight.value()])?[0].item()?, 6.0);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub struct Parameter {
    pub(crate) leaf: Arc<Node>,
    current: Arc<Mutex<Weight>>,
}

impl Parameter {
    /// Makes a parameter that starts with a copy of `value`.
    pub fn new(value: &Tensor) -> Result<Self> {
        let shards = value.shard().is_some() || Context::read(|context| context.shards_weights);
        Self::copy_of(value, shards)
    }

    fn copy_of(value: &Tensor, shards: bool) -> Result<Self> {
        require!(value.dtype().is_float(), "parameter", "expected floats, found {value:?}");
        Ok(Self::owning(value.copy_to(value.dtype(), value.device(), shards)?, false))
    }

    /// Makes a parameter from a contiguous tensor that nothing else refers to, without a copy.
    /// `is_narrowed` says that the tensor has 16 bits and stands for an FP32 parameter. A sharded
    /// tensor makes a sharded parameter.
    pub(crate) fn owning(value: Tensor, is_narrowed: bool) -> Self {
        let leaf = Node::leaf();
        let role = if is_narrowed { Role::Narrowed } else { Role::Weight };
        let sharding = value.is_sharded().then(|| new_sharding(&value, 0));
        let weight = Weight {
            tensor: value.local().with_role(role(leaf.id)),
            sharding,
            version: 0,
            frozen: false,
            optimizers: Vec::new(),
            is_unlisted: false,
        };
        Self { leaf, current: Arc::new(weight.into()) }
    }

    /// Returns the present value, through which gradients flow to this parameter. Call it in each
    /// forward pass: an optimizer refuses a loss that was computed from an older value.
    pub fn value(&self) -> Tensor {
        if let Some(target) = self.target() {
            return target.own_value();
        }
        self.note_undirected_read();
        self.own_value()
    }

    fn own_value(&self) -> Tensor {
        let current = self.current.lock();
        recompute::must_repeat(current.version);
        let mut value = self.read(&current);
        value.node = (!current.frozen && !Context::read(|context| context.gradcheck))
            .then(|| self.new_leaf(current.version));
        value
    }

    /// Makes a leaf of this parameter that remembers how its value was read.
    fn new_leaf(&self, version: u64) -> Arc<Node> {
        Context::read(|context| {
            let weight = Arc::downgrade(&self.current);
            let mut leaf = Node::new(context);
            leaf.id = self.id();
            leaf.module = self.leaf.module;
            leaf.reading = Some(Reading { weight, version, is_in_closure: context.in_closure });
            Arc::new(leaf)
        })
    }

    /// Notes that this parameter is in the optimizer that owns `token`.
    pub(crate) fn join_optimizer(&self, token: &Arc<()>) {
        let optimizers = &mut self.current.lock().optimizers;
        optimizers.retain(|optimizer| optimizer.strong_count() > 0);
        optimizers.push(Arc::downgrade(token));
    }

    /// Notes that a module holds this parameter without listing it.
    pub(crate) fn mark_unlisted(&self) {
        self.current.lock().is_unlisted = true;
    }

    fn read(&self, current: &Weight) -> Tensor {
        observer::notify(|observer| observer.on_weight(&self.current, current, false));
        let context = Context::current();
        let tensor = &current.tensor;
        let dtype = match context.autocast {
            Some(precision) if precision.dtype() == tensor.dtype() => tensor.dtype(),
            _ => tensor.nominal_dtype(),
        };
        if let Some(value) = ranks::sharded_value(&self.current, current, dtype) {
            return value;
        }
        let value = match context.gradcheck {
            true => tensor.moved(Device::Cpu).and_then(|x| x.copied(DType::F64)),
            false => tensor.cast(dtype),
        };
        // If there is no memory for the cast, the stored value is returned, and the next op fails on
        // the mix of dtypes.
        value.unwrap_or_else(|_| tensor.detach())
    }

    /// Returns the value in the dtype in which it is stored, outside the graph.
    pub(crate) fn stored(&self) -> Tensor {
        let target = self.target();
        let cell = &target.as_ref().unwrap_or(self).current;
        let current = cell.lock();
        let sharded = ranks::sharded_value(cell, &current, current.tensor.dtype());
        sharded.unwrap_or_else(|| current.tensor.detach())
    }

    /// Returns what this rank holds of the stored value, which is its shard or else all of it.
    pub(crate) fn local(&self) -> Tensor {
        self.target().as_ref().unwrap_or(self).current.lock().tensor.detach()
    }

    /// Whether this parameter is [split among the ranks](crate::nn::shard_weights).
    pub fn is_sharded(&self) -> bool {
        self.bucket_len().is_some()
    }

    /// The number of elements of this parameter's model that travel together, if it is sharded.
    pub(crate) fn bucket_len(&self) -> Option<usize> {
        let target = self.target();
        let current = target.as_ref().unwrap_or(self).current.lock();
        current.sharding.as_ref().map(|sharding| sharding.bucket_len)
    }

    /// Splits this parameter among the ranks, unless that has been done, and sets the size of its
    /// buckets. An empty parameter stays as it is.
    pub(crate) fn shard(&self, bucket_len: usize) -> Result<()> {
        let mut value = self.stored();
        if !value.is_sharded() {
            value = value.copy_to(value.dtype(), value.device(), true)?;
        }
        let sharding = value.is_sharded().then(|| new_sharding(&value, bucket_len));
        self.clone().write().sharding = sharding;
        self.replace(value.local());
        Ok(())
    }

    /// Stores an FP32 parameter in `dtype` from now on. It still reads as FP32, except under an
    /// autocast to `dtype`.
    pub(crate) fn store_as(&self, dtype: DType) -> Result<()> {
        let now = self.local();
        if now.dtype() != dtype && now.nominal_dtype() == DType::F32 {
            let role = if dtype == DType::F32 { Role::Weight } else { Role::Narrowed };
            self.write().tensor = now.copied(dtype)?.with_role(role(self.id()));
        }
        Ok(())
    }

    /// Replaces the value with one of the same shape, converted to this parameter's dtype and device.
    ///
    /// All ranks must set a [sharded](crate::nn::shard_weights) parameter together. It takes rank 0's
    /// `value`, unless that is the value of another sharded parameter.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        if let Some(target) = self.target() {
            return target.set(value);
        }
        let old = self.stored();
        old.require_same_run()?;
        require!(
            value.shape() == old.shape(),
            "set",
            "{value:?} does not fit the parameter {old:?}"
        );
        self.replace(value.copy_to(old.dtype(), old.device(), old.is_sharded())?.local());
        Ok(())
    }

    /// Whether gradients stop short of this parameter.
    pub fn is_frozen(&self) -> bool {
        self.target().as_ref().unwrap_or(self).current.lock().frozen
    }

    /// Freezes or thaws this parameter for later forward passes. A frozen one gets no gradient, so
    /// no optimizer moves it, decays it or keeps moments for it.
    pub fn set_frozen(&self, frozen: bool) {
        if let Some(target) = self.target() {
            return target.set_frozen(frozen);
        }
        let mut current = self.current.lock();
        // A dry run changes no real model.
        if current.tensor.require_same_run().is_ok() {
            current.frozen = frozen;
        }
    }

    /// Locks the value in order to change it.
    pub(crate) fn write(&self) -> MutexGuard<'_, Weight> {
        let mut current = self.current.lock();
        current.version += 1;
        observer::notify(|observer| observer.on_weight(&self.current, &current, true));
        current
    }

    /// Clones of a parameter have the same id, and no other parameter has it.
    pub(crate) fn id(&self) -> u64 {
        self.target().as_ref().unwrap_or(self).leaf.id
    }

    /// Returns a clone of this very parameter, even if it is redirected.
    pub(super) fn handle(&self) -> Self {
        Self { leaf: self.leaf.clone(), current: self.current.clone() }
    }
}

/// Describes a new sharded parameter with this `value`. All ranks make those in the same order.
fn new_sharding(value: &Tensor, bucket_len: usize) -> Arc<Sharding> {
    thread_local!(static COUNT: Cell<u64> = const { Cell::new(0) });
    let number = COUNT.replace(COUNT.get() + 1);
    Arc::new(Sharding { layout: Layout::contiguous(value.shape()), number, bucket_len })
}

impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Parameter({:?})", self.stored())
    }
}

static IF_FINITE: Function<2> =
    function!("if_finite", |new, old| if new.is_finite() { new } else { old });

/// State that a module keeps and saves but does not learn, such as a running mean. Clones are the
/// same buffer.
///
/// ```
/// use halfstep::{Buffer, DType, Device, Tensor};
///
/// let count = Buffer::new(&Tensor::zeros(&[], DType::F32, Device::Cpu)?)?;
/// count.update(|old| old + 1.0)?;
/// assert_eq!(count.value().item()?, 1.0);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Buffer(pub(crate) Parameter);

impl Buffer {
    /// Makes a buffer that starts with a copy of `value`, which holds floats.
    pub fn new(value: &Tensor) -> Result<Self> {
        Parameter::copy_of(value, false).map(Self::of)
    }

    pub(crate) fn of(parameter: Parameter) -> Self {
        parameter.set_frozen(true);
        Self(parameter)
    }

    /// Returns the present value.
    pub fn value(&self) -> Tensor {
        let target = self.0.target();
        let own = target.as_ref().unwrap_or(&self.0);
        let now = own.read(&own.current.lock());
        recompute::as_first_read(now)
    }

    /// Replaces the value, as [`Parameter::set`] does.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        self.0.set(value)
    }

    /// Replaces the value with what `next` makes of it, from inside a forward pass. A pass that
    /// [`recompute`](crate::recompute) repeats does not do so again, and an element that would not
    /// be finite stays as it was, so a batch that overflows spoils nothing.
    pub fn update(&self, next: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
        if Context::read(|context| context.replaying || context.gradcheck) {
            return Ok(());
        } else if let Some(target) = self.0.target() {
            return Self(target).update(next);
        }
        let old = self.0.current.lock().tensor.clone();
        let new = recompute::unrepeated(|| Context::internal().enter(|| next(&old)))?;
        require!(new.shape() == old.shape(), "update", "{new:?} does not fit the buffer {old:?}");
        let kept =
            IF_FINITE.to(old.dtype(), [&new.cast(old.dtype())?.moved(old.device())?, &old])?;
        drop((old, new));
        // The value is written in place, so that a CUDA graph finds it at the same address.
        let value = &mut self.0.write().tensor;
        value.unshare()?.iter().chain([&*value]).try_for_each(|to| map::copy(&kept, to))
    }
}
