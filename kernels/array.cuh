// Loads and stores for the memory-bound kernels, on tensors whose dtype is known only at run time.
// A thread moves one pack at a time. A pack is four adjacent elements, or eight where every tensor
// has 16 bits, so that one access moves up to 16 bytes.
//
// Because the dtype is a run-time value, one kernel serves every mix of dtypes, such as an FP32
// residual stream plus a BF16 branch. The price is that a 16-bit load is widened inside the branch
// on its dtype, so a thread waits for each load before it issues the next. A kernel that needs
// several loads in flight uses packs.cuh instead.
#pragma once

#include "common.cuh"

constexpr int PACK = 4;

template <class T, int N = PACK> struct alignas(sizeof(T) * N > 16 ? 16 : sizeof(T) * N) Pack {
    T at[N];
    DEVICE T& operator[](int i) { return at[i]; }
    DEVICE const T& operator[](int i) const { return at[i]; }
};

// `EACH_OF(i, N)` is an unrolled loop with `i` from 0 to N - 1, and `EACH(i)` is such a loop over
// the elements of a pack. Unrolling makes indices constant, which keeps arrays in registers.
#define EACH_OF(i, N) _Pragma("unroll") for (int i = 0; i < N; i++)
#define EACH(i) EACH_OF(i, PACK)

// Converts a number as Rust's `as` does, so a float saturates when it becomes an integer.
template <class To> struct Convert {
    static DEVICE To from(f32 x) { return narrow<To>(x); }
    static DEVICE To from(i64 x) { return narrow<To>(f32(x)); }
};
template <> struct Convert<i64> {
    static DEVICE i64 from(f32 x) { return x != x ? 0 : __float2ll_rz(x); }
    static DEVICE i64 from(i64 x) { return x; }
};
template <> struct Convert<i32> {
    static DEVICE i32 from(f32 x) { return __float2int_rz(x); }
    static DEVICE i32 from(i64 x) { return i32(x); }
};
template <> struct Convert<u8> {
    static DEVICE u8 from(f32 x) { return u8(min(__float2uint_rz(x), 255u)); }
    static DEVICE u8 from(i64 x) { return u8(x); }
};
DEVICE i64 widen(u8 x) { return x; }
DEVICE i64 widen(i32 x) { return x; }
DEVICE i64 widen(i64 x) { return x; }

// Returns whether the `count` elements at `p` hold a contiguous, aligned pack of N.
template <int N, class T> DEVICE bool is_vectorizable(const T* p, i64 count, u64 stride) {
    return count >= N && stride == 1 && u64(p) % alignof(Pack<T, N>) == 0;
}

// Loads the first `count` elements, at most N, and converts them to C. The rest of the pack is 0.
// The load is a single access if the elements are contiguous and aligned.
template <class C, int N = PACK, class T>
DEVICE Pack<C, N> load(const T* p, i64 count, u64 stride = 1) {
    Pack<C, N> values;
    if (is_vectorizable<N>(p, count, stride)) {
        const Pack<T, N> stored = *reinterpret_cast<const Pack<T, N>*>(p);
        EACH_OF(i, N) values[i] = Convert<C>::from(widen(stored[i]));
    } else {
        EACH_OF(i, N) values[i] = i < count ? Convert<C>::from(widen(p[i * stride])) : C(0);
    }
    return values;
}

// Converts the first `count` values, at most N, to T and stores them.
template <class C, int N, class T>
DEVICE void store(T* p, const Pack<C, N>& values, i64 count, u64 stride = 1) {
    Pack<T, N> stored;
    EACH_OF(i, N) stored[i] = Convert<T>::from(values[i]);
    if (is_vectorizable<N>(p, count, stride)) {
        *reinterpret_cast<Pack<T, N>*>(p) = stored;
    } else {
        EACH_OF(i, N) if (i < count) p[i * stride] = stored[i];
    }
}

// The order mirrors `DType` in src/base/.
enum class DType : u64 { U8, I32, I64, F16, BF16, F32 };

// A pointer with a run-time dtype. It mirrors `Array` in src/tensor/. The code for integer dtypes
// is compiled only into the kernels that set INTEGERS.
template <bool INTEGERS> struct ArrayOf {
    void* data;
    DType dtype;

    // Calls `use` with a typed pointer to element `at`. Only 16-bit types come in packs of eight.
    template <int N, class Use> DEVICE auto visit(u64 at, Use use) const {
        if constexpr (INTEGERS && N == PACK) {
            if (dtype == DType::U8)
                return use(static_cast<u8*>(data) + at);
            if (dtype == DType::I32)
                return use(static_cast<i32*>(data) + at);
            if (dtype == DType::I64)
                return use(static_cast<i64*>(data) + at);
        }
        if constexpr (N == PACK) {
            if (dtype == DType::F32)
                return use(static_cast<f32*>(data) + at);
        }
        return dtype == DType::F16 ? use(static_cast<f16*>(data) + at)
                                   : use(static_cast<bf16*>(data) + at);
    }

    template <class C = f32, int N = PACK>
    DEVICE Pack<C, N> load(u64 at, i64 count, u64 stride = 1) const {
        return visit<N>(at, [&](auto* p) { return ::load<C, N>(p, count, stride); });
    }

    template <class C, int N>
    DEVICE void store(u64 at, const Pack<C, N>& values, i64 count, u64 stride = 1) const {
        visit<N>(at, [&](auto* p) { ::store(p, values, count, stride); });
    }
};
using FloatArray = ArrayOf<false>;
using AnyArray = ArrayOf<true>;

// These return the maximum and the minimum of two numbers, or NaN if either is NaN.
template <class C> DEVICE C max_or_nan(C a, C b) { return a >= b || a != a ? a : b; }
template <class C> DEVICE C min_or_nan(C a, C b) { return a <= b || a != a ? a : b; }

// The reduction operators, as in `ReduceOp` in src/tensor/. `init` returns the initial value of an
// accumulator, given any one of the elements, and `combine` merges two values.
struct Sum {
    template <class C> static DEVICE C init(C) { return 0; }
    template <class C> static DEVICE C combine(C a, C b) { return a + b; }
};
struct Max {
    template <class C> static DEVICE C init(C any) { return any; }
    template <class C> static DEVICE C combine(C a, C b) { return max_or_nan(a, b); }
};
struct Min : Max {
    template <class C> static DEVICE C combine(C a, C b) { return min_or_nan(a, b); }
};
