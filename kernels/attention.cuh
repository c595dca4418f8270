// out = dropout(softmax(scale·q·kᵀ))·v and its gradients, without ever storing the scores. The
// method is FlashAttention-2 (Dao, 2023), with a backward pass that needs no atomics.
//
// A block owns a band of rows of one head's scores, and each of its warps a quarter of those rows.
// It walks along the band, and sums into results that stay in registers:
//
//     kernel             rows      walks over   sums
//     forward            queries   keys         out
//     backward by query  queries   keys         dq
//     backward by key    keys      queries      dk, dv
//
// So each result is summed by one warp in one order. The price is that the backward pass computes
// the scores twice.
//
// An `Engine<T, Tiling, OWN>` moves operands through shared memory and multiplies them. It is given
// two `Factors`, of which the first OWN have an `own`, and any `more` that its kernel has:
//
//     advance(patch)           moves the block to its next step; false if this warp may skip it
//     scores<I>()              own·otherᵀ of factors I, for the warp's patch
//     add<I>(result, weights)  result += weights·other
#pragma once

#include <cfloat>

#include "attention_scores.cuh"

// Combines a number over the four lanes that share a row.
template <class Combine> DEVICE f32 across_row(f32 x, Combine combine) {
    x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return combine(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

// Rounds a block's result and stores it, through shared memory so that warps write whole rows.
template <class T, class Tiling>
DEVICE void store(const Band<Tiling>& band, const typename Tiling::Result& result,
                  const Heads& to) {
    const SumTile<T, Tiling::ROWS, Tiling::WIDTH> tile{shared_memory};
    await_copies<0>(); // A band with no steps has not waited for its first copies.
    result.write(tile, band.warp_row);
    __syncthreads();
    tile.template store<Tiling::THREADS>(band.template own_rows<T>(to).from(0, band.slice));
}

// The softmax is online: weights are taken relative to the largest score so far, and when that
// grows, what has been summed shrinks to match.
template <class T, class Tiling, template <class, class, int> class Engine, class... More>
DEVICE void forward(const Attention& p, const More&... more) {
    constexpr int R = Tiling::Scores::R;
    const Band<Tiling> band(p);
    const Factors<T> values = {{}, band.head.template of<const T>(p.v, p.keys, p.group)};
    Engine<T, Tiling, 1> engine(band, band.template factors<T>(p.q, p.k), values, more...);

    typename Tiling::Result out;
    f32 largest[R], total[R] = {}; // Each lane totals its own columns until the end.
    u64 seen = 0;
#pragma unroll
    for (int r = 0; r < R; r++) {
        largest[r] = -FLT_MAX; // Not -∞, which a masked score would turn into NaN.
    }

    for (int patch = band.begin; patch < band.end; patch += Tiling::STEP) {
        if (!engine.advance(patch)) {
            continue;
        }
        auto weights = engine.template scores<0>();
        seen |= band.scale_and_mask(weights, patch);

        f32 shrink[R];
#pragma unroll
        for (int r = 0; r < R; r++) {
            f32 peak = largest[r];
#pragma unroll
            for (const f32 score : weights.at[r]) {
                peak = fmaxf(peak, score);
            }
            peak = across_row(peak, [](f32 x, f32 y) { return fmaxf(x, y); });
            shrink[r] = exp_weight(largest[r] - peak);
            largest[r] = peak;
            total[r] *= shrink[r];
        }
        out.each([&](f32& x, int r, int) { x *= shrink[r]; });
        // fmaxf passes over a NaN, but it comes back here, and spreads through the total.
        weights.each([&](f32& x, int r, int) { total[r] += x = exp_weight(x - largest[r]); });

        if (p.dropout.threshold) {
            band.drop(weights, band.kept(patch));
        }
        engine.template add<1>(out, weights);
    }

    // A total of 0 does not prove that a row saw nothing. Its scores may have overflowed to -∞, and
    // then it has to become NaN, for the loss scaler to notice.
    bool blind[R];
    f32 inverse[R];
#pragma unroll
    for (int r = 0; r < R; r++) {
        const auto sum = [](f32 x, f32 y) { return x + y; };
        blind[r] = across_row(band.has_any(seen, r), sum) == 0.0f;
        total[r] = across_row(total[r], sum);
        inverse[r] = 1.0f / total[r];
        const int query = band.warp_top() + out.row(r);
        if (query < p.queries && out.column(0) == 0 && band.slice == 0) {
            band.head.of(p.lse)[query] = blind[r] ? INFINITY : largest[r] + logf(total[r]);
            if (p.largest) {
                band.head.of(p.largest)[query] = blind[r] ? -INFINITY : largest[r];
            }
        }
    }
    out.each([&](f32& x, int r, int) { x = blind[r] ? 0.0f : x * inverse[r]; });
    store<T>(band, out, p.out);
}

// A number for each query of a patch. One coalesced load fetches them all, ahead of the product
// that hides its latency, and they take one register until they are needed.
template <class Tiling> struct PerQuery {
    using Scores = typename Tiling::Scores;
    static_assert(Band<Tiling>::QUERIES <= WARP);

    f32 of_lane;

    DEVICE PerQuery(const Band<Tiling>& band, f32* numbers, int patch) {
        const int query = band.first_query(patch) + lane_index();
        of_lane = query < band.p.queries ? band.head.of(numbers)[query] : 0.0f;
    }

    DEVICE void subtract_from(Scores& scores) const {
        constexpr bool BY_KEY = Tiling::BY_KEY;
        constexpr int COUNT = BY_KEY ? Scores::C : Scores::R;
        f32 own[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            own[i] = __shfl_sync(ALL_LANES, of_lane, BY_KEY ? Scores::column(i) : Scores::row(i));
        }
        scores.each([&](f32& x, int r, int c) { x -= own[BY_KEY ? c : r]; });
    }
};

//     w = exp(scale·q·kᵀ - lse)    ds = w ∘ (dropout(dout·vᵀ) - delta)
//     dq = scale·ds·k              dk = scale·dsᵀ·q              dv = dropout(w)ᵀ·dout
//
// By key, the kernel computes wᵀ and dsᵀ directly, so that they too go from one product to the next
// without leaving their warp.
template <class T, class Tiling, template <class, class, int> class Engine, class... More>
DEVICE void backward(const Attention& p, const Gradients& g, const More&... more) {
    constexpr bool BY_KEY = Tiling::BY_KEY;
    const Band<Tiling> band(p);
    Engine<T, Tiling, 2> engine(band, band.template factors<T>(p.q, p.k),
                                band.template factors<T>(g.out, p.v), more...);

    typename Tiling::Result dq_or_dk, dv;
    for (int patch = band.begin; patch < band.end; patch += Tiling::STEP) {
        if (!engine.advance(patch)) {
            continue;
        }
        const PerQuery<Tiling> lse(band, p.lse, patch), delta(band, g.delta, patch);
        auto weights = engine.template scores<0>();
        band.scale_and_mask(weights, patch);
        lse.subtract_from(weights);
        weights.each([](f32& x, int, int) { x = exp_weight(x); });

        auto ds = engine.template scores<1>();
        const auto through_softmax = [&] {
            delta.subtract_from(ds);
            ds.each([&](f32& x, int r, int c) { x *= weights.at[r][c]; });
        };
        // One branch, since each that changes the weights makes the other side copy them.
        if (p.dropout.threshold) {
            const u64 kept = band.kept(patch);
            band.drop(ds, kept);
            through_softmax();
            band.drop(weights, kept);
        } else {
            through_softmax();
        }

        if constexpr (BY_KEY) {
            engine.template add<1>(dv, weights);
        }
        engine.template add<0>(dq_or_dk, ds);
    }

    dq_or_dk.each([&](f32& x, int, int) { x *= p.scale; });
    store<T>(band, dq_or_dk, BY_KEY ? g.k : g.q);
    if constexpr (BY_KEY) {
        store<T>(band, dv, g.v);
    }
}

// A warp's result takes 64 registers a lane, which leaves room for dk, dv and two patches at once.
template <int WIDTH>
using ForwardTiling = Tiling<WIDTH, 2048 / WIDTH, TURING && WIDTH == 128 ? 32 : 64, false>;
template <int WIDTH, bool BY_KEY> using BackwardTiling = Tiling<WIDTH, 2048 / WIDTH, 32, BY_KEY>;

// The three kernels for one engine, type and width of result. The last two arguments are the shared
// bytes that src/ops/attention/cuda.rs launches them with.
#define ATTENTION_KERNELS(NAME, Engine, T, WIDTH, FORWARD_BYTES, BACKWARD_BYTES)                   \
    static_assert(Engine<T, ForwardTiling<WIDTH>, 1>::SHARED_BYTES == FORWARD_BYTES);              \
    static_assert(Engine<T, BackwardTiling<WIDTH, true>, 2>::SHARED_BYTES == BACKWARD_BYTES);      \
    KERNEL(4 * WARP, 2) NAME##_forward_##T##_##WIDTH(const Attention p) {                          \
        forward<T, ForwardTiling<WIDTH>, Engine>(p);                                               \
    }                                                                                              \
    KERNEL(4 * WARP, 2) NAME##_dq_##T##_##WIDTH(const Attention p, const Gradients g) {            \
        backward<T, BackwardTiling<WIDTH, false>, Engine>(p, g);                                   \
    }                                                                                              \
    KERNEL(4 * WARP, 2) NAME##_dkv_##T##_##WIDTH(const Attention p, const Gradients g) {           \
        backward<T, BackwardTiling<WIDTH, true>, Engine>(p, g);                                    \
    }
