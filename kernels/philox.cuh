// The counter-based generator Philox4x32-10 (Salmon et al., 2011), and dropout masks made from it.
// A random word is a pure function of the seed and its position. So the backward pass regenerates a
// mask instead of storing it, and the CPU (`philox` in src/base/) draws the same mask.
#pragma once

#include "common.cuh"

// Returns the four random words at position `block` of a draw. Each random op takes one draw, which
// is a stream of its own.
DEVICE uint4 philox(u64 seed, u64 draw, u64 block) {
    uint4 c = make_uint4(u32(block), u32(block >> 32), u32(draw), u32(draw >> 32));
    u32 k0 = u32(seed);
    u32 k1 = u32(seed >> 32);
#pragma unroll
    for (int round = 0; round < 10; round++) {
        const u64 p0 = u64(0xD2511F53u) * c.x;
        const u64 p1 = u64(0xCD9E8D57u) * c.z;
        c = make_uint4(u32(p1 >> 32) ^ c.y ^ k0, u32(p1), u32(p0 >> 32) ^ c.w ^ k1, u32(p0));
        k0 += 0x9E3779B9u;
        k1 += 0xBB67AE85u;
    }
    return c;
}

// The parameters of one dropout mask. It mirrors `Mask` in src/tensor/.
struct Mask {
    u64 seed;
    u64 draw;
    // In a CUDA graph, this points to the number that each replay adds to `draw`. Otherwise it is
    // null.
    const u64* offset;
    // An element is dropped if its random word is below this threshold, so 0 turns dropout off.
    u32 threshold;
    f32 scale; // The elements that are kept are multiplied by this.

    // Returns this mask with `*offset` added to its draw. The load is volatile, so that the
    // compiler does not hoist it out of a loop, where the result would occupy registers throughout.
    DEVICE Mask with_offset() const {
        u64 past = 0;
        if (offset)
            asm volatile("ld.global.u64 %0, [%1];" : "=l"(past) : "l"(offset));
        return {seed, draw + past, nullptr, threshold, scale};
    }

    DEVICE uint4 words(u64 block) const { return philox(seed, draw, block); }

    // Returns 0 for a dropped element, and `scale` for a kept one.
    DEVICE f32 factor(u32 word) const { return word < threshold ? 0.0f : scale; }
};
