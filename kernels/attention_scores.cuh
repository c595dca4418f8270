// The arguments of the attention kernels, and a block's part of the score matrix: where it lies,
// which of its scores are masked, and which weights dropout keeps.
#pragma once

#include "philox.cuh"
#include "tiles.cuh"

// `Heads`, `Attention`, `Schedule` and `Gradients` mirror structs in src/ops/attention/. Strides
// count elements.

// A tensor [batch, heads, length, head size] whose last stride is 1.
struct Heads {
    void* data;
    u64 batch_stride, head_stride, stride;
};

struct Attention {
    Heads q, k, v, out;
    // The mask has a nonzero byte where a query may attend to a key. Its data may be null.
    Heads mask;
    u64 mask_key_stride;
    // For each query, the logarithm of its softmax denominator (log-sum-exp).
    f32* lse;
    // If this is not null, the forward pass writes each query's largest score there.
    f32* largest;
    // If this is not null, sequences are packed into each row. It is [batch, 2, length], and holds
    // for each token the start of its sequence, and then the end.
    const i32* bounds;
    Mask dropout;
    u32 group; // The number of query heads that share one head of k and v.
    u32 heads;
    i32 queries;
    i32 keys;
    i32 head_size;
    i32 reach; // Under the causal mask, query i attends to keys up to i + reach.
    f32 scale;
    // The number of query heads of a group that one block sums into its dk and dv.
    u32 summed_heads;
    i32 window;    // The most keys that a query attends to. With no window it is queries + keys.
    u32 is_banded; // This is nonzero if there is a window or there are bounds.
};

// How one launch divides its work among blocks. These settings do not change any result.
struct Schedule {
    u32 bands;     // The number of bands, and so of blocks, that cover the rows of one head.
    u32 all_heads; // The number of heads that have blocks, over the whole batch.
    // The blocks of this many heads run side by side, with the longest bands first.
    u32 heads_together;
    u32 stages;   // The number of pipeline stages, which only Hopper's engine reads.
    u32 overlaps; // This is nonzero under Hopper's programmatic dependent launch.
};

struct Gradients {
    Heads out, q, k, v;
    // If these are not null, they receive the FP32 column sums of every SUMMED_ROWS rows of dq, dk
    // and dv, from which the host makes the gradient of a bias.
    Heads q_sums, k_sums, v_sums;
    // The dq kernel writes these for the dkv kernel. attention_statistics.cuh has their layout.
    f32* statistics;
};

constexpr int SUMMED_ROWS = 64;

// One query head of one sequence.
struct Head {
    const Attention& p;
    u32 sequence, number;

    // Returns this head's matrix in a tensor that has one head for every `group` query heads.
    template <class T> DEVICE Matrix<T> of(const Heads& t, int length, u32 group = 1) const {
        const u64 offset = sequence * t.batch_stride + number / group * t.head_stride;
        return {static_cast<T*>(t.data) + offset, t.stride, length, p.head_size};
    }

    // Returns this head's index among all heads of the batch.
    DEVICE u32 index() const { return sequence * p.heads + number; }

    // Returns this head's part of an array that has one number for each query.
    DEVICE f32* of(f32* numbers) const { return numbers + u64(index()) * u32(p.queries); }
};

// One iteration of a block's loop over the columns of the scores.
struct Step {
    i32 column; // The first column of scores in the step.
    // The query head, counted from the block's first. It is nonzero only in the dkv kernel.
    u32 head_offset;
};

// The steps that start in a range of columns.
struct Steps {
    i32 begin;
    u32 count;

    DEVICE bool has(Step step) const { return u32(step.column - begin) < count; }
};

// Two matrices whose product resident·streamedᵀ has the shape of a block's scores. `resident`
// starts at the block's own rows, which every step uses. Each step takes new rows of `streamed`.
template <class T> struct ScoreInputs {
    Matrix<const T> resident, streamed;
    u64 head_stride;

    DEVICE Matrix<const T> streamed_at(Step step) const {
        Matrix<const T> matrix = streamed.from(step.column, 0);
        matrix.data += step.head_offset * head_stride;
        return matrix;
    }
};

enum class Pass { FORWARD, DQ, DKV };

