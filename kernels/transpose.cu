// Copies a tensor whose innermost axes are far apart in memory, such as an image that is to have
// its channels last. The copy is a contiguous matrix, whose rows and columns each stand for up to
// four axes of the source. It may have another dtype, and zeros after the last axis.
//
// A block of four warps takes 128 × 32 elements. A thread reads one row, so that a warp reads
// adjacent rows, which should be adjacent in the source. It then writes packs of the copy, eight
// threads to a row. Shared memory holds the tile, with rows padded against bank conflicts, and the
// offsets of its columns.
#include "array.cuh"

constexpr int ROWS = 128;
constexpr int COLUMNS = 32;

// Axes of the source, innermost first. This struct mirrors `Axes` in src/tensor/transpose.rs.
struct Axes {
    u64 strides[4];
    u32 sizes[4];
    u32 count;   // The product of the sizes.
    u32 present; // The size of the innermost axis without the zeros after it.

    // Returns the offset of an element in the source, or -1 if the source does not have it.
    DEVICE i64 offset(u32 index) const {
        const bool exists = index < count && index % sizes[0] < present;
        u64 offset = 0;
        EACH_OF(axis, 4) {
            offset += index % sizes[axis] * strides[axis];
            index /= sizes[axis];
        }
        return exists ? i64(offset) : -1;
    }
};

// All the loads are in flight before the first is used.
template <class T> DEVICE void read_row(const T* row, bool exists, const i64* offsets, f32* to) {
    T values[COLUMNS];
    EACH_OF(i, COLUMNS) values[i] = exists && offsets[i] >= 0 ? row[offsets[i]] : T(0.0f);
    EACH_OF(i, COLUMNS) to[i] = widen(values[i]);
}

KERNEL(ROWS) transpose(FloatArray from, FloatArray to, Axes rows, Axes columns) {
    __shared__ f32 tile[ROWS][COLUMNS + 1];
    __shared__ i64 column_offsets[COLUMNS];
    const u32 across = (columns.count + COLUMNS - 1) / COLUMNS;
    const u32 top = blockIdx.x / across * ROWS;
    const u32 left = blockIdx.x % across * COLUMNS;
    if (threadIdx.x < COLUMNS) {
        column_offsets[threadIdx.x] = columns.offset(left + threadIdx.x);
    }
    const i64 row_offset = rows.offset(top + threadIdx.x);
    __syncthreads();
    from.visit<PACK>(row_offset, [&](auto* row) {
        read_row(row, row_offset >= 0, column_offsets, tile[threadIdx.x]);
    });
    __syncthreads();
    constexpr int ACROSS = COLUMNS / PACK;
    const u32 column = threadIdx.x % ACROSS * PACK;
    for (u32 row = threadIdx.x / ACROSS; row < min(ROWS, rows.count - top); row += ROWS / ACROSS) {
        Pack<f32> values;
        EACH(i) values[i] = tile[row][column + i];
        const i64 count = i64(columns.count) - (left + column);
        to.store(u64(top + row) * columns.count + left + column, values, count);
    }
}
