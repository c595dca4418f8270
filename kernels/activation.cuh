// Activation functions and their derivatives, for the elementwise kernels and the matmul's
// epilogue. The CPU has the same formulas in src/ops/.
//
// Each multiply-add is written explicitly, so that the compiler cannot fuse it in one kernel and
// not in another. This matters because every variant of the matmul must give the same bits.
#pragma once

#include "common.cuh"

constexpr f32 ROOT_2_OVER_PI = 0.7978845608028654f;
constexpr f32 CUBIC = 0.044715f;

// A function's value at a point, and its derivative there.
struct ValueAndSlope {
    f32 value, slope;
};

DEVICE ValueAndSlope sigmoid(f32 x) {
    // The divisor lies between 1 and 2, where the fast division is accurate to 2 ulp.
    const f32 small = expf(-fabsf(x));
    const f32 upper = __fdividef(1.0f, __fadd_rn(1.0f, small));
    return {x < 0 ? small * upper : upper, small * upper * upper};
}

// GELU's tanh form is x·sigmoid(x·(LINEAR + CUBED·x²)).
constexpr f32 LINEAR = 2 * ROOT_2_OVER_PI;
constexpr f32 CUBED = LINEAR * CUBIC;

DEVICE ValueAndSlope gelu_tanh(f32 x) {
    const f32 square = fminf(x * x, 1600.0f);
    const ValueAndSlope gate = sigmoid(x * fmaf(CUBED, square, LINEAR));
    return {x * gate.value, fmaf(fmaf(3 * CUBED, square, LINEAR) * gate.slope, x, gate.value)};
}

// A faster `gelu_tanh`, with half the instructions. Its slope can be off by 3·10⁻⁶, so it is only
// for results that are rounded to 16 bits.
DEVICE ValueAndSlope gelu_tanh_16(f32 x) {
    const f32 square = fminf(x * x, 1600.0f);
    const f32 exponent = x * fmaf(-LOG2_E * CUBED, square, -LOG2_E * LINEAR);
    const f32 odds = exp2_approx(exponent);
    f32 gate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(gate) : "f"(1.0f + odds));
    const f32 value = __fmul_rn(x, gate);
    return {value, fmaf(fmaf(-value, gate, value), fmaf(3 * CUBED, square, LINEAR), gate)};
}

DEVICE ValueAndSlope gelu(f32 x) {
    const f32 gate = __fmul_rn(0.5f, erfcf(-0.7071067811865476f * x));
    return {x * gate, fmaf(x * (ROOT_2_OVER_PI / 2), expf(-0.5f * x * x), gate)};
}

DEVICE ValueAndSlope silu(f32 x) {
    const ValueAndSlope gate = sigmoid(x);
    return {x * gate.value, fmaf(x, gate.slope, gate.value)};
}

DEVICE ValueAndSlope relu(f32 x) { return x <= 0 ? ValueAndSlope{0, 0} : ValueAndSlope{x, 1}; }

// The order mirrors `Activation` in src/ops/.
enum class Activation : u32 { GELU_TANH, GELU, SILU, RELU };

// Calls `use` with the function of `activation`, for a result that will be rounded to Out. The
// branch thus lies outside the caller's loop over elements.
template <class Out, class Use> DEVICE void visit(Activation activation, Use use) {
    if (activation == Activation::GELU_TANH)
        return use([](f32 x) { return sizeof(Out) == 2 ? gelu_tanh_16(x) : gelu_tanh(x); });
    if (activation == Activation::GELU)
        return use([](f32 x) { return gelu(x); });
    if (activation == Activation::SILU)
        return use([](f32 x) { return silu(x); });
    use([](f32 x) { return relu(x); });
}
