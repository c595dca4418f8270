// The arguments of the attention kernels, and a block's share of the matrix of scores: where it
// lies, which scores count, and which dropout keeps.
#pragma once

#include "philox.cuh"
#include "tiles.cuh"

// The structs below mirror those in src/ops/attention/cuda.rs. Strides count elements.

// A tensor [batch, heads, length, head size] whose last stride is 1.
struct Heads {
    void* data;
    u64 batch_stride, head_stride, stride;
};

struct Attention {
    Heads q, k, v, out;
    Heads mask; // Bytes, nonzero where a query may see a key. May be null.
    u64 mask_key_stride;
    f32* lse;
    f32* largest; // Null, or where the forward pass leaves each query's largest score.
    Mask dropout;
    u64 group; // How many query heads share a head of k and v.
    u32 heads;
    i32 queries, keys, head_size;
    i32 reach; // Query i sees keys up to i + reach.
    f32 scale;
};

struct Gradients {
    Heads out, q, k, v;
    f32* delta; // For each query, the dot product of its output and that output's gradient.
};

// One head of one sequence.
struct Head {
    const Attention& p;
    u32 index; // Among all heads of the batch.

    template <class T> DEVICE Matrix<T> of(const Heads& t, int length, u32 group = 1) const {
        const u32 head = index % p.heads / group;
        const u64 offset = index / p.heads * t.batch_stride + head * t.head_stride;
        return {static_cast<T*>(t.data) + offset, t.stride, length, p.head_size};
    }

    // This head's part of an array with a number for each query.
    DEVICE f32* of(f32* numbers) const { return numbers + u64(index) * u32(p.queries); }
};

// Two matrices whose product own·otherᵀ has the shape of a block's scores.
template <class T> struct Factors {
    Matrix<const T> own, other;
};

// How a kernel cuts up the scores. A block of four warps owns ROWS rows, and walks along them STEP
// columns at a time. It computes WIDTH columns of the result, which is all of them for most heads.
// Rows are queries and columns keys, or the other way round if BY_KEY.
template <int RESULT_WIDTH, int ROWS_PER_WARP, int COLUMNS_PER_STEP, bool ROWS_ARE_KEYS>
struct Tiling {
    static constexpr int WIDTH = RESULT_WIDTH, WARP_ROWS = ROWS_PER_WARP, STEP = COLUMNS_PER_STEP;
    static constexpr int THREADS = 4 * WARP, ROWS = 4 * WARP_ROWS;
    static constexpr bool BY_KEY = ROWS_ARE_KEYS;

    using Scores = Sums<WARP_ROWS, STEP>;
    using Result = Sums<WARP_ROWS, WIDTH>;
};

