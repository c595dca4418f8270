//! The CPU kernels of batch norm, on contiguous tensors of `[batch, channels, rest]`.
//!
//! A task copies a channel of all the images to one buffer, so that only its first pass over the
//! channel reads the tensor.

use crate::Tensor;
use crate::device::math::{self, Real};
use crate::device::simd::vectorized;
use crate::device::{parallel_ranges, scratch};

/// The number of terms that are summed in the tensor's precision. Those sums are added in F64.
const CHUNK: usize = 2048;

/// Calls `task` for each channel, with its index and a copy of its values in each of `inputs`. What
/// the task leaves in the first copy is stored in `out`, if there is one.
fn each_channel<C: Real, const N: usize>(
    inputs: [&Tensor; N],
    out: Option<&Tensor>,
    task: impl Fn(usize, &mut [&mut [C]; N]) + Sync,
) {
    let &[batch, channels, rest] = inputs[0].shape() else { unreachable!("three axes") };
    parallel_ranges(channels, batch * rest, |own| {
        scratch([batch * rest; N], |mut values: [&mut [C]; N]| {
            for channel in own {
                let at = channel * rest;
                for (x, values) in inputs.iter().zip(&mut values) {
                    x.host().read_rows(at, channels * rest, [batch, rest], values, rest);
                }
                task(channel, &mut values);
                if let Some(out) = out.map(Tensor::host) {
                    // SAFETY: each task has its own channels.
                    unsafe { out.write_rows(at, channels * rest, [batch, rest], values[0], rest) };
                }
            }
        });
    });
}

/// Returns the mean of `term(a[i], b[i])`.
#[inline(always)]
fn mean_of<C: Real>(a: &[C], b: &[C], term: impl Fn(C, C) -> C + Copy) -> C {
    let mut sum = 0.0;
    for (a, b) in a.chunks(CHUNK).zip(b.chunks(CHUNK)) {
        sum += <f64 as math::Number>::of(math::fold(a, b, C::zero(), term, C::plus));
    }
    C::of(sum / a.len() as f64)
}

/// Reads the element of a channel from each of `vectors`.
fn at<C: Real, const N: usize>(vectors: [&Tensor; N], channel: usize) -> [C; N] {
    vectors.map(|vector| {
        let mut value = [C::zero()];
        vector.host().read(channel * vector.strides()[1], &mut value);
        value[0]
    })
}

pub(super) fn statistics<C: Real>(x: &Tensor, results: [&Tensor; 2]) {
    each_channel([x], None, |channel, [x]: &mut [&mut [C]; 1]| {
        let found = vectorized(
            #[inline(always)]
            || {
                let mean = mean_of(x, x, |x, _| x);
                [mean, mean_of(x, x, |x, _| (x - mean) * (x - mean))]
            },
        );
        for (result, value) in results.iter().zip(found) {
            // SAFETY: each task has its own channels.
            unsafe { result.host().write(channel, &[value]) };
        }
    });
}

pub(super) fn standardize<C: Real>(x: &Tensor, vectors: [&Tensor; 3], out: &Tensor) {
    each_channel([x], Some(out), |channel, [x]: &mut [&mut [C]; 1]| {
        let [mean, gain, bias]: [C; 3] = at(vectors, channel);
        vectorized(
            #[inline(always)]
            || x.iter_mut().for_each(|x| *x = (*x - mean) * gain + bias),
        );
    });
}

/// Computes the gradient of x, if `dx` is given, and the `means` over each channel of the gradients
/// of the weight and the bias.
pub(super) fn gradients<C: Real>(
    [grad, x]: [&Tensor; 2],
    vectors: [&Tensor; 3],
    dx: Option<&Tensor>,
    means: [&Tensor; 2],
) {
    each_channel([grad, x], dx, |channel, [grad, x]: &mut [&mut [C]; 2]| {
        let [mean, scale, gain]: [C; 3] = at(vectors, channel);
        let found = vectorized(
            #[inline(always)]
            || {
                let mean_grad = mean_of(grad, grad, |grad, _| grad);
                let projection = mean_of(x, grad, |x, grad| (x - mean) * grad) * scale;
                let slope = projection * scale;
                for (grad, &x) in grad.iter_mut().zip(x.iter()) {
                    *grad = (*grad - ((x - mean) * slope + mean_grad)) * gain;
                }
                [projection, mean_grad]
            },
        );
        for (result, value) in means.iter().zip(found) {
            // SAFETY: each task has its own channels.
            unsafe { result.host().write(channel, &[value]) };
        }
    });
}
