// Kernels that reach what nvcc emits for ordinary code. tests/programs.rs has their references.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define KERNEL extern "C" __global__ void

#define MATH(name, expression)                                                                     \
    KERNEL math_##name(float* values) {                                                            \
        float& x = values[blockIdx.x * blockDim.x + threadIdx.x];                                  \
        x = expression;                                                                            \
    }

MATH(exp, expf(x))
MATH(log, logf(x))
MATH(tanh, tanhf(x))
MATH(pow, powf(x, 3.0f))
MATH(sin, sinf(x))
MATH(rsqrt, rsqrtf(x))
MATH(erf, erff(x))
MATH(double, sqrt(double(x)) / 3 + 1)
MATH(f16, __half2float(__float2half(x)))
MATH(bf16, __bfloat162float(__float2bfloat16(x)))
MATH(f16_pair, __high2float(__floats2half2_rn(1, x)))
MATH(bf16_pair, __low2float(__floats2bfloat162_rn(x, 1)))

// Lanes leave a loop at different times and take different cases, and must meet again to shuffle.
KERNEL diverge(unsigned* x) {
    unsigned n = x[threadIdx.x], steps = 0;
    for (; n != 1; steps++)
        n = n % 2 ? 3 * n + 1 : n / 2;
    if (steps % 3 == 0) {
        steps += 1000 * __popc(__ballot_sync(__activemask(), true));
    }
    x[threadIdx.x] = steps + __shfl_xor_sync(~0u, steps, 1) + __syncthreads_count(steps % 2);
}

struct Table {
    short values[2000];
    long long* out;
};

__constant__ int constants[4] = {5, -6, 7};
__device__ int globals[3] = {10, 20, 30};

// One generic pointer leads to each state space in turn.
KERNEL spaces(const __grid_constant__ Table table, short* global) {
    __shared__ short shared[64];
    short local[4];
    const int t = threadIdx.x;
    for (int i = 0; i < 4; i++)
        local[i] = -100 * i;
    shared[t] = 3 * t;
    __syncthreads();
    const short* volatile pointers[] = {table.values + 31 * t, shared + 63 - t, local + t / 16,
                                        global + t};
    table.out[t] =
        (long long)*pointers[t % 4] * constants[t / 16] + globals[t % 3] + table.values[t];
}

// Loads four 8x8 matrices, plainly and transposed.
KERNEL load_matrices(unsigned* x) {
    __shared__ __align__(16) unsigned short s[32][8];
    const int t = threadIdx.x;
    for (int j = 0; j < 8; j++)
        s[t][j] = t * 8 + j;
    __syncwarp();
    const unsigned row = __cvta_generic_to_shared(s[t]);
    x += t;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x[0]), "=r"(x[32]), "=r"(x[64]), "=r"(x[96])
                 : "r"(row)
                 : "memory");
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                 : "=r"(x[128]), "=r"(x[160])
                 : "r"(row)
                 : "memory");
}

// Thread t copies t of its 16 bytes.
KERNEL copy_ragged(uint4* x) {
    __shared__ uint4 s[17];
    const unsigned t = threadIdx.x, to = __cvta_generic_to_shared(s + t);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;\ncp.async.wait_all;" ::"r"(to),
                 "l"(x + t), "r"(t)
                 : "memory");
    x[t] = s[t];
}
