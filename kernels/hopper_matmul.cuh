// Matmul on Hopper, for f16 and bf16. It takes each sum in the order that matmul.cuh does.
//
// One block stays on each multiprocessor, and takes tiles of 128 × WIDTH in turn. One thread, the
// producer, keeps a ring of stages full through the copy engine, also across tiles. Two warpgroups
// multiply, and then run hopper_epilogue.cuh:
//
// - At WIDTH 256 or 192 they share a tile, 64 rows each, which reads the least for each product.
// - At WIDTH 128 they take turns at whole tiles, so that one's epilogue runs beside the other's
//   products.
//
// In a cluster, two blocks take tiles that lie one above the other. These have the same panels of
// `b`, so each block fetches half of a panel and the copy engine delivers it to both.
//
// Shared memory:
//
//     STAGES of [a: 128 × 64][b: WIDTH × 64]
//     the epilogue's buffers, for each of 8 warps
//     barriers
#pragma once

#include "hopper_epilogue.cuh"

// Mirrors `Schedule` in src/ops/matmul/hopper.rs.
struct Schedule {
    u32 tiles;   // A cluster's two tiles count as one.
    u32 cluster; // A cluster has 1 or 2 blocks.
    // Seen as [outer, depth], a column-major `a` and a row-major `b` are transposed in memory.
    u32 a_transposed, b_transposed;
    u32 stores_by_copy_engine;
    u32 overlaps; // The kernel may have started before the one ahead of it ended.
};

