// Matmul of bf16 on Hopper. hopper_matmul.cuh has the blocks, warps and shared memory.
#include "hopper_matmul.cuh"

IN_EACH_ORDER(HOPPER_MATMUL, hopper_matmul_bf16_256, bf16, 256)
IN_EACH_ORDER(HOPPER_MATMUL, hopper_matmul_bf16_128, bf16, 128)
