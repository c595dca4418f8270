// Aligned packs of floats, for kernels that keep several loads in flight.
//
// A pack is loaded as raw bits and unpacked later, so that a thread can issue all its loads before
// it waits for the first. The type `Bits` fixes the size of the access at compile time:
//
//     uint4   four FP32 numbers
//     uint2   four 16-bit numbers, whose format the tensor's dtype gives when they are unpacked
//     f32     one FP32 number, for rows that are not aligned
#pragma once

#include "array.cuh"

// The number of elements in a pack.
template <class Bits> constexpr int PACK_LENGTH = sizeof(Bits) == sizeof(f32) ? 1 : PACK;
template <class Bits> using Unpacked = Pack<f32, PACK_LENGTH<Bits>>;

// Loads pack number `index` of an array. If it is not `wanted`, the result is zeros.
template <class Bits> DEVICE Bits load_pack(const void* data, u64 index, bool wanted = true) {
    Bits bits = {};
    if (wanted)
        bits = static_cast<const Bits*>(data)[index];
    return bits;
}

template <class Bits> DEVICE void store_pack(void* data, u64 index, Bits bits) {
    static_cast<Bits*>(data)[index] = bits;
}

template <class To, class From> DEVICE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof(to));
    return to;
}

// Widens the two 16-bit numbers in a 32-bit word.
DEVICE float2 unpack_pair(u32 word, DType dtype) {
    if (dtype == DType::F16)
        return __half22float2(bit_cast<__half2>(word));
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
}

// Rounds two numbers to nearest, and puts them in the halves of a 32-bit word.
DEVICE u32 pack_pair(f32 low, f32 high, DType dtype) {
    if (dtype == DType::F16)
        return bit_cast<u32>(__floats2half2_rn(low, high));
    return bit_cast<u32>(__floats2bfloat162_rn(low, high));
}

template <class Bits> DEVICE Unpacked<Bits> unpack(Bits bits, DType dtype = DType::F32) {
    if constexpr (sizeof(Bits) == sizeof(uint2)) {
        const float2 low = unpack_pair(bits.x, dtype);
        const float2 high = unpack_pair(bits.y, dtype);
        return {low.x, low.y, high.x, high.y};
    } else {
        return bit_cast<Unpacked<Bits>>(bits);
    }
}

template <class Bits> DEVICE Bits pack(Unpacked<Bits> values, DType dtype = DType::F32) {
    if constexpr (sizeof(Bits) == sizeof(uint2)) {
        return {pack_pair(values[0], values[1], dtype), pack_pair(values[2], values[3], dtype)};
    } else {
        return bit_cast<Bits>(values);
    }
}
