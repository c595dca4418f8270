//! CUDA events, which order streams and time kernels without making the host wait.

use std::time::Instant;

use cudarc::driver::sys::CUevent_flags as Flags;
use cudarc::driver::{result as driver, sys};

use super::{Gpu, failed};
use crate::{Device, Result};

/// A CUDA event, which marks a place in a stream.
pub(crate) struct Event(&'static Gpu, sys::CUevent);

// SAFETY: the driver's events may be used from any thread that has bound their context.
unsafe impl Send for Event {}
// SAFETY: the driver's calls on events are thread-safe.
unsafe impl Sync for Event {}

impl Event {
    fn record(gpu: &'static Gpu, stream: sys::CUstream, flags: Flags) -> Result<Self> {
        gpu.bind()?;
        let event = Self(gpu, driver::event::create(flags).map_err(failed("to make an event"))?);
        // SAFETY: the event was just made, and streams are never destroyed.
        unsafe { driver::event::record(event.1, stream) }.map_err(failed("to record an event"))?;
        Ok(event)
    }

    pub(super) fn after(gpu: &'static Gpu, stream: sys::CUstream) -> Result<Self> {
        Self::record(gpu, stream, Flags::CU_EVENT_DISABLE_TIMING)
    }

    /// Records an event after the kernels that have been queued so far.
    pub fn after_kernels(gpu: &'static Gpu) -> Result<Self> {
        Self::after(gpu, gpu.stream)
    }

    /// Blocks the host until the stream has reached this event.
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

    /// Makes the kernels that are queued from now on wait for this event.
    pub fn precede_kernels(&self) -> Result<()> {
        self.precede(self.0.stream)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.0.bind().is_ok() {
            // SAFETY: the event is owned by this value. The driver frees it once it has passed.
            _ = unsafe { driver::event::destroy(self.1) };
        }
    }
}

/// The moment at which a device finishes the work that was queued before it.
pub(crate) struct Timestamp {
    /// The host's time when the timestamp was queued.
    pub host: Instant,
    event: Option<Event>,
}

impl Timestamp {
    pub fn now(device: Device) -> Result<Self> {
        let host = Instant::now();
        let timed = |gpu| Event::record(gpu, gpu.stream, Flags::CU_EVENT_DEFAULT);
        Ok(Self { host, event: device.gpu()?.map(timed).transpose()? })
    }

    /// Waits for this timestamp, and returns the seconds since an earlier one of the same device.
    pub fn since(&self, earlier: &Self) -> Result<f64> {
        let (Some(end), Some(start)) = (&self.event, &earlier.event) else {
            return Ok((self.host - earlier.host).as_secs_f64());
        };
        end.wait()?;
        // SAFETY: both events live until their timestamps are dropped.
        let milliseconds = unsafe { driver::event::elapsed(start.1, end.1) };
        Ok(f64::from(milliseconds.map_err(failed("in queued work"))?) / 1e3)
    }
}
