// An optimizer's step for a whole model in three kernels: the squared norm of the gradients, the
// decision, and the update by AdamW or SGD. Nothing goes to the host between them.
//
// Up to 64 tensors travel by value in a table. A block takes one chunk of one tensor, which it
// finds by bisection. Shared memory holds a partial sum per warp.
#include "array.cuh"

constexpr int THREADS = 256, CHUNK = 8192, TABLE = 64;

// These mirror src/optim/step.rs and src/optim/cuda.rs.
struct State {
    f32 loss_scale;
    u32 clean_steps, updates, skipped;
    f32 loss, grad_norm, used_scale, factor;
};

struct Settings {
    f32 clip, batches;
    u32 growth_interval; // 0 for a static scale.
    f32 least_scale, greatest_scale;
};

struct Rule {
    u32 moments;
    f32 betas[2], gaps[2], epsilon; // A gap is 1 − β.
};

struct Entry {
    void* weight;
    void* copy; // Null if the weight has no 16-bit copy.
    const f32* grad;
    f32* moments; // All the first, and then all the second.
    u64 len;
    u32 first_chunk;
    f32 decay;
    u32 missed;
    unsigned short weight_dtype, copy_dtype;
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
grad_squares(const __grid_constant__ Table table, const State* state, f32* squares) {
    const Entry& entry = table.of_block();
    const f32 divisor = state->loss_scale;
    f32 sum = 0;
    walk(entry, [&](u64 at, i32 count) {
        const Pack<f32> grad = load<f32>(entry.grad + at, count);
        EACH(i) sum += (grad[i] / divisor) * (grad[i] / divisor);
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        squares[blockIdx.x] = sum;
}

// One block. `State::decide` in src/optim/step.rs is the same on the CPU.
KERNEL(THREADS)
decide_step(State* state, Settings settings, const f32* squares, u32 chunks, const f32* loss) {
    f32 sum = 0;
    for (u32 chunk = threadIdx.x; chunk < chunks; chunk += THREADS)
        sum += squares[chunk];
    sum = block_sum(sum);
    if (threadIdx.x != 0)
        return;
    State s = *state;
    s.loss = *loss / settings.batches;
    s.grad_norm = sqrtf(sum) / settings.batches;
    s.used_scale = s.loss_scale;
    const bool clipped = settings.clip > 0 && s.grad_norm > settings.clip;
    s.factor = (clipped ? settings.clip / s.grad_norm : 1.0f) / settings.batches;
    s.skipped = !isfinite(s.grad_norm);
    s.updates += !s.skipped;
    s.clean_steps = s.skipped ? 0 : s.clean_steps + 1;
    if (settings.growth_interval != 0 && s.skipped) {
        s.loss_scale = fmaxf(s.loss_scale / 2, settings.least_scale);
    } else if (settings.growth_interval != 0 && s.clean_steps == settings.growth_interval) {
        s.loss_scale = fminf(s.loss_scale * 2, settings.greatest_scale);
        s.clean_steps = 0;
    }
    *state = s;
}

// Loads each element's weight, true gradient and moments, lets `move` change them, and stores them.
template <class Move>
DEVICE void update(const Entry& entry, const State& s, u32 moments, Move move) {
    const Floats weights = {entry.weight, DType(entry.weight_dtype)},
                 copy = {entry.copy, DType(entry.copy_dtype)};
    walk(entry, [&](u64 at, i32 count) {
        f32 *first = entry.moments + at, *second = first + entry.len;
        const i32 of_first = moments > 0 ? count : 0, of_second = moments > 1 ? count : 0;
        const Pack<f32> grad = load<f32>(entry.grad + at, count);
        Pack<f32> w = weights.load(at, count), m = load<f32>(first, of_first),
                  v = load<f32>(second, of_second);
        EACH(i) move(w[i], grad[i] / s.used_scale * s.factor, m[i], v[i]);
        store(first, m, of_first);
        store(second, v, of_second);
        weights.store(at, w, count);
        if (entry.copy != nullptr)
            copy.store(at, w, count);
    });
}

KERNEL(THREADS)
adamw(const __grid_constant__ Table table, const State* state, Rule rule, const f32* rate) {
    const State s = *state;
    if (s.skipped)
        return;
    const Entry entry = table.of_block();
    // 1 − βⁿ, without the cancellation of forming the power first.
    const auto correction = [&](f32 gap) {
        return -expm1f((s.updates - entry.missed) * log1pf(-gap));
    };
    const f32 step = *rate / correction(rule.gaps[0]), second = 1.0f / correction(rule.gaps[1]);
    const f32 shrink = 1.0f - *rate * entry.decay;
    update(entry, s, 2, [&](f32& w, f32 g, f32& m, f32& v) {
        m = rule.betas[0] * m + rule.gaps[0] * g;
        v = rule.betas[1] * v + rule.gaps[1] * g * g;
        w = w * shrink - step * m / (sqrtf(v * second) + rule.epsilon);
    });
}

KERNEL(THREADS)
sgd(const __grid_constant__ Table table, const State* state, Rule rule, const f32* rate) {
    const State s = *state;
    if (s.skipped)
        return;
    const Entry entry = table.of_block();
    const f32 step = *rate;
    update(entry, s, rule.moments, [&](f32& w, f32 g, f32& m, f32&) {
        m = rule.betas[0] * m + (g + entry.decay * w);
        w -= step * m;
    });
}
