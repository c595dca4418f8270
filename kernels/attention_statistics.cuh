// The two statistics that attention's backward pass needs for each query. `lse` is the logarithm of
// the softmax's denominator, and `delta` is the dot product of the output and its gradient.
//
// The dq kernel computes delta for its own rows. It also turns lse into an offset, -lse·log₂e,
// which is added to the base-2 exponent of each weight. It leaves both in `Gradients::statistics`
// for the dkv kernel.
//
// In that buffer, a head's queries are padded to a multiple of 64. Each group of 16 queries has its
// 16 offsets and then its 16 deltas, in an order that puts the four columns of one lane side by
// side. If any of the 16 has a large lse (see `is_large`), all their offsets are NaN.
#pragma once

#include "attention_scores.cuh"

// Returns whether the weights of a row must be computed by subtracting its reference first.
//
// A weight is exp(scale·score - reference). One multiply-add gives its exponent in base 2, if the
// scale and the reference have both been multiplied by log₂e. Rounding that product moves the
// exponent by 2⁻²⁴ of the reference, which does not show in a 16-bit weight unless the reference is
// large. For a large reference, and always in FP32, the kernels subtract first, so that the largest
// score has an exponent of exactly 0.
template <class T> DEVICE bool is_large(f32 reference) {
    return sizeof(T) == 4 || fabsf(reference) > 256.0f;
}

// Reduces `x` over the four lanes that share a row of accumulators.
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

// The statistics of a warp's patch of scores. In each step, `request` starts to load them and
// `receive` finishes. Then `each<S>(visit)` calls visit(statistic, r, c) for each score. If
// `has_large` is set, `each<OFFSET>` passes the lse itself instead of the offset.
template <class T, class Tiling, bool BY_KEY = Tiling::BY_KEY> struct Statistics;

// In the dq kernel, rows are queries, so their statistics stay in registers through all the steps.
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

    // Adds this lane's part of each row's delta. The four lanes of a row take turns, 16 bytes at a
    // time.
    DEVICE void add_products(Matrix<const T> out, Matrix<const T> dout, const int (&queries)[R]) {
        constexpr int N = 16 / sizeof(T);
        using Chunk = AlignedArray<T, N>;
        // The rows of dout are always aligned. The rows of the output are aligned only if their
        // length is a multiple of 16 bytes.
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
            // All the loads of an iteration are in flight together.
            uint4 x[2 * R] = {};
            uint4 y[2 * R] = {};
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

// In the dkv kernel, columns are queries, so each step has new statistics. A warp fetches them with
// one load, and the step's products hide its latency. The warp then distributes them to its lanes
// through its own area of shared memory.
template <class T, class Tiling> struct Statistics<T, Tiling, true> {
    using Scores = typename Tiling::Scores;
    static constexpr int N = 2 * Tiling::STEP / WARP;
    using LaneValues = AlignedArray<f32, N>;

    const Band<Tiling>& band;
    const Gradients& g;
    f32* const staged;
    LaneValues lane_values;
    bool has_large;

    DEVICE Statistics(const Band<Tiling>& band, const Gradients& g, u8* memory)
        : band(band), g(g),
          staged(reinterpret_cast<f32*>(memory + band.warp * Tiling::STATISTICS_BYTES)) {}

    DEVICE void request(Step step) {
        const auto* all_values =
            reinterpret_cast<const LaneValues*>(statistics_of(band.head_at(step), g));
        lane_values = all_values[u32(step.column) / (N / 2) + lane_index()];
    }

    DEVICE void receive(Step step) {
        // A delta that is NaN also triggers the slow path, which costs time but changes no result.
        has_large = __any_sync(ALL_LANES, isnan(lane_values.at[0]));
        if (has_large) {
#pragma unroll
            for (int i = 0; i < N; i++) {
                const int place = lane_index() * N + i;
                const int query = step.column + place / 32 * 16 + place % 4 / 2 * 8 +
                                  place % 16 / 4 * 2 + place % 2;
                if (place % 32 < 16) {
                    lane_values.at[i] =
                        band.head_at(step).of(band.p.lse)[min(query, band.p.queries - 1)];
                }
            }
        }
        __syncwarp();
        reinterpret_cast<LaneValues*>(staged)[lane_index()] = lane_values;
        __syncwarp();
    }

    template <Statistic S, class Visit> DEVICE void each(Visit visit) const {
        const auto* fours =
            reinterpret_cast<const AlignedArray<f32, 4>*>(staged) + lane_index() % 4;
#pragma unroll
        for (int c = 0; c < Scores::C; c += 4) {
            const AlignedArray<f32, 4> four = fours[2 * c + 4 * S];
#pragma unroll
            for (int i = 0; i < 4 * Scores::R; i++) {
                visit(four.at[i % 4], i / 4, c + i % 4);
            }
        }
    }
};
