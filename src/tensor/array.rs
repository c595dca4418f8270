//! How the memory-bound CUDA kernels take a tensor.

use super::Tensor;
use crate::Result;

/// An address with its dtype, as `kernels/array.cuh` declares it.
#[repr(C)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Array {
    pub address: u64,
    pub dtype: u64,
}

impl Tensor {
    pub(crate) fn array(&self) -> Array {
        Array { address: self.address(), dtype: self.dtype() as u64 }
    }

    /// Whether the first element is aligned for loading a pack, which is four elements in one vector.
    pub(crate) fn starts_on_pack(&self) -> bool {
        self.layout.offset.is_multiple_of(4)
    }

    /// Returns these values contiguous, and on a GPU [starting on a pack](Tensor::starts_on_pack). It
    /// copies only if it must.
    pub(crate) fn in_packs(&self) -> Result<Self> {
        if self.starts_on_pack() || !self.is_cuda() {
            self.to_contiguous()
        } else {
            self.copied(self.dtype())
        }
    }

    /// The number of elements that a thread loads at a time, where a kernel has a choice.
    pub(crate) fn pack(&self) -> usize {
        if self.dtype().has_16_bits() { 8 } else { 4 }
    }
}
