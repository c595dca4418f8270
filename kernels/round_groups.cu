// The kernels of formats that have a scale for each group of values. `amax` finds each group's
// largest magnitude, and `round_groups` scales and rounds. `hadamard` mixes runs of rows before
// that.
//
// Threads work alone, and there is no shared memory. The only atomics are maxima of integers, so
// their order does not affect the result.
#include "scaling.cuh"

// These constants are mirrored in src/tensor/round/.
constexpr int THREADS = 256;
constexpr int RUN = 16;
constexpr u32 SIGNS = 0b1101'0111'1110'1000;

DEVICE u64 thread_number() { return u64(blockIdx.x) * THREADS + threadIdx.x; }
DEVICE u64 divide_up(u64 a, u64 b) { return (a + b - 1) / b; }

// A stack of matrices, cut into rectangles. It mirrors `Groups` in src/tensor/round/.
struct Groups {
    u64 matrices, rows, columns, height, width;

    // Returns the number of an element's group. `row` is counted through all the matrices.
    DEVICE u64 of(u64 row, u64 column) const {
        const u64 above = row / rows * divide_up(rows, height) + row % rows / height;
        return above * divide_up(columns, width) + column / width;
    }
};

// Raises each entry of `largest` to the bits of its group's largest magnitude. A thread takes RUN
// values, down a column if the groups are one column wide, and otherwise along a row.
KERNEL(THREADS) amax(FloatArray x, Groups groups, u32* largest) {
    const bool down = groups.width == 1;
    const u64 across = down ? groups.columns : divide_up(groups.columns, RUN);
    u64 row = thread_number() / across * (down ? RUN : 1);
    u64 column = thread_number() % across * (down ? 1 : RUN);
    u64 group = 0;
    u32 bits = 0;
    for (int i = 0; i < RUN && row < groups.matrices * groups.rows && column < groups.columns;
         i++) {
        const u64 next = groups.of(row, column);
        if (next != group && bits != 0)
            atomicMax(&largest[group], bits);
        const f32 value = x.load(row * groups.columns + column, 1)[0];
        bits = max(next == group ? bits : 0, magnitude_bits(value));
        group = next;
        row += down;
        column += !down;
    }
    // Neighbouring lanes that ended in the same group join their maxima, and the first one writes.
    for (int distance = 1; distance < WARP; distance *= 2) {
        const u32 other = __shfl_xor_sync(ALL_LANES, bits, distance);
        if (__shfl_xor_sync(ALL_LANES, group, distance) == group)
            bits = lane_index() & distance ? 0 : max(bits, other);
    }
    if (bits != 0)
        atomicMax(&largest[group], bits);
}

struct Args {
    FloatArray x;
    Groups groups;
    ScaleParams params;
    const f32* sizes;
    const f32* tensor_amax;
    Rounder rounder;
    const u64* draw_offset;
    // If this is 0, the values are only multiplied, which shows them as the rounding sees them.
    u64 rounds;
};

// A thread takes one pack, whose values may lie in different rows and groups.
KERNEL(THREADS) round_groups(Args args, FloatArray out) {
    const Groups& groups = args.groups;
    const u64 len = groups.matrices * groups.rows * groups.columns;
    const u64 at = thread_number() * PACK;
    if (at >= len)
        return;
    Pack<f32> x = args.x.load(at, len - at);
    const Pack<f32> uniform = args.rounder.with_offset(args.draw_offset).uniforms(at);
    u64 group = ~0ull;
    Factors factors = {};
    EACH(i) if (at + i < len) {
        const u64 next = groups.of((at + i) / groups.columns, (at + i) % groups.columns);
        if (next != group)
            factors = args.params.factors(args.sizes[next], *args.tensor_amax);
        group = next;
        x[i] = args.rounds ? round_scaled(args.rounder.format, x[i], factors, uniform[i])
                           : x[i] * factors.multiplier;
    }
    out.store(at, x, len - at);
}

struct Runs {
    u64 matrices, rows, columns, size;
};

// Multiplies each run of `size` rows by D·H, and then by `factor`. A thread computes one result.
KERNEL(THREADS) hadamard(FloatArray x, Runs runs, f32 factor, f32* out) {
    const u64 padded = divide_up(runs.rows, runs.size) * runs.size;
    const u64 column = thread_number() % runs.columns;
    const u64 row = thread_number() / runs.columns % padded;
    const u64 matrix = thread_number() / runs.columns / padded;
    if (matrix >= runs.matrices)
        return;
    const u32 j = row % runs.size;
    const u64 first = row - j;
    f32 sum = 0;
    for (u32 i = 0; i < runs.size && first + i < runs.rows; i++) {
        const f32 value = x.load((matrix * runs.rows + first + i) * runs.columns + column, 1)[0];
        sum += (__popc(i & j) + (SIGNS >> i % 16)) % 2 ? -value : value;
    }
    out[thread_number()] = sum * factor;
}
