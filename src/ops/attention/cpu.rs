//! Attention on the CPU. A task takes one head of one sequence, whether that is a whole row or is
//! packed with others. It works through a strip of queries at a time, against only the keys that the
//! strip can see. Only one strip's scores exist at once, and they stay in the cache between the
//! products.
//!
//! The scores have a row per key and a column per query. A vector then holds 16 queries, and the
//! softmax never sums across one.

use std::array::from_fn;
use std::ops::Range;

use super::{Gradients, Problem, Sequence};
use crate::Tensor;
use crate::device::math::Real;
use crate::device::simd::vectorized;
use crate::device::{parallel, scratch};
use crate::ops::matmul::microkernel::Output;
use crate::ops::matmul::tile::{self, Tile};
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
    /// The place in its row at which the sequence starts. Queries and keys are counted from there.
    start: usize,
    queries: usize,
    keys: usize,
    size: usize,
    /// The stride of a matrix with a column per element of the head.
    stride: usize,
}

/// A strip or a part of one. Its keys run from the strip's first key to the last that its queries
/// see, and there is at least one.
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
}

/// The number of rows to allocate for a matrix, since a product reads and writes whole tiles.
fn padded(rows: usize) -> usize {
    rows + tile::ROWS
}

impl<'a, C: Real> Head<'a, C> {
    fn each(p: &'a Problem<'a>, sequences: Option<&[Sequence]>, task: impl Fn(&Self) + Sync) {
        let &[batch, heads, queries, size] = p.q.shape() else { unreachable!("four axes") };
        let keys = p.k.shape()[2];
        let stride = size.next_multiple_of(tile::COLUMNS);
        let tile = Tile::for_factors(C::DTYPE);
        let whole = |number| Self { p, tile, number, start: 0, queries, keys, size, stride };
        let Some(sequences) = sequences else {
            return parallel(batch * heads, |number| task(&whole(number)));
        };
        // Neighboring tasks take different sequences, so that each thread's share is a similar mix.
        parallel(sequences.len() * heads, |i| {
            let (row, tokens) = &sequences[i % sequences.len()];
            let head = whole(row * heads + i / sequences.len());
            task(&Self { start: tokens.start, queries: tokens.len(), keys: tokens.len(), ..head });
        });
    }

    /// The lengths of three buffers: a matrix with a row per key, a matrix with a row per query of
    /// a strip, and a strip's scores.
    fn lengths(&self) -> [usize; 3] {
        let of_strip = self.p.reach.window.map_or(self.keys, |keys| self.keys.min(keys + STRIP));
        [padded(self.keys) * self.stride, padded(STRIP) * self.stride, padded(of_strip) * STRIP]
    }

    /// The index of this head's first query in a tensor that has one number for each query.
    fn first_query(&self) -> usize {
        self.number * self.p.q.shape()[2] + self.start
    }

    /// The index in `x` at which row `i` of this head starts.
    fn at(&self, x: &Tensor, i: usize) -> usize {
        let heads = self.p.q.shape()[1];
        let strides = x.strides();
        let head = self.number % heads / (heads / x.shape()[1]);
        self.number / heads * strides[0] + head * strides[1] + (self.start + i) * strides[2]
    }

    fn load(&self, x: &Tensor, rows: Range<usize>, into: &mut [C]) {
        let at = self.at(x, rows.start);
        x.host().read_rows(at, x.strides()[2], [rows.len(), self.size], into, self.stride);
    }

