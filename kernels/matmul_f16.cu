// The FP16 matmul on tensor cores. matmul_mma.cuh describes its blocks, warps and shared memory.
#include "matmul_mma.cuh"

MATMUL_KERNELS(matmul_f16_128, Large<f16>)
MATMUL_KERNELS(matmul_f16_64, Small<f16>)
