// The matmul on Hopper. In FP16 and BF16 it sums each element in the same order as matmul.cuh.
// hopper_matmul_fp8.cu brings a main loop of its own.
//
// The kernel is persistent: one block stays on each multiprocessor, and takes one tile of 128 ×
// WIDTH after another. Its warps are specialized. One producer thread keeps a ring of stages full
// with TMA, and runs ahead into the next tile. Two consumer warpgroups multiply with `wgmma`, and
// then run hopper_epilogue.cuh:
//
// - At a WIDTH of 256 or 192 they cooperate on each tile, with 64 rows each. This loads the fewest
//   bytes for each multiply-add.
// - At a WIDTH of 128 or 64 they alternate between whole tiles (ping-pong), so that the epilogue of
// one
//   overlaps the main loop of the other.
//
// In a cluster, two blocks take tiles that lie one above the other. These tiles need the same
// panels of `b`, so each block loads half of a panel, and TMA multicasts it to both.
//
// Shared memory holds, in this order:
//
//     STAGES stages of [a: 128 rows][b: WIDTH rows], each 128 bytes deep
//     the epilogue's buffers, for each of the 8 consumer warps
//     the mbarriers
#pragma once

#include "hopper_epilogue.cuh"

// The settings of one launch. It mirrors `Schedule` in src/ops/matmul/.
struct Schedule {
    u32 tiles;   // The number of tiles. The two tiles of a cluster count as one.
    u32 cluster; // The number of blocks in a cluster, 1 or 2.
    // With operands seen as [outer, depth], a column-major `a` and a row-major `b` are transposed.
    u32 a_transposed, b_transposed;
    u32 stores_by_tma;
    u32 overlaps; // This is nonzero under programmatic dependent launch.
};

