//! Making tensors, and reading them back.

use ndarray::{ArrayBase, ArrayD, Data, Dimension};
use rand::Rng;

use super::{Tensor, map};
use crate::error::require;
use crate::{DType, Device, Element, Error, Result, random, shape};

fn bounds<T: Element + Into<i64>>(bytes: &[u8]) -> (i64, i64) {
    let values = bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>);
    values.map(T::into).fold((i64::MAX, i64::MIN), |(least, most), x| (least.min(x), most.max(x)))
}

impl Tensor {
    /// A tensor of `values`, in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize], device: Device) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), T::DTYPE, shape, device)
    }

    /// A copy of an `ndarray` array or view.
    pub fn from_ndarray<S: Data<Elem: Element>>(
        array: &ArrayBase<S, impl Dimension>,
        device: Device,
    ) -> Result<Self> {
        Self::from_slice(&array.iter().copied().collect::<Vec<_>>(), array.shape(), device)
    }

    /// A tensor with `value` everywhere.
    pub fn full(value: f64, shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        let tensor = Self::empty(shape, dtype, device)?;
        map::copy(value, &tensor).map(|()| tensor)
    }

    /// A tensor of zeros.
    pub fn zeros(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        Self::full(0.0, shape, dtype, device)
    }

    /// A tensor of ones.
    pub fn ones(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        Self::full(1.0, shape, dtype, device)
    }

    /// FP32 values from the standard normal distribution, drawn from the stream that
    /// [`seed`](crate::seed) starts. They are the same on every device.
    pub fn randn(shape: &[usize], device: Device) -> Result<Self> {
        let values = Self::empty(shape, DType::F32, Device::Cpu)?;
        let mut generator = random::generator();
        // SAFETY: the tensor is new, so nothing else refers to it.
        let slots = unsafe { values.host().slice_mut::<f32>(0, values.len()) };
        slots.fill_with(|| generator.sample(rand_distr::StandardNormal));
        values.moved(device)
    }

    /// The elements in row-major order, converted to `T` if they are of another type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let source = if T::DTYPE == DType::F64 { self.moved(Device::Cpu)? } else { self.detach() };
        let dense = source.dense(T::DTYPE)?;
        let mut values = vec![T::zeroed(); self.len()];
        dense.read(bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    /// A copy as an `ndarray` array, converted to `T` if the elements are of another type.
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        ArrayD::from_shape_vec(self.shape(), self.to_vec()?)
            .map_err(|error| Error::op("to_ndarray", error.to_string()))
    }

    /// The value of a tensor with one element.
    pub fn item(&self) -> Result<f64> {
        require!(self.len() == 1, "item", "expected one element, found {self:?}");
        Ok(self.to_vec()?[0])
    }

    /// A tensor of elements in the machine's byte order, which need no alignment.
    pub(crate) fn from_bytes(
        bytes: &[u8],
        dtype: DType,
        shape: &[usize],
        device: Device,
    ) -> Result<Self> {
        let len = bytes.len() / dtype.size();
        require!(shape::count(shape) == Some(len), "tensor", "{len} values do not fill {shape:?}");
        let tensor = Self::empty(shape, dtype, device)?;
        match device.gpu()? {
            _ if bytes.is_empty() => {}
            Some(gpu) => gpu.upload(tensor.address(), bytes)?,
            // SAFETY: the tensor is new, so nothing else refers to it.
            None => unsafe { tensor.host().slice_mut(0, bytes.len()) }.copy_from_slice(bytes),
        }
        match dtype {
            DType::I32 => _ = tensor.storage.bounds.set(bounds::<i32>(bytes)),
            DType::I64 => _ = tensor.storage.bounds.set(bounds::<i64>(bytes)),
            _ => {}
        }
        Ok(tensor)
    }

    /// Copies a contiguous tensor's bytes to the host.
    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        match self.device().gpu()? {
            _ if bytes.is_empty() => {}
            Some(gpu) => gpu.download(self.address(), bytes)?,
            None => bytes.copy_from_slice(self.host().slice(0, bytes.len())),
        }
        Ok(())
    }

    /// These values on `device`, outside the graph.
    pub(crate) fn moved(&self, device: Device) -> Result<Self> {
        if device == self.device() {
            return Ok(self.detach());
        }
        let dense = self.dense(self.dtype())?;
        let mut bytes = vec![0; self.len() * self.dtype().size()];
        dense.read(&mut bytes)?;
        Self::from_bytes(&bytes, self.dtype(), self.shape(), device)
    }
}
