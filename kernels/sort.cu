// Finds the order that sorts each row of a matrix, stably, by a 32-bit word of each element.
//
// In `sort_tiles`, a block sorts TILE keys in shared memory. They are a part of one long row, or
// several short rows that are each padded to a power of two. In `sort_merge`, a thread moves one
// key of a long row, and there is no shared memory. The last launch writes positions in place of
// keys.
#include "sort.cuh"

constexpr int THREADS = 256;

// The arguments of both kernels. It mirrors `Pass` in src/ops/sort/.
struct Pass {
    Key* out;
    u64 rows;
    u32 width;
    u32 length; // The length of the sorted lists that `sort_tiles` makes or `sort_merge` takes.
    u64 kept;   // The bits of each key that are written: all of them, or only the position's.
};

// Says how an element becomes its word. It mirrors `Word` in src/ops/sort/.
struct Word {
    u64 bias;  // This is added to an integer, to make it unsigned.
    u32 shift; // The word of an integer starts at this bit.
    u32 flip;  // All of these bits are set for a descending order, and otherwise none.

    // Words are in the order of their elements. Both zeros are equal, and every NaN is greatest.
    DEVICE u32 of(AnyArray x, u64 at) const {
        if (x.dtype < DType::F16)
            return u32((x.load<i64>(at, 1)[0] + bias) >> shift) ^ flip;
        const f32 value = x.load<f32>(at, 1)[0];
        const u32 bits = __float_as_uint(value);
        return (value != value ? ~0u : value < 0 ? ~bits : bits | 1u << 31) ^ flip;
    }
};

KERNEL(TILE / 2) sort_tiles(Pass pass, AnyArray x, Word word) {
    __shared__ Key tile[TILE];
    const u32 tiles_per_row = (pass.width + TILE - 1) / TILE;
    const u64 first_row = u64(blockIdx.x / tiles_per_row) * (TILE / pass.length);
    const u32 first_column = blockIdx.x % tiles_per_row * TILE;
    const u32 count = min(u64(TILE), (pass.rows - first_row) * pass.length);
    const auto column = [&](u32 i) { return first_column + i % pass.length; };
    const auto at = [&](u32 i) { return (first_row + i / pass.length) * pass.width + column(i); };
    for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
        tile[i] = column(i) < pass.width ? Key(word.of(x, at(i))) << 32 | column(i) : LAST_KEY;
    }
    sort_lists(tile, count, pass.length);
    for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
        if (column(i) < pass.width)
            pass.out[at(i)] = tile[i] & pass.kept;
    }
}

KERNEL(THREADS, 4) sort_merge(Pass pass, const Key* keys) {
    const u32 blocks_per_row = (pass.width + THREADS - 1) / THREADS;
    const u64 start = u64(blockIdx.x / blocks_per_row) * pass.width;
    const u32 column = blockIdx.x % blocks_per_row * THREADS + threadIdx.x;
    if (column >= pass.width)
        return;
    const u32 merged = merged_index(keys + start, pass.width, pass.length, column);
    pass.out[start + merged] = keys[start + column] & pass.kept;
}
