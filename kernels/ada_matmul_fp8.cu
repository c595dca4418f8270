// The FP8 matmul on Ada's tensor cores, with BF16 or FP32 results. matmul.cuh has the main loop,
// and fp8.cuh the arithmetic.
//
// A block of eight warps computes a tile of 128 × 128. A warp takes 64 × 32 of it, since it holds
// two sets of accumulators. Shared memory holds three stages of two swizzled panels, each of which
// is one block of 128 deep. It then stages the totals for the epilogue.
//
// If a later product needs the result in FP8, the block then quantizes the tile that it has just
// stored, while that is still in L2.
#include "fp8_quantize.cuh"
#include "matmul.cuh"

#if HAS_FP8
// This is `mma` for a depth of 32. A quarter of a fragment is then 8 × 16.
template <bool A, bool B>
DEVICE void mma(Formats<A, B>, f32* upper, f32* lower, const Fragment& a, const u32* b) {
#define MMA_FP8(TYPES)                                                                             \
    asm volatile("mma.sync.aligned.m16n8k32.row.col.f32." TYPES ".f32 "                            \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                  \
                 : "r"(a.quarter[0]), "r"(a.quarter[1]), "r"(a.quarter[2]), "r"(a.quarter[3]),     \
                   "r"(b[0]), "r"(b[1]))
    WITH_FP8_TYPES(MMA_FP8)
#undef MMA_FP8
}

template <class Types, bool COLUMN_BLOCKS> struct Fp8Core {
    using T = u8;
    static constexpr int SIZE = 128;
    static constexpr int DEPTH = FP8_BLOCK;
    static constexpr int STEPS = DEPTH / 32;
    static constexpr int THREADS = QUANTIZER_THREADS;
    using Panel = SharedTile<u8, SIZE, DEPTH>;
    static constexpr int PANEL_BYTES = Panel::BYTES;
    // The launch in src/ops/matmul/fp8/ asks for this much shared memory.
    static_assert(3 * 2 * PANEL_BYTES == 96 * 1024);

    struct Step {
        WarpOperand<Side::A, 64> a;
        WarpOperand<Side::B, 32> b;
    };

    const Fp8Gemm& p;
    Accumulator<64, 32> total, partial;
    BlockScales<64, 32, COLUMN_BLOCKS> scales;

    static DEVICE u32 stages(const Gemm&) { return 3; }
    static DEVICE int warp_row() { return warp_index() / 4 * 64; }
    static DEVICE int warp_column() { return warp_index() % 4 * 32; }

    static DEVICE void load(u8* panel, Operand<u8, false> operand) {
        Panel{panel}.load<THREADS>(operand.stored);
    }

    template <bool, bool> static DEVICE Step read(u8* a, u8* b, int step) {
        return {WarpOperand<Side::A, 64>::read<false>(Panel{a}, warp_row(), 32 * step),
                WarpOperand<Side::B, 32>::read<false>(Panel{b}, warp_column(), 32 * step)};
    }

    DEVICE void start_panel(TileCoord coord, int k) {
        partial = {};
        scales.load(p, coord.row + warp_row(), coord.column + warp_column(), k / DEPTH,
                    lane_index());
    }

    DEVICE void add(const Step& step) {
        EACH_OF(column, 4) EACH_OF(row, 4) {
            mma(Types{}, &partial.at[2 * row][2 * column], &partial.at[2 * row + 1][2 * column],
                step.a.fragments[row], step.b.fragments[column / 2].quarter + column % 2 * 2);
        }
    }

    DEVICE void end_panel() { scales.promote(partial, total); }

    // Stages the totals in shared memory. The rest of the epilogue is the same for all formats, so
    // the kernel runs it.
    DEVICE void run_epilogue(const Gemm&, TileCoord coord) {
        scale_columns(p, total, coord.column + warp_column(), lane_index());
        using Staged = AlignedArray<f32, 2>[(SIZE + 8) / 2];
        Staged* staged = reinterpret_cast<Staged*>(shared_memory) + warp_row();
        total.each([&](f32 sum, int r, int c) {
            if (c % 2 == 0) {
                staged[total.row(r)][(warp_column() + total.column(c)) / 2] = {sum,
                                                                               total.at[r][c + 1]};
            }
        });
    }
};

KERNEL(QUANTIZER_THREADS, 1)
ada_matmul_fp8(const Gemm p, const Fp8Gemm fp8, const __grid_constant__ Quantizer next) {
    visit_formats(fp8, [&](auto formats) {
        using Types = decltype(formats);
        fp8.has_column_blocks() ? matmul<Fp8Core<Types, true>, false, false>(p, fp8)
                                : matmul<Fp8Core<Types, false>, false, false>(p, fp8);
    });
    __syncthreads();
    const TileCoord coord = TileCoord::of(blockIdx.x, 128, 128, p);
    run_epilogue<bf16, QUANTIZER_THREADS, 128, 128, 128 + 8>(p, coord,
                                                             reinterpret_cast<f32*>(shared_memory));
    if (next.has_work()) {
        quantize_tile(next, p.out.matrix<const bf16>(0, p.m, p.n), coord.row, coord.column,
                      reinterpret_cast<u32*>(shared_memory));
    }
}
#endif
