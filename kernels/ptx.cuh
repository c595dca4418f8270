// Wrappers for the PTX instructions that CUDA C++ does not expose, with fallbacks for those that
// Turing lacks.
#pragma once

#include "common.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Turing's fallback for `cp_async`, which copies through registers. `valid` must be even.
template <int BYTES> DEVICE void copy_sync(u32 to, const void* from, u32 valid) {
    void* place = __cvta_shared_to_generic(to);
    if constexpr (BYTES == 4) {
        *static_cast<u32*>(place) = valid ? __ldg(static_cast<const u32*>(from)) : 0;
    } else if (valid == 16) {
        *static_cast<uint4*>(place) = __ldg(static_cast<const uint4*>(from));
    } else {
        const auto half = [&](u32 i) -> u32 {
            return 2 * i < valid ? __ldg(static_cast<const unsigned short*>(from) + i) : 0;
        };
        const auto word = [&](u32 i) { return half(2 * i) | half(2 * i + 1) << 16; };
        *static_cast<uint4*>(place) = make_uint4(word(0), word(1), word(2), word(3));
    }
}

// Starts an asynchronous copy of 4 or 16 aligned bytes from global to shared memory, bypassing
// registers. Only the first `valid` bytes are read, and the rest are filled with zeros. Copies of
// 16 bytes skip L1. Smaller copies cannot, and they gain from L1, because adjacent copies read the
// same cache line.
template <int BYTES> DEVICE void cp_async(u32 to, const void* from, u32 valid = BYTES) {
    static_assert(BYTES == 4 || BYTES == 16);
    if constexpr (TURING) {
        copy_sync<BYTES>(to, from, valid);
    } else if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     :
                     : "r"(to), "l"(from), "r"(valid)
                     : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;"
                     :
                     : "r"(to), "l"(from), "r"(valid)
                     : "memory");
    }
}

// Stores 16 aligned bytes with one instruction. If this were plain C++, the compiler could split
// the store to share code with a narrower path.
DEVICE void store_wide(void* to, const void* from) {
    uint4 x;
    memcpy(&x, from, sizeof(x));
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
                 : "memory");
}

// Commits this thread's new copies as one group. A group without copies counts as a group too.
DEVICE void cp_async_commit() {
    if constexpr (!TURING) {
        asm volatile("cp.async.commit_group;" ::: "memory");
    }
}

// Waits for all but the newest PENDING groups of copies. A thread can wait only for its own copies,
// so a block-wide barrier follows, after which every thread sees all of them.
template <int PENDING> DEVICE void cp_async_wait_and_sync() {
    if constexpr (!TURING) {
        asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
    }
    __syncthreads();
}

// A fragment is a tensor-core operand whose elements are spread over the registers of a warp. This
// one is a 16×16 matrix of 16-bit numbers, in four 8×8 quarters. Of each quarter, a lane holds row
// lane / 4, at the columns 2·(lane % 4) and 2·(lane % 4) + 1.
struct Fragment {
    u32 quarter[4];
};

// Loads a fragment from shared memory. Lanes 8i to 8i + 7 pass the addresses of the eight rows of
// quarter i, each of which is 16 bytes long.
template <bool TRANSPOSE> DEVICE Fragment ldmatrix(u32 row_address) {
    Fragment f;
    u32* q = f.quarter;
    if constexpr (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                     : "r"(row_address)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                     : "r"(row_address)
                     : "memory");
    }
    return f;
}

// `SAME<T, U>` is `std::is_same_v<T, U>`.
template <class T, class U> constexpr bool SAME = false;
template <class T> constexpr bool SAME<T, T> = true;

// Adds a·bᵀ to a 16×8 tile of FP32 accumulators, on tensor cores. A lane holds two accumulators in
// the `upper` eight rows and two in the `lower` eight. The quarters of `a` are upper left, lower
// left, upper right and lower right. `b` is 8×16, with its left quarter first. In TF32 the quarters
// are half as wide, with one number in each register.
template <class T> DEVICE void mma(f32* upper, f32* lower, const Fragment& a, const u32* b) {
#define MMA(DEPTH, TYPE)                                                                           \
    asm volatile("mma.sync.aligned.m16n8k" DEPTH ".row.col.f32." TYPE "." TYPE ".f32 "             \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                  \
                 : "r"(a.quarter[0]), "r"(a.quarter[1]), "r"(a.quarter[2]), "r"(a.quarter[3]),     \
                   "r"(b[0]), "r"(b[1]))
    if constexpr (TURING) {
        static_assert(!TURING || SAME<T, f16>);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                         "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                         : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
                         : "r"(a.quarter[2 * i]), "r"(a.quarter[2 * i + 1]), "r"(b[i]));
        }
    } else if constexpr (SAME<T, f16>) {
        MMA("16", "f16");
    } else if constexpr (SAME<T, bf16>) {
        MMA("16", "bf16");
    } else {
        MMA("8", "tf32");
    }
#undef MMA
}

// Rounds to TF32, to nearest with ties away from zero. Left alone, the tensor cores would truncate.
DEVICE u32 round_to_tf32(u32 bits) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
}

// Rounds two numbers to nearest, and puts them in the halves of one register.
template <class T> DEVICE u32 narrow_pair(f32 low, f32 high) {
    u32 pair;
    if constexpr (TURING) {
        pair = __half_as_ushort(narrow<f16>(low)) | u32(__half_as_ushort(narrow<f16>(high))) << 16;
    } else if constexpr (SAME<T, f16>) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
}
