//! Opening a GPU, and saying why one cannot be used.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use GpuUnavailable::{NoDriver, NoKernels, OldCard, OldDriver, Other};
use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result as driver, sys};
use parking_lot::Mutex;

use super::loader::load_driver;
use super::tuner::{TuneMode, Tuner};
use super::{Gpu, Level, TURING, built, explain, new_stream};
use crate::device::pool::{Pool, usable_bytes};
use crate::{Device, Error, Result};

const HOPPER: (i32, i32) = (9, 0);

/// The reason why a GPU cannot be used, which [`Device::why_unavailable`] gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuUnavailable {
    /// NVIDIA's driver was not found.
    NoDriver,
    /// This build was made without nvcc, so it has no CUDA kernels.
    NoKernels,
    /// The driver is too old for the nvcc that compiled the kernels.
    OldDriver,
    /// The card is older than Turing.
    OldCard,
    /// There is no GPU with that number, or the driver reported a failure.
    Other,
}

/// The reason why a GPU did not open, with a message that gives the details.
struct Refusal(GpuUnavailable, String);

impl From<DriverError> for Refusal {
    fn from(error: DriverError) -> Self {
        Self(Other, explain(error))
    }
}

impl Device {
    /// Says why [`Device::cuda`] gives [`Error::CudaUnavailable`] for this GPU, if it does.
    pub fn why_unavailable(ordinal: usize) -> Option<GpuUnavailable> {
        let Err(Error::CudaUnavailable(_)) = Gpu::get(ordinal) else { return None };
        Some(Gpu::open(ordinal, TuneMode::Off, Level::Portable).err()?.0)
    }
}

/// Returns the version of the nvcc that compiled this build's CUDA kernels, or says why it has none.
pub fn nvcc_version() -> Result<(u32, u32)> {
    nvcc().map_err(Error::CudaUnavailable)
}

fn nvcc() -> Result<(u32, u32), String> {
    built::NVCC.map_err(|why| format!("this build has no CUDA kernels ({why})"))
}

static LOCAL_RANK: AtomicUsize = AtomicUsize::new(0);
static RANKS: AtomicUsize = AtomicUsize::new(1);

/// Notes this process's rank on its machine, and how many ranks there are on all machines.
pub(crate) fn set_place(local_rank: usize, ranks: usize) {
    LOCAL_RANK.store(local_rank, Relaxed);
    RANKS.store(ranks, Relaxed);
}

/// The number of this process's GPU. If the driver cannot count its GPUs this is 0, and opening that
/// one reports the cause.
pub(in crate::device) fn own_ordinal() -> usize {
    let rank = LOCAL_RANK.load(Relaxed);
    if rank == 0 || load_driver().is_err() {
        return 0;
    }
    let count = driver::init().and_then(|()| driver::device::get_count());
    rank % count.unwrap_or(1).max(1) as usize
}

impl Gpu {
    /// Returns the GPU with this number, which is opened on the first call.
    pub(in crate::device) fn get(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &'static Gpu>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu);
        }
        // A mistyped variable gets an error of its own, so that callers do not think the GPU is absent.
        let mode = TuneMode::from_environment().map_err(Error::Setting)?;
        let level = Level::from_environment().map_err(Error::Setting)?;
        let gpu = Self::open(ordinal, mode, level)
            .map_err(|Refusal(_, why)| Error::CudaUnavailable(why))?;
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(gpu))))
    }

    fn open(ordinal: usize, mode: TuneMode, level: Level) -> Result<Self, Refusal> {
        load_driver().map_err(|why| Refusal(NoDriver, why))?;
        let nvcc = nvcc().map_err(|why| Refusal(NoKernels, why))?;
        driver::init().map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_STUB_LIBRARY => Refusal(
                NoDriver,
                "no NVIDIA driver was found (the only libcuda is a toolkit's stub)".into(),
            ),
            _ => error.into(),
        })?;
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
        let supported = (version as u32 / 1000, version as u32 % 1000 / 10);
        let too_old = format!(
            "the driver supports CUDA {}.{}, but the kernels were built with CUDA {}.{}: \
             update the driver, or build with an older nvcc",
            supported.0, supported.1, nvcc.0, nvcc.1
        );
        if supported.0 < nvcc.0 {
            return Err(Refusal(OldDriver, too_old));
        }
        let count = driver::device::get_count()?;
        if ordinal >= count as usize {
            return Err(Refusal(
                Other,
                format!("there is no GPU {ordinal}; the driver sees {count}"),
            ));
        }
        let device = driver::device::get(ordinal as i32)?;
        let name = driver::device::get_name(device)?;
        // SAFETY: `device` came from the driver.
        let ask = |what| unsafe { driver::device::get_attribute(device, what) };
        let major = ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let capability = (major, minor);
        if capability < TURING {
            return Err(Refusal(
                OldCard,
                format!(
                    "{name} has compute capability {major}.{minor}; the oldest supported is \
                 7.5 (Turing), as in a T4 or an RTX 20"
                ),
            ));
        }
        // Machine code runs on any driver of its major version, but cards after Hopper compile PTX,
        // which takes a driver as new as nvcc.
        if major > 9 && supported < nvcc {
            return Err(Refusal(OldDriver, too_old));
        }
        // SAFETY: `device` came from the driver, and the context is never released.
        let context = unsafe { driver::primary_ctx::retain(device) }?;
        // SAFETY: the context is live.
        unsafe { driver::ctx::set_current(context) }?;
        let (free, _) = driver::mem_get_info()?;
        let multiprocessors = ask(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let shared = ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?;
        Ok(Self {
            device,
            context,
            // Kernels run on a new stream, since the default stream cannot be captured into a graph.
            stream: new_stream()?,
            copy_stream: new_stream()?,
            pinned: Mutex::default(),
            staging: Mutex::default(),
            modules: Mutex::default(),
            max_level: Mutex::new(if capability == HOPPER { level } else { Level::Portable }),
            proven: Mutex::default(),
            capability,
            tuner: Tuner::new(mode, (&name, multiprocessors, version, built::FINGERPRINT)),
            multiprocessors,
            shared_bytes_per_multiprocessor: shared as usize,
            cache_bytes: ask(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
            pool: Pool::new(Device::Cuda(ordinal), usable_bytes(free, RANKS.load(Relaxed))),
            description: format!(
                "{name}, sm_{major}{minor}, driver for CUDA {}.{}, nvcc {}.{}",
                supported.0, supported.1, nvcc.0, nvcc.1
            ),
        })
    }
}
