// Rows of a table by id, and the sum of their gradients. The host has checked the ids.
//
// In the lookup a warp copies one row, with no shared memory.
//
// The gradient adds each place's row to its id's row of the table. Atomics would add in a different
// order each time, so it takes three steps whose order follows from the ids alone:
//
// 1. Sort the places by id. A block sorts a tile of keys in shared memory, and further launches
//    merge the sorted lists, WAYS at a time. Equal ids then form a run.
// 2. Cut the sorted list into segments. A warp sums the runs of one segment, for 32 packs of
//    columns, and adds each to the table. If the first run began in an earlier segment, its sum is
//    set aside as that segment's carry.
// 3. For each run that has carries, a block sums them and adds them to the table. Its warps meet in
//    shared memory.
//
// No warp's work grows with how often an id occurs, except for a share of the carries.
#include "packs.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int TILE = 1024;
constexpr int WAYS = 8;
constexpr int SEGMENT = 64;
// The rows that a warp has in flight.
constexpr int BATCH = 8;

// A warp copies one row.
template <class C>
DEVICE void gather(Numbers table, const i64* ids, Numbers out, u32 places, u32 width) {
    const u32 place = blockIdx.x * WARPS + threadIdx.x / WARP;
    if (place >= places)
        return;
    const u64 from = u64(ids[place]) * width, to = u64(place) * width;
    for (u32 column = threadIdx.x % WARP * PACK; column < width; column += WARP * PACK) {
        out.store(to + column, table.load<C>(from + column, width - column), width - column);
    }
}

#define EMBEDDING(C)                                                                               \
    KERNEL(THREADS)                                                                                \
    embedding_##C(Numbers table, const i64* ids, Numbers out, u32 places, u32 width) {             \
        gather<C>(table, ids, out, places, width);                                                 \
    }

EMBEDDING(f32)
EMBEDDING(i64)

// A key has an id in its upper half and a place in its lower half. No two keys are equal, so
// sorting them keeps the places of one id in their order.
using Key = u64;
constexpr Key LAST_KEY = ~0ull;

DEVICE u32 id_of(Key key) { return key >> 32; }

// Fills `tile` with the sorted keys of the `count` places from `first`, by a bitonic network.
DEVICE void sort_tile(const i64* ids, u32 first, u32 count, Key (&tile)[TILE]) {
    const u32 size = count < 2 ? 1 : 2u << (31 - __clz(count - 1));
    for (u32 i = threadIdx.x; i < size; i += blockDim.x) {
        tile[i] = i < count ? Key(ids[first + i]) << 32 | (first + i) : LAST_KEY;
    }
    __syncthreads();
    for (u32 span = 2; span <= size; span *= 2) {
        for (u32 distance = span / 2; distance > 0; distance /= 2) {
#pragma unroll 1
            for (u32 pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
                const u32 low = 2 * pair - (pair & (distance - 1));
                const Key a = tile[low];
                const Key b = tile[low + distance];
                if ((a > b) == ((low & span) == 0)) {
                    tile[low] = b;
                    tile[low + distance] = a;
                }
            }
            __syncthreads();
        }
    }
}

KERNEL(TILE / 2) embedding_sort(const i64* ids, Key* keys, u32 places) {
    __shared__ Key tile[TILE];
    const u32 first = blockIdx.x * TILE;
    const u32 count = min(TILE, places - first);
    sort_tile(ids, first, count, tile);
    for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
        keys[first + i] = tile[i];
    }
}

// Merges each WAYS sorted lists of `length` keys, a power of two. A thread takes one key, whose new
// place is the number of lesser keys in those lists. Its binary searches run side by side.
KERNEL(THREADS, 4) embedding_merge(const Key* keys, Key* merged, u32 places, u32 length) {
    const u32 place = blockIdx.x * THREADS + threadIdx.x;
    if (place >= places)
        return;
    const Key key = keys[place];
    const u32 first = place & ~(u64(length) * WAYS - 1);
    u32 lesser_keys[WAYS] = {};
    // The steps add up to `length`, since the last one is taken twice.
#pragma unroll 1
    for (u32 span = length; span > 0; span /= 2) {
        const u32 step = max(span / 2, 1);
        Key probes[WAYS];
        EACH_OF(way, WAYS) {
            const u64 at = first + u64(way) * length + lesser_keys[way] + step - 1;
            probes[way] = at < places ? keys[at] : LAST_KEY;
        }
        EACH_OF(way, WAYS) lesser_keys[way] += probes[way] < key ? step : 0;
    }
    u32 rank = first;
    EACH_OF(way, WAYS) rank += lesser_keys[way];
    merged[rank] = key;
}

// Mirrors `Scatter` in src/ops/embedding/cuda.rs.
struct Scatter {
    Key* keys;
    f32* table;   // The table's gradient, to add to.
    f32* carries; // [segments, width]
    u32 places;
    u32 packs; // The packs in a row.

    DEVICE u32 segments() const { return (places + SEGMENT - 1) / SEGMENT; }
    DEVICE u32 slabs() const { return (packs + WARP - 1) / WARP; }
};

