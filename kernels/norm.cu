// Layer norm and RMS norm over contiguous rows, in FP32.
//
// A block takes a chunk of consecutive rows, and its threads share out the columns. A thread has
// the same columns in every row, so it can sum their weight's and bias's gradients by itself.
//
// The `held` kernels keep their rows in registers, and load each pack once. A thread has PACKS
// packs of each of ROWS rows at a time, and asks for all of them before it uses any. The `streamed`
// kernels take any width and any dtypes, and walk each row again for each sum.
//
// Shared memory holds each warp's part of the sums along the rows.
#include "packs.cuh"

constexpr int MAX_WARPS = 32;

// Mirrors `Args` in src/ops/norm/cuda.rs.
struct Rows {
    Floats x;
    const f32* weight;
    float2* stats; // Each row's mean, and 1/√(variance + ε).
    u32 rows;
    u32 width;
    u32 chunk;   // The rows that a block takes.
    u32 centred; // If this is 0, the mean counts as 0 and there is no bias.

    DEVICE u32 first_row() const { return blockIdx.x * chunk; }
    DEVICE u32 end_row() const { return min(first_row() + chunk, rows); }
};

// Mirrors `GradArgs` in src/ops/norm/cuda.rs.
struct Gradients {
    Floats grad;
    Floats earlier; // A gradient to add to dx, or null.
    Floats dx;
    Floats rounded; // A place for dx in 16 bits, or null.
    // [chunks, sums, width]: each chunk's gradient of the weight and of the bias. If `sums` is 3,
    // the column sums of dx follow, taken after it was rounded.
    f32* partial;
    u64 sums;
};

// Takes N sums over the block at once, where N is a power of two. A thread gives its terms of all
// of them, and gets back sum number `lane % N`. Calls use two buffers in turn, so that each needs
// only one barrier.
template <int N> struct BlockSum {
    u32 turn = 0;

    DEVICE f32 operator()(Pack<f32, N> terms) {
        __shared__ f32 buffers[2][MAX_WARPS][N];
        const u32 lane = threadIdx.x % WARP;
        // In its first steps, the butterfly also halves the number of sums that a lane carries.
#pragma unroll
        for (int distance = 1; distance < N; distance *= 2) {
            EACH_OF(i, N / 2 / distance) {
                const f32 kept = lane & distance ? terms[2 * i + 1] : terms[2 * i];
                const f32 sent = lane & distance ? terms[2 * i] : terms[2 * i + 1];
                terms[i] = kept + __shfl_xor_sync(ALL_LANES, sent, distance);
            }
        }
#pragma unroll
        for (int distance = N; distance < WARP; distance *= 2) {
            terms[0] += __shfl_xor_sync(ALL_LANES, terms[0], distance);
        }
        turn ^= 1;
        if (lane < N)
            buffers[turn][threadIdx.x / WARP][lane] = terms[0];
        __syncthreads();
        f32 total = 0;
#pragma unroll 1
        for (u32 warp = 0; warp < blockDim.x / WARP; warp++) {
            total += buffers[turn][warp][lane % N];
        }
        return total;
    }
};

DEVICE f32 from_lane(f32 value, int lane) { return __shfl_sync(ALL_LANES, value, lane); }

DEVICE f32 normalised(f32 x, float2 stat) { return __fmul_rn(x - stat.x, stat.y); }

// The gradient of one element. `weighted` is its output's gradient times its weight. `shift` is the
// row's mean of `weighted`, and `tilt` is the row's mean of `weighted` times `normal`.
DEVICE f32 input_gradient(f32 weighted, f32 normal, f32 shift, f32 tilt, f32 scale, f32 earlier) {
    return fmaf(fmaf(-normal, tilt, weighted - shift), scale, earlier);
}

// The place in its row of this thread's pack number `p`.
DEVICE u32 own_pack(int p) { return threadIdx.x + p * blockDim.x; }

