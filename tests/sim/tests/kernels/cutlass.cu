// CUTLASS's tutorial, found on the include path. Its `main` instantiates the kernels.
#include "sgemm_sm80.cu"
