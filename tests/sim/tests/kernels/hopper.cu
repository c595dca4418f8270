// Kernels on the product's own wrappers for Hopper.
#include "../../../../kernels/hopper_conv.cuh"

enum Mistake {
    NONE,
    WRONG_PHASE,
    STALE_PHASE,
    TOO_FEW_BYTES,
    TOO_MANY_BYTES,
    NO_PROXY_FENCE,
    FENCE_BEFORE_WRITE,
    NO_PRODUCT_FENCE,
    EARLY_SUMS,
    EARLY_RELEASE,
    NO_WAIT_FOR_RELEASE,
    ABSENT_WARP,
    GREEDY
};

// A producer passes three tiles of 64 × 64 through one stage, and a warpgroup multiplies each by a
// tile of ones that it wrote itself. So each result is the sum of a row of the three.
template <Mistake MISTAKE> DEVICE void pipeline(const TensorMap& map, f32* out) {
    const u32 base = shared_address(shared_memory);
    const SlabTile<64, 64> a{base}, ones{base + a.BYTES};
    const Mbarrier full{base + 2 * a.BYTES}, empty{full.address + 8};
    if (threadIdx.x == 0) {
        full.init(1), empty.init(WARPGROUP);
    }
    if (MISTAKE == FENCE_BEFORE_WRITE) {
        fence_proxy_async();
    }
    for (int i = threadIdx.x; i < ones.BYTES / 4; i += blockDim.x) {
        reinterpret_cast<u32*>(shared_memory + a.BYTES)[i] = 0x3c003c00;
    }
    if (MISTAKE != NO_PROXY_FENCE && MISTAKE != FENCE_BEFORE_WRITE) {
        fence_proxy_async();
    }
    __syncthreads();
    if (threadIdx.x >= WARPGROUP) {
        setmaxnreg_dec<MISTAKE == GREEDY ? 120 : 40>();
        for (int step = 0; step < 3 && threadIdx.x == WARPGROUP; step++) {
            if (MISTAKE != NO_WAIT_FOR_RELEASE) {
                empty.wait(step % 2 ^ 1);
            } else if (step > 0) {
                full.wait(step % 2 ^ 1);
            }
            full.arrive_expect_tx(a.BYTES + (MISTAKE == TOO_FEW_BYTES    ? -4096
                                             : MISTAKE == TOO_MANY_BYTES ? 16
                                                                         : 0));
            a.load<32>(map, 0, 64 * step, {0, 0}, full);
        }
    } else {
        setmaxnreg_inc<216>();
        Accumulator<16, 32> sums;
        f32 early = 0;
#pragma unroll 1
        for (int step = 0; step < 3; step++) {
            full.wait(MISTAKE == WRONG_PHASE   ? step % 2 ^ 1
                      : MISTAKE == STALE_PHASE ? 0
                                               : step % 2);
            fence_registers(sums);
            if (MISTAKE != NO_PRODUCT_FENCE) {
                wgmma_fence();
            }
#pragma unroll
            for (int depth = 0; depth < 64; depth += 16) {
                if (MISTAKE != ABSENT_WARP || warp_index() != 2) {
                    wgmma<f16, false, false>(sums.at[0], sums.at[1], a.operand<false>(0, depth),
                                             ones.operand<false>(0, depth), true);
                }
            }
            wgmma_commit();
            if (MISTAKE == EARLY_SUMS) {
                asm volatile("add.f32 %0, %0, %1;" : "+f"(early) : "f"(sums.at[0][0]));
            } else if (MISTAKE == EARLY_RELEASE) {
                empty.arrive();
            }
            wgmma_wait<0>();
            fence_registers(sums);
            if (MISTAKE != EARLY_RELEASE) {
                empty.arrive();
            }
        }
        for (int r = 0; r < 2; r++) {
            out[16 * warp_index() + sums.row(r)] = sums.at[r][0] + early;
        }
    }
}

#define PIPELINE(MISTAKE)                                                                          \
    KERNEL(2 * WARPGROUP, 2) pipeline_##MISTAKE(const __grid_constant__ TensorMap map, f32* out) { \
        pipeline<MISTAKE>(map, out);                                                               \
    }
PIPELINE(NONE)
PIPELINE(WRONG_PHASE)
PIPELINE(STALE_PHASE)
PIPELINE(TOO_FEW_BYTES)
PIPELINE(TOO_MANY_BYTES)
PIPELINE(NO_PROXY_FENCE)
PIPELINE(FENCE_BEFORE_WRITE)
PIPELINE(NO_PRODUCT_FENCE)
PIPELINE(EARLY_SUMS)
PIPELINE(EARLY_RELEASE)
PIPELINE(NO_WAIT_FOR_RELEASE)
PIPELINE(ABSENT_WARP)
PIPELINE(GREEDY)

// For each block, c[64][64] += a[64][16]·b[64][16]ᵀ.
template <class T> DEVICE void products(const f32* a, const f32* b, f32* c) {
    using Tile = SharedTile<T, 64, 64>;
    for (int i = threadIdx.x; i < 2 * 64 * 16; i += WARPGROUP) {
        const f32 x = (i < 1024 ? a : b)[blockIdx.x * 1024 + i % 1024];
        *reinterpret_cast<T*>(shared_memory + Tile::offset(i / 16, i % 16)) = narrow<T>(x);
    }
    fence_proxy_async();
    __syncthreads();
    const SlabTile<128, 64> both{shared_address(shared_memory)};
    Accumulator<16, 64> sums;
    const auto place = [&](int r, int i) {
        return c + (blockIdx.x * 64 + 16 * warp_index() + sums.row(r)) * 64 + sums.column(i);
    };
    sums.each([&](f32& x, int r, int i) { x = *place(r, i); });
    fence_registers(sums);
    wgmma_fence();
    wgmma<T, false, false>(sums.at[0], sums.at[1], both.operand<false>(0, 0),
                           both.operand<false>(64, 0), true);
    wgmma_commit();
    wgmma_wait<0>();
    fence_registers(sums);
    sums.each([&](f32& x, int r, int i) { *place(r, i) = x; });
}

KERNEL(WARPGROUP) products_fp16(const f32* a, const f32* b, f32* c) { products<f16>(a, b, c); }
KERNEL(WARPGROUP) products_bf16(const f32* a, const f32* b, f32* c) { products<bf16>(a, b, c); }

// Copies a tap of eight windows in im2col mode, and returns the first channel of each.
KERNEL(1) im2col(const __grid_constant__ TensorMap map, f16* out, Corner first, Tap tap) {
    const Mbarrier done{shared_address(shared_memory) + 1024};
    done.init(1);
    fence_proxy_async();
    done.arrive_expect_tx(1024);
    tma_load_im2col(map, shared_address(shared_memory), first, tap, done);
    done.wait(0);
    for (int row = 0; row < 8; row++) {
        out[row] = reinterpret_cast<f16&>(shared_memory[SharedTile<f16, 8, 64>::offset(row, 0)]);
    }
}
