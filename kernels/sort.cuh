// The two steps of a stable merge sort, for sort.cu and the embedding's gradient. A block first
// sorts a tile of keys in shared memory, and further launches merge the sorted lists.
#pragma once

#include "array.cuh"

constexpr int TILE = 1024;
constexpr int WAYS = 8;

// A key has the word to sort by in its upper half and a position in its lower half. No two keys are
// equal, so the positions of equal words stay in order.
using Key = u64;
constexpr Key LAST_KEY = ~0ull;

// Sorts each list of `size` keys among the first `count` of `tile`, with a bitonic network. `size`
// is a power of two that divides `count`. The whole block calls this after it has filled the tile.
DEVICE void sort_lists(Key (&tile)[TILE], u32 count, u32 size) {
    __syncthreads();
    for (u32 span = 2; span <= size; span *= 2) {
        const u32 falling_bit = span & (size - 1);
        for (u32 distance = span / 2; distance > 0; distance /= 2) {
#pragma unroll 1
            for (u32 pair = threadIdx.x; pair < count / 2; pair += blockDim.x) {
                const u32 low = 2 * pair - (pair & (distance - 1));
                const Key a = tile[low];
                const Key b = tile[low + distance];
                if ((a > b) == ((low & falling_bit) == 0)) {
                    tile[low] = b;
                    tile[low + distance] = a;
                }
            }
            __syncthreads();
        }
    }
}

// The `count` keys are sorted lists of `length` keys each, where `length` is a power of two. This
// returns the index that the key at `index` has once each group of WAYS lists is merged, which
// follows from the number of smaller keys in its group. The binary searches, one for each list, run
// side by side.
DEVICE u32 merged_index(const Key* keys, u32 count, u32 length, u32 index) {
    const Key key = keys[index];
    const u32 first = index & ~(u64(length) * WAYS - 1);
    u32 lesser_keys[WAYS] = {};
    // The steps add up to `length`, because the final step of 1 is taken twice.
#pragma unroll 1
    for (u32 span = length; span > 0; span /= 2) {
        const u32 step = max(span / 2, 1);
        Key probes[WAYS];
        EACH_OF(way, WAYS) {
            const u64 at = first + u64(way) * length + lesser_keys[way] + step - 1;
            probes[way] = at < count ? keys[at] : LAST_KEY;
        }
        EACH_OF(way, WAYS) lesser_keys[way] += probes[way] < key ? step : 0;
    }
    u32 rank = first;
    EACH_OF(way, WAYS) rank += lesser_keys[way];
    return rank;
}
