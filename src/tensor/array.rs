//! How the memory-bound CUDA kernels take a tensor.

use super::Tensor;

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

    /// How many elements a thread takes at a time, where a kernel has a choice.
    pub(crate) fn pack(&self) -> usize {
        if self.dtype().has_16_bits() { 8 } else { 4 }
    }
}
