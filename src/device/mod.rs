//! Devices: the CPU's threads and SIMD level, a GPU's context and stream, and a pool for each.

mod comm_stream;
mod cuda;
mod event;
mod graph;
mod launch_log;
mod level;
mod listing;
mod loader;
pub(crate) mod math;
mod pinned;
mod pool;
mod scratch;
mod signature;
pub(crate) mod simd;
mod staging;
mod tensor_map;
mod threads;
mod tuner;

use std::fmt;
use std::str::FromStr;

pub(crate) use comm_stream::CommStream;
pub(crate) use cuda::{Arg, Gpu, index, set_place};
pub use cuda::{Grid, nvcc_version};
pub(crate) use event::{Event, Timestamp};
pub(crate) use graph::{Graph, LaunchOptions, Obstacle, is_recording, obstruct_recording};
pub(crate) use level::Level;
pub use listing::CudaLaunch;
pub(crate) use pinned::Pinned;
pub use pool::Memory;
pub(crate) use pool::{Buffer, Pool, dry_run, is_dry};
pub(crate) use scratch::scratch;
pub(crate) use tensor_map::TensorMap;
pub(crate) use threads::{on_own_thread, parallel, parallel_ranges};
pub use threads::{set_threads, threads};
pub(crate) use tuner::TuneMode;

use crate::{Error, Precision, Result};

/// Where a tensor lives and its ops run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The host's processor.
    Cpu,
    /// The NVIDIA GPU with this number.
    Cuda(usize),
}

impl Device {
    /// This process's GPU if it can be used, and otherwise the CPU. [`Device::own_gpu`] says why not.
    pub fn best() -> Self {
        match Self::own_gpu() {
            Ok(gpu) => gpu,
            // A variable is mistyped. The first use of the device says which, where the CPU would hide it.
            Err(Error::Setting(_)) if nvcc_version().is_ok() => Self::Cuda(cuda::own_ordinal()),
            Err(_) => Self::Cpu,
        }
    }

    /// Opens the first GPU, or among [ranks](crate::ranks) that of the local rank. Where a machine has
    /// more ranks than GPUs, they go round.
    pub fn own_gpu() -> Result<Self> {
        Self::cuda(cuda::own_ordinal())
    }

    /// Opens a GPU, or says why it cannot be used.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Gpu::get(ordinal).map(|_| Self::Cuda(ordinal))
    }

    /// Fails, and says why, if it cannot run this recipe. A Turing GPU has no BF16 and no TF32.
    pub fn require(self, precision: Precision) -> Result<()> {
        let gpu = self.gpu()?.filter(|_| !precision.is_simulated());
        gpu.map_or(Ok(()), |gpu| gpu.require(precision.forward.format))
    }

    /// BF16 if it has that, and otherwise FP16.
    pub fn default_precision(self) -> Precision {
        if self.require(Precision::BF16).is_ok() { Precision::BF16 } else { Precision::FP16 }
    }

    /// The bytes that tensors hold on this device.
    pub fn memory(self) -> Result<Memory> {
        Ok(self.pool()?.memory())
    }

    /// Starts the peaks of [`Device::memory`] again from the bytes that are held now.
    pub fn reset_peaks(self) -> Result<()> {
        self.pool().map(Pool::reset_peaks)
    }

    /// Caps the bytes that this device's pool may hold. Past them, ops return
    /// [`Error::OutOfMemory`].
    pub fn limit_memory(self, bytes: usize) -> Result<()> {
        self.pool().map(|pool| pool.limit(bytes))
    }

    /// Gives each later tensor an allocation of its own exact size, filled with NaN, so that
    /// overruns and unwritten elements show. `HALFSTEP_POOL=strict` does so from the start.
    pub fn bypass_pool(self) -> Result<()> {
        self.pool().map(Pool::bypass)
    }

    /// Waits until the work queued on this device is done.
    pub fn synchronize(self) -> Result<()> {
        self.gpu()?.map_or(Ok(()), Gpu::synchronize)
    }

    pub(crate) fn gpu(self) -> Result<Option<&'static Gpu>> {
        match self {
            Self::Cpu => Ok(None),
            Self::Cuda(ordinal) => Gpu::get(ordinal).map(Some),
        }
    }

    pub(crate) fn pool(self) -> Result<&'static Pool> {
        match self.gpu()? {
            _ if is_dry() => pool::dry_pool(self)
                .filter(|pool| pool.device() == self)
                .ok_or_else(|| Error::Setting(format!("this dry run is not for {self}"))),
            Some(gpu) => Ok(&gpu.pool),
            None => simd::requested().map(|_| &*pool::HOST),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    /// Reads `cpu`, `cuda:N`, or `cuda` for [this process's GPU](Device::own_gpu), without opening the device.
    fn from_str(name: &str) -> Result<Self> {
        let device = match name.to_lowercase().as_str() {
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(cuda::own_ordinal())),
            other => other.strip_prefix("cuda:").and_then(|n| n.parse().ok()).map(Self::Cuda),
        };
        device.ok_or_else(|| Error::Setting(format!("{name:?} is not cpu, cuda or cuda:N")))
    }
}
