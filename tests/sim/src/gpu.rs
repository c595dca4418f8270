//! The cards that can be simulated, and the environment variables that choose one.

use std::env;
use std::fs::File;
use std::path::PathBuf;

use crate::tensor_core::Rule;
use crate::{Log, Result, Status};

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
/// The most blocks in a cluster that every card with clusters takes.
pub const MAX_CLUSTER: u32 = 8;
pub const MAX_REGISTERS: u32 = 65536;
pub const MAX_PARAMETER_BYTES: usize = 4096;
/// The shared memory that a block gets without opting in to more.
pub const DEFAULT_SHARED: u32 = 48 << 10;

/// A card and its driver.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub name: String,
    /// The compute capability: 80 is 8.0.
    pub arch: u32,
    pub memory: usize,
    /// How many multiprocessors it reports. Two make persistent loops wrap at small shapes.
    pub multiprocessors: u32,
    /// How many the real card has.
    pub true_multiprocessors: u32,
    /// The most shared memory that a block can opt in to.
    pub max_shared: u32,
    /// In bytes. It is only reported: no cache is simulated.
    pub l2_cache: u32,
    /// As `cuDriverGetVersion` gives it: 12020 is CUDA 12.2.
    pub driver: u32,
    /// How many such cards the driver shows. A process can open one of them.
    pub count: i32,
    /// Seeds the order of blocks and warps.
    pub seed: u64,
    pub rule: Rule,
    /// Where counts go. Without it nothing is counted.
    pub counts: Option<Log>,
    /// Kernels whose names contain this give wrong results, to test what a program does then.
    /// If it is `cuTensorMapEncodeTiled`, that call fails instead.
    pub wrong: Option<String>,
    /// In exclusive-process mode, the file that a process locks while it has a context.
    pub exclusive: Option<PathBuf>,
}

impl Gpu {
    /// One of `v100`, `t4`, `a100`, `rtx4090`, `h100` and `rtx5090`.
    pub fn named(name: &str) -> Result<Gpu> {
        let (model, arch, true_multiprocessors, memory_gb, shared_kb, l2_mb, rule) = match name {
            "v100" => ("Tesla V100", 70, 80, 16, 96, 6, Rule::A100),
            "t4" => ("Tesla T4", 75, 40, 16, 64, 4, Rule::A100),
            "a100" => ("NVIDIA A100", 80, 108, 40, 163, 40, Rule::A100),
            "rtx4090" => ("NVIDIA GeForce RTX 4090", 89, 128, 24, 99, 72, Rule::ADA),
            "h100" => ("NVIDIA H100", 90, 132, 80, 227, 50, Rule::H100),
            "rtx5090" => ("NVIDIA GeForce RTX 5090", 120, 170, 32, 99, 96, Rule::H100),
            _ => {
                let report =
                    format!("no GPU `{name}`: choose v100, t4, a100, rtx4090, h100 or rtx5090");
                return Err(Status::InvalidValue.because(report));
            }
        };
        Ok(Gpu {
            name: format!("{model} (simulated)"),
            arch,
            memory: memory_gb << 30,
            multiprocessors: 2,
            true_multiprocessors,
            max_shared: shared_kb << 10,
            l2_cache: l2_mb << 20,
            driver: 13000,
            count: 1,
            seed: 0,
            rule,
            counts: None,
            wrong: None,
            exclusive: None,
        })
    }

    pub(crate) fn from_env() -> Result<Gpu> {
        let gpu = Gpu::named(&setting("HALFSTEP_SIM_GPU", "a100".to_string())?)?;
        let counts = env::var_os("HALFSTEP_SIM_COUNTS").filter(|path| !path.is_empty());
        let multiprocessors = match env::var("HALFSTEP_SIM_MULTIPROCESSORS").as_deref() {
            Ok("true") => gpu.true_multiprocessors,
            _ => setting("HALFSTEP_SIM_MULTIPROCESSORS", gpu.multiprocessors)?,
        };
        if multiprocessors == 0 {
            return Err(Status::InvalidValue.because("a card needs at least one multiprocessor"));
        }
        Ok(Gpu {
            multiprocessors,
            counts: counts.map(|path| Log::open(path.as_ref())).transpose()?,
            count: setting("HALFSTEP_SIM_GPUS", gpu.count)?,
            driver: setting("HALFSTEP_SIM_DRIVER", gpu.driver)?,
            memory: setting("HALFSTEP_SIM_MEMORY", gpu.memory)?,
            wrong: env::var("HALFSTEP_SIM_WRONG").ok().filter(|part| !part.is_empty()),
            exclusive: env::var_os("HALFSTEP_SIM_EXCLUSIVE")
                .filter(|path| !path.is_empty())
                .map(PathBuf::from),
            seed: setting("HALFSTEP_SIM_SEED", gpu.seed)?,
            ..gpu
        })
    }

    /// In exclusive-process mode, keeps other processes from a card until the result is dropped.
    pub(crate) fn claim(&self, ordinal: i32) -> Result<Option<File>> {
        let Some(mut path) = self.exclusive.clone() else { return Ok(None) };
        if ordinal > 0 {
            path.as_mut_os_string().push(format!(".{ordinal}"));
        }
        let file = File::options().append(true).create(true).open(&path).map_err(|error| {
            Status::InvalidValue.because(format!("cannot open the lock {path:?}: {error}"))
        })?;
        file.try_lock().map_err(|_| {
            Status::DeviceUnavailable
                .because("another process has the card, in exclusive-process mode")
        })?;
        Ok(Some(file))
    }

    /// The shared memory that the driver takes beside each block's own.
    pub(crate) fn reserved_shared(&self) -> u32 {
        if self.arch >= 80 { 1024 } else { 0 }
    }

    /// The value of a `CUdevice_attribute`.
    pub(crate) fn attribute(&self, attribute: u32) -> Result<u32> {
        let reserved_shared = self.reserved_shared();
        Ok(match attribute {
            1 => MAX_THREADS,
            2..=4 => MAX_BLOCK[attribute as usize - 2],
            5..=7 => MAX_GRID[attribute as usize - 5],
            8 => DEFAULT_SHARED,
            10 => 32, // WARP_SIZE
            12 | 82 => MAX_REGISTERS,
            16 => self.multiprocessors,
            38 => self.l2_cache,
            75 => self.arch / 10,
            76 => self.arch % 10,
            81 => self.max_shared + reserved_shared, // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
            97 => self.max_shared,
            111 => reserved_shared,
            115 => 0,                          // MEMORY_POOLS_SUPPORTED
            120 => u32::from(self.arch >= 90), // CLUSTER_LAUNCH
            _ => {
                let report = format!("device attribute {attribute} is not simulated");
                return Err(Status::NotSupported.because(report));
            }
        })
    }
}

fn setting<T: std::str::FromStr>(name: &str, default: T) -> Result<T> {
    match env::var(name) {
        Ok(text) if !text.is_empty() => text
            .parse()
            .map_err(|_| Status::InvalidValue.because(format!("{name}={text} is not a number"))),
        _ => Ok(default),
    }
}
