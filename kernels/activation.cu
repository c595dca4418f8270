// Both gradients of activation(gate)·up in FP32, from one read of three contiguous tensors.
//
// A thread takes one pack of each tensor, and issues its three loads before it uses any. The
// kernels use no shared memory.
#include "activation.cuh"
#include "packs.cuh"

constexpr int THREADS = 256;

// It mirrors `Args` in src/ops/activation/. All the tensors have one dtype.
struct Args {
    const void* grad;
    const void* gate;
    const void* up;
    void* dgate;
    void* dup;
    DType dtype;
    u64 activation;
    u64 packs;
};

template <class Bits> DEVICE void gate_grad(const Args& args) {
    const u64 at = u64(blockIdx.x) * THREADS + threadIdx.x;
    if (at >= args.packs)
        return;
    const Bits bits[] = {load_pack<Bits>(args.grad, at), load_pack<Bits>(args.gate, at),
                         load_pack<Bits>(args.up, at)};
    const Pack<f32> grad = unpack(bits[0], args.dtype);
    const Pack<f32> gate = unpack(bits[1], args.dtype);
    const Pack<f32> up = unpack(bits[2], args.dtype);
    Pack<f32> dgate;
    Pack<f32> dup;
    visit<f32>(Activation(args.activation), [&](auto activate) {
        EACH(i) {
            const ValueAndSlope activated = activate(gate[i]);
            dgate[i] = grad[i] * up[i] * activated.slope;
            dup[i] = grad[i] * activated.value;
        }
    });
    store_pack(args.dgate, at, pack<Bits>(dgate, args.dtype));
    store_pack(args.dup, at, pack<Bits>(dup, args.dtype));
}

// A kernel's name gives the bits in an element.
KERNEL(THREADS) gate_grad_32(const Args args) { gate_grad<uint4>(args); }
KERNEL(THREADS) gate_grad_16(const Args args) { gate_grad<uint2>(args); }
