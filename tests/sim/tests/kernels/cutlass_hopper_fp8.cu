// For each block, c[M][N] += a[M][K]·b[N][K]ᵀ in FP8: with `wgmma` on Hopper, and `mma` on Ada. The
// inputs are f32. CUTLASS converts them, and CuTe decides every layout and descriptor.
#include <cute/tensor.hpp>
#include <cutlass/numeric_conversion.h>

using namespace cute;
using E4M3 = float_e4m3_t;
using E5M2 = float_e5m2_t;

template <class Tile> __device__ void convert_into(Tile tile, const float* from) {
    using T = typename Tile::value_type;
    const int depth = size<1>(tile);
    for (int i = 2 * threadIdx.x; i < size(tile); i += 2 * blockDim.x) {
        cutlass::Array<float, 2> pair;
        pair[0] = from[blockIdx.x * size(tile) + i];
        pair[1] = from[blockIdx.x * size(tile) + i + 1];
        const auto codes = cutlass::NumericArrayConverter<T, float, 2>()(pair);
        tile(i / depth, i % depth) = codes[0];
        tile(i / depth, i % depth + 1) = codes[1];
    }
}

template <class A, class B, class Atom>
__device__ void multiply_tiles(const float* a, const float* b, float* c) {
    extern __shared__ __align__(1024) char memory[];
#if __CUDA_ARCH__ == 900
    const auto shape = Shape<_64, _64>{};
    const auto a_layout = tile_to_shape(GMMA::Layout_K_SW128_Atom<A>{}, Shape<_64, _128>{});
    const auto b_layout = tile_to_shape(GMMA::Layout_K_SW128_Atom<B>{}, Shape<_64, _128>{});
#else
    const auto shape = Shape<_16, _8>{};
    const auto a_layout = make_layout(Shape<_16, _32>{}, LayoutRight{});
    const auto b_layout = make_layout(Shape<_8, _32>{}, LayoutRight{});
#endif
    Tensor a_tile = make_tensor(make_smem_ptr<A>(memory), a_layout);
    Tensor b_tile = make_tensor(make_smem_ptr<B>(memory + 8192), b_layout);
    convert_into(a_tile, a);
    convert_into(b_tile, b);
    const auto mma = make_tiled_mma(Atom{});
    const auto own = mma.get_slice(threadIdx.x);
    Tensor whole = make_tensor(make_gmem_ptr(c + blockIdx.x * size(shape)), shape, LayoutRight{});
    Tensor places = own.partition_C(whole);
    Tensor sums = own.make_fragment_C(places);
    copy(places, sums);
    Tensor a_part = own.make_fragment_A(own.partition_A(a_tile));
    Tensor b_part = own.make_fragment_B(own.partition_B(b_tile));
#if __CUDA_ARCH__ == 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    warpgroup_fence_operand(sums);
    warpgroup_arrive();
    gemm(mma, a_part, b_part, sums);
    warpgroup_commit_batch();
    warpgroup_wait<0>();
    warpgroup_fence_operand(sums);
#else
    __syncthreads();
    copy(own.partition_A(a_tile), a_part);
    copy(own.partition_B(b_tile), b_part);
    gemm(mma, a_part, b_part, sums);
#endif
    copy(sums, places);
}

#if __CUDA_ARCH__ == 900
#define ATOM(A, B) SM90_64x64x32_F32##A##B##_SS_TN<>
#else
#define ATOM(A, B) SM89_16x8x32_F32##A##B##F32_TN
#endif
#define PRODUCT(A, B)                                                                              \
    extern "C" __global__ void A##_##B(const float* a, const float* b, float* c) {                 \
        multiply_tiles<A, B, ATOM(A, B)>(a, b, c);                                                 \
    }
PRODUCT(E4M3, E4M3)
PRODUCT(E4M3, E5M2)
PRODUCT(E5M2, E4M3)
PRODUCT(E5M2, E5M2)
