// Applies dropout to a contiguous tensor.
//
// A thread takes one pack of N elements. Element i uses word i % 4 of Philox block i / 4, so the
// mask does not depend on N. The kernels use no shared memory.
#include "array.cuh"
#include "philox.cuh"

template <int N> DEVICE void dropout(FloatArray x, FloatArray out, u64 len, const Mask& mask) {
    const u64 at = (u64(blockIdx.x) * blockDim.x + threadIdx.x) * N;
    if (at >= len)
        return;
    Pack<f32, N> values = x.load<f32, N>(at, len - at);
    EACH_OF(four, N / 4) {
        const uint4 words = mask.words(at / 4 + four);
        const Pack<u32> word = {words.x, words.y, words.z, words.w};
        EACH(i) values[4 * four + i] *= mask.factor(word[i]);
    }
    out.store(at, values, len - at);
}

KERNEL(256) dropout_4(FloatArray x, FloatArray out, u64 len, Mask mask) {
    dropout<4>(x, out, len, mask.with_offset());
}
KERNEL(256) dropout_8(FloatArray x, FloatArray out, u64 len, Mask mask) {
    dropout<8>(x, out, len, mask.with_offset());
}
