//! What Hopper's kernels need from the host: tensor maps, and a trial before their first use.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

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

pub(super) struct Hopper {
    enabled: AtomicBool,
    /// The kernels that have passed their trial.
    proven: Mutex<HashSet<String>>,
}

impl Hopper {
    pub fn new(capability: (i32, i32)) -> Result<Self, String> {
        let choice = std::env::var_os("HALFSTEP_KERNELS").unwrap_or_default().to_ascii_lowercase();
        let enabled = match choice.to_str() {
            Some("" | "auto") => capability == (9, 0),
            Some("portable") => false,
            _ => return Err(format!("HALFSTEP_KERNELS is {choice:?}, not portable or auto")),
        };
        Ok(Self { enabled: enabled.into(), proven: Mutex::default() })
    }
}

/// Mirrors `TensorMap` in `kernels/hopper.cuh`.
#[repr(C, align(64))]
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
    /// Whether this thread is to use Hopper's kernels.
    pub fn is_hopper(&self) -> bool {
        self.hopper.enabled.load(Relaxed) && !PORTABLE.with_borrow(|portable| *portable)
    }

    /// Whether to use the Hopper kernel `name`. The first time, `agrees` holds it against the portable
    /// one. That runs on a thread of its own, which no profile, graph or random stream sees.
    pub fn trusts(&self, name: &str, agrees: impl FnOnce() -> Result<bool> + Send) -> Result<bool> {
        let mut proven = self.hopper.proven.lock();
        if !self.is_hopper() || super::is_dry() || proven.contains(name) {
            return Ok(self.is_hopper());
        }
        // An earlier fault must not be laid on the trial.
        self.synchronize()?;
        let why = match on_own_thread(agrees) {
            Ok(true) => return Ok(proven.insert(name.into())),
            Ok(false) => "its result differs from the portable kernel's".into(),
            // A trap spoils the whole context, while a refusal leaves it as it was.
            Err(Error::Cuda(why)) if self.synchronize().is_err() => {
                return Err(Error::Cuda(format!(
                    "{why}, in the trial of {name}; set HALFSTEP_KERNELS=portable"
                )));
            }
            Err(Error::Cuda(why)) => format!("it failed {why}"),
            Err(error) => return Err(error),
        };
        self.hopper.enabled.store(false, Relaxed);
        _ = writeln!(
            std::io::stderr(),
            "warning: {name} did not pass its trial: {why}. Using the portable kernels from here on"
        );
        Ok(false)
    }
}
