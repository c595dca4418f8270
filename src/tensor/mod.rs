//! Tensors, which are views of storage, with the context in which ops run and the path by which
//! kernels are launched. The elementwise, reduction and rounding kernels are here too, because
//! autograd itself needs them.

mod array;
mod bounds;
pub(crate) mod capture;
pub(crate) mod context;
mod create;
pub(crate) mod host;
pub(crate) mod kept;
pub(crate) mod kernel_choice;
pub(crate) mod launch;
pub(crate) mod map;
pub(crate) mod observer;
pub(crate) mod paths;
pub(crate) mod pinned;
pub(crate) mod random;
pub(crate) mod record;
pub(crate) mod reduce;
pub(crate) mod round;
pub(crate) mod sharded;
mod storage;
mod transpose;
pub(crate) mod tune;
pub(crate) mod weight;

use std::fmt;
use std::sync::Arc;

pub(crate) use array::Array;
pub(crate) use context::Context;
use storage::Storage;
pub(crate) use storage::{Role, SavedTensor};

use crate::autograd::Node;
use crate::base::error::require;
use crate::base::shape::{self, Dims, Layout};
use crate::{DType, Device, Error, Result};

/// An n-dimensional array on a device.
///
/// A tensor is a value: no op changes one in place, so a clone or a view shares memory safely and
/// costs next to nothing. Weights that change are [`Parameter`](crate::Parameter)s.
///
/// ```
/// use halfstep::{Device, Tensor};
///
/// let x = Tensor::from_slice(&[1.0f32, 2.0, 3.0], &[3], Device::Cpu)?.tracked()?;
/// let loss = (&x * &x)?.sum(..)?;
/// assert_eq!(loss.item()?, 14.0);
/// assert_eq!(loss.gradients(&[&x])?[0].to_vec::<f32>()?, [2.0, 4.0, 6.0]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    storage: Arc<Storage>,
    pub(crate) layout: Layout,
    /// The op that made this tensor, if gradients flow through it.
    pub(crate) node: Option<Arc<Node>>,
    /// The module of the op that made this tensor. See [`Context::for_op`].
    pub(crate) module: Option<u64>,
}

/// The alignment in bytes that a GPU's widest loads need.
const VECTOR_BYTES: usize = 16;
/// The size in bytes of a line of a GPU's caches.
const LINE_BYTES: usize = 128;

