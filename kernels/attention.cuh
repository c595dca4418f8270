// out = dropout(softmax(scale·q·kᵀ))·v and its gradients, without ever storing the scores. The
// method is FlashAttention-2 (Dao, 2023), with a backward pass that needs no atomics.
//
// A block owns a band of rows of one head's scores, and each of its warps 16 or 32 of those rows.
// It walks along the band, and sums into results that stay in registers:
//
//     kernel     rows      walks over   sums
//     forward    queries   keys         out
//     dq         queries   keys         dq
//     dkv        keys      queries      dk, dv
//
// So each result is summed by one warp in one order. The price is that the backward pass computes
// the scores twice.
//
// An `Engine<T, Tiling>` moves operands through shared memory and multiplies them. It is given two
// `Factors`, of which the first Tiling::OWN have an `own`, and any `more` that its kernel has:
//
//     advance(step)                  moves the block to a step; false if this warp skips it
//     start_scores<I>(scores)        scores = own·otherᵀ of factors I, for the warp's patch
//     start_add<I>(result, weights)  result += weights·other, for weights made into its `Operand`
//     finish_scores, finish_adds     wait for the products that were started into their arguments
//     spare_memory()                 the shared memory behind the engine's own
//
// The backward pass starts the products of factors 1 before those of factors 0.
#pragma once

#include <cfloat>

#include "attention_statistics.cuh"

// The base of an engine whose products have ended when their `start` returns.
struct Synchronous {
    template <class... Sums> DEVICE void finish_scores(Sums&...) const {}
    template <class... Sums> DEVICE void finish_adds(Sums&...) const {}
};

// A patch that is rounded to T, as the first operand of a product on tensor cores.
template <class T, class Tiling> struct RoundedPatch {
    Strip<Side::A, Tiling::WARP_ROWS> strips[Tiling::STEP / 16];

    RoundedPatch() = default;
    DEVICE explicit RoundedPatch(const typename Tiling::Scores& scores) {
#pragma unroll
        for (int i = 0; i < Tiling::STEP / 16; i++) {
            strips[i] = scores.template strip<T>(16 * i);
        }
    }
};

