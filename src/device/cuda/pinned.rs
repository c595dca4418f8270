//! Pinned host memory, and the second stream that copies to and from it while the GPU computes.
//!
//! A copy starts once the kernels that were queued before it are done. The kernels that need it done
//! wait for its [`Event`], so the host never waits.

use std::sync::Arc;

use cudarc::driver::{result as driver, sys};

use super::graph::obstruct_recording;
use super::{Event, Gpu, failed, is_dry};
use crate::device::pool::block_size;
use crate::{Error, Result};

/// A block of pinned memory. Pinning is slow, so blocks are kept for the life of the process.
#[derive(Default)]
pub(super) struct Block {
    address: usize,
    size: usize,
    /// The event after the last copy that used this block.
    busy: Option<Arc<Event>>,
}

/// A buffer that returns to its GPU's cache when dropped. In a dry run it has no memory.
pub(crate) struct Pinned {
    gpu: &'static Gpu,
    block: Block,
    pub bytes: usize,
}

impl Pinned {
    pub fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        if is_dry() {
            return Ok(Self { gpu, block: Block::default(), bytes });
        }
        let size = block_size(bytes);
        let mut cache = gpu.pinned.lock();
        if let Some(place) = cache.iter().position(|block| block.size == size) {
            return Ok(Self { gpu, block: cache.remove(place), bytes });
        }
        gpu.bind()?;
        // SAFETY: the block is filled before any slice is made of it. With no flags it is not
        // write-combined, which would be slow to read.
        let start = unsafe {
            driver::malloc_host(size, 0).inspect(|start| start.cast::<u8>().write_bytes(0, size))
        };
        let start = start.map_err(failed(&format!("to pin {size} bytes of host memory")))?;
        Ok(Self { gpu, block: Block { address: start as usize, size, busy: None }, bytes })
    }

    /// Waits until the last copy is done, and returns the bytes.
    pub fn contents(&mut self) -> Result<&mut [u8]> {
        if self.block.address == 0 {
            return Err(Error::op("offload", "a tensor of a dry run has no values"));
        } else if let Some(event) = self.block.busy.take() {
            event.wait()?;
        }
        // SAFETY: the block is this buffer's own, and no copy uses it any more.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.block.address as *mut u8, self.bytes) })
    }

    /// Starts a copy from or to the device buffer at `address`, which has as many bytes. That
    /// buffer must not be used or freed until the kernels have been made to wait for the returned event.
    pub fn copy(&mut self, address: u64, to_host: bool) -> Result<Option<Arc<Event>>> {
        obstruct_recording("it offloads");
        if self.block.address == 0 || self.bytes == 0 {
            return Ok(None);
        }
        let gpu = self.gpu;
        let host = self.block.address as *mut std::ffi::c_void;
        Event::after_kernels(gpu)?.precede(gpu.copy_stream)?;
        // SAFETY: the block is never freed, and the host does not touch it again before the event.
        let status = unsafe {
            match to_host {
                true => sys::cuMemcpyDtoHAsync_v2(host, address, self.bytes, gpu.copy_stream),
                false => sys::cuMemcpyHtoDAsync_v2(address, host, self.bytes, gpu.copy_stream),
            }
        };
        status.result().map_err(failed("to copy to or from pinned memory"))?;
        self.block.busy = Some(Arc::new(Event::after(gpu, gpu.copy_stream)?));
        Ok(self.block.busy.clone())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.block.address != 0 {
            self.gpu.pinned.lock().push(std::mem::take(&mut self.block));
        }
    }
}
