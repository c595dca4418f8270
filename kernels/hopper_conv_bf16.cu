// The BF16 convolution on Hopper. hopper_conv.cuh describes it.
#include "hopper_conv.cuh"

HOPPER_CONV(bf16, 64)
HOPPER_CONV(bf16, 128)
HOPPER_CONV(bf16, 256)
