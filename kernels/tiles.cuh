// Types for a matrix at each level of the memory hierarchy. `Matrix` is in global memory, and
// `SharedTile` is in shared memory. In a warp's registers, `WarpOperand` holds an input of the
// tensor cores, and `Accumulator` holds their accumulators, which are the running FP32 sums of a
// product.
#pragma once

#include "ptx.cuh"

// The block's dynamic shared memory. Hopper's swizzled tiles need this alignment.
extern __shared__ __align__(1024) u8 shared_memory[];

// N adjacent elements of a row, aligned so that one instruction can move them.
template <class T, int N> struct alignas(N * sizeof(T)) AlignedArray {
    T at[N];

    // Returns whether the `count` elements at `p` can move with one instruction.
    static DEVICE bool is_vectorizable(const T* p, int count) {
        return count >= N && u64(p) % sizeof(AlignedArray) == 0;
    }

    // Writes the first `count` elements.
    DEVICE void write(T* to, int count) const {
        static_assert(sizeof(AlignedArray) == 16);
        if (is_vectorizable(to, count)) {
            return store_wide(to, at);
        }
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (i < count) {
                to[i] = at[i];
            }
        }
    }
};

// A row-major matrix in global memory.
template <class T> struct Matrix {
    T* data;
    u64 stride;
    i32 rows, columns;

    // Returns the submatrix whose top left corner is at (row, column). If that corner is past an
    // edge, a size of the result is zero or negative.
    DEVICE Matrix from(int row, int column) const {
        return {data + u32(row) * stride + u32(column), stride, rows - row, columns - column};
    }
};

// A swizzled row-major tile in shared memory, made of 16-byte chunks.
//
// The 32 banks of shared memory span 128 bytes, so in a plain layout the eight rows that `ldmatrix`
// reads together would conflict. Swizzling XORs the index of each chunk in its row with row % 8.
// Eight chunks are then free of bank conflicts, both down a column and along a row. With a SPREAD
// of 2, the pattern that is free of conflicts is a pair of chunks in each of four rows.
template <class T, int ROWS, int COLUMNS, int SPREAD = 1> struct SharedTile {
    static constexpr int ROW_BYTES = COLUMNS * sizeof(T);
    static constexpr int BYTES = ROWS * ROW_BYTES;
    static constexpr int CHUNK = 16 / sizeof(T);
    static constexpr int ROW_CHUNKS = COLUMNS / CHUNK;
    static_assert(ROW_BYTES == 64 || ROW_BYTES % 128 == 0);

    u8* base;

    // Returns the offset in bytes of an element.
    static DEVICE u32 offset(u32 row, u32 column) {
        // Rows of 64 bytes already alternate between the two halves of the banks.
        const u32 swizzle = ROW_BYTES == 64 ? row / 2 % 4 : row * SPREAD % 8;
        return row * ROW_BYTES + (column * u32(sizeof(T)) ^ swizzle * 16);
    }

    // Returns offset(row + lane_row, column + lane_column), provided that `row` is a multiple of 8
    // and the two columns have no set bit in common. In this form, unrolled accesses share a few
    // address registers, and differ only in the constant offset that an instruction adds for free.
    static DEVICE u32 offset(u32 row, u32 column, u32 lane_row, u32 lane_column) {
        const u32 bytes = column * sizeof(T);
        return (offset(lane_row, lane_column) ^ bytes % 128) + row * ROW_BYTES + bytes / 128 * 128;
    }

    // These locate the first chunk that this thread copies. Adjacent threads take adjacent chunks,
    // so that global accesses coalesce.
    static DEVICE int own_row() { return threadIdx.x / ROW_CHUNKS; }
    static DEVICE int own_column() { return threadIdx.x % ROW_CHUNKS * CHUNK; }

    template <int N> DEVICE AlignedArray<T, N>& array_at(u32 offset) const {
        return *reinterpret_cast<AlignedArray<T, N>*>(base + offset);
    }

    // Starts an asynchronous copy of the top left corner of `source`, whose rows must be 16-byte
    // aligned. Elements past the edges of `source` are not read, and become zero.
    template <int THREADS> DEVICE void load(const Matrix<const T>& source) const {
        // A size that is not a constant costs several instructions for each copy, so only partial
        // tiles take the path that checks bounds.
        if (source.rows < ROWS || source.columns < COLUMNS) {
            return load_rolled<THREADS>(source);
        }
        constexpr int PASS_ROWS = THREADS / ROW_CHUNKS;
        static_assert(THREADS % ROW_CHUNKS == 0 && ROWS % PASS_ROWS == 0);
        const T* from = source.from(own_row(), own_column()).data;
#pragma unroll
        for (int down = 0; down < ROWS; down += PASS_ROWS, from += PASS_ROWS * source.stride) {
            const u32 to = offset(own_row() + down % 8, own_column()) + down / 8 * 8 * ROW_BYTES;
            cp_async<16>(shared_address(base) + to, from);
        }
    }

    // Starts the same copy as `load`, in a loop that checks bounds and is not unrolled. It runs
    // more instructions than `load`, but needs fewer registers.
    template <int THREADS> DEVICE void load_rolled(const Matrix<const T>& source) const {
        constexpr int PASS_ROWS = THREADS / ROW_CHUNKS;
        const u32 bytes = min(max(source.columns - own_column(), 0), CHUNK) * sizeof(T);
        const T* from = source.from(own_row(), own_column()).data;
#pragma unroll 1
        for (int row = own_row(); row < ROWS; row += PASS_ROWS, from += PASS_ROWS * source.stride) {
            const u32 to = shared_address(base) + offset(row, own_column());
            cp_async<16>(to, from, row < source.rows ? bytes : 0);
        }
    }
};

