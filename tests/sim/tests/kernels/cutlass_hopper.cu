// CUTLASS's Hopper tutorial, found on the include path: as it is, and then with other atoms and
// swizzles. Each `main` instantiates two kernels, and the namespace says how wide their swizzle is.
#include <cassert>
#include <cstdio>
#include <cstdlib>

#include <thrust/device_vector.h>
#include <thrust/host_vector.h>

#include <cute/tensor.hpp>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/mma_sm90.h>
#include <cutlass/cluster_launch.hpp>
#include <cutlass/device_kernel.h>
#include <cutlass/pipeline/sm90_pipeline.hpp>
#include <cutlass/util/GPU_Clock.hpp>
#include <cutlass/util/helper_cuda.hpp>
#include <cutlass/util/print_error.hpp>

namespace span_128_unchanged {
#include "hopper/wgmma_tma_sm90.cu"
}

// A transposed B of more than 64 columns takes the descriptor's leading offset.
#define SM90_64x64x16_F16F16F16_SS SM90_64x128x16_F16F16F16_SS
namespace span_128_wide {
#include "hopper/wgmma_tma_sm90.cu"
}

#define Layout_K_SW128_Atom Layout_K_SW64_Atom
#define Layout_MN_SW128_Atom Layout_MN_SW64_Atom
namespace span_64_wide {
#include "hopper/wgmma_tma_sm90.cu"
}

#undef Layout_K_SW128_Atom
#undef Layout_MN_SW128_Atom
#define Layout_K_SW128_Atom Layout_K_SW32_Atom
#define Layout_MN_SW128_Atom Layout_MN_SW32_Atom
namespace span_32_wide {
#include "hopper/wgmma_tma_sm90.cu"
}

#undef Layout_K_SW128_Atom
#undef Layout_MN_SW128_Atom
#define Layout_K_SW128_Atom Layout_K_INTER_Atom
#define Layout_MN_SW128_Atom Layout_MN_INTER_Atom
namespace span_16_wide {
#include "hopper/wgmma_tma_sm90.cu"
}
