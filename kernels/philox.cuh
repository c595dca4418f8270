// Philox4x32-10 (Salmon et al., 2011). Random words are a function of their position, so a
// backward pass regenerates a mask, and the CPU (src/random.rs) draws the same one.
#pragma once

#include "common.cuh"

// The four words at position `block` of a draw.
DEVICE uint4 philox(u64 seed, u64 draw, u64 block) {
    uint4 c = make_uint4(u32(block), u32(block >> 32), u32(draw), u32(draw >> 32));
    u32 k0 = u32(seed), k1 = u32(seed >> 32);
#pragma unroll
    for (int round = 0; round < 10; round++) {
        const u64 p0 = u64(0xD2511F53u) * c.x, p1 = u64(0xCD9E8D57u) * c.z;
        c = make_uint4(u32(p1 >> 32) ^ c.y ^ k0, u32(p1), u32(p0 >> 32) ^ c.w ^ k1, u32(p0));
        k0 += 0x9E3779B9u;
        k1 += 0xBB67AE85u;
    }
    return c;
}

// One draw of a dropout mask. Mirrors `random::Mask`.
struct Mask {
    u64 seed;
    u64 draw;
    const u64* offset; // Null, or in a graph what each replay adds to the draw.
    u32 threshold;     // An element is dropped when its word is below this. 0 turns dropout off.
    f32 scale;         // What kept elements are multiplied by.

    // This mask with the offset added. The load is volatile, so that it is not moved out of a loop
    // and does not hold registers all through it.
    DEVICE Mask now() const {
        u64 past = 0;
        if (offset)
            asm volatile("ld.global.u64 %0, [%1];" : "=l"(past) : "l"(offset));
        return {seed, draw + past, nullptr, threshold, scale};
    }

    DEVICE uint4 words(u64 block) const { return philox(seed, draw, block); }

    // 0 for a dropped element, `scale` for a kept one.
    DEVICE f32 factor(u32 word) const { return word < threshold ? 0.0f : scale; }
};
