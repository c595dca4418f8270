// The reduction of split-K. It adds up the FP32 partial results of a product in a fixed order, and
// runs the epilogue on the totals.
//
// A block of two warps takes 16 × 128 elements of the result, and each thread takes four columns in
// each of eight rows. Shared memory holds the totals as [16][128], where the epilogue expects them.
#include "epilogue.cuh"

constexpr int ROWS = 16;
constexpr int COLUMNS = 128;
constexpr int THREADS = 2 * WARP;

// Here `p.a` holds the partial results, whose rows are padded to a multiple of 16 bytes, and `p.k`
// is their number.
template <class T> DEVICE void join(const Gemm& p) {
    using Float4 = AlignedArray<f32, 4>;
    constexpr int ACROSS = COLUMNS / 4;
    constexpr int DOWN = THREADS / ACROSS;
    constexpr int RUNS = ROWS / DOWN;
    __shared__ Float4 staged[ROWS][ACROSS];
    const TileCoord coord = TileCoord::of(blockIdx.x, ROWS, COLUMNS, p);
    const int row = threadIdx.x / ACROSS;
    const int column = threadIdx.x % ACROSS;
    const Matrix<const f32> own = p.a.matrix<const f32>(coord.batch * p.k, p.m, p.n)
                                      .from(coord.row + row, coord.column + 4 * column);
    Float4 totals[RUNS] = {};
    const f32* part = own.data;
#pragma unroll 2
    for (int left = own.columns > 0 ? p.k : 0; left > 0; left--, part += p.a.batch_stride) {
        Float4 terms[RUNS] = {};
#pragma unroll
        for (int i = 0; i < RUNS; i++) {
            if (i * DOWN < own.rows) {
                terms[i] = *reinterpret_cast<const Float4*>(part + i * DOWN * own.stride);
            }
        }
#pragma unroll
        for (int i = 0; i < 4 * RUNS; i++) {
            totals[i / 4].at[i % 4] += terms[i / 4].at[i % 4];
        }
    }
#pragma unroll
    for (int i = 0; i < RUNS; i++) {
        staged[row + i * DOWN][column] = totals[i];
    }
    __syncthreads();
    run_epilogue<T, THREADS, ROWS, COLUMNS, COLUMNS>(p, coord, staged[0][0].at);
}

KERNEL(THREADS) matmul_join_f32(const Gemm p) { join<f32>(p); }
KERNEL(THREADS) matmul_join_f16(const Gemm p) { join<f16>(p); }
#if !TURING
KERNEL(THREADS) matmul_join_bf16(const Gemm p) { join<bf16>(p); }
#endif
