// The epilogue of the portable matmuls. It adds the bias to the accumulators, applies the
// `EpilogueKind`, rounds once and stores the result.
#pragma once

#include "gemm.cuh"

// Runs the epilogue on ROWS × COLUMNS accumulators that are staged in shared memory, in rows that
// are PITCH floats apart. A thread takes 16 bytes of the result in each of several rows, so that
// warps store whole cache lines.
template <class Out, int THREADS, int ROWS, int COLUMNS, int PITCH> struct Epilogue {
    // A thread takes N columns. The threads form a grid of DOWN rows and ACROSS columns.
    static constexpr int N = 16 / sizeof(Out);
    static constexpr int ACROSS = COLUMNS / N;
    static constexpr int DOWN = THREADS / ACROSS;
    using Stored = AlignedArray<Out, N>;
    using Float4 = AlignedArray<f32, 4>;

    Matrix<Out> out, other;
    const Float4* staged;
    f32 bias[N];

    template <class Problem> DEVICE Epilogue(const Problem& p, TileCoord coord, const f32* acc) {
        const int row = threadIdx.x / ACROSS;
        const int column = threadIdx.x % ACROSS * N;
        const auto own = [&](const Batch& all) {
            return all.matrix<Out>(coord.batch, p.m, p.n)
                .from(coord.row + row, coord.column + column);
        };
        out = own(p.out);
        other = own(p.other);
        staged = reinterpret_cast<const Float4*>(acc) + (row * PITCH + column) / 4;
#pragma unroll
        for (int i = 0; i < N; i++) {
            bias[i] = p.bias && i < out.columns ? p.bias_of(coord.batch)[coord.column + column + i]
                                                : 0.0f;
        }
    }

    // Returns this thread's accumulators in a row, with the bias added.
    DEVICE AlignedArray<f32, N> acc(int row) const {
        // With 16-bit results, a lane reads 32 bytes. Four of every eight lanes read their second
        // half first, so that each access of those eight touches every bank once.
        const int first = N == 8 && threadIdx.x & 4;
        const Float4* from = staged + row * (PITCH / 4);
        const Float4 a = from[first];
        const Float4 b = N == 8 ? from[first ^ 1] : a;
        AlignedArray<f32, N> acc;
#pragma unroll
        for (int i = 0; i < N; i++) {
            acc.at[i] = (i / 4 == first ? a.at[i % 4] : b.at[i % 4]) + bias[i];
        }
        return acc;
    }

    // Rounds function(i) for each of this thread's N columns, and stores those inside `to`.
    template <class Function> static DEVICE void write(Matrix<Out> to, int row, Function function) {
        Stored result;
#pragma unroll
        for (int i = 0; i < N; i++) {
            result.at[i] = narrow<Out>(function(i));
        }
        result.write(to.from(row, 0).data, row < to.rows ? to.columns : 0);
    }

    // Stores the accumulators plus `other`, or times `other`. Away from the edges, a thread issues
    // the loads of AHEAD rows of `other` before it uses the first.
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
                const AlignedArray<f32, N> x = acc(top + j * DOWN);
                write(out, top + j * DOWN, [&](int i) {
                    const f32 y = widen(others[j].at[i]);
                    return adds ? x.at[i] + y : x.at[i] * y;
                });
            }
        }
    }

    // Sums the columns of the result that the block has just stored, for the gradient of a bias.
    DEVICE void sum_columns(const Gemm& p, TileCoord coord) const {
        __syncthreads();
        const int top = threadIdx.x / ACROSS * SUMMED_ROWS;
        const int column = threadIdx.x % ACROSS * N;
        static_assert(ROWS <= DOWN * SUMMED_ROWS);
        const Matrix<Out> own =
            p.out.matrix<Out>(0, p.m, p.n).from(coord.row + top, coord.column + column);
        if (top >= ROWS || own.rows <= 0 || own.columns <= 0) {
            return;
        }
        Float4 totals[N / 4] = {};
#pragma unroll 4
        for (int row = 0; row < min(SUMMED_ROWS, own.rows); row++) {
            const Stored x = *reinterpret_cast<const Stored*>(own.from(row, 0).data);
#pragma unroll
            for (int i = 0; i < N; i++) {
                totals[i / 4].at[i % 4] += widen(x.at[i]);
            }
        }
        f32* to =
            p.column_sums + u64((coord.row + top) / SUMMED_ROWS) * p.n + coord.column + column;
#pragma unroll
        for (int i = 0; i < N / 4; i++) {
            store_wide(to + 4 * i, &totals[i]);
        }
    }

    template <class T, class Problem> DEVICE void run(const Problem& p, TileCoord coord) const {
        if (p.epilogue_kind() == EpilogueKind::ADD || p.epilogue_kind() == EpilogueKind::MULTIPLY) {
            with_other(p.epilogue_kind() == EpilogueKind::ADD);
            if (SAME<T, Out> && p.column_sums) {
                sum_columns(p, coord);
            }
            return;
        }
#pragma unroll 1
        for (int row = 0; row < ROWS; row += DOWN) {
            AlignedArray<f32, N> x = acc(row);
            // An activated result always has the operands' type, so the epilogue that writes FP32
            // from 16-bit operands is compiled without this branch.
            if (SAME<T, Out> && p.epilogue_kind() == EpilogueKind::ACTIVATE) {
                AlignedArray<f32, N> slopes;
                visit<Out>(p.activation, [&](auto activation) {
#pragma unroll
                    for (int i = 0; i < N; i++) {
                        const ValueAndSlope both = activation(x.at[i]);
                        x.at[i] = both.value;
                        slopes.at[i] = both.slope;
                    }
                });
                write(other, row, [&](int i) { return slopes.at[i]; });
            }
            Matrix<Out> to = out;
            to.data += p.rows_skipped(coord.row + threadIdx.x / ACROSS + row) * out.stride;
            write(to, row, [&](int i) { return x.at[i]; });
        }
    }
};

// Runs the epilogue for operands of type T. The result has the type T, or f32 if `p` asks for it.
template <class T, int THREADS, int ROWS, int COLUMNS, int PITCH, class Problem>
DEVICE void run_epilogue(const Problem& p, TileCoord coord, const f32* acc) {
    if (SAME<T, f32> || p.out_is_f32) {
        Epilogue<f32, THREADS, ROWS, COLUMNS, PITCH>(p, coord, acc).template run<T>(p, coord);
    } else {
        Epilogue<T, THREADS, ROWS, COLUMNS, PITCH>(p, coord, acc).template run<T>(p, coord);
    }
}
