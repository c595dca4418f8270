// Cross entropy fused with its softmax, computed in FP32. One launch gives the loss, its gradient,
// or both.
//
// A block takes one row, and its threads take turns at the 16-byte packs of logits. The first pass
// finds the row's largest logit and the softmax's denominator Z. The second pass writes the
// gradient, which may overwrite the logits.
//
// Shared memory holds three values for each warp, and then a cache of the row's first
// `cached_packs` packs, which the second pass need not read from global memory again. The size of
// the cache changes no bit of any result.
#include <cfloat>

#include "packs.cuh"

constexpr int MAX_THREADS = 256;
// The number of packs that a thread has in flight.
constexpr int BATCH = 8;
// The bytes of shared memory that come before the cached packs.
constexpr int WARP_BYTES = 3 * MAX_THREADS / WARP * sizeof(f32);
static_assert(WARP_BYTES == 96);

// The kernel's arguments. It mirrors `Args` in src/ops/cross_entropy/.
struct Args {
    const void* logits;
    u64 stride;
    const i64* targets; // A row with a negative target is ignored.
    float2* stats;      // Each row's largest logit m, and 1/Σe^(logit − m).
    f32* losses;        // If this is null, the first pass is skipped and `stats` is read.
    f32* counted;       // This receives 0 for each ignored row, and 1 for each other row.
    void* gradient;     // If this is null, the second pass is skipped.
    u64 gradient_stride;
    const f32* grad_scale; // Every row's gradient is multiplied by this number.
    u32 classes;
    u32 cached_packs;
    f32 target_weight; // The probability that label smoothing leaves on the target.
    f32 smoothing;     // The probability that label smoothing adds to every class.
    // The coefficient of the penalty (log Z)².
    f32 z_loss;
    u32 padding;
};

