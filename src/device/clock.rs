//! Moments in a device's work. A GPU's are events, so that timing does not make the host wait.

use std::time::Instant;

use cudarc::driver::result::event;
use cudarc::driver::sys;

use super::cuda::failed;
use super::{Device, Gpu};
use crate::Result;

/// The moment at which a device finishes the work that was queued before it.
pub(crate) struct Stamp {
    /// When it was queued.
    pub host: Instant,
    event: Option<(&'static Gpu, sys::CUevent)>,
}

impl Stamp {
    pub fn now(device: Device) -> Result<Self> {
        let mut stamp = Self { host: Instant::now(), event: None };
        if let Some(gpu) = device.gpu()? {
            gpu.bind()?;
            let made = event::create(sys::CUevent_flags::CU_EVENT_DEFAULT);
            let (_, handle) = *stamp.event.insert((gpu, made.map_err(failed("to make an event"))?));
            // SAFETY: the event was just made, and the stream is never destroyed.
            unsafe { event::record(handle, gpu.stream) }.map_err(failed("to record an event"))?;
        }
        Ok(stamp)
    }

    /// The seconds from an earlier moment of the same device. It waits for this one.
    pub fn since(&self, earlier: &Self) -> Result<f64> {
        let (Some((gpu, end)), Some((_, start))) = (self.event, earlier.event) else {
            return Ok((self.host - earlier.host).as_secs_f64());
        };
        gpu.bind()?;
        // SAFETY: both events live until their stamps are dropped.
        let waited = unsafe { event::synchronize(end).and_then(|()| event::elapsed(start, end)) };
        Ok(f64::from(waited.map_err(failed("in queued work"))?) / 1e3)
    }
}

impl Drop for Stamp {
    fn drop(&mut self) {
        if let Some((_, handle)) = self.event.filter(|(gpu, _)| gpu.bind().is_ok()) {
            // SAFETY: the event is this stamp's own. The driver frees it once it has passed.
            let _ = unsafe { event::destroy(handle) };
        }
    }
}
