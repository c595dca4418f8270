//! The activations of one [`offload`](crate::offload) scope, on their way to the host and back.
//!
//! They leave the GPU while the next scope computes. The backward pass asks for them again when it
//! reaches that next scope, so that they have arrived by the time they are needed.

use std::sync::Weak;

use parking_lot::Mutex;

use crate::Result;
use crate::base::shape::Layout;
use crate::tensor::SavedTensor;
use crate::tensor::pinned::{InFlight, PinnedTensor};

/// The tensors that one op saved. A slot is empty if backward will not need its tensor.
pub(super) type Slots = Vec<Option<SavedTensor>>;

#[derive(Default)]
pub(super) struct OffloadedActivations {
    /// What each op saved. While the activations are on the host, only weights remain here.
    pub saved: Vec<Slots>,
    views: Vec<OffloadedView>,
    /// The host's copy of each distinct storage.
    storages: Vec<PinnedTensor>,
    /// The device's storages, which are kept while they are copied to the host.
    pub leaving: Vec<InFlight>,
    /// The device's storages that are being filled from the host.
    returning: Vec<InFlight>,
    /// The scope before this one, which backward will need next.
    pub previous: Weak<Mutex<Self>>,
}

/// Says how to rebuild a saved tensor from one of the offloaded storages.
struct OffloadedView {
    op: usize,
    slot: usize,
    storage: usize,
    layout: Layout,
}

impl OffloadedActivations {
    /// Starts to copy every saved tensor except the weights to the host.
    pub fn send(&mut self) -> Result<()> {
        let mut sent = Vec::new();
        for (op, slots) in self.saved.iter_mut().enumerate() {
            for (slot, saved) in slots.iter_mut().enumerate() {
                let is_activation = |x: &&SavedTensor| x.owner().is_none() && !x.is_sharded();
                let Some(x) = saved.as_ref().filter(is_activation) else { continue };
                // A storage that is in flight stays alive, so no other storage can get its id.
                let storage =
                    sent.iter().position(|&id| id == x.storage_id()).unwrap_or(sent.len());
                if storage == sent.len() {
                    let (pinned, leaving) = PinnedTensor::of(&x.whole())?;
                    sent.push(x.storage_id());
                    self.storages.push(pinned);
                    self.leaving.push(leaving);
                }
                self.views.push(OffloadedView { op, slot, storage, layout: x.layout.clone() });
                *saved = None;
            }
        }
        Ok(())
    }

    /// Starts to copy the activations back, unless they are still on the device or on their way.
    fn prefetch(&mut self) -> Result<()> {
        if self.returning.is_empty() && self.leaving.is_empty() {
            self.returning =
                self.storages.iter_mut().map(PinnedTensor::fetch).collect::<Result<_>>()?;
        }
        Ok(())
    }

    /// Gives up what the op with this number saved. The first call brings the whole scope back.
    pub fn take(&mut self, op: usize) -> Result<Slots> {
        if !self.storages.is_empty() {
            self.prefetch()?;
            let arrived =
                self.returning.drain(..).chain(self.leaving.drain(..)).map(InFlight::land);
            let storages = arrived.collect::<Result<Vec<_>>>()?;
            for OffloadedView { op, slot, storage, layout } in self.views.drain(..) {
                self.saved[op][slot] = Some(SavedTensor::new(&storages[storage].view(layout)));
            }
            self.storages.clear();
            self.previous.upgrade().map_or(Ok(()), |previous| previous.lock().prefetch())?;
        }
        Ok(std::mem::take(&mut self.saved[op]))
    }
}
