//! Moments in a device's work. A GPU's are events, so that neither timing nor ordering its streams
//! makes the host wait.

use std::time::Instant;

use cudarc::driver::sys::CUevent_flags as Flags;
use cudarc::driver::{result as driver, sys};

use super::cuda::failed;
use super::{Device, Gpu};
use crate::Result;

/// A place in a stream.
pub(crate) struct Event(&'static Gpu, sys::CUevent);

// SAFETY: the driver's events may be used from any thread that has bound their context.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    fn record(gpu: &'static Gpu, stream: sys::CUstream, flags: Flags) -> Result<Self> {
        gpu.bind()?;
        let fence = Self(gpu, driver::event::create(flags).map_err(failed("to make an event"))?);
        // SAFETY: the event was just made, and streams are never destroyed.
        unsafe { driver::event::record(fence.1, stream) }.map_err(failed("to record an event"))?;
        Ok(fence)
    }

    pub(super) fn after(gpu: &'static Gpu, stream: sys::CUstream) -> Result<Self> {
        Self::record(gpu, stream, Flags::CU_EVENT_DISABLE_TIMING)
    }

    /// After the kernels that have been queued so far.
    pub fn after_kernels(gpu: &'static Gpu) -> Result<Self> {
        Self::after(gpu, gpu.stream)
    }

    /// Holds the host until the stream has got there.
    pub fn wait(&self) -> Result<()> {
        self.0.bind()?;
        // SAFETY: the event lives until this is dropped.
        unsafe { driver::event::synchronize(self.1) }.map_err(failed("in queued work"))
    }

    pub(super) fn precede(&self, stream: sys::CUstream) -> Result<()> {
        self.0.bind()?;
        let plain = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the event lives until this is dropped, and streams are never destroyed.
        unsafe { driver::stream::wait_event(stream, self.1, plain) }
            .map_err(failed("to order its streams"))
    }

    /// Puts the kernels that are queued from now on behind it.
    pub fn precede_kernels(&self) -> Result<()> {
        self.precede(self.0.stream)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.0.bind().is_ok() {
            // SAFETY: the event is this fence's own. The driver frees it once it has passed.
            _ = unsafe { driver::event::destroy(self.1) };
        }
    }
}

/// The moment at which a device finishes the work that was queued before it.
pub(crate) struct Timestamp {
    /// When it was queued.
    pub host: Instant,
    fence: Option<Event>,
}

impl Timestamp {
    pub fn now(device: Device) -> Result<Self> {
        let host = Instant::now();
        let timed = |gpu| Event::record(gpu, gpu.stream, Flags::CU_EVENT_DEFAULT);
        Ok(Self { host, fence: device.gpu()?.map(timed).transpose()? })
    }

    /// The seconds from an earlier moment of the same device. It waits for this one.
    pub fn since(&self, earlier: &Self) -> Result<f64> {
        let (Some(end), Some(start)) = (&self.fence, &earlier.fence) else {
            return Ok((self.host - earlier.host).as_secs_f64());
        };
        end.wait()?;
        // SAFETY: both events live until their stamps are dropped.
        let milliseconds = unsafe { driver::event::elapsed(start.1, end.1) };
        Ok(f64::from(milliseconds.map_err(failed("in queued work"))?) / 1e3)
    }
}
