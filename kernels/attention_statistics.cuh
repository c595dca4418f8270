// The two numbers that attention's backward pass needs for each query: `lse`, the logarithm of the
// softmax's denominator, and `delta`, the dot product of the output and its gradient.
//
// The dq kernel computes delta for its own rows, and turns lse into the `offset` -lse·log₂e of a
// weight's exponent. It leaves both for the dkv kernel in Gradients::statistics. There a head's
// queries are padded to a multiple of 64. Every 16 queries have their 16 offsets and then their 16
// deltas, in an order that puts the four columns of one lane side by side. If one of the 16 has a
// large lse, all their offsets are NaN.
#pragma once

#include "attention_scores.cuh"

constexpr f32 LOG2_E = 1.44269504088896341f;

// 2ˣ. Subnormal results become 0.
DEVICE f32 power_of_two(f32 x) {
    f32 y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// A weight is exp(scale·score - reference). One multiply-add gives its exponent in base 2, if both
// scale and reference were multiplied by log₂e before. That rounding moves the exponent by 2⁻²⁴ of
// the reference, which a 16-bit weight does not show unless the reference is large. For a large
// one, and always in FP32, the kernels subtract first, so that the largest score gives exactly 0.
template <class T> DEVICE bool is_large(f32 reference) {
    return sizeof(T) == 4 || fabsf(reference) > 256.0f;
}

// Combines a number over the four lanes that share a row.
template <class Combine> DEVICE f32 across_row(f32 x, Combine combine) {
    x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return combine(x, __shfl_xor_sync(ALL_LANES, x, 2));
}
DEVICE f32 row_sum(f32 x) {
    return across_row(x, [](f32 x, f32 y) { return x + y; });
}
DEVICE f32 row_max(f32 x) {
    return across_row(x, [](f32 x, f32 y) { return fmaxf(x, y); });
}

enum Statistic { OFFSET, DELTA };

DEVICE u32 padded_queries(const Attention& p) { return (u32(p.queries) + 63) / 64 * 64; }

DEVICE f32* statistics_of(const Head& head, const Gradients& g) {
    return g.statistics + u64(head.index()) * (2 * padded_queries(head.p));
}

// The statistics of a warp's patch. `each<S>(visit)` calls visit(statistic, r, c) for each
// score. If the patch `has_large` lse, it gives each lse in place of its offset.
template <class T, class Tiling, bool BY_KEY = Tiling::BY_KEY> struct Statistics;

// Where rows are queries, their statistics stay in registers for the whole walk.
template <class T, class Tiling> struct Statistics<T, Tiling, false> {
    using Scores = typename Tiling::Scores;
    static constexpr int R = Scores::R;

    f32 numbers[2][R] = {};
    bool has_large = false;

    DEVICE Statistics(const Band<Tiling>& band, const Gradients& g, u8*) {
        const Attention& p = band.p;
        int queries[R];
#pragma unroll
        for (int r = 0; r < R; r++) {
            queries[r] = min(band.warp_top() + Scores::row(r), p.queries - 1);
            numbers[OFFSET][r] = band.head.of(p.lse)[queries[r]];
        }
        add_products(band.head.template of<const T>(p.out, p.queries),
                     band.head.template of<const T>(g.out, p.queries), queries);
#pragma unroll
        for (const f32 lse : numbers[OFFSET]) {
            has_large |= is_large<T>(lse);
        }
        has_large = __any_sync(ALL_LANES, has_large);
#pragma unroll
        for (int r = 0; r < R; r++) {
            numbers[OFFSET][r] = __fmul_rn(numbers[OFFSET][r], has_large ? 1.0f : -LOG2_E);
            const u32 query = band.warp_top() + Scores::row(r);
            const f32 delta = row_sum(numbers[DELTA][r]);
            numbers[DELTA][r] = query < p.queries ? delta : 0.0f;
            if (query < padded_queries(p) && Scores::column(0) == 0 && band.slice == 0) {
                const u32 place =
                    query / 16 * 32 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
                statistics_of(band.head, g)[place] = has_large ? NAN : numbers[OFFSET][r];
                statistics_of(band.head, g)[place + 16] = numbers[DELTA][r];
            }
        }
    }

    // Adds this lane's share of each row's delta. The four lanes of a row take 16 bytes in turn.
    DEVICE void add_products(Matrix<const T> out, Matrix<const T> dout, const int (&queries)[R]) {
        constexpr int N = 16 / sizeof(T);
        using Chunk = Run<T, N>;
        // The rows of dout are always aligned, and those of the output are if it has whole chunks.
        if (out.columns % N != 0) {
#pragma unroll 1
            for (int column = lane_index() % 4; column < out.columns; column += 4) {
#pragma unroll
                for (int r = 0; r < R; r++) {
                    const f32 x = widen(*out.from(queries[r], column).data);
                    const f32 y = widen(*dout.from(queries[r], column).data);
                    numbers[DELTA][r] = fmaf(x, y, numbers[DELTA][r]);
                }
            }
            return;
        }
#pragma unroll 1
        for (int first = lane_index() % 4 * N; first < out.columns; first += 8 * N) {
            // All the loads of a round are in flight together.
            uint4 x[2 * R] = {}, y[2 * R] = {};
#pragma unroll
            for (int i = 0; i < 2 * R; i++) {
                const int column = first + i / R * 4 * N;
                if (column < out.columns) {
                    x[i] = *reinterpret_cast<const uint4*>(out.from(queries[i % R], column).data);
                    y[i] = *reinterpret_cast<const uint4*>(dout.from(queries[i % R], column).data);
                }
            }
#pragma unroll
            for (int i = 0; i < 2 * R; i++) {
                Chunk a, b;
                memcpy(&a, &x[i], sizeof(a));
                memcpy(&b, &y[i], sizeof(b));
#pragma unroll
                for (int n = 0; n < N; n++) {
                    f32& sum = numbers[DELTA][i % R];
                    sum = fmaf(widen(a.at[n]), widen(b.at[n]), sum);
                }
            }
        }
    }

    DEVICE void request(Step) {}
    DEVICE void receive(Step) {}

    template <Statistic S, class Visit> DEVICE void each(Visit visit) const {
#pragma unroll
        for (int i = 0; i < R * Scores::C; i++) {
            visit(numbers[S][i % R], i % R, i / R);
        }
    }
};

// Where columns are queries, a warp fetches each step's statistics with one load, ahead of the
// products that hide its latency, and spreads them to its lanes through shared memory of its own.
template <class T, class Tiling> struct Statistics<T, Tiling, true> {
    using Scores = typename Tiling::Scores;
    static constexpr int N = 2 * Tiling::STEP / WARP;
    using Share = Run<f32, N>;

    const Band<Tiling>& band;
    const Gradients& g;
    f32* const staged;
    Share share;
    bool has_large;

    DEVICE Statistics(const Band<Tiling>& band, const Gradients& g, u8* memory)
        : band(band), g(g),
          staged(reinterpret_cast<f32*>(memory + band.warp * Tiling::STATISTICS_BYTES)) {}

    DEVICE void request(Step step) {
        const auto* shares = reinterpret_cast<const Share*>(statistics_of(band.head_at(step), g));
        share = shares[u32(step.column) / (N / 2) + lane_index()];
    }

    DEVICE void receive(Step step) {
        // A delta of NaN counts too, which only costs time.
        has_large = __any_sync(ALL_LANES, isnan(share.at[0]));
        if (has_large) {
#pragma unroll
            for (int i = 0; i < N; i++) {
                const int place = lane_index() * N + i;
                const int query = step.column + place / 32 * 16 + place % 4 / 2 * 8 +
                                  place % 16 / 4 * 2 + place % 2;
                if (place % 32 < 16) {
                    share.at[i] = band.head_at(step).of(band.p.lse)[min(query, band.p.queries - 1)];
                }
            }
        }
        __syncwarp();
        reinterpret_cast<Share*>(staged)[lane_index()] = share;
        __syncwarp();
    }

    template <Statistic S, class Visit> DEVICE void each(Visit visit) const {
        const auto* fours = reinterpret_cast<const Run<f32, 4>*>(staged) + lane_index() % 4;
#pragma unroll
        for (int c = 0; c < Scores::C; c += 4) {
            const Run<f32, 4> four = fours[2 * c + 4 * S];
#pragma unroll
            for (int i = 0; i < 4 * Scores::R; i++) {
                visit(four.at[i % 4], i / 4, c + i % 4);
            }
        }
    }
};
