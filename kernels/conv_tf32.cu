// The TF32 convolution on tensor cores. conv_gather.cuh describes it.
#include "conv_gather.cuh"
#include "matmul_mma.cuh"

#if !TURING
CONV_KERNELS(conv_tf32_128, Large<f32>)
CONV_KERNELS(conv_tf32_64, Small<f32>)
#endif
