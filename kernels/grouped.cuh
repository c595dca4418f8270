// The grouped matmul, in which each group of consecutive rows has a weight matrix of its own. The
// experts of a mixture run as one launch of it. The main loop and the tiles are matmul.cuh's.
//
// Only the device knows where the groups end, so the grid cannot depend on that:
//
// - In the forward pass and the input's gradient, the groups divide m. Group g starts at row
//   `start` and gets the rows of tiles from number start / SIZE + g on, which are enough for it. So
//   a grid of m / SIZE + groups rows of tiles serves any groups. A block finds its group by
//   bisection, and leaves at once if its tile is past that group's end.
// - In the weight's gradient, the groups divide k, and each has a matrix of its own in `out`.
#pragma once

#include "matmul.cuh"

// This struct mirrors `GroupedArguments` in src/ops/matmul/.
struct GroupedGemm : Gemm {
    const i64* ends; // Each group's last row plus 1.
    u64 groups;

    DEVICE i32 start(u32 group) const { return group == 0 ? 0 : i32(ends[group - 1]); }
};

// One block's part of the problem. The epilogue can only store or add.
struct GroupedTile : Gemm {
    TileCoord coord;

    DEVICE EpilogueKind epilogue_kind() const {
        return epilogue == EpilogueKind::ADD ? EpilogueKind::ADD : EpilogueKind::STORE;
    }
};

DEVICE TileCoord own_tile(const GroupedTile& p, u32) { return p.coord; }
DEVICE bool has_depth(const GroupedTile& p) { return p.coord.depth > 0; }

// Multiplies each group of the rows of `a` by its own matrix of `b`. Consecutive blocks go along a
// row of tiles, so the blocks that run together share a few groups' weights in L2.
template <class Core, bool B_TRANSPOSED> DEVICE void grouped_rows(GroupedGemm p) {
    constexpr u32 SIZE = Core::SIZE;
    const u32 across = (u32(p.n) + SIZE - 1) / SIZE;
    const u32 tile_row = blockIdx.x / across;
    const auto first_tile_row = [&](u32 group) { return p.start(group) / SIZE + group; };
    u32 group = 0;
    for (u32 past = p.groups; past - group > 1;) {
        const u32 middle = (group + past) / 2;
        if (first_tile_row(middle) <= tile_row) {
            group = middle;
        } else {
            past = middle;
        }
    }
    const i32 row = p.start(group) + (tile_row - first_tile_row(group)) * SIZE;
    p.m = p.ends[group];
    if (row < p.m) {
        const i32 column = blockIdx.x % across * SIZE;
        matmul<Core, false, B_TRANSPOSED>(GroupedTile{p, {0, row, column, group, 0, p.k}});
    }
}

// Multiplies the transposed rows of each group in `a` by the same rows of `b`.
template <class Core> DEVICE void grouped_depth(const GroupedGemm& p) {
    TileCoord coord = own_tile(p, Core::SIZE);
    coord.first_k = p.start(coord.batch);
    coord.depth = i32(p.ends[coord.batch]) - coord.first_k;
    matmul<Core, true, true>(GroupedTile{p, coord});
}

#define GROUPED_KERNEL(NAME, CALL, CORE)                                                           \
    KERNEL(CORE::THREADS, CORE::BLOCKS) NAME(const GroupedGemm p) { CALL(p); }
// Defines the forward pass, the input's gradient and the weight's gradient. Their letters are those
// of MATMUL_KERNELS.
#define GROUPED_KERNELS(NAME, CORE)                                                                \
    GROUPED_KERNEL(NAME##_rc, (grouped_rows<CORE, false>), CORE)                                   \
    GROUPED_KERNEL(NAME##_rr, (grouped_rows<CORE, true>), CORE)                                    \
    GROUPED_KERNEL(NAME##_cr, grouped_depth<CORE>, CORE)
