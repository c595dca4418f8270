// Dropout of a contiguous tensor. A thread takes four elements, and the four words of the Philox
// block with its own number. No shared memory.
#include "array.cuh"
#include "philox.cuh"

KERNEL(256) dropout(Floats x, Floats out, u64 len, Mask mask) {
    const u64 block = u64(blockIdx.x) * blockDim.x + threadIdx.x, at = block * PACK;
    if (at >= len)
        return;
    Pack<f32> values = x.load(at, len - at);
    const uint4 words = mask.words(block);
    const Pack<u32> word = {words.x, words.y, words.z, words.w};
    EACH(i) values[i] *= mask.factor(word[i]);
    out.store(at, values, len - at);
}
