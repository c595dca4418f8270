// The BF16 convolution on tensor cores. conv_gather.cuh describes it.
#include "conv_gather.cuh"
#include "matmul_mma.cuh"

#if !TURING
CONV_KERNELS(conv_bf16_128, Large<bf16>)
CONV_KERNELS(conv_bf16_64, Small<bf16>)
#endif
