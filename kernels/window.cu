// Between an image, [batch, channels, height, width], and the columns of its windows,
// [channels, rows, columns, batch, out height, out width]; and max pooling.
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

KERNEL(THREADS) unfold(Geometry g, Floats image, Floats columns) {
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at >= g.written)
        return;
    u32 rest = at;
    const i32 out_x = peel(rest, g.out.x), out_y = peel(rest, g.out.y), n = peel(rest, g.batch);
    const i32 j = peel(rest, g.size.x), i = peel(rest, g.size.y), channel = rest;
    const i32 y = out_y * g.stride.y + i - g.padding.y, x = out_x * g.stride.x + j - g.padding.x;
    Pack<f32> value = {};
    if (y >= 0 && y < g.image.y && x >= 0 && x < g.image.x) {
        value = image.load(((u64(n) * g.channels + channel) * g.image.y + y) * g.image.x + x, 1);
    }
    columns.store(at, value, 1);
}

// Calls visit(channel, n, place in the window, window) for each window that covers this thread's
// pixel, in the order of those places.
template <class Visit> DEVICE void each_window(const Geometry& g, u32 at, Visit visit) {
    const i32 x = peel(at, g.image.x) + g.padding.x, y = peel(at, g.image.y) + g.padding.y;
    const i32 channel = peel(at, g.channels);
    for (i32 i = y % g.stride.y; i < g.size.y && i <= y; i += g.stride.y) {
        for (i32 j = x % g.stride.x; j < g.size.x && j <= x; j += g.stride.x) {
            const i32 out_y = (y - i) / g.stride.y, out_x = (x - j) / g.stride.x;
            if (out_y < g.out.y && out_x < g.out.x)
                visit(u64(channel), u64(at), i * g.size.x + j, out_y * g.out.x + out_x);
        }
    }
}

KERNEL(THREADS) fold(Geometry g, Floats columns, Floats image) {
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at >= g.written)
        return;
    Pack<f32> sum = {};
    each_window(g, at, [&](u64 channel, u64 n, i32 tap, i32 window) {
        const u64 row = channel * g.size.y * g.size.x + tap;
        sum[0] += columns.load((row * g.batch + n) * g.out.y * g.out.x + window, 1)[0];
    });
    image.store(at, sum, 1);
}

// `places` gets where in its plane each result came from.
KERNEL(THREADS) max_pool(Geometry g, Floats image, Floats places, Floats out) {
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at >= g.written)
        return;
    u32 plane = at;
    const i32 left = peel(plane, g.out.x) * g.stride.x - g.padding.x;
    const i32 top = peel(plane, g.out.y) * g.stride.y - g.padding.y;
    Pack<f32> best = {};
    i32 place = -1;
    for (i32 y = max(top, 0); y < min(top + g.size.y, g.image.y); y++) {
        for (i32 x = max(left, 0); x < min(left + g.size.x, g.image.x); x++) {
            const f32 value = image.load((u64(plane) * g.image.y + y) * g.image.x + x, 1)[0];
            if (place < 0 || value > best[0] || (value != value && best[0] == best[0]))
                best[0] = value, place = y * g.image.x + x;
        }
    }
    out.store(at, best, 1);
    static_cast<i32*>(places.data)[at] = place;
}

KERNEL(THREADS) max_pool_grad(Geometry g, Floats grad, Floats places, Floats image) {
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at >= g.written)
        return;
    Pack<f32> sum = {};
    each_window(g, at, [&](u64 channel, u64 n, i32, i32 window) {
        const u64 from = (n * g.channels + channel) * g.out.y * g.out.x + window;
        if (static_cast<const i32*>(places.data)[from] == at % (g.image.y * g.image.x))
            sum[0] += grad.load(from, 1)[0];
    });
    image.store(at, sum, 1);
}
