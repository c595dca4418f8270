// One pass of a sum, maximum or minimum: a contiguous [outer, len, inner] into [outer, chunks,
// inner], where each output folds `chunk` consecutive entries of the middle axis, and is divided by
// `divisor`.
//
// Where inner is 1, a warp takes one output, with no shared memory. Otherwise a block takes a few
// neighbouring packs of outputs, and shared memory holds one pack for each thread.
#include "packs.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
// The loads that a thread has in flight when it sums aligned columns.
constexpr int BATCH = 8;

struct Sizes {
    u32 out_rows; // outer × chunks
    u32 chunks, chunk, inner;
    u32 block_packs; // The packs of outputs that a block takes: a power of two, up to THREADS.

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

// Sums `count` packs that lie `step` packs apart, in their order.
template <class Bits> DEVICE Pack<f32> sum_packs(Numbers x, u64 first, u64 step, i32 count) {
    Pack<f32> sum = {};
#pragma unroll 1
    for (; count > 0; count -= BATCH, first += BATCH * step) {
        Bits bits[BATCH];
        EACH_OF(j, BATCH) bits[j] = fetch<Bits>(x.data, first + j * step, j < count);
        EACH_OF(j, BATCH) {
            const Pack<f32> terms = unpack(bits[j], x.dtype);
            EACH(i) sum[i] += terms[i];
        }
    }
    return sum;
}

template <class Fold, class C> constexpr bool IS_FLOAT_SUM = false;
template <> constexpr bool IS_FLOAT_SUM<Sum, f32> = true;

// For inner > 1. The block's threads form groups of `block_packs`, which take the entries in turn.
// The groups' results are then folded as a tree.
template <class Fold, class C>
DEVICE void columns(Numbers x, Numbers out, Sizes sizes, u64 len, f32 divisor) {
    __shared__ Pack<C> shared[THREADS];
    const u32 groups = THREADS / sizes.block_packs;
    const u32 group = threadIdx.x / sizes.block_packs;
    const u32 row_packs = (sizes.inner + PACK - 1) / PACK;
    const u32 out_pack = blockIdx.x * sizes.block_packs + threadIdx.x % sizes.block_packs;
    const u32 out_row = out_pack / row_packs;
    const u32 column = out_pack % row_packs * PACK;
    const i32 width = sizes.inner - column;
    const bool inside = out_row < sizes.out_rows;

    Pack<C> folded = {};
    if (inside) {
        const u64 top = sizes.first(out_row, len) * sizes.inner + column;
        const u64 first = top + u64(group) * sizes.inner;
        const u64 step = u64(groups) * sizes.inner;
        const i32 count = (sizes.count(out_row, len) + groups - 1 - group) / groups;
        const bool aligned = sizes.inner % PACK == 0 && u64(x.data) % sizeof(uint4) == 0;
        if (IS_FLOAT_SUM<Fold, C> && aligned && x.dtype >= DType::F16) {
            if constexpr (IS_FLOAT_SUM<Fold, C>) {
                folded = x.dtype == DType::F32
                             ? sum_packs<uint4>(x, first / PACK, step / PACK, count)
                             : sum_packs<uint2>(x, first / PACK, step / PACK, count);
            }
        } else {
            // A group may have no entry of its own, so every group starts from the top one.
            folded = x.load<C>(top, width);
            EACH(i) folded[i] = Fold::start(folded[i]);
#pragma unroll 1
            for (i32 j = 0; j < count; j++) {
                const Pack<C> terms = x.load<C>(first + j * step, width);
                EACH(i) folded[i] = Fold::join(folded[i], terms[i]);
            }
        }
    }
    for (u32 half = THREADS / 2; half >= sizes.block_packs; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half)
            shared[threadIdx.x] = folded;
        __syncthreads();
        if (threadIdx.x < half) {
            const Pack<C> theirs = shared[threadIdx.x + half];
            EACH(i) folded[i] = Fold::join(folded[i], theirs[i]);
        }
    }
    if (inside && group == 0) {
        EACH(i) folded[i] = divide(folded[i], divisor);
        out.store(u64(out_row) * sizes.inner + column, folded, width);
    }
}

#define REDUCE(NAME, Fold, KIND, C)                                                                \
    KERNEL(THREADS, 4)                                                                             \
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
