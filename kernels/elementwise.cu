// Elementwise functions of up to four operands, which may have any dtypes and strides.
//
// The host merges axes where it can, and lists them innermost first. A thread takes one pack of
// adjacent elements along the innermost axis. The kernels use no shared memory.
#include "activation.cuh"
#include "array.cuh"

constexpr int MAX_AXES = 8;
constexpr int THREADS = 256;
// This dtype marks a scalar operand, whose value is stored in place of the address.
constexpr DType SCALAR = DType(255);

struct Operand {
    AnyArray array;
    u64 strides[MAX_AXES];
};

// The operands, and the shape that the threads iterate over. The launch in src/tensor/map/ mirrors
// this struct.
struct Walk {
    Operand out;
    Operand inputs[4];
    u64 row_length;
    u32 sizes[MAX_AXES]; // The size of the innermost axis is in packs.
    u32 axes;
    // The total number of packs, and so of threads with work.
    u32 packs;
    // The number of elements in a pack. It is 8 only if every tensor has 16 bits and an innermost
    // stride of 1, and otherwise it is 4.
    u64 pack;
};

DEVICE void read_scalar(u64 bits, f32& x) { x = __uint_as_float(u32(bits)); }
DEVICE void read_scalar(u64 bits, i64& x) { x = i64(bits); }

// Loads one pack of each of the N inputs, applies `function` and stores the result.
template <int WIDTH, class C, int N, class Function>
DEVICE void apply(const Walk& walk, u64 out_at, const u64 (&at)[N], i64 count, Function function) {
    const auto stride = [](const Operand& x) { return WIDTH == PACK ? x.strides[0] : 1; };
    Pack<C, WIDTH> x[4] = {};
    Pack<C, WIDTH> y;
#pragma unroll
    for (int k = 0; k < N; k++) {
        const Operand& input = walk.inputs[k];
        if (input.array.dtype == SCALAR) {
            EACH_OF(i, WIDTH) read_scalar(u64(input.array.data), x[k][i]);
        } else {
            x[k] = input.array.template load<C, WIDTH>(at[k], count, stride(input));
        }
    }
    EACH_OF(i, WIDTH) y[i] = function(x[0][i], x[1][i], x[2][i], x[3][i]);
    walk.out.array.store(out_at, y, count, stride(walk.out));
}

// Finds this thread's offset in each operand, and applies `function` to its pack.
template <class C, int N, class Function> DEVICE void map(const Walk& walk, Function function) {
    u32 rest = blockIdx.x * THREADS + threadIdx.x;
    if (rest >= walk.packs)
        return;
    u64 column = 0;
    u64 out_at = 0;
    u64 at[N] = {};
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
            column = i *= walk.pack;
        out_at += i * walk.out.strides[axis];
#pragma unroll
        for (int k = 0; k < N; k++)
            at[k] += i * walk.inputs[k].strides[axis];
    }
    const i64 count = walk.row_length - column;
    if (sizeof(C) == sizeof(f32) && walk.pack != PACK)
        return apply<2 * PACK, C>(walk, out_at, at, count, function);
    apply<PACK, C>(walk, out_at, at, count, function);
}

// Defines the kernel map_NAME. It computes EXPRESSION in the type C, from the first N of the
// operands a, b, c and d.
#define MAP(NAME, C, N, EXPRESSION)                                                                \
    KERNEL(THREADS) map_##NAME(const Walk walk) {                                                  \
        map<C, N>(walk, [](C a, C b, C c, C d) -> C { return EXPRESSION; });                       \
    }

DEVICE f32 huber(f32 x, f32 delta) {
    return fabsf(x) <= delta ? 0.5f * x * x : delta * (fabsf(x) - 0.5f * delta);
}

// Raises x to an exponent whose magnitude is 0, 0.5, 1, 1.5, 2 or 3. All threads take the same
// branches.
DEVICE f32 small_pow(f32 x, f32 exponent) {
    const f32 magnitude = fabsf(exponent);
    f32 power = (magnitude >= 1 ? x : 1) * (magnitude >= 2 ? x : 1) * (magnitude >= 3 ? x : 1);
    if (magnitude == 0.5f || magnitude == 1.5f)
        power *= sqrtf(x);
    return exponent < 0 ? 1 / power : power;
}

// In each `_grad` kernel, the operand `a` is the gradient of the output.
// clang-format off
MAP(copy, f32, 1, a)
MAP(if_else, f32, 3, a != 0 ? b : c)
MAP(if_finite, f32, 2, isfinite(a) ? a : b)
MAP(add_scaled, f32, 3, a + b * c)
MAP(frobenius_normalize, f32, 2, a / fmaxf(sqrtf(b), 1e-7f))
MAP(newton_schulz, f32, 4, d * (3.4445f * a - 4.775f * b + 2.0315f * c))
MAP(per_counted, f32, 2, a / fmaxf(b, 1.0f))
MAP(centered_product, f32, 4, (a - b) * (c - d))
MAP(standardize, f32, 4, (a - b) * c + d)