// A block's rows of scores. A warp's part of one step is a patch, named by its first column. A set
// of a lane's scores in a patch is a u64, with bit r·C + c for Scores::at[r][c].
template <class Tiling> struct Band {
    using Scores = typename Tiling::Scores;
    static constexpr int ROWS = Tiling::ROWS, WARP_ROWS = Tiling::WARP_ROWS, STEP = Tiling::STEP;
    static constexpr int R = Scores::R, C = Scores::C;
    static constexpr bool BY_KEY = Tiling::BY_KEY;
    static constexpr int QUERIES = BY_KEY ? STEP : WARP_ROWS, KEYS = BY_KEY ? WARP_ROWS : STEP;
    static_assert(R * C <= 64);

    const Attention& p;
    Head head;
    i32 top;        // The first row.
    i32 warp_row;   // This warp's first row, within the band.
    i32 slice;      // The first column of the result.
    i32 begin, end; // The columns outside these hold no visible score.

    // The blocks of one head are neighbours, so that they find its tensors in L2. Under a causal
    // mask the longest bands start first, so that the last blocks to finish are short ones.
    DEVICE explicit Band(const Attention& p) : p(p), head{p} {
        const u32 slices = (u32(p.head_size) + Tiling::WIDTH - 1) / Tiling::WIDTH;
        const u32 bands = (u32(rows()) + ROWS - 1) / ROWS, band = blockIdx.x / slices % bands;
        head.index = blockIdx.x / slices / bands;
        slice = blockIdx.x % slices * Tiling::WIDTH;
        top = (BY_KEY ? band : bands - 1 - band) * ROWS;
        // The shuffle shows the compiler that lanes agree, so that branches on this are uniform.
        warp_row = __shfl_sync(ALL_LANES, warp_index(), 0) * WARP_ROWS;
        begin = BY_KEY ? max(top - p.reach, 0) / STEP * STEP : 0;
        end = BY_KEY ? p.queries : min(top + ROWS + p.reach, p.keys);
    }

    DEVICE int rows() const { return BY_KEY ? p.keys : p.queries; }
    DEVICE int columns() const { return BY_KEY ? p.queries : p.keys; }
    DEVICE int warp_top() const { return top + warp_row; }

    template <class T> DEVICE Matrix<T> own_rows(const Heads& t) const {
        return head.of<T>(t, rows()).from(top, 0);
    }

    template <class T>
    DEVICE Factors<T> factors(const Heads& of_queries, const Heads& of_keys) const {
        const auto queries = head.of<const T>(of_queries, p.queries);
        const auto keys = head.of<const T>(of_keys, p.keys, p.group);
        return {(BY_KEY ? keys : queries).from(top, 0), BY_KEY ? queries : keys};
    }

    static DEVICE bool has(u64 set, int r, int c) { return set >> (r * C + c) & 1; }
    static DEVICE bool has_any(u64 set, int r) { return set >> (r * C) & ((1u << C) - 1); }

    DEVICE int first_query(int patch) const { return BY_KEY ? patch : warp_top(); }
    DEVICE int first_key(int patch) const { return BY_KEY ? warp_top() : patch; }

    // Whether a patch lies wholly past the last row, or past the causal edge.
    DEVICE bool is_hidden(int patch) const {
        return warp_top() >= rows() || first_key(patch) >= first_query(patch) + QUERIES + p.reach;
    }

    // Scales a patch's scores and turns those that do not count into -∞. Returns the others.
    DEVICE u64 scale_and_mask(Scores& scores, int patch) const {
        // Never fused with the subtraction that follows, so that the largest score gives exactly 0.
        scores.each([&](f32& score, int, int) { score = __fmul_rn(score, p.scale); });
        const int query = first_query(patch), key = first_key(patch);
        const bool inside = query + QUERIES <= p.queries && key + KEYS <= p.keys;
        if (inside && key + KEYS - 1 <= query + p.reach && !p.mask.data) {
            return ~0ull;
        }
        u64 visible = within_reach(patch);
        if (p.mask.data) {
            visible &= allowed(patch);
        }
        scores.each(
            [&](f32& score, int r, int c) { score = has(visible, r, c) ? score : -INFINITY; });
        return visible;
    }

    // The scores that exist and that causality allows: in each row, a range of columns.
    DEVICE u64 within_reach(int patch) const {
        const auto before = [&](int column) {
            const int distance = min(max(column - patch - Scores::column(0), 0), STEP);
            return (1u << (distance / 8 * 2 + min(distance % 8, 2))) - 1;
        };
        u64 set = 0;
#pragma unroll
        for (int r = 0; r < R; r++) {
            const int row = warp_top() + Scores::row(r);
            const u32 range = BY_KEY ? before(p.queries) & ~before(row - p.reach)
                                     : before(min(row + p.reach + 1, p.keys));
            set |= u64(row < rows() ? range : 0) << (r * C);
        }
        return set;
    }

    // The scores that the mask allows. Past an edge it rereads the last byte, which saves branches.
    // This loop and the next gather bits and stay rolled: unrolled over the scores, they would cost
    // registers even where there is no mask or dropout.
    DEVICE u64 allowed(int patch) const {
        const u64 row_stride = BY_KEY ? p.mask_key_stride : p.mask.stride;
        const u64 column_stride = BY_KEY ? p.mask.stride : p.mask_key_stride;
        const u8* mask = head.of<const u8>(p.mask, 0).data;
        u64 set = 0;
#pragma unroll 1
        for (int r = 0; r < R; r++) {
            const u8* row = mask + u32(min(warp_top() + Scores::row(r), rows() - 1)) * row_stride;
            u32 bits = 0;
#pragma unroll
            for (int c = 0; c < C; c++) {
                const u32 column = min(patch + Scores::column(c), columns() - 1);
                bits |= u32(row[column * column_stride] != 0) << c;
            }
            set |= u64(bits) << (r * C);
        }
        return set;
    }

    // The weights that dropout keeps. In each aligned 16 × 16 square, one Philox block serves two
    // queries and two keys, each pair 8 apart. One lane holds all four, whichever way the rows run.
    DEVICE u64 kept(int patch) const {
        const auto fold = [](u32 i) { return i / 16 * 8 + i % 8; };
        const auto folded = [](u32 length) { return (length + 15) / 16 * 8; };
        const Mask dropout = p.dropout.now();
        u64 set = 0;
#pragma unroll 2
        for (u32 n = 0; n < R * C / 4; n++) {
            const u32 r = n / (C / 2) * 2, c = n % (C / 2) / 2 * 4 + n % 2;
            const u32 row = fold(warp_top() + Scores::row(r));
            const u32 column = fold(patch + Scores::column(c));
            const u64 query = u64(head.index) * folded(p.queries) + (BY_KEY ? column : row);
            const uint4 words = dropout.words(query * folded(p.keys) + (BY_KEY ? row : column));
            const auto keeps = [&](u32 word) { return u32(word >= p.dropout.threshold); };
            const u32 right = BY_KEY ? words.z : words.y, below = BY_KEY ? words.y : words.z;
            const u32 four =
                keeps(words.x) | keeps(right) << 2 | keeps(below) << C | keeps(words.w) << (C + 2);
            set |= u64(four) << (r * C + c);
        }
        return set;
    }

    DEVICE void drop(Scores& scores, u64 kept) const {
        scores.each([&](f32& x, int r, int c) { x *= has(kept, r, c) ? p.dropout.scale : 0.0f; });
    }
};
