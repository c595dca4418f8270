// Matmul of f32 on tensor cores, which round each input to TF32's 10 fraction bits.
// matmul_mma.cuh has the blocks, warps and shared memory.
#include "matmul_mma.cuh"

#if !TURING
MATMUL_KERNELS(matmul_tf32_128, Large<f32>)
MATMUL_KERNELS(matmul_tf32_64, Small<f32>)
#endif
