//! The byte counts that a pool keeps.

use std::fmt;

use bytesize::ByteSize;

/// The byte counts of one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// The bytes that tensors hold now.
    pub live: usize,
    /// The most bytes that were live at once.
    pub peak: usize,
    /// The live bytes in parameters and buffers, with their 16-bit copies.
    pub weights: usize,
    /// The live bytes in the gradients that optimizers hold.
    pub gradients: usize,
    /// The live bytes in optimizers' moments.
    pub optimizer: usize,
    /// The live bytes in activations that are saved for a backward pass.
    pub saved: usize,
    /// The most bytes that were saved at once.
    pub peak_saved: usize,
    /// The bytes taken from the system, for live buffers (rounded up) and for cached ones. On a GPU,
    /// a buffer of over 1 MiB takes whole granules of 2 MiB.
    pub reserved: usize,
    /// The most bytes that may be reserved. This is the [cap](crate::Device::limit_memory), or else the
    /// memory that a GPU had free when it was opened, less room for the driver and NCCL.
    pub limit: usize,
}

impl Memory {
    /// The live bytes of no other kind: activations, their gradients, and data.
    pub fn activations(&self) -> usize {
        self.live.saturating_sub(self.weights + self.gradients + self.optimizer)
    }

    /// Describes these counts for the message of an allocation that failed.
    pub(super) fn breakdown(&self) -> String {
        if self.limit == usize::MAX {
            return self.to_string();
        }
        let [reserved, limit] = [self.reserved, self.limit].map(|bytes| ByteSize(bytes as u64));
        format!("{self}; in whole blocks that is {reserved}, and the limit is {limit}")
    }
}

/// The counts are shown as in `9.0 MiB: 1.0 MiB of weights, …`.
impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [live, weights, gradients, optimizer, activations] =
            [self.live, self.weights, self.gradients, self.optimizer, self.activations()]
                .map(|bytes| ByteSize(bytes as u64));
        write!(
            f,
            "{live}: {weights} of weights, {gradients} of gradients, {optimizer} of optimizer \
             state and {activations} of activations"
        )
    }
}
