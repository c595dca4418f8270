// Computes out = dropout(softmax(scale·q·kᵀ))·v and its gradients, without ever storing the scores.
// The method is FlashAttention-2 (Dao, 2023), with a backward pass that needs no atomics.
//
// A block owns a band of consecutive rows of one head's score matrix, and each of its warps owns 16
// or 32 of those rows. The block steps through the columns, and accumulates its results in
// registers:
//
//     kernel     rows      columns   results
//     forward    queries   keys      out
//     dq         queries   keys      dq
//     dkv        keys      queries   dk, dv
//
// One warp thus sums each result in a fixed order. The price is that the backward pass computes the
// scores twice.
//
// An `Engine<T, Tiling>` moves the operands through shared memory and multiplies them, so each
// engine's file gives the layout of shared memory. It is constructed from two `ScoreInputs` and any
// further arguments of its kernel (`more`). Inputs 0 are q and k. Inputs 1 are dout and v in the
// backward pass, and in the forward pass only their v is used. An engine has these methods:
//
//     advance(step)                  moves the block to a step; returns false if this warp skips it
//     start_scores<I>(scores)        starts scores = resident·streamedᵀ, for inputs I
//     start_add<I>(result, weights)  starts result += weights·streamed; `weights` is an `Operand`
//     finish_scores, finish_adds     wait for the products that were started into their arguments
//     spare_memory()                 returns the shared memory that follows the engine's own
//
// The backward pass starts the products of inputs 1 before those of inputs 0.
#pragma once

#include <cfloat>

#include "attention_statistics.cuh"

// The base class of an engine whose products are complete when their `start_*` method returns.
struct Synchronous {
    template <class... All> DEVICE void finish_scores(All&...) const {}
    template <class... All> DEVICE void finish_adds(All&...) const {}
};

// A warp's scores for one step, rounded to T to be side A of a product on tensor cores.
template <class T, class Tiling> struct RoundedScores {
    WarpOperand<Side::A, Tiling::WARP_ROWS> operands[Tiling::STEP / 16];

    RoundedScores() = default;
    DEVICE explicit RoundedScores(const typename Tiling::Scores& scores) {
#pragma unroll
        for (int i = 0; i < Tiling::STEP / 16; i++) {
            operands[i] = scores.template as_operand<T>(16 * i);
        }
    }
};

// Sums the columns of every SUMMED_ROWS rows of a rounded result, for the gradient of a bias. The
// sum is a product with a row of ones, on tensor cores. A warpgroup takes its own rows, and each of
// its warps takes a quarter of the columns.
template <class T, class Tiling, class Tile>
DEVICE void store_column_sums(const Band<Tiling>& band, Tile tile, Matrix<f32> to) {
    const u32 one = narrow_pair<T>(1.0f, 1.0f);
    const WarpOperand<Side::A, 16> ones = {{{{one, one, one, one}}}};
    const int first_row = band.warp / 4 * Tiling::ROWS;
    const int end_row = min(first_row + Tiling::ROWS, band.rows() - band.top);
#pragma unroll 1
    for (int row = first_row; row < end_row; row += SUMMED_ROWS) {
#pragma unroll 1
        for (int column = band.warp % 4 * 16; column < Tiling::WIDTH; column += 64) {
            Accumulator<16, 16> sums;
#pragma unroll
            for (int depth = 0; depth < SUMMED_ROWS; depth += 16) {
                sums.add<T>(ones, WarpOperand<Side::B, 16>::read<true>(tile, column, row + depth));
            }
            const Matrix<f32> part = to.from(u32(band.top + row) / SUMMED_ROWS, column);
#pragma unroll
            for (int c = 0; c < sums.C; c++) {
                if (sums.row(0) == 0 && sums.column(c) < part.columns) {
                    part.data[sums.column(c)] = sums.at[0][c];
                }
            }
        }
    }
}

