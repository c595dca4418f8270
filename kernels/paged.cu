// A paged KV cache. These kernels store keys and values in pages of PAGE tokens, and compute the
// attention of new tokens to them. A page is [layers, 2, PAGE, heads, stride], with the keys before
// the values. The stride is the head size padded with zeros to a multiple of 8, so that every load
// is a whole vector.
//
// As in Flash-Decoding, attention splits a sequence into runs of RUN positions, so that even one
// long sequence fills the GPU. `paged_attention` computes a softmax within each run, and
// `paged_join` combines the runs. The order of every sum depends only on the token's position, and
// never on the rest of the batch. Under a sliding window, a token has only the runs that its window
// touches, and reads no page that lies wholly before the window. The comment on each kernel gives
// its blocks, warps and shared memory.
#include "vector.cuh"

// These constants are mirrored in src/ops/paged/.
constexpr int PAGE = 8;
constexpr int RUN = 64;
constexpr int MAX_WARPS = 8;
constexpr int STORE_THREADS = 128;
constexpr int JOIN_WARPS = 4;

// One layer's view of the cache. It mirrors `Pages` in src/ops/paged/. The argument `token` of its
// methods is an index among the new tokens of the whole batch.
struct Pages {
    // The page table has a row for each sequence. A row holds the sequence's length, including the
    // new tokens, and then the addresses of its pages.
    const u64* table;
    u32 table_width;
    u32 new_tokens;
    u32 layer;
    u32 heads;
    u32 size;
    u32 stride;
    u64 window; // The most positions that a token attends to, its own among them.

    DEVICE const u64* sequence(u32 token) const {
        return table + u64(token / new_tokens) * table_width;
    }
    DEVICE u32 position(u32 token) const {
        return u32(sequence(token)[0]) - new_tokens + token % new_tokens;
    }
    // Returns the first position that the token at `position` attends to.
    DEVICE u32 first_seen(u32 position) const {
        return position < window ? 0 : position + 1 - u32(window);
    }
    DEVICE void* page(u32 token, u32 position) const {
        return reinterpret_cast<void*>(sequence(token)[1 + position / PAGE]);
    }
    DEVICE u32 width() const { return heads * stride; }
    // These return the offsets of this layer's keys and of its values within a page.
    DEVICE u64 keys() const { return u64(layer) * 2 * PAGE * width(); }
    DEVICE u64 values() const { return keys() + u64(PAGE) * width(); }
};

// A tensor [tokens, heads, size] whose last axis is contiguous. It mirrors `Heads` in
// src/ops/paged/.
struct Heads {
    FloatArray array;
    u64 token_stride, head_stride;

    DEVICE Pack<f32> load(u32 token, u32 head, u32 column, u32 size) const {
        return array.load(token * token_stride + head * head_stride + column, i64(size) - column);
    }
};

// The partial results of the runs, for the tokens from `first_token` on. It mirrors `Runs` in
// src/ops/paged/.
struct Runs {
    // `data` is [tokens, query heads, runs, 2 + size]. A run's result is its highest score, the sum
    // of its weights, and the weighted sum of its values. The weights are e^(score - highest).
    // Runs are counted from the first that a token attends to.
    f32* data;
    u32 first_token;
    u32 query_heads;
    u32 runs;
    u32 size;

    DEVICE f32* at(u32 token, u32 head, u32 run) const {
        return data + ((u64(token - first_token) * query_heads + head) * runs + run) * (2 + size);
    }
};

// Writes the new keys and values into their pages. A thread stores four columns of one token
// (blockIdx.x), from its keys or from its values (blockIdx.z). There is no shared memory.
KERNEL(STORE_THREADS) paged_store(Pages pages, DType dtype, Heads k, Heads v) {
    const u32 token = blockIdx.x;
    const u32 column = (blockIdx.y * STORE_THREADS + threadIdx.x) * PACK;
    if (column >= pages.width())
        return;
    const Heads from = blockIdx.z == 0 ? k : v;
    const Pack<f32> x = from.load(token, column / pages.stride, column % pages.stride, pages.size);
    const u32 position = pages.position(token);
    const u64 part = blockIdx.z == 0 ? pages.keys() : pages.values();
    const FloatArray page = {pages.page(token, position), dtype};
    page.store(part + u64(position % PAGE) * pages.width() + column, x, PACK);
}

// Eight columns of the keys or of the values in one page, in the registers of one lane.
template <class T> struct PageSlice {
    Vector<T> rows[PAGE];

    // Loads the first `count` rows, and makes the others zero.
    DEVICE PageSlice(const T* from, u32 row_stride, i32 count) {
        EACH_OF(row, PAGE)
        rows[row] = Vector<T>::load_if(row < count, from + u64(row) * row_stride);
    }

    DEVICE void widen_into(f32 (&wide)[PAGE][VECTOR]) {
        EACH_OF(row, PAGE) EACH_OF(i, VECTOR) wide[row][i] = rows[row].widened(i);
    }
};

