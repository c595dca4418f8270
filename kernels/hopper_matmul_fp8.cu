// The FP8 matmul on Hopper, with BF16 or FP32 results. hopper_matmul.cuh describes its blocks,
// warps and shared memory, and fp8.cuh its arithmetic. A stage is 128 bytes deep, which is one
// block.
//
// The two warpgroups always cooperate on a tile. For each 128 of its columns, a warpgroup runs four
// `wgmma` into a second set of accumulators, waits for them, and promotes them. Meanwhile the
// tensor cores work for the other warpgroup.
//
// If a later product needs the result in FP8, both warpgroups then quantize the tile that they
// have just stored, while it is still in L2.
#include "fp8_quantize.cuh"
#include "hopper_matmul.cuh"

// Starts acc = a·bᵀ, or acc += a·bᵀ if `adds`, for 64 rows of `a`, 128 of `b` and a depth of 32.
template <bool A, bool B>
DEVICE void wgmma(Formats<A, B>, f32 (&upper)[32], f32 (&lower)[32], u64 a, u64 b, bool adds) {
#define WGMMA_FP8(TYPES)                                                                           \
    asm volatile("{\n.reg .pred adds;\nsetp.ne.u32 adds, %64, 0;\n"                                \
                 "wgmma.mma_async.sync.aligned.m64n128k32.f32." TYPES " {" NAMES_128               \
                 "}, %65, %66, adds, 1, 1;\n}"                                                     \
                 : ACC_128(0)                                                                      \
                 : "r"(u32(adds)), "l"(a), "l"(b))
    WITH_FP8_TYPES(WGMMA_FP8)
#undef WGMMA_FP8
}

template <int WIDTH> struct Fp8MainLoop {
    using Kernel = HopperMatmul<bf16, WIDTH, Fp8MainLoop>;
    static constexpr int DEPTH = FP8_BLOCK;
    static constexpr bool PINGPONG = false;
    // The wide tile has no registers in which the bias could wait during the main loop.
    static constexpr bool BIAS_FIRST = WIDTH == 128;
    static constexpr int HALVES = WIDTH / FP8_BLOCK;

    const Fp8Gemm& p;
    const Quantizer& next;

    // Accumulates a warp's 16 rows of one tile, over the next `steps` stages of the ring.
    template <class State>
    DEVICE void multiply(const Kernel& kernel, Accumulator<16, WIDTH> (&acc)[1], State& state,
                         TileCoord coord, u32 steps, u32 group) const {
        acc[0] = {};
        const u32 lane = fresh_lane_index();
        visit_formats(p, [&](auto formats) {
            // Only the narrow tile has the registers for a scale in each column.
            if (HALVES == 1 && p.has_column_blocks()) {
                sum<HALVES == 1>(formats, kernel, acc[0], state, coord, steps, group, lane);
            } else {
                sum<false>(formats, kernel, acc[0], state, coord, steps, group, lane);
            }
        });
        scale_columns(p, acc[0], coord.column, lane);
    }

    template <bool COLUMN_BLOCKS, class Types, class State>
    DEVICE void sum(Types formats, const Kernel& kernel, Accumulator<16, WIDTH>& total,
                    State& state, TileCoord coord, u32 steps, u32 group, u32 lane) const {
        using Scaling = BlockScales<16, WIDTH, COLUMN_BLOCKS>;
        const u32 end = u32(coord.first_k) / DEPTH + steps;
        Accumulator<16, FP8_BLOCK> partial;
        // The scales are loaded one block ahead of their use.
        Scaling upcoming;
        upcoming.load(p, coord.row, coord.column, end - steps, lane);
#pragma unroll 1
        for (u32 block = end - steps; block < end; block++, state.advance()) {
            // Descriptors count columns of 16 bits.
            const u32 stage = kernel.operands(state.stage);
            const SlabTile<64, 64> a = {stage + group * a.BYTES};
            const SlabTile<WIDTH, 64> b = {stage + Kernel::A_BYTES};
            kernel.full(state.stage).wait(state.parity);
#pragma unroll
            for (int half = 0; half < HALVES; half++) {
                const bool is_last = half == HALVES - 1;
                fence_registers(partial);
                wgmma_fence();
#pragma unroll
                for (int depth = 0; depth < 64; depth += 16) {
                    wgmma(formats, partial.at[0], partial.at[1],
                          a.template operand<false>(0, depth),
                          b.template operand<false>(FP8_BLOCK * half, depth), depth > 0);
                }
                wgmma_commit();
                const Scaling scales = upcoming;
                if (is_last) {
                    upcoming.load(p, coord.row, coord.column, min(block + 1, end - 1), lane);
                }
                wgmma_wait<0>();
                fence_registers(partial);
                if (is_last) {
                    kernel.release(state.stage);
                }
                scales.promote(partial, total, half);
            }
        }
    }

    // Quantizes the tile that the consumer warps have just stored, if that was asked for.
    template <class Epilogue>
    DEVICE void finish(const Kernel& kernel, const Epilogue& epilogue) const {
        if (!next.has_work()) {
            return;
        }
        static_assert(Kernel::SPARE + 4 * QUANTIZER_WORDS <= 226 * 1024 && Kernel::SPARE % 16 == 0);
        const Matrix<const bf16> out =
            kernel.p.out.template matrix<const bf16>(0, kernel.p.m, kernel.p.n);
        const int top = epilogue.corner.row / FP8_BLOCK * FP8_BLOCK;
        epilogue.flush();
#pragma unroll 1
        for (int half = 0; half < HALVES; half++) {
            const int left = epilogue.corner.column + FP8_BLOCK * half;
            if (top < out.rows && left < out.columns) {
                quantize_tile(next, out, top, left,
                              reinterpret_cast<u32*>(shared_memory + Kernel::SPARE));
            }
        }
    }
};

#define HOPPER_MATMUL_FP8(WIDTH)                                                                   \
    KERNEL(3 * WARPGROUP, 1)                                                                       \
    hopper_matmul_fp8_##WIDTH(const __grid_constant__ Maps maps, const Gemm p,                     \
                              const Schedule schedule, const Fp8Gemm fp8,                          \
                              const __grid_constant__ Quantizer next) {                            \
        Fp8MainLoop<WIDTH>::Kernel{maps, p, schedule}.run({fp8, next});                            \
    }
HOPPER_MATMUL_FP8(128)
HOPPER_MATMUL_FP8(256)