MAP(add, f32, 2, a + b)
MAP(sub, f32, 2, a - b)
MAP(mul, f32, 2, a * b)
MAP(div, f32, 2, a / b)
MAP(divisor_grad, f32, 3, -a * (b / c / c))
MAP(pow, f32, 2, powf(a, b))
MAP(base_grad, f32, 3, c == 0 ? 0 : a * c * powf(b, c - 1))
MAP(exponent_grad, f32, 3, b == 0 ? 0 : a * powf(b, c) * logf(b))
MAP(small_pow, f32, 2, small_pow(a, b))
MAP(small_pow_grad, f32, 3, c == 0 ? 0 : a * c * small_pow(b, c - 1))
MAP(maximum, f32, 2, max_or_nan(a, b))
MAP(minimum, f32, 2, min_or_nan(a, b))
MAP(unless_less, f32, 3, b < c ? 0 : a)
MAP(if_less, f32, 3, b < c ? a : 0)

MAP(lt, f32, 2, a < b)
MAP(le, f32, 2, a <= b)
MAP(gt, f32, 2, a > b)
MAP(ge, f32, 2, a >= b)
MAP(eq, f32, 2, a == b)
MAP(ne, f32, 2, a != b)
MAP(attains, f32, 2, a == b || a != a)

MAP(abs, f32, 1, fabsf(a))
MAP(abs_grad, f32, 2, b == 0 ? 0 : b < 0 ? -a : a)
MAP(exp, f32, 1, expf(a))
MAP(exp_grad, f32, 2, a * expf(b))
MAP(log, f32, 1, logf(a))
MAP(sqrt, f32, 1, sqrtf(a))
MAP(sqrt_grad, f32, 2, a / (2 * sqrtf(b)))
MAP(norm_grad, f32, 2, b == 0 ? 0 : a / (2 * sqrtf(b)))
MAP(sin, f32, 1, sinf(a))
MAP(sin_grad, f32, 2, a * cosf(b))
MAP(cos, f32, 1, cosf(a))
MAP(cos_grad, f32, 2, -a * sinf(b))

MAP(relu, f32, 1, a < 0 ? 0 : a)
MAP(relu_grad, f32, 2, b <= 0 ? 0 : a)
MAP(leaky_relu, f32, 2, a > 0 ? a : a * b)
MAP(leaky_relu_grad, f32, 3, b > 0 ? a : a * c)
MAP(tanh, f32, 1, tanhf(a))
MAP(tanh_grad, f32, 2, a * 4 * sigmoid(2 * b).slope)
MAP(sigmoid, f32, 1, sigmoid(a).value)
MAP(sigmoid_grad, f32, 2, a * sigmoid(b).slope)
MAP(silu, f32, 1, silu(a).value)
MAP(silu_grad, f32, 2, a * silu(b).slope)
MAP(swiglu, f32, 2, silu(a).value * b)
MAP(swiglu_gate_grad, f32, 3, a * c * silu(b).slope)
MAP(swiglu_up_grad, f32, 2, a * silu(b).value)
MAP(geglu, f32, 2, gelu_tanh(a).value * b)
MAP(geglu_gate_grad, f32, 3, a * c * gelu_tanh(b).slope)
MAP(geglu_up_grad, f32, 2, a * gelu_tanh(b).value)
MAP(gelu, f32, 1, gelu(a).value)
MAP(gelu_grad, f32, 2, a * gelu(b).slope)
MAP(gelu_tanh, f32, 1, gelu_tanh(a).value)
MAP(gelu_tanh_grad, f32, 2, a * gelu_tanh(b).slope)

MAP(huber, f32, 2, huber(a, b))
MAP(huber_grad, f32, 3, a * min_or_nan(max_or_nan(b, -c), c))
MAP(bce, f32, 2, max_or_nan(a, 0.0f) - a * b + log1pf(expf(-fabsf(a))))
MAP(bce_logit_grad, f32, 3, a * (sigmoid(b).value - c))
MAP(bce_target_grad, f32, 2, -a * b)
MAP(softplus, f32, 1, max_or_nan(a, 0.0f) + log1pf(expf(-fabsf(a))))
MAP(softplus_grad, f32, 2, a * sigmoid(b).value)
MAP(floor, f32, 1, floorf(a))
MAP(lerp, f32, 3, c < 0.5f ? fmaf(c, b - a, a) : fmaf(c - 1, b - a, b))

// Integer arithmetic is done on unsigned numbers, so that overflow wraps around.
MAP(copy_i64, i64, 1, a)
MAP(if_else_i64, i64, 3, a != 0 ? b : c)
MAP(add_i64, i64, 2, u64(a) + u64(b))
MAP(sub_i64, i64, 2, u64(a) - u64(b))
MAP(mul_i64, i64, 2, u64(a) * u64(b))
MAP(maximum_i64, i64, 2, max(a, b))
MAP(minimum_i64, i64, 2, min(a, b))
MAP(abs_i64, i64, 1, a < 0 ? -u64(a) : a)
MAP(lt_i64, i64, 2, a < b)
MAP(le_i64, i64, 2, a <= b)
MAP(gt_i64, i64, 2, a > b)
MAP(ge_i64, i64, 2, a >= b)
MAP(eq_i64, i64, 2, a == b)
MAP(ne_i64, i64, 2, a != b)
MAP(attains_i64, i64, 2, a == b)
MAP(coordinate_i64, i64, 3, u32(a) / u32(b) % u32(c))
// clang-format on
