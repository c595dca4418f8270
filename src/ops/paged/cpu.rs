//! The CPU kernels of paged attention.

use super::{BLOCK, CacheSpec, Paged};
use crate::Tensor;
use crate::device::simd::vectorized;
use crate::device::{math, parallel, scratch};

impl Paged<'_> {
    /// Returns the blocks of a new token's sequence, and the token's position in that sequence.
    fn locate(&self, token: usize) -> (&[Tensor], usize) {
        let cache = &self.caches[token / self.new];
        (&cache.blocks, cache.tokens - self.new + token % self.new)
    }
}

pub(super) fn store(paged: &Paged, layer: usize, k: &Tensor, v: &Tensor) {
    let width = paged.spec.heads * paged.spec.size;
    scratch([width], |[buffer]: [&mut [f32]; 1]| {
        for token in 0..k.shape()[0] {
            let (blocks, position) = paged.locate(token);
            for (part, x) in [k, v].into_iter().enumerate() {
                let at = ((2 * layer + part) * BLOCK + position % BLOCK) * width;
                let row = x.host().view(token * width, buffer);
                // SAFETY: only its cache refers to a block, and the caller has borrowed that cache
                // mutably.
                unsafe { blocks[position / BLOCK].host().write(at, row) };
            }
        }
    });
}

/// Each task computes one query head of one new token.
pub(super) fn attend(
    paged: &Paged,
    layer: usize,
    window: usize,
    q: &Tensor,
    scale: f32,
    out: &Tensor,
) {
    let CacheSpec { heads, size, .. } = paged.spec;
    let query_heads = q.shape()[1];
    parallel(q.len() / size, |task| {
        let (blocks, position) = paged.locate(task / query_heads);
        let head = task % query_heads / (query_heads / heads);
        // The blocks before the window are left out. The first that remains may start with hidden tokens.
        let first = (position + 1).saturating_sub(window);
        let blocks = &blocks[first / BLOCK..];
        let hidden = first % BLOCK;
        let lengths = [size, size, BLOCK * size, hidden + position + 1 - first];
        scratch(lengths, |[query, sums, lines, scores]: [&mut [f32]; 4]| {
            let read = |block: usize, part: usize, count: usize, lines: &mut [f32]| {
                let at = ((2 * layer + part) * BLOCK * heads + head) * size;
                // The blocks lie far apart, so the hardware prefetcher cannot predict the next.
                if let Some(later) = blocks.get(block + 2).map(Tensor::host) {
                    (0..BLOCK).for_each(|token| later.prefetch(at + token * heads * size, size));
                }
                blocks[block].host().read_rows(at, heads * size, [count, size], lines, size);
            };
            q.host().read(task * size, query);
            sums.fill(0.0);
            vectorized(
                #[inline(always)]
                || {
                    for (block, scores) in scores.chunks_mut(BLOCK).enumerate() {
                        read(block, 0, scores.len(), lines);
                        for (score, key) in scores.iter_mut().zip(lines.chunks_exact(size)) {
                            *score = math::dot(query, key) * scale;
                        }
                    }
                    scores[..hidden].fill(f32::NEG_INFINITY);
                    math::exponentiate(scores, math::max(scores));
                    for (block, weights) in scores.chunks(BLOCK).enumerate() {
                        read(block, 1, weights.len(), lines);
                        for (&weight, value) in weights.iter().zip(lines.chunks_exact(size)) {
                            math::add_times(sums, value, weight);
                        }
                    }
                    math::scale(sums, math::sum(scores).recip());
                },
            );
            // SAFETY: each task has its own head of the output.
            unsafe { out.host().write(task * size, sums) };
        });
    });
}
