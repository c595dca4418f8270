// Measures Hopper's peak tensor-core rate, by running `wgmma` on one tile over and over.
//
// A block is one warpgroup. Shared memory holds the tile, which is [256][64] in 16 bits.
#include "hopper.cuh"

template <class T> DEVICE void repeat(u32 iterations, f32* out) {
    const SlabTile<256, 64> tile{shared_address(shared_memory)};
    for (int i = threadIdx.x; i < tile.BYTES / 4; i += WARPGROUP) {
        // These bits are small numbers in both formats, so the accumulators do not overflow.
        reinterpret_cast<u32*>(shared_memory)[i] = 0x20002000 + i % 1024;
    }
    fence_proxy_async();
    __syncthreads();
    Accumulator<16, 256> acc;
    fence_registers(acc);
#pragma unroll 1
    for (; iterations > 0; iterations--) {
        wgmma_fence();
#pragma unroll
        for (int depth = 0; depth < 64; depth += 16) {
            const u64 operand = tile.operand<false>(0, depth);
            wgmma<T, false, false>(acc.at[0], acc.at[1], operand, operand, true);
        }
        wgmma_commit();
        wgmma_wait<0>();
        fence_registers(acc);
    }
    f32 total = 0;
    acc.each([&](f32 x, int, int) { total += x; });
    out[blockIdx.x * WARPGROUP + threadIdx.x] = total;
}

KERNEL(WARPGROUP) hopper_peak_bf16(u32 iterations, f32* out) { repeat<bf16>(iterations, out); }
KERNEL(WARPGROUP) hopper_peak_fp16(u32 iterations, f32* out) { repeat<f16>(iterations, out); }
