// Cross entropy fused with its softmax, in FP32: the loss, its gradient, or both in one launch.
//
// A block takes one row, and its threads take 16-byte packs of logits in turn. The first pass finds
// the row's largest logit and the softmax's denominator. The second writes the gradient, which may
// replace the logits.
//
// Shared memory holds three values for each warp, and then the row's first `held_packs` packs, so
// that the second pass need not read them from global memory again. How many are held changes no
// bit of any result.
#include <cfloat>

#include "packs.cuh"

constexpr int MAX_THREADS = 256;
// The packs that a thread has in flight.
constexpr int BATCH = 8;
// The shared memory that comes before the held packs.
constexpr int WARP_BYTES = 3 * MAX_THREADS / WARP * sizeof(f32);
static_assert(WARP_BYTES == 96);

// Mirrors `Args` in src/ops/cross_entropy/cuda.rs.
struct Rows {
    const void* logits;
    u64 stride;
    const i64* targets; // A negative one is ignored.
    float2* stats;      // Each row's largest logit m, and 1/Σe^(logit − m).
    f32* losses;        // If this is null, the first pass is skipped and `stats` is read.
    f32* counted;       // It gets 1 for each row that counts, and 0 for the others.
    void* gradient;     // If this is null, the second pass is skipped.
    u64 gradient_stride;
    const f32* share; // The factor of every row's gradient.
    u32 classes;
    u32 held_packs;
    f32 kept; // The share of a target that stays with it.
    f32 even; // The share of a target that each class gets.
    f32 z_loss;
    u32 padding;
};

