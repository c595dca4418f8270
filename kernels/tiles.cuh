// A matrix at each level of the memory hierarchy: global (Matrix), shared (SharedTile), and a
// warp's registers (Strip for 16-bit operands, Sums for FP32 results).
#pragma once

#include "ptx.cuh"

extern __shared__ __align__(1024) u8 shared_memory[];

DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE int warp_index() { return threadIdx.x / WARP; }

// N neighbours in a row, which move with one instruction where their address allows it.
template <class T, int N> struct alignas(N * sizeof(T)) Run {
    T at[N];

    // Whether `count` elements at `place` can move as one.
    static DEVICE bool fits(const T* place, int count) {
        return count >= N && u64(place) % sizeof(Run) == 0;
    }

    // Reads the first `count` elements. The rest are 0.
    DEVICE void read(const T* from, int count) {
        if (fits(from, count)) {
            *this = *reinterpret_cast<const Run*>(from);
            return;
        }
#pragma unroll
        for (int i = 0; i < N; i++) {
            at[i] = i < count ? from[i] : T(0.0f);
        }
    }

    // Writes the first `count` elements.
    DEVICE void write(T* to, int count) const {
        static_assert(sizeof(Run) == 16);
        if (fits(to, count)) {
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

    // What lies from here down and to the right. Past an edge, a size is zero or negative.
    DEVICE Matrix from(int row, int column) const {
        return {data + u32(row) * stride + u32(column), stride, rows - row, columns - column};
    }
};

// A row-major tile in shared memory, made of 16-byte chunks.
//
// The 32 banks span 128 bytes, so in a plain layout the eight rows that ldmatrix reads together
// would share their banks. Here each chunk's place in its row is XORed with the row's place among
// eight, so that eight chunks are free of conflicts both down a column and along a row. With a
// SPREAD of 2, pairs of chunks down four rows are free of them.
template <class T, int ROWS, int COLUMNS, int SPREAD = 1> struct SharedTile {
    static constexpr int ROW_BYTES = COLUMNS * sizeof(T), BYTES = ROWS * ROW_BYTES;
    static constexpr int CHUNK = 16 / sizeof(T), ROW_CHUNKS = COLUMNS / CHUNK;
    static_assert(ROW_BYTES == 64 || ROW_BYTES % 128 == 0);

    u8* base;

    static DEVICE u32 offset(u32 row, u32 column) {
        // Rows of 64 bytes already alternate between the two halves of the banks.
        const u32 swizzle = ROW_BYTES == 64 ? row / 2 % 4 : row * SPREAD % 8;
        return row * ROW_BYTES + (column * u32(sizeof(T)) ^ swizzle * 16);
    }

    // offset(row + lane_row, column + lane_column), for a row that is a multiple of 8 and columns
    // with no set bit in common. In this form unrolled accesses share a few registers, and differ
    // in the constant that an instruction adds for free.
    static DEVICE u32 offset(u32 row, u32 column, u32 lane_row, u32 lane_column) {
        const u32 bytes = column * sizeof(T);
        return (offset(lane_row, lane_column) ^ bytes % 128) + row * ROW_BYTES + bytes / 128 * 128;
    }

    // The first chunk that a thread copies. Neighbours take neighbours, so that accesses coalesce.
    static DEVICE int own_row() { return threadIdx.x / ROW_CHUNKS; }
    static DEVICE int own_column() { return threadIdx.x % ROW_CHUNKS * CHUNK; }

    template <int N> DEVICE Run<T, N>& run(u32 offset) const {
        return *reinterpret_cast<Run<T, N>*>(base + offset);
    }

    // Starts a copy of the top left corner of `source`, whose rows are 16-byte aligned. What lies
    // past its edges is not read, and becomes zero.
    template <int THREADS> DEVICE void load(const Matrix<const T>& source) const {
        // A size that is not a constant costs several instructions a copy, so whole tiles go apart.
        if (source.rows < ROWS || source.columns < COLUMNS) {
            return load_rolled<THREADS>(source);
        }
        constexpr int PASS_ROWS = THREADS / ROW_CHUNKS;
        static_assert(THREADS % ROW_CHUNKS == 0 && ROWS % PASS_ROWS == 0);
        const T* from = source.from(own_row(), own_column()).data;
#pragma unroll
        for (int down = 0; down < ROWS; down += PASS_ROWS, from += PASS_ROWS * source.stride) {
            const u32 to = offset(own_row() + down % 8, own_column()) + down / 8 * 8 * ROW_BYTES;
            copy_async<16>(shared_address(base) + to, from);
        }
    }

    // The same in more instructions and fewer registers.
    template <int THREADS> DEVICE void load_rolled(const Matrix<const T>& source) const {
        constexpr int PASS_ROWS = THREADS / ROW_CHUNKS;
        const u32 bytes = min(max(source.columns - own_column(), 0), CHUNK) * sizeof(T);
        const T* from = source.from(own_row(), own_column()).data;
#pragma unroll 1
        for (int row = own_row(); row < ROWS; row += PASS_ROWS, from += PASS_ROWS * source.stride) {
            const u32 to = shared_address(base) + offset(row, own_column());
            copy_async<16>(to, from, row < source.rows ? bytes : 0);
        }
    }

    // Copies to the top left corner of `target` as much as it has room for, at any alignment.
    template <int THREADS> DEVICE void store(const Matrix<T>& target) const {
        const int column = own_column(), rows = min(target.rows, ROWS);
#pragma unroll 1
        for (int row = own_row(); row < rows; row += THREADS / ROW_CHUNKS) {
            const Run<T, CHUNK> chunk = run<CHUNK>(offset(row, column));
            chunk.write(target.from(row, column).data, target.columns - column);
        }
    }
};

// A tile that `Sums` write: in f32, half a warp covers two chunks in each of four rows.
template <class T, int ROWS, int COLUMNS>
using SumTile = SharedTile<T, ROWS, COLUMNS, sizeof(T) / 2>;

// A product is a·bᵀ, so both operands have the shape [outer, depth], and the sum runs over depth.
enum class Side { A, B };

// OUTER rows of 32 bytes of an operand, in a warp's registers.
template <Side SIDE, int OUTER> struct Strip {
    Fragment fragments[OUTER / 16];

    // Reads from (outer, depth) on, in a tile that holds the operand or else its transpose.
    template <bool TRANSPOSED, class Tile>
    static DEVICE Strip read(Tile tile, int outer, int depth) {
        // The quarters of A go down first and those of B across, since the machine instruction
        // takes each operand from consecutive registers.
        const int lane = lane_index(), first = lane & 8, second = lane / 16 * 8;
        const bool down_first = (SIDE == Side::A) != TRANSPOSED;
        const int row = lane % 8 + (down_first ? first : second);
        const int column = (down_first ? second : first) / 8 * Tile::CHUNK;
        Strip strip;
#pragma unroll
        for (int i = 0; i < OUTER / 16; i++) {
            u32* quarters = strip.fragments[i].quarter;
            if constexpr (TRANSPOSED && Tile::CHUNK == 4) {
                // ldmatrix transposes 16-bit numbers only.
#pragma unroll
                for (int q = 0; q < 4; q++) {
                    const int down = SIDE == Side::A ? q % 2 : q / 2, along = q / 2 + q % 2 - down;
                    const u32 offset =
                        Tile::offset(depth, outer + 16 * i + 8 * down, lane % 4, lane / 4);
                    quarters[q] =
                        *reinterpret_cast<u32*>(tile.base + offset + 4 * along * Tile::ROW_BYTES);
                }
            } else {
                const u32 offset = TRANSPOSED ? Tile::offset(depth, outer + 16 * i, row, column)
                                              : Tile::offset(outer + 16 * i, depth, row, column);
                strip.fragments[i] = load_fragment<TRANSPOSED>(shared_address(tile.base) + offset);
            }
        }
        return strip;
    }

    DEVICE void round_to_tf32() {
#pragma unroll
        for (int i = 0; i < OUTER / 4; i++) {
            u32& number = fragments[i / 4].quarter[i % 4];
            number = ::round_to_tf32(number);
        }
    }
};

// FP32 sums in a warp's registers, laid out as tensor cores leave them: a lane holds R × C
// elements, of which at[r][c] lies in row(r) and column(c). So four adjacent lanes share a row.
template <int ROWS, int COLUMNS> struct Sums {
    static constexpr int R = ROWS / 8, C = COLUMNS / 4;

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
    DEVICE void add(const Strip<Side::A, ROWS>& a, const Strip<Side::B, COLUMNS>& b) {
#pragma unroll
        for (int c = 0; c < C; c += 2) {
#pragma unroll
            for (int r = 0; r < R; r += 2) {
                const u32* half = b.fragments[c / 4].quarter + c % 4;
                mma<T>(&at[r][c], &at[r + 1][c], a.fragments[r / 2], half);
            }
        }
    }

    // Rounds 16 columns to T, as the A of another product. Each number stays in its lane.
    template <class T> DEVICE Strip<Side::A, ROWS> strip(int first_column) const {
        Strip<Side::A, ROWS> strip;
#pragma unroll
        for (int r = 0; r < R; r++) {
            const f32* x = &at[r][first_column / 4];
            strip.fragments[r / 2].quarter[r % 2] = narrow_pair<T>(x[0], x[1]);
            strip.fragments[r / 2].quarter[r % 2 + 2] = narrow_pair<T>(x[2], x[3]);
        }
        return strip;
    }

    // Rounds to T, and writes to the rows of `tile` from `first_row` on.
    template <class T, int TILE_ROWS>
    DEVICE void write(SumTile<T, TILE_ROWS, COLUMNS> tile, int first_row) const {
#pragma unroll
        for (int r = 0; r < R; r++) {
#pragma unroll
            for (int c = 0; c < C; c += 2) {
                const u32 offset = tile.offset(first_row + 8 * r, 4 * c, row(0), column(0));
                tile.template run<2>(offset) = {narrow<T>(at[r][c]), narrow<T>(at[r][c + 1])};
            }
        }
    }
};
