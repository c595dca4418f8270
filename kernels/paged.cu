// Keys and values in blocks of BLOCK tokens, and attention of new tokens to them. A block is
// [layers, 2, BLOCK, width], with the keys before the values.
//
// To store, a warp takes one new token. To attend, a block of threads takes one query head of one
// new token, and its warps take the positions in turn. Shared memory then holds each warp's peak
// and total, and [warp][lane] packs of sums.
#include "array.cuh"

constexpr int BLOCK = 8, WARPS = 8;

// Mirrors `Pages` in src/ops/paged/cuda.rs.
struct Pages {
    // A row for each sequence: its length with the new tokens, and then its blocks' addresses.
    const u64* table;
    DType dtype;
    u32 table_width, new_tokens, layer, width;

    DEVICE const u64* sequence(u32 token) const {
        return table + u64(token / new_tokens) * table_width;
    }
    DEVICE u32 position(u32 token) const {
        return u32(sequence(token)[0]) - new_tokens + token % new_tokens;
    }
    DEVICE Floats block(u32 token, u32 position) const {
        return {reinterpret_cast<void*>(sequence(token)[1 + position / BLOCK]), dtype};
    }
    DEVICE u64 key(u32 position) const {
        return (u64(layer) * 2 * BLOCK + position % BLOCK) * width;
    }
    DEVICE u64 value(u32 position) const { return key(position) + u64(BLOCK) * width; }
};

// A warp stores one new token's keys and values. No shared memory.
KERNEL(WARP) paged_store(Pages pages, Floats k, Floats v) {
    const u32 token = blockIdx.x, position = pages.position(token);
    const Floats block = pages.block(token, position);
    for (u32 column = threadIdx.x * PACK; column < pages.width; column += WARP * PACK) {
        const u64 from = u64(token) * pages.width + column;
        const i64 count = pages.width - column;
        block.store(pages.key(position) + column, k.load(from, count), count);
        block.store(pages.value(position) + column, v.load(from, count), count);
    }
}

// A block takes one new token (x), one query head (y) and 128 columns of the result (z). Its warps
// take the positions in turn, each with a running softmax, and join those through shared memory.
KERNEL(WARPS* WARP) paged_attention(Pages pages, Floats q, Floats out, u32 size, f32 scale) {
    __shared__ Pack<f32> shared[WARPS][WARP];
    __shared__ f32 peaks[WARPS], totals[WARPS];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, token = blockIdx.x;
    const u32 group = gridDim.y / (pages.width / size), head = blockIdx.y / group * size;
    const u32 own = (blockIdx.z * WARP + lane) * PACK, last = pages.position(token);
    const u64 query = (u64(token) * gridDim.y + blockIdx.y) * size;
    const i64 count = i64(size) - own;

    Pack<f32> sums = {};
    f32 peak = -INFINITY, total = 0;
    for (u32 position = warp; position <= last; position += WARPS) {
        const Floats block = pages.block(token, position);
        const Pack<f32> value = block.load(pages.value(position) + head + own, count);
        f32 score = 0;
        for (u32 column = lane * PACK; column < size; column += WARP * PACK) {
            const Pack<f32> a = q.load(query + column, size - column);
            const Pack<f32> b = block.load(pages.key(position) + head + column, size - column);
            EACH(i) score = fmaf(a[i], b[i], score);
        }
        score = warp_sum(score) * scale;
        const f32 higher = fmaxf(peak, score);
        const f32 kept = expf(peak - higher), weight = expf(score - higher);
        EACH(i) sums[i] = sums[i] * kept + value[i] * weight;
        total = total * kept + weight;
        peak = higher;
    }

    if (lane == 0) {
        peaks[warp] = peak;
        totals[warp] = total;
    }
    __syncthreads();
    f32 highest = -INFINITY, whole = 0;
    EACH_OF(w, WARPS) highest = fmaxf(highest, peaks[w]);
    EACH_OF(w, WARPS) whole += totals[w] * expf(peaks[w] - highest);
    EACH(i) sums[i] *= expf(peak - highest) / whole;
    sums = fold_over_warps<Sum>(sums, shared);
    if (warp == 0)
        out.store(query + own, sums, count);
}