// How a pack of 16 bytes holds logits of type T.
template <class T, DType DTYPE> struct Logits {
    using Type = T;
    static constexpr int N = sizeof(uint4) / sizeof(T);
    static constexpr u32 MINUS_INFINITY = DTYPE == DType::F32   ? 0xff800000u
                                          : DTYPE == DType::F16 ? 0xfc00fc00u
                                                                : 0xff80ff80u;

    static DEVICE Pack<f32, N> widen(uint4 bits) {
        if constexpr (DTYPE == DType::F32) {
            return unpack(bits);
        } else {
            const Pack<f32> a = unpack(uint2{bits.x, bits.y}, DTYPE);
            const Pack<f32> b = unpack(uint2{bits.z, bits.w}, DTYPE);
            return {a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
        }
    }

    // The largest logit that is not NaN. Since Ampere, one instruction compares two 16-bit pairs.
    static DEVICE f32 largest(const uint4 (&bits)[BATCH]) {
#if !TURING
        if constexpr (DTYPE == DType::F16)
            return largest_by_pairs<__half2>(bits);
        if constexpr (DTYPE == DType::BF16)
            return largest_by_pairs<__nv_bfloat162>(bits);
#endif
        f32 most = -INFINITY;
        EACH_OF(j, BATCH) EACH_OF(i, N) most = fmaxf(most, widen(bits[j])[i]);
        return most;
    }

    template <class Pair> static DEVICE f32 largest_by_pairs(const uint4 (&bits)[BATCH]) {
        Pair most = bit_cast<Pair>(MINUS_INFINITY);
        EACH_OF(j, BATCH) EACH(i) most = __hmax2(most, bit_cast<Pack<Pair>>(bits[j])[i]);
        return fmaxf(::widen(most.x), ::widen(most.y));
    }

    static DEVICE uint4 narrow(const Pack<f32, N>& x) {
        if constexpr (DTYPE == DType::F32) {
            return pack<uint4>(x);
        } else {
            return {pack_pair(x[0], x[1], DTYPE), pack_pair(x[2], x[3], DTYPE),
                    pack_pair(x[4], x[5], DTYPE), pack_pair(x[6], x[7], DTYPE)};
        }
    }
};

DEVICE f32 exp2_approx(f32 x) {
    f32 y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// The softmax's weights of logits up to `most`: weight(x) / weight(most) is e^(x − most).
//
// For 16-bit logits a weight is one multiply-add and one `ex2`. Rounding `shift` then changes all
// weights by one factor, which the division takes out. That factor could overflow if `most` is
// huge. But any lesser 16-bit number is then so far below it that its weight is 0 in any base, so
// base 2 serves, which needs no rounding.
template <class T> struct Weights {
    f32 most;
    f32 scale;
    f32 shift;

    DEVICE explicit Weights(f32 largest) : most(largest) {
        scale = fabsf(most) < 0x1p20f ? 1.44269504088896341f : 1.0f;
        shift = __fmul_rn(most, scale);
    }
    DEVICE f32 operator()(f32 x) const { return exp2_approx(fmaf(x, scale, -shift)); }
    // The factor that turns the weights of `before`, whose `most` is no larger, into these.
    DEVICE f32 since(const Weights& before) const {
        return most - before.most > 128 ? 0.0f : exp2_approx(before.shift - shift);
    }
};

template <> struct Weights<f32> {
    f32 most;

    DEVICE explicit Weights(f32 largest) : most(largest) {}
    DEVICE f32 operator()(f32 x) const { return expf(x - most); }
    DEVICE f32 since(const Weights& before) const { return expf(before.most - most); }
};

// Gives every lane one warp's `value`, or `otherwise` if the block has no warp of its number.
DEVICE f32 from_each_warp(f32 value, f32 otherwise, f32* shared) {
    const u32 lane = threadIdx.x % WARP;
    if (lane == 0)
        shared[threadIdx.x / WARP] = value;
    __syncthreads();
    return lane < blockDim.x / WARP ? shared[lane] : otherwise;
}

// One row of logits, as a thread sees it. The logits past its last whole pack are its tail, of
// which a thread has one at most.
template <class L> struct Row {
    using T = typename L::Type;
    const Rows& job;
    const T* logits;
    f32 (*of_warps)[MAX_THREADS / WARP];
    uint4* held;

    DEVICE u32 packs() const { return job.classes / L::N; }
    DEVICE u32 tail() const { return packs() * L::N + threadIdx.x; }

    // Writes the row's loss, and returns its statistics. `chosen` is the target's logit.
    DEVICE float2 write_loss(f32 chosen) const {
        // Each thread keeps a running maximum, and rescales its sum when that grows. The maximum
        // starts finite, so that a logit of −∞ never meets −∞.
        const bool has_tail = tail() < job.classes;
        const f32 last = has_tail ? widen(logits[tail()]) : -INFINITY;
        Weights<T> weight(fmaxf(last, -FLT_MAX));
        f32 sum = weight(last);
        f32 total = has_tail ? last : 0.0f;
#pragma unroll 1
        for (u32 top = threadIdx.x; top < packs(); top += BATCH * blockDim.x) {
            const auto at = [&](int j) { return top + j * blockDim.x; };
            uint4 bits[BATCH];
            EACH_OF(j, BATCH) {
                constexpr u32 NONE = L::MINUS_INFINITY;
                bits[j] = {NONE, NONE, NONE, NONE};
                if (at(j) < packs())
                    bits[j] = fetch<uint4>(logits, at(j));
            }
            const Weights<T> before = weight;
            weight = Weights<T>(fmaxf(weight.most, L::largest(bits)));
            sum = __fmul_rn(sum, weight.since(before));
            EACH_OF(j, BATCH) {
                if (at(j) < job.held_packs)
                    held[at(j)] = bits[j];
                // A sum for each pack keeps the chains of additions short.
                const Pack<f32, L::N> x = L::widen(bits[j]);
                f32 of_pack = weight(x[0]);
                EACH_OF(i, L::N - 1) of_pack += weight(x[i + 1]);
                sum += of_pack;
            }
            if (job.even > 0) {
                EACH_OF(j, BATCH) EACH_OF(i, L::N) {
                    total += at(j) < packs() ? L::widen(bits[j])[i] : 0.0f;
                }
            }
        }
        const f32 most = warp_max(from_each_warp(warp_max(weight.most), -FLT_MAX, of_warps[0]));
        sum = __fmul_rn(sum / weight(weight.most), expf(weight.most - most));
        sum = warp_sum(from_each_warp(warp_sum(sum), 0.0f, of_warps[1]));
        // Without smoothing, a logit of −∞ elsewhere must not meet its share of 0.
        f32 spread = 0;
        if (job.even > 0)
            spread = job.even * warp_sum(from_each_warp(warp_sum(total), 0.0f, of_warps[2]));
        const float2 stat = {most, 1.0f / sum};
        if (threadIdx.x == 0) {
            const f32 log_z = most + logf(sum);
            const f32 penalty = job.z_loss > 0 ? job.z_loss * log_z * log_z : 0.0f;
            job.losses[blockIdx.x] = most - fmaf(job.kept, chosen, spread) + logf(sum) + penalty;
            job.stats[blockIdx.x] = stat;
        }
        return stat;
    }

    // Writes (softmax·(1 + 2·z_loss·log Z) − smoothed one-hot)·share.
    DEVICE void write_gradient(T* out, float2 stat, i64 target, f32 chosen) const {
        if (job.z_loss > 0)
            stat.y *= 1 + 2 * job.z_loss * (stat.x - logf(stat.y));
        const Weights<T> weight(stat.x);
        const f32 share = *job.share;
        const f32 factor = stat.y / weight(stat.x) * share;
        const f32 offset = -job.even * share;
        if (tail() < job.classes)
            out[tail()] = narrow<T>(fmaf(weight(widen(logits[tail()])), factor, offset));
        const auto write = [&](u32 at, uint4 bits) {
            Pack<f32, L::N> x = L::widen(bits);
            EACH_OF(i, L::N) x[i] = fmaf(weight(x[i]), factor, offset);
            put(out, at, L::narrow(x));
        };
        // A thread reads back only the packs that it put there itself.
        u32 top = threadIdx.x;
#pragma unroll 2
        for (; top < job.held_packs; top += blockDim.x) {
            write(top, held[top]);
        }
#pragma unroll 1
        for (; top < packs(); top += BATCH * blockDim.x) {
            const auto at = [&](int j) { return top + j * blockDim.x; };
            uint4 bits[BATCH];
            EACH_OF(j, BATCH) bits[j] = fetch<uint4>(logits, at(j), at(j) < packs());
            EACH_OF(j, BATCH) if (at(j) < packs()) write(at(j), bits[j]);
        }
        // The loops treated the target as any other class.
        __syncthreads();
        if (threadIdx.x == 0) {
            const f32 gradient = fmaf(expf(chosen - stat.x), stat.y, -job.kept) - job.even;
            out[target] = narrow<T>(gradient * share);
        }
    }
};

template <class L> DEVICE void cross_entropy(const Rows& job) {
    using T = typename L::Type;
    extern __shared__ uint4 shared[];
    const auto of_warps = reinterpret_cast<f32(*)[MAX_THREADS / WARP]>(shared);
    const T* logits = static_cast<const T*>(job.logits) + blockIdx.x * job.stride;
    const Row<L> row = {job, logits, of_warps, shared + WARP_BYTES / sizeof(uint4)};
    T* out = static_cast<T*>(job.gradient) + blockIdx.x * job.gradient_stride;
    const i64 target = job.targets[blockIdx.x];
    if (job.losses && threadIdx.x == 0)
        job.counted[blockIdx.x] = target < 0 ? 0.0f : 1.0f;
    if (target < 0) {
        if (job.losses && threadIdx.x == 0) {
            job.losses[blockIdx.x] = 0;
            job.stats[blockIdx.x] = {0, 0};
        }
        if (!job.gradient)
            return;
#pragma unroll 1
        for (u32 at = threadIdx.x; at < row.packs(); at += blockDim.x) {
            put(out, at, uint4{});
        }
        if (row.tail() < job.classes)
            out[row.tail()] = narrow<T>(0.0f);
        return;
    }
    const f32 chosen = threadIdx.x == 0 ? widen(logits[target]) : 0.0f;
    const float2 stat = job.losses ? row.write_loss(chosen) : job.stats[blockIdx.x];
    if (job.gradient)
        row.write_gradient(out, stat, target, chosen);
}

KERNEL(MAX_THREADS, 2) cross_entropy_f32(Rows job) { cross_entropy<Logits<f32, DType::F32>>(job); }
KERNEL(MAX_THREADS, 2) cross_entropy_f16(Rows job) { cross_entropy<Logits<f16, DType::F16>>(job); }
KERNEL(MAX_THREADS, 2) cross_entropy_bf16(Rows job) {
    cross_entropy<Logits<bf16, DType::BF16>>(job);
}

// Multiplies `len` contiguous numbers by a factor, in place. If that is 1, it touches nothing.
KERNEL(MAX_THREADS) rescale(Floats x, u64 len, const f32* factor) {
    const f32 by = *factor;
    if (by == 1)
        return;
    const u64 step = u64(gridDim.x) * blockDim.x * PACK;
#pragma unroll 1
    for (u64 at = (blockIdx.x * blockDim.x + threadIdx.x) * PACK; at < len; at += step) {
        Pack<f32> values = x.load(at, len - at);
        EACH(i) values[i] *= by;
        x.store(at, values, len - at);
    }
}
