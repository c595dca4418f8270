//! Attention on the CPU. A task takes one head, and works through it a strip of queries at a time.
//! Only one strip's scores exist at once, and they stay in the cache between the products.

use std::ops::Range;

use super::{Gradients, Problem};
use crate::Tensor;
use crate::device::math::{self, Real};
use crate::device::simd::vectorized;
use crate::device::{parallel, scratch};
use crate::ops::matmul::tile::{self, Tile};

/// Rows of scores are handled in multiples of this, so that their loops have no scalar tails.
const LANES: usize = 16;

/// One head of one sequence, and the strides of its scratch matrices.
struct Head<'a, C> {
    p: &'a Problem<'a>,
    tile: Tile<C>,
    /// Counts heads through the batch.
    number: usize,
    queries: usize,
    keys: usize,
    size: usize,
    /// Queries in a strip.
    strip: usize,
    /// The stride of a matrix with a column per key, and the rows of one with a row per key.
    wide: usize,
    /// The stride of a matrix with a column per element of the head.
    narrow: usize,
}

impl<'a, C: Real> Head<'a, C> {
    fn each(p: &'a Problem<'a>, task: impl Fn(&Self) + Sync) {
        let &[batch, heads, queries, size] = p.q.shape() else { unreachable!("four axes") };
        let keys = p.k.shape()[2];
        // Short strips waste less above the diagonal; long ones make deeper products in backward.
        let strip = if queries <= 128 { tile::ROWS } else { 2 * tile::ROWS };
        let (wide, narrow) =
            (keys.next_multiple_of(tile::COLUMNS) + LANES, size.next_multiple_of(tile::COLUMNS));
        let tile = Tile::best();
        parallel(batch * heads, |number| {
            task(&Self { p, tile, number, queries, keys, size, strip, wide, narrow });
        });
    }

    /// Where row `i` of this head starts in `x`.
    fn at(&self, x: &Tensor, i: usize) -> usize {
        let (heads, strides) = (self.p.q.shape()[1], x.strides());
        let head = self.number % heads / (heads / x.shape()[1]);
        self.number / heads * strides[0] + head * strides[1] + i * strides[2]
    }

    fn load(&self, x: &Tensor, rows: Range<usize>, into: &mut [C]) {
        let (host, start, stride) = (x.host(), self.at(x, 0), x.strides()[2]);
        for (i, into) in rows.zip(into.chunks_mut(self.narrow)) {
            host.read(start + i * stride, &mut into[..self.size]);
        }
    }

    fn store(&self, x: &Tensor, rows: Range<usize>, from: &[C]) {
        let (host, start, stride) = (x.host(), self.at(x, 0), x.strides()[2]);
        for (i, from) in rows.zip(from.chunks(self.narrow)) {
            // SAFETY: each task has its own head of every output.
            unsafe { host.write(start + i * stride, &from[..self.size]) };
        }
    }

    /// Transposes a matrix with a row per key.
    fn transpose(&self, from: &[C], into: &mut [C]) {
        for first in (0..self.keys).step_by(4) {
            let lines = std::array::from_fn(|j| &from[(first + j) * self.narrow..][..self.size]);
            tile::interleave(lines, &mut into[first..], self.wide);
        }
    }

    /// How many keys, from the first, causality lets query `i` see.
    fn seen(&self, i: usize) -> usize {
        if self.p.causal { (i + 1 + self.keys).saturating_sub(self.queries) } else { self.keys }
    }

    /// Each strip's queries, with the keys that its last query sees, or one if that is none.
    fn strips(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let ends =
            (0..self.queries).step_by(self.strip).map(|i| (i, self.queries.min(i + self.strip)));
        ends.map(|(start, end)| (start..end, self.seen(end - 1).max(1)))
    }

    /// `into` = `rows`·`transposed`: a strip's row for each query, and a column for each key.
    fn against_keys(&self, [m, keys]: [usize; 2], rows: &[C], transposed: &[C], into: &mut [C]) {
        let a = self.tile.rows_of(rows, self.narrow);
        self.tile.product(
            [m, keys, self.size],
            a,
            self.tile.right(transposed, self.wide),
            (into, self.wide),
            false,
        );
    }

    /// `into` = `weights`·`rows`, which sums over keys.
    fn over_keys(&self, [m, keys]: [usize; 2], weights: &[C], rows: &[C], into: &mut [C]) {
        let a = self.tile.rows_of(weights, self.wide);
        self.tile.product(
            [m, self.size, keys],
            a,
            self.tile.right(rows, self.narrow),
            (into, self.narrow),
            false,
        );
    }

    /// `into` += `weights`ᵀ·`rows`, which sums over a strip's queries.
    fn over_queries(&self, [m, keys]: [usize; 2], weights: &[C], rows: &[C], into: &mut [C]) {
        let a = self.tile.columns_of(weights, self.wide);
        self.tile.product(
            [keys, self.size, m],
            a,
            self.tile.right(rows, self.narrow),
            (into, self.narrow),
            true,
        );
    }

