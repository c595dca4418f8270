// Layer norm and RMS norm over contiguous rows, and their gradients, computed in FP32.
//
// A block takes a chunk of consecutive rows, and its threads divide the columns among themselves. A
// thread has the same columns in every row, so it can sum their weight and bias gradients alone.
//
// The `in_registers` kernels load each pack once and keep it in registers. A thread holds PACKS
// packs of each of ROWS rows at a time, and issues all those loads before it uses any. The
// `streamed` kernels take any width and any dtypes, and read the row again for each sum.
//
// Shared memory holds each warp's partial sums along the rows, in the two buffers of `BlockSum`.
#include "packs.cuh"

constexpr int MAX_WARPS = 32;

// The arguments of both passes. It mirrors `Args` in src/ops/norm/.
struct Args {
    FloatArray x;
    const f32* weight;
    float2* stats; // Each row's mean, and its rstd, which is 1/√(variance + ε).
    // If this is not null, an `in_registers` kernel raises it to the bits of the largest magnitude
    // in its output or in dx, from which FP8 takes that tensor's scale.
    u32* amax;
    u32 rows;
    u32 width;
    u32 chunk;    // The number of rows that a block takes.
    u32 centered; // This is 0 for RMS norm, which subtracts no mean and has no bias.

    DEVICE u32 first_row() const { return blockIdx.x * chunk; }
    DEVICE u32 end_row() const { return min(first_row() + chunk, rows); }
};

// The further arguments of the backward pass. It mirrors `GradArgs` in src/ops/norm/.
struct GradArgs {
    FloatArray grad;
    FloatArray earlier; // A gradient that x already has, to add to dx. It may be null.
    FloatArray dx;
    FloatArray rounded; // If this is not null, it receives a 16-bit copy of dx.
    // `partial` is [chunks, sums, width]. It receives each chunk's gradient of the weight and of
    // the bias. If `sums` is 3, the column sums of the rounded dx follow those two.
    f32* partial;
    u64 sums;
};

// Computes N block-wide sums at once, where N is a power of two. A thread passes its term of each
// sum, and gets back sum number `lane % N`. Successive calls alternate between two buffers, so that
// each needs only one barrier.
template <int N> struct BlockSum {
    u32 turn = 0;

    DEVICE f32 operator()(Pack<f32, N> terms) {
        __shared__ f32 buffers[2][MAX_WARPS][N];
        const u32 lane = lane_index();
        // The first steps of the butterfly also halve the number of sums that a lane holds.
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

DEVICE f32 normalized(f32 x, float2 stat) { return __fmul_rn(x - stat.x, stat.y); }

// Returns dx for one element. `weighted` is the gradient of its output times its weight, and
// `normal` is its normalized value. `mean_weighted` is the row's mean of `weighted`, and
// `mean_product` is the row's mean of `weighted` times `normal`.
DEVICE f32 input_gradient(f32 weighted, f32 normal, f32 mean_weighted, f32 mean_product, f32 rstd,
                          f32 earlier) {
    return fmaf(fmaf(-normal, mean_product, weighted - mean_weighted), rstd, earlier);
}

// Returns the index within a row of this thread's pack number `p`.
DEVICE u32 own_pack(int p) { return threadIdx.x + p * blockDim.x; }

// Raises `largest` to the bits of the magnitudes in a pack, which sort as integers with NaN last.
DEVICE void raise(u32& largest, Pack<f32> x) {
    EACH(i) largest = max(largest, __float_as_uint(x[i]) & 0x7fffffffu);
}

// Raises `args.amax` to each thread's `largest`. Most warps find it high enough already.
DEVICE void raise_amax(const Args& args, u32 largest) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    }
    if (lane_index() == 0 && largest > *static_cast<volatile u32*>(args.amax))
        atomicMax(args.amax, largest);
}

