// The matmul in true FP32, in which each element of the result is one chain of fused multiply-adds.
// matmul.cuh has the main loop.
//
// A block of 16 × 16 threads computes a SIZE × SIZE tile. A thread owns a 4 × 4 patch of each 64 ×
// 64 square of the tile, so in the large tile four 16-byte reads feed 64 multiply-adds. A warp is 4
// × 8 threads, so each of its reads is contiguous and at most 128 bytes long.
//
// Shared memory holds STAGES stages of two panels. Each panel is [DEPTH][SIZE + 4], whether its
// operand is row-major or column-major.
#pragma once

#include "matmul.cuh"

template <int TILE_SIZE, int TILE_STAGES> struct FmaCore {
    using T = f32;
    using Float4 = AlignedArray<f32, 4>;
    static constexpr int SIZE = TILE_SIZE;
    static constexpr int STAGES = TILE_STAGES;
    static constexpr int PATCHES = SIZE / 64;
    static constexpr int THREADS = 8 * WARP;
    static constexpr int DEPTH = 16;
    static constexpr int STEPS = DEPTH;
    static constexpr int PITCH = SIZE + 4;
    static constexpr int PANEL_BYTES = DEPTH * PITCH * sizeof(f32);
    static constexpr int SHARED_BYTES = STAGES * 2 * PANEL_BYTES;
    // Turing's shared memory holds only one block, which may then take all the registers.
    static constexpr int BLOCKS = TURING ? 1 : 2;

    // A thread's operands for one value of k.
    struct Step {
        Float4 a[PATCHES], b[PATCHES];
    };

    f32 acc[4 * PATCHES][4 * PATCHES] = {};

    static DEVICE u32 stages(const Gemm&) { return STAGES; }
    static DEVICE int patch_row() { return (warp_index() / 2 * 4 + lane_index() / 8) * 4; }
    static DEVICE int patch_column() { return (warp_index() % 2 * 8 + lane_index() % 8) * 4; }

    // An operand that is stored as [depth, outer], like the panel, moves in chunks of 16 bytes.
    // Otherwise it is transposed on the way, one number at a time: a warp reads a full 32-byte
    // sector from each of four rows, and the panel's padding spreads those 32 numbers over the 32
    // banks.
    template <bool TRANSPOSED> struct Copy {
        static constexpr int WIDTH = TRANSPOSED ? 4 : 1;
        static constexpr int ACROSS = TRANSPOSED ? SIZE / 4 : 8;
        static DEVICE u32 offset(int row, int column) {
            return 4 * (TRANSPOSED ? row * PITCH + column : column * PITCH + row);
        }
    };

    // Starts the copy of a panel.
    template <bool TRANSPOSED>
    static DEVICE void load(u8* panel, Operand<f32, TRANSPOSED> operand) {
        constexpr int ROWS = TRANSPOSED ? DEPTH : SIZE;
        constexpr int COLUMNS = TRANSPOSED ? SIZE : DEPTH;
        constexpr int WIDTH = Copy<TRANSPOSED>::WIDTH;
        constexpr int ACROSS = Copy<TRANSPOSED>::ACROSS;
        constexpr int PASS_ROWS = THREADS / ACROSS;
        constexpr auto offset = Copy<TRANSPOSED>::offset;
        const int row = threadIdx.x / ACROSS;
        const int column = threadIdx.x % ACROSS * WIDTH;
        const Matrix<const f32> own = operand.stored.from(row, column);
        const u32 to = shared_address(panel) + offset(row, column);
        const auto copy = [&](int down, auto valid) {
            const f32* from = own.from(down, 0).data;
#pragma unroll
            for (int right = 0; right < COLUMNS; right += ACROSS * WIDTH) {
                cp_async<4 * WIDTH>(to + offset(down, right), from + right, 4 * valid(right));
            }
        };
        if (operand.stored.rows >= ROWS && operand.stored.columns >= COLUMNS) {
#pragma unroll
            for (int down = 0; down < ROWS; down += PASS_ROWS) {
                copy(down, [](int) { return WIDTH; });
            }
        } else {
            // This loop is not unrolled, because the large tile has no registers to spare.
#pragma unroll 1
            for (int down = 0; down < ROWS; down += PASS_ROWS) {
                const int columns = down < own.rows ? own.columns : 0;
                copy(down, [&](int right) { return min(max(columns - right, 0), WIDTH); });
            }
        }
    }

    template <bool, bool> static DEVICE Step read(u8* a, u8* b, int k) {
        const auto four = [&](u8* panel, int outer) {
            return *reinterpret_cast<Float4*>(panel + 4 * (k * PITCH + outer));
        };
        Step step;
#pragma unroll
        for (int i = 0; i < PATCHES; i++) {
            step.a[i] = four(a, 64 * i + patch_row());
            step.b[i] = four(b, 64 * i + patch_column());
        }
        return step;
    }

    DEVICE void add(const Step& step) {
#pragma unroll
        for (int i = 0; i < 4 * PATCHES; i++) {
#pragma unroll
            for (int j = 0; j < 4 * PATCHES; j++) {
                acc[i][j] = fmaf(step.a[i / 4].at[i % 4], step.b[j / 4].at[j % 4], acc[i][j]);
            }
        }
    }

    // Stages the accumulators in shared memory, 64 rows at a time, and runs the epilogue on them.
    template <class Problem> DEVICE void run_epilogue(const Problem& p, TileCoord coord) {
        static_assert(64 * PITCH * sizeof(f32) <= SHARED_BYTES);
        Float4* staged =
            reinterpret_cast<Float4*>(shared_memory) + (patch_row() * PITCH + patch_column()) / 4;
#pragma unroll 1
        for (int left = PATCHES; left > 0; left--, coord.row += 64) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
#pragma unroll
                for (int j = 0; j < PATCHES; j++) {
                    const f32* four = &acc[i][4 * j];
                    const f32* below = &acc[i + 4 * (PATCHES - 1)][4 * j];
                    const auto pick = [&](int c) { return left == PATCHES ? four[c] : below[c]; };
                    staged[(i * PITCH + 64 * j) / 4] = {pick(0), pick(1), pick(2), pick(3)};
                }
            }
            __syncthreads();
            ::run_epilogue<f32, THREADS, 64, SIZE, PITCH>(p, coord,
                                                          reinterpret_cast<f32*>(shared_memory));
            __syncthreads();
        }
    }
};

// One stage of the large tile has enough arithmetic to hide the latency of a copy. The small tile
// needs three stages in flight.
using Large = FmaCore<128, 2>;
using Small = FmaCore<64, 4>;

// The launch in src/ops/matmul/ asks for these amounts of shared memory.
static_assert(Large::SHARED_BYTES == 33 * 1024 && Small::SHARED_BYTES == 34 * 1024);
