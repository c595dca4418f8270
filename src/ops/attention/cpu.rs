//! Attention on the CPU. A task takes one head, and works through it a strip of queries at a time.
//! Only one strip's scores exist at once, and they stay in the cache between the products.
//!
//! The scores have a row per key and a column per query. A vector then holds 16 queries, and the
//! softmax never sums across one.

use std::array::from_fn;
use std::ops::Range;

use super::{Gradients, Problem};
use crate::Tensor;
use crate::device::math::Real;
use crate::device::simd::vectorized;
use crate::device::{parallel, scratch};
use crate::ops::matmul::tile::{self, Output, Tile};
use crate::ops::matmul::vector::interleave;

const LANES: usize = 16;
type Lanes<C> = [C; LANES];

/// The number of queries in a strip, which is also the stride of its scores.
const STRIP: usize = tile::COLUMNS;

/// One head of one sequence.
struct Head<'a, C> {
    p: &'a Problem<'a>,
    tile: Tile<C>,
    /// The index of this head among all the heads of the batch.
    number: usize,
    queries: usize,
    keys: usize,
    size: usize,
    /// The stride of a matrix with a column per element of the head.
    stride: usize,
}

/// The number of rows to allocate for a matrix, since a product reads and writes whole tiles.
fn padded(rows: usize) -> usize {
    rows + tile::ROWS
}

impl<'a, C: Real> Head<'a, C> {
    fn each(p: &'a Problem<'a>, task: impl Fn(&Self) + Sync) {
        let &[batch, heads, queries, size] = p.q.shape() else { unreachable!("four axes") };
        let keys = p.k.shape()[2];
        let stride = size.next_multiple_of(tile::COLUMNS);
        let tile = Tile::for_factors(C::DTYPE);
        parallel(batch * heads, |number| {
            task(&Self { p, tile, number, queries, keys, size, stride })
        });
    }

    /// The lengths of three buffers: a matrix with a row per key, a matrix with a row per query of
    /// a strip, and a strip's scores.
    fn lengths(&self) -> [usize; 3] {
        [padded(self.keys) * self.stride, padded(STRIP) * self.stride, padded(self.keys) * STRIP]
    }

    /// The index in `x` at which row `i` of this head starts.
    fn at(&self, x: &Tensor, i: usize) -> usize {
        let heads = self.p.q.shape()[1];
        let strides = x.strides();
        let head = self.number % heads / (heads / x.shape()[1]);
        self.number / heads * strides[0] + head * strides[1] + i * strides[2]
    }

    fn load(&self, x: &Tensor, rows: Range<usize>, into: &mut [C]) {
        let at = self.at(x, rows.start);
        x.host().read_rows(at, x.strides()[2], [rows.len(), self.size], into, self.stride);
    }

    fn store(&self, x: &Tensor, rows: Range<usize>, from: &[C]) {
        let at = self.at(x, rows.start);
        // SAFETY: each task has its own head of every output.
        unsafe {
            x.host().write_rows(at, x.strides()[2], [rows.len(), self.size], from, self.stride)
        };
    }

    /// Loads a strip's rows of `x`, and their transpose.
    fn load_strip(&self, x: &Tensor, strip: &Range<usize>, rows: &mut [C], transposed: &mut [C]) {
        self.load(x, strip.clone(), rows);
        rows[strip.len() * self.stride..STRIP * self.stride].fill(C::zero());
        for first in (0..STRIP).step_by(4) {
            let lines = from_fn(|j| &rows[(first + j) * self.stride..][..self.size]);
            interleave(lines, &mut transposed[first..], STRIP);
        }
    }

    /// The number of keys, from the first on, that the causal mask lets query `i` see.
    fn seen(&self, i: usize) -> usize {
        if self.p.causal { (i + 1 + self.keys).saturating_sub(self.queries) } else { self.keys }
    }

    /// Yields each strip's queries, with the number of keys that its last query sees, which is at
    /// least one.
    fn strips(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let ends = (0..self.queries).step_by(STRIP).map(|i| (i, self.queries.min(i + STRIP)));
        ends.map(|(start, end)| (start..end, self.seen(end - 1).max(1)))
    }

    /// Computes `scores` = `of_keys`·`transposed`.
    fn scores(
        &self,
        [queries, keys]: [usize; 2],
        of_keys: &[C],
        transposed: &[C],
        scores: &mut [C],
    ) {
        let a = self.tile.rows_of(of_keys, self.stride);
        let b = self.tile.right(transposed, STRIP);
        let shape = [keys, queries.next_multiple_of(LANES), self.size];
        self.tile.product(shape, a, b, Output { data: scores, row: STRIP }, false);
    }

