//! The ring of pinned memory that uploads go through.
//!
//! The driver does not promise to have read pageable memory when an asynchronous copy returns, and
//! may wait for the stream to do so. So an upload is copied into the ring, and from there to the
//! GPU in the stream's order. The host waits only if it gets a whole ring ahead of the stream.

use cudarc::driver::result as driver;

use super::{Event, Gpu, failed};
use crate::Result;

const SEGMENTS: usize = 4;
const SEGMENT_BYTES: usize = 4 << 20;
/// Each upload starts at a multiple of this, which suits the copy engine.
const ALIGNMENT: usize = 256;

#[derive(Default)]
pub(super) struct StagingRing {
    /// The address of the ring's memory, which the first upload pins for the life of the process.
    start: Option<usize>,
    /// The segment that is being filled.
    segment: usize,
    /// How many bytes of that segment are taken.
    used: usize,
    /// Each full segment has an event after the last copy from it.
    events: [Option<Event>; SEGMENTS],
}

impl StagingRing {
    /// Queues a copy into a buffer at `address` that has room for `bytes`.
    pub fn upload(&mut self, gpu: &'static Gpu, mut address: u64, bytes: &[u8]) -> Result<()> {
        gpu.bind()?;
        for piece in bytes.chunks(SEGMENT_BYTES) {
            let staged = self.take(gpu, piece.len())?;
            // SAFETY: `take` gave room for the piece, which no queued copy reads, and which is not
            // written again until the stream has passed this copy.
            let queued = unsafe {
                staged.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                let staged = std::slice::from_raw_parts(staged, piece.len());
                driver::memcpy_htod_async(address, staged, gpu.stream)
            };
            queued.map_err(failed("to copy to the GPU"))?;
            address += piece.len() as u64;
        }
        Ok(())
    }

    /// Takes the next `bytes` of the ring, which are at most a segment.
    fn take(&mut self, gpu: &'static Gpu, bytes: usize) -> Result<*mut u8> {
        let start = match self.start {
            Some(start) => start,
            None => {
                // SAFETY: each byte is written before it is read.
                let start = unsafe { driver::malloc_host(SEGMENTS * SEGMENT_BYTES, 0) };
                *self.start.insert(start.map_err(failed("to pin memory for uploads"))? as usize)
            }
        };
        if self.used + bytes > SEGMENT_BYTES {
            self.events[self.segment] = Some(Event::after_kernels(gpu)?);
            let next = (self.segment + 1) % SEGMENTS;
            if let Some(event) = &self.events[next] {
                event.wait()?;
            }
            self.segment = next;
            self.used = 0;
        }
        let offset = self.segment * SEGMENT_BYTES + self.used;
        self.used += bytes.next_multiple_of(ALIGNMENT);
        Ok((start + offset) as *mut u8)
    }
}
