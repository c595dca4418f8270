// Draws the next token of each sequence from its logits, as src/ops/sample/cpu.rs does.
//
// A block takes one row, and walks over it several times, from L2. Nothing is sorted. Top-k, top-p
// and the draw each ask at which token a running sum passes a target, and each walk narrows the
// range in which that token lies. The probabilities are fixed-point integers, whose sums do not
// depend on their order, so atomic additions leave the result deterministic.
//
// Shared memory holds a histogram with one bin for each thread, and a few words for each warp.
#include "common.cuh"

constexpr int MOST_THREADS = 1024;

// Mirrors `Draw` in src/ops/sample/mod.rs.
struct Draw {
    double temperature, top_p, chance;
    u64 top_k, vocabulary;
};

// The thread at which a running sum over the block passes a target.
struct Crossing {
    u32 thread;
    // The sum over the threads before it.
    u64 before;
};

__shared__ u32 bins[2][MOST_THREADS];
__shared__ u64 warp_results[WARP];
__shared__ Crossing found;

// Each lane gets the sum of `x` over itself and the lanes below.
DEVICE u64 running_sum(u64 x) {
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u64 below = __shfl_up_sync(ALL_LANES, x, distance);
        x += threadIdx.x % WARP >= distance ? below : 0;
    }
    return x;
}

// Gives lane w the number that the last lane of warp w has, or 0 if there is no such warp.
DEVICE u64 exchange(u64 x) {
    const u32 lane = threadIdx.x % WARP;
    if (lane == WARP - 1)
        warp_results[threadIdx.x / WARP] = x;
    __syncthreads();
    const u64 theirs = lane < blockDim.x / WARP ? warp_results[lane] : 0;
    __syncthreads();
    return theirs;
}

DEVICE u64 warp_greatest(u64 x) {
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        x = max(x, __shfl_xor_sync(ALL_LANES, x, distance));
    }
    return x;
}

DEVICE u64 block_greatest(u64 x) { return warp_greatest(exchange(warp_greatest(x))); }

// A number that a running sum is to pass. It may start as a share of the whole sum.
struct Target {
    u64 amount;
    // It is negative once `amount` is known.
    double share = -1;
    // Whether the sum only has to reach that share, and not to pass it.
    bool is_reached = false;

    // Gives the thread at which the sum of each thread's `own` passes the target, and leaves as the
    // target what remains of it there.
    DEVICE u32 cross(u64 own) {
        const u64 in_warp = running_sum(own);
        const u64 theirs = exchange(in_warp);
        const u64 warps = running_sum(theirs);
        const u64 through = __shfl_sync(ALL_LANES, warps - theirs, threadIdx.x / WARP) + in_warp;
        const u64 whole = __shfl_sync(ALL_LANES, warps, WARP - 1);
        if (share >= 0) {
            const double part = share * double(whole);
            amount = min(is_reached ? __double2ull_ru(part) - 1 : __double2ull_rz(part), whole - 1);
            share = -1;
        }
        if (through - own <= amount && amount < through)
            found = {threadIdx.x, through - own};
        __syncthreads();
        amount -= found.before;
        return found.thread;
    }
};

// Maps floats to integers in the same order, and back.
DEVICE u32 ordered(f32 x) {
    const u32 bits = __float_as_uint(x);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}
