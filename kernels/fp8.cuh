// What the FP8 matmuls share: their arguments, and the promotion of their sums.
//
// FP8 tensor cores keep only 13 fraction bits of a sum. So a kernel sums 128 products at a time,
// multiplies that partial sum by the two operands' scales, and adds it to an FP32 total. The CPU's
// version in src/ops/matmul/fp8/ does the same operations in the same order.
#pragma once

#include "tiles.cuh"

// nvcc has Ada's FP8 instructions from version 12.4 on. An older one compiles no kernels for Ada.
#define HAS_FP8 (__CUDA_ARCH__ >= 900 || __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204)

// The depth of a partial sum, which is also the size of a block or a tile that shares a scale.
constexpr int FP8_BLOCK = 128;

// The scales of an operand of [outer, depth]. A stride is 0 along an axis that shares a scale. Rows
// are padded to whole tiles of 128. It mirrors `Scales` in src/ops/matmul/fp8/.
struct Scales {
    f32* data;
    u32 last_tile;
    u32 tile_stride, row_stride, block_stride;

    // Returns the address of the scale of a row, in block number `block` of its depth. Any row past
    // the padding reads the last tile's scales.
    DEVICE f32* at(u32 row, u32 block) const {
        const u32 tile = min(row / FP8_BLOCK, last_tile);
        return data + (tile * tile_stride + row % FP8_BLOCK * row_stride + block * block_stride);
    }
};

// The arguments that an FP8 matmul has beside its `Gemm`. It mirrors `Fp8Arguments` in
// src/ops/matmul/fp8/.
struct Fp8Gemm {
    Scales a, b;
    u32 a_is_e5m2, b_is_e5m2;

    // Whether each column of the result has a new scale in each block of the depth.
    DEVICE bool has_column_blocks() const { return b.row_stride && b.block_stride; }
    // Whether each column has one scale, which is applied once, after the last block.
    DEVICE bool has_column_scales() const { return b.row_stride && !b.block_stride; }
};

// The scales of one block of the depth, for a lane's part of a warp's ROWS × COLUMNS sums, whose
// rows lie in one tile of 128. Unless COLUMN_BLOCKS, each 128 columns share a scale.
template <int ROWS, int COLUMNS, bool COLUMN_BLOCKS> struct BlockScales {
    using Total = Accumulator<ROWS, COLUMNS>;
    static constexpr int TILES = (COLUMNS + FP8_BLOCK - 1) / FP8_BLOCK;
    static_assert(TILES == 1 || !COLUMN_BLOCKS);

    f32 a[Total::R];
    f32 b[COLUMN_BLOCKS ? Total::C : TILES];

    // Starts to load the scales of the sums whose corner is at (row, column).
    DEVICE void load(const Fp8Gemm& p, int row, int column, u32 block, u32 lane) {
        const f32* rows = p.a.at(row + lane / 4, block);
#pragma unroll
        for (int r = 0; r < Total::R; r++) {
            a[r] = rows[8 * r * p.a.row_stride];
        }
        if constexpr (COLUMN_BLOCKS) {
            const f32* columns = p.b.at(column + lane % 4 * 2, block);
#pragma unroll
            for (int c = 0; c < Total::C; c += 2) {
                const float2 pair = reinterpret_cast<const float2&>(columns[4 * c]);
                b[c] = pair.x;
                b[c + 1] = pair.y;
            }
        } else {
#pragma unroll
            for (int i = 0; i < TILES; i++) {
                b[i] = p.b.row_stride ? 1.0f
                                      : *p.b.at((u32(column) / FP8_BLOCK + i) * FP8_BLOCK, block);
            }
        }
    }

    // Scales `partial`, and adds it to tile number `tile` of `total`.
    template <class Partial>
    DEVICE void promote(Partial& partial, Total& total, int tile = 0) const {
        partial.each([&](f32 sum, int r, int c) {
            f32& to = total.at[r][tile * FP8_BLOCK / 4 + c];
            to = fmaf(sum, __fmul_rn(a[r], b[COLUMN_BLOCKS ? c : tile]), to);
        });
    }
};

// Multiplies a warp's totals, which start at `column`, by the scale of each column if there is one.
template <int ROWS, int COLUMNS>
DEVICE void scale_columns(const Fp8Gemm& p, Accumulator<ROWS, COLUMNS>& total, int column,
                          u32 lane) {
    if (!p.has_column_scales()) {
        return;
    }
#pragma unroll
    for (int c = 0; c < total.C; c += 2) {
        const int tile = 4 * c / FP8_BLOCK * FP8_BLOCK;
        const f32* columns = p.b.at(column + tile + lane % 4 * 2, 0);
        const float2 pair = reinterpret_cast<const float2&>(columns[4 * c - tile]);
#pragma unroll
        for (int r = 0; r < total.R; r++) {
            total.at[r][c] = __fmul_rn(total.at[r][c], pair.x);
            total.at[r][c + 1] = __fmul_rn(total.at[r][c + 1], pair.y);
        }
    }
}

// `Formats<A_IS_E5M2, B_IS_E5M2>` names the formats of both operands at compile time.
template <bool A, bool B> struct Formats {};

// Calls `use` with the `Formats` of a product.
template <class Use> DEVICE void visit_formats(const Fp8Gemm& p, Use use) {
    if (p.a_is_e5m2) {
        p.b_is_e5m2 ? use(Formats<true, true>{}) : use(Formats<true, false>{});
    } else {
        p.b_is_e5m2 ? use(Formats<false, true>{}) : use(Formats<false, false>{});
    }
}

// Expands INSTRUCTION with the PTX types of `Formats<A, B>`.
#define WITH_FP8_TYPES(INSTRUCTION)                                                                \
    if constexpr (A && B) {                                                                        \
        INSTRUCTION("e5m2.e5m2");                                                                  \
    } else if constexpr (A) {                                                                      \
        INSTRUCTION("e5m2.e4m3");                                                                  \
    } else if constexpr (B) {                                                                      \
        INSTRUCTION("e4m3.e5m2");                                                                  \
    } else {                                                                                       \
        INSTRUCTION("e4m3.e4m3");                                                                  \
    }
