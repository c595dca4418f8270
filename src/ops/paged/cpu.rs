//! The CPU kernels of paged attention.

use super::{BLOCK, CacheSpec, Paged};
use crate::device::math::{self, Real};
use crate::device::{parallel, scratch};
use crate::ops::matvec::lanes::{BF16, F16, Lanes, PLAIN, with_lanes};
use crate::{DType, Tensor};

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
    with_lanes!(out.dtype(), attend_in(paged, layer, window, q, scale, out));
}

fn attend_in<C: Real, V: Lanes<C>>(
    paged: &Paged,
    layer: usize,
    window: usize,
    q: &Tensor,
    scale: f32,
    out: &Tensor,
) {
    let CacheSpec { heads, size, dtype, .. } = paged.spec;
    let query_heads = q.shape()[1];
    let attend = match dtype {
        DType::BF16 => Head::attend::<C, V, BF16>,
        DType::F16 => Head::attend::<C, V, F16>,
        _ => Head::attend::<C, V, PLAIN>,
    };
    parallel(q.len() / size, |task| {
        let (blocks, position) = paged.locate(task / query_heads);
        let head = task % query_heads / (query_heads / heads);
        // The blocks before the window are left out. The first that remains may start with hidden tokens.
        let first = (position + 1).saturating_sub(window);
        let head = Head {
            blocks: &blocks[first / BLOCK..],
            hidden: first % BLOCK,
            starts: [0, 1].map(|part| ((2 * layer + part) * BLOCK * heads + head) * size),
            stride: heads * size,
            size,
        };
        let lengths = [size, size, head.hidden + position + 1 - first];
        scratch(lengths, |[query, sums, scores]: [&mut [C]; 3]| {
            q.host().read(task * size, query);
            // SAFETY: `with_lanes` chose the register, and `attend` is that of the cache's dtype.
            // Each task has its own head of the output.
            unsafe {
                attend(head, query, C::of(scale), scores, sums);
                out.host().write(task * size, sums);
            }
        });
    });
}

/// The keys and values of one head in one layer.
#[derive(Clone, Copy)]
struct Head<'a> {
    blocks: &'a [Tensor],
    /// The number of tokens at the start of the first block that are outside the window.
    hidden: usize,
    /// Where the first key and the first value are in a block.
    starts: [usize; 2],
    /// The number of elements from one token to the next.
    stride: usize,
    size: usize,
}

const KEYS: usize = 0;
const VALUES: usize = 1;

impl Head<'_> {
    /// Returns a function that gives the address of each token's key or value in a block.
    #[inline(always)]
    fn rows(self, block: usize, part: usize) -> impl Fn(usize) -> *const u8 {
        let block = &self.blocks[block];
        let bytes = block.dtype().size();
        let len = (BLOCK - 1) * self.stride + self.size;
        let start = block.host().slice::<u8>(self.starts[part] * bytes, len * bytes).as_ptr();
        move |token| start.wrapping_add(token * self.stride * bytes)
    }

    /// The blocks lie far apart, so the hardware prefetcher cannot predict the next.
    #[inline(always)]
    fn prefetch(self, block: usize, part: usize) {
        if let Some(block) = self.blocks.get(block).map(Tensor::host) {
            (0..BLOCK).for_each(|i| block.prefetch(self.starts[part] + i * self.stride, self.size));
        }
    }

    /// Writes the attention of `query` to `sums`. `scores` has room for each token.
    ///
    /// # Safety
    /// The processor must have the instructions of `V`, and the blocks must be stored as `STORED`.
    unsafe fn attend<C: Real, V: Lanes<C>, const STORED: u8>(
        self,
        query: &[C],
        scale: C,
        scores: &mut [C],
        sums: &mut [C],
    ) {
        assert!(query.len() == self.size && sums.len() == self.size);
        let whole = self.size / V::LANES * V::LANES;
        sums.fill(C::zero());
        (0..2).for_each(|block| self.prefetch(block, KEYS));
        // SAFETY: the caller promises the instructions and the storage, and each index is less than
        // the size of a head.
        unsafe {
            V::enabled(
                #[inline(always)]
                || {
                    for (block, scores) in scores.chunks_mut(BLOCK).enumerate() {
                        self.prefetch(block + 2, KEYS);
                        self.prefetch(block, VALUES);
                        let key = self.rows(block, KEYS);
                        let mut lanes = [V::splat(C::zero()); BLOCK];
                        for i in (0..whole).step_by(V::LANES) {
                            let query = V::read::<PLAIN>(query.as_ptr().cast(), i);
                            for (token, lanes) in lanes.iter_mut().enumerate() {
                                *lanes =
                                    lanes.plus_product(V::read::<STORED>(key(token), i), query);
                            }
                        }
                        for (token, (score, lanes)) in scores.iter_mut().zip(lanes).enumerate() {
                            let term = |i| <[C; 1]>::read::<STORED>(key(token), i)[0] * query[i];
                            let dot =
                                (whole..self.size).fold(lanes.total(), |sum, i| sum + term(i));
                            *score = dot * scale;
                        }
                    }
                    scores[..self.hidden].fill(C::neg_infinity());
                    math::exponentiate(scores, math::max(scores));
                    for (block, weights) in scores.chunks(BLOCK).enumerate() {
                        let value = self.rows(block, VALUES);
                        for i in (0..whole).step_by(V::LANES) {
                            add_values::<C, V, STORED>(sums, i, &value, weights);
                        }
                        for i in whole..self.size {
                            add_values::<C, [C; 1], STORED>(sums, i, &value, weights);
                        }
                    }
                    math::scale(sums, math::sum(scores).recip());
                },
            );
        }
    }
}

/// Adds each token's value, times its weight, to one register of `sums` from the index `first` on.
#[inline(always)]
unsafe fn add_values<C: Real, V: Lanes<C>, const STORED: u8>(
    sums: &mut [C],
    first: usize,
    value: impl Fn(usize) -> *const u8,
    weights: &[C],
) {
    let at = sums[first..][..V::LANES].as_mut_ptr().cast::<V>();
    // SAFETY: the caller promises the instructions, and values that are as long as `sums`.
    unsafe {
        let mut sum = at.read_unaligned();
        for (token, &weight) in weights.iter().enumerate() {
            sum = sum.plus_product(V::read::<STORED>(value(token), first), V::splat(weight));
        }
        at.write_unaligned(sum);
    }
}