// Adds the first N numbers of two lanes that are `distance` apart. The lower lane ends with the
// first half of the sums and the upper lane with the second half. This takes half as many shuffles
// as giving all the sums to both.
template <int N> DEVICE void add_and_halve(f32 (&x)[8], u32 distance) {
    const bool is_upper = threadIdx.x & distance;
    EACH_OF(i, N / 2) {
        const f32 kept = is_upper ? x[i + N / 2] : x[i];
        const f32 sent = is_upper ? x[i] : x[i + N / 2];
        x[i] = kept + __shfl_xor_sync(ALL_LANES, sent, distance);
    }
}

// The shared memory of one warp for one query head.
struct alignas(16) Scratch {
    f32 query[WARP];
    f32 scores[RUN];
};
static_assert(sizeof(Scratch) == 384, "SCRATCH_BYTES in src/ops/paged/");

// Computes attention within each run. A block takes one run of one new token (blockIdx.x), and up
// to `block_heads` query heads that share their keys and values (blockIdx.y), which it reads once
// for all of them. A warp takes 32 columns of the head, and each of its lanes takes 8 of those
// columns in one page, so a lane has 16 loads in flight. A head of more than 256 columns has a
// block for every 256 (blockIdx.z), and each of those blocks computes all the scores.
//
// Shared memory holds a `Scratch` for each query head and warp. Each warp writes there the partial
// scores from its own columns. The softmax weights then replace the first warp's partial scores.
template <class T> DEVICE void attend(Pages pages, Heads q, Runs out, u32 block_heads, f32 scale) {
    extern __shared__ Scratch scratch[];
    const u32 lane = lane_index();
    const u32 warp = warp_index();
    const u32 warps = blockDim.x / WARP;
    const u32 token = out.first_token + blockIdx.x / out.runs;
    const u32 run = blockIdx.x % out.runs;
    const u32 position = pages.position(token);
    const u32 first_seen = pages.first_seen(position);
    const u32 start = (first_seen / RUN + run) * RUN;
    // The token attends to the positions of the run from `hidden` on, and below `visible`.
    const i32 hidden = i32(first_seen - start);
    const i32 visible = i32(position + 1 - start);
    if (visible <= 0)
        return;

    const u32 group = out.query_heads / pages.heads;
    const u32 parts = gridDim.y / pages.heads;
    const u32 kv_head = blockIdx.y / parts;
    const u32 skipped = blockIdx.y % parts * block_heads;
    const u32 first_head = kv_head * group + skipped;
    const u32 heads = min(block_heads, group - skipped);

    const u32 first_row = lane / 4 * PAGE;
    const u32 inside = lane % 4 * VECTOR;
    const i32 rows = i32(first_row) + PAGE > hidden ? visible - i32(first_row) : 0;
    const T* page = rows > 0 ? static_cast<T*>(pages.page(token, start + first_row)) : nullptr;
    const auto load_slice = [&](u64 part, u32 first_column) {
        const T* from = page + part + kv_head * pages.stride + first_column + inside;
        return PageSlice<T>(from, pages.width(), first_column + inside < pages.stride ? rows : 0);
    };
    const u32 first_value_column = (blockIdx.z * warps + warp) * WARP;
    PageSlice<T> values = load_slice(pages.values(), first_value_column);

    // First, each warp multiplies the queries by its columns of the keys.
    f32 wide[PAGE][VECTOR];
#pragma unroll 1
    for (u32 first_column = warp * WARP; first_column < pages.size; first_column += warps * WARP) {
        PageSlice<T> keys = load_slice(pages.keys(), first_column);
        __syncwarp();
#pragma unroll 1
        for (u32 head = lane / 8; head < heads; head += WARP / 8) {
            const u32 column = lane % 8 * PACK;
            *reinterpret_cast<Pack<f32>*>(scratch[head * warps + warp].query + column) =
                q.load(token, first_head + head, first_column + column, pages.size);
        }
        __syncwarp();
        keys.widen_into(wide);
#pragma unroll 1
        for (u32 head = 0; head < heads; head++) {
            Scratch& own = scratch[head * warps + warp];
            const auto query = *reinterpret_cast<Pack<f32, VECTOR>*>(own.query + inside);
            f32 dots[PAGE] = {};
            EACH_OF(row, PAGE) {
                EACH_OF(i, VECTOR) dots[row] = fmaf(query[i], wide[row][i], dots[row]);
            }
            add_and_halve<8>(dots, 2);
            add_and_halve<4>(dots, 1);
            float2& scores = reinterpret_cast<float2*>(own.scores)[lane];
            const float2 earlier = first_column == warp * WARP ? float2{} : scores;
            scores = {earlier.x + dots[0], earlier.y + dots[1]};
        }
    }
    __syncthreads();

    // Next comes the softmax. The warps take turns at the query heads, and a lane has two
    // positions.
#pragma unroll 1
    for (u32 head = warp; head < heads; head += warps) {
        float2 sum = {};
#pragma unroll 1
        for (u32 other = 0; other < warps; other++) {
            const float2 part =
                reinterpret_cast<float2*>(scratch[head * warps + other].scores)[lane];
            sum = {sum.x + part.x, sum.y + part.y};
        }
        const auto sees = [&](i32 i) { return hidden <= i && i < visible; };
        const f32 even = sees(2 * lane) ? sum.x * scale : -INFINITY;
        const f32 odd = sees(2 * lane + 1) ? sum.y * scale : -INFINITY;
        const f32 highest = warp_max(fmaxf(even, odd));
        // If all the scores of a run are -inf, its weights must be 0 and not NaN.
        const f32 base = highest == -INFINITY ? 0 : highest;
        const float2 weights = {expf(even - base), expf(odd - base)};
        reinterpret_cast<float2*>(scratch[head * warps].scores)[lane] = weights;
        const f32 total = warp_sum(weights.x + weights.y);
        if (lane < 2 && blockIdx.z == 0)
            out.at(token, first_head + head, run)[lane] = lane == 0 ? highest : total;
    }
    __syncthreads();

    // Finally, each warp sums its columns of the values with those weights.
    values.widen_into(wide);
    const u32 column = first_value_column + inside + lane / 4;
#pragma unroll 1
    for (u32 head = 0; head < heads; head++) {
        const auto weights =
            *reinterpret_cast<Pack<f32, PAGE>*>(scratch[head * warps].scores + first_row);
        f32 sums[VECTOR] = {};
        EACH_OF(row, PAGE) EACH_OF(i, VECTOR) sums[i] = fmaf(weights[row], wide[row][i], sums[i]);
        add_and_halve<8>(sums, 16);
        add_and_halve<4>(sums, 8);
        add_and_halve<2>(sums, 4);
        if (column < pages.size)
            out.at(token, first_head + head, run)[2 + column] = sums[0];
    }
}

