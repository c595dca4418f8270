//! What Hopper's kernels need from the host: tensor maps, and a trial before their first use.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt;
use std::io::Write;

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::Gpu;
use super::threads::on_own_thread;
use crate::{Error, Result, scoped};

thread_local!(static PORTABLE: RefCell<bool> = const { RefCell::new(false) });

/// Runs `body` on the portable kernels, where a GPU also has its own. The environment variable
/// `HALFSTEP_KERNELS=portable` does the same for a whole process.
pub fn with_portable_kernels<R>(body: impl FnOnce() -> R) -> R {
    scoped::with(&PORTABLE, true, body).0
}

/// How much of Hopper's own instruction set is in use. Each level adds to the one before, and all
/// that are above `Portable` give the same bits.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Level {
    Portable,
    /// Kernels use `wgmma`, and the copy engine loads their operands.
    Basic,
    /// The copy engine also stores the matmul's results.
    Stores,
    /// Pairs of blocks form clusters, which share their loads by multicast.
    Clusters,
    /// A kernel sets itself up while the one before it ends: programmatic dependent launch.
    Overlap,
}

impl Level {
    const ALL: [Self; 5] =
        [Self::Portable, Self::Basic, Self::Stores, Self::Clusters, Self::Overlap];

    /// The highest that `HALFSTEP_KERNELS` allows.
    pub(super) fn from_environment() -> Result<Self, String> {
        let choice = std::env::var_os("HALFSTEP_KERNELS").unwrap_or_default();
        let most = match choice.to_string_lossy().trim().to_lowercase().as_str() {
            "" | "auto" => Some(Self::Overlap),
            name => Self::ALL.into_iter().find(|level| level.to_string() == name),
        };
        let known = Self::ALL.map(|level| level.to_string()).join(", ");
        most.ok_or(format!("HALFSTEP_KERNELS is {choice:?}, not {known} or auto"))
    }

    fn below(self) -> Self {
        Self::ALL[(self as usize).saturating_sub(1)]
    }
}

/// The name that `HALFSTEP_KERNELS` takes.
impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["portable", "hopper-basic", "hopper-stores", "hopper-clusters", "hopper"];
        f.pad(names[*self as usize])
    }
}

pub(super) struct Hopper {
    level: Mutex<Level>,
    /// The kernels that have passed their trial at that level.
    proven: Mutex<HashSet<String>>,
}

impl Hopper {
    pub fn new(capability: (i32, i32), most: Level) -> Self {
        let level = if capability == (9, 0) { most } else { Level::Portable };
        Self { level: level.into(), proven: Mutex::default() }
    }
}

/// Mirrors `TensorMap` in `kernels/hopper.cuh`.
#[repr(C, align(128))]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct TensorMap([u64; 16]);

impl TensorMap {
    /// Of 16-bit matrices with contiguous, aligned rows, for boxes of 64 columns with a swizzle of 128 bytes. The axes
    /// are the columns, the rows and two more, each with its size and stride. `None` if the copy engine
    /// cannot take them, as when one repeats by a broadcast.
    pub fn new(gpu: &Gpu, box_rows: u32, address: u64, axes: [(usize, usize); 4]) -> Option<Self> {
        let (sizes, mut map) = (axes.map(|(size, _)| size as u64), Self([0; 16]));
        let row = (2 * sizes[0]).next_multiple_of(16);
        // The stride of an axis of one entry is never used, but it is checked.
        let strides = [1, 2, 3].map(|i| if sizes[i] == 1 { row } else { 2 * axes[i].1 as u64 });
        let fits = sizes.iter().all(|&size| size < 1 << 30)
            && strides.iter().all(|stride| (2 * sizes[0]..1 << 40).contains(stride));
        // The tensors of a dry run have no address that the driver could describe.
        if super::is_dry() {
            return fits.then_some(map);
        }
        gpu.bind().ok().filter(|()| fits)?;
        // SAFETY: the map has the driver's size and alignment, and each array the length for rank 4.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                4,
                address as *mut _,
                sizes.as_ptr(),
                strides.as_ptr(),
                [64, box_rows, 1, 1].as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result().ok().map(|()| map)
    }
}

impl Gpu {
    /// The level of the kernels that this thread is to use.
    pub fn level(&self) -> Level {
        if PORTABLE.with_borrow(|x| *x) { Level::Portable } else { *self.hopper.level.lock() }
    }

    /// Whether this thread is to use Hopper's kernels.
    pub fn is_hopper(&self) -> bool {
        self.level() > Level::Portable
    }

    /// Runs `body` where no profile, graph, random stream or peak of memory sees it.
    pub fn aside<R: Send>(&self, body: impl FnOnce() -> R + Send) -> R {
        let portable = PORTABLE.with_borrow(|x| *x);
        self.pool.keeping_peaks(|| on_own_thread(|| scoped::with(&PORTABLE, portable, body).0))
    }

    /// Whether to use the Hopper kernel `name`. The first time, `agrees` holds it against the
    /// portable one. For as long as that fails, the whole GPU goes down a [`Level`].
    pub fn trusts(&self, name: &str, agrees: impl Fn() -> Result<bool> + Sync) -> Result<bool> {
        let mut proven = self.hopper.proven.lock();
        if !self.is_hopper() || super::is_dry() || proven.contains(name) {
            return Ok(self.is_hopper());
        }
        // An earlier fault must not be laid on the trial.
        self.synchronize()?;
        let mut first_failure = None;
        while self.is_hopper() {
            let Some(why) = self.failure(name, &agrees)? else { break };
            first_failure.get_or_insert(why);
            let lower = self.level().below();
            *self.hopper.level.lock() = lower;
            proven.clear();
        }
        if let Some(why) = first_failure {
            let level = self.level();
            _ = writeln!(
                std::io::stderr(),
                "warning: {name} did not pass its trial: {why}. Using the {level} kernels from here on"
            );
        }
        Ok(self.is_hopper() && proven.insert(name.into()))
    }

    /// Runs a trial, and says why it failed, if it did.
    fn failure(
        &self,
        name: &str,
        agrees: impl Fn() -> Result<bool> + Send,
    ) -> Result<Option<String>> {
        match self.aside(agrees) {
            Ok(true) => Ok(None),
            Ok(false) => Ok(Some("its result differs from the portable kernel's".into())),
            // A trap spoils the whole context, while a refusal leaves it as it was.
            Err(Error::Cuda(why)) if self.synchronize().is_err() => Err(Error::Cuda(format!(
                "{why}, in the trial of {name}; set HALFSTEP_KERNELS={}",
                self.level().below()
            ))),
            Err(Error::Cuda(why)) => Ok(Some(format!("it failed {why}"))),
            Err(error) => Err(error),
        }
    }
}
