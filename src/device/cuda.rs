//! A GPU's context, its streams, and the launch of kernels on it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUfunction_attribute, CUresult};
use cudarc::driver::{DriverError, result as driver, sys};
use parking_lot::Mutex;

use super::graph::{Call, LaunchOptions, recording};
use super::level::Hopper;
use super::loader::load_driver;
use super::pinned::Block;
use super::pool::usable_bytes;
use super::staging::StagingRing;
use super::tuner::Tuner;
use super::{Device, Level, Pool, TuneMode, is_dry, signature};
use crate::base::error::require;
use crate::{Error, Format, Result};

mod built {
    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

const TURING: (i32, i32) = (7, 5);
/// Dynamic shared memory past this needs an opt-in per kernel.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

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
    /// Blocks along x, y and z.
    pub blocks: [usize; 3],
    /// Threads in a block, along x.
    pub threads: usize,
    /// Dynamic shared memory for each block.
    pub shared_bytes: usize,
}

impl Grid {
    /// Enough blocks of `threads` threads for `items`, when each block takes `per_block` of them.
    pub fn over(items: usize, per_block: usize, threads: usize) -> Self {
        Self { blocks: [items.div_ceil(per_block.max(1)), 1, 1], threads, shared_bytes: 0 }
    }
}

/// The version of the nvcc that compiled this build's CUDA kernels, or why it has none.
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

/// Of this process's GPU. Opening it says what is wrong, if the driver cannot count them.
pub(super) fn own_ordinal() -> usize {
    let rank = LOCAL_RANK.load(Relaxed);
    if rank == 0 || load_driver().is_err() {
        return 0;
    }
    let count = driver::init().and_then(|()| driver::device::get_count());
    rank % count.unwrap_or(1).max(1) as usize
}

/// A size as kernels take it. Offsets are 64-bit, but one axis is not.
pub(crate) fn index(size: usize) -> Result<u32> {
    require!(size <= i32::MAX as usize, "cuda", "a size of {size} is past the limit of 2^31 - 1");
    Ok(size as u32)
}

struct Kernel {
    function: sys::CUfunction,
    parameter_sizes: Vec<usize>,
    shared_bytes_allowed: usize,
}

struct Module {
    handle: sys::CUmodule,
    kernels: HashMap<String, Kernel>,
}

/// An open GPU. It stays open until the process ends.
pub(crate) struct Gpu {
    device: sys::CUdevice,
    context: sys::CUcontext,
    pub stream: sys::CUstream,
    pub(super) copy_stream: sys::CUstream,
    pub(super) pinned: Mutex<Vec<Block>>,
    staging: Mutex<StagingRing>,
    /// By the address of their image.
    modules: Mutex<HashMap<usize, Module>>,
    pub pool: Pool,
    pub description: String,
    pub hopper: Hopper,
    pub tuner: Tuner,
    pub is_turing: bool,
    pub multiprocessors: usize,
    pub shared_bytes_per_multiprocessor: usize,
    pub cache_bytes: usize,
}

// SAFETY: the driver's handles may be used from any thread that has made their context current,
// which every method does first.
unsafe impl Send for Gpu {}
// SAFETY: as above; the driver API is thread-safe.
unsafe impl Sync for Gpu {}

fn explain(error: DriverError) -> String {
    let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
    format!("{text} ({:?})", error.0)
}

pub(super) fn failed(doing: &str) -> impl Fn(DriverError) -> Error {
    move |error| Error::Cuda(format!("{doing}: {}", explain(error)))
}

/// One that does not wait for the default stream.
pub(super) fn new_stream() -> Result<sys::CUstream, DriverError> {
    driver::stream::create(driver::stream::StreamKind::NonBlocking)
}