// Rounds a block's result and stores it. The result is staged in shared memory, so that warps write
// whole rows.
template <class T, class Tiling>
DEVICE void store(const Band<Tiling>& band, const typename Tiling::Result& result, const Heads& to,
                  const Heads& column_sums = {}) {
    // A block with several warpgroups uses this tile past its nominal ROWS, for all of its rows.
    using Tile = AccumulatorTile<T, Tiling::ROWS, Tiling::WIDTH>;
    const Tile tile{shared_memory};
    // A block that had no steps has not yet waited for its first copies.
    cp_async_wait_and_sync<0>();
    result.write(tile, band.warp_row());
    __syncthreads();

    const u32 group = Tiling::BY_KEY ? band.p.summed_heads : 1;
    const int column = Tile::own_column();
    const int first_row = lane_index() / Tile::ROW_CHUNKS;
    const Matrix<T> target =
        band.head.template of<T>(to, band.rows(), group).from(band.warp_top(), band.slice + column);
#pragma unroll 1
    for (int row = first_row; row < min(target.rows, Tiling::WARP_ROWS);
         row += WARP / Tile::ROW_CHUNKS) {
        const auto chunk =
            tile.template array_at<Tile::CHUNK>(tile.offset(band.warp_row() + row, column));
        chunk.write(target.from(row, 0).data, target.columns);
    }
    if constexpr (sizeof(T) == 2) {
        if (column_sums.data) {
            const Matrix<f32> sums = band.head.template of<f32>(column_sums, 0, group);
            store_column_sums<T>(band, tile, sums.from(0, band.slice));
        }
    }
}

// The forward pass, with an online softmax. A row's weights are e^(score - reference), where the
// reference is the row's largest score at the time that it was last set. When a score exceeds the
// reference by more than RESCALE_THRESHOLD, it becomes the new reference, and the row's sums so far
// are rescaled to match. The threshold spares most steps that rescaling.
template <class T, class Tiling, template <class, class> class Engine, class... More>
DEVICE void forward(const Attention& p, const Schedule& schedule, const More&... more) {
    using Scores = typename Tiling::Scores;
    using Operand = typename Engine<T, Tiling>::Operand;
    constexpr int R = Scores::R;
    constexpr f32 RESCALE_THRESHOLD = sizeof(T) == 4 ? 0.0f : 2.0f;
    const Band<Tiling> band(p, schedule);
    Engine<T, Tiling> engine(band, band.template inputs<T>(p.q, p.k),
                             band.template inputs<T>(p.q, p.v), more...);
    // A positive scale keeps the order of the scores, so it is applied only in the exponent. Any
    // other scale is applied to the scores at once.
    const f32 scale = p.scale > 0.0f ? p.scale : 1.0f;

    typename Tiling::Result out;
    f32 reference[R];
    // Each lane keeps the maximum and the total of its own columns. The totals of a row's four
    // lanes are added only at the end.
    f32 lane_max[R];
    f32 total[R] = {};
    typename Band<Tiling>::ScoreBits seen = 0;
#pragma unroll
    for (int r = 0; r < R; r++) {
        reference[r] = -FLT_MAX; // With -∞, a masked score would give NaN.
        lane_max[r] = -INFINITY;
    }

    band.for_each_step([&](Step step) {
        if (!engine.advance(step)) {
            return;
        }
        const auto selection = band.select(step);
        seen |= selection.visible;
        Scores weights;
        engine.template start_scores<0>(weights);
        engine.finish_scores(weights);
        if (!band.is_fast_path(step)) {
            if (!(p.scale > 0.0f)) {
                weights.each([&](f32& x, int, int) { x = __fmul_rn(x, p.scale); });
            }
            band.apply_mask(weights, selection.visible);
        }
        weights.each([&](f32& x, int r, int) { lane_max[r] = fmaxf(lane_max[r], x); });

        f32 factor[R], offset[R];
        bool needs_rescale = false;
#pragma unroll
        for (int r = 0; r < R; r++) {
            factor[r] = __fmul_rn(scale, LOG2_E);
            offset[r] = __fmul_rn(reference[r], -LOG2_E);
            needs_rescale |= __fmul_rn(lane_max[r], scale) > reference[r] + RESCALE_THRESHOLD;
            needs_rescale |= is_large<T>(reference[r]);
        }
        if (__any_sync(ALL_LANES, needs_rescale)) {
#pragma unroll
            for (int r = 0; r < R; r++) {
                const f32 largest = __fmul_rn(row_max(lane_max[r]), scale);
                const f32 new_reference =
                    largest > reference[r] + RESCALE_THRESHOLD ? largest : reference[r];
                const f32 correction = exp2_approx((reference[r] - new_reference) * LOG2_E);
                reference[r] = new_reference;
                offset[r] = __fmul_rn(new_reference, -LOG2_E);
                total[r] = __fmul_rn(total[r], correction);
#pragma unroll
                for (f32& x : out.at[r]) {
                    x *= correction;
                }
                if (is_large<T>(new_reference)) {
                    factor[r] = LOG2_E;
                    offset[r] = 0.0f;
#pragma unroll
                    for (f32& x : weights.at[r]) {
                        x = __fmul_rn(x, scale) - new_reference;
                    }
                }
            }
        }
        // `fmaxf` ignored any NaN among the scores, but here it reaches the total, and so the
        // output.
        weights.each([&](f32& x, int r, int) {
            x = exp2_approx(fmaf(x, factor[r], offset[r]));
            total[r] += x;
        });
        // Each branch rounds the weights for itself. If the rounding came after the branches, the
        // one without dropout would have to copy the weights.
        Operand operand;
        if (p.dropout.threshold) {
            weights.each(
                [&](f32& x, int r, int c) { x *= band.dropout_factor(selection.kept, r, c); });
            operand = Operand(weights);
        } else {
            operand = Operand(weights);
        }
        engine.template start_add<1>(out, operand);
        engine.finish_adds(out);
    });

    // A total of 0 does not prove that a row is fully masked. Its scores may have overflowed to -∞,
    // and then its output must be NaN, so that the loss scaler notices.
    bool is_fully_masked[R];
    f32 inverse[R];
#pragma unroll
    for (int r = 0; r < R; r++) {
        const f32 largest = fmaxf(row_max(lane_max[r]) * scale, -FLT_MAX);
        is_fully_masked[r] = row_sum(band.has_any(seen, r)) == 0.0f;
        total[r] = row_sum(total[r]);
        inverse[r] = 1.0f / total[r];
        const int query = band.warp_top() + out.row(r);
        if (query < p.queries && out.column(0) == 0 && band.slice == 0) {
            band.head.of(p.lse)[query] =
                is_fully_masked[r] ? INFINITY : reference[r] + logf(total[r]);
            if (p.largest) {
                band.head.of(p.largest)[query] = is_fully_masked[r] ? -INFINITY : largest;
            }
        }
    }
    out.each([&](f32& x, int r, int) { x = is_fully_masked[r] ? 0.0f : x * inverse[r]; });
    store<T>(band, out, p.out);
}

