// Looks up rows of an embedding table by id, and computes the table's gradient. The host has
// already checked the ids. A position is an index into the list of ids.
//
// In the lookup, a warp copies one row, or several narrow ones, and there is no shared memory.
//
// The gradient adds the row at each position to the table's row for that position's id. Atomics
// would add in a different order on each run. So the gradient is a segmented reduction in three
// steps, whose order depends only on the ids:
//
// 1. Sort the positions by id. A block sorts a tile of keys in shared memory, and further launches
//    merge the sorted lists, WAYS at a time. Equal ids then form a run.
// 2. Cut the sorted list into segments of SEGMENT keys. A warp sums each run of one segment, for 32
//    packs of columns, and adds the sum to the table. If the first run began in an earlier segment,
//    its sum is set aside instead, as the segment's carry.
// 3. For each run that has carries, a block sums them and adds the sum to the table. Shared memory
//    holds the partial sum of each of its warps.
//
// A frequent id adds to no warp's work, except that there are more carries to sum.
//
// The same steps serve `index_add` and `scatter_add`. Integers give one result in any order, so the
// two kernels on integers at the end of this file use atomics, with a thread for each element.
#include "packs.cuh"
#include "sort.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int SEGMENT = 64;
// The number of rows that a warp has in flight.
constexpr int BATCH = 8;

// A group of `lanes` lanes, which is a power of two, copies one row.
template <class C>
DEVICE void gather(AnyArray table, const i64* ids, AnyArray out, u32 positions, u32 width,
                   u32 lanes) {
    const u32 position = blockIdx.x * (THREADS / lanes) + threadIdx.x / lanes;
    if (position >= positions)
        return;
    const u64 from = u64(ids[position]) * width;
    const u64 to = u64(position) * width;
    for (u32 column = threadIdx.x % lanes * PACK; column < width; column += lanes * PACK) {
        out.store(to + column, table.load<C>(from + column, width - column), width - column);
    }
}

#define EMBEDDING(C)                                                                               \
    KERNEL(THREADS)                                                                                \
    embedding_##C(AnyArray table, const i64* ids, AnyArray out, u32 positions, u32 width,          \
                  u32 lanes) {                                                                     \
        gather<C>(table, ids, out, positions, width, lanes);                                       \
    }

EMBEDDING(f32)
EMBEDDING(i64)

// The word of a sort key is an id.
DEVICE u32 id_of(Key key) { return key >> 32; }

// Fills `tile` with the keys of the `count` positions from `first` on, and sorts them.
DEVICE void sort_tile(const i64* ids, u32 first, u32 count, Key (&tile)[TILE]) {
    const u32 size = count < 2 ? 1 : 2u << (31 - __clz(count - 1));
    for (u32 i = threadIdx.x; i < size; i += blockDim.x) {
        tile[i] = i < count ? Key(ids[first + i]) << 32 | (first + i) : LAST_KEY;
    }
    sort_lists(tile, size, size);
}

KERNEL(TILE / 2) embedding_sort(const i64* ids, Key* keys, u32 positions) {
    __shared__ Key tile[TILE];
    const u32 first = blockIdx.x * TILE;
    const u32 count = min(TILE, positions - first);
    sort_tile(ids, first, count, tile);
    for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
        keys[first + i] = tile[i];
    }
}

// Merges each group of WAYS sorted lists, which have `length` keys each. A thread takes one key.
KERNEL(THREADS, 4) embedding_merge(const Key* keys, Key* merged, u32 positions, u32 length) {
    const u32 position = blockIdx.x * THREADS + threadIdx.x;
    if (position < positions)
        merged[merged_index(keys, positions, length, position)] = keys[position];
}

// The arguments of steps 2 and 3. It mirrors `Scatter` in src/ops/embedding/.
struct Scatter {
    Key* keys;
    f32* table;   // The table's gradient, to which the kernels add.
    f32* carries; // The carries, as [segments, width].
    u32 positions;
    u32 packs; // The number of packs in a row.

    DEVICE u32 segments() const { return (positions + SEGMENT - 1) / SEGMENT; }
    DEVICE u32 column_groups() const { return (packs + WARP - 1) / WARP; }
};

