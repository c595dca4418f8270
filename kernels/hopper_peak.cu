// wgmma on one tile over and over, to measure Hopper's peak. A block is a warpgroup, and its shared
// memory the tile: [256][64].
#include "hopper.cuh"

template <class T> DEVICE void spin(u32 turns, f32* out) {
    const SlabTile<256, 64> tile{shared_address(shared_memory)};
    for (int i = threadIdx.x; i < tile.BYTES / 4; i += WARPGROUP) {
        // Small numbers in either format.
        reinterpret_cast<u32*>(shared_memory)[i] = 0x20002000 + i % 1024;
    }
    publish();
    __syncthreads();
    Sums<16, 256> sums;
    pin(sums);
#pragma unroll 1
    for (; turns > 0; turns--) {
        begin_products();
#pragma unroll
        for (int depth = 0; depth < 64; depth += 16) {
            const u64 operand = tile.operand<false>(0, depth);
            wgmma<T, false, false>(sums.at[0], sums.at[1], operand, operand, true);
        }
        commit_products();
        await_products<0>();
        pin(sums);
    }
    f32 total = 0;
    sums.each([&](f32 x, int, int) { total += x; });
    out[blockIdx.x * WARPGROUP + threadIdx.x] = total;
}

KERNEL(WARPGROUP) hopper_peak_bf16(u32 turns, f32* out) { spin<bf16>(turns, out); }
KERNEL(WARPGROUP) hopper_peak_fp16(u32 turns, f32* out) { spin<f16>(turns, out); }