// The backward pass, which computes dq, or dk and dv, depending on the Tiling:
//
//     w = exp(scale·q·kᵀ - lse)    ds = w ∘ (dropout(dout·vᵀ) - delta)
//     dq = scale·ds·k              dk = scale·dsᵀ·q              dv = dropout(w)ᵀ·dout
//
// attention_statistics.cuh defines lse and delta. The dkv kernel computes wᵀ and dsᵀ directly, so
// that in it too they pass from one product to the next without leaving their warp.
template <class T, class Tiling, template <class, class> class Engine, class... More>
DEVICE void backward(const Attention& p, const Schedule& schedule, const Gradients& g,
                     const More&... more) {
    using Scores = typename Tiling::Scores;
    using Operand = typename Engine<T, Tiling>::Operand;
    constexpr bool BY_KEY = Tiling::BY_KEY;
    const Band<Tiling> band(p, schedule);
    Engine<T, Tiling> engine(band, band.template inputs<T>(p.q, p.k),
                             band.template inputs<T>(g.out, p.v), more...);
    Statistics<T, Tiling> statistics(band, g, engine.spare_memory());
    const f32 factor = __fmul_rn(p.scale, LOG2_E);

    typename Tiling::Result dq_or_dk, dv;
    band.for_each_step([&](Step step) {
        statistics.request(step);
        if (!engine.advance(step)) {
            return;
        }
        // The masks are computed first, while the scores do not yet occupy registers.
        const auto selection = band.select(step);
        Scores weights, ds;
        engine.template start_scores<1>(ds);
        engine.template start_scores<0>(weights);
        statistics.receive(step);
        engine.finish_scores(ds, weights);

        if (statistics.has_large) {
            statistics.template each<OFFSET>([&](f32 lse, int r, int c) {
                f32& x = weights.at[r][c];
                x = is_large<T>(lse) ? (__fmul_rn(x, p.scale) - lse) * LOG2_E
                                     : fmaf(x, factor, __fmul_rn(lse, -LOG2_E));
            });
        } else {
            statistics.template each<OFFSET>([&](f32 offset, int r, int c) {
                weights.at[r][c] = fmaf(weights.at[r][c], factor, offset);
            });
        }
        if (!band.is_fast_path(step)) {
            band.apply_mask(weights, selection.visible);
        }

        // Each branch on dropout rounds for itself, so that the one without dropout copies nothing.
        Operand w_operand, ds_operand;
        const auto through_softmax = [&](auto drop) {
            statistics.template each<DELTA>([&](f32 delta, int r, int c) {
                const f32 weight = exp2_approx(weights.at[r][c]);
                ds.at[r][c] = weight * __fsub_rn(drop(ds.at[r][c], r, c), delta);
                weights.at[r][c] = drop(weight, r, c);
            });
            ds_operand = Operand(ds);
            w_operand = Operand(weights);
        };
        if (p.dropout.threshold) {
            through_softmax([&](f32 x, int r, int c) {
                return __fmul_rn(x, band.dropout_factor(selection.kept, r, c));
            });
        } else {
            through_softmax([](f32 x, int, int) { return x; });
        }

        if constexpr (BY_KEY) {
            engine.template start_add<1>(dv, w_operand);
            engine.template start_add<0>(dq_or_dk, ds_operand);
            engine.finish_adds(dv, dq_or_dk);
        } else {
            engine.template start_add<0>(dq_or_dk, ds_operand);
            engine.finish_adds(dq_or_dk);
        }
    });

    dq_or_dk.each([&](f32& x, int, int) { x *= p.scale; });
    store<T>(band, dq_or_dk, BY_KEY ? g.k : g.q, BY_KEY ? g.k_sums : g.q_sums);
    if constexpr (BY_KEY) {
        store<T>(band, dv, g.v, g.v_sums);
    }
}

