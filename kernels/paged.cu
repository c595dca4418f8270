// Stores keys and values in pages of PAGE tokens, and computes the attention of new tokens to them.
// A page is [layers, 2, PAGE, heads, stride], with the keys before the values. The stride is the
// head size padded with zeros to a multiple of 8, so that every load is a whole vector.
//
// Attention splits a sequence into runs of RUN positions, so that one long sequence fills the GPU.
// `paged_attention` computes a softmax within each run, and `paged_join` combines the runs. The
// order of every sum depends only on the token's position, and never on the rest of the batch.
#include "vector.cuh"

// These are mirrored in src/ops/paged/cuda.rs.
constexpr int PAGE = 8;
constexpr int RUN = 64;
constexpr int MOST_WARPS = 8;
constexpr int STORE_THREADS = 128;
constexpr int JOIN_WARPS = 4;

// Mirrors `Pages` in src/ops/paged/cuda.rs.
struct Pages {
    // Each sequence has a row with its length, counting the new tokens, and its pages' addresses.
    const u64* table;
    u32 table_width, new_tokens, layer, heads, size, stride;

    DEVICE const u64* sequence(u32 token) const {
        return table + u64(token / new_tokens) * table_width;
    }
    DEVICE u32 position(u32 token) const {
        return u32(sequence(token)[0]) - new_tokens + token % new_tokens;
    }
    DEVICE void* page(u32 token, u32 position) const {
        return reinterpret_cast<void*>(sequence(token)[1 + position / PAGE]);
    }
    DEVICE u32 width() const { return heads * stride; }
    // The offsets of this layer's keys and values in a page.
    DEVICE u64 keys() const { return u64(layer) * 2 * PAGE * width(); }
    DEVICE u64 values() const { return keys() + u64(PAGE) * width(); }
};

// A tensor of [tokens, heads, size] whose last axis is contiguous. Mirrors `Heads` there.
struct Heads {
    Floats array;
    u64 token_stride, head_stride;

    DEVICE Pack<f32> load(u32 token, u32 head, u32 column, u32 size) const {
        return array.load(token * token_stride + head * head_stride + column, i64(size) - column);
    }
};

// The results of the runs, for the tokens from `first_token` on. Mirrors `Runs` there.
struct Runs {
    // It is [tokens, query heads, runs, 2 + size]. A run's result is its highest score, the sum of
    // its weights, and the weighted sum of its values. The weights are e^(score - highest).
    f32* data;
    u32 first_token, query_heads, runs, size;

    DEVICE f32* at(u32 token, u32 head, u32 run) const {
        return data + ((u64(token - first_token) * query_heads + head) * runs + run) * (2 + size);
    }
};

// A thread stores four columns of one new token (block x) and of its keys or its values (block z).
// It uses no shared memory.
KERNEL(STORE_THREADS) paged_store(Pages pages, DType dtype, Heads k, Heads v) {
    const u32 token = blockIdx.x;
    const u32 column = (blockIdx.y * STORE_THREADS + threadIdx.x) * PACK;
    if (column >= pages.width())
        return;
    const Heads from = blockIdx.z == 0 ? k : v;
    const Pack<f32> x = from.load(token, column / pages.stride, column % pages.stride, pages.size);
    const u32 position = pages.position(token);
    const u64 part = blockIdx.z == 0 ? pages.keys() : pages.values();
    const Floats page = {pages.page(token, position), dtype};
    page.store(part + u64(position % PAGE) * pages.width() + column, x, PACK);
}

// Eight columns of the keys or the values in one page, as a lane holds them.
template <class T> struct Patch {
    Vector<T> rows[PAGE];

    // Loads the first `count` rows, and makes the others zero.
    DEVICE Patch(const T* from, u32 row_stride, i32 count) {
        EACH_OF(row, PAGE)
        rows[row] = Vector<T>::load_if(row < count, from + u64(row) * row_stride);
    }

    DEVICE void widen_into(f32 (&wide)[PAGE][VECTOR]) {
        EACH_OF(row, PAGE) EACH_OF(i, VECTOR) wide[row][i] = rows[row].widened(i);
    }
};

// Adds up the first N numbers of two lanes that are `distance` apart. The lower lane ends with the
// first half of the sums and the upper lane with the second, which takes half the usual shuffles.
template <int N> DEVICE void add_and_halve(f32 (&x)[8], u32 distance) {
    const bool is_upper = threadIdx.x & distance;
    EACH_OF(i, N / 2) {
        const f32 kept = is_upper ? x[i + N / 2] : x[i];
        const f32 sent = is_upper ? x[i] : x[i + N / 2];
        x[i] = kept + __shfl_xor_sync(ALL_LANES, sent, distance);
    }
}

// What one warp keeps in shared memory for one query head.
struct alignas(16) Scratch {
    f32 query[WARP];
    f32 scores[RUN];
};
static_assert(sizeof(Scratch) == 384, "SCRATCH_BYTES in src/ops/paged/cuda.rs");

