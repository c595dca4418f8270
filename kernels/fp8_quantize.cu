// Quantizes a matrix to FP8, or measures it for that. A block takes one tile of 128 × 128, as
// fp8_quantize.cuh describes. Consecutive blocks go along a row of tiles.
#include "fp8_quantize.cuh"

#if HAS_FP8
template <class T> DEVICE void quantize(const Quantizer& q, const Matrix<const T>& x) {
    __shared__ __align__(16) u32 shared[QUANTIZER_WORDS];
    const u32 across = (u32(x.columns) + FP8_BLOCK - 1) / FP8_BLOCK;
    quantize_tile(q, x, blockIdx.x / across * FP8_BLOCK, blockIdx.x % across * FP8_BLOCK, shared);
}

#define QUANTIZE(T)                                                                                \
    KERNEL(QUANTIZER_THREADS, 2)                                                                   \
    fp8_quantize_##T(const __grid_constant__ Quantizer q, const Matrix<const T> x) {               \
        quantize(q, x);                                                                            \
    }
QUANTIZE(f32)
QUANTIZE(f16)
QUANTIZE(bf16)
#endif