template <class X, class Y, int PACKS, int ROWS>
DEVICE void forward_held(const Rows& job, const f32* bias, f32 epsilon, Floats out) {
    const u32 packs = job.width / PACK;
    const u32 end = job.end_row();
    BlockSum<ROWS> block_sum;
    Pack<f32> w[PACKS];
    Pack<f32> b[PACKS];
    EACH_OF(p, PACKS) {
        w[p] = unpack(fetch<uint4>(job.weight, own_pack(p), own_pack(p) < packs));
        b[p] = unpack(fetch<uint4>(bias, own_pack(p), own_pack(p) < packs && job.centred));
    }
    for (u32 top = job.first_row(); top < end; top += ROWS) {
        const auto at = [&](int r, int p) { return u64(top + r) * packs + own_pack(p); };
        const auto inside = [&](int r, int p) { return top + r < end && own_pack(p) < packs; };
        X bits[ROWS][PACKS];
        EACH_OF(r, ROWS)
        EACH_OF(p, PACKS) bits[r][p] = fetch<X>(job.x.data, at(r, p), inside(r, p));

        Pack<f32> x[ROWS][PACKS];
        Pack<f32, ROWS> sums = {};
        EACH_OF(r, ROWS) EACH_OF(p, PACKS) {
            x[r][p] = unpack(bits[r][p], job.x.dtype);
            EACH(i) sums[r] += x[r][p][i];
        }
        // Lane r works out the statistics of row r.
        const f32 own_mean = job.centred ? block_sum(sums) / job.width : 0.0f;
        // The variance comes from centred values, so a large mean cancels nothing.
        Pack<f32, ROWS> squares = {};
        EACH_OF(r, ROWS) {
            const f32 mean = from_lane(own_mean, r);
            EACH_OF(p, PACKS) EACH(i) {
                x[r][p][i] = own_pack(p) < packs ? x[r][p][i] - mean : 0.0f;
                squares[r] = fmaf(x[r][p][i], x[r][p][i], squares[r]);
            }
        }
        const f32 own_scale = 1.0f / sqrtf(block_sum(squares) / job.width + epsilon);
        if (threadIdx.x < ROWS && top + threadIdx.x < end)
            job.stats[top + threadIdx.x] = {own_mean, own_scale};

        EACH_OF(r, ROWS) {
            const f32 scale = from_lane(own_scale, r);
            EACH_OF(p, PACKS) {
                Pack<f32> y;
                EACH(i) y[i] = fmaf(x[r][p][i] * scale, w[p][i], b[p][i]);
                if (inside(r, p))
                    put(out.data, at(r, p), pack<Y>(y, out.dtype));
            }
        }
    }
}

