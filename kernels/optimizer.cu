// An optimizer step for a whole model, in three kernels. `grad_squares` sums the squares of the
// gradients. `decide_step` decides on clipping, skipping and the loss scale. `adamw` or `sgd` then
// updates the weights. The host does not wait for any result between them. For moments in 8 or 4
// bits, `adamw_packed` and `sgd_packed` take the place of those two. Muon updates with `nesterov`
// or `nesterov_packed`, and after its matrix products with `descent`.
//
// These are multi-tensor kernels: a table of up to TABLE tensors is passed by value. A block takes
// CHUNK elements of one tensor, which it finds in the table by binary search. Shared memory holds
// one partial sum for each warp, and in the packed kernels a `PackingMemory`.
#include "moments.cuh"

constexpr int THREADS = 256;
constexpr int CHUNK = 8192;
constexpr int TABLE = 56;
// This many blocks of a packed kernel fit on a multiprocessor, so that some run while others wait
// at a barrier. Without the bound, ptxas takes 128 registers and still spills.
constexpr int PACKED_BLOCKS = 3;
// Each update takes this many random draws for stochastic rounding.
constexpr int DRAWS = 3;

// The structs below mirror those in src/optim/.
//
// `State` stays on the device between steps. `clean_steps` counts the steps since the last overflow
// or growth of the scale. The fields from `skipped` on describe the latest step: a true, clipped
// gradient is the stored one ÷ `used_scale` × `factor`.
struct State {
    f32 loss_scale;
    u32 clean_steps;
    u32 updates;
    u32 skipped;
    f32 loss;
    f32 grad_norm;
    f32 used_scale;
    f32 factor;
};

struct Settings {
    // The largest gradient norm, or 0 for no clipping.
    f32 clip;
    // The summed weights of the micro-batches.
    f32 batches;
    // The loss scale doubles after this many clean steps. For a static scale, this is 0.
    u32 growth_interval;
    f32 least_scale;
    f32 greatest_scale;
};

struct Rule {
    // The number of moments: 2 for AdamW, 1 for Muon and for SGD with momentum, or else 0.
    u32 moments;
    f32 betas[2];
    f32 one_minus_betas[2];
    f32 epsilon;
};

// One parameter's tensors, all of which are contiguous.
struct Entry {
    void* weight;
    void* copy; // The weight's 16-bit copy, or null if it has none.
    const f32* grad;
    void* moments; // These are `PackedMoments` if their dtype is U8, and otherwise `FloatMoments`.
    // The Kahan compensation, in the weight's dtype. It holds the part of earlier updates that
    // rounding lost. It is null without Kahan summation.
    void* compensation;
    u64 len;
    // The index of the first block that works on this tensor.
    u32 first_chunk;
    f32 decay;
    // The number of updates in which this parameter had no gradient. Adam's bias corrections leave
    // them out.
    u32 missed;
    u8 weight_dtype, copy_dtype, moments_dtype;
};

struct Update {
    Rule rule;
    // These round the weights and the moments. Their random streams are those of update 0.
    Rounder weights;
    Rounder moments;
    // These three are null unless the step collects statistics. With δ as the intended update,
    // `stats` receives each chunk's Σ|δ| and the distance that its weights moved in the direction
    // of δ. For each element, `intended` receives δ, and `achieved` receives the change that
    // survived rounding.
    float2* stats;
    f32* intended;
    f32* achieved;
    // The index of this launch's first chunk among all the chunks of the step.
    u64 first_chunk;
};

struct Table {
    Entry entries[TABLE];
    u64 count;

    DEVICE const Entry& entry_of_block() const {
        u32 low = 0;
        for (u32 step = 32; step > 0; step /= 2) {
            if (low + step < count && entries[low + step].first_chunk <= blockIdx.x)
                low += step;
        }
        return entries[low];
    }
};

// Calls use(offset, count) for each of this thread's packs, where `count` is the number of elements
// left in the chunk. With TOGETHER, all threads make the same number of calls, so `use` may have a
// barrier, and `count` may be 0 or less.
template <bool TOGETHER = false, class Use> DEVICE void for_each_pack(const Entry& entry, Use use) {
    const u64 start = u64(blockIdx.x - entry.first_chunk) * CHUNK;
    const u64 end = min(start + CHUNK, entry.len);
    const u64 stop = TOGETHER ? end + threadIdx.x * PACK : end;
    for (u64 at = start + threadIdx.x * PACK; at < stop; at += THREADS * PACK)
        use(at, i32(end - at));
}

// Sums `x` over the block. Only the first warp gets the result.
DEVICE f32 block_sum(f32 x) {
    __shared__ f32 shared[THREADS / WARP];
    x = warp_sum(x);
    if (lane_index() == 0)
        shared[threadIdx.x / WARP] = x;
    __syncthreads();
    return warp_sum(threadIdx.x < THREADS / WARP ? shared[threadIdx.x] : 0.0f);
}