// How a kernel tiles the scores. A warpgroup of four warps owns ROWS rows, and goes through them
// STEP columns at a time. Rows are queries and columns are keys, except in the dkv kernel, where
// BY_KEY is true and the scores are transposed.
//
// The kernel takes heads of up to DEPTH elements, or of any size if DEPTH is 0. A block computes
// WIDTH columns of the result, so a wider head is sliced among several blocks.
template <Pass KIND, int HEAD_SIZE, int RESULT_WIDTH, int ROWS_PER_WARP, int COLUMNS_PER_STEP>
struct Tiling {
    static constexpr Pass PASS = KIND;
    static constexpr int DEPTH = HEAD_SIZE;
    static constexpr int WIDTH = RESULT_WIDTH;
    static constexpr int STEP = COLUMNS_PER_STEP;
    static constexpr int WARP_ROWS = ROWS_PER_WARP;
    static constexpr int ROWS = 4 * WARP_ROWS;
    static constexpr int THREADS = 4 * WARP;
    static constexpr bool BY_KEY = PASS == Pass::DKV;
    // A head of at most this size, such as 80, 96 or 192, skips the last quarter of a product.
    static constexpr int SHORT_DEPTH = DEPTH == 64 ? DEPTH : DEPTH / 4 * 3;
    // The number of resident tiles, which is the number of products that have the shape of the
    // scores: q·kᵀ, and in the backward pass also dout·vᵀ.
    static constexpr int RESIDENT = PASS == Pass::FORWARD ? 1 : 2;
    // The shared memory that each warp needs for the statistics of one step's queries.
    static constexpr int STATISTICS_BYTES = BY_KEY ? 2 * STEP * sizeof(f32) : 0;

    using Scores = Accumulator<WARP_ROWS, STEP>;
    using Result = Accumulator<WARP_ROWS, WIDTH>;
};

// Returns `x`, on which all lanes of the warp must agree. The shuffle proves that to the compiler,
// so branches on the result do not diverge. It also makes the compiler keep the value, which it
// would otherwise recompute in every step.
template <class Number> DEVICE Number warp_uniform(Number x) {
    return __shfl_sync(ALL_LANES, x, 0);
}

// An unsigned integer type with at least BITS bits.
template <int BITS> struct BitSet {
    using Type = u32;
};
template <> struct BitSet<64> {
    using Type = u64;
};

