// Attention with FP32 multiply-adds, for f32 and for 16-bit heads that are too wide for
// attention_mma.cu.
//
// attention.cuh has the algorithms, and says how the work maps to blocks and warps. The
// accumulators have the same layout in registers as on tensor cores, so that all engines share the
// code for the softmax, masks and dropout.
//
// Registers and shared memory do not grow with the head size. The scores are summed over WIDTH
// elements of the head at a time. A wider head is split among blocks, each of which computes all
// the scores and one slice of the result.
//
// Shared memory holds only the two swizzled operands of the current product. A block waits for
// their copies, and meanwhile the other blocks on the multiprocessor do arithmetic.
//
//     resident[ROWS][WIDTH] or f32 weights[ROWS][STEP]    streamed[STEP][WIDTH]    statistics
#include "attention.cuh"

template <class T, class Tiling> struct FmaEngine : Synchronous {
    static constexpr int WIDTH = Tiling::WIDTH;
    static constexpr int STEP = Tiling::STEP;
    static constexpr int THREADS = Tiling::THREADS;
    using Scores = typename Tiling::Scores;
    using Result = typename Tiling::Result;
    using Operand = Scores;
    using ResidentTile = SharedTile<T, Tiling::ROWS, WIDTH>;
    using Weights = AccumulatorTile<f32, Tiling::ROWS, STEP>;
    using StreamedTile = SharedTile<T, STEP, WIDTH>;
    static_assert(Weights::BYTES <= ResidentTile::BYTES);
    static constexpr int TILE_BYTES = ResidentTile::BYTES + StreamedTile::BYTES;

    const Band<Tiling>& band;
    ScoreInputs<T> inputs[2];
    // This warp does arithmetic only in these steps.
    const Steps needed;
    Step step;

    DEVICE FmaEngine(const Band<Tiling>& band, ScoreInputs<T> first, ScoreInputs<T> second)
        : band(band), inputs{first, second},
          needed(band.needed_by(band.warp_top(), Tiling::WARP_ROWS)) {}

    static DEVICE u8* spare_memory() { return shared_memory + TILE_BYTES; }

    // Every product contains block-wide barriers, so a warp whose scores are all masked still takes
    // the step, and skips only the arithmetic.
    DEVICE bool advance(Step next) {
        step = next;
        return true;
    }

    template <int I> DEVICE StreamedTile load_streamed(int first_column) const {
        const StreamedTile tile{shared_memory + ResidentTile::BYTES};
        tile.template load_rolled<THREADS>(inputs[I].streamed_at(step).from(0, first_column));
        cp_async_commit();
        return tile;
    }

    template <int I> DEVICE void start_scores(Scores& scores) const {
        // N is the number of elements in one read. With 128 columns of both dk and dv in registers,
        // there is no room for four.
        constexpr int N = Tiling::BY_KEY && WIDTH == 128 ? 2 : 4;
#pragma unroll 1
        for (int first = 0; first < band.p.head_size; first += WIDTH) {
            __syncthreads();
            const ResidentTile a{shared_memory};
            a.template load_rolled<THREADS>(inputs[I].resident.from(0, first));
            const StreamedTile b = load_streamed<I>(first);
            cp_async_wait_and_sync<0>();

            const int depth = needed.has(step) ? min(band.p.head_size - first, WIDTH) : 0;
#pragma unroll 1
            for (int d = 0; d < depth; d += N) {
                AlignedArray<T, N> x[Scores::R];
#pragma unroll
                for (int r = 0; r < Scores::R; r++) {
                    x[r] = a.template array_at<N>(
                        a.offset(band.warp_row() + 8 * r, d, Scores::row(0), 0));
                }
#pragma unroll
                for (int c = 0; c < Scores::C; c++) {
                    const AlignedArray<T, N> y =
                        b.template array_at<N>(b.offset(c / 2 * 8, d, Scores::column(c % 2), 0));
#pragma unroll
                    for (int i = 0; i < N * Scores::R; i++) {
                        f32& sum = scores.at[i / N][c];
                        sum = fmaf(widen(x[i / N].at[i % N]), widen(y.at[i % N]), sum);
                    }
                }
            }
        }
    }

    // A lane needs whole rows of weights but holds only a quarter of each, so the weights pass
    // through shared memory.
    template <int I> DEVICE void start_add(Result& result, const Scores& weights) const {
        __syncthreads();
        const StreamedTile b = load_streamed<I>(band.slice);
        const Weights a{shared_memory};
        weights.write(a, band.warp_row());
        cp_async_wait_and_sync<0>();

        const int depth = needed.has(step) ? min(band.columns() - step.column, STEP) : 0;
#pragma unroll 1
        for (int d = 0; d < depth; d += 4) {
            AlignedArray<f32, 4> x[Result::R];
#pragma unroll
            for (int r = 0; r < Result::R; r++) {
                x[r] =
                    a.template array_at<4>(a.offset(band.warp_row() + 8 * r, d, Result::row(0), 0));
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
#pragma unroll
                for (int c = 0; c < Result::C; c += 2) {
                    const AlignedArray<T, 2> y =
                        b.template array_at<2>(b.offset(0, 4 * c, d + i, Result::column(0)));
#pragma unroll
                    for (int n = 0; n < 2 * Result::R; n++) {
                        f32& sum = result.at[n / 2][c + n % 2];
                        sum = fmaf(x[n / 2].at[i], widen(y.at[n % 2]), sum);
                    }
                }
            }
        }
    }
};

// A warp's result takes at most 64 registers in each lane. The dkv kernel has two results, so with
// 32 rows for each warp it would spill.
template <Pass PASS, int WIDTH>
using FmaTiling = Tiling<PASS, 0, WIDTH, WIDTH == 64 && PASS != Pass::DKV ? 32 : 16,
                         (PASS == Pass::FORWARD && !(TURING && WIDTH == 128)) ||
                                 (PASS == Pass::DKV && WIDTH == 64)
                             ? 64
                             : 32>;

ATTENTION_KERNELS(attention_fma, FmaEngine, FmaTiling, f32, 64, 48, 40)
ATTENTION_KERNELS(attention_fma, FmaEngine, FmaTiling, f32, 128, TURING ? 48 : 64, 48)
ATTENTION_KERNELS(attention_fma, FmaEngine, FmaTiling, f16, 128, TURING ? 24 : 32, 24)
#if !TURING
ATTENTION_KERNELS(attention_fma, FmaEngine, FmaTiling, bf16, 128, 32, 24)
#endif
