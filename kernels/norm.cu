// Layer norm and RMS norm over contiguous rows, in FP32.
//
// A warp takes one row and walks it several times; after the first, the row is in the first-level
// cache. Only the weight gradient uses shared memory.
#include "array.cuh"

constexpr int WARPS = 8;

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

DEVICE u32 row_of_warp() { return blockIdx.x * WARPS + threadIdx.x / WARP; }

KERNEL(WARPS* WARP) normalise(Rows job, const f32* bias, f32 epsilon, Floats out) {
    const u32 row = row_of_warp();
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

KERNEL(WARPS* WARP) norm_input_grad(Rows job, Floats grad, Floats dx) {
    const u32 row = row_of_warp();
    if (row >= job.rows)
        return;
    const float2 stat = job.stats[row];
    const auto weighted = [&](u32 column, u64 at, i32 count) {
        const Pack<f32> w = load<f32>(job.weight + column, count);
        Pack<f32> g = grad.load(at, count);
        EACH(i) g[i] *= w[i];
        return g;
    };
    f32 shift = 0, tilt = 0;
    job.walk(row, [&](u32 column, u64 at, i32 count) {
        const Pack<f32> g = weighted(column, at, count), normal = job.normalised(at, count, stat);
        EACH(i) if (i < count) shift += g[i], tilt += g[i] * normal[i];
    });
    shift = job.centred ? warp_sum(shift) / job.width : 0.0f;
    tilt = warp_sum(tilt) / job.width;
    job.walk(row, [&](u32 column, u64 at, i32 count) {
        const Pack<f32> normal = job.normalised(at, count, stat);
        Pack<f32> g = weighted(column, at, count);
        EACH(i) g[i] = (g[i] - shift - normal[i] * tilt) * stat.y;
        dx.store(at, g, count);
    });
}

// Writes [chunks, 2, width]: the weight's and the bias's gradient from each chunk of rows. A block
// takes 128 columns (y) of one chunk (x). Its warps take every eighth row, and meet in shared
// memory: [weight or bias][warp][lane] packs.
KERNEL(WARPS* WARP) norm_weight_grad(Rows job, Floats grad, u32 chunk, f32* partial) {
    __shared__ Pack<f32> shared[2][WARPS][WARP];
    const u32 warp = threadIdx.x / WARP, column = (blockIdx.y * WARP + threadIdx.x % WARP) * PACK;
    const i64 count = i64(job.width) - column;
    const u32 end = min((blockIdx.x + 1) * chunk, job.rows);
    Pack<f32> dweight = {}, dbias = {};
    for (u32 row = blockIdx.x * chunk + warp; row < end; row += WARPS) {
        const u64 at = u64(row) * job.width + column;
        const Pack<f32> g = grad.load(at, count),
                        normal = job.normalised(at, count, job.stats[row]);
        EACH(i) dweight[i] += g[i] * normal[i], dbias[i] += g[i];
    }
    dweight = fold_over_warps<Sum>(dweight, shared[0]);
    dbias = fold_over_warps<Sum>(dbias, shared[1]);
    if (warp == 0) {
        partial += u64(blockIdx.x) * 2 * job.width + column;
        store(partial, dweight, count);
        store(partial + job.width, dbias, count);
    }
}
