//! Fitting a model into a device's memory, from byte counts.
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
//! let free = memory::needs(device, || two_steps(Savings::NONE))?;
//! let (savings, _) = memory::fit(device, free.reserved * 4 / 5, Savings::NONE, 8, two_steps)?;
//! assert!((1..8).contains(&savings.recomputed));
//! # Ok::<(), halfstep::Error>(())
//! ```

use serde::Serialize;

pub use crate::device::Memory;
use crate::device::dry_run;
use crate::{Device, Result, Tensor, offload, recompute};

/// What a model gives up to save memory. None of it changes a bit of the training.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Savings {
    /// How many blocks, from the first, [`recompute`] their activations.
    pub recomputed: usize,
    /// How many blocks, from the first, [`offload`] what they save.
    pub offloaded: usize,
    /// Whether to [offload the optimizer](crate::optim::Optimizer::offload).
    pub optimizer: bool,
}

impl Savings {
    /// Everything stays on the device.
    pub const NONE: Self = Self { recomputed: 0, offloaded: 0, optimizer: false };
    /// Every block is recomputed.
    pub const RECOMPUTE: Self = Self { recomputed: usize::MAX, ..Self::NONE };

    /// Runs block number `index` of a model, as these say.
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

/// The byte counts of `device` at the moment when `work` needs the most of it. `reserved` is the least
/// [limit](Device::limit_memory) under which it runs.
///
/// This is a dry run, on a thread of its own: no kernel runs, tensors take no memory, and all read as 0. So it is
/// quick, whatever their size. `work` must make all the tensors that it uses, and take two steps, since an optimizer's
/// moments come in the first.
///
/// It changes nothing outside itself. No file or log is written, and using a model or an optimizer
/// that was made outside it is an error.
pub fn needs(device: Device, work: impl FnOnce() -> Result<()> + Send) -> Result<Memory> {
    dry_run(device, work)
}

/// The least savings, from `least` up, with which `work` [`needs`] at most `limit` bytes, and what it then needs. It
/// recomputes ever more of the `blocks`; then, on a GPU, it offloads the optimizer, and then ever more blocks. If
/// nothing fits, it gives the last of those.
pub fn fit(
    device: Device,
    limit: usize,
    least: Savings,
    blocks: usize,
    work: impl Fn(Savings) -> Result<()> + Sync,
) -> Result<(Savings, Memory)> {
    let mut savings = least;
    loop {
        let memory = needs(device, || work(savings))?;
        // A model of hundreds of blocks goes in strides.
        let more = |count: usize| blocks.min(count + blocks.div_ceil(128));
        let can_offload = device != Device::Cpu;
        match savings {
            _ if memory.reserved <= limit => return Ok((savings, memory)),
            Savings { recomputed, .. } if recomputed < blocks => {
                savings.recomputed = more(recomputed)
            }
            Savings { optimizer: false, .. } if can_offload => savings.optimizer = true,
            Savings { offloaded, .. } if can_offload && offloaded < blocks => {
                savings.offloaded = more(offloaded)
            }
            _ => return Ok((savings, memory)),
        }
    }
}
