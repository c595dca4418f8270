// Matmul of f16 or bf16 on tensor cores, summed in FP32 and rounded once. matmul.cuh has the loop.
//
// A block of four warps computes a SIZE × SIZE tile, and each warp a quarter of it. Large quarters
// matter: at 64 × 64, one ldmatrix feeds four mma instructions.
//
// Shared memory holds four stages of two swizzled panels, SIZE × DEPTH each. A panel lies as it
// does in global memory, and ldmatrix transposes where needed. At the end the same memory holds the
// sums.
#include "matmul.cuh"

template <class Element, int TILE_SIZE, int TILE_DEPTH> struct TensorCore {
    using T = Element;
    static constexpr int SIZE = TILE_SIZE, DEPTH = TILE_DEPTH, HALF = SIZE / 2;
    static constexpr int THREADS = 4 * WARP, STAGES = 4, STEPS = DEPTH / 16;

    template <bool TRANSPOSED>
    using Panel = SharedTile<T, TRANSPOSED ? DEPTH : SIZE, TRANSPOSED ? SIZE : DEPTH>;
    static constexpr int PANEL_BYTES = Panel<false>::BYTES;

    // Half a warp stores eight columns of four rows at a time, so rows start eight banks apart.
    using Staged = f32[SIZE + 8];
    static constexpr int RING_BYTES = STAGES * 2 * PANEL_BYTES, SUM_BYTES = SIZE * sizeof(Staged);
    static constexpr int SHARED_BYTES = RING_BYTES > SUM_BYTES ? RING_BYTES : SUM_BYTES;

    struct Step {
        Strip<Side::A, HALF> a;
        Strip<Side::B, HALF> b;
    };

    Sums<HALF, HALF> sums;

    static DEVICE int warp_row() { return warp_index() / 2 * HALF; }
    static DEVICE int warp_column() { return warp_index() % 2 * HALF; }

    template <bool TRANSPOSED> static DEVICE void load(u8* panel, Operand<T, TRANSPOSED> operand) {
        Panel<TRANSPOSED>{panel}.template load<THREADS>(operand.stored);
    }

    template <bool A, bool B> static DEVICE Step read(u8* a, u8* b, int step) {
        return {Strip<Side::A, HALF>::template read<A>(Panel<A>{a}, warp_row(), 16 * step),
                Strip<Side::B, HALF>::template read<B>(Panel<B>{b}, warp_column(), 16 * step)};
    }

    DEVICE void add(const Step& step) { sums.template add<T>(step.a, step.b); }

    // A lane holds scattered pairs. They pass through shared memory, so that warps store whole
    // rows.
    DEVICE void finish(const Product& p, Place place) {
        Staged* staged = reinterpret_cast<Staged*>(shared_memory);
        sums.each([&](f32& sum, int r, int c) {
            if (c % 2 == 0) {
                f32& to = staged[warp_row() + sums.row(r)][warp_column() + sums.column(c)];
                reinterpret_cast<float2&>(to) = make_float2(sum, sums.at[r][c + 1]);
            }
        });
        __syncthreads();
        p.out_is_f32 ? store<f32>(p, place, staged) : store<T>(p, place, staged);
    }

    template <class Out> static DEVICE void store(const Product& p, Place place, Staged* staged) {
        constexpr int ACROSS = SIZE / 4;
        const int column = threadIdx.x % ACROSS * 4;
        const Epilogue<Out> epilogue(p, place, column);
#pragma unroll 2
        for (int down = 0; down < SIZE; down += THREADS / ACROSS) {
            const int row = down + threadIdx.x / ACROSS;
            const Run<f32, 4> four = reinterpret_cast<Run<f32, 4>&>(staged[row][column]);
            epilogue.store(row, four.at);
        }
    }
};

// The small tile has less arithmetic to hide a copy behind, so it keeps more of k in flight.
template <class T> using Large = TensorCore<T, 128, 32>;
template <class T> using Small = TensorCore<T, 64, 64>;

// As src/ops/matmul/cuda.rs launches them.
static_assert(Large<f16>::SHARED_BYTES == 68 * 1024 && Small<f16>::SHARED_BYTES == 64 * 1024);

MATMUL_KERNELS(matmul_f16_128, Large<f16>)
MATMUL_KERNELS(matmul_f16_64, Small<f16>)
MATMUL_KERNELS(matmul_bf16_128, Large<bf16>)
MATMUL_KERNELS(matmul_bf16_64, Small<bf16>)
