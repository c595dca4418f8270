// A few rows times a weight, which is dense or packed, and the unpacking of a packed one. Reading
// the weight is all that takes time, so there are no tensor cores and no tiles. Each row's sum has
// one order, however many rows there are.
//
// A warp takes one output of four rows, or unpacks one row, with no shared memory. For a weight of
// [inputs, outputs], a block takes 16 outputs of one row, and its warps meet in shared memory:
// [warp][lane] packs.
#include "array.cuh"

constexpr int WARPS = 4, ROWS = 4, DEEP_WARPS = 16, SLAB = 16, GROUP = 32;

// Mirrors `Weight` in src/ops/matvec/cuda.rs. A dense one has 0 bits and no scales.
struct Weight {
    Floats values;
    const f16* scales;
    u32 stride, bits;

    // Four values from `column` on, of which `count` exist.
    DEVICE Pack<f32> load(u64 row, u32 column, i64 count) const {
        if (bits == 0)
            return values.load(row * stride + column, count);
        const u64 group = row * stride + column / GROUP;
        const u32 inside = column % GROUP, words = GROUP * bits / 32;
        const u32 word = static_cast<const u32*>(values.data)[group * words + inside / 4 % words];
        // A group's second half has the high nibbles. Shifting right then extends the sign.
        const u32 up = bits == 8 || inside >= GROUP / 2 ? 24 : 28;
        const f32 scale = widen(scales[group]);
        Pack<f32> unpacked;
        EACH(i) unpacked[i] = f32(i32(word << (up - 8 * i)) >> (32 - bits)) * scale;
        return unpacked;
    }
};

// Mirrors `Problem` there. The bias and the residual may be null.
struct Problem {
    Floats x, residual, out;
    const f32* bias;
    u32 rows, inputs, outputs, unused;

    DEVICE void finish(u32 row, u32 output, f32 sum) const {
        const u64 at = u64(row) * outputs + output;
        Pack<f32> result = {};
        result[0] = bias ? sum + bias[output] : sum;
        if (residual.data)
            result[0] += residual.load(at, 1)[0];
        out.store(at, result, 1);
    }
};

// For a weight of [outputs, inputs]. A warp takes one output of ROWS rows (block y).
KERNEL(WARPS* WARP) matvec_rows(Problem p, Weight weight) {
    const u32 lane = threadIdx.x % WARP, output = blockIdx.x * WARPS + threadIdx.x / WARP;
    const u32 first = blockIdx.y * ROWS;
    if (output >= p.outputs)
        return;
    f32 sums[ROWS] = {};
#pragma unroll 2
    for (u32 column = lane * PACK; column < p.inputs; column += WARP * PACK) {
        const Pack<f32> w = weight.load(output, column, p.inputs - column);
        EACH_OF(r, ROWS) if (first + r < p.rows) {
            const Pack<f32> x = p.x.load(u64(first + r) * p.inputs + column, p.inputs - column);
            EACH(i) sums[r] = fmaf(x[i], w[i], sums[r]);
        }
    }
    EACH_OF(r, ROWS) {
        const f32 sum = warp_sum(sums[r]);
        if (lane == r && first + r < p.rows)
            p.finish(first + r, output, sum);
    }
}

// For a dense weight of [inputs, outputs]. A block takes a narrow slab of outputs of one row (block
// y), so that there are many blocks, and its threads share out the inputs. Shared memory holds each
// warp's sums.
KERNEL(DEEP_WARPS* WARP) matvec_columns(Problem p, Weight weight) {
    constexpr int ACROSS = SLAB / PACK;
    __shared__ Pack<f32> shared[DEEP_WARPS][WARP];
    const u32 row = blockIdx.y, output = blockIdx.x * SLAB + threadIdx.x % ACROSS * PACK;
    const i64 count = i64(p.outputs) - output;
    Pack<f32> sums = {};
    for (u32 input = threadIdx.x / ACROSS; input < p.inputs; input += DEEP_WARPS * WARP / ACROSS) {
        const f32 x = p.x.load(u64(row) * p.inputs + input, 1)[0];
        const Pack<f32> w = weight.values.load(u64(input) * weight.stride + output, count);
        EACH(i) sums[i] = fmaf(x, w[i], sums[i]);
    }
#pragma unroll
    for (int distance = ACROSS; distance < WARP; distance *= 2) {
        EACH(i) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
    }
    sums = fold_over_warps<Sum>(sums, shared);
    EACH(i) if (threadIdx.x < ACROSS && i < count) p.finish(row, output + i, sums[i]);
}

// A warp unpacks one row. `sizes` are the rows, the columns and the result's stride.
KERNEL(WARPS* WARP) unpack(Weight weight, Floats out, uint3 sizes) {
    const u32 row = blockIdx.x * WARPS + threadIdx.x / WARP;
    if (row >= sizes.x)
        return;
    for (u32 column = threadIdx.x % WARP * PACK; column < sizes.y; column += WARP * PACK) {
        const i64 count = sizes.y - column;
        out.store(u64(row) * sizes.z + column, weight.load(row, column, count), count);
    }
}
