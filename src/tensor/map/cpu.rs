//! The elementwise kernel on the CPU.

use super::{Input, Map};
use crate::device::math::Number;
use crate::device::simd::vectorized;
use crate::device::{parallel_ranges, scratch};

/// Computes a run of outputs from runs of inputs.
pub(crate) type Loop<C, const N: usize> = fn(&mut [C], [&[C]; N]);

/// The number of elements in a run. It is small enough for all operands to stay in the L1 cache.
const RUN: usize = 1024;

#[inline(always)]
pub(crate) fn each<C: Copy, const N: usize>(
    out: &mut [C],
    inputs: [&[C]; N],
    function: impl Fn([C; N]) -> C,
) {
    assert!(inputs.iter().all(|input| input.len() == out.len()));
    vectorized(
        #[inline(always)]
        move || {
            for (i, out) in out.iter_mut().enumerate() {
                // SAFETY: the lengths are equal. A check here would leave a scalar tail on each run.
                *out = function(std::array::from_fn(|k| unsafe { *inputs[k].get_unchecked(i) }));
            }
        },
    );
}

/// Returns `buffer.len()` values of `input`, from `at` on and `stride` apart.
fn fetch<'a, C: Number>(
    input: Input<'a>,
    at: usize,
    stride: usize,
    buffer: &'a mut [C],
) -> &'a [C] {
    match (input, stride) {
        (Input::Number(number), _) => buffer.fill(C::of(number)),
        (Input::Tensor(tensor), 1) => return tensor.host().view(at, buffer),
        (Input::Tensor(tensor), 0) => {
            tensor.host().read(at, &mut buffer[..1]);
            buffer.fill(buffer[0]);
        }
        (Input::Tensor(tensor), _) => tensor.host().gather(at, stride, buffer),
    }
    buffer
}

pub(super) fn run<C: Number, const N: usize>(map: &Map<N>, function: Loop<C, N>) {
    let mut axes = map.axes.clone();
    let out = map.out.host();
    // Long strided runs cost less than very short contiguous ones.
    if axes.len() > 1 && axes[0].size <= 4 && axes[1].size > axes[0].size {
        axes.swap(0, 1);
    }
    let inner = axes[0];
    parallel_ranges(map.out.len(), 1, |mut range| {
        scratch([RUN, N * RUN], |[results, buffers]: [&mut [C]; 2]| {
            while !range.is_empty() {
                let mut rest = range.start;
                let mut out_at = 0;
                let mut at = [0; N];
                for axis in &axes {
                    let i = rest % axis.size;
                    rest /= axis.size;
                    out_at += i * axis.out;
                    at = std::array::from_fn(|k| at[k] + i * axis.inputs[k]);
                }

                let len = range.len().min(RUN).min(inner.size - range.start % inner.size);
                let mut buffers = buffers.chunks_mut(RUN);
                let inputs = std::array::from_fn(|k| {
                    let buffer = &mut buffers.next().expect("one per input")[..len];
                    fetch(map.inputs[k], at[k], inner.inputs[k], buffer)
                });
                // SAFETY: tasks have disjoint ranges of an output whose elements do not overlap.
                unsafe {
                    if inner.out == 1 {
                        out.fill(out_at, &mut results[..len], |out| function(out, inputs));
                    } else {
                        function(&mut results[..len], inputs);
                        out.scatter(out_at, inner.out, &results[..len]);
                    }
                }
                range.start += len;
            }
        });
    });
}
