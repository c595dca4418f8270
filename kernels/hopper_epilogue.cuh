// The epilogue of Hopper's matmul. It computes what epilogue.cuh does, to the bit.
//
// Each warp finishes its own 16 rows of a strip, so that it waits for no other warp. It works a
// chunk at a time: 16 rows of 128 bytes, in one of its swizzled buffers in shared memory. The copy
// engine brings in the first chunks of `other` during the tile's products. The warp replaces a
// chunk with the result, and the copy engine stores that while the warp goes on.
//
// The copy engine sees a matrix of f32 as one of 16-bit numbers with twice the columns.
#pragma once

#include "hopper_cluster.cuh"
#include "product.cuh"

// Mirrors `Maps` in src/ops/matmul/hopper.rs.
struct Maps {
    TensorMap a, b, out, other;
};

template <class T> DEVICE float2 widen_pair(u32 pair) {
    if constexpr (SAME<T, f16>) {
        return __half22float2(reinterpret_cast<const __half2&>(pair));
    } else {
        return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
    }
}

// The compiler would turn a plain `?:` on two elements into an index, and put their array in
// memory.
DEVICE f32 choose(bool first, f32 a, f32 b) {
    asm("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\nselp.f32 %0, %0, %1, p;\n}"
        : "+f"(a)
        : "f"(b), "r"(u32(first)));
    return a;
}

// Calls `use(index)` from one branch for each value in FIRST..END, in which it is a constant.
// Registers cannot be indexed at run time.
template <int FIRST, int END, class Use> DEVICE void branch_on(int index, Use use) {
    constexpr int MIDDLE = (FIRST + END) / 2;
    if constexpr (END == FIRST + 1) {
        use(FIRST);
    } else {
        index < MIDDLE ? branch_on<FIRST, MIDDLE>(index, use) : branch_on<MIDDLE, END>(index, use);
    }
}

