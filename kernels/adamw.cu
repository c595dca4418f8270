// AdamW for a whole model in three kernels: the squared norm of the gradients, the decision, and
// the update. Nothing goes to the host between them.
//
// Up to 64 tensors travel by value in a table. A block takes one chunk of one tensor, which it
// finds by bisection. Shared memory holds a partial sum per warp.
#include "array.cuh"

constexpr int THREADS = 256, CHUNK = 8192, TABLE = 64;

// These mirror src/optim/step.rs and src/optim/cuda.rs.
struct State {
    f32 loss_scale;
    u32 clean_steps, updates, skipped;
    f32 loss, grad_norm, divisor, clip_factor, step_size, second_correction;
};

struct Settings {
    f32 beta1, beta2, one_minus_beta1, one_minus_beta2, epsilon, clip, batches;
    u32 growth_interval; // 0 for a static scale.
    f32 least_scale, greatest_scale;
};

struct Entry {
    void* weight;
    void* copy; // Null if the weight has no 16-bit copy.
    const f32* grad;
    f32* moments; // All the first, and then all the second.
    u64 len;
    u32 first_chunk;
    f32 decay;
    u32 weight_dtype, copy_dtype;
};

struct Table {
    Entry entries[TABLE];
    u64 count;

    DEVICE const Entry& of_block() const {
        u32 low = 0;
        for (u32 step = TABLE / 2; step > 0; step /= 2) {
            if (low + step < count && entries[low + step].first_chunk <= blockIdx.x)
                low += step;
        }
        return entries[low];
    }
};

// Calls `use` with the offset and the count of each of this thread's packs.
template <class Use> DEVICE void walk(const Entry& entry, Use use) {
    const u64 start = u64(blockIdx.x - entry.first_chunk) * CHUNK,
              end = min(start + CHUNK, entry.len);
    for (u64 at = start + threadIdx.x * PACK; at < end; at += THREADS * PACK)
        use(at, i32(end - at));
}

// Valid in thread 0.
DEVICE f32 block_sum(f32 x) {
    __shared__ f32 shared[THREADS / WARP];
    x = warp_sum(x);
    if (threadIdx.x % WARP == 0)
        shared[threadIdx.x / WARP] = x;
    __syncthreads();
    return warp_sum(threadIdx.x < THREADS / WARP ? shared[threadIdx.x] : 0.0f);
}

// Gradients are unscaled before they are squared, so that no scale overflows the squares.
KERNEL(THREADS)
adamw_squares(const __grid_constant__ Table table, const State* state, f32 batches, f32* squares) {
    const Entry& entry = table.of_block();
    const f32 divisor = state->loss_scale * batches;
    f32 sum = 0;
    walk(entry, [&](u64 at, i32 count) {
        const Pack<f32> grad = load<f32>(entry.grad + at, count);
        EACH(i) sum += (grad[i] / divisor) * (grad[i] / divisor);
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        squares[blockIdx.x] = sum;
}

// 1 − (1 − gap)ⁿ, without the cancellation of forming the power first.
DEVICE f32 correction(f32 gap, u32 n) { return -expm1f(n * log1pf(-gap)); }

// One block. `State::decide` in src/optim/step.rs is the same on the CPU.
KERNEL(THREADS)
adamw_decide(State* state, Settings settings, const f32* squares, u32 chunks, const f32* loss,
             const f32* rate) {
    f32 sum = 0;
    for (u32 chunk = threadIdx.x; chunk < chunks; chunk += THREADS)
        sum += squares[chunk];
    sum = block_sum(sum);
    if (threadIdx.x != 0)
        return;
    State s = *state;
    s.loss = *loss / settings.batches;
    s.grad_norm = sqrtf(sum);
    s.divisor = s.loss_scale * settings.batches;
    s.skipped = !isfinite(s.grad_norm);
    s.clean_steps = s.skipped ? 0 : s.clean_steps + 1;
    if (!s.skipped) {
        s.updates += 1;
        s.clip_factor =
            settings.clip > 0 && s.grad_norm > settings.clip ? settings.clip / s.grad_norm : 1.0f;
        s.step_size = *rate / correction(settings.one_minus_beta1, s.updates);
        s.second_correction = 1.0f / correction(settings.one_minus_beta2, s.updates);
    }
    if (settings.growth_interval != 0 && s.skipped) {
        s.loss_scale = fmaxf(s.loss_scale / 2, settings.least_scale);
    } else if (settings.growth_interval != 0 && s.clean_steps == settings.growth_interval) {
        s.loss_scale = fminf(s.loss_scale * 2, settings.greatest_scale);
        s.clean_steps = 0;
    }
    *state = s;
}

KERNEL(THREADS)
adamw_update(const __grid_constant__ Table table, const State* state, Settings settings,
             const f32* rate) {
    const State s = *state;
    if (s.skipped)
        return;
    const Entry entry = table.of_block();
    const Floats weights = {entry.weight, DType(entry.weight_dtype)},
                 copy = {entry.copy, DType(entry.copy_dtype)};
    const f32 shrink = 1.0f - *rate * entry.decay;
    walk(entry, [&](u64 at, i32 count) {
        f32 *first = entry.moments + at, *second = first + entry.len;
        const Pack<f32> grad = load<f32>(entry.grad + at, count);
        Pack<f32> w = weights.load(at, count), m = load<f32>(first, count),
                  v = load<f32>(second, count);
        EACH(i) {
            const f32 g = grad[i] / s.divisor * s.clip_factor;
            m[i] = settings.beta1 * m[i] + settings.one_minus_beta1 * g;
            v[i] = settings.beta2 * v[i] + settings.one_minus_beta2 * g * g;
            w[i] = w[i] * shrink -
                   s.step_size * m[i] / (sqrtf(v[i] * s.second_correction) + settings.epsilon);
        }
        store(first, m, count);
        store(second, v, count);
        weights.store(at, w, count);
        if (entry.copy != nullptr)
            copy.store(at, w, count);
    });
}
