// The FP16 convolution on Hopper. hopper_conv.cuh describes it.
#include "hopper_conv.cuh"

HOPPER_CONV(f16, 64)
HOPPER_CONV(f16, 128)
HOPPER_CONV(f16, 256)