// Conversions for a pack of 16 bytes that holds N logits of type T.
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

    // Returns the largest logit that is not NaN. From Ampere on, one instruction compares two pairs
    // of 16-bit numbers.
    static DEVICE f32 largest(const uint4 (&bits)[BATCH]) {
#if !TURING
        if constexpr (DTYPE == DType::F16)
            return largest_by_pairs<__half2>(bits);
        if constexpr (DTYPE == DType::BF16)
            return largest_by_pairs<__nv_bfloat162>(bits);
#endif
        f32 maximum = -INFINITY;
        EACH_OF(j, BATCH) EACH_OF(i, N) maximum = fmaxf(maximum, widen(bits[j])[i]);
        return maximum;
    }

    template <class Pair> static DEVICE f32 largest_by_pairs(const uint4 (&bits)[BATCH]) {
        Pair maximum = bit_cast<Pair>(MINUS_INFINITY);
        EACH_OF(j, BATCH) EACH(i) maximum = __hmax2(maximum, bit_cast<Pack<Pair>>(bits[j])[i]);
        return fmaxf(::widen(maximum.x), ::widen(maximum.y));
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

// The unnormalized softmax weights of logits that are at most `maximum`. They are defined so that
// weight(x) / weight(maximum) is e^(x − maximum).
//
// For 16-bit logits, a weight takes one multiply-add and one `ex2`. The rounding of `shift` changes
// all weights by one common factor, which the division cancels. That factor could overflow if
// `maximum` is huge. But then any smaller 16-bit number is so far below it that its weight is 0 in
// any base, so the code uses base 2, which needs no rounding.
template <class T> struct Weights {
    f32 maximum;
    f32 scale;
    f32 shift;

    DEVICE explicit Weights(f32 largest) : maximum(largest) {
        scale = fabsf(maximum) < 0x1p20f ? LOG2_E : 1.0f;
        shift = __fmul_rn(maximum, scale);
    }
    DEVICE f32 operator()(f32 x) const { return exp2_approx(fmaf(x, scale, -shift)); }
    // Returns the factor that converts weights of `before`, whose maximum is no larger, to this
    // scale.
    DEVICE f32 rescale_from(const Weights& before) const {
        return maximum - before.maximum > 128 ? 0.0f : exp2_approx(before.shift - shift);
    }
};

template <> struct Weights<f32> {
    f32 maximum;

    DEVICE explicit Weights(f32 largest) : maximum(largest) {}
    DEVICE f32 operator()(f32 x) const { return expf(x - maximum); }
    DEVICE f32 rescale_from(const Weights& before) const { return expf(before.maximum - maximum); }
};

// Exchanges one value for each warp through shared memory. Lane w gets the `value` of warp w, or
// `otherwise` if the block has no such warp.
DEVICE f32 from_each_warp(f32 value, f32 otherwise, f32* shared) {
    const u32 lane = lane_index();
    if (lane == 0)
        shared[threadIdx.x / WARP] = value;
    __syncthreads();
    return lane < blockDim.x / WARP ? shared[lane] : otherwise;
}

// One row of logits. The logits after its last whole pack are its tail, and each thread takes at
// most one of them.
template <class L> struct Row {
    using T = typename L::Type;
    const Args& args;
    const T* logits;
    f32 (*warp_results)[MAX_THREADS / WARP];
    uint4* cached;

    DEVICE u32 packs() const { return args.classes / L::N; }
    DEVICE u32 tail() const { return packs() * L::N + threadIdx.x; }

    // Writes the row's loss, and returns its statistics, as `Args::stats` defines them.
    DEVICE float2 write_loss(f32 target_logit) const {
        // Each thread keeps a running maximum, and rescales its sum when the maximum grows. The
        // maximum starts finite, so that a logit of −∞ never leads to −∞ − (−∞).
        const bool has_tail = tail() < args.classes;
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
                    bits[j] = load_pack<uint4>(logits, at(j));
            }
            const Weights<T> before = weight;
            weight = Weights<T>(fmaxf(weight.maximum, L::largest(bits)));
            sum = __fmul_rn(sum, weight.rescale_from(before));
            EACH_OF(j, BATCH) {
                if (at(j) < args.cached_packs)
                    cached[at(j)] = bits[j];
                // Summing each pack separately keeps the chains of dependent additions short.
                const Pack<f32, L::N> x = L::widen(bits[j]);
                f32 pack_sum = weight(x[0]);
                EACH_OF(i, L::N - 1) pack_sum += weight(x[i + 1]);
                sum += pack_sum;
            }
            if (args.smoothing > 0) {
                EACH_OF(j, BATCH) EACH_OF(i, L::N) {
                    total += at(j) < packs() ? L::widen(bits[j])[i] : 0.0f;
                }
            }
        }
        const f32 maximum =
            warp_max(from_each_warp(warp_max(weight.maximum), -FLT_MAX, warp_results[0]));
        sum = __fmul_rn(sum / weight(weight.maximum), expf(weight.maximum - maximum));
        sum = warp_sum(from_each_warp(warp_sum(sum), 0.0f, warp_results[1]));
        // Without smoothing this term is skipped, because a logit of −∞ times 0 would give NaN.
        f32 smoothed_sum = 0;
        if (args.smoothing > 0)
            smoothed_sum =
                args.smoothing * warp_sum(from_each_warp(warp_sum(total), 0.0f, warp_results[2]));
        const float2 stat = {maximum, 1.0f / sum};
        if (threadIdx.x == 0) {
            const f32 log_z = maximum + logf(sum);
            const f32 penalty = args.z_loss > 0 ? args.z_loss * log_z * log_z : 0.0f;
            args.losses[blockIdx.x] = maximum -
                                      fmaf(args.target_weight, target_logit, smoothed_sum) +
                                      logf(sum) + penalty;
            args.stats[blockIdx.x] = stat;
        }
        return stat;
    }

    // Writes the gradient, (softmax·(1 + 2·z_loss·log Z) − smoothed one-hot)·grad_scale.
    DEVICE void write_gradient(T* out, float2 stat, i64 target, f32 target_logit) const {
        if (args.z_loss > 0)
            stat.y *= 1 + 2 * args.z_loss * (stat.x - logf(stat.y));
        const Weights<T> weight(stat.x);
        const f32 grad_scale = *args.grad_scale;
        const f32 factor = stat.y / weight(stat.x) * grad_scale;
        const f32 offset = -args.smoothing * grad_scale;
        if (tail() < args.classes)
            out[tail()] = narrow<T>(fmaf(weight(widen(logits[tail()])), factor, offset));
        const auto write = [&](u32 at, uint4 bits) {
            Pack<f32, L::N> x = L::widen(bits);
            EACH_OF(i, L::N) x[i] = fmaf(weight(x[i]), factor, offset);
            store_pack(out, at, L::narrow(x));
        };
        // A thread reads only the cached packs that it wrote itself, so no barrier is needed.
        u32 top = threadIdx.x;
#pragma unroll 2
        for (; top < args.cached_packs; top += blockDim.x) {
            write(top, cached[top]);
        }
#pragma unroll 1
        for (; top < packs(); top += BATCH * blockDim.x) {
            const auto at = [&](int j) { return top + j * blockDim.x; };
            uint4 bits[BATCH];
            EACH_OF(j, BATCH) bits[j] = load_pack<uint4>(logits, at(j), at(j) < packs());
            EACH_OF(j, BATCH) if (at(j) < packs()) write(at(j), bits[j]);
        }
        // The loops treated the target like any other class, so its gradient is overwritten here.
        __syncthreads();
        if (threadIdx.x == 0) {
            const f32 gradient =
                fmaf(expf(target_logit - stat.x), stat.y, -args.target_weight) - args.smoothing;
            out[target] = narrow<T>(gradient * grad_scale);
        }
    }
};

