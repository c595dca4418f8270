// Attention on tensor cores, for FP16 and BF16 heads of up to 256 elements, or 128 on Turing.
//
// attention.cuh has the algorithms, and says how the work maps to blocks and warps. A block has
// four warps. A head is padded with zeros to a DEPTH of 64, 128 or 256.
//
// Shared memory holds swizzled tiles. The resident tiles hold the block's own rows throughout, and
// the streamed tiles hold the rows of the other operands for one step.
//
//     resident[RESIDENT][ROWS][DEPTH]    streamed[STAGES][2][STEP][DEPTH]    statistics
//
// At a depth of 64 there are two stages, so that the copies for a step overlap the step before it.
// Deeper heads have one stage, so that two blocks of depth 128 fit on a multiprocessor with 100
// KiB. The two tiles of that stage then alternate: each is filled while a product reads the other.
#include "attention.cuh"

template <class T, class Tiling> struct TensorEngine : Synchronous {
    static constexpr int DEPTH = Tiling::DEPTH;
    static constexpr int WIDTH = Tiling::WIDTH;
    static constexpr int STEP = Tiling::STEP;
    static constexpr int WARP_ROWS = Tiling::WARP_ROWS;
    static constexpr int RESIDENT = Tiling::RESIDENT;
    static constexpr int SHORT_DEPTH = Tiling::SHORT_DEPTH;
    static constexpr int STAGES = DEPTH == 64 ? 2 : 1;
    // EARLY is the index of the inputs that a step's first product reads, and LATE is the other.
    static constexpr int EARLY = RESIDENT - 1;
    static constexpr int LATE = 1 - EARLY;
    using Scores = typename Tiling::Scores;
    using Result = typename Tiling::Result;
    using Operand = RoundedScores<T, Tiling>;
    using ResidentTile = SharedTile<T, Tiling::ROWS, DEPTH>;
    using StreamedTile = SharedTile<T, STEP, DEPTH>;
    static constexpr int TILE_BYTES =
        RESIDENT * ResidentTile::BYTES + 2 * STAGES * StreamedTile::BYTES;

    const Band<Tiling>& band;
    ScoreInputs<T> inputs[2];
    Step next;
    u32 stage = STAGES - 1;

    static DEVICE ResidentTile resident_tile(int i) {
        return {shared_memory + i * ResidentTile::BYTES};
    }
    static DEVICE StreamedTile streamed_tile(u32 stage, int i) {
        return {shared_memory + RESIDENT * ResidentTile::BYTES +
                (2 * stage + i) * StreamedTile::BYTES};
    }
    static DEVICE u8* spare_memory() { return shared_memory + TILE_BYTES; }

    DEVICE TensorEngine(const Band<Tiling>& band, ScoreInputs<T> first, ScoreInputs<T> second)
        : band(band), inputs{first, second} {
#pragma unroll
        for (int i = 0; i < RESIDENT; i++) {
            resident_tile(i).template load<Tiling::THREADS>(inputs[i].resident);
        }
        fetch<EARLY>(band.first(), 0);
        if constexpr (STAGES == 2) {
            fetch<LATE>(band.first(), 0);
        }
    }

    template <int I> DEVICE void fetch(Step step, u32 stage) const {
        if (band.has(step)) {
            streamed_tile(stage, I).template load<Tiling::THREADS>(inputs[I].streamed_at(step));
        }
        cp_async_commit();
    }

    // Each barrier ensures both that a copy has arrived, and that every warp has finished with the
    // tile that is filled next. With one stage there are barriers inside a step, so no warp may
    // skip a step.
    DEVICE bool advance(Step step) {
        next = band.after(step);
        cp_async_wait_and_sync<0>();
        if constexpr (STAGES == 1) {
            fetch<LATE>(step, 0);
            return true;
        }
        fetch<EARLY>(next, stage);
        fetch<LATE>(next, stage);
        stage ^= 1;
        // The range of needed steps is found again each time, since no registers are left to hold
        // it.
        return band.is_fast_path(step) || band.needed_by(band.warp_top(), WARP_ROWS).has(step);
    }

    template <int I> DEVICE void start_scores(Scores& scores) const {
        if constexpr (STAGES == 1 && I == LATE) {
            cp_async_wait_and_sync<0>();
            if constexpr (Tiling::PASS == Pass::DQ) {
                fetch<EARLY>(next, 0);
            }
        }
        add_scores<I, 0, SHORT_DEPTH>(scores);
        if (band.p.head_size > SHORT_DEPTH) {
            add_scores<I, SHORT_DEPTH, DEPTH>(scores);
        }
    }

    template <int I> DEVICE void start_add(Result& result, const Operand& weights) const {
        if constexpr (STAGES == 1 && I == LATE && Tiling::PASS != Pass::DQ) {
            cp_async_wait_and_sync<0>();
            fetch<EARLY>(next, 0);
        }
        const StreamedTile tile{streamed_tile(stage, I).base + band.slice * sizeof(T)};
        constexpr int CUT = WIDTH == DEPTH ? SHORT_DEPTH : WIDTH / 2;
        add_columns<0, CUT>(result, weights, tile);
        if (band.p.head_size > band.slice + CUT) {
            add_columns<CUT, WIDTH>(result, weights, tile);
        }
    }

    template <int I, int BEGIN, int END> DEVICE void add_scores(Scores& scores) const {
#pragma unroll
        for (int depth = BEGIN; depth < END; depth += 16) {
            const auto a = WarpOperand<Side::A, WARP_ROWS>::template read<false>(
                resident_tile(I), band.warp_row(), depth);
            const auto b =
                WarpOperand<Side::B, STEP>::template read<false>(streamed_tile(stage, I), 0, depth);
            scores.template add<T>(a, b);
        }
    }

    template <int BEGIN, int END>
    static DEVICE void add_columns(Result& result, const Operand& weights, StreamedTile tile) {
#pragma unroll
        for (int depth = 0; depth < STEP; depth += 16) {
            const auto a = weights.operands[depth / 16];
#pragma unroll
            for (int column = BEGIN; column < END; column += 16) {
                const Fragment b =
                    WarpOperand<Side::B, 16>::read<true>(tile, column, depth).fragments[0];
#pragma unroll
                for (int i = 0; i < Result::R; i++) {
                    const int r = i / 2 * 2;
                    const int half = i % 2 * 2;
                    const int c = column / 4 + half;
                    mma<T>(&result.at[r][c], &result.at[r + 1][c], a.fragments[r / 2],
                           b.quarter + half);
                }
            }
        }
    }
};

// A warp's results take at most 128 registers in each lane, which leaves room for two tiles of
// scores at once. On Turing, copies pass through registers, so a warp has room for only 16 rows of
// dk and dv.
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
