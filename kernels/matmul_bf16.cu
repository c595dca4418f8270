// Matmul of bf16 on tensor cores.
#include "matmul_mma.cuh"

#if !TURING
MATMUL_KERNELS(matmul_bf16_128, Large<bf16>)
MATMUL_KERNELS(matmul_bf16_64, Small<bf16>)
#endif
