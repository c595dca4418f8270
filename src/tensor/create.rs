//! Making tensors, and reading them back.

use std::ops::Range;

use ndarray::{ArrayBase, ArrayD, Data, Dimension};
use rand::Rng;

use super::bounds::Bounds;
use super::{Tensor, map, random};
use crate::base::error::require;
use crate::base::shape;
use crate::{DType, Device, Element, Error, Result};

impl Tensor {
    /// Makes a tensor of `values`, in row-major order.
    ///
    /// ```
    /// use halfstep::{DType, Device, Tensor};
    ///
    /// let ids = Tensor::from_slice(&[1i64, 2, 3, 4, 5, 6], &[2, 3], Device::Cpu)?;
    /// assert_eq!((ids.shape(), ids.dtype()), (&[2, 3][..], DType::I64));
    /// assert_eq!(ids.to_vec::<f32>()?[3], 4.0);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize], device: Device) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), T::DTYPE, shape, device)
    }

    /// Makes a tensor from a copy of an `ndarray` array or view.
    pub fn from_ndarray<S: Data<Elem: Element>>(
        array: &ArrayBase<S, impl Dimension>,
        device: Device,
    ) -> Result<Self> {
        Self::from_slice(&array.iter().copied().collect::<Vec<_>>(), array.shape(), device)
    }

    /// Makes a tensor with `value` everywhere, converted as by [`Tensor::to_dtype`].
    pub fn full(value: f64, shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        let tensor = Self::empty(shape, dtype, device)?;
        map::copy(dtype.nearest(value), &tensor).map(|()| tensor)
    }

    /// Makes a tensor of zeros.
    pub fn zeros(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        Self::full(0.0, shape, dtype, device)
    }

    /// Makes a tensor of ones.
    pub fn ones(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        Self::full(1.0, shape, dtype, device)
    }

    /// Makes the I64 values `start`, `start + 1`, … below `end`, as in `Tensor::arange(0..10, device)`.
    pub fn arange(mut range: Range<i64>, device: Device) -> Result<Self> {
        let len = usize::try_from(range.end.saturating_sub(range.start)).unwrap_or(0);
        Self::generate(&[len], device, || range.next().unwrap_or_default())
    }

    /// Makes `steps` evenly spaced FP32 values, of which the first is `start` and the last is `end`.
    ///
    /// ```
    /// # use halfstep::{Device, Tensor};
    /// assert_eq!(Tensor::linspace(-1.0, 1.0, 3, Device::Cpu)?.to_vec::<f32>()?, [-1.0, 0.0, 1.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn linspace(start: f64, end: f64, steps: usize, device: Device) -> Result<Self> {
        let is_finite = (start as f32).is_finite() && (end as f32).is_finite();
        require!(is_finite, "linspace", "the ends {start} and {end} must be finite in f32");
        let gaps = steps.saturating_sub(1).max(1) as f64;
        let shares = (0..steps).map(|i| i as f64 / gaps);
        let mut values = shares.map(|share| (start * (1.0 - share) + end * share) as f32);
        Self::generate(&[steps], device, || values.next().unwrap_or_default())
    }

    /// Makes zeros with this tensor's shape, dtype and device.
    pub fn zeros_like(&self) -> Result<Self> {
        Self::zeros(self.shape(), self.dtype(), self.device())
    }

    /// Makes ones with this tensor's shape, dtype and device.
    pub fn ones_like(&self) -> Result<Self> {
        Self::ones(self.shape(), self.dtype(), self.device())
    }

    /// Draws as [`Tensor::randn`] does, with the shape, dtype and device of this tensor of floats.
    pub fn randn_like(&self) -> Result<Self> {
        require!(self.dtype().is_float(), "randn_like", "expected floats, found {self:?}");
        Self::randn(self.shape(), self.device())?.cast(self.dtype())
    }

    /// Draws FP32 values from the standard normal distribution, using the stream that
    /// [`seed`](crate::seed) starts. They are the same on every device.
    pub fn randn(shape: &[usize], device: Device) -> Result<Self> {
        let mut generator = random::generator();
        Self::generate::<f32>(shape, device, || generator.sample(rand_distr::StandardNormal))
    }

    /// Draws FP32 values uniformly from [0, 1), using the same stream as [`Tensor::randn`].
    pub fn rand(shape: &[usize], device: Device) -> Result<Self> {
        let mut generator = random::generator();
        Self::generate::<f32>(shape, device, || generator.random())
    }

    /// Draws I64 values uniformly from `range`, using the same stream as [`Tensor::randn`].
    pub fn randint(range: Range<i64>, shape: &[usize], device: Device) -> Result<Self> {
        require!(!range.is_empty(), "randint", "the range {range:?} is empty");
        let mut generator = random::generator();
        Self::generate(shape, device, || generator.random_range(range.clone()))
    }

    fn generate<T: Element>(
        shape: &[usize],
        device: Device,
        next: impl FnMut() -> T,
    ) -> Result<Self> {
        let values = Self::empty(shape, T::DTYPE, Device::Cpu)?;
        if !values.is_meta() {
            // SAFETY: the tensor is new, so nothing else refers to it.
            unsafe { values.host().slice_mut(0, values.len()) }.fill_with(next);
        }
        values.moved(device)
    }

    /// Returns the elements in row-major order, converted to `T` if they are of another type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.require_unrecorded()?;
        let source = if T::DTYPE == DType::F64 { self.moved(Device::Cpu)? } else { self.detach() };
        let dense = source.dense(T::DTYPE)?;
        let mut values = vec![T::zeroed(); self.len()];
        dense.read(bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    /// Returns a copy as an `ndarray` array, converted to `T` if the elements are of another type.
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        ArrayD::from_shape_vec(self.shape(), self.to_vec()?)
            .map_err(|error| Error::op("to_ndarray", error.to_string()))
    }

    /// Returns the value of a tensor with one element. On a GPU, this waits for the queued work.
    pub fn item(&self) -> Result<f64> {
        require!(self.len() == 1, "item", "expected one element, found {self:?}");
        Ok(self.to_vec()?[0])
    }

    /// Makes a tensor of elements in the machine's byte order, which need no alignment.
    pub(crate) fn from_bytes(
        bytes: &[u8],
        dtype: DType,
        shape: &[usize],
        device: Device,
    ) -> Result<Self> {
        let len = bytes.len() / dtype.size();
        require!(shape::count(shape) == Some(len), "tensor", "{len} values do not fill {shape:?}");
        let tensor = Self::allocate(shape, dtype, device)?;
        match device.gpu()? {
            _ if bytes.is_empty() || tensor.is_meta() => {}
            Some(gpu) => gpu.upload(tensor.address(), bytes)?,
            // SAFETY: the tensor is new, so nothing else refers to it.
            None => unsafe { tensor.host().slice_mut(0, bytes.len()) }.copy_from_slice(bytes),
        }
        *tensor.storage.bounds.lock() = Bounds::of(bytes, dtype);
        Ok(tensor)
    }

    /// Copies a contiguous tensor's bytes to the host.
    pub(super) fn read(&self, bytes: &mut [u8]) -> Result<()> {
        self.require_same_run()?;
        match self.device().gpu()? {
            _ if bytes.is_empty() || self.is_meta() => {}
            Some(gpu) => gpu.download(self.address(), bytes)?,
            None => bytes.copy_from_slice(self.host().slice(0, bytes.len())),
        }
        Ok(())
    }

    /// Returns these values on `device`, outside the graph.
    pub(crate) fn moved(&self, device: Device) -> Result<Self> {
        if device == self.device() {
            return Ok(self.detach());
        } else if self.is_meta() {
            self.require_same_run()?;
            return Self::allocate(self.shape(), self.dtype(), device);
        }
        Self::from_bytes(&self.to_bytes()?, self.dtype(), self.shape(), device)
    }

    /// Returns a checksum by which ranks compare their copies of this tensor. It is 0 for a sharded
    /// tensor, of which there is only one, and in a dry run.
    pub(crate) fn checksum(&self) -> Result<u32> {
        if self.is_sharded() || self.is_meta() {
            return Ok(0);
        }
        Ok(crc32c::crc32c(&self.to_bytes()?))
    }

    /// Returns the elements in row-major order, in the machine's byte order.
    pub(crate) fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len() * self.dtype().size()];
        self.to_contiguous()?.read(&mut bytes).map(|()| bytes)
    }
}
