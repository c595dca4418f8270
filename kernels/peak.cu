// Multiply-adds on registers alone, to measure a GPU's peak. Each thread runs enough independent
// chains to cover their latency, and stores their total so that none is optimized away. No shared
// memory.
#include "ptx.cuh"

template <class Turn> DEVICE void spin(u32 turns, f32* out, Turn turn) {
    f32 sums[8][4];
#pragma unroll
    for (int i = 0; i < 32; i++)
        sums[i / 4][i % 4] = i;
#pragma unroll 4
    for (; turns > 0; turns--) {
#pragma unroll
        for (auto& four : sums)
            turn(four);
    }
    f32 total = 0;
#pragma unroll
    for (int i = 0; i < 32; i++)
        total += sums[i / 4][i % 4];
    out[blockIdx.x * blockDim.x + threadIdx.x] = total;
}

template <class T> DEVICE void on_tensor_cores(u32 turns, f32* out) {
    // Small numbers in every format.
    const u32 x = 0x20002000 + threadIdx.x;
    const Fragment a = {x, x, x, x};
    spin(turns, out, [&](f32* four) { mma<T>(four, four + 2, a, a.quarter); });
}

KERNEL(256) peak_fp32(u32 turns, f32* out) {
    const f32 factor = 1.0f / (2 + threadIdx.x);
    spin(turns, out, [&](f32* four) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            four[i % 4] = fmaf(four[i % 4], factor, 0.5f);
    });
}

#if !TURING
KERNEL(256) peak_tf32(u32 turns, f32* out) { on_tensor_cores<f32>(turns, out); }
KERNEL(256) peak_bf16(u32 turns, f32* out) { on_tensor_cores<bf16>(turns, out); }
#endif
KERNEL(256) peak_fp16(u32 turns, f32* out) { on_tensor_cores<f16>(turns, out); }
