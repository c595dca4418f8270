// Attention in FP32 multiply-adds: for f32, and for 16-bit heads too wide for attention_mma.cu.
// attention.cuh has the algorithms and the map from work to blocks and warps. Sums lie in registers
// as tensor cores would leave them, so that the softmax, masks and dropout are the same code.
//
// Nothing on chip grows with the head. Scores are summed over it WIDTH at a time, and a head wider
// than that is split among blocks: each computes all the scores and one slice of the result.
//
// Shared memory holds the two swizzled operands of the product at hand. Its copies overlap the
// arithmetic of the other blocks on the multiprocessor.
//
//     own[ROWS][WIDTH] or f32 weights[ROWS][STEP]    other[STEP][WIDTH]    statistics
#include "attention.cuh"

template <class T, class Tiling> struct FmaEngine : Synchronous {
    static constexpr int WIDTH = Tiling::WIDTH, STEP = Tiling::STEP, THREADS = Tiling::THREADS;
    using Scores = typename Tiling::Scores;
    using Result = typename Tiling::Result;
    using Operand = Scores;
    using Own = SharedTile<T, Tiling::ROWS, WIDTH>;
    using Weights = SumTile<f32, Tiling::ROWS, STEP>;
    using Other = SharedTile<T, STEP, WIDTH>;
    static_assert(Weights::BYTES <= Own::BYTES);
    static constexpr int TILE_BYTES = Own::BYTES + Other::BYTES;

    const Band<Tiling>& band;
    Factors<T> factors[2];
    Step step;

    DEVICE FmaEngine(const Band<Tiling>& band, Factors<T> first, Factors<T> second)
        : band(band), factors{first, second} {}

    static DEVICE u8* spare_memory() { return shared_memory + TILE_BYTES; }

    // Every product has barriers, so a warp with nothing to see skips only the sums.
    DEVICE bool advance(Step next) {
        step = next;
        return true;
    }

    template <int I> DEVICE Other load_other(int first_column) const {
        const Other tile{shared_memory + Own::BYTES};
        tile.template load_rolled<THREADS>(factors[I].other_at(step).from(0, first_column));
        commit_copies();
        return tile;
    }

    template <int I> DEVICE void start_scores(Scores& scores) const {
        // Elements a read. With 128 columns of both dk and dv in registers, there is no room for
        // four.
        constexpr int N = Tiling::BY_KEY && WIDTH == 128 ? 2 : 4;
#pragma unroll 1
        for (int first = 0; first < band.p.head_size; first += WIDTH) {
            __syncthreads();
            const Own a{shared_memory};
            a.template load_rolled<THREADS>(factors[I].own.from(0, first));
            const Other b = load_other<I>(first);
            await_copies<0>();

            const int depth = band.is_hidden(step) ? 0 : min(band.p.head_size - first, WIDTH);
#pragma unroll 1
            for (int d = 0; d < depth; d += N) {
                Run<T, N> x[Scores::R];
#pragma unroll
                for (int r = 0; r < Scores::R; r++) {
                    x[r] =
                        a.template run<N>(a.offset(band.warp_row() + 8 * r, d, Scores::row(0), 0));
                }
#pragma unroll
                for (int c = 0; c < Scores::C; c++) {
                    const Run<T, N> y =
                        b.template run<N>(b.offset(c / 2 * 8, d, Scores::column(c % 2), 0));
#pragma unroll
                    for (int i = 0; i < N * Scores::R; i++) {
                        f32& sum = scores.at[i / N][c];
                        sum = fmaf(widen(x[i / N].at[i % N]), widen(y.at[i % N]), sum);
                    }
                }
            }
        }
    }

    // A lane needs whole rows of weights but holds quarters, so they pass through shared memory.
    template <int I> DEVICE void start_add(Result& result, const Scores& weights) const {
        __syncthreads();
        const Other b = load_other<I>(band.slice);
        const Weights a{shared_memory};
        weights.write(a, band.warp_row());
        await_copies<0>();

        const int depth = band.is_hidden(step) ? 0 : min(band.columns() - step.column, STEP);
#pragma unroll 1
        for (int d = 0; d < depth; d += 4) {
            Run<f32, 4> x[Result::R];
#pragma unroll
            for (int r = 0; r < Result::R; r++) {
                x[r] = a.template run<4>(a.offset(band.warp_row() + 8 * r, d, Result::row(0), 0));
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
#pragma unroll
                for (int c = 0; c < Result::C; c += 2) {
                    const Run<T, 2> y =
                        b.template run<2>(b.offset(0, 4 * c, d + i, Result::column(0)));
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

// A warp's result takes at most 64 registers a lane. With dk and dv, 32 rows a warp would spill.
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
