//! Measuring the peak rates of a device, which bound the speed of any kernel on it.

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use parking_lot::Mutex;
use serde::Serialize;

use crate::device::{Grid, Timestamp, parallel};
use crate::ops::matmul::tile::Tile;
use crate::tensor::map;
use crate::{DType, Device, Launch, Precision, Result, Tensor, threads};

/// This is larger than the last-level cache of most processors.
const CPU_CACHE_BYTES: usize = 64 << 20;

/// What limits a kernel, by the roofline model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Bound {
    /// Moving the kernel's bytes takes longer than its arithmetic.
    Memory,
    /// The kernel's arithmetic takes longer than moving its bytes.
    Arithmetic,
}

/// A device's measured peak rates.
///
/// Arithmetic is measured with independent multiply-adds on registers, using the instructions that
/// the matmul uses. The rate is 0 for a format that the device lacks.
///
/// ```
/// use halfstep::lab::Roofline;
/// use halfstep::{Device, Tensor, record_launches};
///
/// let x = Tensor::randn(&[64, 64], Device::Cpu)?;
/// let (_, launches) = record_launches(|| x.matmul(&x))?;
/// let roofline = Roofline::of(Device::Cpu)?;
/// let (seconds, bound) = roofline.floor(&launches);
/// println!("The product is bound by {bound}, and takes at least {seconds} s.");
/// assert!(seconds >= 2.0 * 64.0 * 64.0 * 64.0 / roofline.fp32);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Roofline {
    /// Floating-point operations per second in FP32.
    pub fp32: f64,
    /// Floating-point operations per second in TF32.
    pub tf32: f64,
    /// Floating-point operations per second in BF16.
    pub bf16: f64,
    /// Floating-point operations per second in FP16.
    pub fp16: f64,
    /// Bytes read and written per second, in a copy that is too large for the caches.
    pub bandwidth: f64,
}

/// Two large buffers. Copying one to the other measures bandwidth, and evicts all else from the
/// caches.
pub(super) struct Copier {
    from: Tensor,
    to: Tensor,
}

impl Copier {
    /// Makes each buffer `caches` times as large as the device's last-level cache.
    pub fn new(device: Device, caches: usize) -> Result<Self> {
        let len = caches * device.gpu()?.map_or(CPU_CACHE_BYTES, |gpu| gpu.cache_bytes) / 4;
        let buffer = || Tensor::empty(&[len], DType::F32, device);
        Ok(Self { from: buffer()?, to: buffer()? })
    }

    /// Copies one buffer to the other, and returns the number of bytes that were read and written.
    pub fn run(&self) -> Result<usize> {
        let Self { from, to } = self;
        match from.device().gpu()? {
            Some(gpu) => gpu.copy(to.address(), from.address(), 4 * from.len())?,
            None => map::copy(from, to)?,
        }
        Ok(8 * from.len())
    }
}

/// Returns the best rate of 25 runs of `work`, which takes a number of iterations and returns the
/// amount that it did. The iterations are doubled until a run takes 10 ms.
fn rate(device: Device, work: impl Fn(usize) -> Result<usize>) -> Result<f64> {
    let mut iterations = 1;
    let mut best = 0f64;
    let mut long_runs = 0;
    work(iterations)?;
    while long_runs < 25 {
        let before = Timestamp::now(device)?;
        let amount = work(iterations)?;
        let seconds = Timestamp::now(device)?.since(&before)?;
        if seconds < 0.01 && iterations < 1 << 28 {
            iterations *= 2;
        } else {
            best = best.max(amount as f64 / seconds);
            long_runs += 1;
        }
    }
    Ok(best)
}

