// Running sums and products along the rows of a matrix.
//
// A row is cut into chunks. A group of up to 32 lanes takes a chunk, and each lane one pack of it,
// so several short rows share a warp. There is no shared memory. If a row has several chunks, one
// launch writes each chunk's total, the host scans those totals in the same way, and a last launch
// starts each chunk from the total of those before it. So the order depends on the shape alone.
#include "array.cuh"

constexpr int THREADS = 256;

// It mirrors `Args` in src/ops/scan/.
struct Args {
    AnyArray x;
    // This takes the running values, or each chunk's total if `writes_totals` is set.
    AnyArray out;
    // The running totals of the chunks as [rows, chunks], or null if no chunk needs them.
    const void* carries;
    u64 all_chunks;
    u32 width;
    u32 chunks; // The number of chunks in a row.
    u32 lanes;  // The number of lanes that take a chunk, which is a power of two.
    u32 writes_totals;
};

template <class C, class Combine> DEVICE void scan(const Args& args, C identity, Combine combine) {
    const u64 chunk = u64(blockIdx.x) * (THREADS / args.lanes) + threadIdx.x / args.lanes;
    const u32 lane = threadIdx.x % args.lanes;
    const bool has_chunk = chunk < args.all_chunks;
    const u32 chunk_in_row = chunk % args.chunks;
    const i64 column = (i64(chunk_in_row) * args.lanes + lane) * PACK;
    const u64 at = chunk / args.chunks * args.width + column;
    const i64 count = has_chunk ? args.width - column : 0;

    Pack<C> values = args.x.load<C>(at, count);
    EACH(i) values[i] = i < count ? values[i] : identity;
    EACH_OF(i, PACK - 1) values[i + 1] = combine(values[i], values[i + 1]);
    C total = values[PACK - 1];
    for (u32 distance = 1; distance < args.lanes; distance *= 2) {
        const C earlier = __shfl_up_sync(ALL_LANES, total, distance);
        total = lane >= distance ? combine(earlier, total) : total;
    }
    if (args.writes_totals) {
        if (has_chunk && lane == args.lanes - 1)
            static_cast<C*>(args.out.data)[chunk] = total;
        return;
    }
    const C earlier = __shfl_up_sync(ALL_LANES, total, 1);
    C before = lane > 0 ? earlier : identity;
    if (has_chunk && chunk_in_row > 0)
        before = combine(static_cast<const C*>(args.carries)[chunk - 1], before);
    EACH(i) values[i] = combine(before, values[i]);
    args.out.store(at, values, count);
}

#define SCAN(NAME, C, IDENTITY, EXPRESSION)                                                        \
    KERNEL(THREADS) NAME##_##C(const Args args) {                                                  \
        scan<C>(args, IDENTITY, [](C a, C b) -> C { return EXPRESSION; });                         \
    }

// Integer arithmetic is done on unsigned numbers, so that overflow wraps around.
// clang-format off
SCAN(cumsum, f32, 0, a + b)
SCAN(cumprod, f32, 1, a * b)
SCAN(cumsum, i64, 0, u64(a) + u64(b))
SCAN(cumprod, i64, 1, u64(a) * u64(b))
// clang-format on
