// The grouped matmul on tensor cores, which grouped.cuh describes.
#include "grouped.cuh"
#include "matmul_mma.cuh"

GROUPED_KERNELS(grouped_f16_128, Large<f16>)
GROUPED_KERNELS(grouped_f16_64, Small<f16>)
#if !TURING
GROUPED_KERNELS(grouped_bf16_128, Large<bf16>)
GROUPED_KERNELS(grouped_bf16_64, Small<bf16>)
GROUPED_KERNELS(grouped_tf32_64, Small<f32>)
#endif
