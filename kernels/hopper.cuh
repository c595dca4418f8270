// Wrappers for Hopper's asynchronous instructions, which need sm_90a.
//
// - TMA, the Tensor Memory Accelerator, copies a box of a tensor between global and shared memory.
//   One thread starts the copy, and the hardware does the addressing and the swizzling.
// - An mbarrier is a barrier in shared memory that counts both arriving threads and copied bytes.
// - A warpgroup is four consecutive warps. With `wgmma`, it multiplies tiles asynchronously,
//   straight from shared memory.
#pragma once

#include "tiles.cuh"

constexpr int WARPGROUP = 4 * WARP;

// An mbarrier. It goes through a series of phases. A phase completes when `count` threads have
// arrived, and all the bytes that they said to expect have been copied.
struct Mbarrier {
    u32 address;

    // Initializes the barrier. A call of `fence_proxy_async` and a block-wide barrier must follow
    // before any thread uses it.
    DEVICE void init(u32 count) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count)
                     : "memory");
    }

    DEVICE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }

    // Arrives, and makes the current phase also wait for `bytes` bytes of TMA copies.
    DEVICE void arrive_expect_tx(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address),
                     "r"(bytes)
                     : "memory");
    }

    // Waits until the latest phase with this parity has completed. On a new barrier, a wait for
    // parity 1 returns at once. After ten seconds the wait traps, so that a bug ends in an error
    // and not in a hang.
    DEVICE void wait(u32 parity) const {
        asm volatile("{\n.reg .pred p;\n.reg .u64 start, spent;\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
                     "@p bra done;\n"
                     "mov.u64 start, %%globaltimer;\n"
                     "again:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
                     "@p bra done;\n"
                     "mov.u64 spent, %%globaltimer;\n"
                     "sub.u64 spent, spent, start;\n"
                     "setp.lt.s64 p, spent, 10000000000;\n"
                     "@p bra again;\n"
                     "trap;\n"
                     "done:\n}" ::"r"(address),
                     "r"(parity)
                     : "memory");
    }
};

// A proxy fence, which makes this thread's writes to shared memory visible to TMA and `wgmma`.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A position in a ring of pipeline stages. The parity flips each time the ring wraps around, as the
// phase of each stage's mbarrier does.
template <int STAGES> struct PipelineState {
    u32 stage = 0;
    u32 parity = 0;

    DEVICE void advance() {
        if (++stage == STAGES) {
            stage = 0;
            parity ^= 1;
        }
    }

    DEVICE void skip(u32 steps) {
        parity ^= (stage + steps) / STAGES % 2;
        stage = (stage + steps) % STAGES;
    }
};

// With these, a warpgroup lowers its registers to COUNT for each thread, or waits until it can
// raise them to COUNT. The code of each role, producer or consumer, must be one branch of the
// kernel.
template <int COUNT> DEVICE void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// A TMA descriptor of an 8-bit or 16-bit tensor with four axes, which `TensorMap` in src/device/
// encodes. It must stay in a __grid_constant__ parameter.
struct alignas(128) TensorMap {
    u64 opaque[16];
};

// Starts a TMA copy of the box at (row, column) into shared memory. One thread calls it. `matrix`
// holds the indices along the two outer axes, and the barrier `done` counts the bytes. With
// `multicast`, the box arrives at the same offset in both blocks of the cluster, and each block's
// barrier counts it.
DEVICE void tma_load(const TensorMap& map, u32 to, int row, int column, uint2 matrix, Mbarrier done,
                     bool multicast = false) {
#define TMA_LOAD "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS                                                                                   \
    "r"(to), "l"(&map), "r"(column), "r"(row), "r"(matrix.x), "r"(matrix.y), "r"(done.address)
    if (multicast) {
        asm volatile(TMA_LOAD ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
                     :
                     : OPERANDS, "h"(static_cast<unsigned short>(0b11))
                     : "memory");
    } else {
        asm volatile(TMA_LOAD " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::OPERANDS : "memory");
    }
#undef TMA_LOAD
#undef OPERANDS
}

// A 16-bit tile in shared memory, as TMA writes it and `wgmma` reads it. It consists of slabs of 64
// columns, one after the other, each swizzled like a SharedTile. It must start at a multiple of
// 1,024 bytes.
template <int ROWS, int COLUMNS> struct SlabTile {
    static constexpr int SLAB_BYTES = SharedTile<f16, ROWS, 64>::BYTES;
    static constexpr int BYTES = COLUMNS / 64 * SLAB_BYTES;

    // The tile's offset in shared memory. In a cluster, a full address also holds the block's rank,
    // which must not get into a `wgmma` descriptor.
    u32 address;

    // Starts the TMA copies of the tile whose corner is at (row, column) of a matrix. One thread
    // calls it. The map's boxes have BOX rows. Elements past an edge become zero, and `done` counts
    // their bytes too.
    template <int BOX>
    DEVICE void load(const TensorMap& map, int row, int column, uint2 matrix, Mbarrier done) const {
#pragma unroll
        for (int i = 0; i < COLUMNS / 64 * (ROWS / BOX); i++) {
            tma_load(map, address + i * BOX * 128, row + i % (ROWS / BOX) * BOX,
                     column + i / (ROWS / BOX) * 64, matrix, done);
        }
    }

    // Returns the `wgmma` descriptor of the operand that starts at (outer, depth). The tile holds
    // it as [outer, depth], or as [depth, outer] if TRANSPOSED. Its groups of eight rows start
    // `apart` rows from each other.
    template <bool TRANSPOSED> DEVICE u64 operand(int outer, int depth, int apart = 8) const {
        constexpr u64 SWIZZLE_128 = 1ull << 62;
        constexpr u64 NEXT_SLAB = TRANSPOSED ? SLAB_BYTES / 16 : 1;
        const int row = TRANSPOSED ? depth : outer;
        const int column = TRANSPOSED ? outer : depth;
        const u32 offset = column / 64 * SLAB_BYTES + row * 128 + column % 64 * 2;
        return SWIZZLE_128 | u64(apart * 128 / 16) << 32 |
               u32(address / 16 + offset / 16 + (NEXT_SLAB << 16));
    }
};

// Inline assembly has no arrays, so these macros list every accumulator register. For each eight
// columns of a warp's 16 rows, a lane has two accumulators in `upper` and two in `lower`.
// clang-format off
#define NAMES_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 ", " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128 NAMES_64 ", " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_192 NAMES_128 ", " \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_256 NAMES_192 ", " \
    "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
    "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// clang-format on
#define ACC_8(i) "+f"(upper[i]), "+f"(upper[i + 1]), "+f"(lower[i]), "+f"(lower[i + 1])
#define ACC_32(i) ACC_8(i), ACC_8(i + 2), ACC_8(i + 4), ACC_8(i + 6)
#define ACC_64(i) ACC_32(i), ACC_32(i + 8)
#define ACC_128(i) ACC_64(i), ACC_64(i + 16)
#define ACC_192(i) ACC_128(i), ACC_64(i + 32)
#define ACC_256(i) ACC_128(i), ACC_128(i + 32)
#define WGMMA_OF(TYPE, N, ADDS, REST, ...)                                                         \
    asm volatile("{\n.reg .pred adds;\nsetp.ne.u32 adds, " ADDS ", 0;\n"                           \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" NAMES_##N    \
                 "}, " REST ";\n}"                                                                 \
                 : ACC_##N(0)                                                                      \
                 : "r"(u32(adds)), __VA_ARGS__)
