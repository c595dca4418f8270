// Attention on tensor cores, for f16 and bf16 heads of up to 256, or 128 on Turing. attention.cuh
// has the algorithms and the map from work to blocks and warps. A block has four warps, and a head
// is zero-filled to a DEPTH of 64, 128 or 256.
//
// Shared memory holds swizzled tiles: the block's own rows, which stay, and a step's other rows.
//
//     own[OWN][ROWS][DEPTH]    other[STAGES][2][STEP][DEPTH]    statistics
//
// At a depth of 64 there are two stages, so that a step's copies overlap the step before. Deeper
// heads have one, so that two blocks of depth 128 fit a multiprocessor with 100 KiB. Its two tiles
// then take turns: each is filled during a product that reads the other.
#include "attention.cuh"

template <class T, class Tiling> struct TensorEngine : Synchronous {
    static constexpr int DEPTH = Tiling::DEPTH, WIDTH = Tiling::WIDTH, STEP = Tiling::STEP;
    static constexpr int WARP_ROWS = Tiling::WARP_ROWS, OWN = Tiling::OWN, SHORT = Tiling::SHORT;
    static constexpr int STAGES = DEPTH == 64 ? 2 : 1;
    // The factors that a step's first product reads, and the others.
    static constexpr int EARLY = OWN - 1, LATE = 1 - EARLY;
    using Scores = typename Tiling::Scores;
    using Result = typename Tiling::Result;
    using Operand = RoundedPatch<T, Tiling>;
    using Own = SharedTile<T, Tiling::ROWS, DEPTH>;
    using Other = SharedTile<T, STEP, DEPTH>;
    static constexpr int TILE_BYTES = OWN * Own::BYTES + 2 * STAGES * Other::BYTES;

    const Band<Tiling>& band;
    Factors<T> factors[2];
    Step next;
    u32 stage = STAGES - 1;

    static DEVICE Own own_tile(int i) { return {shared_memory + i * Own::BYTES}; }
    static DEVICE Other other_tile(u32 stage, int i) {
        return {shared_memory + OWN * Own::BYTES + (2 * stage + i) * Other::BYTES};
    }
    static DEVICE u8* spare_memory() { return shared_memory + TILE_BYTES; }

    DEVICE TensorEngine(const Band<Tiling>& band, Factors<T> first, Factors<T> second)
        : band(band), factors{first, second} {
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            own_tile(i).template load<Tiling::THREADS>(factors[i].own);
        }
        fetch<EARLY>(band.first(), 0);
        if constexpr (STAGES == 2) {
            fetch<LATE>(band.first(), 0);
        }
    }

    template <int I> DEVICE void fetch(Step step, u32 stage) const {
        if (band.has(step)) {
            other_tile(stage, I).template load<Tiling::THREADS>(factors[I].other_at(step));
        }
        commit_copies();
    }

    // Each barrier says both that a copy has landed, and that every warp has left the tile that is
    // filled next. With one stage there are barriers inside a step, so no warp may skip it.
    DEVICE bool advance(Step step) {
        next = band.after(step);
        await_copies<0>();
        if constexpr (STAGES == 1) {
            fetch<LATE>(step, 0);
            return true;
        }
        fetch<EARLY>(next, stage);
        fetch<LATE>(next, stage);
        stage ^= 1;
        return !band.is_hidden(step);
    }

    template <int I> DEVICE void start_scores(Scores& scores) const {
        if constexpr (STAGES == 1 && I == LATE) {
            await_copies<0>();
            if constexpr (Tiling::PASS == Pass::DQ) {
                fetch<EARLY>(next, 0);
            }
        }
        add_scores<I, 0, SHORT>(scores);
        if (band.p.head_size > SHORT) {
            add_scores<I, SHORT, DEPTH>(scores);
        }
    }

    template <int I> DEVICE void start_add(Result& result, const Operand& weights) const {
        if constexpr (STAGES == 1 && I == LATE && Tiling::PASS != Pass::DQ) {
            await_copies<0>();
            fetch<EARLY>(next, 0);
        }
        const Other tile{other_tile(stage, I).base + band.slice * sizeof(T)};
        constexpr int CUT = WIDTH == DEPTH ? SHORT : WIDTH / 2;
        add_columns<0, CUT>(result, weights, tile);
        if (band.p.head_size > band.slice + CUT) {
            add_columns<CUT, WIDTH>(result, weights, tile);
        }
    }

    template <int I, int BEGIN, int END> DEVICE void add_scores(Scores& scores) const {
#pragma unroll
        for (int depth = BEGIN; depth < END; depth += 16) {
            const auto a = Strip<Side::A, WARP_ROWS>::template read<false>(own_tile(I),
                                                                           band.warp_row(), depth);
            const auto b =
                Strip<Side::B, STEP>::template read<false>(other_tile(stage, I), 0, depth);
            scores.template add<T>(a, b);
        }
    }

    template <int BEGIN, int END>
    static DEVICE void add_columns(Result& result, const Operand& weights, Other tile) {
#pragma unroll
        for (int depth = 0; depth < STEP; depth += 16) {
            const auto a = weights.strips[depth / 16];
#pragma unroll
            for (int column = BEGIN; column < END; column += 16) {
                const Fragment b = Strip<Side::B, 16>::read<true>(tile, column, depth).fragments[0];
#pragma unroll
                for (int i = 0; i < Result::R; i++) {
                    const int r = i / 2 * 2, half = i % 2 * 2, c = column / 4 + half;
                    mma<T>(&result.at[r][c], &result.at[r + 1][c], a.fragments[r / 2],
                           b.quarter + half);
                }
            }
        }
    }
};

// A warp's results take at most 128 registers a lane, which leaves room for two patches at once.
// Turing's copies pass through registers, so its warps have room for only 16 rows of dk and dv.
template <Pass PASS, int DEPTH, bool IS_TALL = DEPTH == 64 && !(TURING && PASS == Pass::DKV)>
using TensorTiling =
    Tiling<PASS, DEPTH, PASS == Pass::DKV && DEPTH == 256 ? 128 : DEPTH, IS_TALL ? 32 : 16,
           (PASS == Pass::FORWARD && DEPTH < 256) || (DEPTH == 64 && !IS_TALL) ? 64 : 32>;

ATTENTION_KERNELS(attention_mma, TensorEngine, TensorTiling, f16, 64, 48, 48)
ATTENTION_KERNELS(attention_mma, TensorEngine, TensorTiling, f16, 128, 48, 48)
#if !TURING
ATTENTION_KERNELS(attention_mma, TensorEngine, TensorTiling, f16, 256, 64, 96)
ATTENTION_KERNELS(attention_mma, TensorEngine, TensorTiling, bf16, 64, 48, 48)
ATTENTION_KERNELS(attention_mma, TensorEngine, TensorTiling, bf16, 128, 48, 48)
ATTENTION_KERNELS(attention_mma, TensorEngine, TensorTiling, bf16, 256, 64, 96)
#endif
