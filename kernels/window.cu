// Kernels on the sliding windows of images, for pooling and for simulated convolutions.
//
// `unfold` (im2col) turns an image [batch, channels, height, width] into a matrix with a column for
// each window: [channels, window rows, window columns, batch, out height, out width]. `fold`
// (col2im) adds such columns back onto an image. `max_pool` and `max_pool_grad` do max pooling.
//
// A thread computes one element of the output, so writes are coalesced and need no atomics. The
// kernels use no shared memory.
#include "array.cuh"

constexpr int THREADS = 256;

struct Pair {
    i32 y, x;
};

// `image`, `size` and `out` are the sizes of the image, of a window and of the grid of windows.
struct Geometry {
    i32 batch, channels;
    Pair image;
    Pair size;
    Pair out;
    Pair stride;
    Pair padding;
    Pair dilation;
    // The number of elements that the kernel writes.
    u32 written;
};

// Removes the innermost axis, of length `size`, from a flat index, and returns the index along it.
DEVICE i32 pop_index(u32& flat, u32 size) {
    const u32 index = flat % size;
    flat /= size;
    return index;
}

KERNEL(THREADS) unfold(Geometry g, FloatArray image, FloatArray columns) {
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at >= g.written)
        return;
    u32 rest = at;
    const i32 out_x = pop_index(rest, g.out.x);
    const i32 out_y = pop_index(rest, g.out.y);
    const i32 n = pop_index(rest, g.batch);
    const i32 j = pop_index(rest, g.size.x);
    const i32 i = pop_index(rest, g.size.y);
    const i32 channel = rest;
    const i32 y = out_y * g.stride.y + i * g.dilation.y - g.padding.y;
    const i32 x = out_x * g.stride.x + j * g.dilation.x - g.padding.x;
    Pack<f32> value = {};
    if (y >= 0 && y < g.image.y && x >= 0 && x < g.image.x) {
        value = image.load(((u64(n) * g.channels + channel) * g.image.y + y) * g.image.x + x, 1);
    }
    columns.store(at, value, 1);
}

// Calls visit(channel, n, tap, window) for each window that covers the pixel `at`. `n` is the
// image's index in the batch, and `tap` is the pixel's index within the window. The taps come in
// increasing order.
template <class Visit> DEVICE void each_window(const Geometry& g, u32 at, Visit visit) {
    const i32 x = pop_index(at, g.image.x) + g.padding.x;
    const i32 y = pop_index(at, g.image.y) + g.padding.y;
    const i32 channel = pop_index(at, g.channels);
    // Without dilation, the taps that lie on a pixel are a stride apart, so the others are skipped.
    const Pair step = {g.dilation.y == 1 ? g.stride.y : 1, g.dilation.x == 1 ? g.stride.x : 1};
    for (i32 i = y % step.y; i < g.size.y && i * g.dilation.y <= y; i += step.y) {
        for (i32 j = x % step.x; j < g.size.x && j * g.dilation.x <= x; j += step.x) {
            const Pair corner = {y - i * g.dilation.y, x - j * g.dilation.x};
            const i32 out_y = corner.y / g.stride.y;
            const i32 out_x = corner.x / g.stride.x;
            const bool is_window = out_y * g.stride.y == corner.y && out_x * g.stride.x == corner.x;
            if (is_window && out_y < g.out.y && out_x < g.out.x)
                visit(u64(channel), u64(at), i * g.size.x + j, out_y * g.out.x + out_x);
        }
    }
}

KERNEL(THREADS) fold(Geometry g, FloatArray columns, FloatArray image) {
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

// `indices` receives the position of each maximum within its plane, as i32, for the backward pass.
KERNEL(THREADS) max_pool(Geometry g, FloatArray image, FloatArray indices, FloatArray out) {
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at >= g.written)
        return;
    u32 plane = at;
    const i32 left = pop_index(plane, g.out.x) * g.stride.x - g.padding.x;
    const i32 top = pop_index(plane, g.out.y) * g.stride.y - g.padding.y;
    Pack<f32> best = {};
    i32 best_index = -1;
    for (i32 y = max(top, 0); y < min(top + g.size.y, g.image.y); y++) {
        for (i32 x = max(left, 0); x < min(left + g.size.x, g.image.x); x++) {
            const f32 value = image.load((u64(plane) * g.image.y + y) * g.image.x + x, 1)[0];
            if (best_index < 0 || value > best[0] || (value != value && best[0] == best[0])) {
                best[0] = value;
                best_index = y * g.image.x + x;
            }
        }
    }
    out.store(at, best, 1);
    static_cast<i32*>(indices.data)[at] = best_index;
}

KERNEL(THREADS) max_pool_grad(Geometry g, FloatArray grad, FloatArray indices, FloatArray image) {
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at >= g.written)
        return;
    Pack<f32> sum = {};
    each_window(g, at, [&](u64 channel, u64 n, i32, i32 window) {
        const u64 from = (n * g.channels + channel) * g.out.y * g.out.x + window;
        if (static_cast<const i32*>(indices.data)[from] == at % (g.image.y * g.image.x))
            sum[0] += grad.load(from, 1)[0];
    });
    image.store(at, sum, 1);
}
