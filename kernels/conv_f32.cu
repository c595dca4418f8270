// The true FP32 convolution. conv_gather.cuh describes it.
#include "conv_gather.cuh"
#include "matmul_fma.cuh"

CONV_KERNELS(conv_f32_128, Large)
CONV_KERNELS(conv_f32_64, Small)