    /// Scales the scores of query `i`, and sets those that it may not see to −∞. Returns whether
    /// it sees any.
    #[inline(always)]
    fn scale_and_hide(&self, i: usize, scores: &mut [C]) -> bool {
        let (mut seen, scale) = (self.seen(i) as u32, C::of(self.p.scale));
        for (j, score) in scores.iter_mut().enumerate() {
            *score = if (j as u32) < seen { *score * scale } else { C::neg_infinity() };
        }
        if let Some(mask) = self.p.mask {
            let (host, start, stride) = (mask.host(), self.at(mask, i), mask.strides()[3]);
            for (j, score) in scores[..seen as usize].iter_mut().enumerate() {
                if host.slice::<u8>(start + j * stride, 1)[0] == 0 {
                    (*score, seen) = (C::neg_infinity(), seen - 1);
                }
            }
        }
        seen > 0
    }

    /// Gives `each` every 16 columns' number, and their dropout factors for query `i`.
    #[inline(always)]
    fn dropout(&self, i: usize, columns: usize, mut each: impl FnMut(usize, [C; LANES])) {
        if self.p.dropout.threshold == 0 {
            return;
        }
        let folded = |len: usize| len.div_ceil(16) * 8;
        let first = (self.number * folded(self.queries) + i / 16 * 8 + i % 8) * folded(self.keys);
        for group in 0..columns / LANES {
            let words = self.p.dropout.factors((first + 8 * group) as u64);
            let pair = words[i / 8 % 2 * 2..][..2].as_flattened();
            each(group, std::array::from_fn(|j| C::of(pair[j])));
        }
    }
}

#[inline(always)]
fn multiply<C: Real>(row: &mut [C], group: usize, factors: [C; LANES]) {
    row[group * LANES..][..LANES].iter_mut().zip(factors).for_each(|(x, factor)| *x *= factor);
}

pub(super) fn forward<C: Real>(p: &Problem) {
    Head::<C>::each(p, |h| {
        let (per_key, per_query) = (h.wide * h.narrow, h.strip * h.narrow);
        scratch([per_key, per_key, per_query, h.strip * h.wide], |[kt, v, rows, weights]| {
            h.load(p.k, 0..h.keys, v);
            h.transpose(v, kt);
            h.load(p.v, 0..h.keys, v);
            // SAFETY: each task has its own head.
            let lse = unsafe { p.lse.host().slice_mut::<C>(h.number * h.queries, h.queries) };
            for (strip, keys) in h.strips() {
                let shape = [strip.len(), keys];
                h.load(p.q, strip.clone(), rows);
                h.against_keys(shape, rows, kt, weights);
                vectorized(
                    #[inline(always)]
                    || {
                        for (i, row) in strip.clone().zip(weights.chunks_mut(h.wide)) {
                            let row = &mut row[..keys.next_multiple_of(LANES)];
                            if !h.scale_and_hide(i, row) {
                                lse[i] = C::infinity();
                                row.fill(C::zero());
                                continue;
                            }
                            let most = math::max(row);
                            math::exponentiate(row, most);
                            let sum = math::sum(row);
                            lse[i] = most + sum.ln();
                            math::scale(row, sum.recip());
                            h.dropout(i, row.len(), |group, factors| multiply(row, group, factors));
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
        scratch([h.wide * h.narrow; 5], |[k, kt, vt, dk, dv]| {
            h.load(p.v, 0..h.keys, k);
            h.transpose(k, vt);
            h.load(p.k, 0..h.keys, k);
            h.transpose(k, kt);
            dk.fill(C::zero());
            dv.fill(C::zero());
            let (per_query, scores) = (h.strip * h.narrow, h.strip * h.wide);
            scratch(
                [per_query, per_query, scores, scores, h.wide],
                |[q, dout, weights, dscores, kept]| {
                    for (strip, keys) in h.strips() {
                        let (shape, columns) = ([strip.len(), keys], keys.next_multiple_of(LANES));
                        h.load(p.q, strip.clone(), q);
                        h.load(g.out, strip.clone(), dout);
                        h.against_keys(shape, q, kt, weights);
                        h.against_keys(shape, dout, vt, dscores);
                        vectorized(
                            #[inline(always)]
                            || {
                                let rows =
                                    weights.chunks_mut(h.wide).zip(dscores.chunks_mut(h.wide));
                                for (i, (weights, dscores)) in strip.clone().zip(rows) {
                                    // The transposed products read on to the end of a tile.
                                    dscores[keys..columns].fill(C::zero());
                                    dscores[columns..][..8].fill(C::zero());
                                    weights[columns..][..8].fill(C::zero());
                                    let (weights, dscores) =
                                        (&mut weights[..columns], &mut dscores[..columns]);
                                    h.scale_and_hide(i, weights);
                                    math::exponentiate(weights, lse[i]);
                                    h.dropout(i, columns, |group, factors| {
                                        multiply(dscores, group, factors);
                                        kept[group * LANES..][..LANES].copy_from_slice(&factors);
                                    });
                                    let (mean, scale) =
                                        (math::dot(weights, dscores), C::of(p.scale));
                                    for (d, &weight) in dscores.iter_mut().zip(&*weights) {
                                        *d = weight * (*d - mean) * scale;
                                    }
                                    if p.dropout.threshold != 0 {
                                        weights
                                            .iter_mut()
                                            .zip(&*kept)
                                            .for_each(|(x, &factor)| *x *= factor);
                                    }
                                }
                            },
                        );
                        h.over_queries(shape, weights, dout, dv);
                        h.over_queries(shape, dscores, q, dk);
                        h.over_keys(shape, dscores, k, q);
                        h.store(g.q, strip, q);
                    }
                },
            );
            h.store(g.k, 0..h.keys, dk);
            h.store(g.v, 0..h.keys, dv);
        });
    });
}
