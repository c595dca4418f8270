// Matmul on Hopper, for f16 and bf16. It takes each sum in the order that matmul.cuh does.
//
// One block stays on each multiprocessor, and takes every gridDim.x-th tile. One thread, the
// producer, keeps a ring of stages full through the copy engine, also across tiles. Two warpgroups
// multiply:
//
// - At WIDTH 256 they share a tile of 128 × 256, 64 rows each, which reads the least for each
//   product.
// - At WIDTH 128 they take turns at tiles of 128 × 128, so that one's epilogue runs beside the
//   other's products.
//
// Shared memory:
//
//     stages of [a: 128 × 64][b: WIDTH × 64], 192 KiB
//     f32 staged[8 warps][8][128 + 8]
//     barriers
#pragma once

#include "epilogue.cuh"
#include "hopper.cuh"

template <class T, int WIDTH, bool A_TRANSPOSED, bool B_TRANSPOSED> struct HopperMatmul {
    static constexpr int HEIGHT = 128, DEPTH = 64, BOX = 64;
    static constexpr bool TAKES_TURNS = WIDTH == 128;
    // A warpgroup's part of a tile is so many strips of 64 rows.
    static constexpr int STRIPS = TAKES_TURNS ? 2 : 1;

    template <bool TRANSPOSED, int OUTER>
    using Panel = SlabTile<TRANSPOSED ? DEPTH : OUTER, TRANSPOSED ? OUTER : DEPTH>;
    using A = Panel<A_TRANSPOSED, HEIGHT>;
    using B = Panel<B_TRANSPOSED, WIDTH>;
    using Staged = f32[8][128 + 8];
    using Part = Sums<16, WIDTH>[STRIPS];

    static constexpr int STAGE_BYTES = A::BYTES + B::BYTES, RING_BYTES = 192 * 1024;
    static constexpr int STAGES = RING_BYTES / STAGE_BYTES,
                         BARRIERS = RING_BYTES + 8 * sizeof(Staged);
    // As src/ops/matmul/hopper.rs launches it.
    static_assert(BARRIERS + 8 * (2 * STAGES + 2) <= 227 * 1024);

    const Product& p;
    const u32 base = shared_address(shared_memory);
    const u32 steps = (u32(p.k) + DEPTH - 1) / DEPTH;

    DEVICE A a(u32 stage) const { return {base + stage * STAGE_BYTES}; }
    DEVICE B b(u32 stage) const { return {base + stage * STAGE_BYTES + A::BYTES}; }
    DEVICE Barrier full(u32 stage) const { return {base + BARRIERS + 8 * stage}; }
    DEVICE Barrier empty(u32 stage) const { return full(STAGES + stage); }
    DEVICE Barrier turn(u32 group) const { return full(2 * STAGES + group); }

    DEVICE void run(const TensorMap& of_a, const TensorMap& of_b, u32 tiles) const {
        if (threadIdx.x == 0) {
#pragma unroll
            for (int stage = 0; stage < STAGES; stage++) {
                full(stage).init(1);
                empty(stage).init(TAKES_TURNS ? 4 : 8);
            }
            turn(0).init(4), turn(1).init(4);
            publish();
        }
        __syncthreads();
        // The shuffle shows the compiler that lanes agree.
        const u32 warp = __shfl_sync(ALL_LANES, warp_index(), 0);
        if (warp >= 8) {
            keep_only_registers<40>();
            if (threadIdx.x == 2 * WARPGROUP) {
                produce(of_a, of_b, tiles);
            }
        } else {
            claim_registers<232>();
            consume(warp, tiles);
        }
    }

    DEVICE void produce(const TensorMap& of_a, const TensorMap& of_b, u32 tiles) const {
        Cursor<STAGES> at;
#pragma unroll 1
        for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const Place place = Place::of<HEIGHT, WIDTH>(tile, p);
            // The map of an operand that the batch shares has one matrix.
            const uint2 in_a = {p.a.batch_stride ? place.batch : 0, 0};
            const uint2 in_b = {p.b.batch_stride ? place.batch : 0, 0};
#pragma unroll 1
            for (u32 step = 0; step < steps; step++, at.advance()) {
                const int k = step * DEPTH;
                const Barrier done = full(at.stage);
                empty(at.stage).wait(at.parity ^ 1);
                done.arrive_expecting(STAGE_BYTES);
                a(at.stage).template load<BOX>(of_a, A_TRANSPOSED ? k : place.row,
                                               A_TRANSPOSED ? place.row : k, in_a, done);
                b(at.stage).template load<BOX>(of_b, B_TRANSPOSED ? k : place.column,
                                               B_TRANSPOSED ? place.column : k, in_b, done);
            }
        }
    }

    static DEVICE void signal(Barrier barrier) {
        if (lane_index() == 0) {
            barrier.arrive();
        }
    }

    DEVICE void consume(u32 warp, u32 tiles) const {
        const u32 group = warp / 4, waits = TAKES_TURNS ? group : 0,
                  top = TAKES_TURNS ? 0 : 64 * group;
        Cursor<STAGES> at;
        at.skip(waits * steps);
        u32 parity = group ^ 1;
        Part sums;
#pragma unroll 1
        for (u32 tile = blockIdx.x + waits * gridDim.x; tile < tiles; tile += STRIPS * gridDim.x) {
            // Parity tells only two laps apart, so a warpgroup may not look at the ring out of
            // turn.
            if constexpr (TAKES_TURNS) {
                turn(group).wait(parity);
                parity ^= 1;
            }
            u32 before = 0;
#pragma unroll 1
            for (u32 step = 0; step < steps; step++, at.advance()) {
                full(at.stage).wait(at.parity);
                multiply(sums, at.stage, top, step > 0);
                // One group stays in flight, so that the tensor cores never run dry.
                await_products<1>();
                if (step > 0) {
                    signal(empty(before));
                }
                before = at.stage;
            }
            if constexpr (TAKES_TURNS) {
                signal(turn(group ^ 1));
                at.skip(steps);
            }
            await_products<0>();
#pragma unroll
            for (auto& strip : sums) {
                pin(strip);
            }
            signal(empty(before));
            Place place = Place::of<HEIGHT, WIDTH>(tile, p);
            place.row += top + warp % 4 * 16;
            finish(sums, place, reinterpret_cast<Staged*>(shared_memory + RING_BYTES)[warp]);
        }
    }

    DEVICE void multiply(Part& sums, u32 stage, int top, bool adds) const {
        begin_products();
#pragma unroll
        for (int depth = 0; depth < DEPTH; depth += 16) {
#pragma unroll
            for (int i = 0; i < STRIPS; i++) {
                wgmma<T, A_TRANSPOSED, B_TRANSPOSED>(
                    sums[i].at[0], sums[i].at[1],
                    a(stage).template operand<A_TRANSPOSED>(top + 64 * i, depth),
                    b(stage).template operand<B_TRANSPOSED>(0, depth), adds || depth > 0);
            }
        }
        commit_products();
    }

    // Each warp passes its own sums through shared memory, 8 × 128 at a time, so no other is waited
    // for.
    DEVICE void finish(const Part& sums, Place corner, Staged& staged) const {
#pragma unroll 1
        for (int piece = 0; piece < 4; piece++) {
            const Place place = {corner.batch,
                                 corner.row + piece % 2 * 8 + (TAKES_TURNS ? piece / 2 * 64 : 0),
                                 corner.column + (TAKES_TURNS ? 0 : piece / 2 * 128)};
            if (place.row >= p.m || place.column >= p.n) {
                continue;
            }
            // Registers cannot be indexed at run time.
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const f32* row =
                    TAKES_TURNS ? sums[i / 2 % STRIPS].at[i % 2] : sums[0].at[i % 2] + i / 2 * 32;
                if (i == piece) {
#pragma unroll
                    for (int c = 0; c < 32; c += 2) {
                        f32& to = staged[sums[0].row(0)][sums[0].column(c)];
                        reinterpret_cast<float2&>(to) = make_float2(row[c], row[c + 1]);
                    }
                }
            }
            __syncwarp();
            ::finish<T, WARP, 8, 128, 128 + 8>(p, place, staged[0]);
            __syncwarp();
        }
    }
};

#define HOPPER_MATMUL(NAME, A, B, ...)                                                             \
    KERNEL(3 * WARPGROUP, 1)                                                                       \
    NAME(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,                 \
         const Product p, u32 tiles) {                                                             \
        HopperMatmul<__VA_ARGS__, A, B>{p}.run(a, b, tiles);                                       \
    }
