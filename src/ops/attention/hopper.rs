//! The tensor maps and block sizes of the kernels in `kernels/hopper_attention.cu`.

use super::Problem;
use super::variant::AttentionKernel::{self, Dkv, Forward};
use super::variant::Variant;
use crate::Tensor;
use crate::device::{Gpu, TensorMap};

/// The tensor maps of Q, the output's gradient, K and V.
pub(super) type Maps = [TensorMap; 4];

/// Describes the tensors to the copy engine (TMA). Returns `None` if it cannot take one of them.
pub(super) fn maps(gpu: &Gpu, p: &Problem, dout: &Tensor) -> Option<Maps> {
    let map = |x: &Tensor| {
        let axes = [3, 2, 1, 0].map(|axis| (x.shape()[axis], x.strides()[axis]));
        TensorMap::new(gpu, 2, 64, x.address(), axes)
    };
    Some([map(p.q)?, map(dout)?, map(p.k)?, map(p.v)?])
}

/// Lists the pairs of warpgroups and stages that a block may have, with the built-in choice first.
/// That one fills a multiprocessor with as many warpgroups as the kernel's launch bounds leave
/// registers for.
pub(super) fn blocks(kernel: AttentionKernel, size: usize) -> &'static [(usize, usize)] {
    match (size, kernel) {
        (64, Dkv) => &[(1, 3), (1, 2), (3, 4)],
        (64, _) => &[(2, 4), (2, 3), (1, 2), (4, 4)],
        (128, Forward) => &[(3, 4), (2, 4), (1, 2)],
        (128, _) => &[(2, 4), (2, 3), (1, 2)],
        (_, Forward) => &[(2, 2), (1, 3)],
        (_, _) => &[(1, 2)],
    }
}

/// The shared memory for a block's own tiles, its pipeline stages, its barriers and its statistics.
pub(super) fn shared_bytes(kernel: AttentionKernel, size: usize, variant: Variant) -> usize {
    let own_tiles = variant.warpgroups * if kernel == Forward { 1 } else { 2 };
    let statistics = if kernel == Dkv { variant.warpgroups * 2048 } else { 0 };
    (own_tiles + 2 * variant.stages) * 64 * size * 2 + 128 + statistics
}
