//! An NVIDIA GPU: its context, its streams, and copies to and from it.

mod comm_stream;
mod event;
pub(super) mod graph;
mod launch;
mod launch_log;
mod level;
mod listing;
mod loader;
pub(super) mod open;
mod pinned;
mod signature;
mod staging;
mod tensor_map;
mod tuner;

use std::collections::{HashMap, HashSet};

use cudarc::driver::sys::CUresult;
use cudarc::driver::{DriverError, result as driver, sys};
use parking_lot::Mutex;

use self::graph::{Call, obstruct_recording, recording};
pub use self::listing::CudaLaunch;
pub(crate) use self::{
    comm_stream::CommStream,
    event::{Event, Timestamp},
    level::Level,
    pinned::Pinned,
    tensor_map::{Im2col, TensorMap},
    tuner::TuneMode,
};
use super::{Pool, is_dry};
use crate::base::error::require;
use crate::{Error, Format, Result};

/// The build script writes this module, which holds the compiled kernels.
mod built {
    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

/// Turing's compute capability is the oldest that the kernels support.
const TURING: (i32, i32) = (7, 5);

/// A kernel's argument, passed by value.
pub(crate) trait Arg {
    fn bytes(&self) -> &[u8];
}

impl<T: bytemuck::NoUninit> Arg for T {
    fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Grid {
    /// The number of blocks along x, y and z.
    pub blocks: [usize; 3],
    /// The number of threads in a block, which all lie along x.
    pub threads: usize,
    /// The bytes of dynamic shared memory for each block.
    pub shared_bytes: usize,
}

impl Grid {
    /// Makes a grid with enough blocks of `threads` threads for `items`, when each block takes `per_block` of them.
    pub fn over(items: usize, per_block: usize, threads: usize) -> Self {
        Self { blocks: [items.div_ceil(per_block.max(1)), 1, 1], threads, shared_bytes: 0 }
    }
}

/// Converts a size to the 32 bits in which kernels take the size of an axis. Offsets have 64 bits.
pub(crate) fn index(size: usize) -> Result<u32> {
    require!(size <= i32::MAX as usize, "cuda", "a size of {size} is past the limit of 2^31 - 1");
    Ok(size as u32)
}

/// An open GPU. It stays open until the process ends.
pub(crate) struct Gpu {
    device: sys::CUdevice,
    context: sys::CUcontext,
    pub stream: sys::CUstream,
    /// Offloading copies on this stream, so that the copies overlap with kernels.
    copy_stream: sys::CUstream,
    /// The blocks of pinned memory that are free for reuse.
    pinned: Mutex<Vec<pinned::Block>>,
    staging: Mutex<staging::StagingRing>,
    /// The modules that have been loaded, by the address of their image.
    modules: Mutex<HashMap<usize, launch::Module>>,
    pub pool: Pool,
    pub description: String,
    /// The highest level of kernels that has not failed a trial. Only Hopper is above `Portable`.
    pub max_level: Mutex<Level>,
    /// The Hopper kernels that have passed their trial at that level.
    pub proven: Mutex<HashSet<String>>,
    pub tuner: tuner::Tuner,
    pub capability: (i32, i32),
    pub multiprocessors: usize,
    pub shared_bytes_per_multiprocessor: usize,
    pub cache_bytes: usize,
}

// SAFETY: the driver's handles may be used from any thread that has made their context current,
// which every method does first.
unsafe impl Send for Gpu {}
// SAFETY: the driver API is thread-safe.
unsafe impl Sync for Gpu {}

fn explain(error: DriverError) -> String {
    let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
    format!("{text} ({:?})", error.0)
}

/// Makes the error for a driver call that failed. `doing` goes on from the words "CUDA failed".
fn failed(doing: &str) -> impl Fn(DriverError) -> Error {
    move |error| Error::Cuda(format!("{doing}: {}", explain(error)))
}

/// Makes a stream that does not wait for the default stream.
fn new_stream() -> Result<sys::CUstream, DriverError> {
    driver::stream::create(driver::stream::StreamKind::NonBlocking)
}

impl Gpu {
    pub fn is_turing(&self) -> bool {
        self.capability == TURING
    }

    /// Whether this is an Ada GPU, and the compiler was new enough to build its FP8 kernels.
    pub fn has_ada_fp8(&self) -> bool {
        self.capability == (8, 9) && built::NVCC.is_ok_and(|version| version >= (12, 4))
    }

    /// Fails if this GPU's matmuls and attention cannot multiply in `format`.
    pub fn require(&self, format: Format) -> Result<()> {
        if self.is_turing() && [Format::BF16, Format::TF32].contains(&format) {
            let name = self.description.split(',').next().unwrap_or_default();
            return Err(Error::Setting(format!(
                "{name} cannot multiply in {format}, which takes an Ampere GPU or newer; \
                 use fp16 or fp32"
            )));
        }
        Ok(())
    }

    /// The UUID tells apart the GPUs of all machines, however `CUDA_VISIBLE_DEVICES` numbers them.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        let uuid = driver::device::get_uuid(self.device).map_err(failed("to name its GPU"))?;
        Ok(bytemuck::cast(uuid.bytes))
    }

    /// Makes this GPU's context current on the calling thread.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { driver::ctx::set_current(self.context) }.map_err(failed("to bind its context"))
    }

    pub fn synchronize(&self) -> Result<()> {
        self.bind()?;
        // SAFETY: the stream is never destroyed.
        unsafe { driver::stream::synchronize(self.stream) }.map_err(failed("in queued work"))
    }

    /// Allocates device memory, or returns `None` if the GPU has no room.
    pub(super) fn allocate(&self, bytes: usize, fill: Option<u8>) -> Result<Option<u64>> {
        self.bind()?;
        // SAFETY: the host never dereferences device memory.
        let address = match unsafe { driver::malloc_sync(bytes) } {
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => return Ok(None),
            other => other.map_err(failed("to allocate"))?,
        };
        if let Some(byte) = fill {
            // SAFETY: the range is the allocation just made.
            unsafe { driver::memset_d8_async(address, byte, bytes, self.stream) }
                .map_err(failed("to fill a buffer"))?;
        }
        Ok(Some(address))
    }

    pub(super) fn free(&self, address: u64) {
        // A failure of queued work is sticky, so the next fallible call reports it.
        if self.synchronize().is_ok() {
            // SAFETY: the pool frees each address once, and no queued work is left to use it.
            let _ = unsafe { driver::free_sync(address) };
        }
    }

    /// Queues a copy into a buffer at `address` that has room for `bytes`.
    pub fn upload(&'static self, address: u64, bytes: &[u8]) -> Result<()> {
        if is_dry() {
            return Ok(());
        }
        self.staging.lock().upload(self, address, bytes)?;
        recording(|recording| recording.upload(self, address, bytes)).unwrap_or(Ok(()))
    }

    /// Queues a copy between two buffers that have room for `bytes`.
    pub fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        if is_dry() {
            return Ok(());
        }
        self.bind()?;
        let call = Call::Copy { to, from, bytes };
        // SAFETY: the host never dereferences device memory.
        unsafe { call.issue(self.stream) }.map_err(failed("to copy within the GPU"))?;
        recording(|recording| recording.call(self, call));
        Ok(())
    }

    /// Fills `bytes` from `address`, once the queued work is done.
    pub fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        obstruct_recording("it reads a tensor back from the GPU");
        self.bind()?;
        // SAFETY: `bytes` stays borrowed until the stream has drained.
        unsafe { driver::memcpy_dtoh_async(bytes, address, self.stream) }
            .map_err(failed("to copy from the GPU"))?;
        self.synchronize()
    }
}
