// Matmul of f16 on Hopper. hopper_matmul.cuh has the blocks, warps and shared memory.
#include "hopper_matmul.cuh"

IN_EACH_ORDER(HOPPER_MATMUL, hopper_matmul_f16_256, f16, 256)
IN_EACH_ORDER(HOPPER_MATMUL, hopper_matmul_f16_128, f16, 128)