impl Tensor {
    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// Returns the shape as an array, for a tensor that must have `N` axes.
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        let wrong = |_| Error::op("dims", format!("expected {N} axes, found {self:?}"));
        self.shape().try_into().map_err(wrong)
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether an axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.storage.dtype
    }

    /// Where the elements live.
    pub fn device(&self) -> Device {
        self.storage.buffer.pool.device
    }

    pub(crate) fn is_cuda(&self) -> bool {
        self.device() != Device::Cpu
    }

    /// Returns the same values cut off from the graph, so that no gradient flows through them.
    pub fn detach(&self) -> Self {
        self.view(self.layout.clone())
    }

    /// Fails if code that bypasses the graph is about to read this tensor while a backward pass is
    /// recorded, since a second derivative would silently leave out that part.
    pub(crate) fn require_unrecorded(&self) -> Result<()> {
        let op = Context::read(|context| context.differentiating.filter(|_| !context.inside_op));
        let Some(op) = op.filter(|_| self.node.is_some()) else { return Ok(()) };
        let reason = "its backward pass reads a tensor's elements itself, so it has no second \
                      derivative; implement differentiable_backward with tensor ops";
        Err(Error::op(op, reason))
    }

    pub(crate) fn without_module(self) -> Self {
        Self { module: None, ..self }
    }

    /// The distance in elements between neighbours along each axis.
    pub(crate) fn strides(&self) -> &[usize] {
        &self.layout.strides
    }

    /// The address of the first element, in the device's memory.
    pub(crate) fn address(&self) -> u64 {
        self.storage.buffer.address + (self.layout.offset * self.dtype().size()) as u64
    }

    /// Makes another view of the same storage, outside the graph.
    pub(crate) fn view(&self, layout: Layout) -> Self {
        Self { storage: self.storage.clone(), layout, node: None, module: self.module }
    }

    /// Returns all of the storage that this is a view of.
    pub(crate) fn whole(&self) -> Self {
        self.view(Layout::contiguous(&[self.storage.len()]))
    }

    /// Makes a tensor with arbitrary contents, for a [kernel](crate::custom::CudaCode::launch) to fill.
    pub fn empty(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        let widened = dtype.has_16_bits() && Context::read(|context| context.widen_outputs);
        Self::allocate(shape, if widened { DType::F32 } else { dtype }, device)
    }

    pub(crate) fn allocate(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        let too_large = || Error::op("tensor", format!("the shape {shape:?} is too large"));
        let len = shape::count(shape).ok_or_else(too_large)?;
        let supported = dtype != DType::F64 || device == Device::Cpu;
        require!(supported, "tensor", "f64 exists on the CPU only, not on {device}");
        let storage = Arc::new(Storage::new(device.pool()?.allocate(len * dtype.size())?, dtype));
        Ok(Self { storage, layout: Layout::contiguous(shape), node: None, module: None })
    }

    /// Makes an [empty](Tensor::empty) tensor on this tensor's device.
    pub(crate) fn new_empty(&self, shape: &[usize], dtype: DType) -> Result<Self> {
        Self::empty(shape, dtype, self.device())
    }

    /// Makes empty images on this tensor's device, with their channels last in memory.
    pub(crate) fn new_channels_last(&self, shape: &[usize], dtype: DType) -> Result<Self> {
        Ok(self.new_empty(shape, dtype)?.view(Layout::channels_last(shape)))
    }

    /// Whether this has the layout that a GPU's convolutions read and write. Elementwise functions
    /// and reductions follow it, so that their accesses coalesce and the next convolution needs no copy.
    pub(crate) fn is_channels_last(&self) -> bool {
        self.is_cuda() && self.layout.has_channels_last()
    }

    pub(crate) fn empty_like(&self, dtype: DType) -> Result<Self> {
        self.new_empty(self.shape(), dtype)
    }

    /// Makes an empty tensor in which, on a GPU, each row of the last axis starts on a 16-byte boundary.
    /// Long rows that need padding, and rows as long as a vocabulary, start on a cache line.
    pub(crate) fn empty_aligned(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        let last = shape.len() - 1;
        let mut padded = Dims::from_slice(shape);
        if device != Device::Cpu {
            let vector = VECTOR_BYTES / dtype.size();
            let line = LINE_BYTES / dtype.size();
            // Other rows stay contiguous where they can, which spares the next op a copy.
            let least_lines = if shape[last].is_multiple_of(vector) { 256 } else { 16 };
            let is_long = shape[last] >= least_lines * line;
            padded[last] = shape[last].next_multiple_of(if is_long { line } else { vector });
        }
        let whole = Self::empty(&padded, dtype, device)?;
        Ok(whole.view(whole.layout.narrow(last, 0, shape[last])))
    }

    /// Returns these values with rows laid out as in [`Tensor::empty_aligned`]. It copies only if it must.
    pub(crate) fn aligned(&self) -> Result<Self> {
        let last = self.rank() - 1;
        let mut view = self.detach();
        for axis in (0..last).filter(|&axis| self.shape()[axis] == 1) {
            view.layout.strides[axis] = 0;
        }
        let whole = |n: &usize| (n * self.dtype().size()).is_multiple_of(VECTOR_BYTES);
        let on_boundaries = whole(&view.layout.offset) && view.strides()[..last].iter().all(whole);
        if view.strides()[last] == 1 && (on_boundaries || !self.is_cuda()) {
            return Ok(view);
        }
        let copy = Self::empty_aligned(self.shape(), self.dtype(), self.device())?;
        map::copy(self, &copy).map(|()| copy.derived_from(self, || Self::aligned))
    }

    /// Makes a contiguous copy in `dtype`, outside the graph.
    pub(crate) fn copied(&self, dtype: DType) -> Result<Self> {
        if self.rank() == 4
            && self.is_channels_last()
            && self.dtype().is_float()
            && dtype.is_float()
        {
            return self.dense_by_tiles(2, 1, dtype);
        }
        let copy = self.empty_like(dtype)?;
        map::copy(self, &copy).map(|()| copy)
    }

    /// Converts 16-bit values to FP32 and keeps their strides, so that kernels treat both alike.
    pub(crate) fn widened(&self) -> Result<Self> {
        if !self.dtype().has_16_bits() {
            return Ok(self.detach());
        } else if self.is_empty() {
            return self.cast(DType::F32);
        }
        let layout = Layout { offset: 0, ..self.layout.clone() };
        let mut distinct = layout.clone();
        let mut span = 1;
        for (size, &stride) in distinct.shape.iter_mut().zip(self.strides()) {
            *size = if stride == 0 { 1 } else { *size };
            span += (*size - 1) * stride;
        }
        let wide = self.new_empty(&[span.next_multiple_of(VECTOR_BYTES)], DType::F32)?;
        let from = self.view(Layout { offset: self.layout.offset, ..distinct.clone() });
        map::copy(&from, &wide.view(distinct)).map(|()| wide.view(layout))
    }

    /// Views of one storage have the same id, and no other live tensor has it.
    pub(crate) fn storage_id(&self) -> usize {
        Arc::as_ptr(&self.storage).addr()
    }

    pub(crate) fn shares_storage(&self, other: &Self) -> bool {
        self.storage_id() == other.storage_id()
    }

    /// Returns these values contiguous and in `dtype`, outside the graph. It copies only if it must.
    pub(crate) fn dense(&self, dtype: DType) -> Result<Self> {
        if self.dtype() == dtype && self.layout.is_contiguous() {
            return self.gathered()?.reshaped(self.shape());
        }
        let copy = self.copied(dtype)?;
        if dtype == self.dtype() {
            copy.inherit_bounds(self);
        }
        Ok(copy)
    }

    /// Returns these values [dense](Tensor::dense) in their own dtype.
    pub(crate) fn to_contiguous(&self) -> Result<Self> {
        self.dense(self.dtype())
    }

    /// Returns these values in another shape, outside the graph. It copies only if it must.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        match self.layout.reshape(shape) {
            Some(layout) => Ok(self.view(layout)),
            None => Ok(self.to_contiguous()?.view(Layout::contiguous(shape))),
        }
    }
}

