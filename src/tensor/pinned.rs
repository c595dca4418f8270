//! A GPU's tensors in pinned host memory, and on their way there or back.

use std::sync::Arc;

use super::Tensor;
use super::bounds::Bounds;
use crate::device::{Event, Pinned};
use crate::{DType, Device, Error, Result};

/// The values of a contiguous tensor, in pinned host memory.
pub(crate) struct PinnedTensor {
    host: Pinned,
    pub shape: Vec<usize>,
    pub dtype: DType,
    device: Device,
    bounds: Option<Bounds>,
}

/// A tensor that a copy may still use. Dropping it makes later kernels wait for the copy, so that
/// its memory can be used again.
pub(crate) struct InFlight(Tensor, Option<Arc<Event>>);

impl InFlight {
    /// Makes later kernels wait for the copy, and returns the tensor.
    pub fn land(mut self) -> Result<Tensor> {
        self.1.take().map_or(Ok(()), |event| event.precede_kernels()).map(|()| self.0.clone())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        // Such a failure is sticky, so the next call reports it.
        _ = self.1.take().map(|event| event.precede_kernels());
    }
}

/// Returns the GPU to offload from, or fails on the CPU.
pub(crate) fn require_gpu(device: Device) -> Result<&'static crate::device::Gpu> {
    let why = "offloading moves a GPU's tensors to the host, so on the CPU there is nothing \
               to offload; recompute instead";
    device.gpu()?.ok_or_else(|| Error::Setting(why.into()))
}

impl PinnedTensor {
    fn like(x: &Tensor, device: Device) -> Result<Self> {
        let host = Pinned::new(require_gpu(device)?, x.len() * x.dtype().size())?;
        let bounds = *x.storage.bounds.lock();
        Ok(Self { host, shape: x.shape().into(), dtype: x.dtype(), device, bounds })
    }

    /// Starts to copy a GPU's tensor to the host.
    pub fn of(x: &Tensor) -> Result<(Self, InFlight)> {
        let x = x.to_contiguous()?;
        let mut pinned = Self::like(&x, x.device())?;
        let event = pinned.host.copy(x.address(), true)?;
        Ok((pinned, InFlight(x, event)))
    }

    /// Pins a CPU tensor, so that it can be fetched to `device`.
    pub fn bound_for(x: &Tensor, device: Device) -> Result<Self> {
        let x = x.to_contiguous()?;
        let mut pinned = Self::like(&x, device)?;
        let bytes = pinned.host.contents()?;
        x.read(bytes)?;
        pinned.bounds = Bounds::of(bytes, x.dtype());
        Ok(pinned)
    }

    /// Starts to copy the values to their device.
    pub fn fetch(&mut self) -> Result<InFlight> {
        let x = Tensor::allocate(&self.shape, self.dtype, self.device)?;
        *x.storage.bounds.lock() = self.bounds;
        let event = self.host.copy(x.address(), false)?;
        Ok(InFlight(x, event))
    }

    pub fn bytes(&mut self) -> Result<Vec<u8>> {
        self.host.contents().map(|bytes| bytes.to_vec())
    }

    pub fn len_in_bytes(&self) -> usize {
        self.host.bytes
    }
}
