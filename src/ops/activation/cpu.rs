//! The CPU kernel of both gradients of a gate, which is activation(gate)·up.

use super::Activation;
use crate::Tensor;
use crate::device::math::Real;
use crate::device::simd::vectorized;
use crate::device::{parallel_ranges, scratch};

/// The number of elements in a run. It is small enough for all operands to stay in the L1 cache.
const RUN: usize = 1024;

pub(super) fn gate_grad<C: Real>(
    activation: Activation,
    inputs: [&Tensor; 3],
    outputs: [&Tensor; 2],
) {
    let [grad, gate, up] = inputs.map(Tensor::host);
    let [dgate, dup] = outputs.map(Tensor::host);
    parallel_ranges(inputs[0].len(), 1, |range| {
        for at in range.clone().step_by(RUN) {
            scratch([RUN.min(range.end - at); 5], |[a, b, c, d, e]: [&mut [C]; 5]| {
                let inputs = [grad.view(at, a), gate.view(at, b), up.view(at, c)];
                // SAFETY: each task has its own range of both outputs.
                unsafe {
                    dgate.fill(at, d, |dgate| {
                        dup.fill(at, e, |dup| run(activation, inputs, dgate, dup))
                    })
                }
            });
        }
    });
}

fn run<C: Real>(
    activation: Activation,
    [grad, gate, up]: [&[C]; 3],
    dgate: &mut [C],
    dup: &mut [C],
) {
    activation.with_derivative(gate, dup, dgate);
    vectorized(
        #[inline(always)]
        || {
            for ((&grad, &up), (dgate, dup)) in grad.iter().zip(up).zip(dgate.iter_mut().zip(dup)) {
                *dgate *= grad * up;
                *dup *= grad;
            }
        },
    );
}
