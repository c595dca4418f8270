// Quantizes one tile of 128 × 128 values to FP8, in both orders. Each value is read once.
//
// FP8 tensor cores need the summed axis contiguous, and a tensor enters one product by its rows and
// another by its columns. So the codes are written as [rows, columns], with groups along the rows,
// and as [columns, rows], with groups along the columns. Either order may be left out.
//
// Each of 256 threads holds 8 × 8 values, so it can write 8 bytes at a time in either order, and
// nothing is transposed in shared memory. A warp covers 32 rows by 64 columns, and writes whole
// sectors. A line is a row or a column of the tile. Shared memory holds a word for each of the 256
// lines, which is first its amax and then its multiplier, and one word for the tile's amax.
#pragma once

#include "fp8.cuh"
#include "scaling.cuh"

constexpr int QUANTIZER_THREADS = 2 * FP8_BLOCK;
constexpr int QUANTIZER_WORDS = QUANTIZER_THREADS + 1;

// One order of a tensor's codes. Its rows are padded to 16 bytes.
struct Codes {
    u8* data; // This is null if the order is not wanted.
    u64 stride;
    Scales scales;
};

// It mirrors `QuantizerArguments` in src/ops/matmul/fp8/.
struct Quantizer {
    Codes orders[2];
    // The amax of a tensor or of a row is not known within one tile. So one pass collects its bits
    // in `measured`, and the next takes them as `given`. Either may be null, and delayed scaling
    // uses both at once. For rows they hold the rows' amaxes, padded to 128, and then the columns'.
    const u32* given;
    u32* measured;
    enum Group : u32 { TENSOR, ROW, BLOCK, TILE } group;
    u32 is_e5m2;
    ScaleParams params;

    DEVICE bool writes_codes() const { return orders[0].data || orders[1].data; }
    DEVICE bool has_work() const { return writes_codes() || measured; }
};

// Scales four numbers, and rounds them to FP8. `cvt` clamps an infinity, so one that was not made
// by the scaling becomes a NaN first.
template <bool E5M2> DEVICE u32 encode(Pack<f32> x, f32 multiplier) {
    EACH(i) x[i] = fmaf(x[i], 0.0f, __fmul_rn(x[i], multiplier));
    unsigned short pairs[2];
    EACH_OF(i, 2) {
#define CONVERT(TYPE)                                                                              \
    asm("cvt.rn.satfinite." TYPE "x2.f32 %0, %1, %2;"                                              \
        : "=h"(pairs[i])                                                                           \
        : "f"(x[2 * i + 1]), "f"(x[2 * i]))
        if constexpr (E5M2) {
            CONVERT("e5m2");
        } else {
            CONVERT("e4m3");
        }
#undef CONVERT
    }
    return pairs[0] | u32(pairs[1]) << 16;
}

// Takes the maxima of N values over the lanes whose indices differ in the bit `distance`. A lane
// is left with half of them, in the first N / 2 places: the upper half if it has that bit.
template <int N> DEVICE void halve_maxima(u32 (&values)[8], int lane, int distance) {
    const bool is_upper = lane & distance;
    EACH_OF(i, N / 2) {
        const u32 kept = is_upper ? values[i + N / 2] : values[i];
        const u32 sent = is_upper ? values[i] : values[i + N / 2];
        values[i] = max(kept, __shfl_xor_sync(ALL_LANES, sent, distance));
    }
}

// The work of one thread on the tile whose corner is at (top, left).
struct QuantizedTile {
    const Quantizer& q;
    const int rows, columns, top, left;
    u32* const shared;
    const u32 thread;
    const int lane = thread % WARP;
    // The corner of this thread's values in the tile.
    const int row = thread / 64 * 32 + lane / 8 * 8;
    const int column = thread / WARP % 2 * 64 + lane % 8 * 8;
    f32 x[8][8];

    // A barrier of the quantizer's threads, which may be only a part of the block.
    static DEVICE void sync() {
        asm volatile("bar.sync 1, %0;" ::"n"(QUANTIZER_THREADS) : "memory");
    }

    template <class T> DEVICE void load(const Matrix<const T>& whole) {
        const Matrix<const T> own = whole.from(top + row, left + column);
        if (own.rows >= 8 && own.columns >= 8) {
            Pack<T, 8> stored[8];
            EACH_OF(r, 8) stored[r] = *reinterpret_cast<const Pack<T, 8>*>(own.from(r, 0).data);
            EACH_OF(r, 8) EACH_OF(c, 8) x[r][c] = widen(stored[r][c]);
        } else {
            EACH_OF(r, 8) EACH_OF(c, 8) {
                x[r][c] = r < own.rows && c < own.columns ? widen(own.from(r, 0).data[c]) : 0.0f;
            }
        }
    }

    // Returns the word of a line. In every other run of 32 lines, the two halves of each 8 trade
    // places, so that eight lanes can read their multipliers without a bank conflict.
    DEVICE u32& word(u32 line) const { return shared[line ^ line / 32 % 2 * 4]; }

    DEVICE bool has_lines() const { return q.group == q.ROW || q.group == q.BLOCK; }

