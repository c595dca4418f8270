//! Keeping saved activations in host memory between the passes.
//!
//! What the ops of one scope save is a parcel. It leaves while the next scope computes, and the
//! backward pass asks for it as it begins on that next one.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::recompute::{Saved, Slots};
use crate::shape::Layout;
use crate::tensor::Held;
use crate::tensor::parked::{InFlight, Parked};
use crate::{Result, scoped};

#[derive(Default)]
pub(super) struct Parcel {
    /// By op. While the parcel is away, only weights are here.
    saved: Vec<Slots>,
    /// The op and the slot of each of the others, with its storage and its view of that.
    views: Vec<([usize; 2], usize, Layout)>,
    storages: Vec<Parked>,
    leaving: Vec<InFlight>,
    coming: Vec<InFlight>,
    previous: Weak<Mutex<Parcel>>,
}

thread_local! {
    static OPEN: RefCell<Option<Arc<Mutex<Parcel>>>> = RefCell::default();
    static LATEST: RefCell<Weak<Mutex<Parcel>>> = RefCell::default();
}

/// Puts what an op saved into the open parcel, if there is one.
pub(super) fn keep(slots: Slots) -> Saved {
    let Some(parcel) = OPEN.with_borrow(Clone::clone).filter(|_| !slots.is_empty()) else {
        return Saved::Here(slots);
    };
    let number = {
        let saved = &mut parcel.lock().saved;
        saved.push(slots);
        saved.len() - 1
    };
    Saved::Away(parcel, number)
}

impl Parcel {
    fn send(&mut self) -> Result<()> {
        let mut sent = Vec::new();
        for (op, slots) in self.saved.iter_mut().enumerate() {
            for (slot, held) in slots.iter_mut().enumerate() {
                let Some(x) = held.as_ref().filter(|x| x.owner().is_none()) else { continue };
                // Those in flight keep their storage, so no id comes twice.
                let storage =
                    sent.iter().position(|&id| id == x.storage_id()).unwrap_or(sent.len());
                if storage == sent.len() {
                    let (parked, leaving) = Parked::of(&x.whole())?;
                    sent.push(x.storage_id());
                    self.storages.push(parked);
                    self.leaving.push(leaving);
                }
                self.views.push(([op, slot], storage, x.layout.clone()));
                *held = None;
            }
        }
        Ok(())
    }

    fn ask_back(&mut self) -> Result<()> {
        // One that is still on the device need not come back.
        if self.coming.is_empty() && self.leaving.is_empty() {
            self.coming = self.storages.iter_mut().map(Parked::fetch).collect::<Result<_>>()?;
        }
        Ok(())
    }

    pub fn take(&mut self, op: usize) -> Result<Slots> {
        if !self.storages.is_empty() {
            self.ask_back()?;
            let here = self.coming.drain(..).chain(self.leaving.drain(..)).map(InFlight::land);
            let storages = here.collect::<Result<Vec<_>>>()?;
            for ([op, slot], storage, layout) in self.views.drain(..) {
                self.saved[op][slot] = Some(Held::new(&storages[storage].view(layout)));
            }
            self.storages.clear();
            self.previous.upgrade().map_or(Ok(()), |previous| previous.lock().ask_back())?;
        }
        Ok(std::mem::take(&mut self.saved[op]))
    }
}

/// Runs `body` on a GPU, and keeps what its ops save for the backward pass in pinned host memory. The
/// gradients have the same bits as without it. On the CPU it is an error.
///
/// Give each block of a model its own call: one block's activations are copied while the next
/// computes, so about two blocks' are on the device at a time. Around [`recompute`](crate::recompute), it
/// moves only that one's input.
pub fn offload<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let parcel = Arc::<Mutex<Parcel>>::default();
    let result = scoped::with(&OPEN, Some(parcel.clone()), body).0?;
    let mut own = parcel.lock();
    if !own.saved.is_empty() {
        own.previous = LATEST.replace(Arc::downgrade(&parcel));
        if let Some(previous) = own.previous.upgrade() {
            previous.lock().leaving.clear();
        }
        own.send()?;
    }
    Ok(result)
}
