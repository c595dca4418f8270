// The BF16 matmul on tensor cores. matmul_mma.cuh describes its blocks, warps and shared memory.
#include "matmul_mma.cuh"

#if !TURING
MATMUL_KERNELS(matmul_bf16_128, Large<bf16>)
MATMUL_KERNELS(matmul_bf16_64, Small<bf16>)
#endif