// X and Y are the `Bits` (see packs.cuh) of a pack of the input and of the output.
template <class X, class Y, int PACKS, int ROWS>
DEVICE void forward_in_registers(const Args& args, const f32* bias, f32 epsilon, FloatArray out) {
    const u32 packs = args.width / PACK;
    const u32 end = args.end_row();
    BlockSum<ROWS> block_sum;
    u32 largest = 0;
    Pack<f32> w[PACKS];
    Pack<f32> b[PACKS];
    EACH_OF(p, PACKS) {
        w[p] = unpack(load_pack<uint4>(args.weight, own_pack(p), own_pack(p) < packs));
        b[p] = unpack(load_pack<uint4>(bias, own_pack(p), own_pack(p) < packs && args.centered));
    }
    for (u32 top = args.first_row(); top < end; top += ROWS) {
        const auto at = [&](int r, int p) { return u64(top + r) * packs + own_pack(p); };
        const auto inside = [&](int r, int p) { return top + r < end && own_pack(p) < packs; };
        X bits[ROWS][PACKS];
        EACH_OF(r, ROWS)
        EACH_OF(p, PACKS) bits[r][p] = load_pack<X>(args.x.data, at(r, p), inside(r, p));

        Pack<f32> x[ROWS][PACKS];
        Pack<f32, ROWS> sums = {};
        EACH_OF(r, ROWS) EACH_OF(p, PACKS) {
            x[r][p] = unpack(bits[r][p], args.x.dtype);
            EACH(i) sums[r] += x[r][p][i];
        }
        // Lane r computes the statistics of row r.
        const f32 own_mean = args.centered ? block_sum(sums) / args.width : 0.0f;
        // The variance is computed from centered values, so a large mean causes no cancellation.
        Pack<f32, ROWS> squares = {};
        EACH_OF(r, ROWS) {
            const f32 mean = from_lane(own_mean, r);
            EACH_OF(p, PACKS) EACH(i) {
                x[r][p][i] = own_pack(p) < packs ? x[r][p][i] - mean : 0.0f;
                squares[r] = fmaf(x[r][p][i], x[r][p][i], squares[r]);
            }
        }
        const f32 own_rstd = 1.0f / sqrtf(block_sum(squares) / args.width + epsilon);
        if (threadIdx.x < ROWS && top + threadIdx.x < end)
            args.stats[top + threadIdx.x] = {own_mean, own_rstd};

        EACH_OF(r, ROWS) {
            const f32 rstd = from_lane(own_rstd, r);
            EACH_OF(p, PACKS) {
                Pack<f32> y;
                EACH(i) y[i] = fmaf(x[r][p][i] * rstd, w[p][i], b[p][i]);
                if (inside(r, p)) {
                    store_pack(out.data, at(r, p), pack<Y>(y, out.dtype));
                    raise(largest, y);
                }
            }
        }
    }
    if (args.amax) {
        // Rounding keeps the order of magnitudes, so only the largest needs it.
        const Pack<f32> rounded = unpack(pack<Y>({__uint_as_float(largest)}, out.dtype), out.dtype);
        raise_amax(args, __float_as_uint(rounded[0]));
    }
}