    /// Computes `into` = `weights`ᵀ·`of_keys`, which sums over the keys.
    fn over_keys(&self, [queries, keys]: [usize; 2], weights: &[C], of_keys: &[C], into: &mut [C]) {
        let a = self.tile.columns_of(weights, STRIP);
        let b = self.tile.right(of_keys, self.stride);
        let c = Output { data: into, row: self.stride };
        self.tile.product([queries, self.size, keys], a, b, c, false);
    }

    /// Computes `into` += `weights`·`of_queries`, which sums over the queries.
    fn over_queries(
        &self,
        [queries, keys]: [usize; 2],
        weights: &mut [C],
        of_queries: &[C],
        into: &mut [C],
    ) {
        weights[keys * STRIP..padded(keys) * STRIP].fill(C::zero());
        let a = self.tile.rows_of(weights, STRIP);
        let b = self.tile.right(of_queries, self.stride);
        let c = Output { data: into, row: self.stride };
        self.tile.product([keys, self.size, queries], a, b, c, true);
    }
}

/// Sixteen neighboring queries of a strip, which fill one vector.
struct Group<'a, C> {
    head: &'a Head<'a, C>,
    queries: Range<usize>,
    keys: usize,
}

impl<'a, C: Real> Group<'a, C> {
    #[inline(always)]
    fn each(head: &'a Head<C>, strip: &Range<usize>, keys: usize) -> impl Iterator<Item = Self> {
        let end = strip.end;
        strip.clone().step_by(LANES).map(move |i| Self {
            head,
            queries: i..end.min(i + LANES),
            keys,
        })
    }

    /// Yields this group's part of `scores`, key by key.
    #[inline(always)]
    fn of<'b>(&self, scores: &'b mut [C]) -> impl Iterator<Item = &'b mut Lanes<C>> + use<'b, C> {
        let column = self.queries.start % STRIP / LANES;
        let rows = scores.as_chunks_mut::<STRIP>().0[..self.keys].iter_mut();
        rows.map(move |row| &mut row.as_chunks_mut().0[column])
    }

    /// Scales the scores, and sets the masked ones to −∞. Returns how many keys each query sees.
    #[inline(always)]
    fn scale_and_mask(&self, scores: &mut [C]) -> [u32; LANES] {
        let head = self.head;
        let scale = C::of(self.head.p.scale);
        let mut seen = from_fn(|lane| head.seen(self.queries.start + lane).min(self.keys) as u32);
        for (j, row) in self.of(scores).enumerate() {
            *row =
                from_fn(|i| if (j as u32) < seen[i] { row[i] * scale } else { C::neg_infinity() });
        }
        let Some(mask) = head.p.mask else { return seen };
        for (lane, i) in self.queries.clone().enumerate() {
            let host = mask.host();
            let start = head.at(mask, i);
            let stride = mask.strides()[3];
            for (j, row) in self.of(scores).take(seen[lane] as usize).enumerate() {
                if host.slice::<u8>(start + j * stride, 1)[0] == 0 {
                    row[lane] = C::neg_infinity();
                    seen[lane] -= 1;
                }
            }
        }
        seen
    }

    /// Fills this group's part of `into` with dropout's factors. One Philox block serves two keys,
    /// so the number of keys is rounded up to a multiple of 16.
    #[inline(always)]
    fn draw_dropout(&self, into: &mut [C]) {
        let Head { p, number, queries, keys, .. } = *self.head;
        let folded = |len: usize| len.div_ceil(16) * 8;
        let first = (number * folded(queries) + self.queries.start / 2) * folded(keys);
        for block in 0..folded(self.keys) {
            let words = p.dropout.factors((first + block) as u64, folded(keys) as u64);
            for half in 0..2 {
                let key = block / 8 * 16 + block % 8 + 8 * half;
                let factors: Lanes<C> = from_fn(|i| C::of(words[i / 8 * 2 + half][i % 8]));
                into[key * STRIP + self.queries.start % STRIP..][..LANES].copy_from_slice(&factors);
            }
        }
    }

    #[inline(always)]
    fn multiply(&self, scores: &mut [C], factors: &mut [C]) {
        for (row, factors) in self.of(scores).zip(self.of(factors)) {
            *row = from_fn(|i| row[i] * factors[i]);
        }
    }

    /// Turns scores into weights, and writes each query's `lse`.
    #[inline(always)]
    fn softmax(&self, scores: &mut [C], lse: &mut [C]) {
        let seen = self.scale_and_mask(scores);
        let mut max = [C::neg_infinity(); LANES];
        let mut sum = [C::zero(); LANES];
        for row in self.of(scores) {
            max = from_fn(|i| if row[i] > max[i] { row[i] } else { max[i] });
        }
        if let Some(largest) = self.head.p.largest {
            let at = self.head.number * self.head.queries + self.queries.start;
            // SAFETY: each task has its own head.
            unsafe { largest.host().write(at, &max[..self.queries.len()]) };
        }
        // For a query that sees no key, subtracting ∞ makes every exponential 0.
        let max: Lanes<C> = from_fn(|i| if seen[i] == 0 { C::infinity() } else { max[i] });
        for row in self.of(scores) {
            for i in 0..LANES {
                row[i] = (row[i] - max[i]).exponential();
                sum[i] += row[i];
            }
        }
        let sum: Lanes<C> = from_fn(|i| if seen[i] == 0 { C::one() } else { sum[i] });
        let inverse: Lanes<C> = from_fn(|i| sum[i].recip());
        for row in self.of(scores) {
            *row = from_fn(|i| row[i] * inverse[i]);
        }
        self.queries.clone().enumerate().for_each(|(lane, i)| lse[i] = max[lane] + sum[lane].ln());
    }

    /// Turns `scores` into the softmax's weights, and `grads` from the gradient of the weights into
    /// the gradient of the scores.
    #[inline(always)]
    fn softmax_grad(&self, scores: &mut [C], grads: &mut [C], lse: &[C]) {
        self.scale_and_mask(scores);
        let lse: Lanes<C> = from_fn(|i| lse[(self.queries.start + i).min(self.queries.end - 1)]);
        let mut mean = [C::zero(); LANES];
        let scale = C::of(self.head.p.scale);
        for (row, grads) in self.of(scores).zip(self.of(grads)) {
            let grads = *grads;
            for i in 0..LANES {
                row[i] = (row[i] - lse[i]).exponential();
                mean[i] += row[i] * grads[i];
            }
        }
        for (row, grads) in self.of(scores).zip(self.of(grads)) {
            *grads = from_fn(|i| row[i] * (grads[i] - mean[i]) * scale);
        }
    }
}