// T is the type of a 16-bit result. `MainLoop` multiplies the operands in the ring. The problem is
// a `Gemm`, or the `Convolution` of hopper_conv.cuh.
template <class T, int WIDTH, class MainLoop, class Problem = Gemm> struct HopperMatmul {
    static constexpr int HEIGHT = 128;
    static constexpr int DEPTH = MainLoop::DEPTH;
    static constexpr int CONSUMER_WARPS = 8;
    static constexpr bool PINGPONG = MainLoop::PINGPONG;
    // A warpgroup's part of a tile is this many strips of 64 rows, which is the height of a
    // `wgmma`.
    static constexpr int STRIPS = PINGPONG ? 2 : 1;
    static constexpr int STAGES = WIDTH == 64 ? 6 : WIDTH == 128 ? 5 : 4;
    static constexpr int BUFFERS = WIDTH == 256 ? 2 : 4;

    using Accumulators = Accumulator<16, WIDTH>[STRIPS];
    using Epilogue = HopperEpilogue<T, STRIPS, WIDTH, BUFFERS, Problem>;

    static constexpr int A_BYTES = HEIGHT * 128;
    static constexpr int STAGE_BYTES = A_BYTES + WIDTH * 128;
    static constexpr int RING_BYTES = STAGES * STAGE_BYTES;
    static constexpr int BARRIERS = RING_BYTES + CONSUMER_WARPS * Epilogue::BYTES;
    static constexpr int SPARE = BARRIERS + 8 * (2 * STAGES + 2 + CONSUMER_WARPS * BUFFERS);
    // The launch in src/ops/matmul/ asks for this much shared memory.
    static_assert(SPARE <= 226 * 1024);

    const Maps& maps;
    const Problem& p;
    const Schedule& schedule;
    const u32 base = shared_address(shared_memory);
    const bool is_paired = schedule.cluster == 2;
    const u32 rank = is_paired ? blockIdx.x % 2 : 0;

    // `full` signals that TMA has filled a stage, and `empty` that the consumers have released it.
    // `turn` lets a ping-pong warpgroup start its main loop, and `loaded` signals that TMA has
    // filled one of the epilogue's buffers.
    DEVICE Mbarrier full(u32 stage) const { return {base + BARRIERS + 8 * stage}; }
    DEVICE Mbarrier empty(u32 stage) const { return full(STAGES + stage); }
    DEVICE Mbarrier turn(u32 group) const { return full(2 * STAGES + group); }
    DEVICE Mbarrier loaded(u32 buffer) const { return full(2 * STAGES + 2 + buffer); }

    // Returns the offset of a stage. In a cluster, the upper bits of an address hold the block's
    // rank. They are removed here, because a `wgmma` descriptor must not contain them.
    DEVICE u32 operands(u32 stage) const { return base % (256 * 1024) + stage * STAGE_BYTES; }

    // Returns the number of the tile that this block takes in a round.
    DEVICE u32 tile(u32 round) const { return (blockIdx.x + round * gridDim.x) >> is_paired; }

    DEVICE TileCoord coord_of(u32 round) const {
        TileCoord coord = TileCoord::of(tile(round), HEIGHT * schedule.cluster, WIDTH, p);
        coord.row += rank * HEIGHT;
        return coord;
    }

    DEVICE void run(const MainLoop& loop) const {
        if (threadIdx.x == 0) {
#pragma unroll
            for (int stage = 0; stage < STAGES; stage++) {
                full(stage).init(1);
                // Both blocks write each stage, so the warps of both must have finished with it.
                empty(stage).init(CONSUMER_WARPS / STRIPS * schedule.cluster);
            }
            turn(0).init(4);
            turn(1).init(4);
#pragma unroll
            for (int buffer = 0; buffer < CONSUMER_WARPS * BUFFERS; buffer++) {
                loaded(buffer).init(1);
            }
            fence_proxy_async();
            if (is_paired) {
                fence_barrier_init();
            }
        }
        is_paired ? cluster_sync() : __syncthreads();
        if (schedule.overlaps) {
            grid_dependency_sync();
        }
        // The shuffle proves to the compiler that all lanes agree, so the branch does not diverge.
        const u32 warp = __shfl_sync(ALL_LANES, warp_index(), 0);
        if (warp >= CONSUMER_WARPS) {
            setmaxnreg_dec<40>();
            if (threadIdx.x == CONSUMER_WARPS * WARP) {
                produce();
            }
        } else {
            setmaxnreg_inc<232>();
            consume(loop, warp);
        }
        // A block must not exit while the other may still arrive at its barriers.
        if (is_paired) {
            cluster_sync();
        }
    }

    // Starts the copy of a panel of OUTER × DEPTH, whose corner is at (outer, k). With `multicast`,
    // this block loads only its half of each slab's rows, and the other block loads the rest.
    template <int OUTER>
    static DEVICE void load(const TensorMap& map, u32 to, int outer, int k, u32 matrix,
                            bool transposed, bool multicast, u32 rank, Mbarrier done) {
        const int skipped = multicast ? rank * (transposed ? DEPTH : OUTER) / 2 : 0;
        to += skipped * 128;
        if (transposed) {
#pragma unroll
            for (int right = 0; right < OUTER; right += 64) {
                tma_load(map, to + right * 128, k + skipped, outer + right, {matrix, 0}, done,
                         multicast);
            }
        } else {
            tma_load(map, to, outer + skipped, k, {matrix, 0}, done, multicast);
        }
    }

    // The producer's loop, which refills each stage as soon as the consumers have released it.
    DEVICE void produce() const {
        PipelineState<STAGES> state;
#pragma unroll 1
        for (u32 round = 0; tile(round) < schedule.tiles; round++) {
            const TileCoord coord = coord_of(round);
            // An operand that is broadcast over the batch has only one matrix in its tensor map.
            const u32 a_batch = p.a.batch_stride ? coord.operand_batch : 0;
            const u32 b_batch = p.b.batch_stride ? coord.operand_batch : 0;
#pragma unroll 1
            for (int k = coord.first_k; k < coord.first_k + coord.depth;
                 k += DEPTH, state.advance()) {
                const Mbarrier done = full(state.stage);
                const u32 stage = base + state.stage * STAGE_BYTES;
                empty(state.stage).wait(state.parity ^ 1);
                done.arrive_expect_tx(STAGE_BYTES);
                if constexpr (SAME<Problem, Gemm>) {
                    load<HEIGHT>(maps.a, stage, coord.row, k, a_batch, schedule.a_transposed, false,
                                 0, done);
                } else {
                    load_windows(p, maps.a, stage, coord, k, schedule.a_transposed, done);
                }
                load<WIDTH>(maps.b, stage + A_BYTES, coord.column, k, b_batch,
                            schedule.b_transposed, is_paired, rank, done);
            }
        }
    }

    // Tells the producer of each block in the cluster that this warp has finished with a stage.
    DEVICE void release(u32 stage) const {
        if (lane_index() < schedule.cluster) {
            is_paired ? arrive_remote(empty(stage), lane_index()) : empty(stage).arrive();
        }
    }

    // A consumer warp's loop, which multiplies each of its tiles and runs the epilogue on it.
    DEVICE void consume(const MainLoop& loop, u32 warp) const {
        const u32 group = warp / 4;
        Epilogue epilogue = {p, maps, schedule.stores_by_tma != 0,
                             shared_memory + RING_BYTES + warp * Epilogue::BYTES,
                             loaded(warp * BUFFERS).address};
        PipelineState<STAGES> state;
        Accumulators acc;
#pragma unroll 1
        for (u32 round = 0; tile(round) < schedule.tiles; round++) {
            TileCoord coord = coord_of(round);
            const u32 steps = (u32(coord.depth) + DEPTH - 1) / DEPTH;
            if (PINGPONG && round % 2 != group) {
                state.skip(steps);
                continue;
            }
            coord.row += (PINGPONG ? warp % 4 : warp) * 16;
            epilogue.prepare(coord, MainLoop::BIAS_FIRST);
            // A parity tells only two consecutive passes around the ring apart, so a warpgroup must
            // not wait on the ring until it is its turn.
            if constexpr (PINGPONG) {
                turn(group).wait((round / 2 ^ group ^ 1) % 2);
            }
            loop.multiply(*this, acc, state, coord, steps, group);
            if constexpr (!MainLoop::BIAS_FIRST) {
                epilogue.load_bias();
            }
            epilogue.run(acc);
            loop.finish(*this, epilogue);
        }
        epilogue.drain();
    }
};