// `Bits` is a pack of the gradient, and `Sums` is as many elements in FP32. If the ids fit one
// tile, every block sorts them for itself, which spares a launch.
template <class Bits, class Sums>
DEVICE void sum_segment(const Scatter& job, Floats grad, const i64* ids) {
    __shared__ Key tile[TILE];
    const Key* keys = job.keys;
    if (job.places <= TILE) {
        sort_tile(ids, 0, job.places, tile);
        keys = tile;
        for (u32 i = threadIdx.x; blockIdx.x == 0 && i < job.places; i += blockDim.x) {
            job.keys[i] = tile[i];
        }
    }
    const u32 warp = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
    const u32 lane = threadIdx.x % WARP;
    const u32 segment = warp / job.slabs();
    if (segment >= job.segments())
        return;
    const u32 column = warp % job.slabs() * WARP + lane;
    const u32 start = segment * SEGMENT;
    const u32 end = min(start + SEGMENT, job.places);
    const u32 carried_id = id_of(start > 0 ? keys[start - 1] : LAST_KEY);

    Unpacked<Sums> sum = {};
#pragma unroll 1
    for (u32 top = start; top < end; top += BATCH) {
        // One more key than the batch has shows whether its last run ends.
        const Key own_key = lane <= BATCH && top + lane < end ? keys[top + lane] : LAST_KEY;
        u32 id[BATCH + 1];
        EACH_OF(j, BATCH + 1) id[j] = __shfl_sync(ALL_LANES, id_of(own_key), j);
        const auto inside = [&](int j) { return top + j < end && column < job.packs; };
        const auto ends_run = [&](int j) { return inside(j) && id[j] != id[j + 1]; };
        const auto in_table = [&](int j) { return u64(id[j]) * job.packs + column; };
        Bits terms[BATCH];
        Sums before[BATCH];
        EACH_OF(j, BATCH) {
            const u32 place = __shfl_sync(ALL_LANES, u32(own_key), j);
            terms[j] = fetch<Bits>(grad.data, u64(place) * job.packs + column, inside(j));
            before[j] = fetch<Sums>(job.table, in_table(j), ends_run(j) && id[j] != carried_id);
        }
        EACH_OF(j, BATCH) {
            const Unpacked<Bits> term = unpack(terms[j], grad.dtype);
            EACH_OF(i, LENGTH<Sums>) sum[i] += term[i];
            if (!ends_run(j))
                continue;
            EACH_OF(i, LENGTH<Sums>) sum[i] += unpack(before[j])[i];
            if (id[j] == carried_id) {
                put(job.carries, u64(segment) * job.packs + column, pack<Sums>(sum));
            } else {
                put(job.table, in_table(j), pack<Sums>(sum));
            }
            sum = {};
        }
    }
}

// There is a block for 32 packs of columns of each segment but the first. It works only if that
// segment has the first carry of a run. Its warps then take the run's carries in turn.
template <class Sums> DEVICE void join_carries(const Scatter& job) {
    __shared__ Unpacked<Sums> shared[WARPS][WARP];
    const u32 warp = threadIdx.x / WARP;
    const u32 lane = threadIdx.x % WARP;
    const u32 first = blockIdx.x / job.slabs() + 1;
    const u32 column = blockIdx.x % job.slabs() * WARP + lane;
    const u32 id = id_of(job.keys[first * SEGMENT]);
    const u32 id_before = id_of(job.keys[first * SEGMENT - 1]);
    const u32 id_long_before = id_of(first > 1 ? job.keys[(first - 1) * SEGMENT - 1] : LAST_KEY);
    if (id_before != id || id_long_before == id)
        return;

    Unpacked<Sums> sum = {};
    u32 count = WARP;
#pragma unroll 1
    for (u32 top = first + warp; count == WARP; top += WARPS * WARP) {
        // Each lane looks at one of this warp's next segments.
        const u32 segment = top + lane * WARPS;
        const bool in_run = segment < job.segments() && id_of(job.keys[segment * SEGMENT]) == id;
        count = __popc(__ballot_sync(ALL_LANES, in_run));
#pragma unroll 1
        for (u32 done = 0; done < count; done += BATCH) {
            Sums carries[BATCH];
            EACH_OF(j, BATCH) {
                const u64 at = u64(top + (done + j) * WARPS) * job.packs + column;
                carries[j] = fetch<Sums>(job.carries, at, done + j < count && column < job.packs);
            }
            EACH_OF(j, BATCH) EACH_OF(i, LENGTH<Sums>) sum[i] += unpack(carries[j])[i];
        }
    }
    shared[warp][lane] = sum;
    __syncthreads();
    if (warp > 0 || column >= job.packs)
        return;
    const u64 at = u64(id) * job.packs + column;
    sum = unpack(fetch<Sums>(job.table, at));
    EACH_OF(other, WARPS) {
        const Unpacked<Sums> part = shared[other][lane];
        EACH_OF(i, LENGTH<Sums>) sum[i] += part[i];
    }
    put(job.table, at, pack<Sums>(sum));
}

// The names give the elements in a pack, and the bits of an element of the gradient.
#define SEGMENTS(NAME, Bits, Sums)                                                                 \
    KERNEL(THREADS) embedding_grad_##NAME(Scatter job, Floats grad, const i64* ids) {              \
        sum_segment<Bits, Sums>(job, grad, ids);                                                   \
    }

SEGMENTS(4x32, uint4, uint4)
SEGMENTS(4x16, uint2, uint4)
SEGMENTS(1x32, f32, f32)

KERNEL(THREADS, 4) embedding_join_4(Scatter job) { join_carries<uint4>(job); }
KERNEL(THREADS, 4) embedding_join_1(Scatter job) { join_carries<f32>(job); }