#define WGMMA(N, ...)                                                                              \
    if constexpr (4 * C == N && SAME<T, f16>)                                                      \
        WGMMA_OF("f16", N, __VA_ARGS__);                                                           \
    if constexpr (4 * C == N && SAME<T, bf16>)                                                     \
    WGMMA_OF("bf16", N, __VA_ARGS__)

// Starts acc = a·bᵀ, or acc += a·bᵀ if `adds`, for 64 rows of `a` and a depth of 16. `a` and `b`
// are descriptors. Each warp of the warpgroup gets 16 of the rows, in the same layout as from
// `mma`.
template <class T, bool A_TRANSPOSED, bool B_TRANSPOSED, int C>
DEVICE void wgmma(f32 (&upper)[C], f32 (&lower)[C], u64 a, u64 b, bool adds) {
    static_assert(C == 8 || C == 16 || C == 32 || C == 48 || C == 64);
#define OPERANDS "l"(a), "l"(b), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED))
    WGMMA(32, "%16", "%17, %18, adds, 1, 1, %19, %20", OPERANDS);
    WGMMA(64, "%32", "%33, %34, adds, 1, 1, %35, %36", OPERANDS);
    WGMMA(128, "%64", "%65, %66, adds, 1, 1, %67, %68", OPERANDS);
    WGMMA(192, "%96", "%97, %98, adds, 1, 1, %99, %100", OPERANDS);
    WGMMA(256, "%128", "%129, %130, adds, 1, 1, %131, %132", OPERANDS);
#undef OPERANDS
}

// Starts a `wgmma` whose `a` is in registers and whose `b` is transposed. The registers of `a` must
// not change until the product has completed.
template <class T, int C>
DEVICE void wgmma(f32 (&upper)[C], f32 (&lower)[C], const Fragment& a, u64 b, bool adds) {
    static_assert(C == 16 || C == 32);
#define OPERANDS "r"(a.quarter[0]), "r"(a.quarter[1]), "r"(a.quarter[2]), "r"(a.quarter[3]), "l"(b)
    WGMMA(64, "%32", "{%33, %34, %35, %36}, %37, adds, 1, 1, 1", OPERANDS);
    WGMMA(128, "%64", "{%65, %66, %67, %68}, %69, adds, 1, 1, 1", OPERANDS);
#undef OPERANDS
}

// The compiler does not know that `wgmma` goes on using its registers after it has been issued.
// `fence_registers` is a compiler fence, which keeps other uses of those registers from moving
// across it.
template <int ROWS, int COLUMNS> DEVICE void fence_registers(Accumulator<ROWS, COLUMNS>& acc) {
    acc.each([](f32& x, int, int) { asm volatile("" : "+f"(x)::"memory"); });
}
DEVICE void fence_registers(Fragment& fragment) {
#pragma unroll
    for (u32& x : fragment.quarter) {
        asm volatile("" : "+r"(x)::"memory");
    }
}

// The first of these calls opens a group of `wgmma` instructions, and the second commits it. All
// the registers that the group uses must be ready before it is opened.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest PENDING groups of `wgmma` instructions.
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
