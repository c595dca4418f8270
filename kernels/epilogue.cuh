// What a portable matmul does with its sums: the bias, then a residual, an activation or a slope,
// and one rounding.
#pragma once

#include "product.cuh"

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
        const int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * N;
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

    // Adds `other`, or multiplies by it. Where the thread's runs are whole, it asks for several
    // rows of `other` before it uses the first.
    DEVICE void with_other(bool adds) const {
        constexpr int AHEAD = 4;
        static_assert(ROWS % (AHEAD * DOWN) == 0);
#pragma unroll 1
        for (int top = 0; top < ROWS; top += AHEAD * DOWN) {
            Stored others[AHEAD];
            if (other.columns >= N && top + (AHEAD - 1) * DOWN < other.rows) {
#pragma unroll
                for (int j = 0; j < AHEAD; j++) {
                    reinterpret_cast<uint4&>(others[j]) =
                        *reinterpret_cast<const uint4*>(other.from(top + j * DOWN, 0).data);
                }
            } else {
#pragma unroll
                for (int j = 0; j < AHEAD; j++) {
                    const int row = top + j * DOWN;
#pragma unroll
                    for (int i = 0; i < N; i++) {
                        const bool inside = row < other.rows && i < other.columns;
                        others[j].at[i] = inside ? other.from(row, i).data[0] : Out(0.0f);
                    }
                }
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

    // Sums the columns of the result that the block has just stored, for the gradient of a bias.
    DEVICE void sum_columns(const Product& p, Place place) const {
        __syncthreads();
        const int top = threadIdx.x / ACROSS * SUMMED_ROWS, column = threadIdx.x % ACROSS * N;
        static_assert(ROWS <= DOWN * SUMMED_ROWS);
        const Matrix<Out> own =
            p.out.matrix<Out>(0, p.m, p.n).from(place.row + top, place.column + column);
        if (top >= ROWS || own.rows <= 0 || own.columns <= 0) {
            return;
        }
        Four totals[N / 4] = {};
#pragma unroll 4
        for (int row = 0; row < min(SUMMED_ROWS, own.rows); row++) {
            const Stored x = *reinterpret_cast<const Stored*>(own.from(row, 0).data);
#pragma unroll
            for (int i = 0; i < N; i++) {
                totals[i / 4].at[i % 4] += widen(x.at[i]);
            }
        }
        f32* to =
            p.column_sums + u64((place.row + top) / SUMMED_ROWS) * p.n + place.column + column;
#pragma unroll
        for (int i = 0; i < N / 4; i++) {
            store_wide(to + 4 * i, &totals[i]);
        }
    }

    template <class T> DEVICE void run(const Product& p, Place place) const {
        if (p.then == Then::ADD || p.then == Then::TIMES) {
            with_other(p.then == Then::ADD);
            if (SAME<T, Out> && p.column_sums) {
                sum_columns(p, place);
            }
            return;
        }
#pragma unroll 1
        for (int row = 0; row < ROWS; row += DOWN) {
            Run<f32, N> x = sums(row);
            // A result that is activated has the factors' type, so the other needs no such code.
            if (SAME<T, Out> && p.then == Then::ACTIVATE) {
                Run<f32, N> slopes;
                visit<Out>(p.activation, [&](auto activation) {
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
        Epilogue<f32, THREADS, ROWS, COLUMNS, PITCH>(p, place, sums).template run<T>(p, place);
    } else {
        Epilogue<T, THREADS, ROWS, COLUMNS, PITCH>(p, place, sums).template run<T>(p, place);
    }
}