// The main loop for FP16 and BF16.
template <class T, int WIDTH, class Problem = Gemm> struct MainLoop16 {
    using Kernel = HopperMatmul<T, WIDTH, MainLoop16, Problem>;
    static constexpr int DEPTH = 64;
    static constexpr bool PINGPONG = WIDTH <= 128;
    static constexpr bool BIAS_FIRST = true;

    template <bool TRANSPOSED, int OUTER>
    using Panel = SlabTile<TRANSPOSED ? DEPTH : OUTER, TRANSPOSED ? OUTER : DEPTH>;

    // Accumulates a warpgroup's part of one tile, over the next `steps` stages of the ring.
    template <class Accumulators, class State>
    DEVICE void multiply(const Kernel& kernel, Accumulators& acc, State& state, TileCoord,
                         u32 steps, u32 group) const {
        if constexpr (!SAME<Problem, Gemm>) {
            // In a convolution, either both operands are transposed or neither is.
            kernel.schedule.a_transposed ? sum<true, true>(kernel, acc, state, steps, group)
                                         : sum<false, false>(kernel, acc, state, steps, group);
        } else if (kernel.schedule.a_transposed) {
            kernel.schedule.b_transposed ? sum<true, true>(kernel, acc, state, steps, group)
                                         : sum<true, false>(kernel, acc, state, steps, group);
        } else {
            kernel.schedule.b_transposed ? sum<false, true>(kernel, acc, state, steps, group)
                                         : sum<false, false>(kernel, acc, state, steps, group);
        }
    }

    // Nothing follows the epilogue.
    template <class Epilogue> DEVICE void finish(const Kernel&, const Epilogue&) const {}

    template <bool A_TRANSPOSED, bool B_TRANSPOSED, class Accumulators, class State>
    static DEVICE void sum(const Kernel& kernel, Accumulators& acc, State& state, u32 steps,
                           u32 group) {
        const u32 top = PINGPONG ? 0 : 64 * group;
        u32 previous_stage = 0;
#pragma unroll 1
        for (u32 step = 0; step < steps; step++, state.advance()) {
            const Panel<A_TRANSPOSED, Kernel::HEIGHT> a = {kernel.operands(state.stage)};
            const Panel<B_TRANSPOSED, WIDTH> b = {a.address + a.BYTES};
            kernel.full(state.stage).wait(state.parity);
            wgmma_fence();
#pragma unroll
            for (int depth = 0; depth < DEPTH; depth += 16) {
#pragma unroll
                for (int i = 0; i < Kernel::STRIPS; i++) {
                    wgmma<T, A_TRANSPOSED, B_TRANSPOSED>(
                        acc[i].at[0], acc[i].at[1],
                        a.template operand<A_TRANSPOSED>(top + 64 * i, depth),
                        b.template operand<B_TRANSPOSED>(0, depth), step > 0 || depth > 0);
                }
            }
            wgmma_commit();
            // One group of `wgmma` stays in flight, so that the tensor cores are never idle.
            wgmma_wait<1>();
            if (step > 0) {
                kernel.release(previous_stage);
            }
            previous_stage = state.stage;
        }
        if (PINGPONG && lane_index() == 0) {
            kernel.turn(group ^ 1).arrive();
        }
        wgmma_wait<0>();
#pragma unroll
        for (auto& strip : acc) {
            fence_registers(strip);
        }
        kernel.release(previous_stage);
    }
};

#define HOPPER_MATMUL(TYPE, WIDTH)                                                                 \
    KERNEL(3 * WARPGROUP, 1)                                                                       \
    hopper_matmul_##TYPE##_##WIDTH(const __grid_constant__ Maps maps, const Gemm p,                \
                                   const Schedule schedule) {                                      \
        MainLoop16<TYPE, WIDTH>::Kernel{maps, p, schedule}.run({});                                \
    }
