// The arguments of every matmul (GEMM) kernel, and the order in which blocks take the output tiles.
#pragma once

#include "activation.cuh"
#include "tiles.cuh"

// A batch of matrices in global memory, whose strides count elements. It mirrors `Batch` in
// src/ops/matmul/.
struct Batch {
    void* data;
    u64 stride, batch_stride;

    template <class T> DEVICE Matrix<T> matrix(u32 index, int rows, int columns) const {
        return {static_cast<T*>(data) + index * batch_stride, stride, rows, columns};
    }
};

// The epilogue is what a kernel does to its FP32 accumulators before it rounds and stores them.
// With x = a·b + bias, the kinds are:
//
//     STORE      out = x
//     ADD        out = x + other
//     ACTIVATE   out = activation(x), and other = the activation's slope at x
//     MULTIPLY   out = x · other, elementwise
//
// The order mirrors `Epilogue` in src/ops/matmul/.
enum class EpilogueKind : u32 { STORE, ADD, ACTIVATE, MULTIPLY };

// Each row of `Gemm::column_sums` is the sum of this many consecutive rows of the rounded result,
// added from top to bottom.
constexpr int SUMMED_ROWS = 16;

// A batch of products of an m × k matrix `a` and a k × n matrix `b`. The host builds it from a
// `Gemm` in src/ops/matmul/.
struct Gemm {
    Batch a, b, out;
    // The epilogue reads or writes `other`, which has the shape and the dtype of `out`.
    Batch other;
    const f32* bias; // The bias may be null.
    // Partial sums for the gradient of a bias, in rows of n. The pointer is null unless the
    // epilogue is MULTIPLY.
    f32* column_sums;
    i32 m, n, k;
    // Split-K gives a product with few output tiles more blocks, by cutting k into `parts` ranges
    // of `part_depth`, of which the last may be shorter. Each part of each product has a matrix of
    // its own in `out`, and matmul_join.cu adds them up.
    u32 parts;
    i32 part_depth;
    u32 out_is_f32;
    EpilogueKind epilogue;
    Activation activation;
    // Consecutive blocks go down this many rows of tiles before they move to the next column.
    u32 band;
    u32 stages; // The number of pipeline stages in the kernels of matmul_mma.cuh.

    // The epilogues call these functions, which a `Convolution` (conv.cuh) replaces. The last one
    // returns the number of rows by which a row of the result is moved down in `out`.
    DEVICE EpilogueKind epilogue_kind() const { return epilogue; }
    DEVICE const f32* bias_of(u32) const { return bias; }
    DEVICE u32 rows_skipped(int) const { return 0; }
};

// The coordinates of an output tile, and the range of k that its block sums over.
struct TileCoord {
    u32 batch; // The index of the matrix in `out`.
    i32 row, column;
    u32 operand_batch; // The index of the matrix in `a` and in `b`.
    i32 first_k, depth;

    // Returns the coordinates of tile number `index`. The tiles are numbered column by column
    // within bands of `p.band` rows of tiles. The tiles that run at one time then cover a nearly
    // square area, so they find most of their operands in L2.
    static DEVICE TileCoord of(u32 index, u32 height, u32 width, const Gemm& p) {
        const u32 down = (u32(p.m) + height - 1) / height;
        const u32 across = (u32(p.n) + width - 1) / width;
        const u32 batch = index / (down * across);
        const u32 tile = index % (down * across);
        const u32 top = tile / (p.band * across) * p.band;
        const u32 in_band = tile % (p.band * across);
        const u32 band = min(p.band, down - top);
        const i32 first_k = batch % p.parts * p.part_depth;
        return {batch,
                i32((top + in_band % band) * height),
                i32(in_band / band * width),
                batch / p.parts,
                first_k,
                min(p.part_depth, p.k - first_k)};
    }
};