template <class T, int WIDTH> struct HopperMatmul {
    static constexpr int HEIGHT = 128, DEPTH = 64, CONSUMER_WARPS = 8;
    static constexpr bool TAKES_TURNS = WIDTH == 128;
    // A warpgroup's part of a tile is so many strips of 64 rows.
    static constexpr int STRIPS = TAKES_TURNS ? 2 : 1;
    static constexpr int STAGES = TAKES_TURNS ? 5 : 4, BUFFERS = WIDTH == 256 ? 2 : 4;

    template <bool TRANSPOSED, int OUTER>
    using Panel = SlabTile<TRANSPOSED ? DEPTH : OUTER, TRANSPOSED ? OUTER : DEPTH>;
    using Part = Sums<16, WIDTH>[STRIPS];
    using Epilogue = HopperEpilogue<T, STRIPS, WIDTH, BUFFERS>;

    static constexpr int A_BYTES = Panel<false, HEIGHT>::BYTES;
    static constexpr int STAGE_BYTES = A_BYTES + Panel<false, WIDTH>::BYTES;
    static constexpr int RING_BYTES = STAGES * STAGE_BYTES;
    static constexpr int BARRIERS = RING_BYTES + CONSUMER_WARPS * Epilogue::BYTES;
    // src/ops/matmul/hopper.rs launches it with this much.
    static_assert(BARRIERS + 8 * (2 * STAGES + 2 + CONSUMER_WARPS * BUFFERS) <= 225 * 1024);

    const Maps& maps;
    const Product& p;
    const Schedule& schedule;
    const u32 base = shared_address(shared_memory);
    const bool is_paired = schedule.cluster == 2;
    const u32 rank = is_paired ? blockIdx.x % 2 : 0;

    DEVICE Barrier full(u32 stage) const { return {base + BARRIERS + 8 * stage}; }
    DEVICE Barrier empty(u32 stage) const { return full(STAGES + stage); }
    DEVICE Barrier turn(u32 group) const { return full(2 * STAGES + group); }
    DEVICE Barrier landed(u32 buffer) const { return full(2 * STAGES + 2 + buffer); }

    // Returns the number of the tile that this block takes in a round.
    DEVICE u32 tile(u32 round) const { return (blockIdx.x + round * gridDim.x) >> is_paired; }

    DEVICE Place place_of(u32 round) const {
        Place place = Place::of(tile(round), HEIGHT * schedule.cluster, WIDTH, p);
        place.row += rank * HEIGHT;
        return place;
    }

    DEVICE void run() const {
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
                landed(buffer).init(1);
            }
            publish();
            if (is_paired) {
                publish_barriers();
            }
        }
        is_paired ? sync_cluster() : __syncthreads();
        if (schedule.overlaps) {
            await_earlier_kernels();
        }
        // The shuffle shows the compiler that lanes agree.
        const u32 warp = __shfl_sync(ALL_LANES, warp_index(), 0);
        if (warp >= CONSUMER_WARPS) {
            keep_only_registers<40>();
            if (threadIdx.x == CONSUMER_WARPS * WARP) {
                produce();
            }
        } else {
            claim_registers<232>();
            consume(warp);
        }
        // A block must not exit while the other may still arrive at its barriers.
        if (is_paired) {
            sync_cluster();
        }
    }

    // Starts the copy of a panel of OUTER × DEPTH, whose corner is at (outer, k). If it is `shared`
    // with the other block, this one fetches only its half of each slab's rows.
    template <int OUTER>
    static DEVICE void load(const TensorMap& map, u32 to, int outer, int k, u32 matrix,
                            bool transposed, bool shared, u32 rank, Barrier done) {
        const int skipped = shared ? rank * (transposed ? DEPTH : OUTER) / 2 : 0;
        to += skipped * 128;
        if (transposed) {
#pragma unroll
            for (int right = 0; right < OUTER; right += 64) {
                load_box(map, to + right * 128, k + skipped, outer + right, matrix, done, shared);
            }
        } else {
            load_box(map, to, outer + skipped, k, matrix, done, shared);
        }
    }

    DEVICE void produce() const {
        Cursor<STAGES> at;
#pragma unroll 1
        for (u32 round = 0; tile(round) < schedule.tiles; round++) {
            const Place place = place_of(round);
            // The map of an operand that the batch shares has one matrix.
            const u32 of_a = p.a.batch_stride ? place.factors : 0;
            const u32 of_b = p.b.batch_stride ? place.factors : 0;
#pragma unroll 1
            for (int k = place.first_k; k < place.first_k + place.depth; k += DEPTH, at.advance()) {
                const Barrier done = full(at.stage);
                const u32 stage = base + at.stage * STAGE_BYTES;
                empty(at.stage).wait(at.parity ^ 1);
                done.arrive_expecting(STAGE_BYTES);
                load<HEIGHT>(maps.a, stage, place.row, k, of_a, schedule.a_transposed, false, 0,
                             done);
                load<WIDTH>(maps.b, stage + A_BYTES, place.column, k, of_b, schedule.b_transposed,
                            is_paired, rank, done);
            }
        }
    }

    // Tells the producers that this warp has finished with a stage.
    DEVICE void release(u32 stage) const {
        if (lane_index() < schedule.cluster) {
            is_paired ? arrive_in_block(empty(stage), lane_index()) : empty(stage).arrive();
        }
    }

    DEVICE void consume(u32 warp) const {
        const u32 group = warp / 4;
        Epilogue epilogue = {p, maps, schedule.stores_by_copy_engine != 0,
                             shared_memory + RING_BYTES + warp * Epilogue::BYTES,
                             landed(warp * BUFFERS).address};
        Cursor<STAGES> at;
        Part sums;
#pragma unroll 1
        for (u32 round = 0; tile(round) < schedule.tiles; round++) {
            Place place = place_of(round);
            const u32 steps = (u32(place.depth) + DEPTH - 1) / DEPTH;
            if (TAKES_TURNS && round % 2 != group) {
                at.skip(steps);
                continue;
            }
            place.row += (TAKES_TURNS ? warp % 4 : warp) * 16;
            epilogue.prepare(place);
            // Parity tells only two laps apart, so a warpgroup may not look at the ring out of
            // turn.
            if constexpr (TAKES_TURNS) {
                turn(group).wait((round / 2 ^ group ^ 1) % 2);
            }
            if (schedule.a_transposed) {
                schedule.b_transposed ? multiply<true, true>(sums, at, steps, group)
                                      : multiply<true, false>(sums, at, steps, group);
            } else {
                schedule.b_transposed ? multiply<false, true>(sums, at, steps, group)
                                      : multiply<false, false>(sums, at, steps, group);
            }
            epilogue.finish(sums);
        }
        epilogue.drain();
    }

    // Sums a warpgroup's part of one tile, over the next `steps` stages of the ring.
    template <bool A_TRANSPOSED, bool B_TRANSPOSED>
    DEVICE void multiply(Part& sums, Cursor<STAGES>& at, u32 steps, u32 group) const {
        // In a cluster, the upper bits of an address hold the block's rank. A descriptor's must
        // not.
        const u32 ring = base % (256 * 1024), top = TAKES_TURNS ? 0 : 64 * group;
        u32 before = 0;
#pragma unroll 1
        for (u32 step = 0; step < steps; step++, at.advance()) {
            const Panel<A_TRANSPOSED, HEIGHT> a = {ring + at.stage * STAGE_BYTES};
            const Panel<B_TRANSPOSED, WIDTH> b = {a.address + A_BYTES};
            full(at.stage).wait(at.parity);
            begin_products();
#pragma unroll
            for (int depth = 0; depth < DEPTH; depth += 16) {
#pragma unroll
                for (int i = 0; i < STRIPS; i++) {
                    wgmma<T, A_TRANSPOSED, B_TRANSPOSED>(
                        sums[i].at[0], sums[i].at[1],
                        a.template operand<A_TRANSPOSED>(top + 64 * i, depth),
                        b.template operand<B_TRANSPOSED>(0, depth), step > 0 || depth > 0);
                }
            }
            commit_products();
            // One group stays in flight, so that the tensor cores never run dry.
            await_products<1>();
            if (step > 0) {
                release(before);
            }
            before = at.stage;
        }
        if (TAKES_TURNS && lane_index() == 0) {
            turn(group ^ 1).arrive();
        }
        await_products<0>();
#pragma unroll
        for (auto& strip : sums) {
            pin(strip);
        }
        release(before);
    }
};

#define HOPPER_MATMUL(TYPE, WIDTH)                                                                 \
    KERNEL(3 * WARPGROUP, 1)                                                                       \
    hopper_matmul_##TYPE##_##WIDTH(const __grid_constant__ Maps maps, const Product p,             \
                                   const Schedule schedule) {                                      \
        HopperMatmul<TYPE, WIDTH>{maps, p, schedule}.run();                                        \
    }