template <class X, class Y, int PACKS, int ROWS>
DEVICE void backward_held(const Rows& job, const Gradients& pass) {
    const u32 packs = job.width / PACK;
    const u32 end = job.end_row();
    const f32 per_column = 1.0f / job.width;
    BlockSum<2 * ROWS> block_sum;
    Pack<f32> dweight[PACKS] = {};
    Pack<f32> dbias[PACKS] = {};
    Pack<f32> column_sums[PACKS] = {};
    for (u32 top = job.first_row(); top < end; top += ROWS) {
        const auto at = [&](int r, int p) { return u64(top + r) * packs + own_pack(p); };
        const auto inside = [&](int r, int p) { return top + r < end && own_pack(p) < packs; };
        float2 stats[ROWS];
        uint4 weight[PACKS];
        X x[ROWS][PACKS];
        Y grad[ROWS][PACKS];
        X earlier[ROWS][PACKS];
        EACH_OF(r, ROWS) EACH_OF(p, PACKS) {
            x[r][p] = fetch<X>(job.x.data, at(r, p), inside(r, p));
            grad[r][p] = fetch<Y>(pass.grad.data, at(r, p), inside(r, p));
            earlier[r][p] =
                fetch<X>(pass.earlier.data, at(r, p), inside(r, p) && pass.earlier.data);
        }
        EACH_OF(r, ROWS) stats[r] = fetch<float2>(job.stats, top + r, top + r < end);
        EACH_OF(p, PACKS) weight[p] = fetch<uint4>(job.weight, own_pack(p), own_pack(p) < packs);

        Pack<f32> normal[ROWS][PACKS];
        Pack<f32> weighted[ROWS][PACKS];
        Pack<f32, 2 * ROWS> sums = {};
        EACH_OF(r, ROWS) EACH_OF(p, PACKS) {
            const Pack<f32> values = unpack(x[r][p], job.x.dtype);
            const Pack<f32> g = unpack(grad[r][p], pass.grad.dtype);
            const Pack<f32> w = unpack(weight[p]);
            EACH(i) {
                normal[r][p][i] = own_pack(p) < packs ? normalised(values[i], stats[r]) : 0.0f;
                weighted[r][p][i] = __fmul_rn(g[i], w[i]);
                sums[2 * r] += weighted[r][p][i];
                sums[2 * r + 1] = fmaf(weighted[r][p][i], normal[r][p][i], sums[2 * r + 1]);
                dweight[p][i] = fmaf(g[i], normal[r][p][i], dweight[p][i]);
                dbias[p][i] += g[i];
            }
        }
        const f32 own_mean = block_sum(sums) * per_column;
        Pack<f32, 2 * ROWS> means;
        EACH_OF(i, 2 * ROWS) means[i] = from_lane(own_mean, i);

        EACH_OF(r, ROWS) EACH_OF(p, PACKS) {
            if (!inside(r, p))
                continue;
            const f32 shift = job.centred ? means[2 * r] : 0.0f;
            const f32 tilt = means[2 * r + 1];
            Pack<f32> dx = unpack(earlier[r][p], job.x.dtype);
            EACH(i) {
                dx[i] = input_gradient(weighted[r][p][i], normal[r][p][i], shift, tilt, stats[r].y,
                                       dx[i]);
            }
            const X stored = pack<X>(dx, job.x.dtype);
            put(pass.dx.data, at(r, p), stored);
            dx = unpack(stored, job.x.dtype);
            if (sizeof(X) == sizeof(uint4) && pass.rounded.data) {
                const uint2 rounded = pack<uint2>(dx, pass.rounded.dtype);
                put(pass.rounded.data, at(r, p), rounded);
                dx = unpack(rounded, pass.rounded.dtype);
            }
            EACH(i) column_sums[p][i] += dx[i];
        }
    }
    EACH_OF(p, PACKS) {
        if (own_pack(p) >= packs)
            continue;
        const u64 at = blockIdx.x * pass.sums * packs + own_pack(p);
        put(pass.partial, at, pack<uint4>(dweight[p]));
        put(pass.partial, at + packs, pack<uint4>(dbias[p]));
        if (pass.sums == 3)
            put(pass.partial, at + 2 * packs, pack<uint4>(column_sums[p]));
    }
}

// The names give the bits of an element of x and of the output, and the packs that a thread has of
// a row. The bounds keep enough blocks on a multiprocessor for 32 KB of loads in flight.
#define HELD(NAME, X, Y)                                                                           \
    KERNEL(256, 4) norm_##NAME##_1(Rows job, const f32* bias, f32 epsilon, Floats out) {           \
        forward_held<X, Y, 1, 4>(job, bias, epsilon, out);                                         \
    }                                                                                              \
    KERNEL(512) norm_##NAME##_4(Rows job, const f32* bias, f32 epsilon, Floats out) {              \
        forward_held<X, Y, 4, 1>(job, bias, epsilon, out);                                         \
    }                                                                                              \
    KERNEL(256, 4) norm_grad_##NAME##_1(Rows job, Gradients pass) {                                \
        backward_held<X, Y, 1, 2>(job, pass);                                                      \
    }                                                                                              \
    KERNEL(512) norm_grad_##NAME##_4(Rows job, Gradients pass) {                                   \
        backward_held<X, Y, 4, 1>(job, pass);                                                      \
    }

