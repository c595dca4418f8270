// Measures a GPU's peak arithmetic rate, with multiply-adds that touch only registers.
//
// Each thread runs enough independent chains of multiply-adds to hide their latency. It stores
// their total, so that the compiler removes none of them. The kernels use no shared memory.
#include "ptx.cuh"

template <class Body> DEVICE void repeat(u32 iterations, f32* out, Body body) {
    f32 acc[8][4];
#pragma unroll
    for (int i = 0; i < 32; i++)
        acc[i / 4][i % 4] = i;
#pragma unroll 4
    for (; iterations > 0; iterations--) {
#pragma unroll
        for (auto& four : acc)
            body(four);
    }
    f32 total = 0;
#pragma unroll
    for (int i = 0; i < 32; i++)
        total += acc[i / 4][i % 4];
    out[blockIdx.x * blockDim.x + threadIdx.x] = total;
}

template <class T> DEVICE void on_tensor_cores(u32 iterations, f32* out) {
    // These bits are a small number in every format, so the accumulators do not overflow.
    const u32 x = 0x20002000 + threadIdx.x;
    const Fragment a = {x, x, x, x};
    repeat(iterations, out, [&](f32* four) { mma<T>(four, four + 2, a, a.quarter); });
}

KERNEL(256) peak_fp32(u32 iterations, f32* out) {
    const f32 factor = 1.0f / (2 + threadIdx.x);
    repeat(iterations, out, [&](f32* four) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            four[i % 4] = fmaf(four[i % 4], factor, 0.5f);
    });
}

#if !TURING
KERNEL(256) peak_tf32(u32 iterations, f32* out) { on_tensor_cores<f32>(iterations, out); }
KERNEL(256) peak_bf16(u32 iterations, f32* out) { on_tensor_cores<bf16>(iterations, out); }
#endif
KERNEL(256) peak_fp16(u32 iterations, f32* out) { on_tensor_cores<f16>(iterations, out); }