    // Leaves the amax of each line, or else that of the tile, in shared memory.
    DEVICE void measure() const {
        shared[thread] = 0;
        if (thread == 0) {
            shared[QUANTIZER_THREADS] = 0;
        }
        sync();
        u32 of_rows[8] = {};
        EACH_OF(r, 8) EACH_OF(c, 8) of_rows[r] = max(of_rows[r], magnitude_bits(x[r][c]));
        if (has_lines()) {
            u32 of_columns[8] = {};
            EACH_OF(r, 8) EACH_OF(c, 8) of_columns[c] = max(of_columns[c], magnitude_bits(x[r][c]));
            halve_maxima<8>(of_rows, lane, 4);
            halve_maxima<4>(of_rows, lane, 2);
            halve_maxima<2>(of_rows, lane, 1);
            atomicMax(&word(row + lane % 8), of_rows[0]);
            halve_maxima<8>(of_columns, lane, 16);
            halve_maxima<4>(of_columns, lane, 8);
            // Half of the lanes take their two columns in the other order, to use every bank.
            EACH_OF(i, 2) {
                const int own = i ^ lane / 4 % 2;
                atomicMax(&word(FP8_BLOCK + column + lane / 8 * 2 + own),
                          own ? of_columns[1] : of_columns[0]);
            }
        } else {
            EACH_OF(r, 8) of_rows[0] = max(of_rows[0], of_rows[r]);
            const u32 amax = __reduce_max_sync(ALL_LANES, of_rows[0]);
            if (lane == 0) {
                atomicMax(&shared[QUANTIZER_THREADS], amax);
            }
        }
        sync();
    }

    // Each thread takes one line. It passes on the line's amax, writes its scale, and leaves its
    // multiplier in shared memory.
    DEVICE void scale() const {
        const bool is_column = thread >= FP8_BLOCK;
        const u32 line = (is_column ? left : top) + thread % FP8_BLOCK;
        const u32 block = (is_column ? top : left) / FP8_BLOCK;
        const u32 padded_rows = (u32(rows) + FP8_BLOCK - 1) / FP8_BLOCK * FP8_BLOCK;
        const u32 place = q.group == q.ROW ? is_column * padded_rows + line : 0;
        const u32* own = has_lines() ? &word(thread) : &shared[QUANTIZER_THREADS];
        if (q.measured && (has_lines() || thread == 0)) {
            atomicMax(q.measured + place, *own);
        }
        if (!q.writes_codes()) {
            return;
        }
        const f32 amax = __uint_as_float(q.given ? q.given[place] : *own);
        const Factors factors = q.params.factors(amax, amax);
        word(thread) = __float_as_uint(factors.multiplier);
        const Codes& codes = q.orders[is_column];
        const Scales& scales = codes.scales;
        // Of the threads that share a scale, the first one writes it.
        const bool is_first = (scales.row_stride || line % FP8_BLOCK == 0) &&
                              (scales.tile_stride || line < FP8_BLOCK) &&
                              (scales.block_stride || block == 0);
        if (codes.data && is_first) {
            *scales.at(line, block) = factors.scale;
        }
        sync();
    }

    template <bool E5M2, bool BY_COLUMNS> DEVICE void write() const {
        const Codes& codes = q.orders[BY_COLUMNS];
        const Matrix<u8> own =
            BY_COLUMNS
                ? Matrix<u8>{codes.data, codes.stride, columns, rows}.from(left + column, top + row)
                : Matrix<u8>{codes.data, codes.stride, rows, columns}.from(top + row,
                                                                           left + column);
        if (!codes.data || own.columns <= 0) {
            return;
        }
        const u32 first = BY_COLUMNS ? FP8_BLOCK + column : row;
        const Pack<f32> multipliers[2] = {reinterpret_cast<Pack<f32>&>(word(first)),
                                          reinterpret_cast<Pack<f32>&>(word(first + 4))};
        EACH_OF(line, 8) {
            Pack<f32> halves[2];
            EACH_OF(i, 8) halves[i / 4][i % 4] = BY_COLUMNS ? x[i][line] : x[line][i];
            const f32 multiplier = multipliers[line / 4][line % 4];
            const uint2 bytes = {encode<E5M2>(halves[0], multiplier),
                                 encode<E5M2>(halves[1], multiplier)};
            if (line < own.rows) {
                *reinterpret_cast<uint2*>(own.from(line, 0).data) = bytes;
            }
        }
    }
};

// Does the work that `q` asks for on one tile of `x`, whose rows are aligned to 16 bytes. The
// block's first 256 threads call it. It starts with a barrier, so they may have just written the
// tile, or used the QUANTIZER_WORDS of `shared`.
template <class T>
DEVICE void quantize_tile(const Quantizer& q, const Matrix<const T>& x, int top, int left,
                          u32* shared) {
    // Reading the thread's index here keeps the compiler from hoisting addresses out of a matmul's
    // loop over tiles, where they would occupy registers.
    u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    QuantizedTile tile = {q, x.rows, x.columns, top, left, shared, thread};
    tile.sync();
    tile.load(x);
    if (q.measured || !q.given) {
        tile.measure();
    }
    tile.scale();
    if (q.is_e5m2) {
        tile.write<true, false>();
        tile.write<true, true>();
    } else {
        tile.write<false, false>();
        tile.write<false, true>();
    }
}
