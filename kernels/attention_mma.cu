// Attention on tensor cores, for f16 and bf16 heads of up to 128. attention.cuh has the algorithms
// and the map from work to blocks and warps. A head is zero-filled to a WIDTH of 64 or 128.
//
// Shared memory holds swizzled tiles: the block's own rows, which stay, and two stages of the
// others, so that one step's copies overlap the arithmetic of the step before.
//
//     own[OWN][ROWS][WIDTH]    other[2 stages][2][STEP][WIDTH]
#include "attention.cuh"

template <class T, class Tiling, int OWN> struct TensorEngine {
    static constexpr int WIDTH = Tiling::WIDTH, STEP = Tiling::STEP, WARP_ROWS = Tiling::WARP_ROWS;
    using Own = SharedTile<T, Tiling::ROWS, WIDTH>;
    using Other = SharedTile<T, STEP, WIDTH>;
    static constexpr int SHARED_BYTES = OWN * Own::BYTES + 4 * Other::BYTES;

    const Band<Tiling>& band;
    Matrix<const T> others[2];
    u32 stage;

    static DEVICE Own own_tile(int i) { return {shared_memory + i * Own::BYTES}; }
    static DEVICE Other other_tile(u32 stage, int i) {
        return {shared_memory + OWN * Own::BYTES + (2 * stage + i) * Other::BYTES};
    }

    DEVICE TensorEngine(const Band<Tiling>& band, Factors<T> first, Factors<T> second)
        : band(band), others{first.other, second.other} {
        own_tile(0).template load<Tiling::THREADS>(first.own);
        if constexpr (OWN == 2) {
            own_tile(1).template load<Tiling::THREADS>(second.own);
        }
        fetch(band.begin);
    }

    static DEVICE u32 stage_of(int patch) { return u32(patch) / STEP % 2; }

    DEVICE void fetch(int patch) const {
        if (patch < band.end) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                other_tile(stage_of(patch), i)
                    .template load<Tiling::THREADS>(others[i].from(patch, 0));
            }
        }
        commit_copies();
    }

    // One barrier says both that this step has landed and that every warp has left the other stage.
    DEVICE bool advance(int patch) {
        await_copies<0>();
        fetch(patch + STEP);
        stage = stage_of(patch);
        return !band.is_hidden(patch);
    }

    template <int I> DEVICE typename Tiling::Scores scores() const {
        typename Tiling::Scores scores;
#pragma unroll
        for (int depth = 0; depth < WIDTH; depth += 16) {
            const auto a =
                Strip<Side::A, WARP_ROWS>::template read<false>(own_tile(I), band.warp_row, depth);
            const auto b =
                Strip<Side::B, STEP>::template read<false>(other_tile(stage, I), 0, depth);
            scores.template add<T>(a, b);
        }
        return scores;
    }

    template <int I>
    DEVICE void add(typename Tiling::Result& result, const typename Tiling::Scores& weights) const {
#pragma unroll
        for (int depth = 0; depth < STEP; depth += 16) {
            const auto b =
                Strip<Side::B, WIDTH>::template read<true>(other_tile(stage, I), 0, depth);
            result.template add<T>(weights.template strip<T>(depth), b);
        }
    }
};

ATTENTION_KERNELS(attention_mma, TensorEngine, f16, 64, 48 * 1024, 48 * 1024)
ATTENTION_KERNELS(attention_mma, TensorEngine, f16, 128, (TURING ? 48 : 80) * 1024, 64 * 1024)
#if !TURING
ATTENTION_KERNELS(attention_mma, TensorEngine, bf16, 64, 48 * 1024, 48 * 1024)
ATTENTION_KERNELS(attention_mma, TensorEngine, bf16, 128, 80 * 1024, 64 * 1024)
#endif