    fn store(&self, x: &Tensor, rows: Range<usize>, from: &[C]) {
        let at = self.at(x, rows.start);
        // SAFETY: each task has its own part of every output.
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

    /// The keys that the causal mask and the window let query `i` see.
    #[inline(always)]
    fn seen(&self, i: usize) -> Range<usize> {
        if !self.p.reach.causal {
            return 0..self.keys;
        }
        let end = (i + 1 + self.keys).saturating_sub(self.queries);
        self.p.reach.window.map_or(0, |keys| end.saturating_sub(keys))..end
    }

    /// Yields the strips of this head.
    fn strips(&self) -> impl Iterator<Item = Block> {
        (0..self.queries)
            .step_by(STRIP)
            .map(|start| self.block(start..self.queries.min(start + STRIP), self.seen(start).start))
    }

    /// Cuts a strip into parts of `len` queries. Under a causal mask the earlier ones have fewer keys.
    #[inline(always)]
    fn parts(&self, strip: &Block, len: usize) -> impl Iterator<Item = Block> {
        strip.queries.clone().step_by(len).map(move |start| {
            self.block(start..strip.queries.end.min(start + len), strip.keys.start)
        })
    }

    #[inline(always)]
    fn block(&self, queries: Range<usize>, first_key: usize) -> Block {
        Block { keys: first_key..self.seen(queries.end - 1).end.max(1), queries }
    }

    /// Computes `scores` = `of_keys`·`transposed`.
    fn scores(&self, strip: &Block, of_keys: &[C], transposed: &[C], scores: &mut [C]) {
        let a = self.tile.rows_of(&of_keys[strip.keys.start * self.stride..], self.stride);
        for Block { queries, keys } in self.parts(strip, self.tile.columns.max(LANES)) {
            let column = queries.start % STRIP;
            let b = self.tile.right(&transposed[column..], STRIP);
            let c = Output { data: &mut scores[column..], row: STRIP };
            let shape = [keys.len(), queries.len().next_multiple_of(LANES), self.size];
            self.tile.product(shape, a, b, c, false);
        }
    }

    /// Computes `into` = `weights`ᵀ·`of_keys`, which sums over the keys.
    fn over_keys(&self, strip: &Block, weights: &[C], of_keys: &[C], into: &mut [C]) {
        let b = self.tile.right(&of_keys[strip.keys.start * self.stride..], self.stride);
        for Block { queries, keys } in self.parts(strip, LANES) {
            let column = queries.start % STRIP;
            let a = self.tile.columns_of(&weights[column..], STRIP);
            let c = Output { data: &mut into[column * self.stride..], row: self.stride };
            self.tile.product([queries.len(), self.size, keys.len()], a, b, c, false);
        }
    }

    /// Computes `into` += `weights`·`of_queries`, which sums over the queries.
    fn over_queries(&self, strip: &Block, weights: &mut [C], of_queries: &[C], into: &mut [C]) {
        // The product takes whole tiles of rows, so those after each group's keys must be 0.
        let rows = strip.keys.len().next_multiple_of(self.tile.rows);
        for Block { queries, keys } in self.parts(strip, LANES) {
            for row in &mut weights.as_chunks_mut::<STRIP>().0[keys.len()..rows] {
                row[queries.start % STRIP..][..LANES].fill(C::zero());
            }
        }
        let a = self.tile.rows_of(weights, STRIP);
        let b = self.tile.right(of_queries, self.stride);
        let c = Output { data: &mut into[strip.keys.start * self.stride..], row: self.stride };
        self.tile.product([strip.keys.len(), self.size, strip.queries.len()], a, b, c, true);
    }
}

/// Sixteen neighboring queries of a strip, which fill one vector.
struct Group<'a, C> {
    head: &'a Head<'a, C>,
    queries: Range<usize>,
    /// The keys of its [`Block`], each of which has a row of scores.
    keys: Range<usize>,
}

impl<'a, C: Real> Group<'a, C> {
    #[inline(always)]
    fn each(head: &'a Head<C>, strip: &Block) -> impl Iterator<Item = Self> {
        head.parts(strip, LANES).map(move |Block { queries, keys }| Self { head, queries, keys })
    }