// Step 2 of the gradient. `Bits` is a pack of the incoming gradient, and `F32Bits` is a pack of as
// many FP32 elements. If the ids fit in one tile, every block sorts them for itself, which saves a
// launch.
template <class Bits, class F32Bits>
DEVICE void sum_segment(const Scatter& args, FloatArray grad, const i64* ids) {
    __shared__ Key tile[TILE];
    const Key* keys = args.keys;
    if (args.positions <= TILE) {
        sort_tile(ids, 0, args.positions, tile);
        keys = tile;
        for (u32 i = threadIdx.x; blockIdx.x == 0 && i < args.positions; i += blockDim.x) {
            args.keys[i] = tile[i];
        }
    }
    const u32 warp = blockIdx.x * (blockDim.x / WARP) + warp_index();
    const u32 lane = lane_index();
    const u32 segment = warp / args.column_groups();
    if (segment >= args.segments())
        return;
    const u32 column = warp % args.column_groups() * WARP + lane;
    const u32 start = segment * SEGMENT;
    const u32 end = min(start + SEGMENT, args.positions);
    const u32 carried_id = id_of(start > 0 ? keys[start - 1] : LAST_KEY);

    Unpacked<F32Bits> sum = {};
#pragma unroll 1
    for (u32 top = start; top < end; top += BATCH) {
        // The warp reads one key past the batch, to see whether the batch's last run ends there.
        const Key own_key = lane <= BATCH && top + lane < end ? keys[top + lane] : LAST_KEY;
        u32 id[BATCH + 1];
        EACH_OF(j, BATCH + 1) id[j] = __shfl_sync(ALL_LANES, id_of(own_key), j);
        const auto inside = [&](int j) { return top + j < end && column < args.packs; };
        const auto ends_run = [&](int j) { return inside(j) && id[j] != id[j + 1]; };
        const auto in_table = [&](int j) { return u64(id[j]) * args.packs + column; };
        Bits terms[BATCH];
        F32Bits before[BATCH];
        EACH_OF(j, BATCH) {
            const u32 position = __shfl_sync(ALL_LANES, u32(own_key), j);
            terms[j] = load_pack<Bits>(grad.data, u64(position) * args.packs + column, inside(j));
            before[j] =
                load_pack<F32Bits>(args.table, in_table(j), ends_run(j) && id[j] != carried_id);
        }
        EACH_OF(j, BATCH) {
            const Unpacked<Bits> term = unpack(terms[j], grad.dtype);
            EACH_OF(i, PACK_LENGTH<F32Bits>) sum[i] += term[i];
            if (!ends_run(j))
                continue;
            EACH_OF(i, PACK_LENGTH<F32Bits>) sum[i] += unpack(before[j])[i];
            if (id[j] == carried_id) {
                store_pack(args.carries, u64(segment) * args.packs + column, pack<F32Bits>(sum));
            } else {
                store_pack(args.table, in_table(j), pack<F32Bits>(sum));
            }
            sum = {};
        }
    }
}

// Step 3 of the gradient. There is a block for every 32 packs of columns of every segment but the
// first. A block returns at once unless its segment has the first carry of a run. Its warps then
// take turns at the run's carries.
template <class F32Bits> DEVICE void combine_carries(const Scatter& args) {
    __shared__ Unpacked<F32Bits> shared[WARPS][WARP];
    const u32 warp = warp_index();
    const u32 lane = lane_index();
    const u32 first = blockIdx.x / args.column_groups() + 1;
    const u32 column = blockIdx.x % args.column_groups() * WARP + lane;
    const u32 id = id_of(args.keys[first * SEGMENT]);
    const u32 id_before = id_of(args.keys[first * SEGMENT - 1]);
    const u32 id_long_before = id_of(first > 1 ? args.keys[(first - 1) * SEGMENT - 1] : LAST_KEY);
    if (id_before != id || id_long_before == id)
        return;

    Unpacked<F32Bits> sum = {};
    u32 count = WARP;
#pragma unroll 1
    for (u32 top = first + warp; count == WARP; top += WARPS * WARP) {
        // Each lane looks at one of this warp's next segments.
        const u32 segment = top + lane * WARPS;
        const bool in_run = segment < args.segments() && id_of(args.keys[segment * SEGMENT]) == id;
        count = __popc(__ballot_sync(ALL_LANES, in_run));
#pragma unroll 1
        for (u32 done = 0; done < count; done += BATCH) {
            F32Bits carries[BATCH];
            EACH_OF(j, BATCH) {
                const u64 at = u64(top + (done + j) * WARPS) * args.packs + column;
                carries[j] =
                    load_pack<F32Bits>(args.carries, at, done + j < count && column < args.packs);
            }
            EACH_OF(j, BATCH) EACH_OF(i, PACK_LENGTH<F32Bits>) sum[i] += unpack(carries[j])[i];
        }
    }
    shared[warp][lane] = sum;
    __syncthreads();
    if (warp > 0 || column >= args.packs)
        return;
    const u64 at = u64(id) * args.packs + column;
    sum = unpack(load_pack<F32Bits>(args.table, at));
    EACH_OF(other, WARPS) {
        const Unpacked<F32Bits> part = shared[other][lane];
        EACH_OF(i, PACK_LENGTH<F32Bits>) sum[i] += part[i];
    }
    store_pack(args.table, at, pack<F32Bits>(sum));
}

// A kernel's name gives the number of elements in a pack, and the bits in an element of the
// gradient.
#define SEGMENTS(NAME, Bits, F32Bits)                                                              \
    KERNEL(THREADS) embedding_grad_##NAME(Scatter args, FloatArray grad, const i64* ids) {         \
        sum_segment<Bits, F32Bits>(args, grad, ids);                                               \
    }

SEGMENTS(4x32, uint4, uint4)
SEGMENTS(4x16, uint2, uint4)
SEGMENTS(1x32, f32, f32)

KERNEL(THREADS, 4) embedding_join_4(Scatter args) { combine_carries<uint4>(args); }
KERNEL(THREADS, 4) embedding_join_1(Scatter args) { combine_carries<f32>(args); }

// Adds each row of `terms`, which has `count` elements in all, to its id's row of `table`.
KERNEL(THREADS)
embedding_add_i64(const u64* terms, const i64* ids, u64* table, u32 count, u32 width) {
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at < count)
        atomicAdd(table + ids[at / width] * width + at % width, terms[at]);
}

// Finds the last position of each id, counting from 1. `last` starts as zeros.
KERNEL(THREADS) last_positions(const i64* ids, u64* last, u32 positions) {
    const u32 position = blockIdx.x * THREADS + threadIdx.x;
    // A position that its neighbour follows with the same id cannot be the last.
    if (position < positions && (position + 1 == positions || ids[position + 1] != ids[position]))
        atomicMax(last + ids[position], u64(position) + 1);
}