template <class L> DEVICE void cross_entropy(const Args& args) {
    using T = typename L::Type;
    extern __shared__ uint4 shared[];
    const auto warp_results = reinterpret_cast<f32(*)[MAX_THREADS / WARP]>(shared);
    const T* logits = static_cast<const T*>(args.logits) + blockIdx.x * args.stride;
    const Row<L> row = {args, logits, warp_results, shared + WARP_BYTES / sizeof(uint4)};
    T* out = static_cast<T*>(args.gradient) + blockIdx.x * args.gradient_stride;
    const i64 target = args.targets[blockIdx.x];
    if (args.losses && threadIdx.x == 0)
        args.counted[blockIdx.x] = target < 0 ? 0.0f : 1.0f;
    if (target < 0) {
        if (args.losses && threadIdx.x == 0) {
            args.losses[blockIdx.x] = 0;
            args.stats[blockIdx.x] = {0, 0};
        }
        if (!args.gradient)
            return;
#pragma unroll 1
        for (u32 at = threadIdx.x; at < row.packs(); at += blockDim.x) {
            store_pack(out, at, uint4{});
        }
        if (row.tail() < args.classes)
            out[row.tail()] = narrow<T>(0.0f);
        return;
    }
    const f32 target_logit = threadIdx.x == 0 ? widen(logits[target]) : 0.0f;
    const float2 stat = args.losses ? row.write_loss(target_logit) : args.stats[blockIdx.x];
    if (args.gradient)
        row.write_gradient(out, stat, target, target_logit);
}

KERNEL(MAX_THREADS, 2) cross_entropy_f32(Args args) {
    cross_entropy<Logits<f32, DType::F32>>(args);
}
KERNEL(MAX_THREADS, 2) cross_entropy_f16(Args args) {
    cross_entropy<Logits<f16, DType::F16>>(args);
}
KERNEL(MAX_THREADS, 2) cross_entropy_bf16(Args args) {
    cross_entropy<Logits<bf16, DType::BF16>>(args);
}

// Multiplies `len` contiguous numbers by `*factor` in place, with a grid-stride loop. If the factor
// is 1, the kernel returns without touching them.
KERNEL(MAX_THREADS) rescale(FloatArray x, u64 len, const f32* factor) {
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