pub(super) fn forward<C: Real>(p: &Problem) {
    Head::<C>::each(p, |h| {
        let [per_key, per_query, scores] = h.lengths();
        let lengths = [per_key, per_key, per_query, per_query, scores, scores];
        scratch(lengths, |[k, v, rows, transposed, weights, kept]| {
            h.load(p.k, 0..h.keys, k);
            h.load(p.v, 0..h.keys, v);
            // SAFETY: each task has its own head.
            let lse = unsafe { p.lse.host().slice_mut::<C>(h.number * h.queries, h.queries) };
            for (strip, keys) in h.strips() {
                let shape = [strip.len(), keys];
                h.load_strip(p.q, &strip, rows, transposed);
                h.scores(shape, k, transposed, weights);
                vectorized(
                    #[inline(always)]
                    || {
                        for group in Group::each(h, &strip, keys) {
                            group.softmax(weights, lse);
                            if p.dropout.threshold != 0 {
                                group.draw_dropout(kept);
                                group.multiply(weights, kept);
                            }
                        }
                    },
                );
                h.over_keys(shape, weights, v, rows);
                h.store(p.out, strip, rows);
            }
        });
    });
}

pub(super) fn backward<C: Real>(p: &Problem, g: &Gradients) {
    Head::<C>::each(p, |h| {
        let lse = p.lse.host().slice::<C>(h.number * h.queries, h.queries);
        let [per_key, per_query, scores] = h.lengths();
        let lengths = [
            per_key, per_key, per_key, per_key, per_query, per_query, per_query, scores, scores,
            scores,
        ];
        scratch(lengths, |[k, v, dk, dv, q, dout, transposed, weights, grads, kept]| {
            h.load(p.k, 0..h.keys, k);
            h.load(p.v, 0..h.keys, v);
            dk.fill(C::zero());
            dv.fill(C::zero());
            for (strip, keys) in h.strips() {
                let shape = [strip.len(), keys];
                h.load_strip(p.q, &strip, q, transposed);
                h.scores(shape, k, transposed, weights);
                h.load_strip(g.out, &strip, dout, transposed);
                h.scores(shape, v, transposed, grads);
                vectorized(
                    #[inline(always)]
                    || {
                        for group in Group::each(h, &strip, keys) {
                            if p.dropout.threshold != 0 {
                                group.draw_dropout(kept);
                                group.multiply(grads, kept);
                            }
                            group.softmax_grad(weights, grads, lse);
                            if p.dropout.threshold != 0 {
                                group.multiply(weights, kept);
                            }
                        }
                    },
                );
                h.over_queries(shape, weights, dout, dv);
                h.over_queries(shape, grads, q, dk);
                h.over_keys(shape, grads, k, q);
                h.store(g.q, strip, q);
            }
            h.store(g.k, 0..h.keys, dk);
            h.store(g.v, 0..h.keys, dv);
        });
    });
}
