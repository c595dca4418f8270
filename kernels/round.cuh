// Rounding to any number format whose values FP32 can hold, to nearest or stochastically. Every
// operation here is exact, so the GPU gives the same bits as the CPU.
#pragma once

#include "array.cuh"
#include "philox.cuh"

DEVICE f32 power_of_two(i32 n) { return __int_as_float((n + 127) << 23); }
DEVICE i32 exponent_of(f32 x) { return i32(__float_as_uint(x) >> 23 & 0xff) - 127; }

// Returns x·2ⁿ. It takes two steps, because 2ⁿ itself may be outside the range of FP32.
DEVICE f32 times_power_of_two(f32 x, i32 n) {
    return x * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

// The set of values of a number format. It mirrors `FormatParams` in src/base/.
struct FormatParams {
    i32 digits;         // Between 2ᵉ and 2ᵉ⁺¹, values are 2^(e − digits) apart.
    i32 least_exponent; // Values below 2 to this power are subnormal, and get no closer.
    f32 lowest, highest;
    // If this is nonzero, a value out of range saturates. Otherwise it becomes infinite.
    u32 clamps;

    // Returns the least e for which the format, times 2ᵉ, holds the magnitude `largest`.
    DEVICE i32 exponent_to_hold(f32 largest) const {
        return exponent_of(largest) - exponent_of(highest) +
               (__float_as_uint(largest) << 9 > __float_as_uint(highest) << 9);
    }

    // Returns the format scaled by the smallest power of two at which it holds `largest`, as far as
    // the range of FP32 allows.
    DEVICE FormatParams scaled(f32 largest) const {
        const i32 by = min(max(exponent_to_hold(largest), min(-125 - least_exponent, 0)),
                           max(126 - exponent_of(highest), 0));
        return {digits, least_exponent + by, times_power_of_two(lowest, by),
                times_power_of_two(highest, by), clamps};
    }

    // Rounds as if the format had no largest or smallest value. Stochastic rounding passes a random
    // `uniform` in [0, 1), and a negative `uniform` rounds to nearest.
    DEVICE f32 round_unbounded(f32 x, f32 uniform) const {
        const i32 spacing = max(exponent_of(x), least_exponent) - digits;
        const f32 steps = times_power_of_two(fabsf(x), -spacing);
        const f32 below = floorf(steps);
        const f32 whole = uniform < 0 ? rintf(steps) : below + (uniform < steps - below);
        return copysignf(times_power_of_two(whole, spacing), x);
    }

    DEVICE bool overflows(f32 unbounded) const { return unbounded < lowest || unbounded > highest; }

    // Rounds `x` to the format. NaN and the infinities stay as they are.
    DEVICE f32 round(f32 x, f32 uniform = -1) const {
        const f32 unbounded = round_unbounded(x, uniform);
        const f32 end = !clamps ? copysignf(INFINITY, x) : x < 0 ? lowest : highest;
        return !isfinite(x) ? x : overflows(unbounded) ? end : unbounded;
    }
};

// The Philox stream of one stochastic rounding. It mirrors `RoundingRng` in src/tensor/.
struct RoundingRng {
    u64 seed;
    u64 draw;
};

// A format together with the way to round to it. It mirrors `Rounder` in src/tensor/.
struct Rounder {
    FormatParams format;
    u32 stochastic;
    RoundingRng rng;

    // Returns this rounder with a random stream that is `draws` draws later.
    DEVICE Rounder after(u64 draws) const {
        return {format, stochastic, {rng.seed, rng.draw + draws}};
    }

    // In a CUDA graph, `offset` points to the number of draws that each replay adds. Otherwise it
    // is null.
    DEVICE Rounder with_offset(const u64* offset) const { return after(offset ? *offset : 0); }

    // Returns the random numbers for the pack that starts at element `at`, or -1 for each element
    // if the rounding is to nearest.
    DEVICE Pack<f32> uniforms(u64 at) const {
        if (!stochastic)
            return {-1, -1, -1, -1};
        const uint4 words = philox(rng.seed, rng.draw, at / PACK);
        const auto uniform = [](u32 word) { return (word >> 8) * 0x1p-24f; };
        return {uniform(words.x), uniform(words.y), uniform(words.z), uniform(words.w)};
    }

    // Rounds the pack that starts at element `at`. If the format is FP32, there is nothing to do.
    DEVICE Pack<f32> round(Pack<f32> x, u64 at) const {
        if (format.digits < 23 || format.least_exponent > -126) {
            const Pack<f32> uniform = uniforms(at);
            EACH(i) x[i] = format.round(x[i], uniform[i]);
        }
        return x;
    }
};
