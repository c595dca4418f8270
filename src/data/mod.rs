//! Datasets that fit in tensors, and loading batches ahead of the steps that need them.

mod dataset;
mod prefetch;

use std::time::Instant;

pub use dataset::Dataset;
pub use prefetch::{Batch, Prefetch};

use crate::Phase;
use crate::tensor::Context;
use crate::tensor::observer::{self, Wait};

/// Runs `fetch`, and counts its time as a wait for data in a [run](crate::lab::Run) and a
/// [profile](crate::lab::profile). Wrap your own loader in it; a [`Dataset`] and a [`Prefetch`]
/// already count their time.
///
/// ```
/// use halfstep::{Device, Tensor, data};
///
/// let batch = data::loading(|| Tensor::from_slice(&[1f32, 2.0], &[2], Device::Cpu))?;
/// assert_eq!(batch.len(), 2);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn loading<R>(fetch: impl FnOnce() -> R) -> R {
    let context = Context::current();
    // An enclosing call already counts this time.
    if context.phase == Phase::Data {
        return fetch();
    }
    let start = Instant::now();
    let result = Context { phase: Phase::Data, ..context }.enter(fetch);
    let waited = start.elapsed();
    Wait::Data.update(|total| *total += waited);
    observer::notify(|observer| observer.on_wait(start, waited));
    result
}
