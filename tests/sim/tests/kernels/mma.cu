// One mma per block: D (16x8) = A (16xK) B (Kx8) + C. A, C and D are row-major and B column-major,
// and every input is given as an f32 that its format holds exactly. The fragments follow the PTX
// manual's tables.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

__device__ unsigned f16(const float* x) {
    return __half_as_ushort(__float2half(x[0])) | __half_as_ushort(__float2half(x[1])) << 16;
}
__device__ unsigned bf16(const float* x) {
    return __float_as_uint(x[0]) >> 16 | __float_as_uint(x[1]);
}
__device__ unsigned tf32(const float* x) { return __float_as_uint(x[0]); }

#define TWO_STEPS "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
#define ONE_STEP "{%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"

// A register holds PACKED values, so a step covers 4 * PACKED products.
#define MMA(type, K, PACKED, operands)                                                             \
    extern "C" __global__ void type##_k##K(const float* a, const float* b, float* c) {             \
        const int group = threadIdx.x / 4, member = threadIdx.x % 4, next = 4 * PACKED % K;        \
        a += (blockIdx.x * 16 + group) * K + member * PACKED;                                      \
        b += (blockIdx.x * 8 + group) * K + member * PACKED;                                       \
        c += (blockIdx.x * 16 + group) * 8 + member * 2;                                           \
        asm("mma.sync.aligned.m16n8k" #K ".row.col.f32." #type "." #type ".f32 " operands          \
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[64]), "+f"(c[65])                                     \
            : "r"(type(a)), "r"(type(a + 8 * K)), "r"(type(a + next)),                             \
              "r"(type(a + 8 * K + next)), "r"(type(b)), "r"(type(b + next)));                     \
    }

MMA(f16, 16, 2, TWO_STEPS)
MMA(bf16, 16, 2, TWO_STEPS)
MMA(tf32, 8, 1, TWO_STEPS)
MMA(f16, 8, 2, ONE_STEP)
MMA(bf16, 8, 2, ONE_STEP)
MMA(tf32, 4, 1, ONE_STEP)

extern "C" __global__ void round_to_tf32(float* x) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x[threadIdx.x]));
    x[threadIdx.x] = __uint_as_float(bits);
}
