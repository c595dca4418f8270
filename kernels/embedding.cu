// Rows of a table by id, and the sum of their gradients. The host has checked the ids.
//
// In the lookup a warp copies one row. In the gradient it owns 128 columns of a few rows, for one
// run of the ids. No shared memory.
#include "array.cuh"

constexpr int WARPS = 4, GRAD_WARPS = 32;

// A warp copies one row.
template <class C>
DEVICE void gather(Numbers table, const i64* ids, Numbers out, u32 places, u32 width) {
    const u32 place = blockIdx.x * WARPS + threadIdx.x / WARP;
    if (place >= places)
        return;
    const u64 from = u64(ids[place]) * width, to = u64(place) * width;
    for (u32 column = threadIdx.x % WARP * PACK; column < width; column += WARP * PACK) {
        out.store(to + column, table.load<C>(from + column, width - column), width - column);
    }
}

#define EMBEDDING(C)                                                                               \
    KERNEL(WARPS* WARP)                                                                            \
    embedding_##C(Numbers table, const i64* ids, Numbers out, u32 places, u32 width) {             \
        gather<C>(table, ids, out, places, width);                                                 \
    }

EMBEDDING(f32)
EMBEDDING(i64)

struct Sizes {
    u32 places, count, width, rows_per_warp;
};

// Adds each place's gradient to its id's row of `sums`, [runs, count, width].
//
// Atomics would add in a different order each time. Instead a warp owns 128 columns of a few rows,
// for one run of the ids (block y). It scans that run 32 ids at a time, and adds the matches in
// their order. Blocks are large, since their warps share the ids through the cache.
KERNEL(GRAD_WARPS* WARP) embedding_grad(Floats grad, const i64* ids, f32* sums, Sizes sizes) {
    const u32 lane = threadIdx.x % WARP, warp = blockIdx.x * GRAD_WARPS + threadIdx.x / WARP;
    const u32 slabs = (sizes.width + WARP * PACK - 1) / (WARP * PACK);
    const u32 column = (warp % slabs * WARP + lane) * PACK;
    const i64 first_row = i64(warp / slabs) * sizes.rows_per_warp;
    const i64 width = i64(sizes.width) - column;
    const u32 run = (sizes.places + gridDim.y - 1) / gridDim.y;
    const u32 start = blockIdx.y * run, end = min(start + run, sizes.places);
    sums += u64(blockIdx.y) * sizes.count * sizes.width + column;
    for (u32 base = start; base < end; base += WARP) {
        const i64 id = base + lane < end ? ids[base + lane] : -1;
        u32 matches = __ballot_sync(ALL_LANES, u64(id - first_row) < sizes.rows_per_warp);
        for (; matches != 0; matches &= matches - 1) {
            const u32 holder = __ffs(matches) - 1;
            f32* row = sums + u64(__shfl_sync(ALL_LANES, u32(id), holder)) * sizes.width;
            const Pack<f32> terms = grad.load(u64(base + holder) * sizes.width + column, width);
            Pack<f32> sum = load<f32>(row, width);
            EACH(i) sum[i] += terms[i];
            store(row, sum, width);
        }
    }
}
