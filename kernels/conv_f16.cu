// The FP16 convolution on tensor cores. conv_gather.cuh describes it.
#include "conv_gather.cuh"
#include "matmul_mma.cuh"

CONV_KERNELS(conv_f16_128, Large<f16>)
CONV_KERNELS(conv_f16_64, Small<f16>)