impl Gpu {
    pub(super) fn get(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &'static Gpu>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu);
        }
        // A mistyped variable is the user's to mend, and no reason to take the GPU for absent.
        let mode = TuneMode::from_environment().map_err(Error::Setting)?;
        let level = Level::from_environment().map_err(Error::Setting)?;
        let gpu = Self::open(ordinal, mode, level).map_err(Error::CudaUnavailable)?;
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(gpu))))
    }

    fn open(ordinal: usize, mode: TuneMode, level: Level) -> Result<Self, String> {
        load_driver()?;
        let nvcc = nvcc()?;
        driver::init().map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_STUB_LIBRARY => {
                "no NVIDIA driver was found (the only libcuda is a toolkit's stub)".into()
            }
            _ => explain(error),
        })?;
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(explain)?;
        let supported = (version as u32 / 1000, version as u32 % 1000 / 10);
        let too_old = format!(
            "the driver supports CUDA {}.{}, but the kernels were built with CUDA {}.{}: \
             update the driver, or build with an older nvcc",
            supported.0, supported.1, nvcc.0, nvcc.1
        );
        if supported.0 < nvcc.0 {
            return Err(too_old);
        }
        let count = driver::device::get_count().map_err(explain)?;
        if ordinal >= count as usize {
            return Err(format!("there is no GPU {ordinal}; the driver sees {count}"));
        }
        let device = driver::device::get(ordinal as i32).map_err(explain)?;
        let name = driver::device::get_name(device).map_err(explain)?;
        // SAFETY: `device` came from the driver.
        let ask = |what| unsafe { driver::device::get_attribute(device, what) }.map_err(explain);
        let major = ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if (major, minor) < TURING {
            return Err(format!(
                "{name} has compute capability {major}.{minor}; the oldest supported is \
                 7.5 (Turing), as in a T4 or an RTX 20"
            ));
        }
        // Machine code runs on any driver of its major version, but cards after Hopper compile PTX,
        // which takes a driver as new as nvcc.
        if major > 9 && supported < nvcc {
            return Err(too_old);
        }
        // SAFETY: `device` came from the driver, and the context is never released.
        let context = unsafe { driver::primary_ctx::retain(device) }.map_err(explain)?;
        // SAFETY: the context is live.
        unsafe { driver::ctx::set_current(context) }.map_err(explain)?;
        let (free, _) = driver::mem_get_info().map_err(explain)?;
        let multiprocessors = ask(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let shared = ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?;
        Ok(Self {
            device,
            context,
            // Our own stream, since the default one cannot be captured into a graph.
            stream: new_stream().map_err(explain)?,
            copy_stream: new_stream().map_err(explain)?,
            pinned: Mutex::default(),
            staging: Mutex::default(),
            modules: Mutex::default(),
            hopper: Hopper::new((major, minor), level),
            is_turing: (major, minor) == TURING,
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

    /// Fails if its matmuls and attention cannot multiply in `format`.
    pub fn require(&self, format: Format) -> Result<()> {
        if self.is_turing && [Format::BF16, Format::TF32].contains(&format) {
            let name = self.description.split(',').next().unwrap_or_default();
            return Err(Error::Setting(format!(
                "{name} cannot multiply in {format}, which takes an Ampere GPU or newer; \
                 use fp16 or fp32"
            )));
        }
        Ok(())
    }

    /// It tells apart the GPUs of all machines, whichever ones a process is shown.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        let uuid = driver::device::get_uuid(self.device).map_err(failed("to name its GPU"))?;
        Ok(bytemuck::cast(uuid.bytes))
    }

    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { driver::ctx::set_current(self.context) }.map_err(failed("to bind its context"))
    }

    pub fn synchronize(&self) -> Result<()> {
        self.bind()?;
        // SAFETY: the stream is never destroyed.
        unsafe { driver::stream::synchronize(self.stream) }.map_err(failed("in queued work"))
    }

    /// `None` if the GPU has no room.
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
        recording(|recording| recording.obstruct("it reads a tensor back from the GPU"));
        self.bind()?;
        // SAFETY: `bytes` stays borrowed until the stream has drained.
        unsafe { driver::memcpy_dtoh_async(bytes, address, self.stream) }
            .map_err(failed("to copy from the GPU"))?;
        self.synchronize()
    }

    fn load<'a>(
        modules: &'a mut HashMap<usize, Module>,
        image: &'static [u8],
        name: &str,
    ) -> Result<&'a mut Kernel> {
        let missing =
            || Error::op("cuda", format!("the code has no PTX for a kernel named {name}"));
        let signature = || signature::parameter_sizes(image, name).ok_or_else(missing);
        let module = match modules.entry(image.as_ptr() as usize) {
            Entry::Occupied(module) => module.into_mut(),
            Entry::Vacant(place) => {
                signature()?;
                // The driver wants a fatbin aligned, and PTX ended by a NUL. It may read either
                // later, when it loads kernels lazily.
                let copy = vec![0u64; image.len() / 8 + 1].leak();
                bytemuck::cast_slice_mut(copy)[..image.len()].copy_from_slice(image);
                // SAFETY: the copy is whole, and lives as long as the process.
                let handle = unsafe { driver::module::load_data(copy.as_ptr().cast()) };
                place.insert(Module {
                    handle: handle.map_err(failed("to load kernels"))?,
                    kernels: HashMap::new(),
                })
            }
        };
        if !module.kernels.contains_key(name) {
            let (parameter_sizes, symbol) =
                (signature()?, CString::new(name).map_err(|_| missing())?);
            // SAFETY: modules are never unloaded.
            let function = unsafe { driver::module::get_function(module.handle, symbol) };
            let function = function.map_err(failed("to find a kernel"))?;
            let kernel =
                Kernel { function, parameter_sizes, shared_bytes_allowed: DEFAULT_SHARED_BYTES };
            module.kernels.insert(name.into(), kernel);
        }
        module.kernels.get_mut(name).ok_or_else(missing)
    }

    /// Queues the kernel `name` of `kernels/<file>.cu`.
    pub fn launch(&self, file: &str, name: &str, grid: Grid, args: &[&dyn Arg]) -> Result<()> {
        self.launch_with(file, name, grid, LaunchOptions::PLAIN, args)
    }

    /// Queues a kernel as [`Gpu::launch`] does, in clusters or to overlap the one before it.
    pub fn launch_with(
        &self,
        file: &str,
        name: &str,
        grid: Grid,
        options: LaunchOptions,
        args: &[&dyn Arg],
    ) -> Result<()> {
        let image = built::FATBINS.iter().find(|(stem, _)| *stem == file);
        self.launch_from(image.map_or(&[], |(_, image)| image), name, grid, options, args)
    }

    /// Queues the kernel `name` of a fatbin or of PTX.
    pub fn launch_from(
        &self,
        image: &'static [u8],
        name: &str,
        grid: Grid,
        options: LaunchOptions,
        args: &[&dyn Arg],
    ) -> Result<()> {
        let [x, y, z] = grid.blocks;
        let fits = x.max(grid.shared_bytes) <= i32::MAX as usize
            && y.max(z) <= usize::from(u16::MAX)
            && grid.threads <= 1024;
        require!(fits, "cuda", "{name} asks for {grid:?}, past the limits of a launch");
        super::listing::note(name, grid);
        if is_dry() {
            return Ok(());
        }
        super::launch_log::admit(name)?;
        self.bind()?;
        let mut modules = self.modules.lock();
        let kernel = Self::load(&mut modules, image, name)?;
        let (sizes, expected) = (args.iter().map(|arg| arg.bytes().len()), &kernel.parameter_sizes);
        require!(
            sizes.clone().eq(expected.iter().copied()),
            "cuda",
            "{name} takes arguments of {expected:?} bytes, and was given {:?}",
            sizes.collect::<Vec<_>>()
        );
        let refused = |error| Error::Cuda(format!("to launch {name}: {}", explain(error)));
        if grid.shared_bytes > kernel.shared_bytes_allowed {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let bytes = grid.shared_bytes as i32;
            // SAFETY: the function's module is never unloaded.
            unsafe { driver::function::set_function_attribute(kernel.function, limit, bytes) }
                .map_err(refused)?;
            kernel.shared_bytes_allowed = grid.shared_bytes;
        }
        let (function, args) = (kernel.function, args.iter().map(|arg| arg.bytes()));
        // SAFETY: the arguments have the count and sizes of the kernel's parameters, and kernels
        // touch device memory only.
        unsafe { grid.launch(function, options, self.stream, args.clone()) }.map_err(refused)?;
        recording(|recording| {
            recording
                .call(self, Call::Kernel(function, grid, options, args.map(Vec::from).collect()));
        });
        Ok(())
    }
}
