//! Keeping saved activations in host memory between the two passes.

use std::sync::Arc;

use parking_lot::Mutex;

use super::offloaded::OffloadedActivations;
use super::saved::SAVING;
use crate::Result;
use crate::base::scoped;

/// Runs `body` on a GPU, and keeps what its ops save for the backward pass in pinned host memory. The
/// gradients have the same bits as without it. On the CPU it is an error.
///
/// Give each block of a model its own call: one block's activations are copied while the next
/// computes, so about two blocks' are on the device at a time. Around [`recompute`](crate::recompute), it
/// moves only that one's input.
///
/// ```
/// use halfstep::{Device, Tensor, offload};
///
/// if let Ok(gpu) = Device::own_gpu() {
///     let x = Tensor::randn(&[64, 64], gpu)?.tracked()?;
///     let y = offload(|| x.matmul(&x)?.gelu())?;
///     assert_eq!(y.sum(..)?.gradients(&[&x])?[0].shape(), [64, 64]);
/// }
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn offload<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let scope = Arc::<Mutex<OffloadedActivations>>::default();
    let result = scoped::with_field(&SAVING, |x| &mut x.offloading, Some(scope.clone()), body).0?;
    let mut own = scope.lock();
    if !own.saved.is_empty() {
        own.previous = SAVING
            .with_borrow_mut(|x| std::mem::replace(&mut x.last_offloaded, Arc::downgrade(&scope)));
        // The previous scope was copied while this one computed, so its device memory can be reused.
        if let Some(previous) = own.previous.upgrade() {
            previous.lock().leaving.clear();
        }
        own.send()?;
    }
    Ok(result)
}
