//! Devices: the CPU's threads and SIMD level, a GPU's context and stream, and a pool for each.

mod cpu;
mod cuda;
mod memory;
mod pool;

use std::fmt;
use std::str::FromStr;

pub(crate) use cpu::scratch::scratch;
pub(crate) use cpu::threads::{on_own_thread, parallel, parallel_ranges, parallel_shares};
pub use cpu::threads::{set_threads, threads};
pub(crate) use cpu::{math, simd};
pub(crate) use cuda::graph::{Graph, LaunchOptions, Obstacle, is_recording, obstruct_recording};
use cuda::open::own_ordinal;
pub(crate) use cuda::open::set_place;
pub use cuda::open::{GpuUnavailable, nvcc_version};
pub(crate) use cuda::{
    Arg, CommStream, Event, Gpu, Im2col, Level, Pinned, TensorMap, Timestamp, TuneMode, index,
};
pub use cuda::{CudaLaunch, Grid};
pub use memory::Memory;
pub(crate) use pool::{Pool, dry_run, is_dry};

use crate::{Accumulator, Error, Precision, Result};

/// Device memory that returns to its pool when dropped.
pub(crate) struct Buffer {
    pub pool: &'static Pool,
    pub address: u64,
    pub bytes: usize,
    /// The size of the block that holds the buffer, which is at least `bytes`.
    block: usize,
}

/// Where a tensor lives and its ops run.
///
/// ```
/// use halfstep::{Device, Tensor};
///
/// let device = Device::best(); // a GPU if there is one
/// assert_eq!(Tensor::randn(&[2, 3], device)?.device(), device);
/// assert_eq!("cuda:1".parse::<Device>()?, Device::Cuda(1));
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The host's processor.
    Cpu,
    /// The NVIDIA GPU with this number.
    Cuda(usize),
}

impl Device {
    /// Returns this process's GPU if it can be used, and otherwise the CPU. To learn why a GPU cannot
    /// be used, call [`Device::own_gpu`].
    pub fn best() -> Self {
        match Self::own_gpu() {
            Ok(gpu) => gpu,
            // An environment variable is mistyped. Falling back to the CPU would hide that, while the
            // first use of the GPU reports it.
            Err(Error::Setting(_)) if nvcc_version().is_ok() => Self::Cuda(own_ordinal()),
            Err(_) => Self::Cpu,
        }
    }

    /// Opens the first GPU, or among [ranks](crate::ranks) the GPU with the number of the local rank.
    /// If a machine has more ranks than GPUs, the ranks take the GPUs in turn.
    pub fn own_gpu() -> Result<Self> {
        Self::cuda(own_ordinal())
    }

    /// Opens a GPU, or says why it cannot be used.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Gpu::get(ordinal).map(|_| Self::Cuda(ordinal))
    }

    /// Fails, and says why, if this device cannot run a recipe. A Turing GPU has no BF16 and no TF32.
    pub fn require(self, precision: Precision) -> Result<()> {
        precision.check()?;
        let Some(gpu) = self.gpu()? else { return Ok(()) };
        if precision.accumulator != Accumulator::Native {
            return Err(Error::Setting(format!(
                "only the CPU can simulate the accumulator of {precision}; a GPU sums in its own \
                 way, so use the device cpu or leave the accumulator out"
            )));
        }
        if !precision.is_simulated() {
            gpu.require(precision.forward.format)?;
        }
        gpu.require(precision.wide).map_err(|error| {
            Error::Setting(format!("{error} as the wide format, as in {precision}+wide=fp32"))
        })
    }

    /// Returns BF16 if this device can multiply in it, and otherwise FP16.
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

    /// Sets whether a tensor may take a cached block of up to twice its size. Turn it on if shapes
    /// change from step to step, as those of packed records do: the pool otherwise caches a step's
    /// worth of blocks for each shape. Tensors may then need twice their size under a
    /// [limit](Device::limit_memory).
    pub fn share_blocks(self, shares: bool) -> Result<()> {
        self.pool().map(|pool| pool.share(shares))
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
                .filter(|pool| pool.device == self)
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
            "cuda" => Some(Self::Cuda(own_ordinal())),
            other => other.strip_prefix("cuda:").and_then(|n| n.parse().ok()).map(Self::Cuda),
        };
        device.ok_or_else(|| Error::Setting(format!("{name:?} is not cpu, cuda or cuda:N")))
    }
}