// A warp has STRIPS parts of 16 × WIDTH sums, which lie 64 rows apart.
template <class T, int STRIPS, int WIDTH, int BUFFERS> struct HopperEpilogue {
    using Part = Sums<16, WIDTH>[STRIPS];
    using Chunk = SharedTile<f16, 16, 64>;
    // The sums are finished in pieces of 16 × 64, each of which makes one or two chunks.
    using Piece = Sums<16, 64>;
    static constexpr int ACROSS = WIDTH / 64, BYTES = BUFFERS * Chunk::BYTES;

    const Product& p;
    const Maps& maps;
    const bool uses_copy_engine; // If not, the lanes move the chunks themselves.
    u8* const buffers;
    const u32 barriers; // Each buffer has one, which tells when a chunk of `other` has landed.
    u32 parities = 0;   // Bit i is the parity that the barrier of buffer i will next complete.
    u32 next = 0;       // This buffer is the next to be written.
    u32 lane = lane_index();
    Place corner;
    float2 bias[ACROSS]; // Of each piece's 64 columns, a lane holds two.

    DEVICE Chunk chunk(u32 buffer) const { return {buffers + buffer * Chunk::BYTES}; }
    DEVICE u32 address(u32 buffer) const { return shared_address(chunk(buffer).base); }
    DEVICE Barrier landed(u32 buffer) const { return {barriers + 8 * buffer}; }

    // Returns the row and the 16-bit column of a chunk, where an element takes `scale` such
    // columns.
    DEVICE int2 place_of(int index, int scale) const {
        const int strip = STRIPS > 1 && index >= ACROSS * scale;
        return {corner.row + 64 * strip,
                corner.column * scale + (index - strip * ACROSS * scale) * 64};
    }

    // Without the copy engine, each lane moves four runs of 16 bytes. `move` gets a run's offset in
    // the chunk, its place in the matrix, and how many of its 16-bit numbers are inside.
    template <class Move> DEVICE void by_lanes(Batch batch, int2 at, int scale, Move move) const {
        const Batch halves = {batch.data, batch.stride * scale, batch.batch_stride * scale};
        const Matrix<f16> matrix = halves.matrix<f16>(corner.batch, p.m, p.n * scale);
#pragma unroll 1
        for (int row = lane / 8; row < 16; row += 4) {
            const int column = lane % 8 * 8;
            const Matrix<f16> rest = matrix.from(at.x + row, at.y + column);
            move(Chunk::offset(row, column), rest.data, rest.rows > 0 ? rest.columns : 0);
        }
    }

    // Starts to bring a chunk of `other` into its buffer, once the warp's stores have left it.
    DEVICE void fetch(int index, int scale) const {
        const u32 buffer = index % BUFFERS;
        const int2 at = place_of(index, scale);
        if (!uses_copy_engine) {
            __syncwarp();
            by_lanes(p.other, at, scale, [&](u32 offset, const f16* from, int count) {
                copy_async<16>(address(buffer) + offset, from, 2 * min(max(count, 0), 8));
            });
        } else if (lane == 0) {
            await_stores<0>();
            landed(buffer).arrive_expecting(Chunk::BYTES);
            load_box(maps.other, address(buffer), at.x, at.y, corner.batch, landed(buffer));
        }
    }

    // Returns the next buffer, once its chunk of `other` has landed or, if the epilogue READS none,
    // once it is free. The warp still holds UNSENT buffers that it took before.
    template <bool READS, int UNSENT = 0> DEVICE u32 take_buffer() {
        const u32 buffer = next;
        next = (next + 1) % BUFFERS;
        if (!uses_copy_engine) {
            commit_copies();
            asm volatile("cp.async.wait_group 0;" ::: "memory");
        } else if (READS) {
            landed(buffer).wait(parities >> buffer & 1);
            parities ^= 1 << buffer;
        } else if (lane == 0) {
            await_stores<BUFFERS - 1 - UNSENT>();
        }
        __syncwarp();
        return buffer;
    }

    // Stores a buffer that the warp has just written as a chunk of a matrix.
    DEVICE void send(const TensorMap& map, Batch batch, u32 buffer, int2 at, int scale) const {
        publish();
        __syncwarp();
        if (!uses_copy_engine) {
            by_lanes(batch, at, scale, [&](u32 offset, f16* to, int count) {
                const Run<f16, 8> run = chunk(buffer).template run<8>(offset);
                run.write(to, count);
            });
        } else if (lane == 0) {
            store_box(map, address(buffer), at.x, at.y, corner.batch);
        }
    }

    // Asks for all that the tile's epilogue reads. It runs before the tile's products.
    DEVICE void prepare(Place place) {
        corner = place;
        // With the lane read anew for each tile, addresses are not computed once and for all, and
        // so hold no registers during the products.
        asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
#pragma unroll
        for (int i = 0; i < ACROSS; i++) {
            const int column = corner.column + 64 * i + 2 * lane;
            bias[i].x = p.bias && column < p.n ? p.bias[column] : 0.0f;
            bias[i].y = p.bias && column + 1 < p.n ? p.bias[column + 1] : 0.0f;
        }
        if (p.then == Then::ADD || p.then == Then::TIMES) {
            const int scale = p.out_is_f32 ? 2 : 1;
            next = 0;
#pragma unroll 1
            for (int index = 0; index < min(BUFFERS, STRIPS * ACROSS * scale); index++) {
                fetch(index, scale);
            }
            __syncwarp();
        }
    }

    // Counting along the strips, returns the slice of COLUMNS sums of this `index`, with the bias.
    template <int COLUMNS> DEVICE Sums<16, COLUMNS> biased(const Part& sums, int index) const {
        constexpr int C = COLUMNS / 4, IN_STRIP = WIDTH / COLUMNS;
        const int first = index % IN_STRIP * COLUMNS;
        float2 own = bias[0];
#pragma unroll
        for (int i = 1; i < ACROSS; i++) {
            own = {choose(first / 64 == i, bias[i].x, own.x),
                   choose(first / 64 == i, bias[i].y, own.y)};
        }
        f32 terms[C];
#pragma unroll
        for (int c = 0; c < C; c++) {
            const int holder = first % 64 / 2 + lane % 4 + c / 2 * 4;
            terms[c] = __shfl_sync(ALL_LANES, c % 2 ? own.y : own.x, holder);
        }
        Sums<16, COLUMNS> x;
        branch_on<0, STRIPS * IN_STRIP>(index, [&](int i) {
            x.each([&](f32& to, int r, int c) {
                const f32 sum = sums[i / IN_STRIP].at[r][i % IN_STRIP * C + c];
                // As a plain addition, it would move behind the branches and leave copies in them.
                asm volatile("add.rn.f32 %0, %1, %2;" : "=f"(to) : "f"(sum), "f"(terms[c]));
            });
        });
        return x;
    }

    // Returns this lane's address for ldmatrix or stmatrix on the 16 columns from `column` on.
    DEVICE u32 fragment_address(u32 buffer, int column) const {
        return address(buffer) + Chunk::offset(0, column, lane % 16, lane / 16 * 8);
    }

    // Combines a piece with the 16-bit chunk of `other` in a buffer.
    template <Then THEN> DEVICE void combine(Piece& x, u32 buffer) const {
#pragma unroll
        for (int column = 0; column < 64; column += 16) {
            const Fragment other = load_fragment<false>(fragment_address(buffer, column));
#pragma unroll
            for (int q = 0; q < 4; q++) {
                const float2 y = widen_pair<T>(other.quarter[q]);
                f32* pair = &x.at[q % 2][column / 4 + q / 2 * 2];
                pair[0] = THEN == Then::ADD ? pair[0] + y.x : pair[0] * y.x;
                pair[1] = THEN == Then::ADD ? pair[1] + y.y : pair[1] * y.y;
            }
        }
        __syncwarp();
    }

    // Rounds sums to T, and writes them to a buffer from `first_column` on.
    template <int COLUMNS>
    DEVICE void write(const Sums<16, COLUMNS>& x, u32 buffer, int first_column = 0) const {
#pragma unroll
        for (int column = 0; column < COLUMNS; column += 16) {
            store_fragment(fragment_address(buffer, first_column + column),
                           x.template strip<T>(column).fragments[0]);
        }
    }

    // Stores the activation of a piece in `out`, and its slope in `other`.
    DEVICE void activate(const Part& sums, int piece) {
        const u32 values = take_buffer<false>(), slopes = take_buffer<false, 1>();
        // All of a piece at once would take too many registers.
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            Sums<16, 32> x = biased<32>(sums, 2 * piece + half), slope;
            visit<T>(p.activation, [&](auto activation) {
                x.each([&](f32& value, int r, int c) {
                    const Gate both = activation(value);
                    value = both.value;
                    slope.at[r][c] = both.slope;
                });
            });
            write(x, values, 32 * half);
            write(slope, slopes, 32 * half);
        }
        const int2 at = place_of(piece, 1);
        send(maps.out, p.out, values, at, 1);
        send(maps.other, p.other, slopes, at, 1);
    }

    // Writes one half of a piece in f32, or adds it to what the buffer holds.
    template <bool ADDS> DEVICE void write_f32(const Piece& x, int half, u32 buffer) const {
        // Odd rows take their pairs in another order, or four rows would meet in the same banks.
        const bool swaps = lane / 4 % 2;
#pragma unroll
        for (int r = 0; r < 2; r++) {
#pragma unroll
            for (int c = 0; c < 8; c += 2) {
                const f32* row = &x.at[r][8 * half];
                const u32 offset = Chunk::offset(8 * r, 8 * c, lane / 4, lane % 4 * 4);
                float2& to = reinterpret_cast<float2&>(chunk(buffer).base[offset ^ swaps * 64]);
                const float2 pair = {choose(swaps, row[c ^ 4], row[c]),
                                     choose(swaps, row[c ^ 5], row[c + 1])};
                const float2 earlier = ADDS ? to : pair;
                to = ADDS ? make_float2(pair.x + earlier.x, pair.y + earlier.y) : pair;
            }
        }
    }

    // Each lane sums two columns of a finished 16-bit chunk, for the gradient of a bias.
    DEVICE void sum_columns(u32 buffer, int2 at) const {
        __syncwarp();
        const int own = 2 * lane;
        float2 total = {0, 0};
#pragma unroll
        for (int row = 0; row < SUMMED_ROWS; row++) {
            const u32 offset = Chunk::offset(row, own);
            const float2 pair = widen_pair<T>(reinterpret_cast<u32&>(chunk(buffer).base[offset]));
            if (at.x + row < p.m) {
                total = {total.x + pair.x, total.y + pair.y};
            }
        }
        const int column = at.y + own;
        if (at.x < p.m && column < p.n) {
            reinterpret_cast<float2&>(p.column_sums[u64(at.x / SUMMED_ROWS) * p.n + column]) =
                total;
        }
    }

    // Stores a piece in `out`, after it has been combined with `other` if THEN says so.
    template <Then THEN, class Out> DEVICE void store(Piece x, int piece) {
        constexpr int SCALE = sizeof(Out) / 2;
        constexpr bool READS = THEN != Then::STORE;
#pragma unroll
        for (int half = 0; half < SCALE; half++) {
            const int index = piece * SCALE + half;
            const int2 at = place_of(index, SCALE);
            const u32 buffer = take_buffer<READS>();
            if constexpr (SAME<Out, f32>) {
                write_f32<READS>(x, half, buffer);
            } else {
                if constexpr (READS) {
                    combine<THEN>(x, buffer);
                }
                write(x, buffer);
            }
            if (THEN == Then::TIMES && p.column_sums) {
                sum_columns(buffer, at);
            }
            send(maps.out, p.out, buffer, at, SCALE);
            if (READS && index + BUFFERS < STRIPS * ACROSS * SCALE) {
                fetch(index + BUFFERS, SCALE);
            }
        }
    }

    template <Then THEN, class Out> DEVICE void finish_as(const Part& sums) {
#pragma unroll 1
        for (int piece = 0; piece < STRIPS * ACROSS; piece++) {
            if constexpr (THEN == Then::ACTIVATE) {
                activate(sums, piece);
            } else {
                store<THEN, Out>(biased<64>(sums, piece), piece);
            }
        }
    }

    // Each kind of epilogue is compiled apart, so this is the only branch on the kind.
    DEVICE void finish(const Part& sums) {
        if (p.then == Then::STORE) {
            p.out_is_f32 ? finish_as<Then::STORE, f32>(sums) : finish_as<Then::STORE, T>(sums);
        } else if (p.then == Then::ADD) {
            p.out_is_f32 ? finish_as<Then::ADD, f32>(sums) : finish_as<Then::ADD, T>(sums);
        } else if (p.then == Then::ACTIVATE) {
            finish_as<Then::ACTIVATE, T>(sums);
        } else {
            finish_as<Then::TIMES, T>(sums);
        }
    }

    // A block's shared memory must outlive the stores that read it.
    DEVICE void drain() const {
        if (uses_copy_engine && lane == 0) {
            await_stores<0>();
        }
    }
};
