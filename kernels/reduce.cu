// One pass of a sum, maximum or minimum: a contiguous [outer, len, inner] into [outer, chunks,
// inner], where each output folds `chunk` consecutive entries of the middle axis, and is divided by
// `divisor`.
//
// Where inner is 1, a warp takes one output, with no shared memory. Otherwise a block takes 128
// columns of one output row, and its warps meet in shared memory: [warp][lane] packs.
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
template <class Fold, class C>
DEVICE void rows(Numbers x, Numbers out, Sizes sizes, u64 len, f32 divisor) {
    const u32 out_row = blockIdx.x * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (out_row >= sizes.out_rows)
        return;
    const u64 first = sizes.first(out_row, len);
    const i32 count = sizes.count(out_row, len);
    const C start = Fold::start(x.load<C>(first, 1)[0]);
    Pack<C> folded = {start, start, start, start};
    for (i32 at = lane * PACK; at < count; at += WARP * PACK) {
        const Pack<C> terms = x.load<C>(first + at, count - at);
        EACH(i) if (at + i < count) folded[i] = Fold::join(folded[i], terms[i]);
    }
    C result = Fold::join(Fold::join(folded[0], folded[1]), Fold::join(folded[2], folded[3]));
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        result = Fold::join(result, __shfl_xor_sync(ALL_LANES, result, distance));
    }
    if (lane == 0)
        out.store(out_row, Pack<C>{divide(result, divisor)}, 1);
}

// A block takes 128 columns of one output row, so that a warp reads them in one request. Its warps
// take every eighth entry, and meet in shared memory: [warp][lane] packs.
template <class Fold, class C>
DEVICE void columns(Numbers x, Numbers out, Sizes sizes, u64 len, f32 divisor) {
    __shared__ Pack<C> shared[WARPS][WARP];
    const u32 slabs = (sizes.inner + WARP * PACK - 1) / (WARP * PACK), warp = threadIdx.x / WARP;
    const u32 out_row = blockIdx.x / slabs;
    const u32 column = (blockIdx.x % slabs * WARP + threadIdx.x % WARP) * PACK;
    const i64 width = i64(sizes.inner) - column;
    const u64 first = sizes.first(out_row, len);
    const i32 count = sizes.count(out_row, len);
    const auto entry = [&](i32 row) {
        return x.load<C>((first + row) * sizes.inner + column, width);
    };
    Pack<C> folded = entry(0);
    EACH(i) folded[i] = Fold::start(folded[i]);
    for (i32 row = warp; row < count; row += WARPS) {
        const Pack<C> terms = entry(row);
        EACH(i) folded[i] = Fold::join(folded[i], terms[i]);
    }
    folded = fold_over_warps<Fold>(folded, shared);
    EACH(i) folded[i] = divide(folded[i], divisor);
    if (warp == 0)
        out.store(u64(out_row) * sizes.inner + column, folded, width);
}

#define REDUCE(NAME, Fold, KIND, C)                                                                \
    KERNEL(WARPS* WARP)                                                                            \
    NAME##_##KIND##_##C(Numbers x, Numbers out, Sizes sizes, u64 len, f32 divisor) {               \
        KIND<Fold, C>(x, out, sizes, len, divisor);                                                \
    }
#define REDUCTION(NAME, Fold)                                                                      \
    REDUCE(NAME, Fold, rows, f32)                                                                  \
    REDUCE(NAME, Fold, rows, i64)                                                                  \
    REDUCE(NAME, Fold, columns, f32)                                                               \
    REDUCE(NAME, Fold, columns, i64)

REDUCTION(sum, Sum)
REDUCTION(max, Max)
REDUCTION(min, Min)
