// Two kernels for the autotuner: one makes random inputs, and one compares two results bit for bit.
//
// A thread takes at most 16 bytes. The kernels use no shared memory.
#include "array.cuh"
#include "philox.cuh"

constexpr int THREADS = 256;

DEVICE u64 thread_number() { return u64(blockIdx.x) * THREADS + threadIdx.x; }

// Fills `out` with uniform numbers from −1 to 1.
KERNEL(THREADS) noise(FloatArray out, u64 len, u64 seed) {
    const u64 at = thread_number() * PACK;
    if (at < len) {
        const uint4 words = philox(seed, 0, thread_number());
        const auto uniform = [](u32 word) { return f32(i32(word)) * 0x1p-31f; };
        const Pack<f32> values = {uniform(words.x), uniform(words.y), uniform(words.z),
                                  uniform(words.w)};
        out.store(at, values, len - at);
    }
}

// Sets `differs` to 1 unless the two ranges, which start on 16-byte boundaries, are equal.
KERNEL(THREADS) compare_bytes(const u8* a, const u8* b, u64 bytes, i32* differs) {
    const u64 at = thread_number() * 16;
    bool equal = true;
    if (at + 16 <= bytes) {
        const uint4 x = *reinterpret_cast<const uint4*>(a + at);
        const uint4 y = *reinterpret_cast<const uint4*>(b + at);
        equal = x.x == y.x && x.y == y.y && x.z == y.z && x.w == y.w;
    } else {
#pragma unroll 1
        for (u64 i = at; i < bytes; i++) {
            equal &= a[i] == b[i];
        }
    }
    if (!equal) {
        *differs = 1;
    }
}
