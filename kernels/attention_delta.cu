// The first pass of attention's backward: for each query, delta = Σ out ∘ dout over the head, in
// FP32.
//
// A block takes 32 queries of one head. Eight lanes share a query, and each reads 16 bytes at a
// time. It uses no shared memory.
#include "attention_scores.cuh"

constexpr int LANES = 8, QUERIES = 32;

template <class T> DEVICE void delta(const Attention& p, const Gradients& g) {
    constexpr int N = 16 / sizeof(T);
    using Chunk = Run<T, N>;
    const u32 bands = (u32(p.queries) + QUERIES - 1) / QUERIES;
    const Head head{p, blockIdx.x / bands};
    const int query = blockIdx.x % bands * QUERIES + threadIdx.x / LANES;
    const T* out = head.of<const T>(p.out, p.queries).from(query, 0).data;
    const T* dout = head.of<const T>(g.out, p.queries).from(query, 0).data;

    // Lanes past the last query stay, for the shuffles.
    const int size = query < p.queries ? p.head_size : 0;
    f32 sum = 0.0f;
    for (int first = threadIdx.x % LANES * N; first < size; first += LANES * N) {
        // Both paths add in one order, so that alignment does not change the bits.
        if (Chunk::fits(out + first, size - first)) {
            const Chunk x = *reinterpret_cast<const Chunk*>(out + first);
            const Chunk y = *reinterpret_cast<const Chunk*>(dout + first);
#pragma unroll
            for (int i = 0; i < N; i++) {
                sum = fmaf(widen(x.at[i]), widen(y.at[i]), sum);
            }
        } else {
#pragma unroll 1
            for (int i = first; i < min(first + N, size); i++) {
                sum = fmaf(widen(out[i]), widen(dout[i]), sum);
            }
        }
    }
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    }
    if (query < p.queries && threadIdx.x % LANES == 0) {
        head.of(g.delta)[query] = sum;
    }
}

#define DELTA_KERNEL(T)                                                                            \
    KERNEL(QUERIES* LANES) attention_delta_##T(const Attention p, const Gradients g) {             \
        delta<T>(p, g);                                                                            \
    }

DELTA_KERNEL(f32)
DELTA_KERNEL(f16)
DELTA_KERNEL(bf16)
