// Pairs of kernels: NAME_right is correct, and NAME_wrong has one mistake. Each runs as one block
// of 64 threads on an array of 64 words, and the right one reverses the array.

#define TWINS(name)                                                                                \
    template <bool WRONG> __device__ __forceinline__ void name(unsigned* x, unsigned t);           \
    extern "C" __global__ void name##_right(unsigned* x) { name<false>(x, threadIdx.x); }          \
    extern "C" __global__ void name##_wrong(unsigned* x) { name<true>(x, threadIdx.x); }           \
    template <bool WRONG> __device__ __forceinline__ void name(unsigned* x, unsigned t)

__device__ __forceinline__ void reverse(unsigned* x, unsigned t, unsigned value) {
    __syncthreads();
    x[63 - t] = value;
}

__device__ __forceinline__ void copy_async(volatile unsigned* to, const unsigned* from) {
    const unsigned address = __cvta_generic_to_shared(const_cast<unsigned*>(to));
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(from) : "memory");
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING> __device__ __forceinline__ void wait_async() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

TWINS(read_after_write) {
    __shared__ unsigned s[64];
    s[t] = x[t];
    if (!WRONG)
        __syncthreads();
    x[t] = s[63 - t];
}

TWINS(write_after_read) {
    __shared__ volatile unsigned s[64];
    s[t] = x[t];
    __syncthreads();
    x[t] = s[63 - t];
    if (!WRONG)
        __syncthreads();
    s[t] = 0;
}

// Every thread reads the word that thread 0 then writes.
TWINS(write_after_broadcast) {
    __shared__ volatile unsigned s;
    if (t == 0)
        s = 0;
    __syncthreads();
    const unsigned value = x[t] + s;
    WRONG ? __syncwarp() : __syncthreads();
    if (t == 0)
        s = 1;
    reverse(x, t, value);
}

TWINS(lanes) {
    __shared__ volatile unsigned short s[64];
    s[t] = x[t];
    if (!WRONG)
        __syncwarp();
    reverse(x, t ^ 1, s[t ^ 1]);
}

TWINS(async_wait) {
    __shared__ volatile unsigned first[64], second[64];
    copy_async(first + t, x + t);
    copy_async(second + t, x + t);
    wait_async<1>();
    __syncthreads();
    x[t] = (WRONG ? second : first)[63 - t];
}

// A wait covers only the copies of its own thread.
TWINS(async_barrier) {
    __shared__ volatile unsigned s[64];
    copy_async(s + t, x + t);
    if (WRONG)
        __syncthreads();
    wait_async<0>();
    if (!WRONG)
        __syncthreads();
    x[t] = s[63 - t];
}

TWINS(global_overrun) { reverse(x, t, x[t + WRONG]); }

TWINS(shared_overrun) {
    __shared__ volatile unsigned s[64], neighbour[64];
    neighbour[t] = 0;
    s[t + WRONG] = x[t];
    reverse(x, t, s[t + WRONG]);
}

TWINS(local_overrun) {
    volatile unsigned values[4];
    const unsigned index = x[t] % 4 + WRONG;
    values[index] = x[t];
    reverse(x, t, values[index]);
}

TWINS(misaligned) {
    const uint2 pair = *reinterpret_cast<uint2*>(x + (WRONG ? t / 2 : t & ~1));
    reverse(x, t, t % 2 ? pair.y : pair.x);
}

TWINS(divergent_barrier) {
    const unsigned value = x[t];
    if (!WRONG || t % 2) {
        __syncthreads();
    } else {
        __syncwarp();
    }
    x[63 - t] = value;
}

TWINS(different_barriers) {
    const unsigned value = x[t];
    if (WRONG && t < 32)
        asm volatile("bar.sync 1;");
    reverse(x, t, value);
}

TWINS(exited_lanes) {
    const unsigned value = x[t];
    __syncthreads();
    if (WRONG && t % 32 == 5)
        return;
    x[63 - (t ^ 1)] = __shfl_xor_sync(~0u, value, 1);
}

TWINS(endless_loop) {
    while (WRONG && static_cast<volatile unsigned*>(x)[0] == 0) {
    }
    reverse(x, t, x[t]);
}

TWINS(trap) {
    if (WRONG && t == 37)
        __trap();
    reverse(x, t, x[t]);
}

// The rest have no twins.

extern "C" __global__ void read_fresh_shared(float* x) {
    __shared__ volatile float s[32];
    x[blockIdx.x * 32 + threadIdx.x] = s[threadIdx.x];
    s[threadIdx.x] = 1;
}

extern "C" __global__ void take_turns(unsigned* x) {
    if (threadIdx.x % 32 == 0)
        x[1 + atomicAdd(x, 1)] = blockIdx.x * 32 + threadIdx.x / 32;
}

extern "C" __global__ void __launch_bounds__(128) bounded(unsigned* x) {
    extern __shared__ volatile unsigned dynamic[];
    if (threadIdx.x == 0 && x[0] > 0)
        dynamic[x[0] - 1] = 0;
}

extern "C" __global__ void many_registers(volatile unsigned* x) {
    unsigned values[100];
#pragma unroll
    for (int i = 0; i < 100; i++)
        values[i] = x[i];
#pragma unroll
    for (int i = 0; i < 100; i++)
        x[i] = values[i];
}