/// Measures the peak floating-point operations per second in `precision`.
fn arithmetic(device: Device, precision: Precision) -> Result<f64> {
    let Some(gpu) = device.gpu()? else {
        let tile = Tile::<f32>::for_factors(precision.dtype());
        return rate(device, |iterations| {
            parallel(threads(), |_| _ = tile.spin(iterations));
            Ok(threads() * iterations * tile.spin(1))
        });
    };
    if device.require(precision).is_err() {
        return Ok(0.0);
    }
    let on_hopper = gpu.is_hopper() && precision.dtype().size() == 2;
    let (file, per_block, shared_bytes) =
        if on_hopper { ("hopper_peak", 128, 32 << 10) } else { ("peak", 256, 0) };
    // These are the operations of one thread in one iteration, and must match the kernels.
    let flops_per_iteration = match precision {
        _ if on_hopper => 2 * 64 * 256 * 64 / 128,
        Precision::FP32 => 2 * 64,
        Precision::TF32 => 8 * 2 * 16 * 8 * 8 / 32,
        _ => 8 * 2 * 16 * 8 * 16 / 32,
    };
    let grid = Grid { blocks: [6 * gpu.multiprocessors, 1, 1], threads: per_block, shared_bytes };
    let out = Tensor::empty(&[grid.blocks[0] * grid.threads], DType::F32, device)?;
    rate(device, |iterations| {
        gpu.launch(
            file,
            &format!("{file}_{precision}"),
            grid,
            &[&(iterations as u32), &out.address()],
        )?;
        Ok(out.len() * iterations * flops_per_iteration)
    })
}

impl Roofline {
    /// Measures the device, which takes a second or two. The result is cached for each device and
    /// number of threads.
    pub fn of(device: Device) -> Result<Self> {
        static KNOWN: LazyLock<Mutex<HashMap<(Device, usize), Roofline>>> =
            LazyLock::new(Mutex::default);
        let mut known = KNOWN.lock();
        if let Some(roofline) = known.get(&(device, threads())) {
            return Ok(*roofline);
        }
        let fp32 = arithmetic(device, Precision::FP32)?;
        let copier = Copier::new(device, 2)?;
        let peak = |precision: Precision| {
            // A CPU without instructions for the format widens it, and so runs at its FP32 rate.
            let widened =
                device == Device::Cpu && !Tile::<f32>::for_factors(precision.dtype()).pairs;
            if widened { Ok(fp32) } else { arithmetic(device, precision) }
        };
        let roofline = Self {
            fp32,
            tf32: peak(Precision::TF32)?,
            bf16: peak(Precision::BF16)?,
            fp16: peak(Precision::FP16)?,
            bandwidth: rate(device, |iterations| (0..iterations).map(|_| copier.run()).sum())?,
        };
        Ok(*known.entry((device, threads())).or_insert(roofline))
    }

    /// Returns the least time in seconds that these kernels could take, and the resource that
    /// accounts for most of that time.
    pub fn floor<'a>(&self, launches: impl IntoIterator<Item = &'a Launch>) -> (f64, Bound) {
        let mut moving = 0.0;
        let mut computing = 0.0;
        for launch in launches {
            let peak = match launch.precision {
                Precision::TF32 => self.tf32,
                Precision::BF16 => self.bf16,
                Precision::FP16 => self.fp16,
                // FP8 tensor cores have twice the rate of 16 bits.
                Precision::FP8 => 2.0 * self.bf16,
                _ => self.fp32,
            };
            let to_move = launch.bytes as f64 / self.bandwidth;
            let to_compute = launch.flops as f64 / peak;
            if to_move > to_compute {
                moving += to_move
            } else {
                computing += to_move.max(to_compute)
            }
        }
        (moving + computing, if moving > computing { Bound::Memory } else { Bound::Arithmetic })
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Memory { "memory" } else { "arithmetic" })
    }
}

impl fmt::Display for Roofline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:.1} GFLOP/s in fp32, {:.1} in tf32, {:.1} in bf16 and {:.1} in fp16; {:.1} GB/s in a copy",
            self.fp32 / 1e9,
            self.tf32 / 1e9,
            self.bf16 / 1e9,
            self.fp16 / 1e9,
            self.bandwidth / 1e9
        )
    }
}
