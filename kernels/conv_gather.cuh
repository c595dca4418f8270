// The portable convolution. It is the matmul of matmul.cuh, with the same blocks, warps and shared
// memory, whose panels of `a` are gathered from the images that conv.cuh describes.
//
// A group's channels fill whole chunks of 16 bytes, so each copy lies within one pixel. A copy from
// the padding reads nothing, and writes zeros.
#pragma once

#include "conv.cuh"
#include "matmul.cuh"

// The part of the matrix of windows that a block has yet to load, from (row, column) up to but not
// including (rows, columns).
template <class T, bool TRANSPOSED> struct WindowOperand {
    const Convolution& p;
    const T* images;
    i32 row, column, rows, columns;

    DEVICE int depth() const { return TRANSPOSED ? rows - row : columns - column; }
    DEVICE void skip(int depth) { (TRANSPOSED ? row : column) += depth; }

    // Starts the copy of a panel. The core's `Copy` says that a thread moves WIDTH elements at a
    // time, that ACROSS threads share a row, and where in the panel an element belongs.
    template <class Core> DEVICE void load(u8* panel) const {
        using Copy = typename Core::template Copy<TRANSPOSED>;
        constexpr int ROWS = TRANSPOSED ? Core::DEPTH : Core::SIZE;
        constexpr int COLUMNS = TRANSPOSED ? Core::SIZE : Core::DEPTH;
        constexpr int BYTES = Copy::WIDTH * sizeof(T);
        // Only true FP32 takes this loop twice, and its large tile has no registers to unroll it.
#pragma unroll 1
        for (int right = 0; right < COLUMNS; right += Copy::ACROSS * Copy::WIDTH) {
            const int own_column = threadIdx.x % Copy::ACROSS * Copy::WIDTH + right;
            const Tap tap = p.windows.tap(column + own_column);
#pragma unroll
            for (int down = 0; down < ROWS; down += Core::THREADS / Copy::ACROSS) {
                const int own_row = threadIdx.x / Copy::ACROSS + down;
                const Corner corner = p.windows.corner(row + own_row);
                const bool exists = own_row < rows - row && own_column < columns - column &&
                                    p.windows.is_inside(corner, tap);
                const u64 at = u64(p.windows.pixel(corner, tap)) * u32(p.a.stride);
                cp_async<BYTES>(shared_address(panel) + Copy::offset(own_row, own_column),
                                images + tap.channel + at, exists ? BYTES : 0);
            }
        }
    }
};

template <class T, bool TRANSPOSED>
DEVICE WindowOperand<T, TRANSPOSED> left_operand(const Convolution& p, TileCoord coord) {
    const T* images = static_cast<const T*>(p.a.data) + coord.operand_batch * p.a.batch_stride;
    const int end = coord.first_k + coord.depth;
    if constexpr (TRANSPOSED) {
        return {p, images, coord.first_k, coord.row, end, p.m};
    } else {
        return {p, images, coord.row, coord.first_k, p.m, end};
    }
}

#define CONV_KERNEL(NAME, TRANSPOSED, ...)                                                         \
    KERNEL(__VA_ARGS__::THREADS, __VA_ARGS__::BLOCKS) NAME(const Convolution p) {                  \
        matmul<__VA_ARGS__, TRANSPOSED, TRANSPOSED>(p);                                            \
    }
// Defines NAME_rc, for the forward pass and the images' gradient, and NAME_cr, for the weight's.
#define CONV_KERNELS(NAME, ...)                                                                    \
    CONV_KERNEL(NAME##_rc, false, __VA_ARGS__)                                                     \
    CONV_KERNEL(NAME##_cr, true, __VA_ARGS__)