template <class X, class Y, int PACKS, int ROWS>
DEVICE void backward_in_registers(const Args& args, const GradArgs& grads) {
    const u32 packs = args.width / PACK;
    const u32 end = args.end_row();
    const f32 per_column = 1.0f / args.width;
    BlockSum<2 * ROWS> block_sum;
    u32 largest = 0;
    Pack<f32> dweight[PACKS] = {};
    Pack<f32> dbias[PACKS] = {};
    Pack<f32> column_sums[PACKS] = {};
    for (u32 top = args.first_row(); top < end; top += ROWS) {
        const auto at = [&](int r, int p) { return u64(top + r) * packs + own_pack(p); };
        const auto inside = [&](int r, int p) { return top + r < end && own_pack(p) < packs; };
        float2 stats[ROWS];
        uint4 weight[PACKS];
        X x[ROWS][PACKS];
        Y grad[ROWS][PACKS];
        X earlier[ROWS][PACKS];
        EACH_OF(r, ROWS) EACH_OF(p, PACKS) {
            x[r][p] = load_pack<X>(args.x.data, at(r, p), inside(r, p));
            grad[r][p] = load_pack<Y>(grads.grad.data, at(r, p), inside(r, p));
            earlier[r][p] =
                load_pack<X>(grads.earlier.data, at(r, p), inside(r, p) && grads.earlier.data);
        }
        EACH_OF(r, ROWS) stats[r] = load_pack<float2>(args.stats, top + r, top + r < end);
        EACH_OF(p, PACKS)
        weight[p] = load_pack<uint4>(args.weight, own_pack(p), own_pack(p) < packs);

        Pack<f32> normal[ROWS][PACKS];
        Pack<f32> weighted[ROWS][PACKS];
        Pack<f32, 2 * ROWS> sums = {};
        EACH_OF(r, ROWS) EACH_OF(p, PACKS) {
            const Pack<f32> values = unpack(x[r][p], args.x.dtype);
            const Pack<f32> g = unpack(grad[r][p], grads.grad.dtype);
            const Pack<f32> w = unpack(weight[p]);
            EACH(i) {
                normal[r][p][i] = own_pack(p) < packs ? normalized(values[i], stats[r]) : 0.0f;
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
            const f32 mean_weighted = args.centered ? means[2 * r] : 0.0f;
            const f32 mean_product = means[2 * r + 1];
            Pack<f32> dx = unpack(earlier[r][p], args.x.dtype);
            EACH(i) {
                dx[i] = input_gradient(weighted[r][p][i], normal[r][p][i], mean_weighted,
                                       mean_product, stats[r].y, dx[i]);
            }
            const X stored = pack<X>(dx, args.x.dtype);
            store_pack(grads.dx.data, at(r, p), stored);
            dx = unpack(stored, args.x.dtype);
            raise(largest, dx);
            if (sizeof(X) == sizeof(uint4) && grads.rounded.data) {
                const uint2 rounded = pack<uint2>(dx, grads.rounded.dtype);
                store_pack(grads.rounded.data, at(r, p), rounded);
                dx = unpack(rounded, grads.rounded.dtype);
            }
            EACH(i) column_sums[p][i] += dx[i];
        }
    }
    if (args.amax)
        raise_amax(args, largest);
    EACH_OF(p, PACKS) {
        if (own_pack(p) >= packs)
            continue;
        const u64 at = blockIdx.x * grads.sums * packs + own_pack(p);
        store_pack(grads.partial, at, pack<uint4>(dweight[p]));
        store_pack(grads.partial, at + packs, pack<uint4>(dbias[p]));
        if (grads.sums == 3)
            store_pack(grads.partial, at + 2 * packs, pack<uint4>(column_sums[p]));
    }
}

// A kernel's name gives the bits in an element of x and of the output, and then the number of packs
// that a thread holds of each row. The launch bounds keep enough blocks on a multiprocessor to have
// 32 KB of loads in flight.
#define IN_REGISTERS(NAME, X, Y)                                                                   \
    KERNEL(256, 4) norm_##NAME##_1(Args args, const f32* bias, f32 epsilon, FloatArray out) {      \
        forward_in_registers<X, Y, 1, 4>(args, bias, epsilon, out);                                \
    }                                                                                              \
    KERNEL(512) norm_##NAME##_4(Args args, const f32* bias, f32 epsilon, FloatArray out) {         \
        forward_in_registers<X, Y, 4, 1>(args, bias, epsilon, out);                                \
    }                                                                                              \
    KERNEL(256, 4) norm_grad_##NAME##_1(Args args, GradArgs grads) {                               \
        backward_in_registers<X, Y, 1, 2>(args, grads);                                            \
    }                                                                                              \
    KERNEL(512) norm_grad_##NAME##_4(Args args, GradArgs grads) {                                  \
        backward_in_registers<X, Y, 4, 1>(args, grads);                                            \
    }

IN_REGISTERS(32_32, uint4, uint4)
IN_REGISTERS(32_16, uint4, uint2)
IN_REGISTERS(16_16, uint2, uint2)

