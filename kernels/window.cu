// Between an image, [batch, channels, height, width], and the columns of its windows,
// [channels, rows, columns, batch, out height, out width].
//
// A thread takes one element of what is written, so writes are coalesced and none needs an atomic.
// No shared memory.
#include "array.cuh"

constexpr int THREADS = 256;

struct Pair {
    i32 y, x;
};

struct Geometry {
    i32 batch, channels;
    Pair image, size, out, stride, padding;
    u32 written;
};

// Takes the innermost index off a flat one.
DEVICE i32 peel(u32& flat, u32 size) {
    const u32 index = flat % size;
    flat /= size;
    return index;
}

KERNEL(THREADS) unfold(Geometry g, Floats image, f32 outside, Floats columns) {
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at >= g.written)
        return;
    u32 rest = at;
    const i32 out_x = peel(rest, g.out.x), out_y = peel(rest, g.out.y), n = peel(rest, g.batch);
    const i32 j = peel(rest, g.size.x), i = peel(rest, g.size.y), channel = rest;
    const i32 y = out_y * g.stride.y + i - g.padding.y, x = out_x * g.stride.x + j - g.padding.x;
    Pack<f32> value = {outside};
    if (y >= 0 && y < g.image.y && x >= 0 && x < g.image.x) {
        value = image.load(((u64(n) * g.channels + channel) * g.image.y + y) * g.image.x + x, 1);
    }
    columns.store(at, value, 1);
}

// A pixel sums its places in the windows that cover it, in the order of those places.
KERNEL(THREADS) fold(Geometry g, Floats columns, Floats image) {
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at >= g.written)
        return;
    u32 rest = at;
    const i32 x = peel(rest, g.image.x) + g.padding.x, y = peel(rest, g.image.y) + g.padding.y;
    const i32 channel = peel(rest, g.channels), n = rest;
    Pack<f32> sum = {};
    for (i32 i = y % g.stride.y; i < g.size.y && i <= y; i += g.stride.y) {
        for (i32 j = x % g.stride.x; j < g.size.x && j <= x; j += g.stride.x) {
            const i32 out_y = (y - i) / g.stride.y, out_x = (x - j) / g.stride.x;
            if (out_y < g.out.y && out_x < g.out.x) {
                const u64 tap = (u64(channel) * g.size.y + i) * g.size.x + j;
                sum[0] +=
                    columns.load(((tap * g.batch + n) * g.out.y + out_y) * g.out.x + out_x, 1)[0];
            }
        }
    }
    image.store(at, sum, 1);
}
