// One pass of a sum, maximum or minimum. It reduces a contiguous [outer, len, inner] to [outer,
// chunks, inner]. Each output combines `chunk` consecutive entries of the middle axis, and is then
// divided by `divisor`.
//
// If inner is 1, a warp takes one output, and there is no shared memory. Otherwise a block takes a
// few adjacent packs of outputs, and shared memory holds one pack for each thread.
#include "packs.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
// The number of loads that a thread has in flight when it sums aligned columns.
constexpr int BATCH = 8;

struct Sizes {
    u32 out_rows; // The number of output rows, outer × chunks.
    u32 chunks;
    u32 chunk;
    u32 inner;
    // The number of packs of outputs that a block takes. It is a power of two, up to THREADS.
    u32 block_packs;

    // Returns the first input row that an output row combines, with the input seen as [outer × len,
    // inner].
    DEVICE u64 first(u32 out_row, u64 len) const {
        return out_row / chunks * len + u64(out_row % chunks) * chunk;
    }
    // Returns the number of input rows that an output row combines.
    DEVICE i32 count(u32 out_row, u64 len) const {
        return i32(min(u64(chunk), len - u64(out_row % chunks) * chunk));
    }
};

DEVICE f32 divide(f32 sum, f32 divisor) { return sum / divisor; }
DEVICE i64 divide(i64 sum, f32) { return sum; } // The host never asks for an integer mean.

// Reduces along the last axis (inner = 1). A warp takes one output, and its lanes stride along the
// chunk.
template <class ReduceOp, class C>
DEVICE void rows(AnyArray x, AnyArray out, Sizes sizes, u64 len, f32 divisor) {
    const u32 out_row = blockIdx.x * WARPS + warp_index();
    const u32 lane = lane_index();
    if (out_row >= sizes.out_rows)
        return;
    const u64 first = sizes.first(out_row, len);
    const i32 count = sizes.count(out_row, len);
    const C init = ReduceOp::init(x.load<C>(first, 1)[0]);
    Pack<C> acc = {init, init, init, init};
    for (i32 at = lane * PACK; at < count; at += WARP * PACK) {
        const Pack<C> terms = x.load<C>(first + at, count - at);
        EACH(i) if (at + i < count) acc[i] = ReduceOp::combine(acc[i], terms[i]);
    }
    C result =
        ReduceOp::combine(ReduceOp::combine(acc[0], acc[1]), ReduceOp::combine(acc[2], acc[3]));
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        result = ReduceOp::combine(result, __shfl_xor_sync(ALL_LANES, result, distance));
    }
    if (lane == 0)
        out.store(out_row, Pack<C>{divide(result, divisor)}, 1);
}

// Sums `count` packs that lie `step` packs apart, in their order.
template <class Bits> DEVICE Pack<f32> sum_packs(AnyArray x, u64 first, u64 step, i32 count) {
    Pack<f32> sum = {};
#pragma unroll 1
    for (; count > 0; count -= BATCH, first += BATCH * step) {
        Bits bits[BATCH];
        EACH_OF(j, BATCH) bits[j] = load_pack<Bits>(x.data, first + j * step, j < count);
        EACH_OF(j, BATCH) {
            const Pack<f32> terms = unpack(bits[j], x.dtype);
            EACH(i) sum[i] += terms[i];
        }
    }
    return sum;
}

template <class ReduceOp, class C> constexpr bool IS_FLOAT_SUM = false;
template <> constexpr bool IS_FLOAT_SUM<Sum, f32> = true;

// Reduces along any other axis (inner > 1). The block's threads form groups of `block_packs`, which
// take turns at the entries. The groups' results are then combined in a tree.
template <class ReduceOp, class C>
DEVICE void columns(AnyArray x, AnyArray out, Sizes sizes, u64 len, f32 divisor) {
    __shared__ Pack<C> shared[THREADS];
    const u32 groups = THREADS / sizes.block_packs;
    const u32 group = threadIdx.x / sizes.block_packs;
    const u32 row_packs = (sizes.inner + PACK - 1) / PACK;
    const u32 out_pack = blockIdx.x * sizes.block_packs + threadIdx.x % sizes.block_packs;
    const u32 out_row = out_pack / row_packs;
    const u32 column = out_pack % row_packs * PACK;
    const i32 width = sizes.inner - column;
    const bool inside = out_row < sizes.out_rows;

    Pack<C> acc = {};
    if (inside) {
        const u64 top = sizes.first(out_row, len) * sizes.inner + column;
        const u64 first = top + u64(group) * sizes.inner;
        const u64 step = u64(groups) * sizes.inner;
        const i32 count = (sizes.count(out_row, len) + groups - 1 - group) / groups;
        const bool aligned = sizes.inner % PACK == 0 && u64(x.data) % sizeof(uint4) == 0;
        if (IS_FLOAT_SUM<ReduceOp, C> && aligned && x.dtype >= DType::F16) {
            if constexpr (IS_FLOAT_SUM<ReduceOp, C>) {
                acc = x.dtype == DType::F32 ? sum_packs<uint4>(x, first / PACK, step / PACK, count)
                                            : sum_packs<uint2>(x, first / PACK, step / PACK, count);
            }
        } else {
            // A group may have no entry of its own, so every group initializes its accumulator from
            // the chunk's first entry.
            acc = x.load<C>(top, width);
            EACH(i) acc[i] = ReduceOp::init(acc[i]);
#pragma unroll 1
            for (i32 j = 0; j < count; j++) {
                const Pack<C> terms = x.load<C>(first + j * step, width);
                EACH(i) acc[i] = ReduceOp::combine(acc[i], terms[i]);
            }
        }
    }
    for (u32 half = THREADS / 2; half >= sizes.block_packs; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half)
            shared[threadIdx.x] = acc;
        __syncthreads();
        if (threadIdx.x < half) {
            const Pack<C> theirs = shared[threadIdx.x + half];
            EACH(i) acc[i] = ReduceOp::combine(acc[i], theirs[i]);
        }
    }
    if (inside && group == 0) {
        EACH(i) acc[i] = divide(acc[i], divisor);
        out.store(u64(out_row) * sizes.inner + column, acc, width);
    }
}

#define REDUCE(NAME, ReduceOp, KIND, C)                                                            \
    KERNEL(THREADS, 4)                                                                             \
    NAME##_##KIND##_##C(AnyArray x, AnyArray out, Sizes sizes, u64 len, f32 divisor) {             \
        KIND<ReduceOp, C>(x, out, sizes, len, divisor);                                            \
    }
#define REDUCTION(NAME, ReduceOp)                                                                  \
    REDUCE(NAME, ReduceOp, rows, f32)                                                              \
    REDUCE(NAME, ReduceOp, rows, i64)                                                              \
    REDUCE(NAME, ReduceOp, columns, f32)                                                           \
    REDUCE(NAME, ReduceOp, columns, i64)

REDUCTION(sum, Sum)
REDUCTION(max, Max)
REDUCTION(min, Min)
