// out = a·b + bias, for a batch of matrices of any size. Shared by every matmul kernel.
//
// A block computes one square tile of one result. It walks along k, and keeps a ring of stages in
// shared memory, each with a panel of `a` and then a panel of `b`:
//
//     global memory --cp.async--> 2 to 4 panels of DEPTH --> two steps in registers --> sums
//
// Each arrow runs ahead of the next, so that arithmetic never waits for memory. A `Core` supplies
// the layouts and the arithmetic. Every sum is taken by one warp, in the order of k.
#pragma once

#include "epilogue.cuh"

// What is left of a block's share of an operand. Seen as [outer, depth], a column-major `a` and a
// row-major `b` are TRANSPOSED in memory.
template <class T, bool TRANSPOSED> struct Operand {
    Matrix<const T> stored;

    DEVICE Operand(const Batch& batch, Place place, int first, int outer) {
        const int end = place.first_k + place.depth;
        stored = TRANSPOSED
                     ? batch.matrix<const T>(place.factors, end, outer).from(place.first_k, first)
                     : batch.matrix<const T>(place.factors, outer, end).from(first, place.first_k);
    }

    DEVICE int depth() const { return TRANSPOSED ? stored.rows : stored.columns; }
    DEVICE void skip(int depth) {
        stored = TRANSPOSED ? stored.from(depth, 0) : stored.from(0, depth);
    }
};

template <class Core, bool A_TRANSPOSED, bool B_TRANSPOSED> DEVICE void matmul(const Product& p) {
    constexpr int STEPS = Core::STEPS, PANEL = Core::PANEL_BYTES;
    static_assert(STEPS % 2 == 0);
    const u32 stages = Core::stages(p);
    const Place place = Place::of(blockIdx.x, Core::SIZE, Core::SIZE, p);
    Operand<typename Core::T, A_TRANSPOSED> a(p.a, place, place.row, p.m);
    Operand<typename Core::T, B_TRANSPOSED> b(p.b, place, place.column, p.n);

    u32 filling = 0, reading = 0; // Byte offsets of stages.
    const auto next = [&](u32 stage) {
        return stage == (stages - 1) * 2 * PANEL ? 0 : stage + 2 * PANEL;
    };
    // Waits for the oldest stage that is in flight.
    const auto await_stage = [&] {
        stages == 4 ? await_copies<2>() : stages == 2 ? await_copies<0>() : await_copies<1>();
    };
    const auto fetch = [&] {
        if (a.depth() > 0) {
            Core::load(shared_memory + filling, a);
            Core::load(shared_memory + filling + PANEL, b);
        }
        // Even an empty group, so that a constant number of them is always in flight.
        commit_copies();
        a.skip(Core::DEPTH);
        b.skip(Core::DEPTH);
        filling = next(filling);
    };
    const auto read = [&](int step) {
        u8* stage = shared_memory + reading;
        return Core::template read<A_TRANSPOSED, B_TRANSPOSED>(stage, stage + PANEL, step);
    };

#pragma unroll 1
    for (int stage = 0; stage < stages - 1; stage++) {
        fetch();
    }
    await_stage();

    Core core;
    typename Core::Step steps[2];
    steps[0] = read(0);
#pragma unroll 1
    for (int left = place.depth; left > 0; left -= Core::DEPTH) {
        // Into the stage that every warp had read by the last barrier.
        fetch();
#pragma unroll
        for (int step = 0; step < STEPS - 1; step++) {
            steps[(step + 1) % 2] = read(step + 1);
            core.add(steps[step % 2]);
        }
        // The barrier comes a step early, so that the last step hides the next stage's first read.
        await_stage();
        reading = next(reading);
        if (left > Core::DEPTH) {
            steps[0] = read(0);
        }
        core.add(steps[1]);
    }
    // Nothing has touched shared memory since the last barrier, so the core may reuse it.
    core.finish(p, place);
}

#define MATMUL_KERNEL(NAME, A, B, ...)                                                             \
    KERNEL(__VA_ARGS__::THREADS, __VA_ARGS__::BLOCKS) NAME(const Product p) {                      \
        matmul<__VA_ARGS__, A, B>(p);                                                              \
    }
// Defines NAME_rr, NAME_rc, NAME_cr and NAME_cc, for row- or column-major `a` and `b`.
#define MATMUL_KERNELS(NAME, ...)                                                                  \
    MATMUL_KERNEL(NAME##_rr, false, true, __VA_ARGS__)                                             \
    MATMUL_KERNEL(NAME##_rc, false, false, __VA_ARGS__)                                            \
    MATMUL_KERNEL(NAME##_cr, true, true, __VA_ARGS__)                                              \
    MATMUL_KERNEL(NAME##_cc, true, false, __VA_ARGS__)