#define ATTENTION(T)                                                                               \
    KERNEL(MAX_WARPS* WARP, 1)                                                                     \
    paged_attention_##T(Pages pages, Heads q, Runs out, u32 block_heads, f32 scale) {              \
        attend<T>(pages, q, out, block_heads, scale);                                              \
    }

ATTENTION(f16)
ATTENTION(bf16)
ATTENTION(f32)

// Rescales the runs to their common highest score, and adds them up. A block takes 32 columns
// (blockIdx.y) of one query head of one token (blockIdx.x). Its warps take turns at the runs, and
// leave their sums in shared memory, where the first warp adds them up.
KERNEL(JOIN_WARPS* WARP, 8) paged_join(Pages pages, Runs runs, FloatArray out) {
    // A warp loads this many runs before it uses any.
    constexpr int AHEAD = 8;
    __shared__ float2 parts[JOIN_WARPS][WARP];
    const u32 lane = lane_index();
    const u32 warp = warp_index();
    const u32 token = runs.first_token + blockIdx.x / runs.query_heads;
    const u32 head = blockIdx.x % runs.query_heads;
    const u32 column = blockIdx.y * WARP + lane;
    const u32 position = pages.position(token);
    const u32 count = position / RUN - pages.first_seen(position) / RUN + 1;

    f32 highest = -INFINITY;
#pragma unroll 2
    for (u32 run = lane; run < count; run += WARP) {
        highest = fmaxf(highest, runs.at(token, head, run)[0]);
    }
    highest = warp_max(highest);

    f32 total = 0;
    f32 sum = 0;
#pragma unroll 1
    for (u32 first = warp; first < count; first += AHEAD * JOIN_WARPS) {
        f32 loaded[AHEAD][3];
        EACH_OF(i, AHEAD) {
            const u32 run = first + i * JOIN_WARPS;
            const f32* result = runs.at(token, head, run);
            loaded[i][0] = load_if<f32>(run < count, result);
            loaded[i][1] = load_if<f32>(run < count, result + 1);
            loaded[i][2] = load_if<f32>(run < count && column < runs.size, result + 2 + column);
        }
        EACH_OF(i, AHEAD) {
            const f32 factor = first + i * JOIN_WARPS < count ? expf(loaded[i][0] - highest) : 0;
            total = fmaf(loaded[i][1], factor, total);
            sum = fmaf(loaded[i][2], factor, sum);
        }
    }
    parts[warp][lane] = {total, sum};
    __syncthreads();
    if (warp > 0 || column >= runs.size)
        return;
    EACH_OF(other, JOIN_WARPS - 1) {
        total += parts[other + 1][lane].x;
        sum += parts[other + 1][lane].y;
    }
    const u64 at = (u64(token) * runs.query_heads + head) * runs.size + column;
    out.store(at, Pack<f32>{sum / total}, 1);
}
