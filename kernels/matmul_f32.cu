// The matmul in true FP32. matmul_fma.cuh describes its blocks, warps and shared memory.
#include "matmul_fma.cuh"

MATMUL_KERNELS(matmul_f32_128, Large)
MATMUL_KERNELS(matmul_f32_64, Small)