// A shared tile for `Accumulator::write`. In FP32, half a warp writes two chunks in each of four
// rows, so that tile needs a SPREAD of 2.
template <class T, int ROWS, int COLUMNS>
using AccumulatorTile = SharedTile<T, ROWS, COLUMNS, sizeof(T) / 2>;

// Tensor cores compute a·bᵀ, so both operands have the shape [outer, depth]. `outer` is m for side
// A and n for side B, and `depth` is k, over which the sum runs.
enum class Side { A, B };

// A slice of an operand in a warp's registers, OUTER rows by 32 bytes of depth.
template <Side SIDE, int OUTER> struct WarpOperand {
    Fragment fragments[OUTER / 16];

    // Loads the slice that starts at (outer, depth). The tile holds the operand as [outer, depth],
    // or as [depth, outer] if TRANSPOSED.
    template <bool TRANSPOSED, class Tile>
    static DEVICE WarpOperand read(Tile tile, int outer, int depth) {
        // The quarters of A are ordered down and then across, and those of B across and then down,
        // because the machine instruction takes each operand from consecutive registers.
        const int lane = lane_index();
        const int first = lane & 8;
        const int second = lane / 16 * 8;
        const bool down_first = (SIDE == Side::A) != TRANSPOSED;
        const int row = lane % 8 + (down_first ? first : second);
        const int column = (down_first ? second : first) / 8 * Tile::CHUNK;
        WarpOperand operand;
#pragma unroll
        for (int i = 0; i < OUTER / 16; i++) {
            u32* quarters = operand.fragments[i].quarter;
            if constexpr (TRANSPOSED && Tile::CHUNK == 4) {
                // `ldmatrix` can transpose only 16-bit numbers, so TF32 uses plain loads.
#pragma unroll
                for (int q = 0; q < 4; q++) {
                    const int down = SIDE == Side::A ? q % 2 : q / 2;
                    const int along = q / 2 + q % 2 - down;
                    const u32 offset =
                        Tile::offset(depth, outer + 16 * i + 8 * down, lane % 4, lane / 4);
                    quarters[q] =
                        *reinterpret_cast<u32*>(tile.base + offset + 4 * along * Tile::ROW_BYTES);
                }
            } else {
                const u32 offset = TRANSPOSED ? Tile::offset(depth, outer + 16 * i, row, column)
                                              : Tile::offset(outer + 16 * i, depth, row, column);
                operand.fragments[i] = ldmatrix<TRANSPOSED>(shared_address(tile.base) + offset);
            }
        }
        return operand;
    }

    DEVICE void round_to_tf32() {
#pragma unroll
        for (int i = 0; i < OUTER / 4; i++) {
            u32& number = fragments[i / 4].quarter[i % 4];
            number = ::round_to_tf32(number);
        }
    }
};

// A ROWS × COLUMNS tile of FP32 accumulators in a warp's registers, in the layout of the tensor
// cores. A lane holds R × C elements, and its at[r][c] is the element at (row(r), column(c)). Four
// adjacent lanes therefore share each row.
template <int ROWS, int COLUMNS> struct Accumulator {
    static constexpr int R = ROWS / 8;
    static constexpr int C = COLUMNS / 4;

    f32 at[R][C] = {};

    static DEVICE int row(int r) { return 8 * r + lane_index() / 4; }
    static DEVICE int column(int c) { return c / 2 * 8 + c % 2 + lane_index() % 4 * 2; }

    // Calls visit(element, r, c) for each of the lane's elements.
    template <class Visit> DEVICE void each(Visit visit) {
#pragma unroll
        for (int r = 0; r < R; r++) {
#pragma unroll
            for (int c = 0; c < C; c++) {
                visit(at[r][c], r, c);
            }
        }
    }

    // Adds a·bᵀ, on tensor cores.
    template <class T>
    DEVICE void add(const WarpOperand<Side::A, ROWS>& a, const WarpOperand<Side::B, COLUMNS>& b) {
#pragma unroll
        for (int c = 0; c < C; c += 2) {
#pragma unroll
            for (int r = 0; r < R; r += 2) {
                const u32* half = b.fragments[c / 4].quarter + c % 4;
                mma<T>(&at[r][c], &at[r + 1][c], a.fragments[r / 2], half);
            }
        }
    }

    // Rounds 16 columns to T, and returns them as side A of another product. The layouts match, so
    // no number leaves its lane.
    template <class T> DEVICE WarpOperand<Side::A, ROWS> as_operand(int first_column) const {
        WarpOperand<Side::A, ROWS> operand;
#pragma unroll
        for (int r = 0; r < R; r++) {
            const f32* x = &at[r][first_column / 4];
            operand.fragments[r / 2].quarter[r % 2] = narrow_pair<T>(x[0], x[1]);
            operand.fragments[r / 2].quarter[r % 2 + 2] = narrow_pair<T>(x[2], x[3]);
        }
        return operand;
    }

    // Rounds the accumulators to T, and writes them to `tile`, starting at `first_row`.
    template <class T, int TILE_ROWS>
    DEVICE void write(AccumulatorTile<T, TILE_ROWS, COLUMNS> tile, int first_row) const {
#pragma unroll
        for (int r = 0; r < R; r++) {
#pragma unroll
            for (int c = 0; c < C; c += 2) {
                const u32 offset = tile.offset(first_row + 8 * r, 4 * c, row(0), column(0));
                tile.template array_at<2>(offset) = {narrow<T>(at[r][c]), narrow<T>(at[r][c + 1])};
            }
        }
    }
};
