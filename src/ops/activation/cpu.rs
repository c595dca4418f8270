//! The CPU kernel of both gradients of SwiGLU.

use super::silu;
use crate::Tensor;
use crate::device::math::Real;
use crate::device::simd::vectorized;
use crate::device::{parallel_ranges, scratch};

/// The number of elements in a run. It is small enough for all operands to stay in the L1 cache.
const RUN: usize = 1024;

pub(super) fn swiglu_grad<C: Real>(inputs: [&Tensor; 3], outputs: [&Tensor; 2]) {
    let [grad, gate, up] = inputs.map(Tensor::host);
    let [dgate, dup] = outputs.map(Tensor::host);
    parallel_ranges(inputs[0].len(), 1, |range| {
        for at in range.clone().step_by(RUN) {
            scratch([RUN.min(range.end - at); 5], |[a, b, c, d, e]: [&mut [C]; 5]| {
                let inputs = [grad.view(at, a), gate.view(at, b), up.view(at, c)];
                // SAFETY: each task has its own range of both outputs.
                unsafe { dgate.fill(at, d, |dgate| dup.fill(at, e, |dup| run(inputs, dgate, dup))) }
            });
        }
    });
}

fn run<C: Real>([grad, gate, up]: [&[C]; 3], dgate: &mut [C], dup: &mut [C]) {
    vectorized(
        #[inline(always)]
        || {
            let inputs = grad.iter().zip(gate).zip(up);
            for (((&grad, &gate), &up), (dgate, dup)) in inputs.zip(dgate.iter_mut().zip(dup)) {
                let (value, slope) = silu(gate);
                *dgate = grad * up * slope;
                *dup = grad * value;
            }
        },
    );
}