// Defines the three kernels for one portable engine, type and head size. The last two arguments are
// the KiB of shared memory that the launch in src/ops/attention/ gives to the tiles. The launch
// adds room for the statistics.
#define ATTENTION_KERNELS(NAME, Engine, Tiling, T, SIZE, FORWARD_KIB, BACKWARD_KIB)                \
    static_assert(Engine<T, Tiling<Pass::FORWARD, SIZE>>::TILE_BYTES == (FORWARD_KIB) * 1024);     \
    static_assert(Engine<T, Tiling<Pass::DQ, SIZE>>::TILE_BYTES == (BACKWARD_KIB) * 1024);         \
    static_assert(Engine<T, Tiling<Pass::DKV, SIZE>>::TILE_BYTES +                                 \
                      4 * Tiling<Pass::DKV, SIZE>::STATISTICS_BYTES <=                             \
                  ((BACKWARD_KIB) + 1 + TURING) * 1024);                                           \
    KERNEL(4 * WARP, 2) NAME##_forward_##T##_##SIZE(const Attention p, const Schedule s) {         \
        forward<T, Tiling<Pass::FORWARD, SIZE>, Engine>(p, s);                                     \
    }                                                                                              \
    KERNEL(4 * WARP, 2)                                                                            \
    NAME##_dq_##T##_##SIZE(const Attention p, const Schedule s, const Gradients g) {               \
        backward<T, Tiling<Pass::DQ, SIZE>, Engine>(p, s, g);                                      \
    }                                                                                              \
    KERNEL(4 * WARP, 2)                                                                            \
    NAME##_dkv_##T##_##SIZE(const Attention p, const Schedule s, const Gradients g) {              \
        backward<T, Tiling<Pass::DKV, SIZE>, Engine>(p, s, g);                                     \
    }
