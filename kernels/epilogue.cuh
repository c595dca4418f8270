// The arguments of a matmul, the order of its tiles, and what it does with its sums: the bias, then
// a residual or an activation, and one rounding.
#pragma once

#include "activation.cuh"
#include "tiles.cuh"

// These mirror src/ops/matmul/cuda.rs. Strides count elements.
struct Batch {
    void* data;
    u64 stride, batch_stride;

    template <class T> DEVICE Matrix<T> matrix(u32 index, int rows, int columns) const {
        return {static_cast<T*>(data) + index * batch_stride, stride, rows, columns};
    }
};

enum class Then : u32 { STORE, ADD, ACTIVATE, TIMES };

struct Product {
    Batch a, b, out;
    Batch other;     // What `then` reads or writes. It has the shape and the type of `out`.
    const f32* bias; // May be null.
    i32 m, n, k;
    u32 out_is_f32;
    Then then;
    Activation activation;
};

// Where a tile lies in the result.
struct Place {
    u32 batch;
    i32 row, column;

    // Consecutive tiles go down a band of BAND before they move right. So those that are computed
    // at one time cover a near square, and find most of their operands in L2.
    template <int HEIGHT, int WIDTH> static DEVICE Place of(u32 index, const Product& p) {
        constexpr u32 BAND = 8 * WIDTH / HEIGHT;
        const u32 down = (u32(p.m) + HEIGHT - 1) / HEIGHT, across = (u32(p.n) + WIDTH - 1) / WIDTH;
        const u32 batch = index / (down * across), tile = index % (down * across);
        const u32 top = tile / (BAND * across) * BAND, in_band = tile % (BAND * across);
        const u32 height = min(BAND, down - top);
        return {batch, i32((top + in_band % height) * HEIGHT), i32(in_band / height * WIDTH)};
    }
};

// Defines NAME_rr, NAME_rc, NAME_cr and NAME_cc, for row- or column-major `a` and `b`. DEFINE is
// told whether each, seen as [outer, depth], is transposed in memory.
#define IN_EACH_ORDER(DEFINE, NAME, ...)                                                           \
    DEFINE(NAME##_rr, false, true, __VA_ARGS__)                                                    \
    DEFINE(NAME##_rc, false, false, __VA_ARGS__)                                                   \
    DEFINE(NAME##_cr, true, true, __VA_ARGS__)                                                     \
    DEFINE(NAME##_cc, true, false, __VA_ARGS__)

// Finishes ROWS × COLUMNS sums that lie in shared memory, in rows PITCH apart. A thread takes 16
// bytes of the result in each of several rows, so that warps store whole lines.
template <class Out, int THREADS, int ROWS, int COLUMNS, int PITCH> struct Epilogue {
    static constexpr int N = 16 / sizeof(Out), ACROSS = COLUMNS / N, DOWN = THREADS / ACROSS;
    using Stored = Run<Out, N>;
    using Four = Run<f32, 4>;

    Matrix<Out> out, other;
    const Four* staged;
    f32 bias[N];

    DEVICE Epilogue(const Product& p, Place place, const f32* sums) {
        const int row = threadIdx.x % THREADS / ACROSS, column = threadIdx.x % ACROSS * N;
        out = p.out.matrix<Out>(place.batch, p.m, p.n).from(place.row + row, place.column + column);
        other =
            p.other.matrix<Out>(place.batch, p.m, p.n).from(place.row + row, place.column + column);
        staged = reinterpret_cast<const Four*>(sums) + (row * PITCH + column) / 4;
#pragma unroll
        for (int i = 0; i < N; i++) {
            bias[i] = p.bias && i < out.columns ? p.bias[place.column + column + i] : 0.0f;
        }
    }

    DEVICE Run<f32, N> sums(int row) const {
        // Of eight lanes with 32 bytes each, four read their second half first: all banks, once.
        const int first = N == 8 && threadIdx.x & 4;
        const Four* from = staged + row * (PITCH / 4);
        const Four a = from[first], b = N == 8 ? from[first ^ 1] : a;
        Run<f32, N> sums;
#pragma unroll
        for (int i = 0; i < N; i++) {
            sums.at[i] = (i / 4 == first ? a.at[i % 4] : b.at[i % 4]) + bias[i];
        }
        return sums;
    }

    template <class Function> static DEVICE void write(Matrix<Out> to, int row, Function function) {
        Stored result;
#pragma unroll
        for (int i = 0; i < N; i++) {
            result.at[i] = narrow<Out>(function(i));
        }
        result.write(to.from(row, 0).data, row < to.rows ? to.columns : 0);
    }

    // Adds `other`, or multiplies by it. Several of its rows are asked for together.
    DEVICE void with_other(bool adds) const {
        constexpr int AHEAD = 4;
        static_assert(ROWS % (AHEAD * DOWN) == 0);
#pragma unroll 1
        for (int top = 0; top < ROWS; top += AHEAD * DOWN) {
            Stored others[AHEAD];
#pragma unroll
            for (int j = 0; j < AHEAD; j++) {
                const int row = top + j * DOWN;
                others[j].read(other.from(row, 0).data, row < other.rows ? other.columns : 0);
            }
#pragma unroll
            for (int j = 0; j < AHEAD; j++) {
                const Run<f32, N> x = sums(top + j * DOWN);
                write(out, top + j * DOWN, [&](int i) {
                    const f32 y = widen(others[j].at[i]);
                    return adds ? x.at[i] + y : x.at[i] * y;
                });
            }
        }
    }

    template <class T> DEVICE void run(const Product& p) const {
        if (p.then == Then::ADD || p.then == Then::TIMES) {
            return with_other(p.then == Then::ADD);
        }
#pragma unroll 1
        for (int row = 0; row < ROWS; row += DOWN) {
            Run<f32, N> x = sums(row);
            // A result that is activated has the factors' type, so the other needs no such code.
            if (SAME<T, Out> && p.then == Then::ACTIVATE) {
                Run<f32, N> slopes;
                visit(p.activation, [&](auto activation) {
#pragma unroll
                    for (int i = 0; i < N; i++) {
                        const Gate both = activation(x.at[i]);
                        x.at[i] = both.value, slopes.at[i] = both.slope;
                    }
                });
                write(other, row, [&](int i) { return slopes.at[i]; });
            }
            write(out, row, [&](int i) { return x.at[i]; });
        }
    }
};

// Runs the epilogue for factors of T, and a result of T or f32.
template <class T, int THREADS, int ROWS, int COLUMNS, int PITCH>
DEVICE void finish(const Product& p, Place place, const f32* sums) {
    if (SAME<T, f32> || p.out_is_f32) {
        Epilogue<f32, THREADS, ROWS, COLUMNS, PITCH>(p, place, sums).template run<T>(p);
    } else {
        Epilogue<T, THREADS, ROWS, COLUMNS, PITCH>(p, place, sums).template run<T>(p);
    }
}
