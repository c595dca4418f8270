// Rounding to any format that FP32 contains. It mirrors `Lattice` in src/format.rs, and every
// operation in it is exact, so both devices give the same bits.
#pragma once

#include "array.cuh"
#include "philox.cuh"

DEVICE f32 power_of_two(i32 n) { return __int_as_float((n + 127) << 23); }
DEVICE i32 exponent_of(f32 x) { return i32(__float_as_uint(x) >> 23 & 0xff) - 127; }

// x·2ⁿ in two steps, since 2ⁿ itself may be outside FP32.
DEVICE f32 shift(f32 x, i32 n) { return x * power_of_two(n >> 1) * power_of_two(n - (n >> 1)); }

struct Lattice {
    i32 digits;         // Between 2ᵉ and 2ᵉ⁺¹, values are 2^(e − digits) apart.
    i32 least_exponent; // Below 2 to this power, they get no closer.
    f32 lowest, highest;
    u32 clamps;

    DEVICE Lattice fitted(f32 largest) const {
        const i32 top = exponent_of(highest);
        i32 by = exponent_of(largest) - top +
                 (__float_as_uint(largest) << 9 > __float_as_uint(highest) << 9);
        by = min(max(by, min(-125 - least_exponent, 0)), max(126 - top, 0));
        return {digits, least_exponent + by, shift(lowest, by), shift(highest, by), clamps};
    }

    // As if the format had no ends. A negative chance rounds to nearest.
    DEVICE f32 snap(f32 x, f32 chance) const {
        const i32 spacing = max(exponent_of(x), least_exponent) - digits;
        const f32 steps = shift(fabsf(x), -spacing), below = floorf(steps);
        const f32 whole = chance < 0 ? rintf(steps) : below + (chance < steps - below);
        return copysignf(shift(whole, spacing), x);
    }

    DEVICE bool is_past(f32 snapped) const { return snapped < lowest || snapped > highest; }

    DEVICE f32 round(f32 x, f32 chance = -1) const {
        const f32 snapped = snap(x, chance);
        const f32 end = !clamps ? copysignf(INFINITY, x) : x < 0 ? lowest : highest;
        return !isfinite(x) ? x : is_past(snapped) ? end : snapped;
    }
};

// Mirrors `tensor::round::Rounder`.
struct Rounder {
    Lattice lattice;
    u32 stochastic;
    u64 seed, draw;

    DEVICE Rounder after(u64 draws) const { return {lattice, stochastic, seed, draw + draws}; }

    // For the pack that starts at element `at`.
    DEVICE Pack<f32> chances(u64 at) const {
        if (!stochastic)
            return {-1, -1, -1, -1};
        const uint4 words = philox(seed, draw, at / PACK);
        const auto chance = [](u32 word) { return (word >> 8) * 0x1p-24f; };
        return {chance(words.x), chance(words.y), chance(words.z), chance(words.w)};
    }

    DEVICE Pack<f32> round(Pack<f32> x, u64 at) const {
        if (lattice.digits < 23 || lattice.least_exponent > -126) {
            const Pack<f32> chance = chances(at);
            EACH(i) x[i] = lattice.round(x[i], chance[i]);
        }
        return x;
    }
};