DEVICE f32 unordered(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// One sequence's logits.
struct Row {
    const f32* logits;
    u32 count, id_bits;
    f32 half_best, inverse_half_temperature;

    // A likelier token has a greater rank, and so has the first of two equal ones.
    DEVICE u64 rank(u32 id, f32 logit) const {
        return u64(ordered(logit)) << id_bits | (count - 1 - id);
    }
    DEVICE u32 id(u64 rank) const { return count - 1 - u32(rank & ((1ull << id_bits) - 1)); }
    DEVICE f32 logit(u64 rank) const { return unordered(u32(rank >> id_bits)); }

    // The likeliest token weighs 2^(63 - id_bits), so no sum overflows. The logits are halved so
    // that their difference cannot overflow either.
    DEVICE u64 weight(f32 logit) const {
        const f32 gap = __fmul_rn(0.5f, logit) - half_best;
        const f32 share = gap >= 0 ? 1 : expf(gap * inverse_half_temperature);
        return __float2ull_rn(share * __uint_as_float((127 + 63 - id_bits) << 23));
    }

    // Calls `use(id, logit)` for every `step`th id from `first` to below `end`. The loads go out
    // eight at a time.
    template <class Use> DEVICE void walk(u32 first, u32 end, u32 step, Use use) const {
        constexpr u32 AHEAD = 8;
#pragma unroll 1
        for (u32 id = first; id < end; id += AHEAD * step) {
            f32 loaded[AHEAD];
#pragma unroll
            for (u32 i = 0; i < AHEAD; i++) {
                loaded[i] = __ldg(logits + min(id + i * step, end - 1));
            }
#pragma unroll
            for (u32 i = 0; i < AHEAD; i++) {
                if (id + i * step < end)
                    use(id + i * step, loaded[i]);
            }
        }
    }

    // Goes through the ranks from `high` down to `low`, and sums the tokens' weights, or counts the
    // tokens. Gives the rank at which that passes `target`.
    DEVICE u64 search_by_rank(u64 low, u64 high, bool counts, Target target) const {
        const i32 bin_bits = 31 - __clz(blockDim.x);
        do {
            const u32 shift = max(64 - __clzll(high - low) - bin_bits, 0);
            bins[0][threadIdx.x] = bins[1][threadIdx.x] = 0;
            __syncthreads();
            walk(threadIdx.x, count, blockDim.x, [&](u32 id, f32 logit) {
                const u64 depth = high - rank(id, logit);
                if (depth > high - low)
                    return;
                // Shared memory has no fast 64-bit addition, so the carry is passed on by hand.
                const u64 amount = counts ? 1 : weight(logit);
                const u32 lower = u32(amount);
                const u32 carry = atomicAdd(&bins[0][depth >> shift], lower) > ~lower;
                if (const u32 upper = u32(amount >> 32) + carry)
                    atomicAdd(&bins[1][depth >> shift], upper);
            });
            __syncthreads();
            const u64 own = u64(bins[1][threadIdx.x]) << 32 | bins[0][threadIdx.x];
            high -= u64(target.cross(own)) << shift;
            low = high - min(high - low, (1ull << shift) - 1);
        } while (low < high);
        return high;
    }

    // Sums the weights of the tokens of rank `low` or more, in the order of their ids, and gives
    // the id at which that passes `target`. Each warp sums a range of ids.
    DEVICE u32 search_by_id(u64 low, Target target) const {
        const u32 lane = threadIdx.x % WARP;
        const u32 warps = blockDim.x / WARP;
        u32 first = 0;
        u32 end = count;
        while (end - first > 1) {
            const u32 span = (end - first + warps - 1) / warps;
            const u32 start = first + threadIdx.x / WARP * span;
            u64 sum = 0;
            walk(start + lane, min(start + span, end), WARP,
                 [&](u32 id, f32 logit) { sum += rank(id, logit) >= low ? weight(logit) : 0; });
            sum = warp_sum(sum);
            first += target.cross(lane == 0 ? sum : 0) / WARP * span;
            end = min(first + span, end);
        }
        return first;
    }
};

// Writes -1 for a row with a logit that is not finite. The block has a power of two of threads, and
// at least two warps.
KERNEL(MOST_THREADS, 1) sample(const f32* logits, u32 width, const Draw* draws, i64* ids) {
    const Draw draw = draws[blockIdx.x];
    Row row = {logits + u64(blockIdx.x) * width, u32(min(u64(width), draw.vocabulary))};
    row.id_bits = 32 - __clz(row.count);

    u64 high = 0;
    u64 low = ~0ull;
    row.walk(threadIdx.x, row.count, blockDim.x, [&](u32 id, f32 logit) {
        high = max(high, row.rank(id, logit));
        low = min(low, row.rank(id, logit));
    });
    high = block_greatest(high);
    low = ~block_greatest(~low);
    // NaNs rank beyond the infinities, so any logit that is not finite is at one of the ends.
    const bool is_finite = isfinite(row.logit(high)) && isfinite(row.logit(low));
    i64 id = is_finite ? i64(row.id(high)) : -1;

    if (is_finite && draw.temperature > 0) {
        row.half_best = __fmul_rn(0.5f, row.logit(high));
        row.inverse_half_temperature = 2 / f32(draw.temperature);
        if (draw.top_k < row.count)
            low = row.search_by_rank(low, high, true, {draw.top_k - 1});
        if (draw.top_p < 1) {
            low = row.search_by_rank(low, high, false, {0, draw.top_p, true});
            id = row.id(row.search_by_rank(low, high, false, {0, draw.chance}));
        } else {
            id = row.search_by_id(low, {0, draw.chance});
        }
    }
    if (threadIdx.x == 0)
        ids[blockIdx.x] = id;
}
