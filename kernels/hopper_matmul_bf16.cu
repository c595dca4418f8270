// The BF16 matmul on Hopper. hopper_matmul.cuh describes its blocks, warps and shared memory.
#include "hopper_matmul.cuh"

HOPPER_MATMUL(bf16, 128)
HOPPER_MATMUL(bf16, 192)
HOPPER_MATMUL(bf16, 256)
