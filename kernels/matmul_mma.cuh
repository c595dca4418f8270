// Matmul on tensor cores, summed in FP32 and rounded once. matmul.cuh has the loop.
//
// A block of four warps computes a SIZE × SIZE tile, and each warp a quarter of it. Large quarters
// matter: at 64 × 64, one ldmatrix feeds four mma instructions.
//
// Shared memory holds stages of two swizzled panels, SIZE × DEPTH each. A panel lies as it does in
// global memory, and ldmatrix transposes where needed. At the end the same memory holds the sums,
// 32 or 64 rows at a time. Two blocks should fit a multiprocessor, so the host asks for four stages
// or, on cards with 100 KiB, three. Turing has two.
#pragma once

#include "matmul.cuh"

template <class Element, int TILE_SIZE, int TILE_DEPTH> struct TensorCore {
    using T = Element;
    static constexpr int SIZE = TILE_SIZE, DEPTH = TILE_DEPTH, HALF = SIZE / 2;
    static constexpr int THREADS = 4 * WARP, STEP = 32 / sizeof(T), STEPS = DEPTH / STEP;

    // A transposed f32 panel is read two chunks from each of four rows at a time.
    template <bool TRANSPOSED>
    using Panel = SharedTile<T, TRANSPOSED ? DEPTH : SIZE, TRANSPOSED ? SIZE : DEPTH,
                             TRANSPOSED && SAME<T, f32> ? 2 : 1>;
    static constexpr int PANEL_BYTES = Panel<false>::BYTES;

    // Half a warp stores eight columns of four rows at a time, so rows start eight banks apart.
    using Staged = f32[SIZE + 8];
    static constexpr int BLOCKS = 2; // This many share a multiprocessor.
    static constexpr int STAGED_ROWS = TURING ? 4096 / SIZE : 64;
    // src/ops/matmul/cuda.rs launches it with 16 KiB for each stage.
    static_assert(2 * PANEL_BYTES == 16 * 1024);
    static_assert(STAGED_ROWS * sizeof(Staged) <= (TURING ? 2 : 3) * 16 * 1024);

    struct Step {
        Strip<Side::A, HALF> a;
        Strip<Side::B, HALF> b;
    };

    Sums<HALF, HALF> sums;

    static DEVICE u32 stages(const Product& p) { return TURING ? 2 : p.stages == 4 ? 4 : 3; }
    static DEVICE int warp_row() { return warp_index() / 2 * HALF; }
    static DEVICE int warp_column() { return warp_index() % 2 * HALF; }

    template <bool TRANSPOSED> static DEVICE void load(u8* panel, Operand<T, TRANSPOSED> operand) {
        Panel<TRANSPOSED>{panel}.template load<THREADS>(operand.stored);
    }

    template <bool A, bool B> static DEVICE Step read(u8* a, u8* b, int step) {
        return {Strip<Side::A, HALF>::template read<A>(Panel<A>{a}, warp_row(), STEP * step),
                Strip<Side::B, HALF>::template read<B>(Panel<B>{b}, warp_column(), STEP * step)};
    }

    DEVICE void add(Step step) {
        // Here and not in `read`, which must not wait for its loads.
        if constexpr (SAME<T, f32>) {
            step.a.round_to_tf32();
            step.b.round_to_tf32();
        }
        sums.template add<T>(step.a, step.b);
    }

    // A lane holds scattered pairs. They pass through shared memory, so that warps store whole
    // rows.
    DEVICE void finish(const Product& p, Place place) {
        Staged* staged = reinterpret_cast<Staged*>(shared_memory);
#pragma unroll 1
        for (int top = 0; top < SIZE; top += STAGED_ROWS, place.row += STAGED_ROWS) {
            if (top > 0) {
                __syncthreads();
            }
            sums.each([&](f32& sum, int r, int c) {
                const u32 row = warp_row() + sums.row(r) - top;
                if (c % 2 == 0 && (STAGED_ROWS == SIZE || row < STAGED_ROWS)) {
                    f32& to = staged[row][warp_column() + sums.column(c)];
                    reinterpret_cast<float2&>(to) = make_float2(sum, sums.at[r][c + 1]);
                }
            });
            __syncthreads();
            ::finish<T, THREADS, STAGED_ROWS, SIZE, SIZE + 8>(p, place, staged[0]);
        }
    }
};

// The small tile has less arithmetic to hide a copy behind, so it keeps more of k in flight.
template <class T> using Large = TensorCore<T, 128, 64 / sizeof(T)>;
template <class T> using Small = TensorCore<T, 64, 128 / sizeof(T)>;
