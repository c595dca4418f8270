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
    u32 group; // How many query heads share a head of k and v.
    u32 heads;
    i32 queries, keys, head_size;
    i32 reach; // Query i sees keys up to i + reach.
    f32 scale;
    u32 summed_heads; // How many query heads of a group one block adds into its dk and dv.
};

// How one launch shares out its work. None of this changes a result.
struct Schedule {
    u32 bands;          // The blocks that cover the rows of one head.
    u32 all_heads;      // The heads that have blocks, in the whole batch.
    u32 heads_together; // This many heads run side by side, with their longest bands first.
    u32 stages;         // The length of the ring in shared memory, for an engine that has one.
    u32 overlaps; // Nonzero if Hopper's kernel may start before the one ahead of it has ended.
};

struct Gradients {
    Heads out, q, k, v;
    // Null, or for each of q, k and v the FP32 sums of every SUMMED_ROWS rows of its gradient.
    Heads q_sums, k_sums, v_sums;
    f32* statistics; // What the dq kernel leaves for the dkv kernel; see attention_statistics.cuh.
};

constexpr int SUMMED_ROWS = 64;

// One query head of one sequence.
struct Head {
    const Attention& p;
    u32 sequence, number;

    // This head's matrix in a tensor that has one head for every `group` query heads.
    template <class T> DEVICE Matrix<T> of(const Heads& t, int length, u32 group = 1) const {
        const u64 offset = sequence * t.batch_stride + number / group * t.head_stride;
        return {static_cast<T*>(t.data) + offset, t.stride, length, p.head_size};
    }

    // This head's place among all heads of the batch.
    DEVICE u32 index() const { return sequence * p.heads + number; }

    // This head's part of an array with a number for each query.
    DEVICE f32* of(f32* numbers) const { return numbers + u64(index()) * u32(p.queries); }
};

// One step of a block's walk.
struct Step {
    i32 column; // The first column of scores.
    u32 member; // The query head, counted from the block's first. It is 0 where rows are queries.
};

// Two matrices whose product own·otherᵀ has the shape of a block's scores.
template <class T> struct Factors {
    Matrix<const T> own, other;
    u64 member_stride;

    DEVICE Matrix<const T> other_at(Step step) const {
        Matrix<const T> matrix = other.from(step.column, 0);
        matrix.data += step.member * member_stride;
        return matrix;
    }
};

enum class Pass { FORWARD, DQ, DKV };

// How a kernel cuts up the scores. A warpgroup of four warps owns ROWS rows, and walks along them
// STEP columns at a time. Rows are queries and columns keys, or the other way round if BY_KEY.
//
// The kernel takes heads of up to DEPTH, or of any size if that is 0. A block computes WIDTH
// columns of the result, so a wider head is sliced among blocks.
template <Pass KIND, int HEAD_SIZE, int RESULT_WIDTH, int ROWS_PER_WARP, int COLUMNS_PER_STEP>
struct Tiling {
    static constexpr Pass PASS = KIND;
    static constexpr int DEPTH = HEAD_SIZE, WIDTH = RESULT_WIDTH, STEP = COLUMNS_PER_STEP;
    static constexpr int WARP_ROWS = ROWS_PER_WARP, ROWS = 4 * WARP_ROWS, THREADS = 4 * WARP;
    static constexpr bool BY_KEY = PASS == Pass::DKV;
    // A head that ends within this size, as 80, 96 and 192 do, can skip a quarter of a product.
    static constexpr int SHORT = DEPTH == 64 ? DEPTH : DEPTH / 4 * 3;
    // How many products give scores: q·kᵀ, and in the backward pass dout·vᵀ too.
    static constexpr int OWN = PASS == Pass::FORWARD ? 1 : 2;
    // A warp's room in shared memory for the statistics of one step's queries.
    static constexpr int STATISTICS_BYTES = BY_KEY ? 2 * STEP * sizeof(f32) : 0;

    using Scores = Sums<WARP_ROWS, STEP>;
    using Result = Sums<WARP_ROWS, WIDTH>;
};

// A number on which a warp's lanes agree. The shuffle shows the compiler so, which makes branches
// on it uniform. The compiler must also keep it, where it would compute it again at every step.
template <class Number> DEVICE Number uniform(Number x) { return __shfl_sync(ALL_LANES, x, 0); }

