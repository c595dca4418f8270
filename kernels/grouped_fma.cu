// The grouped matmul in true FP32, which grouped.cuh describes.
#include "grouped.cuh"
#include "matmul_fma.cuh"

GROUPED_KERNELS(grouped_f32_64, Small)
