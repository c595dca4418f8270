//! The stream on which the thread that talks to other ranks moves a GPU's data. Its work overlaps
//! with the kernels, and the thread can wait for that work alone.

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{DriverError, result as driver};

use super::{Gpu, Pinned, failed, new_stream};
use crate::Result;

/// The stream lasts as long as the process.
pub(crate) struct CommStream(&'static Gpu, sys::CUstream);

impl CommStream {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        gpu.bind()?;
        Ok(Self(gpu, new_stream().map_err(failed("to make a stream"))?))
    }

    /// Makes the GPU's context current, and returns the stream.
    pub fn stream(&self) -> Result<sys::CUstream> {
        self.0.bind().map(|()| self.1)
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is never destroyed.
        match unsafe { sys::cuStreamQuery(self.stream()?) }.result() {
            Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            other => other.map(|()| true).map_err(failed("in queued work")),
        }
    }

    /// Copies from or to the device buffer at `address`, which has as many bytes, and waits for that.
    pub fn copy(&self, host: &mut Pinned, address: u64, to_host: bool) -> Result<()> {
        let stream = self.stream()?;
        let bytes = host.contents()?;
        // SAFETY: `bytes` stays borrowed until the stream has drained.
        let copied = unsafe {
            match to_host {
                true => driver::memcpy_dtoh_async(bytes, address, stream),
                false => driver::memcpy_htod_async(address, bytes, stream),
            }
            .and_then(|()| driver::stream::synchronize(stream))
        };
        copied.map_err(failed("to copy to or from pinned memory"))
    }
}
