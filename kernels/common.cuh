// Number formats and warp-level sums that every kernel family shares.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;
using f16 = __half;
using bf16 = __nv_bfloat16;

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

// Turing has no asynchronous copies, a shallower mma, no BF16 or TF32 on its tensor cores, and 64
// KiB of shared memory.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define TURING 1
#else
#define TURING 0
#endif

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE f32 widen(f32 x) { return x; }
DEVICE f32 widen(f16 x) { return __half2float(x); }
DEVICE f32 widen(bf16 x) { return __bfloat162float(x); }

// Rounds to nearest, ties to even. A value past the format's range becomes infinite.
template <class T> DEVICE T narrow(f32 x);
template <> DEVICE f32 narrow(f32 x) { return x; }
template <> DEVICE f16 narrow(f32 x) { return __float2half_rn(x); }
template <> DEVICE bf16 narrow(f32 x) { return __float2bfloat16_rn(x); }

// A butterfly, so that every lane ends with the same bits.
template <class T> DEVICE T warp_sum(T x) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    }
    return x;
}

DEVICE f32 warp_max(f32 x) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, distance));
    }
    return x;
}
