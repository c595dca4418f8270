// Matmul of bf16 on Hopper. hopper_matmul.cuh has the blocks, warps and shared memory.
#include "hopper_matmul.cuh"

HOPPER_MATMUL(bf16, 128)
HOPPER_MATMUL(bf16, 192)
HOPPER_MATMUL(bf16, 256)
