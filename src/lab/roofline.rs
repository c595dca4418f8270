//! What a device can do at best, measured.

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use parking_lot::Mutex;
use serde::Serialize;

use crate::device::{Grid, Timestamp, parallel};
use crate::ops::matmul::tile::Tile;
use crate::tensor::map;
use crate::{DType, Device, Launch, Precision, Result, Tensor, threads};

/// More than the last cache of most processors.
const CPU_CACHE_BYTES: usize = 64 << 20;

/// What limits a kernel, by the roofline model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Bound {
    /// Moving its bytes takes longer.
    Memory,
    /// Its operations take longer.
    Arithmetic,
}

/// A device's peak rates. Arithmetic is that of independent multiply-adds on registers, in
/// operations a second, by the instructions that the matmul uses, or 0 in a format that it lacks.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Roofline {
    /// In FP32.
    pub fp32: f64,
    /// In TF32.
    pub tf32: f64,
    /// In BF16.
    pub bf16: f64,
    /// In FP16.
    pub fp16: f64,
    /// Bytes read and written a second, in a copy that is too large for the caches.
    pub bandwidth: f64,
}

/// Two buffers, each some times as large as the device's last cache.
pub(super) struct Copier(Tensor, Tensor);

impl Copier {
    pub fn new(device: Device, caches: usize) -> Result<Self> {
        let len = caches * device.gpu()?.map_or(CPU_CACHE_BYTES, |gpu| gpu.cache_bytes) / 4;
        let buffer = || Tensor::empty(&[len], DType::F32, device);
        Ok(Self(buffer()?, buffer()?))
    }

    /// Copies one to the other, and gives the bytes moved.
    pub fn run(&self) -> Result<usize> {
        match self.0.device().gpu()? {
            Some(gpu) => gpu.copy(self.1.address(), self.0.address(), 4 * self.0.len())?,
            None => map::copy(&self.0, &self.1)?,
        }
        Ok(8 * self.0.len())
    }
}

/// The best rate of several runs. `work` is asked for more turns until a run takes 10 ms.
fn rate(device: Device, work: impl Fn(usize) -> Result<usize>) -> Result<f64> {
    let (mut turns, mut best, mut long_runs) = (1, 0f64, 0);
    work(turns)?;
    while long_runs < 25 {
        let before = Timestamp::now(device)?;
        let amount = work(turns)?;
        let seconds = Timestamp::now(device)?.since(&before)?;
        if seconds < 0.01 && turns < 1 << 28 {
            turns *= 2;
        } else {
            (best, long_runs) = (best.max(amount as f64 / seconds), long_runs + 1);
        }
    }
    Ok(best)
}

fn arithmetic(device: Device, precision: Precision) -> Result<f64> {
    let Some(gpu) = device.gpu()? else {
        let tile = Tile::<f32>::for_factors(precision.dtype());
        return rate(device, |turns| {
            parallel(threads(), |_| _ = tile.spin(turns));
            Ok(threads() * turns * tile.spin(1))
        });
    };
    if device.require(precision).is_err() {
        return Ok(0.0);
    }
    let on_hopper = gpu.is_hopper() && precision.dtype().size() == 2;
    let (file, per_block, shared_bytes) =
        if on_hopper { ("hopper_peak", 128, 32 << 10) } else { ("peak", 256, 0) };
    // These mirror the kernels: a thread's operations in one turn.
    let per_turn = match precision {
        _ if on_hopper => 2 * 64 * 256 * 64 / 128,
        Precision::FP32 => 2 * 64,
        Precision::TF32 => 8 * 2 * 16 * 8 * 8 / 32,
        _ => 8 * 2 * 16 * 8 * 16 / 32,
    };
    let grid = Grid { blocks: [6 * gpu.multiprocessors, 1, 1], threads: per_block, shared_bytes };
    let out = Tensor::empty(&[grid.blocks[0] * grid.threads], DType::F32, device)?;
    rate(device, |turns| {
        gpu.launch(file, &format!("{file}_{precision}"), grid, &[&(turns as u32), &out.address()])?;
        Ok(out.len() * turns * per_turn)
    })
}

impl Roofline {
    /// Measures the device in a second or two, once for each number of threads.
    pub fn of(device: Device) -> Result<Self> {
        static KNOWN: LazyLock<Mutex<HashMap<(Device, usize), Roofline>>> =
            LazyLock::new(Mutex::default);
        let mut known = KNOWN.lock();
        if let Some(roofline) = known.get(&(device, threads())) {
            return Ok(*roofline);
        }
        let (fp32, copier) = (arithmetic(device, Precision::FP32)?, Copier::new(device, 2)?);
        let peak = |precision: Precision| {
            let widened =
                device == Device::Cpu && !Tile::<f32>::for_factors(precision.dtype()).pairs;
            if widened { Ok(fp32) } else { arithmetic(device, precision) }
        };
        let roofline = Self {
            fp32,
            tf32: peak(Precision::TF32)?,
            bf16: peak(Precision::BF16)?,
            fp16: peak(Precision::FP16)?,
            bandwidth: rate(device, |turns| (0..turns).map(|_| copier.run()).sum())?,
        };
        Ok(*known.entry((device, threads())).or_insert(roofline))
    }

    /// The least seconds that these kernels could take, and what sets most of that.
    pub fn floor<'a>(&self, launches: impl IntoIterator<Item = &'a Launch>) -> (f64, Bound) {
        let (mut moving, mut computing) = (0.0, 0.0);
        for launch in launches {
            let peak = match launch.precision {
                Precision::TF32 => self.tf32,
                Precision::BF16 => self.bf16,
                Precision::FP16 => self.fp16,
                _ => self.fp32,
            };
            let (bytes, flops) = (launch.bytes as f64 / self.bandwidth, launch.flops as f64 / peak);
            let sum = if bytes > flops { &mut moving } else { &mut computing };
            *sum += bytes.max(flops);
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
        let [fp32, tf32, bf16, fp16, bandwidth] =
            [self.fp32, self.tf32, self.bf16, self.fp16, self.bandwidth].map(|rate| rate / 1e9);
        write!(f, "GFLOP/s of {fp32:.1} in fp32, {tf32:.1} in tf32, {bf16:.1} in bf16 and ")?;
        write!(f, "{fp16:.1} in fp16; {bandwidth:.1} GB/s in a copy")
    }
}
