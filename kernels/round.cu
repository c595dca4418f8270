// `round_to` rounds a contiguous tensor to a number format. `rounding_stats` gathers statistics on
// what that rounding would do: a histogram of exponents, and counts of underflows and overflows.
//
// In `round_to`, a thread takes one pack, and there is no shared memory. In `rounding_stats`, a
// block takes CHUNK elements, and shared memory holds its COUNTS counters. All atomics are on
// integers, so their order does not affect the result.
#include "round.cuh"

// These constants are mirrored in src/tensor/round/.
constexpr int THREADS = 256;
constexpr int CHUNK = 16384;
// The counters up to NOT_FINITE count the nonzero values by their FP32 exponent field. LARGEST is
// not a count: it holds the bits of the largest finite magnitude.
enum Count { NOT_FINITE = 255, FLUSHED, SUBNORMAL, OVERFLOWED, LARGEST, COUNTS };

struct Args {
    FloatArray x;
    u64 len;
    Rounder rounder;
    const u64* draw_offset;
    // These point to the minimum and the maximum of x, or are null if the format is not scaled.
    const f32* ends[2];

    DEVICE Rounder scaled() const {
        Rounder result = rounder.with_offset(draw_offset);
        if (ends[0])
            result.format = rounder.format.scaled(max_or_nan(fabsf(*ends[0]), fabsf(*ends[1])));
        return result;
    }
};

KERNEL(THREADS) round_to(Args args, FloatArray out) {
    const u64 at = (u64(blockIdx.x) * THREADS + threadIdx.x) * PACK;
    if (at < args.len)
        out.store(at, args.scaled().round(args.x.load(at, args.len - at), at), args.len - at);
}

// Adds the tensor's statistics to `counts`, which is indexed by `Count`.
KERNEL(THREADS) rounding_stats(Args args, u64* counts) {
    __shared__ u32 shared[COUNTS];
    for (int i = threadIdx.x; i < COUNTS; i += THREADS)
        shared[i] = 0;
    __syncthreads();

    const Rounder rounder = args.scaled();
    const f32 normal = power_of_two(rounder.format.least_exponent);
    const f32 least_normal = normal > rounder.format.highest ? 0 : normal;
    const u64 start = u64(blockIdx.x) * CHUNK;
    const u64 end = min(start + CHUNK, args.len);
    u32 flushed = 0;
    u32 subnormal = 0;
    u32 overflowed = 0;
    u32 largest = 0;
    for (u64 at = start + threadIdx.x * PACK; at < end; at += THREADS * PACK) {
        const Pack<f32> x = args.x.load(at, end - at);
        const Pack<f32> uniform = rounder.uniforms(at);
        EACH(i) {
            if (x[i] != 0)
                atomicAdd(&shared[exponent_of(x[i]) + 127], 1);
            if (x[i] != 0 && isfinite(x[i])) {
                const f32 unbounded = rounder.format.round_unbounded(x[i], uniform[i]);
                flushed += unbounded == 0;
                subnormal += unbounded != 0 && fabsf(unbounded) < least_normal;
                overflowed += rounder.format.overflows(unbounded);
                largest = max(largest, __float_as_uint(fabsf(x[i])));
            }
        }
    }
    flushed = warp_sum(flushed);
    subnormal = warp_sum(subnormal);
    overflowed = warp_sum(overflowed);
    if (lane_index() == 0) {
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
