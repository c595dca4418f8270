// The TF32 matmul on tensor cores, which rounds each FP32 input to 10 fraction bits. matmul_mma.cuh
// describes its blocks, warps and shared memory.
#include "matmul_mma.cuh"

#if !TURING
MATMUL_KERNELS(matmul_tf32_128, Large<f32>)
MATMUL_KERNELS(matmul_tf32_64, Small<f32>)
#endif
