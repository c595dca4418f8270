// The main loop of the portable matmul kernels, which compute out = a·b + bias for a batch of
// matrices of any size.
//
// A block computes one square tile of one result, and loops over k. A panel is the part of an
// operand that one iteration needs: the tile's rows of `a`, or its columns of `b`, for DEPTH values
// of k. Shared memory is a ring of 2 to 4 pipeline stages, each with a panel of `a` and then one of
// `b`:
//
//     global memory --cp.async--> stages in shared memory --> two steps in registers -->
//     accumulators
//
// Each transfer runs ahead of the next one, so that the arithmetic does not wait for memory. A
// `Core` (matmul_mma.cuh, matmul_fma.cuh or ada_matmul_fp8.cu) supplies the layouts and the
// arithmetic, and divides a panel into STEPS steps. One warp accumulates each element of the
// result, in the order of k.
#pragma once

#include "epilogue.cuh"

// The part of an operand that a block has yet to load. With operands seen as [outer, depth], a
// column-major `a` and a row-major `b` are TRANSPOSED in memory.
template <class T, bool TRANSPOSED> struct Operand {
    Matrix<const T> stored;

    DEVICE Operand(const Batch& batch, TileCoord coord, int first, int outer) {
        const int end = coord.first_k + coord.depth;
        stored =
            TRANSPOSED
                ? batch.matrix<const T>(coord.operand_batch, end, outer).from(coord.first_k, first)
                : batch.matrix<const T>(coord.operand_batch, outer, end).from(first, coord.first_k);
    }

    DEVICE int depth() const { return TRANSPOSED ? stored.rows : stored.columns; }
    template <class Core> DEVICE void load(u8* panel) const { Core::load(panel, *this); }
    DEVICE void skip(int depth) {
        stored = TRANSPOSED ? stored.from(depth, 0) : stored.from(0, depth);
    }
};

// Returns the block's part of `a`. conv_gather.cuh has the same function for a convolution.
template <class T, bool TRANSPOSED>
DEVICE Operand<T, TRANSPOSED> left_operand(const Gemm& p, TileCoord coord) {
    return {p.a, coord, coord.row, p.m};
}

// These return the block's tile, and whether that has anything to sum. grouped.cuh has the same
// functions for a `GroupedTile`.
DEVICE TileCoord own_tile(const Gemm& p, u32 size) {
    return TileCoord::of(blockIdx.x, size, size, p);
}
DEVICE bool has_depth(const Gemm&) { return true; }

// The problem is a `Gemm`, a `Convolution` or a `GroupedTile`. Any further arguments go to the
// core.
template <class Core, bool A_TRANSPOSED, bool B_TRANSPOSED, class Problem, class... More>
DEVICE void matmul(const Problem& p, const More&... more) {
    // An FP8 core scales the sums of each panel.
    constexpr bool SCALES = sizeof(typename Core::T) == 1;
    constexpr int STEPS = Core::STEPS;
    constexpr int PANEL = Core::PANEL_BYTES;
    static_assert(STEPS % 2 == 0);
    const u32 stages = Core::stages(p);
    const TileCoord coord = own_tile(p, Core::SIZE);
    auto a = left_operand<typename Core::T, A_TRANSPOSED>(p, coord);
    Operand<typename Core::T, B_TRANSPOSED> b(p.b, coord, coord.column, p.n);

    // These are the byte offsets of the stage to fill next, and of the stage being read.
    u32 filling = 0;
    u32 reading = 0;
    const auto next = [&](u32 stage) {
        return stage == (stages - 1) * 2 * PANEL ? 0 : stage + 2 * PANEL;
    };
    // Waits for the oldest stage that is in flight.
    const auto await_stage = [&] {
        stages == 4   ? cp_async_wait_and_sync<2>()
        : stages == 2 ? cp_async_wait_and_sync<0>()
                      : cp_async_wait_and_sync<1>();
    };
    const auto fetch = [&] {
        if (a.depth() > 0) {
            a.template load<Core>(shared_memory + filling);
            b.template load<Core>(shared_memory + filling + PANEL);
        }
        // An empty group is committed too, so that the number of groups in flight is constant.
        cp_async_commit();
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

    Core core{more...};
    typename Core::Step steps[2];
    if (has_depth(p)) {
        steps[0] = read(0);
    }
#pragma unroll 1
    for (int left = coord.depth; left > 0; left -= Core::DEPTH) {
        // This refills the stage that every warp had finished reading by the last barrier.
        fetch();
        if constexpr (SCALES) {
            core.start_panel(coord, coord.first_k + coord.depth - left);
        }
#pragma unroll
        for (int step = 0; step < STEPS - 1; step++) {
            steps[(step + 1) % 2] = read(step + 1);
            core.add(steps[step % 2]);
        }
        // The barrier comes one step early, so that the arithmetic of the last step hides the
        // latency of the first read from the next stage.
        await_stage();
        reading = next(reading);
        if (left > Core::DEPTH) {
            steps[0] = read(0);
        }
        core.add(steps[1]);
        if constexpr (SCALES) {
            core.end_panel();
        }
    }
    // Nothing has touched shared memory since the last barrier, so the epilogue may reuse it.
    core.run_epilogue(p, coord);
}

#define MATMUL_KERNEL(NAME, A, B, ...)                                                             \
    KERNEL(__VA_ARGS__::THREADS, __VA_ARGS__::BLOCKS) NAME(const Gemm p) {                         \
        matmul<__VA_ARGS__, A, B>(p);                                                              \
    }
// Defines NAME_rr, NAME_rc, NAME_cr and NAME_cc. The two letters say whether `a` and `b` are
// row-major or column-major.
#define MATMUL_KERNELS(NAME, ...)                                                                  \
    MATMUL_KERNEL(NAME##_rr, false, true, __VA_ARGS__)                                             \
    MATMUL_KERNEL(NAME##_rc, false, false, __VA_ARGS__)                                            \
    MATMUL_KERNEL(NAME##_cr, true, true, __VA_ARGS__)                                              \
    MATMUL_KERNEL(NAME##_cc, true, false, __VA_ARGS__)
