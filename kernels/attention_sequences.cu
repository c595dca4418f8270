// Finds the sequences that are packed into rows. A sequence starts wherever a position is not one
// more than the one before it. `positions` is [batch, length] and `bounds` is [batch, 2, length].
// For each token, the kernel writes the index of its sequence's first token, and the index after
// its sequence's last token.
//
// A warp takes 32 neighboring tokens of one row. It looks for boundaries among those, and then 32
// tokens at a time to either side, until every lane has found its own. There is no shared memory.
#include "common.cuh"

// This constant is mirrored in src/ops/attention/.
constexpr int THREADS = 128;

KERNEL(THREADS) attention_sequences(const u64* positions, u32* bounds, u32 length) {
    const u32 row_blocks = (length + THREADS - 1) / THREADS;
    const u64 row = blockIdx.x / row_blocks;
    const u32 lane = lane_index();
    const u32 token = blockIdx.x % row_blocks * THREADS + threadIdx.x;
    const u64* own = positions + row * length;
    // Bit i of the result tells whether a boundary lies just before token `first` + i. The row's
    // two ends are boundaries, so both searches stop.
    const auto boundaries = [&](u32 first) {
        const u32 i = first + lane;
        return __ballot_sync(ALL_LANES, i == 0 || i >= length || own[i - 1] + 1 != own[i]);
    };
    const u32 nearby = boundaries(token - lane);
    const u32 up_to_lane = ALL_LANES >> (WARP - 1 - lane);

    u32 start = 0;
    u32 found = nearby & up_to_lane;
    for (u32 first = token - lane;; first -= WARP) {
        start = found ? max(start, first + WARP - 1 - __clz(found)) : start;
        // The first lane's sequence starts no later than any other lane's.
        if (__shfl_sync(ALL_LANES, found, 0)) {
            break;
        }
        found = boundaries(first - WARP);
    }
    u32 end = length;
    found = nearby & ~up_to_lane;
    for (u32 first = token - lane;; first += WARP) {
        end = found ? min(end, first + __ffs(found) - 1) : end;
        if (__shfl_sync(ALL_LANES, found, WARP - 1)) {
            break;
        }
        found = boundaries(first + WARP);
    }
    if (token < length) {
        bounds[2 * row * length + token] = start;
        bounds[(2 * row + 1) * length + token] = end;
    }
}
