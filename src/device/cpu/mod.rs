//! What CPU kernels are built from: threads, SIMD levels, scratch memory and arithmetic.

pub(crate) mod math;
pub(super) mod scratch;
pub(crate) mod simd;
pub(super) mod threads;
