//! The CPU kernel of dropout.

use crate::Tensor;
use crate::device::math::Real;
use crate::device::simd::vectorized;
use crate::device::{parallel_ranges, scratch};
use crate::tensor::random::Mask;

/// The number of elements that are converted and masked together.
const RUN: usize = 1024;

pub(super) fn masked<C: Real>(x: &Tensor, out: &Tensor, mask: &Mask) {
    let len = x.len();
    let x = x.host();
    let out = out.host();
    parallel_ranges(len.div_ceil(RUN), RUN, |runs| {
        scratch([RUN], |[buffer]: [&mut [C]; 1]| {
            for at in runs.map(|run| run * RUN) {
                let stored = RUN.min(len - at);
                x.read(at, &mut buffer[..stored]);
                vectorized(
                    #[inline(always)]
                    || {
                        let groups = &mut buffer.as_chunks_mut::<32>().0[..stored.div_ceil(32)];
                        for (group, values) in groups.iter_mut().enumerate() {
                            let factors = mask.factors((at / 4 + group * 8) as u64, 1);
                            for i in 0..32 {
                                values[i] *= C::of(factors[i % 4][i / 4]);
                            }
                        }
                    },
                );
                // SAFETY: each task has its own runs of the output.
                unsafe { out.write(at, &buffer[..stored]) };
            }
        });
    });
}