// Writes each chunk's sum of squared gradients. The gradients are unscaled before they are squared,
// so that a large loss scale cannot overflow the squares.
KERNEL(THREADS)
grad_squares(const __grid_constant__ Table table, const State* state, f32* squares) {
    const Entry& entry = table.entry_of_block();
    const f32 divisor = state->loss_scale;
    f32 sum = 0;
    for_each_pack(entry, [&](u64 at, i32 count) {
        const Pack<f32> grad = load<f32>(entry.grad + at, count);
        EACH(i) sum += (grad[i] / divisor) * (grad[i] / divisor);
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        squares[blockIdx.x] = sum;
}

// Computes the gradient norm, decides whether to skip the update, and adjusts the loss scale. It
// runs as a single block. The CPU does the same in src/optim/.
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

// Applies an update rule to this block's chunk. `compute_update(w, g, m, v)` takes an element's
// weight, true gradient and moments. It updates the moments in place, and returns the update δ. The
// same kernel serves a recipe with and without statistics, so collecting them cannot change any
// bit.
template <class Moments, class ComputeUpdate>
DEVICE void update(const Entry& entry, const State& s, const Update& args, const Moments& moments,
                   ComputeUpdate compute_update) {
    const FloatArray weights = {entry.weight, DType(entry.weight_dtype)};
    const FloatArray copy = {entry.copy, DType(entry.copy_dtype)};
    const FloatArray compensation = {entry.compensation, weights.dtype};
    const u64 draws = u64(DRAWS) * s.updates;
    f32 intended_total = 0;
    f32 achieved_total = 0;
    for_each_pack<Moments::IS_PACKED>(entry, [&](u64 at, i32 count) {
        const u64 index = (args.first_chunk + entry.first_chunk) * CHUNK + at;
        const i32 m_count = args.rule.moments > 0 ? count : 0;
        const i32 v_count = args.rule.moments > 1 ? count : 0;
        const Pack<f32> grad = load<f32>(entry.grad + at, count);
        const Pack<f32> w = weights.load(at, count);
        const Pack<f32> old_compensation = compensation.load(at, entry.compensation ? count : 0);
        Pack<f32> m = moments.load(0, at, m_count);
        Pack<f32> v = moments.load(1, at, v_count);
        Pack<f32> delta, achieved, next;
        EACH(i) {
            const f32 g = moments.times(grad[i] / s.used_scale, s.factor);
            delta[i] = compute_update(w[i], g, m[i], v[i]);
            next[i] = __fadd_rn(w[i], __fadd_rn(delta[i], old_compensation[i]));
        }
        const auto rounded = [&](const Pack<f32>& x, u64 draw) {
            return Moments::IS_PACKED ? x : args.moments.after(draws + draw).round(x, index);
        };
        moments.store(0, at, rounded(m, 0), m_count);
        moments.store(1, at, rounded(v, 1), v_count);
        next = args.weights.after(draws).round(next, index);
        weights.store(at, next, count);
        if (entry.copy)
            copy.store(at, next, count);
        EACH(i) achieved[i] = next[i] - w[i];
        if (entry.compensation) {
            Pack<f32> new_compensation;
            EACH(i) {
                new_compensation[i] = args.weights.format.round(
                    __fadd_rn(delta[i], old_compensation[i]) - achieved[i]);
                achieved[i] += new_compensation[i] - old_compensation[i];
            }
            compensation.store(at, new_compensation, count);
        }
        EACH(i) {
            intended_total += fabsf(delta[i]);
            achieved_total += delta[i] < 0 ? -achieved[i] : achieved[i];
        }
        if (args.intended) {
            store(args.intended + index, delta, count);
            store(args.achieved + index, achieved, count);
        }
    });
    if (!args.stats)
        return;
    intended_total = block_sum(intended_total);
    __syncthreads(); // The second sum uses the same shared memory.
    achieved_total = block_sum(achieved_total);
    if (threadIdx.x == 0)
        args.stats[args.first_chunk + blockIdx.x] = {intended_total, achieved_total};
}

template <class Moments>
DEVICE void apply_adamw(const Entry& entry, const State& s, const Update& args, f32 rate,
                        const Moments& moments) {
    const Rule& rule = args.rule;
    // Returns the bias correction 1 − βⁿ. Computing the power first would cause cancellation.
    const auto correction = [&](f32 one_minus_beta) {
        return -expm1f((s.updates - entry.missed) * log1pf(-one_minus_beta));
    };
    const f32 step = rate / correction(rule.one_minus_betas[0]);
    const f32 second = 1.0f / correction(rule.one_minus_betas[1]);
    const f32 decay = rate * entry.decay;
    update(entry, s, args, moments, [&](f32 w, f32 g, f32& m, f32& v) {
        m = moments.times(rule.betas[0], m) + moments.times(rule.one_minus_betas[0], g);
        v = moments.times(rule.betas[1], v) + moments.times(rule.one_minus_betas[1] * g, g);
        return -(decay * w + step * m / (sqrtf(v * second) + rule.epsilon));
    });
}

template <class Moments>
DEVICE void apply_sgd(const Entry& entry, const State& s, const Update& args, f32 rate,
                      const Moments& moments) {
    update(entry, s, args, moments, [&](f32 w, f32 g, f32& m, f32&) {
        m = moments.times(args.rule.betas[0], m) + (g + moments.times(entry.decay, w));
        return -rate * m;
    });
}

// Updates Muon's momentum, and adds Nesterov's step to the zeros that stand in for the weight.
template <class Moments>
DEVICE void apply_nesterov(Entry entry, const State& s, const Update& args,
                           const Moments& moments) {
    // The host gives these values too. As constants they save registers, so that nothing spills.
    entry.weight_dtype = u8(DType::F32);
    entry.copy = nullptr;
    entry.compensation = nullptr;
    update(entry, s, args, moments, [&](f32, f32 g, f32& m, f32&) {
        const f32 fresh = moments.times(args.rule.one_minus_betas[0], g);
        m = moments.times(args.rule.betas[0], m) + fresh;
        return moments.times(args.rule.betas[0], m) + fresh;
    });
}

DEVICE FloatMoments float_moments(const Entry& entry) {
    return {{entry.moments, DType(entry.moments_dtype)}, entry.len};
}

KERNEL(THREADS)
adamw(const __grid_constant__ Table table, const State* state, const Update args, const f32* rate) {
    const State s = *state;
    if (s.skipped)
        return;
    const Entry entry = table.entry_of_block();
    apply_adamw(entry, s, args, *rate, float_moments(entry));
}

KERNEL(THREADS)
sgd(const __grid_constant__ Table table, const State* state, const Update args, const f32* rate) {
    const State s = *state;
    if (s.skipped)
        return;
    const Entry entry = table.entry_of_block();
    apply_sgd(entry, s, args, *rate, float_moments(entry));
}

KERNEL(THREADS)
nesterov(const __grid_constant__ Table table, const State* state, const Update args, const f32*) {
    const State s = *state;
    if (s.skipped)
        return;
    const Entry entry = table.entry_of_block();
    apply_nesterov(entry, s, args, float_moments(entry));
}

// Runs SGD without momentum, along a direction that needs no unscaling or clipping.
KERNEL(THREADS)
descent(const __grid_constant__ Table table, const State* state, const Update args,
        const f32* rate) {
    State s = *state;
    if (s.skipped)
        return;
    s.used_scale = 1;
    s.factor = 1;
    const Entry entry = table.entry_of_block();
    apply_sgd(entry, s, args, *rate, float_moments(entry));
}

// Calls apply(entry, state, moments) for this block's chunk, unless the step is skipped. Tensors
// that are too small to pack share the launch. Unless `counts` is null, it receives each packed
// chunk's `PackingMemory::counts`.
template <class Apply>
DEVICE void with_packing(const Table& table, const State* state, const Update& args, u32 bits,
                         u32* counts, Apply apply) {
    __shared__ PackingMemory<CHUNK> shared;
    const State s = *state;
    if (s.skipped)
        return;
    const Entry entry = table.entry_of_block();
    if (DType(entry.moments_dtype) != DType::U8)
        return apply(entry, s, float_moments(entry));
    shared.prepare(bits);
    u8* data = static_cast<u8*>(entry.moments);
    const bool is_counting = counts != nullptr;
    apply(entry, s,
          PackedMoments<CHUNK>{data, entry.len, args.rule.moments, bits, is_counting, shared});
    if (!is_counting)
        return;
    __syncthreads();
    counts += (args.first_chunk + blockIdx.x) * 2 * COUNTS;
    for (u32 i = threadIdx.x; i < 2 * COUNTS; i += THREADS)
        counts[i] = shared.counts[i / COUNTS][i % COUNTS];
}

KERNEL(THREADS, PACKED_BLOCKS)
adamw_packed(const __grid_constant__ Table table, const State* state, const Update args,
             const f32* rate, u32 bits, u32* counts) {
    const auto apply = [&](const Entry& entry, const State& s, const auto& moments) {
        apply_adamw(entry, s, args, *rate, moments);
    };
    with_packing(table, state, args, bits, counts, apply);
}

KERNEL(THREADS, PACKED_BLOCKS)
sgd_packed(const __grid_constant__ Table table, const State* state, const Update args,
           const f32* rate, u32 bits, u32* counts) {
    const auto apply = [&](const Entry& entry, const State& s, const auto& moments) {
        apply_sgd(entry, s, args, *rate, moments);
    };
    with_packing(table, state, args, bits, counts, apply);
}

KERNEL(THREADS, PACKED_BLOCKS)
nesterov_packed(const __grid_constant__ Table table, const State* state, const Update args,
                const f32*, u32 bits, u32* counts) {
    const auto apply = [&](const Entry& entry, const State& s, const auto& moments) {
        apply_nesterov(entry, s, args, moments);
    };
    with_packing(table, state, args, bits, counts, apply);
}