// Calls use(column, offset, count) for each of this thread's packs of a row, where `count` is the
// number of elements left in the row.
template <class Use> DEVICE void for_each_pack(const Args& args, u32 row, Use use) {
#pragma unroll 1
    for (u32 column = threadIdx.x * PACK; column < args.width; column += blockDim.x * PACK) {
        use(column, u64(row) * args.width + column, i32(args.width - column));
    }
}

KERNEL(MAX_WARPS* WARP) norm_streamed(Args args, const f32* bias, f32 epsilon, FloatArray out) {
    BlockSum<1> block_sum;
    for (u32 row = args.first_row(); row < args.end_row(); row++) {
        f32 sum = 0;
        if (args.centered) {
            for_each_pack(args, row, [&](u32, u64 at, i32 count) {
                const Pack<f32> x = args.x.load(at, count);
                EACH(i) sum += x[i];
            });
        }
        const f32 mean = block_sum({sum}) / args.width;
        f32 squares = 0;
        for_each_pack(args, row, [&](u32, u64 at, i32 count) {
            const Pack<f32> x = args.x.load(at, count);
            EACH(i) if (i < count) squares = fmaf(x[i] - mean, x[i] - mean, squares);
        });
        const float2 stat = {mean, 1.0f / sqrtf(block_sum({squares}) / args.width + epsilon)};
        if (threadIdx.x == 0)
            args.stats[row] = stat;
        for_each_pack(args, row, [&](u32 column, u64 at, i32 count) {
            const Pack<f32> w = load<f32>(args.weight + column, count);
            const Pack<f32> b = load<f32>(bias + column, args.centered ? count : 0);
            Pack<f32> y = args.x.load(at, count);
            EACH(i) y[i] = fmaf(normalized(y[i], stat), w[i], b[i]);
            out.store(at, y, count);
        });
    }
}

// This kernel writes neither `rounded` nor the column sums.
KERNEL(MAX_WARPS* WARP) norm_grad_streamed(Args args, GradArgs grads) {
    BlockSum<2> block_sum;
    f32* partial = grads.partial + u64(blockIdx.x) * 2 * args.width;
    for (u32 row = args.first_row(); row < args.end_row(); row++) {
        const float2 stat = args.stats[row];
        Pack<f32, 2> sums = {};
        for_each_pack(args, row, [&](u32 column, u64 at, i32 count) {
            const Pack<f32> w = load<f32>(args.weight + column, count);
            const Pack<f32> x = args.x.load(at, count);
            const Pack<f32> g = grads.grad.load(at, count);
            EACH(i) if (i < count) {
                sums[0] += __fmul_rn(g[i], w[i]);
                sums[1] = fmaf(g[i] * w[i], normalized(x[i], stat), sums[1]);
            }
        });
        const f32 own_mean = block_sum(sums) / args.width;
        const f32 mean_weighted = args.centered ? from_lane(own_mean, 0) : 0.0f;
        const f32 mean_product = from_lane(own_mean, 1);
        for_each_pack(args, row, [&](u32 column, u64 at, i32 count) {
            const i32 summed = row == args.first_row() ? 0 : count;
            Pack<f32> dweight = load<f32>(partial + column, summed);
            Pack<f32> dbias = load<f32>(partial + args.width + column, summed);
            Pack<f32> dx = grads.earlier.load(at, grads.earlier.data ? count : 0);
            const Pack<f32> w = load<f32>(args.weight + column, count);
            const Pack<f32> x = args.x.load(at, count);
            const Pack<f32> g = grads.grad.load(at, count);
            EACH(i) {
                const f32 normal = normalized(x[i], stat);
                dx[i] = input_gradient(__fmul_rn(g[i], w[i]), normal, mean_weighted, mean_product,
                                       stat.y, dx[i]);
                dweight[i] = fmaf(g[i], normal, dweight[i]);
                dbias[i] += g[i];
            }
            grads.dx.store(at, dx, count);
            store(partial + column, dweight, count);
            store(partial + args.width + column, dbias, count);
        });
    }
}