    /// Yields this group's part of `scores`, key by key.
    #[inline(always)]
    fn of<'b>(&self, scores: &'b mut [C]) -> impl Iterator<Item = &'b mut Lanes<C>> + use<'b, C> {
        let column = self.queries.start % STRIP / LANES;
        let rows = scores.as_chunks_mut::<STRIP>().0[..self.keys.len()].iter_mut();
        rows.map(move |row| &mut row.as_chunks_mut().0[column])
    }

    /// Scales the scores, and sets the masked ones to −∞. Returns how many keys each query sees.
    #[inline(always)]
    fn scale_and_mask(&self, scores: &mut [C]) -> [u32; LANES] {
        let head = self.head;
        let scale = C::of(self.head.p.scale);
        let rows_seen = |lane: usize| {
            let keys = head.seen(self.queries.start + lane);
            [keys.start, keys.end].map(|key| (key.min(self.keys.end) - self.keys.start) as u32)
        };
        let first: [u32; LANES] = from_fn(|lane| rows_seen(lane)[0]);
        let end: [u32; LANES] = from_fn(|lane| rows_seen(lane)[1]);
        for row in self.of(scores).take(end[0] as usize) {
            *row = row.map(|x| x * scale);
        }
        // A causal mask hides only the last few rows, and the most of them from the first query.
        // They are counted in floats, which keeps the compiler from vectorizing across them.
        let mut left = end.map(|last| C::of(last - end[0]));
        for row in self.of(scores).skip(end[0] as usize) {
            let scaled = row.map(|x| x * scale);
            *row = from_fn(|i| if left[i] > C::zero() { scaled[i] } else { C::neg_infinity() });
            left = left.map(|left| left - C::one());
        }
        // A window hides only the first few rows, and the most of them from the last query.
        for (j, row) in self.of(scores).take(first[LANES - 1] as usize).enumerate() {
            *row = from_fn(|i| if (j as u32) < first[i] { C::neg_infinity() } else { row[i] });
        }
        let mut seen = from_fn(|lane| end[lane] - first[lane]);
        let Some(mask) = head.p.mask else { return seen };
        for (lane, i) in self.queries.clone().enumerate() {
            let host = mask.host();
            let stride = mask.strides()[3];
            let start = head.at(mask, i) + (head.start + self.keys.start) * stride;
            let rows = self.of(scores).enumerate().skip(first[lane] as usize);
            for (j, row) in rows.take(seen[lane] as usize) {
                if host.slice::<u8>(start + j * stride, 1)[0] == 0 {
                    row[lane] = C::neg_infinity();
                    seen[lane] -= 1;
                }
            }
        }
        seen
    }

    /// Fills this group's part of `into` with dropout's factors. They are drawn in squares of 16
    /// that are aligned in the whole row, so a packed sequence's group may straddle two of them.
    #[inline(always)]
    fn draw_dropout(&self, into: &mut [C]) {
        let Head { p, number, start, .. } = *self.head;
        let folded = |len: usize| len.div_ceil(16) * 8;
        let [all_queries, all_keys] = [p.q, p.k].map(|x| folded(x.shape()[2]));
        let query = start + self.queries.start;
        let keys = start + self.keys.start..start + self.keys.end;
        let first = (number * all_queries + query / 16 * 8) * all_keys;
        let shift = query % 16;
        for block in keys.start / 16 * 8..folded(keys.end) {
            // One Philox block serves two keys that are 8 apart.
            let mut factors = [[C::zero(); 2 * LANES]; 2];
            for square in 0..(shift + LANES).div_ceil(16) {
                let counter = first + square * 8 * all_keys + block;
                let words = p.dropout.factors(counter as u64, all_keys as u64);
                for (half, factors) in factors.iter_mut().enumerate() {
                    factors.as_chunks_mut::<LANES>().0[square] =
                        from_fn(|i| C::of(words[i / 8 * 2 + half][i % 8]));
                }
            }
            for (half, factors) in factors.iter().enumerate() {
                let key = block / 8 * 16 + block % 8 + 8 * half;
                if keys.contains(&key) {
                    let at = (key - keys.start) * STRIP + self.queries.start % STRIP;
                    into[at..][..LANES].copy_from_slice(&factors[shift..][..LANES]);
                }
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
            let at = self.head.first_query() + self.queries.start;
            // SAFETY: each task has its own head of its own sequence.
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

pub(super) fn forward<C: Real>(p: &Problem, sequences: Option<&[Sequence]>) {
    Head::<C>::each(p, sequences, |h| {
        let [per_key, per_query, scores] = h.lengths();
        let lengths = [per_key, per_key, per_query, per_query, scores, scores];
        scratch(lengths, |[k, v, rows, transposed, weights, kept]| {
            h.load(p.k, 0..h.keys, k);
            h.load(p.v, 0..h.keys, v);
            // SAFETY: each task has its own head of its own sequence.
            let lse = unsafe { p.lse.host().slice_mut::<C>(h.first_query(), h.queries) };
            for strip in h.strips() {
                h.load_strip(p.q, &strip.queries, rows, transposed);
                h.scores(&strip, k, transposed, weights);
                vectorized(
                    #[inline(always)]
                    || {
                        for group in Group::each(h, &strip) {
                            group.softmax(weights, lse);
                            if p.dropout.threshold != 0 {
                                group.draw_dropout(kept);
                                group.multiply(weights, kept);
                            }
                        }
                    },
                );
                h.over_keys(&strip, weights, v, rows);
                h.store(p.out, strip.queries, rows);
            }
        });
    });
}

pub(super) fn backward<C: Real>(p: &Problem, sequences: Option<&[Sequence]>, g: &Gradients) {
    Head::<C>::each(p, sequences, |h| {
        let lse = p.lse.host().slice::<C>(h.first_query(), h.queries);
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
            for strip in h.strips() {
                h.load_strip(p.q, &strip.queries, q, transposed);
                h.scores(&strip, k, transposed, weights);
                h.load_strip(g.out, &strip.queries, dout, transposed);
                h.scores(&strip, v, transposed, grads);
                vectorized(
                    #[inline(always)]
                    || {
                        for group in Group::each(h, &strip) {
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
                h.over_queries(&strip, weights, dout, dv);
                h.over_queries(&strip, grads, q, dk);
                h.over_keys(&strip, grads, k, q);
                h.store(g.q, strip.queries, q);
            }
            h.store(g.k, 0..h.keys, dk);
            h.store(g.v, 0..h.keys, dv);
        });
    });
}
