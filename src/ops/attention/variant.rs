//! The choices that select a GPU kernel of attention and its launch parameters.

use super::Problem;
use crate::device::Gpu;

/// The three kernels, in the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum AttentionKernel {
    Forward,
    Dq,
    Dkv,
}

/// The instructions that multiply the matrices. Each backend has a file of kernels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Backend {
    Fma,
    Mma,
    Hopper,
}

/// The launch parameters that the tuner may choose, because they leave the results as they are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Variant {
    pub warpgroups: usize,
    /// The length of the pipeline in Hopper's shared memory.
    pub stages: usize,
    /// The number of heads that run side by side. Their longest bands of rows start first.
    pub heads_together: usize,
}

impl Backend {
    /// Chooses between the two backends that every GPU has.
    pub fn portable(gpu: &Gpu, p: &Problem) -> Self {
        let widest = if gpu.is_turing() { 128 } else { 256 };
        if p.q.dtype().has_16_bits() && p.q.shape()[3] <= widest { Self::Mma } else { Self::Fma }
    }

    /// The size in the name of the kernels that take a head of `head_size`.
    pub fn size(self, head_size: usize) -> usize {
        head_size.next_power_of_two().clamp(64, if self == Self::Fma { 128 } else { 256 })
    }
}
