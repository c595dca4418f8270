// Matmul of f16 on tensor cores. matmul_mma.cuh has the blocks, warps and shared memory.
#include "matmul_mma.cuh"

MATMUL_KERNELS(matmul_f16_128, Large<f16>)
MATMUL_KERNELS(matmul_f16_64, Small<f16>)