// A block takes one run of one new token (x), and up to `together` query heads that share their
// keys and values (y), which it reads once for all of them. A warp takes 32 columns of the head,
// and each of its lanes 8 of those columns in one page, so a lane has 16 loads in flight. A head
// of over 256 columns has a block for every 256 (z), each of which computes the whole scores.
//
// Shared memory is a `Scratch` for each query head and warp. A warp leaves there its columns' part
// of the scores, and the weights then replace the first warp's part.
template <class T> DEVICE void attend(Pages pages, Heads q, Runs out, u32 together, f32 scale) {
    extern __shared__ Scratch scratch[];
    const u32 lane = threadIdx.x % WARP;
    const u32 warp = threadIdx.x / WARP;
    const u32 warps = blockDim.x / WARP;
    const u32 token = out.first_token + blockIdx.x / out.runs;
    const u32 run = blockIdx.x % out.runs;
    const i32 visible = i32(pages.position(token) + 1 - run * RUN);
    if (visible <= 0)
        return;

    const u32 group = out.query_heads / pages.heads;
    const u32 parts = gridDim.y / pages.heads;
    const u32 shared_head = blockIdx.y / parts;
    const u32 skipped = blockIdx.y % parts * together;
    const u32 first_head = shared_head * group + skipped;
    const u32 heads = min(together, group - skipped);

    const u32 first_row = lane / 4 * PAGE;
    const u32 inside = lane % 4 * VECTOR;
    const i32 rows = visible - i32(first_row);
    const T* page = rows > 0 ? static_cast<T*>(pages.page(token, run * RUN + first_row)) : nullptr;
    const auto patch = [&](u64 part, u32 slab) {
        const T* from = page + part + shared_head * pages.stride + slab + inside;
        return Patch<T>(from, pages.width(), slab + inside < pages.stride ? rows : 0);
    };
    const u32 value_slab = (blockIdx.z * warps + warp) * WARP;
    Patch<T> values = patch(pages.values(), value_slab);

    f32 wide[PAGE][VECTOR];
#pragma unroll 1
    for (u32 slab = warp * WARP; slab < pages.size; slab += warps * WARP) {
        Patch<T> keys = patch(pages.keys(), slab);
        __syncwarp();
#pragma unroll 1
        for (u32 head = lane / 8; head < heads; head += WARP / 8) {
            const u32 column = lane % 8 * PACK;
            *reinterpret_cast<Pack<f32>*>(scratch[head * warps + warp].query + column) =
                q.load(token, first_head + head, slab + column, pages.size);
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
            const float2 earlier = slab == warp * WARP ? float2{} : scores;
            scores = {earlier.x + dots[0], earlier.y + dots[1]};
        }
    }
    __syncthreads();

    // The warps share out the query heads, and a lane has two positions.
#pragma unroll 1
    for (u32 head = warp; head < heads; head += warps) {
        float2 sum = {};
#pragma unroll 1
        for (u32 other = 0; other < warps; other++) {
            const float2 part =
                reinterpret_cast<float2*>(scratch[head * warps + other].scores)[lane];
            sum = {sum.x + part.x, sum.y + part.y};
        }
        const f32 even = i32(2 * lane) < visible ? sum.x * scale : -INFINITY;
        const f32 odd = i32(2 * lane + 1) < visible ? sum.y * scale : -INFINITY;
        const f32 highest = warp_max(fmaxf(even, odd));
        // A run whose scores are all -inf weighs nothing.
        const f32 base = highest == -INFINITY ? 0 : highest;
        const float2 weights = {expf(even - base), expf(odd - base)};
        reinterpret_cast<float2*>(scratch[head * warps].scores)[lane] = weights;
        const f32 total = warp_sum(weights.x + weights.y);
        if (lane < 2 && blockIdx.z == 0)
            out.at(token, first_head + head, run)[lane] = lane == 0 ? highest : total;
    }
    __syncthreads();

    values.widen_into(wide);
    const u32 column = value_slab + inside + lane / 4;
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
    KERNEL(MOST_WARPS* WARP, 1)                                                                    \
    paged_attention_##T(Pages pages, Heads q, Runs out, u32 together, f32 scale) {                 \
        attend<T>(pages, q, out, together, scale);                                                 \
    }

ATTENTION(f16)
ATTENTION(bf16)
ATTENTION(f32)

// A block joins the runs of one query head of one token (x), for 32 columns (y). Its warps take the
// runs in turn, and leave their sums in shared memory, which the first warp adds up.
KERNEL(JOIN_WARPS* WARP, 8) paged_join(Pages pages, Runs runs, Floats out) {
    // A warp loads this many runs before it uses any.
    constexpr int AHEAD = 8;
    __shared__ float2 parts[JOIN_WARPS][WARP];
    const u32 lane = threadIdx.x % WARP;
    const u32 warp = threadIdx.x / WARP;
    const u32 token = runs.first_token + blockIdx.x / runs.query_heads;
    const u32 head = blockIdx.x % runs.query_heads;
    const u32 column = blockIdx.y * WARP + lane;
    const u32 count = pages.position(token) / RUN + 1;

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
