//! Fitting a model into a device's memory.
//!
//! [`needs`] counts the bytes that some training steps would take, without running them. [`fit`]
//! uses it to find how much must be recomputed or offloaded to stay under a limit.
//!
//! ```
//! use halfstep::memory::{self, Savings};
//! use halfstep::nn::{Layer, Linear, Module};
//! use halfstep::optim::{AdamW, Optimizer};
//! use halfstep::{Device, Tensor};
//!
//! let device = Device::Cpu;
//! let two_steps = |savings: Savings| {
//!     let blocks = (0..8).map(|_| Linear::new(256, 256, device)).collect::<Result<Vec<_>, _>>()?;
//!     let mut optimizer = Optimizer::new(blocks.parameters(), AdamW::new(1e-3));
//!     for _ in 0..2 {
//!         let mut x = Tensor::randn(&[8192, 256], device)?;
//!         for (i, block) in blocks.iter().cloned().enumerate() {
//!             x = savings.block(i, &x, move |x| block.forward(x)?.gelu()?.tanh())?;
//!         }
//!         optimizer.backward(&x.mean(..)?)?;
//!         optimizer.step()?;
//!     }
//!     Ok(())
//! };
//! let plain = memory::needs(device, || two_steps(Savings::NONE))?;
//! let limit = plain.reserved * 4 / 5;
//! let (savings, needed) = memory::fit(device, limit, Savings::NONE, 8, two_steps)?;
//! assert!((1..8).contains(&savings.recomputed) && needed.reserved <= limit);
//! # Ok::<(), halfstep::Error>(())
//! ```

use serde::Serialize;

use crate::base::error::require;
pub use crate::device::Memory;
use crate::device::dry_run;
use crate::ranks::ASSUMED_COUNT;
use crate::{Device, Result, Tensor, offload, recompute};

/// What a model recomputes and offloads to save memory. These cost time, but the results of
/// training keep the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Savings {
    /// The number of blocks, counted from the first, that [`recompute`] their activations.
    pub recomputed: usize,
    /// The number of blocks, counted from the first, that [`offload`] their saved activations.
    pub offloaded: usize,
    /// Whether to [offload the optimizer](crate::optim::Optimizer::offload).
    pub optimizer: bool,
}

impl Savings {
    /// Nothing is recomputed or offloaded.
    pub const NONE: Self = Self { recomputed: 0, offloaded: 0, optimizer: false };
    /// Every block is recomputed.
    pub const RECOMPUTE: Self = Self { recomputed: usize::MAX, ..Self::NONE };

    /// Runs `body`, which is block number `index` of a model, on `input`. The block is recomputed
    /// or offloaded if these savings include it.
    pub fn block<T>(
        self,
        index: usize,
        input: &Tensor,
        body: impl Fn(&Tensor) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let run = || if index < self.recomputed { recompute(input, body) } else { body(input) };
        if index < self.offloaded { offload(run) } else { run() }
    }
}

/// Returns the byte counts of `device` at the moment when `work` needs the most memory there. Their
/// field `reserved` is the smallest [limit](Device::limit_memory) under which `work` can run.
///
/// `work` is a dry run on a thread of its own, much as on PyTorch's `meta` device: no kernel runs,
/// tensors take no memory, and their elements read as 0. So it is quick at any size. `work` must
/// make all the tensors that it uses. To measure training it should take two steps, because an
/// optimizer's moments are only made at the end of the first.
///
/// A dry run changes nothing outside itself. It writes no file or log, and using a model or an
/// optimizer that was made outside it is an error.
///
/// ```
/// use halfstep::{Device, Tensor, memory};
///
/// let terabyte = || Tensor::randn(&[1 << 19, 1 << 19], Device::Cpu).map(drop);
/// assert_eq!(memory::needs(Device::Cpu, terabyte)?.peak, 1 << 40);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn needs(device: Device, work: impl FnOnce() -> Result<()> + Send) -> Result<Memory> {
    // A dry run inside another assumes the same ranks.
    needs_assuming(ASSUMED_COUNT.get(), device, work)
}

/// Returns what [`needs`] would on each of so many [`ranks`](crate::ranks), however many there really
/// are. Inside `work`, this process is the first of them.
///
/// ```
/// use halfstep::nn::{Linear, shard_weights};
/// use halfstep::{Device, memory};
///
/// let layer = |_| Linear::new(1024, 1024, Device::Cpu);
/// let build = || shard_weights(|| (0..64).map(layer).collect::<Result<Vec<_>, _>>()).map(drop);
/// let alone = memory::needs(Device::Cpu, build)?;
/// assert!(memory::needs_among(8, Device::Cpu, build)?.peak < alone.peak / 4);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn needs_among(
    ranks: usize,
    device: Device,
    work: impl FnOnce() -> Result<()> + Send,
) -> Result<Memory> {
    require!(ranks > 0, "needs_among", "there must be at least one rank");
    needs_assuming(Some(ranks), device, work)
}

fn needs_assuming(
    ranks: Option<usize>,
    device: Device,
    work: impl FnOnce() -> Result<()> + Send,
) -> Result<Memory> {
    dry_run(device, || {
        ASSUMED_COUNT.set(ranks);
        work()
    })
}

/// Finds the smallest savings with which `work` [`needs`] at most `limit` bytes, and returns them
/// with what `work` then needs. The [module's page](self) has an example.
///
/// Starting from `least`, it recomputes more and more of the model's `blocks`. On a GPU it then
/// offloads the optimizer, and then more and more blocks. If nothing fits, it returns the largest
/// savings, so compare the result's `reserved` with the limit.
pub fn fit(
    device: Device,
    limit: usize,
    least: Savings,
    blocks: usize,
    work: impl Fn(Savings) -> Result<()> + Sync,
) -> Result<(Savings, Memory)> {
    let mut savings = least;
    // With hundreds of blocks, each try adds several, which bounds the number of dry runs.
    let add_blocks = |count: &mut usize| *count = blocks.min(*count + blocks.div_ceil(128));
    loop {
        let memory = needs(device, || work(savings))?;
        let is_over = memory.reserved > limit;
        let should_offload = is_over && device != Device::Cpu;
        if is_over && savings.recomputed < blocks {
            add_blocks(&mut savings.recomputed);
        } else if should_offload && !savings.optimizer {
            savings.optimizer = true;
        } else if should_offload && savings.offloaded < blocks {
            add_blocks(&mut savings.offloaded);
        } else {
            return Ok((savings, memory));
        }
    }
}
