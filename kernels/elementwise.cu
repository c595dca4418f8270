// Elementwise functions of up to three operands, of any dtypes and strides.
//
// The host merges axes where it can, and lists them innermost first. A thread takes one pack of
// four neighbours along the innermost axis. No shared memory.
#include "array.cuh"

constexpr int MAX_AXES = 8;
constexpr int THREADS = 256;
// In place of a dtype: the address holds the number itself.
constexpr DType NUMBER = DType(255);

struct Operand {
    Numbers array;
    u64 strides[MAX_AXES];
};

struct Walk {
    Operand out, inputs[3];
    u64 row_length;
    u32 sizes[MAX_AXES]; // The innermost counts packs.
    u32 axes;
    u32 packs;
};

DEVICE void read_number(u64 bits, f32& x) { x = __uint_as_float(u32(bits)); }
DEVICE void read_number(u64 bits, i64& x) { x = i64(bits); }

template <class C, int N, class Function> DEVICE void map(const Walk& walk, Function function) {
    u32 rest = blockIdx.x * THREADS + threadIdx.x;
    if (rest >= walk.packs)
        return;
    u64 column = 0, out_at = 0, at[N] = {};
#pragma unroll
    for (int axis = 0; axis < MAX_AXES; axis++) {
        if (axis == walk.axes)
            break;
        u64 i = rest;
        if (axis + 1 < walk.axes) { // The outermost axis, often the only one, needs no division.
            i = rest % walk.sizes[axis];
            rest /= walk.sizes[axis];
        }
        if (axis == 0)
            column = i *= PACK;
        out_at += i * walk.out.strides[axis];
#pragma unroll
        for (int k = 0; k < N; k++)
            at[k] += i * walk.inputs[k].strides[axis];
    }
    const i64 count = walk.row_length - column;
    Pack<C> x[3] = {}, y;
#pragma unroll
    for (int k = 0; k < N; k++) {
        const Operand& input = walk.inputs[k];
        if (input.array.dtype == NUMBER) {
            EACH(i) read_number(u64(input.array.data), x[k][i]);
        } else {
            x[k] = input.array.template load<C>(at[k], count, input.strides[0]);
        }
    }
    EACH(i) y[i] = function(x[0][i], x[1][i], x[2][i]);
    walk.out.array.store(out_at, y, count, walk.out.strides[0]);
}

// The kernel map_NAME, which computes EXPRESSION of its first N operands a, b and c in the type C.
#define MAP(NAME, C, N, EXPRESSION)                                                                \
    KERNEL(THREADS) map_##NAME(const Walk walk) {                                                  \
        map<C, N>(walk, [](C a, C b, C c) -> C { return EXPRESSION; });                            \
    }

// The formulas of src/ops/activation.rs.
constexpr f32 ROOT_2_OVER_PI = 0.7978845608028654f, CUBIC = 0.044715f;

struct Gate {
    f32 value, slope;
};

DEVICE Gate sigmoid(f32 x) {
    const f32 small = expf(-fabsf(x)), upper = 1.0f / (1.0f + small);
    return {x < 0 ? small * upper : upper, small * upper * upper};
}

DEVICE Gate tanh_gate(f32 x) {
    return sigmoid(x * (2 * ROOT_2_OVER_PI + 2 * ROOT_2_OVER_PI * CUBIC * x * x));
}

DEVICE f32 tanh_slope(f32 x) {
    x = x < -40.0f ? -40.0f : x > 40.0f ? 40.0f : x; // Unlike fminf, this keeps a NaN.
    const Gate gate = tanh_gate(x);
    const f32 inner = 2 * ROOT_2_OVER_PI + 6 * ROOT_2_OVER_PI * CUBIC * x * x;
    return gate.value + x * inner * gate.slope;
}

DEVICE f32 normal_cdf(f32 x) { return 0.5f * erfcf(-0.7071067811865476f * x); }
DEVICE f32 erf_slope(f32 x) {
    return normal_cdf(x) + x * (ROOT_2_OVER_PI / 2) * expf(-0.5f * x * x);
}

MAP(copy, f32, 1, a)
MAP(add, f32, 2, a + b)
MAP(sub, f32, 2, a - b)
MAP(mul, f32, 2, (a * b))
MAP(div, f32, 2, a / b)
MAP(divisor_grad, f32, 3, -a*(b / c / c))
MAP(add_scaled, f32, 3, a + b * c)
MAP(per_counted, f32, 2, a / fmaxf(b, 1.0f))
MAP(gelu, f32, 1, normal_cdf(a) * a)
MAP(gelu_grad, f32, 2, erf_slope(b) * a)
MAP(gelu_tanh, f32, 1, tanh_gate(a).value* a)
MAP(gelu_tanh_grad, f32, 2, tanh_slope(b) * a)

// Unsigned, so that overflow wraps.
MAP(copy_i64, i64, 1, a)
MAP(add_i64, i64, 2, u64(a) + u64(b))
MAP(sub_i64, i64, 2, u64(a) - u64(b))
MAP(mul_i64, i64, 2, u64(a) * u64(b))
