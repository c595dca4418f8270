// Rounding a contiguous tensor to a format, and the census of what that rounding does to it.
//
// A thread takes a pack at a time. In the census a block takes one chunk, and counts in shared
// memory. All atomics are on integers, so their order does not matter.
#include "round.cuh"

// These mirror src/tensor/round/mod.rs.
constexpr int THREADS = 256, CHUNK = 16384;
enum Count { NOT_FINITE = 255, FLUSHED, SUBNORMAL, OVERFLOWED, LARGEST, COUNTS };

struct Job {
    Floats x;
    u64 len;
    Rounder rounder;
    const f32* ends[2]; // The least and the greatest of x, or null if the format is not scaled.

    DEVICE Rounder fitted() const {
        Rounder result = rounder;
        if (ends[0])
            result.lattice = rounder.lattice.fitted(greater(fabsf(*ends[0]), fabsf(*ends[1])));
        return result;
    }
};

KERNEL(THREADS) round_to(Job job, Floats out) {
    const u64 at = (u64(blockIdx.x) * THREADS + threadIdx.x) * PACK;
    if (at < job.len)
        out.store(at, job.fitted().round(job.x.load(at, job.len - at), at), job.len - at);
}

// Adds to `counts`, whose first 256 are of the nonzero values by the exponent field of FP32.
KERNEL(THREADS) census(Job job, u64* counts) {
    __shared__ u32 shared[COUNTS];
    for (int i = threadIdx.x; i < COUNTS; i += THREADS)
        shared[i] = 0;
    __syncthreads();

    const Rounder rounder = job.fitted();
    const f32 normal = power_of_two(rounder.lattice.least_exponent);
    const f32 least_normal = normal > rounder.lattice.highest ? 0 : normal;
    const u64 start = u64(blockIdx.x) * CHUNK, end = min(start + CHUNK, job.len);
    u32 flushed = 0, subnormal = 0, overflowed = 0, largest = 0;
    for (u64 at = start + threadIdx.x * PACK; at < end; at += THREADS * PACK) {
        const Pack<f32> x = job.x.load(at, end - at), chance = rounder.chances(at);
        EACH(i) {
            if (x[i] != 0)
                atomicAdd(&shared[exponent_of(x[i]) + 127], 1);
            if (x[i] != 0 && isfinite(x[i])) {
                const f32 snapped = rounder.lattice.snap(x[i], chance[i]);
                flushed += snapped == 0;
                subnormal += snapped != 0 && fabsf(snapped) < least_normal;
                overflowed += rounder.lattice.is_past(snapped);
                largest = max(largest, __float_as_uint(fabsf(x[i])));
            }
        }
    }
    flushed = warp_sum(flushed), subnormal = warp_sum(subnormal), overflowed = warp_sum(overflowed);
    if (threadIdx.x % WARP == 0) {
        atomicAdd(&shared[FLUSHED], flushed);
        atomicAdd(&shared[SUBNORMAL], subnormal);
        atomicAdd(&shared[OVERFLOWED], overflowed);
    }
    atomicMax(&shared[LARGEST], largest);
    __syncthreads();

    for (int i = threadIdx.x; i < COUNTS; i += THREADS) {
        if (i == LARGEST)
            atomicMax(&counts[i], u64(shared[i]));
        else if (shared[i] != 0)
            atomicAdd(&counts[i], u64(shared[i]));
    }
}