// An unsigned integer with room for this many bits.
template <int BITS> struct BitSet {
    using Type = u32;
};
template <> struct BitSet<64> {
    using Type = u64;
};

// A block's rows of scores. A warp's part of one step is a patch. A Set of a lane's scores in a
// patch has bit r·C + c for Scores::at[r][c].
template <class Tiling> struct Band {
    using Scores = typename Tiling::Scores;
    static constexpr int ROWS = Tiling::ROWS, WARP_ROWS = Tiling::WARP_ROWS, STEP = Tiling::STEP;
    static constexpr int R = Scores::R, C = Scores::C;
    static constexpr bool BY_KEY = Tiling::BY_KEY;
    static constexpr int QUERIES = BY_KEY ? STEP : WARP_ROWS, KEYS = BY_KEY ? WARP_ROWS : STEP;
    static_assert(R * C <= 64);
    using Set = typename BitSet<R * C>::Type;

    const Attention& p;
    Head head;      // The block's first query head.
    i32 top;        // The block's first row.
    i32 warp;       // This warp's number in the block.
    i32 slice;      // The first column of the result.
    i32 begin, end; // The columns outside these hold no visible score.
    // The steps that start in this range of columns are plain for this warp: they hide none of its
    // scores, there is no dropout, and the scale is positive. One test then spares them all that.
    i32 plain_begin;
    u32 plain_count;

    // The blocks of a few heads are neighbours, so that they find their tensors in L2. Under a
    // causal mask the longest bands start first, so that the last blocks to finish are short ones.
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
        warp = uniform(warp_index());
        begin = BY_KEY ? max(top - p.reach, 0) / STEP * STEP : 0;
        end = BY_KEY ? p.queries : uniform(min(top + block_rows + p.reach, p.keys));

        plain_begin = BY_KEY ? uniform(max(warp_top() + WARP_ROWS - 1 - p.reach, 0)) : 0;
        const int last = BY_KEY ? p.queries : min(warp_top() + p.reach + 1, p.keys);
        const bool can_be_plain = !p.mask.data && !p.dropout.threshold && p.scale > 0.0f &&
                                  warp_top() + WARP_ROWS <= rows();
        plain_count = uniform(can_be_plain ? max(last - STEP + 1 - plain_begin, 0) : 0);
    }

    static DEVICE int warps() { return blockDim.x / WARP; }
    DEVICE int rows() const { return BY_KEY ? p.keys : p.queries; }
    DEVICE int columns() const { return BY_KEY ? p.queries : p.keys; }
    DEVICE int warp_row() const { return warp * WARP_ROWS; }
    DEVICE int warp_top() const { return top + warp_row(); }

    // By key, a block walks over the queries of each of its heads in turn.
    DEVICE Step first() const { return {begin, 0}; }
    DEVICE bool has(Step step) const {
        return BY_KEY ? step.member < p.summed_heads : step.column < end;
    }
    DEVICE Step after(Step step) const {
        const bool wraps = BY_KEY && step.column + STEP >= end;
        return {wraps ? begin : step.column + STEP, step.member + wraps};
    }
    template <class Visit> DEVICE void walk(Visit visit) const {
        u32 member = 0;
        do {
            for (int column = begin; column < end; column += STEP) {
                visit(Step{column, member});
            }
        } while (BY_KEY && ++member < p.summed_heads);
    }
    DEVICE Head head_at(Step step) const { return {p, head.sequence, head.number + step.member}; }

    template <class T>
    DEVICE Factors<T> factors(const Heads& of_queries, const Heads& of_keys) const {
        const auto queries = head.of<const T>(of_queries, p.queries);
        const auto keys = head.of<const T>(of_keys, p.keys, p.group);
        const auto own = (BY_KEY ? keys : queries).from(top, 0);
        return {own, BY_KEY ? queries : keys, of_queries.head_stride};
    }

    static DEVICE bool has(Set set, int r, int c) { return set >> (r * C + c) & 1; }
    static DEVICE bool has_any(Set set, int r) { return set >> (r * C) & ((1u << C) - 1); }

    // The `count` rows from `row` on see nothing in the steps past this edge: those that start at
    // it or later, or by key those that start before it.
    DEVICE int edge(int row, int count) const {
        if (row >= rows()) {
            return BY_KEY ? end : 0;
        }
        return BY_KEY ? row - p.reach - STEP + 1 : row + count + p.reach;
    }
    static DEVICE bool is_past(Step step, int edge) { return (step.column < edge) == BY_KEY; }
    DEVICE bool is_hidden(Step step) const { return is_past(step, edge(warp_top(), WARP_ROWS)); }

    DEVICE bool is_plain(Step step) const { return u32(step.column - plain_begin) < plain_count; }

    // The scores of a patch that count, and those that dropout keeps.
    struct Selection {
        Set visible = ~Set(0), kept = ~Set(0);
    };

    DEVICE Selection select(Step step) const {
        Selection selection;
        if (!is_plain(step)) {
            selection.visible = within_reach(step.column);
            if (p.mask.data) {
                selection.visible &= allowed(step);
            }
            if (p.dropout.threshold) {
                selection.kept = kept(step);
            }
        }
        return selection;
    }

    // Turns the scores that do not count into -∞.
    static DEVICE void hide(Scores& scores, Set visible) {
        if (__any_sync(ALL_LANES, visible != ~Set(0))) {
            scores.each([&](f32& x, int r, int c) { x = has(visible, r, c) ? x : -INFINITY; });
        }
    }

    // The scores that exist and that causality allows: in each row, a range of columns.
    DEVICE Set within_reach(int first_column) const {
        const auto before = [&](int column) {
            const int distance = min(max(column - first_column - Scores::column(0), 0), STEP);
            return (1u << (distance / 8 * 2 + min(distance % 8, 2))) - 1;
        };
        Set set = 0;
#pragma unroll
        for (int r = 0; r < R; r++) {
            const int row = warp_top() + Scores::row(r);
            const u32 range = BY_KEY ? before(p.queries) & ~before(row - p.reach)
                                     : before(min(row + p.reach + 1, p.keys));
            set |= Set(row < rows() ? range : 0) << (r * C);
        }
        return set;
    }

    // The scores that the mask allows. Past an edge it rereads the last byte, which saves branches.
    // This loop and the next gather bits and stay rolled: unrolled over the scores, they would cost
    // registers even where there is no mask or dropout.
    DEVICE Set allowed(Step step) const {
        const u64 row_stride = BY_KEY ? p.mask_key_stride : p.mask.stride;
        const u64 column_stride = BY_KEY ? p.mask.stride : p.mask_key_stride;
        const u8* mask = head_at(step).template of<const u8>(p.mask, 0).data;
        Set set = 0;
#pragma unroll 1
        for (int r = 0; r < R; r++) {
            const u8* row = mask + u32(min(warp_top() + Scores::row(r), rows() - 1)) * row_stride;
            u32 bits = 0;
#pragma unroll
            for (int c = 0; c < C; c++) {
                const u32 column = min(step.column + Scores::column(c), columns() - 1);
                bits |= u32(row[column * column_stride] != 0) << c;
            }
            set |= Set(bits) << (r * C);
        }
        return set;
    }

    // The weights that dropout keeps. In each aligned 16 × 16 square, one Philox block serves two
    // queries and two keys, each pair 8 apart. One lane holds all four, whichever way the rows run.
    DEVICE Set kept(Step step) const {
        const auto fold = [](u32 i) { return i / 16 * 8 + i % 8; };
        const auto folded = [](u32 length) { return (length + 15) / 16 * 8; };
        const u64 first_query = u64(head_at(step).index()) * folded(p.queries);
        const Mask dropout = p.dropout.now();
        Set set = 0;
#pragma unroll 2
        for (u32 n = 0; n < R * C / 4; n++) {
            const u32 r = n / (C / 2) * 2, c = n % (C / 2) / 2 * 4 + n % 2;
            const u32 row = fold(warp_top() + Scores::row(r));
            const u32 column = fold(step.column + Scores::column(c));
            const u64 query = first_query + (BY_KEY ? column : row);
            const uint4 words = dropout.words(query * folded(p.keys) + (BY_KEY ? row : column));
            const auto keeps = [&](u32 word) { return u32(word >= p.dropout.threshold); };
            const u32 right = BY_KEY ? words.z : words.y, below = BY_KEY ? words.y : words.z;
            const u32 four =
                keeps(words.x) | keeps(right) << 2 | keeps(below) << C | keeps(words.w) << (C + 2);
            set |= Set(four) << (r * C + c);
        }
        return set;
    }

    // What dropout multiplies a weight by.
    DEVICE f32 dropout_factor(Set kept, int r, int c) const {
        return has(kept, r, c) ? p.dropout.scale : 0.0f;
    }
};