// The band of rows of scores that a block owns. A warp's part of the band in one step is called a
// patch. `ScoreBits` is a set of one lane's scores in a patch, with bit r·C + c for
// Scores::at[r][c].
template <class Tiling> struct Band {
    using Scores = typename Tiling::Scores;
    static constexpr int ROWS = Tiling::ROWS;
    static constexpr int WARP_ROWS = Tiling::WARP_ROWS;
    static constexpr int STEP = Tiling::STEP;
    static constexpr int R = Scores::R;
    static constexpr int C = Scores::C;
    static constexpr bool BY_KEY = Tiling::BY_KEY;
    static_assert(R * C <= 64);
    using ScoreBits = typename BitSet<R * C>::Type;

    const Attention& p;
    Head head;      // The block's first query head.
    i32 top;        // The block's first row.
    i32 warp;       // This warp's index in the block.
    i32 slice;      // The first column of the result that this block computes.
    i32 begin, end; // All scores outside this range of columns are masked.
    // This warp takes the fast path in these steps. In them, none of its scores is masked, there is
    // no dropout, and the scale is positive, so one test replaces all of those checks.
    Steps fast;

    // Finds the band of this block. The blocks of a few heads are adjacent in the grid, so that
    // they find their tensors in L2. Under a causal mask the longest bands start first, so that the
    // last blocks to finish are short ones.
    DEVICE Band(const Attention& p, const Schedule& schedule) : p(p), head{p} {
        constexpr u32 WIDTH = Tiling::WIDTH;
        const u32 slices = WIDTH == Tiling::DEPTH ? 1 : (u32(p.head_size) + WIDTH - 1) / WIDTH;
        const u32 block = blockIdx.x / slices;
        const u32 together = schedule.heads_together;
        const u32 first_head = block / (together * schedule.bands) * together;
        const u32 place = block - first_head * schedule.bands;
        const u32 heads = min(together, schedule.all_heads - first_head);
        const u32 index = (first_head + place % heads) * (BY_KEY ? p.summed_heads : 1);
        const u32 band = place / heads;
        const int block_rows = warps() * WARP_ROWS;
        head.sequence = index / p.heads;
        head.number = index % p.heads;
        slice = blockIdx.x % slices * WIDTH;
        top = (BY_KEY ? band : schedule.bands - 1 - band) * block_rows;
        warp = warp_uniform(warp_index());
        begin = warp_uniform(first_column(top) / STEP * STEP);
        end = end_column(top + block_rows - 1);
        // A window may hide a block's keys from every query. The block still takes one step for
        // each head, because the engines fetch the first step of a head without looking.
        end = warp_uniform(BY_KEY ? max(end, begin + 1) : end);

        const int last_row = warp_top() + WARP_ROWS - 1;
        const bool has_fast_path =
            !p.mask.data && !p.dropout.threshold && p.scale > 0.0f && last_row < rows();
        fast = steps(first_column(last_row), end_column(warp_top()) - STEP + 1, has_fast_path);
    }

    static DEVICE int warps() { return blockDim.x / WARP; }
    DEVICE int rows() const { return BY_KEY ? p.keys : p.queries; }
    DEVICE int columns() const { return BY_KEY ? p.queries : p.keys; }
    DEVICE int warp_row() const { return warp * WARP_ROWS; }
    DEVICE int warp_top() const { return top + warp_row(); }

    // These return the range of columns that the causal mask, the window and the packing leave to a
    // row. Neither end decreases from one row to the next. Rows past the last count as the last.
    DEVICE int first_column(int row) const {
        row = min(row, rows() - 1);
        return BY_KEY ? max(row - p.reach, 0) : max(row + p.reach + 1 - p.window, bound(row, 0));
    }
    DEVICE int end_column(int row) const {
        row = min(row, rows() - 1);
        return BY_KEY ? min(row - p.reach + p.window, bound(row, p.queries))
                      : min(row + p.reach + 1, p.keys);
    }

    // Returns the start of a row's sequence, or with BY_KEY its end. If sequences are not packed,
    // it returns `otherwise`.
    DEVICE int bound(int row, int otherwise) const {
        return p.bounds ? p.bounds[u64(2 * head.sequence + BY_KEY) * u32(p.keys) + row] : otherwise;
    }

    static DEVICE Steps steps(int begin, int end, bool are_any) {
        return {warp_uniform(begin), u32(warp_uniform(are_any ? max(end - begin, 0) : 0))};
    }

    // These methods iterate over the steps. In the dkv kernel, a block goes through the queries of
    // each of its query heads in turn.
    DEVICE Step first() const { return {begin, 0}; }
    DEVICE bool has(Step step) const {
        return BY_KEY ? step.head_offset < p.summed_heads : step.column < end;
    }
    DEVICE Step after(Step step) const {
        const bool wraps = BY_KEY && step.column + STEP >= end;
        return {wraps ? begin : step.column + STEP, step.head_offset + wraps};
    }
    template <class Visit> DEVICE void for_each_step(Visit visit) const {
        u32 head_offset = 0;
        do {
            for (int column = begin; column < end; column += STEP) {
                visit(Step{column, head_offset});
            }
        } while (BY_KEY && ++head_offset < p.summed_heads);
    }
    DEVICE Head head_at(Step step) const {
        return {p, head.sequence, head.number + step.head_offset};
    }

    template <class T>
    DEVICE ScoreInputs<T> inputs(const Heads& of_queries, const Heads& of_keys) const {
        const auto queries = head.of<const T>(of_queries, p.queries);
        const auto keys = head.of<const T>(of_keys, p.keys, p.group);
        const auto resident = (BY_KEY ? keys : queries).from(top, 0);
        return {resident, BY_KEY ? queries : keys, of_queries.head_stride};
    }

    static DEVICE bool has(ScoreBits set, int r, int c) { return set >> (r * C + c) & 1; }
    static DEVICE bool has_any(ScoreBits set, int r) { return set >> (r * C) & ((1u << C) - 1); }

    // Returns the steps in which any of the `count` rows from `row` on has a score within its range
    // of columns. In the other steps, all their scores are masked.
    DEVICE Steps needed_by(int row, int count) const {
        return steps(first_column(row) - STEP + 1, end_column(row + count - 1), row < rows());
    }

    DEVICE bool is_fast_path(Step step) const { return fast.has(step); }

    // The scores of a patch that are not masked, and the weights that dropout keeps.
    struct Selection {
        ScoreBits visible = ~ScoreBits(0), kept = ~ScoreBits(0);
    };

    DEVICE Selection select(Step step) const {
        Selection selection;
        if (!is_fast_path(step)) {
            selection.visible = causal_bits(step);
            if (p.is_banded) {
                selection.visible &= band_bits(step);
            }
            if (p.mask.data) {
                selection.visible &= mask_bits(step);
            }
            if (p.dropout.threshold) {
                selection.kept = kept(step);
            }
        }
        return selection;
    }

    // Sets the masked scores to -∞.
    static DEVICE void apply_mask(Scores& scores, ScoreBits visible) {
        if (__any_sync(ALL_LANES, visible != ~ScoreBits(0))) {
            scores.each([&](f32& x, int r, int c) { x = has(visible, r, c) ? x : -INFINITY; });
        }
    }

    // Returns a bit for each of a lane's scores in one row, which is set if it lies before
    // `column`.
    static DEVICE u32 bits_before(Step step, int column) {
        const int distance = min(max(column - step.column - Scores::column(0), 0), STEP);
        return (1u << (distance / 8 * 2 + min(distance % 8, 2))) - 1;
    }

    // Returns the scores that are inside the matrix and that the causal mask allows. In each row
    // they form one range of columns.
    DEVICE ScoreBits causal_bits(Step step) const {
        const auto before = [&](int column) { return bits_before(step, column); };
        ScoreBits set = 0;
#pragma unroll
        for (int r = 0; r < R; r++) {
            const int row = warp_top() + Scores::row(r);
            const u32 range = BY_KEY ? before(p.queries) & ~before(row - p.reach)
                                     : before(min(row + p.reach + 1, p.keys));
            set |= ScoreBits(row < rows() ? range : 0) << (r * C);
        }
        return set;
    }

    // Returns the scores that the window and the packing allow. They cut off the end of each row's
    // range that the causal mask does not.
    DEVICE ScoreBits band_bits(Step step) const {
        ScoreBits set = 0;
#pragma unroll 1
        for (int r = 0; r < R; r++) {
            const int row = warp_top() + Scores::row(r);
            const u32 bits = BY_KEY ? bits_before(step, end_column(row))
                                    : bits_before(step, first_column(row)) ^ ((1u << C) - 1);
            set |= ScoreBits(bits) << (r * C);
        }
        return set;
    }

    // Returns the scores that the user's mask allows. Past an edge, it reads the last byte again,
    // which saves branches. This function and `kept` gather bits in loops that are not fully
    // unrolled, because unrolled loops would cost registers even in launches without a mask or
    // dropout.
    DEVICE ScoreBits mask_bits(Step step) const {
        const u64 row_stride = BY_KEY ? p.mask_key_stride : p.mask.stride;
        const u64 column_stride = BY_KEY ? p.mask.stride : p.mask_key_stride;
        const u8* mask = head_at(step).template of<const u8>(p.mask, 0).data;
        ScoreBits set = 0;
#pragma unroll 1
        for (int r = 0; r < R; r++) {
            const u8* row = mask + u32(min(warp_top() + Scores::row(r), rows() - 1)) * row_stride;
            u32 bits = 0;
#pragma unroll
            for (int c = 0; c < C; c++) {
                const u32 column = min(step.column + Scores::column(c), columns() - 1);
                bits |= u32(row[column * column_stride] != 0) << c;
            }
            set |= ScoreBits(bits) << (r * C);
        }
        return set;
    }

    // Returns the weights that dropout keeps. In each aligned 16 × 16 square, the four words of one
    // Philox block serve two queries that are 8 apart and two keys that are 8 apart. One lane holds
    // all four of those weights, whether or not the scores are transposed.
    DEVICE ScoreBits kept(Step step) const {
        const auto pair_index = [](u32 i) { return i / 16 * 8 + i % 8; };
        const auto pair_count = [](u32 length) { return (length + 15) / 16 * 8; };
        const u64 first_query = u64(head_at(step).index()) * pair_count(p.queries);
        const Mask dropout = p.dropout.with_offset();
        ScoreBits set = 0;
#pragma unroll 2
        for (u32 n = 0; n < R * C / 4; n++) {
            const u32 r = n / (C / 2) * 2;
            const u32 c = n % (C / 2) / 2 * 4 + n % 2;
            const u32 row = pair_index(warp_top() + Scores::row(r));
            const u32 column = pair_index(step.column + Scores::column(c));
            const u64 query = first_query + (BY_KEY ? column : row);
            const uint4 words = dropout.words(query * pair_count(p.keys) + (BY_KEY ? row : column));
            const auto keeps = [&](u32 word) { return u32(word >= p.dropout.threshold); };
            const u32 right = BY_KEY ? words.z : words.y;
            const u32 below = BY_KEY ? words.y : words.z;
            const u32 four =
                keeps(words.x) | keeps(right) << 2 | keeps(below) << C | keeps(words.w) << (C + 2);
            set |= ScoreBits(four) << (r * C + c);
        }
        return set;
    }

    // Returns the factor by which dropout multiplies a weight.
    DEVICE f32 dropout_factor(ScoreBits kept, int r, int c) const {
        return has(kept, r, c) ? p.dropout.scale : 0.0f;
    }
};
