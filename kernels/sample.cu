// Samples the next token of each sequence from its logits, with temperature, top-k and top-p. The
// CPU follows the same rule in src/ops/sample/.
//
// A block takes one row, and reads it several times, from L2. Nothing is sorted. Top-k, top-p and
// the random draw each ask for the token at which a running sum passes a target, and each pass over
// the row narrows the range that holds that token. The probabilities are fixed-point integers,
// whose sums do not depend on their order, so the result is deterministic despite the atomic
// additions.
//
// Shared memory holds a histogram with one bin for each thread, and one word for each warp.
#include "common.cuh"

constexpr int MAX_THREADS = 1024;

// The sampling settings of one sequence, with its random number `chance` in [0, 1). It mirrors
// `SampleParams` in src/ops/sample/.
struct SampleParams {
    double temperature;
    double top_p;
    double chance;
    u64 top_k;
    u64 vocabulary;
};

// The thread at which a running sum over the block passes a target.
struct Crossing {
    u32 thread;
    // The sum over all the threads before that one.
    u64 before;
};

// The histogram's 64-bit sums, with their low words in bins[0] and their high words in bins[1].
__shared__ u32 bins[2][MAX_THREADS];
__shared__ u64 warp_results[WARP];
__shared__ Crossing found;

// Returns the sum of `x` over this lane and all lower lanes.
DEVICE u64 inclusive_scan(u64 x) {
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u64 below = __shfl_up_sync(ALL_LANES, x, distance);
        x += threadIdx.x % WARP >= distance ? below : 0;
    }
    return x;
}

// Returns, in lane w, the `x` of the last lane of warp w, or 0 if there is no such warp.
DEVICE u64 exchange(u64 x) {
    const u32 lane = lane_index();
    if (lane == WARP - 1)
        warp_results[threadIdx.x / WARP] = x;
    __syncthreads();
    const u64 theirs = lane < blockDim.x / WARP ? warp_results[lane] : 0;
    __syncthreads();
    return theirs;
}

DEVICE u64 warp_max_u64(u64 x) {
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        x = max(x, __shfl_xor_sync(ALL_LANES, x, distance));
    }
    return x;
}

DEVICE u64 block_max_u64(u64 x) { return warp_max_u64(exchange(warp_max_u64(x))); }

// The value that a running sum must pass. It is given either as an `amount`, or as a `share` of the
// whole sum, which the first call of `cross` turns into an amount.
struct Target {
    u64 amount;
    // The share is negative once `amount` is known.
    double share = -1;
    // If this is true, the sum only has to reach the share, and need not pass it.
    bool is_reached = false;

    // Returns the thread at which the running sum of all threads' `own` passes the target. It also
    // subtracts the sum before that thread from the target, ready for a finer search.
    DEVICE u32 cross(u64 own) {
        const u64 in_warp = inclusive_scan(own);
        const u64 theirs = exchange(in_warp);
        const u64 warps = inclusive_scan(theirs);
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

// These map floats to unsigned integers that sort in the same order, and back.
DEVICE u32 to_sort_key(f32 x) {
    const u32 bits = __float_as_uint(x);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}
DEVICE f32 from_sort_key(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// One sequence's logits.
struct Row {
    const f32* logits;
    u32 count;
    u32 id_bits;
    f32 half_best;
    f32 inverse_half_temperature;

    // Returns a token's rank, which is a unique sort key. A larger logit has a higher rank, and
    // among equal logits the lower id has the higher rank.
    DEVICE u64 rank(u32 id, f32 logit) const {
        return u64(to_sort_key(logit)) << id_bits | (count - 1 - id);
    }
    DEVICE u32 id(u64 rank) const { return count - 1 - u32(rank & ((1ull << id_bits) - 1)); }
    DEVICE f32 logit(u64 rank) const { return from_sort_key(u32(rank >> id_bits)); }

    // Returns a token's unnormalized probability in fixed point. The likeliest token weighs 2^(63 -
    // id_bits), so no sum overflows. The logits are halved, so that their difference cannot
    // overflow either.
    DEVICE u64 weight(f32 logit) const {
        const f32 gap = __fmul_rn(0.5f, logit) - half_best;
        const f32 share = gap >= 0 ? 1 : expf(gap * inverse_half_temperature);
        return __float2ull_rn(share * __uint_as_float((127 + 63 - id_bits) << 23));
    }

    // Calls `use(id, logit)` for the ids first, first + step, and so on, below `end`. It issues
    // eight loads at a time.
    template <class Use> DEVICE void for_each_logit(u32 first, u32 end, u32 step, Use use) const {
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

    // Returns the rank at which a running sum passes `target`, going from the rank `high` down to
    // `low`. The sum is of the tokens' weights, or of their number if `counts` is true. This is a
    // radix select: each pass builds a histogram of the range, and narrows the range to one bin.
    DEVICE u64 search_by_rank(u64 low, u64 high, bool counts, Target target) const {
        const i32 bin_bits = 31 - __clz(blockDim.x);
        do {
            const u32 shift = max(64 - __clzll(high - low) - bin_bits, 0);
            bins[0][threadIdx.x] = bins[1][threadIdx.x] = 0;
            __syncthreads();
            for_each_logit(threadIdx.x, count, blockDim.x, [&](u32 id, f32 logit) {
                const u64 depth = high - rank(id, logit);
                if (depth > high - low)
                    return;
                // Shared memory has no fast 64-bit atomic addition, so this adds the two words
                // separately, with a carry.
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

    // Returns the id at which a running sum passes `target`. The sum is of the weights of the
    // tokens whose rank is at least `low`, in the order of their ids. In each pass, each warp sums
    // one range of ids.
    DEVICE u32 search_by_id(u64 low, Target target) const {
        const u32 lane = lane_index();
        const u32 warps = blockDim.x / WARP;
        u32 first = 0;
        u32 end = count;
        while (end - first > 1) {
            const u32 span = (end - first + warps - 1) / warps;
            const u32 start = first + threadIdx.x / WARP * span;
            u64 sum = 0;
            for_each_logit(start + lane, min(start + span, end), WARP, [&](u32 id, f32 logit) {
                sum += rank(id, logit) >= low ? weight(logit) : 0;
            });
            sum = warp_sum(sum);
            first += target.cross(lane == 0 ? sum : 0) / WARP * span;
            end = min(first + span, end);
        }
        return first;
    }
};

// Writes each row's token to `ids`, or -1 if one of the row's logits is not finite. The number of
// threads in a block must be a power of two, and at least 64.
KERNEL(MAX_THREADS, 1) sample(const f32* logits, u32 width, const SampleParams* draws, i64* ids) {
    const SampleParams draw = draws[blockIdx.x];
    Row row = {logits + u64(blockIdx.x) * width, u32(min(u64(width), draw.vocabulary))};
    row.id_bits = 32 - __clz(row.count);

    u64 high = 0;
    u64 low = ~0ull;
    row.for_each_logit(threadIdx.x, row.count, blockDim.x, [&](u32 id, f32 logit) {
        high = max(high, row.rank(id, logit));
        low = min(low, row.rank(id, logit));
    });
    high = block_max_u64(high);
    low = ~block_max_u64(~low);
    // NaNs rank beyond the infinities, so if any logit is not finite, then the highest or the
    // lowest is not.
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
