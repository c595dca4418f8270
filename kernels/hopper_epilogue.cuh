// The epilogue of Hopper's matmul. It gives the same bits as epilogue.cuh.
//
// Each warp finishes its own 16 rows of each 64-row strip, so it waits for no other warp. It works
// on one chunk at a time, which is 16 rows of 128 bytes in one of the warp's swizzled buffers in
// shared memory. TMA loads the first chunks of `other` during the tile's main loop. The warp
// overwrites a chunk with the result, and TMA stores that while the warp goes on to the next.
//
// TMA sees an FP32 matrix as a 16-bit matrix with twice as many columns. So the parameter `scale`
// is the number of 16-bit columns in an element, which is 1 or 2.
#pragma once

#include "gemm.cuh"
#include "hopper_cluster.cuh"

// The TMA descriptors of the four tensors. It mirrors `Maps` in src/ops/matmul/.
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

// Returns `first ? a : b`. Given a plain `?:` on two elements of an array, the compiler would index
// the array at run time, which moves it from registers to local memory.
DEVICE f32 choose(bool first, f32 a, f32 b) {
    asm("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\nselp.f32 %0, %0, %1, p;\n}"
        : "+f"(a)
        : "f"(b), "r"(u32(first)));
    return a;
}

// Reading the lane's index again for each tile stops the compiler from hoisting addresses out of
// the loop over tiles, where they would occupy registers all the time.
DEVICE u32 fresh_lane_index() {
    u32 lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

// Calls `use(index)` with `index` as a compile-time constant, by branching on each value from FIRST
// to END - 1. This is needed because registers cannot be indexed at run time.
template <int FIRST, int END, class Use> DEVICE void branch_on(int index, Use use) {
    constexpr int MIDDLE = (FIRST + END) / 2;
    if constexpr (END == FIRST + 1) {
        use(FIRST);
    } else {
        index < MIDDLE ? branch_on<FIRST, MIDDLE>(index, use) : branch_on<MIDDLE, END>(index, use);
    }
}

// The epilogue of one warp. The warp has STRIPS tiles of 16 × WIDTH accumulators, which lie 64 rows
// apart in the result.
template <class T, int STRIPS, int WIDTH, int BUFFERS, class Problem> struct HopperEpilogue {
    using Accumulators = Accumulator<16, WIDTH>[STRIPS];
    using Chunk = SharedTile<f16, 16, 64>;
    // The accumulators are processed in pieces of 16 × 64. A piece fills one chunk in 16 bits, and
    // two in FP32.
    using Piece = Accumulator<16, 64>;
    static constexpr int ACROSS = WIDTH / 64;
    static constexpr int BYTES = BUFFERS * Chunk::BYTES;

    const Problem& p;
    const Maps& maps;
    const bool uses_tma; // Without TMA, the lanes move the chunks themselves.
    u8* const buffers;
    // The address of the mbarriers, one for each buffer, which signal that a chunk of `other` has
    // arrived.
    const u32 barriers;
    // Bit i is the parity of the next phase that the mbarrier of buffer i will complete.
    u32 parities = 0;
    u32 next = 0; // The buffer to write next.
    u32 lane = lane_index();
    TileCoord corner;
    float2 bias[ACROSS]; // A lane holds the bias for two of each piece's 64 columns.

    DEVICE Chunk chunk(u32 buffer) const { return {buffers + buffer * Chunk::BYTES}; }
    DEVICE u32 address(u32 buffer) const { return shared_address(chunk(buffer).base); }
    DEVICE Mbarrier loaded(u32 buffer) const { return {barriers + 8 * buffer}; }

    // Returns the row (x) and the 16-bit column (y) at which chunk `index` starts in the matrix.
    DEVICE int2 coord_of(int index, int scale) const {
        const int strip = STRIPS > 1 && index >= ACROSS * scale;
        return {corner.row + 64 * strip,
                corner.column * scale + (index - strip * ACROSS * scale) * 64};
    }

    // Moves a chunk without TMA, with four accesses of 16 bytes in each lane. For each access,
    // `move` gets its offset in the chunk, its address in the matrix, and the number of 16-bit
    // columns from there to the matrix's edge.
    template <class Move>
    DEVICE void move_without_tma(Batch batch, int2 at, int scale, Move move) const {
        const Batch halves = {batch.data, batch.stride * scale, batch.batch_stride * scale};
        const Matrix<f16> matrix = halves.matrix<f16>(corner.batch, p.m, p.n * scale);
#pragma unroll 1
        for (int row = lane / 8; row < 16; row += 4) {
            const int column = lane % 8 * 8;
            const Matrix<f16> rest = matrix.from(at.x + row, at.y + column);
            f16* data = rest.data + p.rows_skipped(at.x + row) * rest.stride;
            move(Chunk::offset(row, column), data, rest.rows > 0 ? rest.columns : 0);
        }
    }

    // Starts to load a chunk of `other` into its buffer, once the warp's earlier stores have
    // finished reading that buffer.
    DEVICE void fetch(int index, int scale) const {
        const u32 buffer = index % BUFFERS;
        const int2 at = coord_of(index, scale);
        if (!uses_tma) {
            __syncwarp();
            move_without_tma(p.other, at, scale, [&](u32 offset, const f16* from, int count) {
                cp_async<16>(address(buffer) + offset, from, 2 * min(max(count, 0), 8));
            });
        } else if (lane == 0) {
            tma_store_wait<0>();
            loaded(buffer).arrive_expect_tx(Chunk::BYTES);
            tma_load(maps.other, address(buffer), at.x, at.y, {corner.batch, 0}, loaded(buffer));
        }
    }

    // Returns the next buffer. If the epilogue READS `other`, this waits until the buffer's chunk
    // has arrived, and otherwise until the buffer is free. UNSENT is the number of buffers that the
    // warp has already taken but not yet stored.
    template <bool READS, int UNSENT = 0> DEVICE u32 take_buffer() {
        const u32 buffer = next;
        next = (next + 1) % BUFFERS;
        if (!uses_tma) {
            cp_async_commit();
            asm volatile("cp.async.wait_group 0;" ::: "memory");
        } else if (READS) {
            loaded(buffer).wait(parities >> buffer & 1);
            parities ^= 1 << buffer;
        } else if (lane == 0) {
            tma_store_wait<BUFFERS - 1 - UNSENT>();
        }
        __syncwarp();
        return buffer;
    }

    // Stores a buffer that the warp has just written as a chunk of a matrix.
    DEVICE void store_chunk(const TensorMap& map, Batch batch, u32 buffer, int2 at,
                            int scale) const {
        fence_proxy_async();
        __syncwarp();
        if (!uses_tma) {
            move_without_tma(batch, at, scale, [&](u32 offset, f16* to, int count) {
                const AlignedArray<f16, 8> values = chunk(buffer).template array_at<8>(offset);
                values.write(to, count);
            });
        } else if (lane == 0) {
            tma_store(map, address(buffer), at.x, at.y, corner.batch);
        }
    }

    DEVICE void load_bias() {
#pragma unroll
        for (int i = 0; i < ACROSS; i++) {
            const int column = corner.column + 64 * i + 2 * lane;
            bias[i].x = p.bias && column < p.n ? p.bias_of(corner.batch)[column] : 0.0f;
            bias[i].y = p.bias && column + 1 < p.n ? p.bias_of(corner.batch)[column + 1] : 0.0f;
        }
    }

    // Starts to load the first chunks of `other`, and the bias if asked to. It runs before the
    // tile's main loop, which hides the latency.
    DEVICE void prepare(TileCoord coord, bool with_bias) {
        corner = coord;
        lane = fresh_lane_index();
        if (with_bias) {
            load_bias();
        }
        if (p.epilogue_kind() == EpilogueKind::ADD || p.epilogue_kind() == EpilogueKind::MULTIPLY) {
            const int scale = p.out_is_f32 ? 2 : 1;
            next = 0;
#pragma unroll 1
            for (int index = 0; index < min(BUFFERS, STRIPS * ACROSS * scale); index++) {
                fetch(index, scale);
            }
            __syncwarp();
        }
    }

    // Returns slice `index` of the accumulators, with the bias added. The slices are COLUMNS wide,
    // and are numbered along one strip and then along the next.
    template <int COLUMNS>
    DEVICE Accumulator<16, COLUMNS> with_bias(const Accumulators& acc, int index) const {
        constexpr int C = COLUMNS / 4;
        constexpr int IN_STRIP = WIDTH / COLUMNS;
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
        Accumulator<16, COLUMNS> x;
        branch_on<0, STRIPS * IN_STRIP>(index, [&](int i) {
            x.each([&](f32& to, int r, int c) {
                const f32 sum = acc[i / IN_STRIP].at[r][i % IN_STRIP * C + c];
                // The compiler would move a plain addition to after the branches, and leave a
                // register copy in each branch.
                asm volatile("add.rn.f32 %0, %1, %2;" : "=f"(to) : "f"(sum), "f"(terms[c]));
            });
        });
        return x;
    }

    // Returns this lane's address for `ldmatrix` or `stmatrix` on the 16 columns from `column` on.
    DEVICE u32 fragment_address(u32 buffer, int column) const {
        return address(buffer) + Chunk::offset(0, column, lane % 16, lane / 16 * 8);
    }

    // Adds the 16-bit chunk of `other` in a buffer to a piece, or multiplies the piece by it.
    template <EpilogueKind KIND> DEVICE void combine(Piece& x, u32 buffer) const {
#pragma unroll
        for (int column = 0; column < 64; column += 16) {
            const Fragment other = ldmatrix<false>(fragment_address(buffer, column));
#pragma unroll
            for (int q = 0; q < 4; q++) {
                const float2 y = widen_pair<T>(other.quarter[q]);
                f32* pair = &x.at[q % 2][column / 4 + q / 2 * 2];
                pair[0] = KIND == EpilogueKind::ADD ? pair[0] + y.x : pair[0] * y.x;
                pair[1] = KIND == EpilogueKind::ADD ? pair[1] + y.y : pair[1] * y.y;
            }
        }
        __syncwarp();
    }

    // Rounds accumulators to T, and writes them to a buffer, starting at `first_column`.
    template <int COLUMNS>
    DEVICE void write(const Accumulator<16, COLUMNS>& x, u32 buffer, int first_column = 0) const {
#pragma unroll
        for (int column = 0; column < COLUMNS; column += 16) {
            stmatrix(fragment_address(buffer, first_column + column),
                     x.template as_operand<T>(column).fragments[0]);
        }
    }

    // Stores the activation of a piece in `out`, and its slope in `other`.
    DEVICE void activate(const Accumulators& acc, int piece) {
        const u32 values = take_buffer<false>();
        const u32 slopes = take_buffer<false, 1>();
        // Activating a whole piece at once would take too many registers.
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            Accumulator<16, 32> x = with_bias<32>(acc, 2 * piece + half);
            Accumulator<16, 32> slope;
            visit<T>(p.activation, [&](auto activation) {
                x.each([&](f32& value, int r, int c) {
                    const ValueAndSlope both = activation(value);
                    value = both.value;
                    slope.at[r][c] = both.slope;
                });
            });
            write(x, values, 32 * half);
            write(slope, slopes, 32 * half);
        }
        const int2 at = coord_of(piece, 1);
        store_chunk(maps.out, p.out, values, at, 1);
        store_chunk(maps.other, p.other, slopes, at, 1);
    }

    // Writes one half of a piece in f32, or adds it to what the buffer holds.
    template <bool ADDS> DEVICE void write_f32(const Piece& x, int half, u32 buffer) const {
        // Odd rows write their pairs in another order, which avoids a bank conflict among four
        // rows.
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

    // Stores a piece in `out`, after combining it with `other` if KIND asks for that.
    template <EpilogueKind KIND, class Out> DEVICE void store(Piece x, int piece) {
        constexpr int SCALE = sizeof(Out) / 2;
        constexpr bool READS = KIND != EpilogueKind::STORE;
#pragma unroll
        for (int half = 0; half < SCALE; half++) {
            const int index = piece * SCALE + half;
            const int2 at = coord_of(index, SCALE);
            const u32 buffer = take_buffer<READS>();
            if constexpr (SAME<Out, f32>) {
                write_f32<READS>(x, half, buffer);
            } else {
                if constexpr (READS) {
                    combine<KIND>(x, buffer);
                }
                write(x, buffer);
            }
            if (KIND == EpilogueKind::MULTIPLY && p.column_sums) {
                sum_columns(buffer, at);
            }
            store_chunk(maps.out, p.out, buffer, at, SCALE);
            if (READS && index + BUFFERS < STRIPS * ACROSS * SCALE) {
                fetch(index + BUFFERS, SCALE);
            }
        }
    }

    template <EpilogueKind KIND, class Out> DEVICE void run_as(const Accumulators& acc) {
#pragma unroll 1
        for (int piece = 0; piece < STRIPS * ACROSS; piece++) {
            if constexpr (KIND == EpilogueKind::ACTIVATE) {
                activate(acc, piece);
            } else {
                store<KIND, Out>(with_bias<64>(acc, piece), piece);
            }
        }
    }

    // Runs the epilogue on a tile. Each kind is compiled separately, so this is the only branch on
    // the kind.
    DEVICE void run(const Accumulators& acc) {
        if (p.epilogue_kind() == EpilogueKind::STORE) {
            p.out_is_f32 ? run_as<EpilogueKind::STORE, f32>(acc)
                         : run_as<EpilogueKind::STORE, T>(acc);
        } else if (p.epilogue_kind() == EpilogueKind::ADD) {
            p.out_is_f32 ? run_as<EpilogueKind::ADD, f32>(acc) : run_as<EpilogueKind::ADD, T>(acc);
        } else if (p.epilogue_kind() == EpilogueKind::ACTIVATE) {
            run_as<EpilogueKind::ACTIVATE, T>(acc);
        } else {
            run_as<EpilogueKind::MULTIPLY, T>(acc);
        }
    }

    // Waits until the warp's TMA stores have reached global memory.
    DEVICE void flush() const {
        if (uses_tma && lane == 0) {
            asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
        }
        __syncwarp();
    }

    // Waits for the warp's TMA stores, because a block must not exit while they still read its
    // shared memory.
    DEVICE void drain() const {
        if (uses_tma && lane == 0) {
            tma_store_wait<0>();
        }
    }
};
