// The FP16 matmul on Hopper. hopper_matmul.cuh describes its blocks, warps and shared memory.
#include "hopper_matmul.cuh"

HOPPER_MATMUL(f16, 128)
HOPPER_MATMUL(f16, 192)
HOPPER_MATMUL(f16, 256)
