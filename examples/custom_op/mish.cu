// Mish, x·tanh(softplus x), and its gradient, in FP32. A thread takes one element.

__device__ float gate(float x) { return tanhf(log1pf(expf(x))); }

extern "C" __global__ void mish(const float* x, float* y, long long len) {
    const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < len)
        y[i] = x[i] * gate(x[i]);
}

extern "C" __global__ void mish_grad(const float* grad, const float* x, float* dx, long long len) {
    const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < len) {
        const float g = gate(x[i]), sigmoid = 1.0f / (1.0f + expf(-x[i]));
        dx[i] = grad[i] * (g + x[i] * (1.0f - g * g) * sigmoid);
    }
}
