// Layer norm and RMS norm over contiguous rows, in FP32.
//
// A warp takes one row and walks it several times; after the first, the row is in the first-level
// cache. Shared memory holds two numbers a row in the backward pass.
#include "array.cuh"

// The more rows a block has, the less often the weight is fetched.
constexpr int FORWARD_WARPS = 16, WARPS = 8;

struct Rows {
    Floats x;
    const f32* weight;
    float2* stats; // A row's mean, and 1/√(variance + ε).
    u32 rows, width;
    u64 centred; // If not, the mean counts as 0 and there is no bias.

    // Calls `use` with the column, the offset and the count of each of this lane's packs of a row.
    template <class Use> DEVICE void walk(u32 row, Use use) const {
        for (u32 column = threadIdx.x % WARP * PACK; column < width; column += WARP * PACK) {
            use(column, u64(row) * width + column, i32(width - column));
        }
    }

    DEVICE Pack<f32> normalised(u64 at, i64 count, float2 stat) const {
        Pack<f32> values = x.load(at, count);
        EACH(i) values[i] = (values[i] - stat.x) * stat.y;
        return values;
    }
};

KERNEL(FORWARD_WARPS* WARP) normalise(Rows job, const f32* bias, f32 epsilon, Floats out) {
    const u32 row = blockIdx.x * FORWARD_WARPS + threadIdx.x / WARP;
    if (row >= job.rows)
        return;
    f32 sum = 0, squares = 0;
    if (job.centred) {
        job.walk(row, [&](u32, u64 at, i32 count) {
            const Pack<f32> x = job.x.load(at, count);
            EACH(i) sum += x[i];
        });
    }
    const f32 mean = warp_sum(sum) / job.width;
    // The variance comes from centred values, so a large mean cancels nothing.
    job.walk(row, [&](u32, u64 at, i32 count) {
        const Pack<f32> x = job.x.load(at, count);
        EACH(i) if (i < count) squares += (x[i] - mean) * (x[i] - mean);
    });
    const float2 stat = {mean, 1.0f / sqrtf(warp_sum(squares) / job.width + epsilon)};
    if (threadIdx.x % WARP == 0)
        job.stats[row] = stat;
    job.walk(row, [&](u32 column, u64 at, i32 count) {
        const Pack<f32> w = load<f32>(job.weight + column, count),
                        b = load<f32>(bias + column, job.centred ? count : 0);
        Pack<f32> y = job.normalised(at, count, stat);
        EACH(i) y[i] = y[i] * w[i] + b[i];
        out.store(at, y, count);
    });
}

// Writes dx, plus `earlier` unless that is null, and [chunks, 2, width]: the weight's and the
// bias's gradient from each chunk of rows.
//
// A block takes one chunk, eight rows at a time. First each warp takes a row's two means. Then each
// thread takes columns of all eight, which are still in the cache.
KERNEL(WARPS* WARP)
norm_grad(Rows job, Floats grad, Floats earlier, Floats dx, u32 chunk, f32* partial) {
    __shared__ float2 means[WARPS];
    const u32 start = blockIdx.x * chunk, end = min(start + chunk, job.rows);
    partial += u64(blockIdx.x) * 2 * job.width;
    for (u32 top = start; top < end; top += WARPS) {
        if (const u32 row = top + threadIdx.x / WARP; row < end) {
            const float2 stat = job.stats[row];
            f32 shift = 0, tilt = 0;
            job.walk(row, [&](u32 column, u64 at, i32 count) {
                const Pack<f32> w = load<f32>(job.weight + column, count), g = grad.load(at, count),
                                normal = job.normalised(at, count, stat);
                EACH(i) if (i < count) shift += g[i] * w[i], tilt += g[i] * w[i] * normal[i];
            });
            shift = job.centred ? warp_sum(shift) / job.width : 0.0f;
            tilt = warp_sum(tilt) / job.width;
            if (threadIdx.x % WARP == 0)
                means[row - top] = {shift, tilt};
        }
        __syncthreads();
        for (u32 column = threadIdx.x * PACK; column < job.width; column += WARPS * WARP * PACK) {
            const i32 count = job.width - column, summed = top == start ? 0 : count;
            const Pack<f32> w = load<f32>(job.weight + column, count);
            Pack<f32> dweight = load<f32>(partial + column, summed),
                      dbias = load<f32>(partial + job.width + column, summed);
            for (u32 row = top; row < min(top + WARPS, end); row++) {
                const u64 at = u64(row) * job.width + column;
                const float2 stat = job.stats[row], mean = means[row - top];
                Pack<f32> sum = earlier.load(at, earlier.data ? count : 0);
                const Pack<f32> g = grad.load(at, count), normal = job.normalised(at, count, stat);
                EACH(i) {
                    sum[i] += (g[i] * w[i] - mean.x - normal[i] * mean.y) * stat.y;
                    dweight[i] += g[i] * normal[i], dbias[i] += g[i];
                }
                dx.store(at, sum, count);
            }
            store(partial + column, dweight, count);
            store(partial + job.width + column, dbias, count);
        }
        __syncthreads();
    }
}
