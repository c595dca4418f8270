// One pass of a sum: a contiguous [outer, len, inner] into [outer, chunks, inner], where each
// output sums `chunk` consecutive entries of the middle axis, and is divided by `divisor`.
#include "array.cuh"

constexpr int WARPS = 8;

struct Sizes {
    u32 out_rows; // outer × chunks
    u32 chunks, chunk, inner;

    // The first entry of the middle axis that an output row sums, counted through `outer` too.
    DEVICE u64 first(u32 out_row, u64 len) const {
        return out_row / chunks * len + u64(out_row % chunks) * chunk;
    }
    DEVICE i32 count(u32 out_row, u64 len) const {
        return i32(min(u64(chunk), len - u64(out_row % chunks) * chunk));
    }
};

DEVICE f32 divide(f32 sum, f32 divisor) { return sum / divisor; }
DEVICE i64 divide(i64 sum, f32) { return sum; } // A mean is never an integer.

// For inner = 1. A warp takes one output, and its lanes stride along the chunk.
template <class C> DEVICE void sum_rows(Numbers x, Numbers out, Sizes sizes, u64 len, f32 divisor) {
    const u32 out_row = blockIdx.x * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (out_row >= sizes.out_rows)
        return;
    const u64 first = sizes.first(out_row, len);
    const i32 count = sizes.count(out_row, len);
    Pack<C> sums = {};
    for (i32 at = lane * PACK; at < count; at += WARP * PACK) {
        const Pack<C> terms = x.load<C>(first + at, count - at);
        EACH(i) sums[i] += terms[i];
    }
    sums[0] = divide(warp_sum((sums[0] + sums[1]) + (sums[2] + sums[3])), divisor);
    if (lane == 0)
        out.store(out_row, sums, 1);
}

// A block takes 128 columns of one output row, so that a warp reads them in one request. Its warps
// take every eighth entry, and meet in shared memory: [warp][lane] packs.
template <class C>
DEVICE void sum_columns(Numbers x, Numbers out, Sizes sizes, u64 len, f32 divisor) {
    __shared__ Pack<C> shared[WARPS][WARP];
    const u32 slabs = (sizes.inner + WARP * PACK - 1) / (WARP * PACK), warp = threadIdx.x / WARP;
    const u32 out_row = blockIdx.x / slabs;
    const u32 column = (blockIdx.x % slabs * WARP + threadIdx.x % WARP) * PACK;
    const i64 width = i64(sizes.inner) - column;
    const u64 first = sizes.first(out_row, len);
    const i32 count = sizes.count(out_row, len);
    Pack<C> sums = {};
    for (i32 row = warp; row < count; row += WARPS) {
        const Pack<C> terms = x.load<C>((first + row) * sizes.inner + column, width);
        EACH(i) sums[i] += terms[i];
    }
    sums = sum_over_warps(sums, shared);
    EACH(i) sums[i] = divide(sums[i], divisor);
    if (warp == 0)
        out.store(u64(out_row) * sizes.inner + column, sums, width);
}

#define SUM(KIND, C)                                                                               \
    KERNEL(WARPS* WARP)                                                                            \
    sum_##KIND##_##C(Numbers x, Numbers out, Sizes sizes, u64 len, f32 divisor) {                  \
        sum_##KIND<C>(x, out, sizes, len, divisor);                                                \
    }

SUM(rows, f32)
SUM(rows, i64)
SUM(columns, f32)
SUM(columns, i64)