// Sums the columns of every SUMMED_ROWS rows of a rounded result, as a product with a row of ones.
// A warpgroup takes its own rows, and each of its warps a quarter of the columns.
template <class T, class Tiling, class Tile>
DEVICE void store_column_sums(const Band<Tiling>& band, Tile tile, Matrix<f32> to) {
    const u32 one = narrow_pair<T>(1.0f, 1.0f);
    const Strip<Side::A, 16> ones = {{{{one, one, one, one}}}};
    const int first_row = band.warp / 4 * Tiling::ROWS;
    const int end_row = min(first_row + Tiling::ROWS, band.rows() - band.top);
#pragma unroll 1
    for (int row = first_row; row < end_row; row += SUMMED_ROWS) {
#pragma unroll 1
        for (int column = band.warp % 4 * 16; column < Tiling::WIDTH; column += 64) {
            Sums<16, 16> sums;
#pragma unroll
            for (int depth = 0; depth < SUMMED_ROWS; depth += 16) {
                sums.add<T>(ones, Strip<Side::B, 16>::read<true>(tile, column, row + depth));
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

// Rounds a block's result and stores it, through shared memory so that warps write whole rows.
template <class T, class Tiling>
DEVICE void store(const Band<Tiling>& band, const typename Tiling::Result& result, const Heads& to,
                  const Heads& column_sums = {}) {
    // The tile goes on for as many rows as the block has.
    using Tile = SumTile<T, Tiling::ROWS, Tiling::WIDTH>;
    const Tile tile{shared_memory};
    await_copies<0>(); // A band with no steps has not waited for its first copies.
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
            tile.template run<Tile::CHUNK>(tile.offset(band.warp_row() + row, column));
        chunk.write(target.from(row, 0).data, target.columns);
    }
    if constexpr (sizeof(T) == 2) {
        if (column_sums.data) {
            const Matrix<f32> sums = band.head.template of<f32>(column_sums, 0, group);
            store_column_sums<T>(band, tile, sums.from(0, band.slice));
        }
    }
}

// The softmax is online: a row's weights are taken relative to a reference, which is its largest
// score when it is set. Once a score passes the reference by more than SLACK, it becomes the new
// one, and what has been summed shrinks to match. With this slack most steps need no shrinking.
template <class T, class Tiling, template <class, class> class Engine, class... More>
DEVICE void forward(const Attention& p, const Schedule& schedule, const More&... more) {
    using Scores = typename Tiling::Scores;
    using Operand = typename Engine<T, Tiling>::Operand;
    constexpr int R = Scores::R;
    constexpr f32 SLACK = sizeof(T) == 4 ? 0.0f : 2.0f;
    const Band<Tiling> band(p, schedule);
    Engine<T, Tiling> engine(band, band.template factors<T>(p.q, p.k),
                             band.template factors<T>(p.q, p.v), more...);
    // A positive scale keeps the order of the scores, so it can wait until the exponent is taken.
    const f32 scale = p.scale > 0.0f ? p.scale : 1.0f;

    typename Tiling::Result out;
    f32 reference[R];
    f32 peak[R], total[R] = {}; // Each lane keeps these for its own columns until the end.
    typename Band<Tiling>::Set seen = 0;
#pragma unroll
    for (int r = 0; r < R; r++) {
        reference[r] = -FLT_MAX; // Not -∞, which a masked score would turn into NaN.
        peak[r] = -INFINITY;
    }

    band.walk([&](Step step) {
        if (!engine.advance(step)) {
            return;
        }
        const auto selection = band.select(step);
        seen |= selection.visible;
        Scores weights;
        engine.template start_scores<0>(weights);
        engine.finish_scores(weights);
        if (!band.is_plain(step)) {
            if (!(p.scale > 0.0f)) {
                weights.each([&](f32& x, int, int) { x = __fmul_rn(x, p.scale); });
            }
            band.hide(weights, selection.visible);
        }
        weights.each([&](f32& x, int r, int) { peak[r] = fmaxf(peak[r], x); });

        f32 factor[R], offset[R];
        bool is_unusual = false;
#pragma unroll
        for (int r = 0; r < R; r++) {
            factor[r] = __fmul_rn(scale, LOG2_E);
            offset[r] = __fmul_rn(reference[r], -LOG2_E);
            is_unusual |= __fmul_rn(peak[r], scale) > reference[r] + SLACK;
            is_unusual |= is_large<T>(reference[r]);
        }
        if (__any_sync(ALL_LANES, is_unusual)) {
#pragma unroll
            for (int r = 0; r < R; r++) {
                const f32 largest = __fmul_rn(row_max(peak[r]), scale);
                const f32 raised = largest > reference[r] + SLACK ? largest : reference[r];
                const f32 shrink = power_of_two((reference[r] - raised) * LOG2_E);
                reference[r] = raised;
                offset[r] = __fmul_rn(raised, -LOG2_E);
                total[r] = __fmul_rn(total[r], shrink);
#pragma unroll
                for (f32& x : out.at[r]) {
                    x *= shrink;
                }
                if (is_large<T>(raised)) {
                    factor[r] = LOG2_E;
                    offset[r] = 0.0f;
#pragma unroll
                    for (f32& x : weights.at[r]) {
                        x = __fmul_rn(x, scale) - raised;
                    }
                }
            }
        }
        // fmaxf passes over a NaN, but it comes back here, and spreads through the total.
        weights.each([&](f32& x, int r, int) {
            x = power_of_two(fmaf(x, factor[r], offset[r]));
            total[r] += x;
        });
        // Each side of the branch rounds, or else the side without dropout would copy the weights.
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

    // A total of 0 does not prove that a row saw nothing. Its scores may have overflowed to -∞, and
    // then it has to become NaN, for the loss scaler to notice.
    bool blind[R];
    f32 inverse[R];
#pragma unroll
    for (int r = 0; r < R; r++) {
        const f32 largest = fmaxf(row_max(peak[r]) * scale, -FLT_MAX);
        blind[r] = row_sum(band.has_any(seen, r)) == 0.0f;
        total[r] = row_sum(total[r]);
        inverse[r] = 1.0f / total[r];
        const int query = band.warp_top() + out.row(r);
        if (query < p.queries && out.column(0) == 0 && band.slice == 0) {
            band.head.of(p.lse)[query] = blind[r] ? INFINITY : reference[r] + logf(total[r]);
            if (p.largest) {
                band.head.of(p.largest)[query] = blind[r] ? -INFINITY : largest;
            }
        }
    }
    out.each([&](f32& x, int r, int) { x = blind[r] ? 0.0f : x * inverse[r]; });
    store<T>(band, out, p.out);
}

//     w = exp(scale·q·kᵀ - lse)    ds = w ∘ (dropout(dout·vᵀ) - delta)
//     dq = scale·ds·k              dk = scale·dsᵀ·q              dv = dropout(w)ᵀ·dout
//
// By key, the kernel computes wᵀ and dsᵀ directly, so that they too go from one product to the next
// without leaving their warp.
template <class T, class Tiling, template <class, class> class Engine, class... More>
DEVICE void backward(const Attention& p, const Schedule& schedule, const Gradients& g,
                     const More&... more) {
    using Scores = typename Tiling::Scores;
    using Operand = typename Engine<T, Tiling>::Operand;
    constexpr bool BY_KEY = Tiling::BY_KEY;
    const Band<Tiling> band(p, schedule);
    Engine<T, Tiling> engine(band, band.template factors<T>(p.q, p.k),
                             band.template factors<T>(g.out, p.v), more...);
    Statistics<T, Tiling> statistics(band, g, engine.spare_memory());
    const f32 factor = __fmul_rn(p.scale, LOG2_E);

    typename Tiling::Result dq_or_dk, dv;
    band.walk([&](Step step) {
        statistics.request(step);
        if (!engine.advance(step)) {
            return;
        }
        // This comes first, while the scores take no registers.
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
        if (!band.is_plain(step)) {
            band.hide(weights, selection.visible);
        }

        // As in the forward pass, each side of the branch on dropout rounds for itself.
        Operand w_operand, ds_operand;
        const auto through_softmax = [&](auto drop) {
            statistics.template each<DELTA>([&](f32 delta, int r, int c) {
                const f32 weight = power_of_two(weights.at[r][c]);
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

// The three kernels for one portable engine, type and size of head. The last two arguments are the
// KiB of tiles that src/ops/attention/cuda.rs launches them with. It adds room for statistics.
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
