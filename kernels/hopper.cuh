// Hopper's asynchronous machinery, for sm_90a: barriers in shared memory, the copy engine (TMA),
// and `wgmma`, by which the four warps of a warpgroup multiply tiles straight from shared memory.
#pragma once

#include "tiles.cuh"

constexpr int WARPGROUP = 4 * WARP;

// A phase of it ends when its count of threads has arrived, and all bytes that they expect too.
struct Barrier {
    u32 address;

    // Before any use, `publish` and a barrier of the block must follow.
    DEVICE void init(u32 count) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count)
                     : "memory");
    }

    DEVICE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }

    DEVICE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address),
                     "r"(bytes)
                     : "memory");
    }

    // Waits for the end of the latest phase of this parity. For a new barrier, that of 1 is past.
    // After ten seconds it traps, so that a fault ends in an error and not in a hang.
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

// Shows this thread's writes to shared memory to the copy engine and to wgmma.
DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A place in a ring of stages, with the parity of its lap.
template <int STAGES> struct Cursor {
    u32 stage = 0, parity = 0;

    DEVICE void advance() {
        if (++stage == STAGES) {
            stage = 0, parity ^= 1;
        }
    }

    DEVICE void skip(u32 steps) {
        parity ^= (stage + steps) / STAGES % 2;
        stage = (stage + steps) % STAGES;
    }
};

// A warpgroup hands back registers, or waits for more. Each role must be one branch of the kernel.
template <int COUNT> DEVICE void keep_only_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// A 16-bit tensor of four axes, as src/device/hopper.rs describes it to the copy engine. It must
// stay in a __grid_constant__ parameter.
struct alignas(128) TensorMap {
    u64 opaque[16];
};

// A 16-bit tile as the copy engine writes it and wgmma reads it: slabs of 64 columns, one after the
// other, each swizzled as a SharedTile. It starts on a multiple of 1,024 bytes.
template <int ROWS, int COLUMNS> struct SlabTile {
    static constexpr int SLAB_BYTES = SharedTile<f16, ROWS, 64>::BYTES,
                         BYTES = COLUMNS / 64 * SLAB_BYTES;

    u32 address; // In a cluster it would also hold the block's rank, which descriptors must not.

    // One thread starts the copy of the tile whose corner is at (row, column) of a matrix. The
    // map's boxes have BOX rows. What lies past an edge becomes zero, and counts as bytes too.
    template <int BOX>
    DEVICE void load(const TensorMap& map, int row, int column, uint2 matrix, Barrier done) const {
#pragma unroll
        for (int i = 0; i < COLUMNS / 64 * (ROWS / BOX); i++) {
            asm volatile(
                "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(address + i * BOX * 128),
                "l"(&map), "r"(column + i / (ROWS / BOX) * 64), "r"(row + i % (ROWS / BOX) * BOX),
                "r"(matrix.x), "r"(matrix.y), "r"(done.address)
                : "memory");
        }
    }

    // The descriptor of an operand from (outer, depth) on, which the tile holds as it is or else
    // TRANSPOSED. Its groups of eight rows are `apart` rows from each other.
    template <bool TRANSPOSED> DEVICE u64 operand(int outer, int depth, int apart = 8) const {
        constexpr u64 SWIZZLE_128 = 1ull << 62, NEXT_SLAB = TRANSPOSED ? SLAB_BYTES / 16 : 1;
        const int row = TRANSPOSED ? depth : outer, column = TRANSPOSED ? outer : depth;
        const u32 offset = column / 64 * SLAB_BYTES + row * 128 + column % 64 * 2;
        return SWIZZLE_128 | u64(apart * 128 / 16) << 32 |
               u32(address / 16 + offset / 16 + (NEXT_SLAB << 16));
    }
};

// Inline assembly has no arrays, so the sums are spelt out: 8·j to 8·j + 7 of a warp's 16 rows are
// two of `upper` and two of `lower`.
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
#define SUMS_8(i) "+f"(upper[i]), "+f"(upper[i + 1]), "+f"(lower[i]), "+f"(lower[i + 1])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 2), SUMS_8(i + 4), SUMS_8(i + 6)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 8)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 16)
#define SUMS_192(i) SUMS_128(i), SUMS_64(i + 32)
#define SUMS_256(i) SUMS_128(i), SUMS_128(i + 32)
#define WGMMA_OF(TYPE, N, ADDS, REST, ...)                                                         \
    asm volatile("{\n.reg .pred adds;\nsetp.ne.u32 adds, " ADDS ", 0;\n"                           \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" NAMES_##N    \
                 "}, " REST ";\n}"                                                                 \
                 : SUMS_##N(0)                                                                     \
                 : "r"(u32(adds)), __VA_ARGS__)
#define WGMMA(N, ...)                                                                              \
    if constexpr (4 * C == N && SAME<T, f16>)                                                      \
        WGMMA_OF("f16", N, __VA_ARGS__);                                                           \
    if constexpr (4 * C == N && SAME<T, bf16>)                                                     \
    WGMMA_OF("bf16", N, __VA_ARGS__)

// Starts sums = a·bᵀ, or += if it `adds`, for 64 rows of `a` and a depth of 16. Each warp gets 16
// of the rows, laid out as by `mma`.
template <class T, bool A_TRANSPOSED, bool B_TRANSPOSED, int C>
DEVICE void wgmma(f32 (&upper)[C], f32 (&lower)[C], u64 a, u64 b, bool adds) {
    static_assert(C == 8 || C == 16 || C == 32 || C == 48 || C == 64);
#define FACTORS "l"(a), "l"(b), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED))
    WGMMA(32, "%16", "%17, %18, adds, 1, 1, %19, %20", FACTORS);
    WGMMA(64, "%32", "%33, %34, adds, 1, 1, %35, %36", FACTORS);
    WGMMA(128, "%64", "%65, %66, adds, 1, 1, %67, %68", FACTORS);
    WGMMA(192, "%96", "%97, %98, adds, 1, 1, %99, %100", FACTORS);
    WGMMA(256, "%128", "%129, %130, adds, 1, 1, %131, %132", FACTORS);
#undef FACTORS
}

// The same with `a` in registers, which must not change until it is done, and a transposed `b`.
template <class T, int C>
DEVICE void wgmma(f32 (&upper)[C], f32 (&lower)[C], const Fragment& a, u64 b, bool adds) {
    static_assert(C == 16 || C == 32);
#define FACTORS "r"(a.quarter[0]), "r"(a.quarter[1]), "r"(a.quarter[2]), "r"(a.quarter[3]), "l"(b)
    WGMMA(64, "%32", "{%33, %34, %35, %36}, %37, adds, 1, 1, 1", FACTORS);
    WGMMA(128, "%64", "{%65, %66, %67, %68}, %69, adds, 1, 1, 1", FACTORS);
#undef FACTORS
}

// The compiler does not know that wgmma uses its registers after the instruction. This keeps other
// uses of them from moving across the point.
template <int ROWS, int COLUMNS> DEVICE void pin(Sums<ROWS, COLUMNS>& sums) {
    sums.each([](f32& x, int, int) { asm volatile("" : "+f"(x)::"memory"); });
}
DEVICE void pin(Fragment& fragment) {
#pragma unroll
    for (u32& x : fragment.quarter) {
        asm volatile("" : "+r"(x)::"memory");
    }
}

// A group of products lies between these two. All their registers must be ready before it.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest PENDING groups.
template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
