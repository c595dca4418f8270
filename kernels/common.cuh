// The types, conversions and warp reductions that all kernels share. docs/kernels.md lists the
// other headers, and defines the terms that the comments use.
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
// Declares an entry point that the host finds by name. The arguments are the largest number of
// threads in a block and, optionally, the number of blocks that must fit on a multiprocessor.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

// TURING is 1 when compiling for compute capability 7.5. Turing has no `cp.async`, an `mma` of half
// the depth, no BF16 or TF32 on its tensor cores, and only 64 KiB of shared memory.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define TURING 1
#else
#define TURING 0
#endif

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE int warp_index() { return threadIdx.x / WARP; }

// Converts a float of any format to FP32, which is exact.
DEVICE f32 widen(f32 x) { return x; }
DEVICE f32 widen(f16 x) { return __half2float(x); }
DEVICE f32 widen(bf16 x) { return __bfloat162float(x); }

// Rounds to T, to nearest with ties to even. A value beyond the range of T becomes infinite.
template <class T> DEVICE T narrow(f32 x);
template <> DEVICE f32 narrow(f32 x) { return x; }
template <> DEVICE f16 narrow(f32 x) { return __float2half_rn(x); }
template <> DEVICE bf16 narrow(f32 x) { return __float2bfloat16_rn(x); }

constexpr f32 LOG2_E = 1.44269504088896341f;

// Computes 2ˣ with one approximate instruction. Subnormal results become 0.
DEVICE f32 exp2_approx(f32 x) {
    f32 y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// Sums `x` over the warp. The butterfly of shuffles leaves the same bits in every lane.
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
