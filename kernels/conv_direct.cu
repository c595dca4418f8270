// The convolution for groups that are too narrow for tensor cores, such as a depthwise one. It
// takes the arguments of conv.cuh, whose channels need no padding here.
//
// A thread computes one element of the result, or of one part of split-K, with fused multiply-adds
// in FP32. Adjacent threads take adjacent columns and then adjacent groups, so they touch adjacent
// channels of a pixel. The kernels use no shared memory.
#include "conv.cuh"

constexpr int THREADS = 256;

// `columns` and `groups` divide by p.n and by the number of groups. Each block lies in one part.
template <class T, bool TRANSPOSED>
DEVICE void convolve(const Convolution& p, Divisor columns, Divisor groups) {
    const Windows& windows = p.windows;
    const u32 part = blockIdx.y;
    u32 row = blockIdx.x * THREADS + threadIdx.x;
    const u32 column = columns.pop(row);
    const u32 group = groups.pop(row);
    if (row >= p.m) {
        return;
    }
    const T* images = static_cast<const T*>(p.a.data) + group * p.a.batch_stride;
    const T* b = static_cast<const T*>(p.b.data) + group * p.b.batch_stride +
                 column * (TRANSPOSED ? 1 : p.b.stride);
    Corner corner = windows.corner(row);
    Tap tap = windows.tap(row);
    const int first = part * p.part_depth;
    const int end = first + min(p.part_depth, p.k - first);
    f32 sum = 0;
#pragma unroll 4
    for (int k = first; k < end; k++) {
        if constexpr (TRANSPOSED) {
            corner = windows.corner(k);
        } else {
            tap = windows.tap(k);
        }
        const T* from = images + windows.pixel(corner, tap) * p.a.stride + tap.channel;
        const f32 x = windows.is_inside(corner, tap) ? widen(*from) : 0.0f;
        sum = fmaf(x, widen(b[k * (TRANSPOSED ? p.b.stride : 1)]), sum);
    }
    sum += p.bias ? p.bias_of(group)[column] : 0.0f;
    const u64 at = (u64(part) * p.m + row + p.rows_skipped(row)) * p.out.stride +
                   group * p.out.batch_stride + column;
    if (p.out_is_f32) {
        static_cast<f32*>(p.out.data)[at] = sum;
    } else {
        static_cast<T*>(p.out.data)[at] = narrow<T>(sum);
    }
}

#define DIRECT_KERNEL(TYPE, ORDERS, TRANSPOSED)                                                    \
    KERNEL(THREADS)                                                                                \
    conv_direct_##TYPE##_##ORDERS(const Convolution p, Divisor columns, Divisor groups) {          \
        convolve<TYPE, TRANSPOSED>(p, columns, groups);                                            \
    }

DIRECT_KERNEL(f32, rc, false)
DIRECT_KERNEL(f32, cr, true)
DIRECT_KERNEL(f16, rc, false)
DIRECT_KERNEL(f16, cr, true)
DIRECT_KERNEL(bf16, rc, false)
DIRECT_KERNEL(bf16, cr, true)