HELD(32_32, uint4, uint4)
HELD(32_16, uint4, uint2)
HELD(16_16, uint2, uint2)

// Calls `use` with the column, the offset and the count of each of this thread's packs of a row.
template <class Use> DEVICE void walk(const Rows& job, u32 row, Use use) {
#pragma unroll 1
    for (u32 column = threadIdx.x * PACK; column < job.width; column += blockDim.x * PACK) {
        use(column, u64(row) * job.width + column, i32(job.width - column));
    }
}

KERNEL(MAX_WARPS* WARP) norm_streamed(Rows job, const f32* bias, f32 epsilon, Floats out) {
    BlockSum<1> block_sum;
    for (u32 row = job.first_row(); row < job.end_row(); row++) {
        f32 sum = 0;
        if (job.centred) {
            walk(job, row, [&](u32, u64 at, i32 count) {
                const Pack<f32> x = job.x.load(at, count);
                EACH(i) sum += x[i];
            });
        }
        const f32 mean = block_sum({sum}) / job.width;
        f32 squares = 0;
        walk(job, row, [&](u32, u64 at, i32 count) {
            const Pack<f32> x = job.x.load(at, count);
            EACH(i) if (i < count) squares = fmaf(x[i] - mean, x[i] - mean, squares);
        });
        const float2 stat = {mean, 1.0f / sqrtf(block_sum({squares}) / job.width + epsilon)};
        if (threadIdx.x == 0)
            job.stats[row] = stat;
        walk(job, row, [&](u32 column, u64 at, i32 count) {
            const Pack<f32> w = load<f32>(job.weight + column, count);
            const Pack<f32> b = load<f32>(bias + column, job.centred ? count : 0);
            Pack<f32> y = job.x.load(at, count);
            EACH(i) y[i] = fmaf(normalised(y[i], stat), w[i], b[i]);
            out.store(at, y, count);
        });
    }
}

// This kernel writes neither `rounded` nor the column sums.
KERNEL(MAX_WARPS* WARP) norm_grad_streamed(Rows job, Gradients pass) {
    BlockSum<2> block_sum;
    f32* partial = pass.partial + u64(blockIdx.x) * 2 * job.width;
    for (u32 row = job.first_row(); row < job.end_row(); row++) {
        const float2 stat = job.stats[row];
        Pack<f32, 2> sums = {};
        walk(job, row, [&](u32 column, u64 at, i32 count) {
            const Pack<f32> w = load<f32>(job.weight + column, count);
            const Pack<f32> x = job.x.load(at, count);
            const Pack<f32> g = pass.grad.load(at, count);
            EACH(i) if (i < count) {
                sums[0] += __fmul_rn(g[i], w[i]);
                sums[1] = fmaf(g[i] * w[i], normalised(x[i], stat), sums[1]);
            }
        });
        const f32 own_mean = block_sum(sums) / job.width;
        const f32 shift = job.centred ? from_lane(own_mean, 0) : 0.0f;
        const f32 tilt = from_lane(own_mean, 1);
        walk(job, row, [&](u32 column, u64 at, i32 count) {
            const i32 summed = row == job.first_row() ? 0 : count;
            Pack<f32> dweight = load<f32>(partial + column, summed);
            Pack<f32> dbias = load<f32>(partial + job.width + column, summed);
            Pack<f32> dx = pass.earlier.load(at, pass.earlier.data ? count : 0);
            const Pack<f32> w = load<f32>(job.weight + column, count);
            const Pack<f32> x = job.x.load(at, count);
            const Pack<f32> g = pass.grad.load(at, count);
            EACH(i) {
                const f32 normal = normalised(x[i], stat);
                dx[i] = input_gradient(__fmul_rn(g[i], w[i]), normal, shift, tilt, stat.y, dx[i]);
                dweight[i] = fmaf(g[i], normal, dweight[i]);
                dbias[i] += g[i];
            }
            pass.dx.store(at, dx, count);
            store(partial + column, dweight, count);
            store(partial + job.width + column, dbias, count);
        });
    }
}
