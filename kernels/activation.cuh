// The formulas of src/ops/activation.rs, for the elementwise kernels and the matmul's epilogue.
//
// Each multiply-add is spelt out, so that the compiler cannot fuse it in one kernel and not in
// another. Every variant of the matmul must give the same bits.
#pragma once

#include "common.cuh"

constexpr f32 ROOT_2_OVER_PI = 0.7978845608028654f, CUBIC = 0.044715f;

struct Gate {
    f32 value, slope;
};

DEVICE Gate sigmoid(f32 x) {
    // The divisor is from 1 to 2, where the short division is good to two last places.
    const f32 small = expf(-fabsf(x)), upper = __fdividef(1.0f, __fadd_rn(1.0f, small));
    return {x < 0 ? small * upper : upper, small * upper * upper};
}

// GELU's tanh form is x·sigmoid(x·(LINEAR + CUBED·x²)).
constexpr f32 LINEAR = 2 * ROOT_2_OVER_PI, CUBED = LINEAR * CUBIC;

DEVICE Gate gelu_tanh(f32 x) {
    const f32 square = fminf(x * x, 1600.0f);
    const Gate gate = sigmoid(x * fmaf(CUBED, square, LINEAR));
    return {x * gate.value, fmaf(fmaf(3 * CUBED, square, LINEAR) * gate.slope, x, gate.value)};
}

// This takes half the instructions of `gelu_tanh`. Its slope can be off by 3·10⁻⁶, so it is only
// for results that are rounded to 16 bits.
DEVICE Gate gelu_tanh_16(f32 x) {
    constexpr f32 LOG2_E = 1.44269504088896341f;
    const f32 square = fminf(x * x, 1600.0f);
    const f32 exponent = x * fmaf(-LOG2_E * CUBED, square, -LOG2_E * LINEAR);
    f32 odds, gate;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(odds) : "f"(exponent));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(gate) : "f"(1.0f + odds));
    const f32 value = __fmul_rn(x, gate);
    return {value, fmaf(fmaf(-value, gate, value), fmaf(3 * CUBED, square, LINEAR), gate)};
}

DEVICE Gate gelu(f32 x) {
    const f32 gate = __fmul_rn(0.5f, erfcf(-0.7071067811865476f * x));
    return {x * gate, fmaf(x * (ROOT_2_OVER_PI / 2), expf(-0.5f * x * x), gate)};
}

DEVICE Gate silu(f32 x) {
    const Gate gate = sigmoid(x);
    return {x * gate.value, fmaf(x, gate.slope, gate.value)};
}

DEVICE Gate relu(f32 x) { return x <= 0 ? Gate{0, 0} : Gate{x, 1}; }

// In the order of `Activation` in src/ops/activation.rs.
enum class Activation : u32 { GELU_TANH, GELU, SILU, RELU };

// Calls `use` with the activation's function, for a result that will be rounded to Out.
template <class Out, class Use> DEVICE void visit(Activation activation, Use use) {
    if (activation == Activation::GELU_TANH)
        return use([](f32 x) { return sizeof(Out) == 2 ? gelu_tanh_16(x) : gelu_tanh(x); });
    if (activation == Activation::GELU)
        return use([](f32 x) { return gelu(x); });
    if (activation == Activation::SILU)
        return use([](f32 x) { return silu(x); });
    use([](f32 x) { return relu(x); });
}
