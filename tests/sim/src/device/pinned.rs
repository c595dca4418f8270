//! Pinned host memory. A copy to or from it touches it only when its stream gets there.

use super::{Device, Stream, Work};
use crate::exec::Bytes;
use crate::log::Line;
use crate::{Result, Status};

impl Device {
    pub fn pin(&mut self, size: usize) -> Result<*mut u8> {
        self.unsafe_in_capture("pinning memory")?;
        self.log(Line::Bytes("pin", size))?;
        let mut bytes = Bytes::poisoned(size.max(1));
        let start = bytes.as_mut_slice().as_mut_ptr();
        self.pinned.insert(start as usize, (size, bytes));
        Ok(start)
    }

    pub fn unpin(&mut self, host: usize) -> Result<()> {
        self.drain_all()?;
        self.pinned
            .remove(&host)
            .map(drop)
            .ok_or_else(|| Status::InvalidValue.because("that is not pinned"))
    }

    /// False, with nothing done, if `host` is not pinned.
    pub fn copy_pinned(
        &mut self,
        stream: Stream,
        (device, host): (u64, usize),
        size: usize,
        to_host: bool,
    ) -> Result<bool> {
        let ends = self.pinned.range(..=host).next_back().map(|(start, (len, _))| start + len);
        let Some(end) = ends.filter(|&end| host < end) else { return Ok(false) };
        if size > end - host {
            return Err(Status::InvalidValue.because("a copy past the end of pinned memory"));
        }
        self.global.slice(device, size)?;
        self.enqueue(stream, Work::Pinned { device, host, size, to_host }).map(|()| true)
    }
}
