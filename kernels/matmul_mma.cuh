// The matmul on tensor cores, which accumulates in FP32 and rounds once. matmul.cuh has the main
// loop.
//
// A block of four warps computes a SIZE × SIZE tile, and each warp computes a quarter of it. Large
// quarters save reads of shared memory: at 64 × 64, one `ldmatrix` feeds four `mma` instructions.
//
// Shared memory holds stages of two swizzled panels, each of SIZE × DEPTH elements. A panel keeps
// the order that it has in global memory, and `ldmatrix` transposes it where needed. After the main
// loop, the same memory stages the accumulators for the epilogue, 32 or 64 rows at a time. Two
// blocks should fit on a multiprocessor, so the host asks for four stages, or for three on cards
// with 100 KiB. Turing has two stages.
#pragma once

#include "matmul.cuh"

template <class Element, int TILE_SIZE, int TILE_DEPTH> struct TensorCore {
    using T = Element;
    static constexpr int SIZE = TILE_SIZE;
    static constexpr int DEPTH = TILE_DEPTH;
    static constexpr int HALF = SIZE / 2;
    static constexpr int THREADS = 4 * WARP;
    static constexpr int STEP = 32 / sizeof(T);
    static constexpr int STEPS = DEPTH / STEP;

    // A read from a transposed f32 panel covers two chunks in each of four rows, which needs a
    // SPREAD of 2.
    template <bool TRANSPOSED>
    using Panel = SharedTile<T, TRANSPOSED ? DEPTH : SIZE, TRANSPOSED ? SIZE : DEPTH,
                             TRANSPOSED && SAME<T, f32> ? 2 : 1>;
    static constexpr int PANEL_BYTES = Panel<false>::BYTES;

    // Half a warp stores eight columns in each of four rows at a time. The padding starts the rows
    // eight banks apart, so those stores do not conflict.
    using Staged = f32[SIZE + 8];
    static constexpr int BLOCKS = 2; // This many blocks share a multiprocessor.
    static constexpr int STAGED_ROWS = TURING ? 4096 / SIZE : 64;
    // The launch in src/ops/matmul/ asks for 16 KiB of shared memory for each stage.
    static_assert(2 * PANEL_BYTES == 16 * 1024);
    static_assert(STAGED_ROWS * sizeof(Staged) <= (TURING ? 2 : 3) * 16 * 1024);

    struct Step {
        WarpOperand<Side::A, HALF> a;
        WarpOperand<Side::B, HALF> b;
    };

    Accumulator<HALF, HALF> acc;

    static DEVICE u32 stages(const Gemm& p) { return TURING ? 2 : p.stages == 4 ? 4 : 3; }
    static DEVICE int warp_row() { return warp_index() / 2 * HALF; }
    static DEVICE int warp_column() { return warp_index() % 2 * HALF; }

    template <bool TRANSPOSED> struct Copy {
        static constexpr int WIDTH = Panel<TRANSPOSED>::CHUNK;
        static constexpr int ACROSS = Panel<TRANSPOSED>::ROW_CHUNKS;
        static DEVICE u32 offset(int row, int column) {
            return Panel<TRANSPOSED>::offset(row, column);
        }
    };

    template <bool TRANSPOSED> static DEVICE void load(u8* panel, Operand<T, TRANSPOSED> operand) {
        Panel<TRANSPOSED>{panel}.template load<THREADS>(operand.stored);
    }

    template <bool A, bool B> static DEVICE Step read(u8* a, u8* b, int step) {
        return {
            WarpOperand<Side::A, HALF>::template read<A>(Panel<A>{a}, warp_row(), STEP * step),
            WarpOperand<Side::B, HALF>::template read<B>(Panel<B>{b}, warp_column(), STEP * step)};
    }

    DEVICE void add(Step step) {
        // The rounding is done here because in `read` it would make the warp wait for its loads.
        if constexpr (SAME<T, f32>) {
            step.a.round_to_tf32();
            step.b.round_to_tf32();
        }
        acc.template add<T>(step.a, step.b);
    }

    // A lane's accumulators are scattered pairs. They are staged in shared memory, so that the
    // warps can store whole rows in the epilogue.
    template <class Problem> DEVICE void run_epilogue(const Problem& p, TileCoord coord) {
        Staged* staged = reinterpret_cast<Staged*>(shared_memory);
#pragma unroll 1
        for (int top = 0; top < SIZE; top += STAGED_ROWS, coord.row += STAGED_ROWS) {
            if (top > 0) {
                __syncthreads();
            }
            acc.each([&](f32& sum, int r, int c) {
                const u32 row = warp_row() + acc.row(r) - top;
                if (c % 2 == 0 && (STAGED_ROWS == SIZE || row < STAGED_ROWS)) {
                    f32& to = staged[row][warp_column() + acc.column(c)];
                    reinterpret_cast<float2&>(to) = make_float2(sum, acc.at[r][c + 1]);
                }
            });
            __syncthreads();
            ::run_epilogue<T, THREADS, STAGED_ROWS, SIZE, SIZE + 8>(p, coord, staged[0]);
        }
    }
};

// The small tile has less arithmetic with which to hide a copy, so its panels are twice as deep.
template <class T> using Large = TensorCore<T, 128, 64 / sizeof(T)>;
template <class T> using Small = TensorCore<T, 64, 128 / sizeof(T)>;
