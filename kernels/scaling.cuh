// The scale of one group of values in a scaled format. Each operation is rounded as IEEE says, in
// the order of `ScaleParams::factors` in src/base/, so the GPU gives the same bits as the CPU.
#pragma once

#include "round.cuh"

// A value x becomes round(x · multiplier) · scale.
struct Factors {
    f32 multiplier;
    f32 scale;
};

// Returns the bits of |x|. As integers they sort as the magnitudes do, with NaN above infinity, so
// an integer maximum finds a group's amax in any order and loses no infinity.
DEVICE u32 magnitude_bits(f32 x) { return __float_as_uint(x) & 0x7fffffffu; }

// This struct mirrors `ScaleParams` in src/base/, which describes the rules.
struct ScaleParams {
    enum Rule : u32 { POWER_OF_TWO, FLOOR, MULTIPLIER, STEP, MEAN, TWO_LEVEL } rule;
    f32 epsilon;
    FormatParams element;
    FormatParams scale;

    // `size` is the group's amax or its mean magnitude. `tensor_amax` matters only for two levels.
    DEVICE Factors factors(f32 size, f32 tensor_amax) const {
        if (!isfinite(size))
            return {NAN, NAN};
        const f32 highest = element.highest;
        const f32 floored = fmaxf(size, epsilon);
        const f32 limit = 0x1p126f;
        if (rule == POWER_OF_TWO || rule == FLOOR) {
            const i32 wanted = rule == FLOOR ? exponent_of(floored) - exponent_of(highest)
                                             : element.exponent_to_hold(floored);
            const i32 e = min(max(wanted, -127), 127);
            return {times_power_of_two(1, -e), times_power_of_two(1, e)};
        }
        if (rule == STEP)
            return {fminf(1 / fmaxf(size / highest, epsilon), limit), size / highest};
        if (rule == TWO_LEVEL) {
            const f32 least = power_of_two(scale.least_exponent);
            const f32 tensor =
                max_or_nan(tensor_amax / (highest * scale.highest), 1 / (limit * least));
            const f32 block = scale.round(max_or_nan(floored / highest / tensor, least));
            return {1 / tensor / block, tensor * block};
        }
        const f32 multiplier = fminf((rule == MEAN ? 1 : highest) / floored, limit);
        return {multiplier, 1 / multiplier};
    }
};

// Scales `x`, rounds it to `format` and scales it back. A value past the format's range is clamped,
// but NaN and the infinities stay as they are.
DEVICE f32 round_scaled(const FormatParams& format, f32 x, Factors factors, f32 uniform) {
    const f32 clamped = fminf(fmaxf(x * factors.multiplier, format.lowest), format.highest);
    return isfinite(x) ? format.round_unbounded(clamped, uniform) * factors.scale : x;
}
