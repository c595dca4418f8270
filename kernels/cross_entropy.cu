// Cross entropy fused with its softmax, in FP32. Each pass reads the logits once.
//
// A block takes one row: one warp for few classes, sixteen for many. Shared memory holds a value
// per warp.
#include <cfloat>

#include "array.cuh"

constexpr int MAX_THREADS = 512;

struct Rows {
    Floats logits;
    u64 stride;
    const i64* targets; // A negative one is ignored.
    float2* stats;      // A row's largest logit m, and 1/Σe^(logit − m).
    u32 rows, classes;
    f32 kept, even; // The share of a target that stays with it, and that which each class gets.
    f32 z_loss;
};

// Gives every lane one warp's `value`, or `otherwise` if the block has no warp of its number.
DEVICE f32 from_each_warp(f32 value, f32 otherwise, f32 (&shared)[WARP]) {
    const u32 lane = threadIdx.x % WARP;
    if (lane == 0)
        shared[threadIdx.x / WARP] = value;
    __syncthreads();
    return lane < blockDim.x / WARP ? shared[lane] : otherwise;
}

// Writes [2, rows]: each row's loss, and then 1 for each row that counts.
template <int N> DEVICE void forward(const Rows& job, f32* terms) {
    __shared__ f32 shared[3][WARP];
    const u32 row = blockIdx.x;
    const i64 target = job.targets[row];
    const u32 classes = target < 0 ? 0 : job.classes;
    // Each thread keeps a running maximum, and rescales its sum when that grows. The maximum starts
    // finite, so that a logit of −∞ never meets −∞.
    f32 mine = -FLT_MAX, sum = 0, total = 0;
    for (u32 column = threadIdx.x * N; column < classes; column += blockDim.x * N) {
        const i32 count = classes - column;
        const Pack<f32, N> x = job.logits.load<f32, N>(row * job.stride + column, count);
        const f32 before = mine;
        EACH_OF(i, N) if (i < count) mine = fmaxf(mine, x[i]);
        EACH_OF(i, N) total += x[i];
        sum *= expf(before - mine);
        EACH_OF(i, N) if (i < count) sum += expf(x[i] - mine);
    }
    const f32 most = warp_max(from_each_warp(warp_max(mine), -FLT_MAX, shared[0]));
    sum = warp_sum(from_each_warp(warp_sum(sum * expf(mine - most)), 0.0f, shared[1]));
    total = warp_sum(from_each_warp(warp_sum(total), 0.0f, shared[2]));
    if (threadIdx.x != 0)
        return;
    job.stats[row] = {most, 1.0f / sum};
    // Without smoothing, a logit of −∞ elsewhere must not meet its share of 0.
    const f32 spread = job.even > 0 ? job.even * total : 0.0f;
    const auto chosen = [&] {
        return job.kept * job.logits.load(row * job.stride + target, 1)[0] + spread;
    };
    const f32 log_z = most + logf(sum),
              penalty = job.z_loss > 0 ? job.z_loss * log_z * log_z : 0.0f;
    terms[row] = target < 0 ? 0.0f : most - chosen() + logf(sum) + penalty;
    terms[job.rows + row] = target < 0 ? 0.0f : 1.0f;
}

// Writes (softmax·(1 + 2·z_loss·log Z) − smoothed one-hot)·share.
template <int N>
DEVICE void backward(const Rows& job, const f32* share, Floats out, u64 out_stride) {
    const u32 row = blockIdx.x;
    const i64 target = job.targets[row];
    float2 stat = job.stats[row];
    if (job.z_loss > 0)
        stat.y *= 1 + 2 * job.z_loss * (stat.x - logf(stat.y));
    const f32 factor = *share;
    for (u32 column = threadIdx.x * N; column < job.classes; column += blockDim.x * N) {
        const i32 count = job.classes - column;
        Pack<f32, N> x = {};
        if (target >= 0) {
            x = job.logits.load<f32, N>(row * job.stride + column, count);
            EACH_OF(i, N)
            x[i] = (expf(x[i] - stat.x) * stat.y - (column + i == target) * job.kept - job.even) *
                   factor;
        }
        out.store(row * out_stride + column, x, count);
    }
}

#define KERNELS(N)                                                                                 \
    KERNEL(MAX_THREADS) cross_entropy_##N(Rows job, f32* terms) { forward<N>(job, terms); }        \
    KERNEL(MAX_THREADS)                                                                            \
    cross_entropy_grad_##N(Rows job, const f32* share, Floats out, u64 stride) {                   \
        backward<N>(job, share, out, stride);                                                      \
    }

KERNELS(4)
KERNELS(8)
