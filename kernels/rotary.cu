// Rotary embeddings of contiguous heads, with an optional RMS norm of each head before them, and
// the gradients of the two together. They compute in FP32.
//
// A head takes a group of `lanes` adjacent threads, where `lanes` is a power of two. A thread holds
// one pack of the head's first half, and the pack of the second half that rotates with it. With a
// norm, a group lies within one warp, which sums along the head by shuffles.
//
// Only the backward kernel uses shared memory, for each thread's part of the weight's gradient.
#include "array.cuh"

constexpr int THREADS = 256;

// The arguments of both passes. It mirrors `Args` in src/ops/rotary/.
struct Args {
    FloatArray x;
    FloatArray out; // In the backward pass, this receives dx.
    const f32* cos;
    const f32* sin;
    const f32* weight; // This is null if there is no norm.
    u64 table_stride;
    u32 positions; // The number of rows in each table, which repeat over the tokens.
    u32 heads;     // The number of heads in each token.
    u32 rows;      // The number of heads in all tokens.
    u32 half;
    u32 lanes;
    f32 sign; // The sines are multiplied by this, so -1 rotates backwards.
    f32 epsilon;
    f32 offset; // This is added to the weight.
};

// A thread's two packs of a head.
struct Halves {
    Pack<f32> low, high;
};

// The place of a thread's packs. `count` is the number of elements from there to the end of the
// half, and it is not positive for a thread without work.
struct Place {
    const Args& args;
    u32 row;
    u32 column;
    i32 count;

    DEVICE Place(const Args& args, u32 row, u32 lane, u32 end_row)
        : args(args), row(row), column(lane * PACK),
          count(row < end_row ? i32(args.half) - i32(lane * PACK) : 0) {}

    DEVICE u64 at() const { return u64(row) * 2 * args.half + column; }

    DEVICE Halves read(FloatArray x) const {
        return {x.load(at(), count), x.load(at() + args.half, count)};
    }

    DEVICE void write(FloatArray x, const Halves& values) const {
        x.store(at(), values.low, count);
        x.store(at() + args.half, values.high, count);
    }

    DEVICE Halves weight() const {
        Halves w = {load<f32>(args.weight + column, count),
                    load<f32>(args.weight + args.half + column, count)};
        EACH(i) w.low[i] += args.offset;
        EACH(i) w.high[i] += args.offset;
        return w;
    }

    DEVICE Halves rotate(const Halves& x) const {
        const u64 angle = row / args.heads % args.positions * args.table_stride + column;
        const Pack<f32> cos = load<f32>(args.cos + angle, count);
        const Pack<f32> sin = load<f32>(args.sin + angle, count);
        Halves y;
        EACH(i) {
            y.low[i] = fmaf(x.low[i], cos[i], x.high[i] * (-args.sign * sin[i]));
            y.high[i] = fmaf(x.high[i], cos[i], x.low[i] * (args.sign * sin[i]));
        }
        return y;
    }
};

DEVICE Halves operator*(Halves a, const Halves& b) {
    EACH(i) a.low[i] *= b.low[i];
    EACH(i) a.high[i] *= b.high[i];
    return a;
}

DEVICE Halves operator*(Halves a, f32 factor) {
    EACH(i) a.low[i] *= factor;
    EACH(i) a.high[i] *= factor;
    return a;
}

// Adds a·b to `sum`.
DEVICE void add_product(Halves& sum, const Halves& a, const Halves& b) {
    EACH(i) sum.low[i] = fmaf(a.low[i], b.low[i], sum.low[i]);
    EACH(i) sum.high[i] = fmaf(a.high[i], b.high[i], sum.high[i]);
}

// Returns the mean of a·b along the head. Every thread of the warp must call it.
DEVICE f32 mean_product(const Args& args, const Halves& a, const Halves& b) {
    f32 sum = 0;
    EACH(i) sum = fmaf(a.high[i], b.high[i], fmaf(a.low[i], b.low[i], sum));
    for (u32 distance = args.lanes / 2; distance > 0; distance /= 2) {
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    }
    return sum / (2 * args.half);
}

// Returns 1/√(mean(x²) + ε). A thread without work gets 0, since with ε = 0 it would get infinity.
DEVICE f32 inverse_rms(const Place& place, const Halves& x) {
    const f32 mean = mean_product(place.args, x, x);
    return place.count > 0 ? 1.0f / sqrtf(mean + place.args.epsilon) : 0.0f;
}

KERNEL(THREADS) rotary(const Args args) {
    const u64 thread = u64(blockIdx.x) * THREADS + threadIdx.x;
    const Place place(args, thread >> (__ffs(args.lanes) - 1), thread & (args.lanes - 1),
                      args.rows);
    Halves x = place.read(args.x);
    if (args.weight)
        x = x * inverse_rms(place, x) * place.weight();
    place.write(args.out, place.rotate(x));
}

// A block takes `chunk` heads, and writes their sum of the weight's gradient to its row of
// `partial`.
KERNEL(THREADS) rms_norm_rotary_grad(const Args args, FloatArray grad, f32* partial, u32 chunk) {
    __shared__ Halves sums[THREADS];
    const u32 lane = threadIdx.x % args.lanes;
    const u32 end = min((blockIdx.x + 1) * chunk, args.rows);
    const Place first(args, 0, lane, 1);
    const Halves weight = first.weight();
    Halves dweight = {};
    for (u32 top = blockIdx.x * chunk; top < end; top += THREADS / args.lanes) {
        const Place place(args, top + threadIdx.x / args.lanes, lane, end);
        const Halves x = place.read(args.x);
        const Halves g = place.rotate(place.read(grad));
        const f32 scale = inverse_rms(place, x);
        const Halves normal = x * scale;
        add_product(dweight, g, normal);
        Halves dx = g * weight;
        const f32 projection = mean_product(args, dx, normal);
        EACH(i) dx.low[i] = fmaf(-projection, normal.low[i], dx.low[i]);
        EACH(i) dx.high[i] = fmaf(-projection, normal.high[i], dx.high[i]);
        place.write(args.out, dx * scale);
    }
    sums[threadIdx.x] = dweight;
    __syncthreads();
    if (threadIdx.x >= args.lanes)
        return;
    for (u32 other = lane + args.lanes; other < THREADS; other += args.lanes) {
        EACH(i) dweight.low[i] += sums[other].low[i];
        EACH(i) dweight.high[i] += sums[other].high[i];
    }
    first.write({partial + u64(blockIdx.x) * 2 * args.half, DType::F32}, dweight);
}
