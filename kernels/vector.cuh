// Loads whose bits stay as they are until they are used. A warp can then have many in flight, where
// a conversion right after each load would make it wait for that load.
#pragma once

#include "array.cuh"
#include "ptx.cuh"

constexpr int VECTOR = 8;

// Reads `from` if `exists`, and otherwise gives zeros.
template <class V> DEVICE V load_if(bool exists, const void* from) {
    V value = {};
    if (exists)
        value = __ldg(static_cast<const V*>(from));
    return value;
}

// Eight neighbouring elements, as they lie in registers.
template <class T> struct Vector {
    uint4 pieces[sizeof(T) / 2];

    static DEVICE Vector load_if(bool exists, const T* from) {
        Vector v;
        EACH_OF(i, sizeof(T) / 2) {
            v.pieces[i] = ::load_if<uint4>(exists, reinterpret_cast<const uint4*>(from) + i);
        }
        return v;
    }

    // Word `i` is one FP32 element, or two of 16 bits.
    DEVICE u32& operator[](int i) {
        uint4& piece = pieces[i / 4];
        return i % 4 == 0 ? piece.x : i % 4 == 1 ? piece.y : i % 4 == 2 ? piece.z : piece.w;
    }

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
