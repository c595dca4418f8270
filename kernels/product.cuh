// The arguments of every matmul kernel, and the order in which blocks take its tiles.
#pragma once

#include "activation.cuh"
#include "tiles.cuh"

// These mirror src/ops/matmul/cuda.rs. Strides count elements.
struct Batch {
    void* data;
    u64 stride, batch_stride;

    template <class T> DEVICE Matrix<T> matrix(u32 index, int rows, int columns) const {
        return {static_cast<T*>(data) + index * batch_stride, stride, rows, columns};
    }
};

enum class Then : u32 { STORE, ADD, ACTIVATE, TIMES };

// Each row of `column_sums` is the sum of this many rows of the rounded result, in their order.
constexpr int SUMMED_ROWS = 16;

struct Product {
    Batch a, b, out;
    Batch other;      // `then` reads or writes this. It has the shape and the type of `out`.
    const f32* bias;  // This may be null.
    f32* column_sums; // This is null unless `then` is TIMES. Its rows are n apart.
    i32 m, n, k;
    // Split-K cuts k into `parts` of `part_depth`, of which the last may be shorter. Each part of
    // each product has a matrix of its own in `out`.
    u32 parts;
    i32 part_depth;
    u32 out_is_f32;
    Then then;
    Activation activation;
    u32 band;   // Tiles go down a band of this many before they move right.
    u32 stages; // The portable tensor-core kernels have a ring of this many stages.
};

// A tile's place in the result, and the range of k that it sums.
struct Place {
    u32 batch; // The matrix of `out`.
    i32 row, column;
    u32 factors; // The matrix of `a` and of `b`.
    i32 first_k, depth;

    // Bands make the tiles that are computed at one time cover a near square, so that they find
    // most of their operands in L2.
    static DEVICE Place of(u32 index, u32 height, u32 width, const Product& p) {
        const u32 down = (u32(p.m) + height - 1) / height, across = (u32(p.n) + width - 1) / width;
        const u32 batch = index / (down * across), tile = index % (down * across);
        const u32 top = tile / (p.band * across) * p.band, in_band = tile % (p.band * across);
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
