// The formulas of src/ops/activation.rs, for the elementwise kernels and the matmul's epilogue.
#pragma once

#include "common.cuh"

constexpr f32 ROOT_2_OVER_PI = 0.7978845608028654f, CUBIC = 0.044715f;

struct Gate {
    f32 value, slope;
};

DEVICE Gate sigmoid(f32 x) {
    // The divisor is from 1 to 2, where the short division is good to two last places.
    const f32 small = expf(-fabsf(x)), upper = __fdividef(1.0f, 1.0f + small);
    return {x < 0 ? small * upper : upper, small * upper * upper};
}

DEVICE Gate gelu_tanh(f32 x) {
    const f32 square = fminf(x * x, 1600.0f);
    const Gate gate = sigmoid(x * (2 * ROOT_2_OVER_PI + 2 * ROOT_2_OVER_PI * CUBIC * square));
    const f32 inner = 2 * ROOT_2_OVER_PI + 6 * ROOT_2_OVER_PI * CUBIC * square;
    return {x * gate.value, gate.value + inner * gate.slope * x};
}

DEVICE Gate gelu(f32 x) {
    const f32 gate = 0.5f * erfcf(-0.7071067811865476f * x);
    return {x * gate, gate + x * (ROOT_2_OVER_PI / 2) * expf(-0.5f * x * x)};
}

DEVICE Gate silu(f32 x) {
    const Gate gate = sigmoid(x);
    return {x * gate.value, gate.value + x * gate.slope};
}

DEVICE Gate relu(f32 x) { return x <= 0 ? Gate{0, 0} : Gate{x, 1}; }

// In the order of `Activation` in src/ops/activation.rs.
enum class Activation : u32 { GELU_TANH, GELU, SILU, RELU };

template <class Use> DEVICE void visit(Activation activation, Use use) {
    if (activation == Activation::GELU_TANH)
        return use([](f32 x) { return gelu_tanh(x); });
    if (activation == Activation::GELU)
        return use([](f32 x) { return gelu(x); });
    if (activation == Activation::SILU)
        return use([](f32 x) { return silu(x); });
    use([](f32 x) { return relu(x); });
}
