// The two ways in which the optimizer's kernels load and store moments: as floats, and packed into
// 8 or 4 bits. src/optim/fused/packing.rs describes the packing, and gives the same bytes.
//
// Here a *block* is the run of values that share a scale, and a *CUDA block* is a group of threads.
// A warp's packs hold 128 adjacent values, so a 4-bit block takes one warp and an 8-bit block two.
#pragma once

#include "round.cuh"

// Moments in a float dtype: all the first moments, followed by all the second moments.
struct FloatMoments {
    static constexpr bool IS_PACKED = false;
    FloatArray array;
    u64 len;

    // The compiler may fuse this product with a sum.
    static DEVICE f32 times(f32 a, f32 b) { return a * b; }

    DEVICE Pack<f32> load(int moment, u64 at, i32 count) const {
        return array.load(moment * len + at, count);
    }

    DEVICE void store(int moment, u64 at, const Pack<f32>& values, i32 count) const {
        array.store(moment * len + at, values, count);
    }
};

// The indices of the results that follow the counts by exponent field. See `PackingMemory::counts`.
constexpr int FLUSHED = 256;
constexpr int LARGEST = 257;
constexpr int COUNTS = 258;

constexpr int WARP_VALUES = WARP * PACK;

// Returns entry `k` of a table that has a decade for each length of `k` in bits, up to `width`.
DEVICE f32 by_decades(u32 k, u32 width) {
    if (k == 0 || k >> width)
        return k != 0;
    const u32 log = 31 - __clz(k);
    const u32 n = 1 << log;
    u32 denominator = 20 * n;
    for (u32 decade = log + 1; decade < width; decade++)
        denominator *= 10;
    return __fdiv_rn(f32(2 * n + 18 * (k - n) + 9), f32(denominator));
}

// Returns the value of `code` in the table of moment number `moment`.
DEVICE f32 table_entry(u32 bits, int moment, u32 code) {
    const u32 zero = (1 << bits) / 2 - 1;
    if (moment == 0)
        return code < zero ? -by_decades(zero - code, bits - 1) : by_decades(code - zero, bits - 1);
    return bits == 4 ? (code + 1) / 16.0f : by_decades(code == 0 ? 0 : code + 1, bits);
}

// The shared memory of a CUDA block that packs up to N values of each moment.
template <int N> struct PackingMemory {
    f32 entries[2][256];
    // The midpoints between the entries, as a binary search tree whose node n has the children 2n
    // and 2n + 1. The nodes of a level are adjacent, so a warp's searches seldom meet in a bank.
    f32 limits[2][256];
    // The bits of the largest magnitude among each 128 values. No slot is used twice, so one
    // barrier is enough for two warps to share theirs.
    u32 largest[2][N / WARP_VALUES];
    // For the lab: the scaled values other than 0 by their exponent field, the number that were
    // flushed to 0, and the bits of the largest finite magnitude.
    u32 counts[2][COUNTS];

    // Fills the tables, and clears the counts. All threads must call it.
    DEVICE void prepare(u32 bits) {
        const u32 size = 1 << bits;
        EACH_OF(moment, 2) {
            for (u32 code = threadIdx.x; code < size; code += blockDim.x)
                entries[moment][code] = table_entry(bits, moment, code);
            for (u32 i = threadIdx.x; i < COUNTS; i += blockDim.x)
                counts[moment][i] = 0;
        }
        __syncthreads();
        for (u32 node = threadIdx.x + 1; node < size; node += blockDim.x) {
            const u32 level = 31 - __clz(node);
            const u32 above = ((2 * node + 1) << (bits - 1 - level)) - size;
            // Rounding up makes the comparison with a midpoint exact.
            EACH_OF(moment, 2) {
                limits[moment][node] =
                    __fadd_ru(entries[moment][above - 1], entries[moment][above]) / 2;
            }
        }
        __syncthreads();
    }
};