/// Applies `function` to each of `items`, and stops at the first error.
pub(crate) fn each<T, U: Clone, const N: usize>(
    items: &[T; N],
    function: impl Fn(&T) -> Result<U>,
) -> Result<[U; N]> {
    let results = items.iter().map(function).collect::<Result<smallvec::SmallVec<[_; 8]>>>()?;
    Ok(std::array::from_fn(|i| results[i].clone()))
}

/// Shows the dtype, shape and device, as error messages give them: `f32[2, 3] on cpu`. For the value
/// of a parameter that its model has listed or loaded, the parameter's path follows in brackets.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?} on {}", self.dtype(), self.shape(), self.device())?;
        self.path().map_or(Ok(()), |path| write!(f, " ({path})"))
    }
}

/// Shows the elements, with the middle of long axes left out, and then the dtype, shape and device.
/// Floats show four decimal places unless the format gives a precision.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places = f.precision().unwrap_or(4);
        let elements = if self.dtype().is_float() {
            self.to_ndarray::<f64>().map(|x| {
                // Fixed places would hide a tiny tensor, and bury a huge one in digits.
                let largest =
                    x.iter().filter(|x| x.is_finite()).fold(0f64, |most, x| most.max(x.abs()));
                if largest == 0.0 || (1e-3..1e8).contains(&largest) {
                    format!("{x:.places$}")
                } else {
                    format!("{x:.places$e}")
                }
            })
        } else {
            self.to_ndarray::<i64>().map(|x| x.to_string())
        };
        let elements = elements.unwrap_or_else(|error| format!("<{error}>"));
        write!(f, "{elements}{}{self:?}", if self.rank() > 1 { '\n' } else { ' ' })
    }
}
