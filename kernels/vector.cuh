// Loads of eight elements whose bits stay unconverted until they are used, for the kernels of
// generation. A warp can then have many loads in flight, whereas a conversion right after each load
// would make it wait for that load.
#pragma once

#include "array.cuh"
#include "ptx.cuh"

constexpr int VECTOR = 8;

// Loads from `from` through the read-only cache if `exists`, and otherwise returns zeros.
template <class V> DEVICE V load_if(bool exists, const void* from) {
    V value = {};
    if (exists)
        value = __ldg(static_cast<const V*>(from));
    return value;
}

// Eight adjacent elements in registers, still in the format that they had in memory.
template <class T> struct Vector {
    uint4 pieces[sizeof(T) / 2];

    static DEVICE Vector load_if(bool exists, const T* from) {
        Vector v;
        EACH_OF(i, sizeof(T) / 2) {
            v.pieces[i] = ::load_if<uint4>(exists, reinterpret_cast<const uint4*>(from) + i);
        }
        return v;
    }

    // Returns the 32-bit word `i`, which holds one FP32 element or two 16-bit elements.
    DEVICE u32& operator[](int i) {
        uint4& piece = pieces[i / 4];
        return i % 4 == 0 ? piece.x : i % 4 == 1 ? piece.y : i % 4 == 2 ? piece.z : piece.w;
    }

    // Returns element `i` in FP32.
    DEVICE f32 widened(int i) {
        if constexpr (sizeof(T) == 4) {
            return __uint_as_float((*this)[i]);
        } else if constexpr (SAME<T, bf16>) {
            return __uint_as_float(i % 2 ? (*this)[i / 2] & 0xffff0000u : (*this)[i / 2] << 16);
        } else {
            const __half2 pair = reinterpret_cast<const __half2&>((*this)[i / 2]);
            return i % 2 ? __high2float(pair) : __low2float(pair);
        }
    }
};
