// An optimizer's step for a whole model in three kernels: the squared norm of the gradients, the
// decision, and the update by AdamW or SGD. Nothing goes to the host between them.
//
// Up to 56 tensors travel by value in a table. A block takes one chunk of one tensor, which it
// finds by bisection. Shared memory holds a partial sum per warp.
#include "round.cuh"

constexpr int THREADS = 256, CHUNK = 8192, TABLE = 56, DRAWS = 3;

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
    void* moments; // All the first, and then all the second.
    void* carry;   // Null, or what Kahan summation still owes the weight, in its dtype.
    u64 len;
    u32 first_chunk;
    f32 decay;
    u32 missed;
    u8 weight_dtype, copy_dtype, moments_dtype;
};

struct Update {
    Rule rule;
    Rounder weights, moments; // With the draws of update 0.
    // Null unless the step is audited. By chunk, Σ|δ| and the movement along δ; and by element, δ
    // and what rounding left of it.
    float2* totals;
    f32 *intended, *achieved;
    u64 first_chunk; // Of this launch, among all of the step.
};

struct Table {
    Entry entries[TABLE];
    u64 count;

    DEVICE const Entry& of_block() const {
        u32 low = 0;
        for (u32 step = 32; step > 0; step /= 2) {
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

// `intend` takes an element's weight, true gradient and moments, moves the moments, and gives the
// update δ. One kernel serves every recipe, audited or not, so that an audit can change no bit.
template <class Intend>
DEVICE void update(const Entry& entry, const State& s, const Update& job, Intend intend) {
    const Floats weights = {entry.weight, DType(entry.weight_dtype)},
                 copy = {entry.copy, DType(entry.copy_dtype)}, carry = {entry.carry, weights.dtype},
                 moments = {entry.moments, DType(entry.moments_dtype)};
    const u64 draws = u64(DRAWS) * s.updates;
    f32 asked = 0, gone = 0;
    walk(entry, [&](u64 at, i32 count) {
        const u64 place = (job.first_chunk + entry.first_chunk) * CHUNK + at;
        const i32 of_first = job.rule.moments > 0 ? count : 0,
                  of_second = job.rule.moments > 1 ? count : 0;
        const Pack<f32> grad = load<f32>(entry.grad + at, count), w = weights.load(at, count),
                        owed = carry.load(at, entry.carry ? count : 0);
        Pack<f32> m = moments.load(at, of_first), v = moments.load(entry.len + at, of_second);
        Pack<f32> delta, moved, next;
        EACH(i) {
            delta[i] = intend(w[i], grad[i] / s.used_scale * s.factor, m[i], v[i]);
            next[i] = __fadd_rn(w[i], __fadd_rn(delta[i], owed[i]));
        }
        moments.store(at, job.moments.after(draws).round(m, place), of_first);
        moments.store(entry.len + at, job.moments.after(draws + 1).round(v, place), of_second);
        next = job.weights.after(draws).round(next, place);
        weights.store(at, next, count);
        if (entry.copy)
            copy.store(at, next, count);
        EACH(i) moved[i] = next[i] - w[i];
        if (entry.carry) {
            Pack<f32> left;
            EACH(i) {
                left[i] = job.weights.lattice.round(__fadd_rn(delta[i], owed[i]) - moved[i]);
                moved[i] += left[i] - owed[i];
            }
            carry.store(at, left, count);
        }
        EACH(i) asked += fabsf(delta[i]), gone += delta[i] < 0 ? -moved[i] : moved[i];
        if (job.intended) {
            store(job.intended + place, delta, count);
            store(job.achieved + place, moved, count);
        }
    });
    if (!job.totals)
        return;
    asked = block_sum(asked);
    __syncthreads(); // The second sum uses the same shared memory.
    gone = block_sum(gone);
    if (threadIdx.x == 0)
        job.totals[job.first_chunk + blockIdx.x] = {asked, gone};
}

KERNEL(THREADS)
adamw(const __grid_constant__ Table table, const State* state, const Update job, const f32* rate) {
    const State s = *state;
    if (s.skipped)
        return;
    const Entry entry = table.of_block();
    const Rule& rule = job.rule;
    // 1 − βⁿ, without the cancellation of forming the power first.
    const auto correction = [&](f32 gap) {
        return -expm1f((s.updates - entry.missed) * log1pf(-gap));
    };
    const f32 step = *rate / correction(rule.gaps[0]), second = 1.0f / correction(rule.gaps[1]);
    const f32 decay = *rate * entry.decay;
    update(entry, s, job, [&](f32 w, f32 g, f32& m, f32& v) {
        m = rule.betas[0] * m + rule.gaps[0] * g;
        v = rule.betas[1] * v + rule.gaps[1] * g * g;
        return -(decay * w + step * m / (sqrtf(v * second) + rule.epsilon));
    });
}

KERNEL(THREADS)
sgd(const __grid_constant__ Table table, const State* state, const Update job, const f32* rate) {
    const State s = *state;
    if (s.skipped)
        return;
    const Entry entry = table.of_block();
    const f32 step = *rate;
    update(entry, s, job, [&](f32 w, f32 g, f32& m, f32&) {
        m = job.rule.betas[0] * m + (g + entry.decay * w);
        return -step * m;
    });
}
