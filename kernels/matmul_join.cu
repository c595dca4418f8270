// The second half of split-K: it adds up a product's FP32 parts in their order, and runs the
// epilogue on the totals.
//
// A block of two warps takes 16 × 128 elements of the result, and each thread eight runs of four.
// The totals pass through shared memory, as a matmul's sums do.
#include "epilogue.cuh"

constexpr int ROWS = 16, COLUMNS = 128, THREADS = 2 * WARP;

// Here `p.a` holds the parts, whose rows are padded to 16 bytes, and `p.k` says how many there are.
template <class T> DEVICE void join(const Product& p) {
    using Four = Run<f32, 4>;
    constexpr int ACROSS = COLUMNS / 4, DOWN = THREADS / ACROSS, RUNS = ROWS / DOWN;
    __shared__ Four staged[ROWS][ACROSS];
    const Place place = Place::of(blockIdx.x, ROWS, COLUMNS, p);
    const int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS;
    const Matrix<const f32> own = p.a.matrix<const f32>(place.batch * p.k, p.m, p.n)
                                      .from(place.row + row, place.column + 4 * column);
    Four totals[RUNS] = {};
    const f32* part = own.data;
#pragma unroll 2
    for (int left = own.columns > 0 ? p.k : 0; left > 0; left--, part += p.a.batch_stride) {
        Four terms[RUNS] = {};
#pragma unroll
        for (int i = 0; i < RUNS; i++) {
            if (i * DOWN < own.rows) {
                terms[i] = *reinterpret_cast<const Four*>(part + i * DOWN * own.stride);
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
    finish<T, THREADS, ROWS, COLUMNS, COLUMNS>(p, place, staged[0][0].at);
}

KERNEL(THREADS) matmul_join_f32(const Product p) { join<f32>(p); }
KERNEL(THREADS) matmul_join_f16(const Product p) { join<f16>(p); }
#if !TURING
KERNEL(THREADS) matmul_join_bf16(const Product p) { join<bf16>(p); }
#endif
