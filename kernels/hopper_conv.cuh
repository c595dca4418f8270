// The convolution on Hopper. It is the kernel of hopper_matmul.cuh, with the same blocks, warps and
// shared memory, whose producer loads the panels of `a` with TMA's im2col mode.
//
// One such copy takes the same 64 channels of one tap from consecutive windows. TMA moves from
// window to window, across the ends of rows and of images, and writes zeros for the padding. A
// group's channels must therefore be a multiple of 64.
#pragma once

#include "conv.cuh"
#include "hopper_matmul.cuh"

// Starts a TMA copy of a tap of the windows from `first` on. One thread calls it.
DEVICE void tma_load_im2col(const TensorMap& map, u32 to, Corner first, Tap tap, Mbarrier done) {
    using u16 = unsigned short;
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
        :
        : "r"(to), "l"(&map), "r"(tap.channel), "r"(first.x), "r"(first.y), "r"(first.image),
          "r"(done.address), "h"(u16(tap.x)), "h"(u16(tap.y))
        : "memory");
}

// Starts the copy of a tile's panel of `a`. That is 128 windows of 64 columns, or if `transposed`
// two slabs of 64 windows of 64 columns. A part that lies wholly past the result's edge is never
// stored, so it is loaded from inside the matrix instead.
DEVICE void load_windows(const Convolution& p, const TensorMap& map, u32 to, TileCoord coord, int k,
                         bool transposed, Mbarrier done) {
    const Corner first = p.windows.corner(transposed ? k : min(coord.row, p.m - 1));
    const auto load = [&](int slab, int column) {
        Tap tap = p.windows.tap(column);
        tap.channel += coord.operand_batch * p.windows.channels.value;
        tma_load_im2col(map, to + slab * 64 * 128, first, tap, done);
    };
    load(0, transposed ? min(coord.row, p.m - 64) : k);
    if (transposed) {
        load(1, min(coord.row + 64, p.m - 64));
    }
}

#define HOPPER_CONV(TYPE, WIDTH)                                                                   \
    KERNEL(3 * WARPGROUP, 1)                                                                       \
    hopper_conv_##TYPE##_##WIDTH(const __grid_constant__ Maps maps, const Convolution p,           \
                                 const Schedule schedule) {                                        \
        MainLoop16<TYPE, WIDTH, Convolution>::Kernel{maps, p, schedule}.run({});                   \
    }
