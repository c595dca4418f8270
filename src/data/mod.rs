//! Datasets that fit in tensors, and loading batches ahead of the steps that need them.

mod dataset;
mod prefetch;

use std::cell::Cell;
use std::time::{Duration, Instant};

pub use dataset::Dataset;
pub use prefetch::{Batch, Prefetch};

use crate::Phase;
use crate::tensor::launch::Record;

thread_local!(static WAITED: Cell<Duration> = Cell::default());

/// Runs `fetch`, and counts its time as a wait for data in a [run](crate::lab::Run) and a
/// [profile](crate::lab::profile). A [`Dataset`] and a [`Prefetch`] do so themselves.
pub fn loading<R>(fetch: impl FnOnce() -> R) -> R {
    if Phase::current() == Phase::Data {
        return fetch();
    }
    let start = Instant::now();
    let result = Phase::Data.during(fetch);
    let waited = start.elapsed();
    WAITED.set(WAITED.get() + waited);
    Record::with(|record| record.waits.push((start, waited)));
    result
}

/// Takes time out of this thread's wait, if no faster loader could have saved it.
fn excuse(time: Duration) {
    WAITED.set(WAITED.get().saturating_sub(time));
}

/// How long this thread has waited for data since the last call.
pub(crate) fn take_wait() -> Duration {
    WAITED.take()
}
