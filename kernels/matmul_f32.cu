// Matmul in true FP32: each result is one chain of fused multiply-adds. matmul.cuh has the loop.
//
// A block of 16 × 16 threads computes a SIZE × SIZE tile. A thread owns a 4 × 4 patch of each 64 ×
// 64 square in it, so in the large tile four 16-byte reads feed 64 multiply-adds. A warp is 4 × 8
// threads: what it reads at one time is contiguous and at most 128 bytes.
//
// Shared memory holds STAGES stages of two panels, each [DEPTH][SIZE + 4] whatever the operand's
// order.
#include "matmul.cuh"

template <int TILE_SIZE, int TILE_STAGES> struct FmaCore {
    using T = f32;
    using Four = Run<f32, 4>;
    static constexpr int SIZE = TILE_SIZE, STAGES = TILE_STAGES, PATCHES = SIZE / 64;
    static constexpr int THREADS = 8 * WARP, DEPTH = 16, STEPS = DEPTH;
    static constexpr int PITCH = SIZE + 4, PANEL_BYTES = DEPTH * PITCH * sizeof(f32);
    static constexpr int SHARED_BYTES = STAGES * 2 * PANEL_BYTES;
    // Turing's shared memory holds only one block, which may then take all the registers.
    static constexpr int BLOCKS = TURING ? 1 : 2;

    struct Step {
        Four a[PATCHES], b[PATCHES];
    };

    f32 sums[4 * PATCHES][4 * PATCHES] = {};

    static DEVICE u32 stages(const Product&) { return STAGES; }
    static DEVICE int patch_row() { return (warp_index() / 2 * 4 + lane_index() / 8) * 4; }
    static DEVICE int patch_column() { return (warp_index() % 2 * 8 + lane_index() % 8) * 4; }

    // An operand that lies as the panel does moves in chunks of 16 bytes. The other order is
    // transposed on its way, a number at a time: a warp reads a full sector from each of four rows,
    // and the padding spreads those 32 numbers over the 32 banks.
    template <bool TRANSPOSED>
    static DEVICE void load(u8* panel, Operand<f32, TRANSPOSED> operand) {
        constexpr int ROWS = TRANSPOSED ? DEPTH : SIZE, COLUMNS = TRANSPOSED ? SIZE : DEPTH;
        constexpr int WIDTH = TRANSPOSED ? 4 : 1, ACROSS = TRANSPOSED ? SIZE / 4 : 8;
        constexpr int PASS_ROWS = THREADS / ACROSS;
        const auto offset = [](int row, int column) {
            return 4 * (TRANSPOSED ? row * PITCH + column : column * PITCH + row);
        };
        const int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * WIDTH;
        const Matrix<const f32> own = operand.stored.from(row, column);
        const u32 to = shared_address(panel) + offset(row, column);
        const auto copy = [&](int down, auto valid) {
            const f32* from = own.from(down, 0).data;
#pragma unroll
            for (int right = 0; right < COLUMNS; right += ACROSS * WIDTH) {
                copy_async<4 * WIDTH>(to + offset(down, right), from + right, 4 * valid(right));
            }
        };
        if (operand.stored.rows >= ROWS && operand.stored.columns >= COLUMNS) {
#pragma unroll
            for (int down = 0; down < ROWS; down += PASS_ROWS) {
                copy(down, [](int) { return WIDTH; });
            }
        } else {
            // Rolled, since the large tile has no registers to spare.
#pragma unroll 1
            for (int down = 0; down < ROWS; down += PASS_ROWS) {
                const int columns = down < own.rows ? own.columns : 0;
                copy(down, [&](int right) { return min(max(columns - right, 0), WIDTH); });
            }
        }
    }

    template <bool, bool> static DEVICE Step read(u8* a, u8* b, int k) {
        const auto four = [&](u8* panel, int outer) {
            return *reinterpret_cast<Four*>(panel + 4 * (k * PITCH + outer));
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
                sums[i][j] = fmaf(step.a[i / 4].at[i % 4], step.b[j / 4].at[j % 4], sums[i][j]);
            }
        }
    }

    // The sums pass through shared memory, 64 rows at a time.
    DEVICE void finish(const Product& p, Place place) {
        static_assert(64 * PITCH * sizeof(f32) <= SHARED_BYTES);
        Four* staged =
            reinterpret_cast<Four*>(shared_memory) + (patch_row() * PITCH + patch_column()) / 4;
#pragma unroll 1
        for (int left = PATCHES; left > 0; left--, place.row += 64) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
#pragma unroll
                for (int j = 0; j < PATCHES; j++) {
                    const f32* four = &sums[i][4 * j];
                    const f32* below = &sums[i + 4 * (PATCHES - 1)][4 * j];
                    const auto pick = [&](int c) { return left == PATCHES ? four[c] : below[c]; };
                    staged[(i * PITCH + 64 * j) / 4] = {pick(0), pick(1), pick(2), pick(3)};
                }
            }
            __syncthreads();
            ::finish<f32, THREADS, 64, SIZE, PITCH>(p, place,
                                                    reinterpret_cast<f32*>(shared_memory));
            __syncthreads();
        }
    }
};

// One stage of the large tile has enough arithmetic to hide a copy. The small tile needs three.
using Large = FmaCore<128, 2>;
using Small = FmaCore<64, 4>;

// As src/ops/matmul/cuda.rs launches them.
static_assert(Large::SHARED_BYTES == 33 * 1024 && Small::SHARED_BYTES == 34 * 1024);

MATMUL_KERNELS(matmul_f32_128, Large)
MATMUL_KERNELS(matmul_f32_64, Small)
