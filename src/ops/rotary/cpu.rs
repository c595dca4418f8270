//! The CPU kernels of rotary embeddings. They take all the heads of a token at a time.

use std::slice::ChunksExact;

use super::{HeadNorm, Problem};
use crate::Tensor;
use crate::device::math::{self, Real};
use crate::device::simd::vectorized_for;
use crate::device::{parallel, parallel_ranges, scratch};

/// The number of tokens over which one task sums the gradient of the weight.
pub(super) const CHUNK: usize = 32;

/// Writes `function` of the `inputs` to each element of `out`. It goes eight elements at a time,
/// because half a head is too short for the loops that the compiler would make.
#[inline(always)]
fn map<C: Real, const N: usize>(out: &mut [C], inputs: [&[C]; N], function: impl Fn([C; N]) -> C) {
    assert!(inputs.iter().all(|input| input.len() == out.len()));
    // SAFETY: the lengths are equal, and each index below is one of `out`.
    let at = |i: usize| function(std::array::from_fn(|k| unsafe { *inputs[k].get_unchecked(i) }));
    let (packs, rest) = out.as_chunks_mut::<8>();
    for (p, pack) in packs.iter_mut().enumerate() {
        let mut values = [C::zero(); 8];
        for (i, value) in values.iter_mut().enumerate() {
            *value = at(8 * p + i);
        }
        *pack = values;
    }
    for (i, value) in rest.iter_mut().enumerate() {
        *value = at(8 * packs.len() + i);
    }
}

/// The angles of one token.
struct Angles<'a, C> {
    cos: &'a [C],
    sin: &'a [C],
    sign: C,
}

impl<'a, C: Real> Angles<'a, C> {
    /// Reads a row of the tables, through `buffer` if they have another dtype.
    #[inline(always)]
    fn of(problem: &'a Problem, token: usize, buffer: &'a mut [C]) -> Self {
        let Problem { cos, sin, sign, .. } = problem;
        let at = token % cos.shape()[0] * cos.strides()[0];
        let (first, second) = buffer.split_at_mut(buffer.len() / 2);
        Self {
            cos: cos.host().view(at, first),
            sin: sin.host().view(at, second),
            sign: C::of(*sign),
        }
    }

    #[inline(always)]
    fn rotate(&self, head: &[C], out: &mut [C]) {
        let Self { cos, sin, sign } = *self;
        let (low, high) = head.split_at(cos.len());
        let (out_low, out_high) = out.split_at_mut(cos.len());
        map(out_low, [low, high, cos, sin], |[a, b, cos, sin]| a * cos - b * (sign * sin));
        map(out_high, [low, high, cos, sin], |[a, b, cos, sin]| b * cos + a * (sign * sin));
    }
}

impl HeadNorm {
    /// Reads the weight into `buffer`, and adds the offset.
    fn read<'a, C: Real>(self, weight: &Tensor, buffer: &'a mut [C]) -> &'a [C] {
        weight.host().read(0, buffer);
        buffer.iter_mut().for_each(|w| *w += C::of(self.offset));
        buffer
    }

    /// Computes 1/RMS of each head. Doing all at once lets their divisions and roots overlap.
    #[inline(always)]
    fn inverse_rms<C: Real>(self, heads: ChunksExact<C>, scales: &mut [C]) {
        for (head, scale) in heads.zip(scales) {
            let mean_square = math::dot(head, head) / C::of(head.len());
            *scale = (mean_square + C::of(self.epsilon)).sqrt().recip();
        }
    }
}

pub(super) fn forward<C: Real>(problem: &Problem, out: &Tensor) {
    let size = 2 * problem.half;
    let width = problem.heads * size;
    let x = problem.x.host();
    let out = out.host();
    parallel_ranges(problem.rows / problem.heads, width, |tokens| {
        let lengths = [width, width, size, size, size, problem.heads];
        scratch(lengths, |[x_buffer, results, angles, weight, normed, scales]: [&mut [C]; 6]| {
            let norm = problem.norm.map(|(norm, stored)| (norm, norm.read(stored, weight)));
            vectorized_for(
                size,
                #[inline(always)]
                |size| {
                    for token in tokens {
                        out.prefetch_later_output(token * width, width);
                        let angles = Angles::of(problem, token, &mut angles[..size]);
                        let heads = x.view(token * width, x_buffer).chunks_exact(size);
                        if let Some((norm, _)) = norm {
                            norm.inverse_rms(heads.clone(), scales);
                        }
                        let outputs = results.chunks_exact_mut(size);
                        for ((mut head, y), &scale) in heads.zip(outputs).zip(&*scales) {
                            if let Some((_, weight)) = norm {
                                map(&mut normed[..size], [head, weight], |[x, w]| x * scale * w);
                                head = &normed[..size];
                            }
                            angles.rotate(head, y);
                        }
                        // SAFETY: each task has its own tokens.
                        unsafe { out.write(token * width, results) };
                    }
                },
            );
        });
    });
}

pub(super) fn backward<C: Real>(problem: &Problem, grad: &Tensor, [dx, partial]: [&Tensor; 2]) {
    let (norm, stored) = problem.norm.expect("a rotation alone has no backward kernel");
    let size = 2 * problem.half;
    let width = problem.heads * size;
    let tokens = problem.rows / problem.heads;
    let [x, grad, dx, partial] = [problem.x, grad, dx, partial].map(Tensor::host);
    parallel(tokens.div_ceil(CHUNK), |chunk| {
        let lengths = [width, width, width, size, size, size, size, size, size, problem.heads];
        scratch(lengths, |buffers: [&mut [C]; 10]| {
            let [x_buffer, grad_buffer, results, of_head @ .., scales] = buffers;
            let [angles, weight, g, weighted, mut sums, mut next] = of_head;
            let weight = norm.read(stored, weight);
            sums.fill(C::zero());
            vectorized_for(
                size,
                #[inline(always)]
                |size| {
                    for token in chunk * CHUNK..tokens.min((chunk + 1) * CHUNK) {
                        dx.prefetch_later_output(token * width, width);
                        let angles = Angles::of(problem, token, &mut angles[..size]);
                        let heads = x.view(token * width, x_buffer).chunks_exact(size);
                        let grads = grad.view(token * width, grad_buffer).chunks_exact(size);
                        norm.inverse_rms(heads.clone(), scales);
                        let outputs = results.chunks_exact_mut(size);
                        for (((x, grad), dx), &scale) in heads.zip(grads).zip(outputs).zip(&*scales)
                        {
                            angles.rotate(grad, g);
                            map(next, [sums, g, x], |[sum, g, x]| sum + g * (x * scale));
                            std::mem::swap(&mut sums, &mut next);
                            map(weighted, [g, weight], |[g, w]| g * w);
                            let projection = math::dot(weighted, x) * scale / C::of(size);
                            map(dx, [weighted, x], |[g, x]| (g - x * scale * projection) * scale);
                        }
                        // SAFETY: each task has its own tokens.
                        unsafe { dx.write(token * width, results) };
                    }
                },
            );
            // SAFETY: each task has its own row of the partial sums.
            unsafe { partial.write(chunk * size, sums) };
        });
    });
}