// Packed moments, as [blocks, moments, record]. Every thread of the CUDA block must call `store`,
// even one whose pack is past the end.
template <int N> struct PackedMoments {
    static constexpr bool IS_PACKED = true;
    u8* data;
    u64 len;
    u32 moments;
    u32 bits;
    bool is_counting;
    PackingMemory<N>& shared;

    // A fused product would now and then give another code than the CPU's.
    static DEVICE f32 times(f32 a, f32 b) { return __fmul_rn(a, b); }

    DEVICE u32 block_length() const { return 32 * bits; }

    // Returns the position of element `at` in its block.
    DEVICE u32 in_block(u64 at) const { return u32(at) & (block_length() - 1); }

    // Returns the record of the block that holds element `at`.
    DEVICE u8* record(int moment, u64 at) const {
        const u64 block = at >> (bits == 8 ? 8 : 7);
        return data + (block * moments + moment) * (sizeof(f32) + block_length() * bits / 8);
    }

    DEVICE u8* codes(int moment, u64 at) const {
        return record(moment, at) + sizeof(f32) + in_block(at) * bits / 8;
    }

    DEVICE Pack<f32> load(int moment, u64 at, i32 count) const {
        Pack<f32> values = {};
        if (count <= 0)
            return values;
        const f32 scale = *reinterpret_cast<const f32*>(record(moment, at));
        const u32 word = bits == 8 ? *reinterpret_cast<const u32*>(codes(moment, at))
                                   : *reinterpret_cast<const unsigned short*>(codes(moment, at));
        EACH(i) {
            const u32 code = word >> (i * bits) & ((1 << bits) - 1);
            values[i] = i < count ? times(shared.entries[moment][code], scale) : 0.0f;
        }
        return values;
    }

    // Returns the scale of the block that holds element `at`. Its barrier also keeps a warp from
    // replacing the old scale before the block's other warp has loaded it.
    DEVICE f32 new_scale(int moment, u64 at, const Pack<f32>& values) const {
        // Magnitudes have the order of their bits, in which a NaN is above all others.
        u32 largest = __float_as_uint(1e-12f);
        EACH(i) largest = max(largest, __float_as_uint(values[i]) & 0x7fffffff);
#pragma unroll
        for (int distance = WARP / 2; distance > 0; distance /= 2)
            largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
        if (bits == 8) {
            const u32 slot = at % N / WARP_VALUES;
            if (lane_index() == 0)
                shared.largest[moment][slot] = largest;
            __syncthreads();
            largest = max(largest, shared.largest[moment][slot ^ 1]);
        }
        return __uint_as_float(largest);
    }

    // Counts a scaled value, whose nearest entry is `stored`.
    DEVICE void tally(int moment, f32 value, f32 stored) const {
        const u32 magnitude = __float_as_uint(value) & 0x7fffffff;
        if (magnitude == 0)
            return;
        u32* counts = shared.counts[moment];
        atomicAdd(counts + (magnitude >> 23), 1);
        if (stored == 0)
            atomicAdd(counts + FLUSHED, 1);
        if (isfinite(value))
            atomicMax(counts + LARGEST, magnitude);
    }

    DEVICE void store(int moment, u64 at, Pack<f32> values, i32 count) const {
        if (moment >= moments)
            return;
        EACH(i) values[i] = i < count ? values[i] : 0.0f;
        const f32 scale = new_scale(moment, at, values);
        if (at - in_block(at) >= len)
            return;
        Pack<f32> scaled;
        EACH(i) scaled[i] = __fdiv_rn(values[i], scale);
        Pack<u32> node = {1, 1, 1, 1};
        for (u32 level = 0; level < bits; level++)
            EACH(i) node[i] = 2 * node[i] + (scaled[i] >= shared.limits[moment][node[i]]);
        u32 word = 0;
        EACH(i) {
            const u32 code = node[i] - (1 << bits);
            word |= code << (i * bits);
            if (is_counting)
                tally(moment, scaled[i], shared.entries[moment][code]);
        }
        if (in_block(at) == 0)
            *reinterpret_cast<f32*>(record(moment, at)) = scale;
        if (bits == 8)
            *reinterpret_cast<u32*>(codes(moment, at)) = word;
        else
            *reinterpret_cast<unsigned short*>(codes(moment, at)) = word;
    }
};
