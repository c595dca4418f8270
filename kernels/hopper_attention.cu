// Attention on Hopper, for f16 and bf16 heads of up to 256. attention.cuh has the algorithms and
// the map from work to blocks and warps. A head is zero-filled to a DEPTH of 64, 128 or 256.
//
// A warpgroup owns 64 rows, and takes 64 columns a step. It waits for its products twice a step,
// and meanwhile the other warpgroups of the multiprocessor compute their softmax. The launch
// chooses how many warpgroups a block has. They share a ring of stages, which warp 0 has the copy
// engine fill, and each goes at its own pace.
//
//     own[warpgroups][OWN][64][DEPTH]    other[stages][2][64][DEPTH]    barriers    statistics
#include "attention.cuh"
#include "hopper_cluster.cuh"

// The maps of q and dout, and of k and v. Their boxes have 64 rows. This mirrors
// src/ops/attention/hopper.rs.
struct Maps {
    TensorMap of_queries[2], of_keys[2];
};

// True in one lane of a whole warp. The compiler then knows that a single thread starts each copy.
DEVICE bool is_elected() {
    u32 elected;
    asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(elected));
    return elected;
}

template <class T, class Tiling> struct HopperEngine {
    static constexpr int DEPTH = Tiling::DEPTH, WIDTH = Tiling::WIDTH, OWN = Tiling::OWN;
    static constexpr int SIDE = 64, BARRIER_BYTES = 128;
    static_assert(Tiling::ROWS == SIDE && Tiling::STEP == SIDE);
    using Scores = typename Tiling::Scores;
    using Result = typename Tiling::Result;
    using Operand = RoundedPatch<T, Tiling>;
    using Tile = SlabTile<SIDE, DEPTH>;

    const Band<Tiling>& band;
    const Maps& maps;
    const u32 stages;
    const u32 key_head;
    // Where this warpgroup's own tiles, the ring and the barriers begin in shared memory.
    const u32 own, ring, barriers;
    // This warpgroup skips the steps past this edge.
    const i32 edge;
    // The stage that this step reads, and the parity of its lap.
    u32 stage = 0, parity = 0;
    // In warp 0, the step to fetch next.
    Step ahead;

    static DEVICE u32 base() { return shared_address(shared_memory); }
    DEVICE Tile own_tile(u32 warpgroup, int i) const {
        return {base() + (warpgroup * OWN + i) * Tile::BYTES};
    }
    DEVICE Tile other_tile(u32 stage, int i) const {
        return {ring + (2 * stage + i) * Tile::BYTES};
    }
    DEVICE Barrier full(u32 stage) const { return {barriers + 16 * stage}; }
    DEVICE Barrier empty(u32 stage) const { return {barriers + 16 * stage + 8}; }
    DEVICE u8* spare_memory() const { return shared_memory + (barriers - base()) + BARRIER_BYTES; }

    DEVICE const TensorMap& map(bool of_keys, int i) const {
        return of_keys ? maps.of_keys[i] : maps.of_queries[i];
    }
    DEVICE uint2 matrix(bool of_keys, u32 member) const {
        return {of_keys ? key_head : band.head.number + member, band.head.sequence};
    }

    DEVICE HopperEngine(const Band<Tiling>& band, Factors<T>, Factors<T>, const Maps& maps,
                        const Schedule& schedule)
        : band(band), maps(maps), stages(schedule.stages),
          key_head(band.head.number / band.p.group),
          own(uniform(own_tile(band.warp / 4, 0).address)),
          ring(uniform(own_tile(band.warps() / 4, 0).address)),
          barriers(uniform(other_tile(stages, 0).address)),
          edge(uniform(band.edge(band.top + band.warp / 4 * SIDE, SIDE))), ahead(band.first()) {
        if (threadIdx.x == 0) {
#pragma unroll 1
            for (u32 i = 0; i < stages; i++) {
                full(i).init(1);
                empty(i).init(band.warps());
            }
            publish();
        }
        __syncthreads();
        if (schedule.overlaps) {
            await_earlier_kernels();
        }
#pragma unroll 1
        for (u32 i = 0; i < stages - 1; i++) {
            fetch(i, 1, i == 0);
        }
    }

    // Fetches the step `ahead` into a stage, once its lap of parity `lap` has been read. The first
    // step brings the block's own tiles with it.
    DEVICE void fetch(u32 stage, u32 lap, bool is_first) {
        // A whole warp waits, since a wait by one lane would make the compiler treat all that
        // follows as divergent.
        if (band.warp == 0 && band.has(ahead)) {
            empty(stage).wait(lap);
            if (is_elected()) {
                start_copies(stage, is_first ? band.warps() / 4 : 0);
            }
            ahead = band.after(ahead);
        }
    }

    DEVICE void start_copies(u32 stage, u32 warpgroups) const {
        full(stage).arrive_expecting((2 + OWN * warpgroups) * Tile::BYTES);
#pragma unroll 1
        for (u32 w = 0; w < warpgroups; w++) {
#pragma unroll
            for (int i = 0; i < OWN; i++) {
                own_tile(w, i).template load<SIDE>(map(Tiling::BY_KEY, i), band.top + w * SIDE, 0,
                                                   matrix(Tiling::BY_KEY, 0), full(stage));
            }
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            other_tile(stage, i).template load<SIDE>(map(!Tiling::BY_KEY, i), ahead.column, 0,
                                                     matrix(!Tiling::BY_KEY, ahead.member),
                                                     full(stage));
        }
    }

    // Fills the stage of the step before this one again.
    DEVICE void refill() {
        fetch(stage == 0 ? stages - 1 : stage - 1, stage == 0 ? parity ^ 1 : parity, false);
    }

    // Says that this warp has left the stage, and moves on to the next.
    DEVICE void release() {
        if (is_elected()) {
            empty(stage).arrive();
        }
        if (++stage == stages) {
            stage = 0;
            parity ^= 1;
        }
    }

    // The four warps of a warpgroup multiply together, so they skip a step only together.
    DEVICE bool advance(Step step) {
        full(stage).wait(parity);
        if (band.is_past(step, edge)) {
            refill();
            release();
            return false;
        }
        return true;
    }

    template <int I> DEVICE void start_scores(Scores& scores) const {
        // The first product overwrites the scores, so they need no zeros.
        scores.each([](f32& x, int, int) { asm volatile("" : "=f"(x)); });
        add_scores<I, 0, Tiling::SHORT>(scores);
        if (DEPTH > Tiling::SHORT && band.p.head_size > Tiling::SHORT) {
            add_scores<I, Tiling::SHORT, DEPTH>(scores);
        }
    }

    template <int I, int BEGIN, int END> DEVICE void add_scores(Scores& scores) const {
        begin_products();
#pragma unroll
        for (int depth = BEGIN; depth < END; depth += 16) {
            wgmma<T, false, false>(scores.at[0], scores.at[1],
                                   Tile{own + I * Tile::BYTES}.template operand<false>(0, depth),
                                   other_tile(stage, I).template operand<false>(0, depth),
                                   depth > 0);
        }
        commit_products();
    }

    template <class... All> DEVICE void finish_scores(All&... scores) {
        refill();
        await_products<0>();
        (pin(scores), ...);
    }

    template <int I> DEVICE void start_add(Result& result, Operand weights) const {
        // One instruction takes at most 128 columns, which are C of a lane's sums in a row.
        constexpr int C = WIDTH == 64 ? 16 : 32;
        using Part = f32[C];
        const Tile tile{other_tile(stage, I).address + band.slice / 64 * Tile::SLAB_BYTES};
#pragma unroll
        for (auto& strip : weights.strips) {
            pin(strip.fragments[0]);
        }
        pin(result);
        begin_products();
#pragma unroll
        for (int i = 0; i < SIDE / 16; i++) {
#pragma unroll
            for (int c = 0; c < Result::C; c += C) {
                wgmma<T>(reinterpret_cast<Part&>(result.at[0][c]),
                         reinterpret_cast<Part&>(result.at[1][c]), weights.strips[i].fragments[0],
                         tile.template operand<true>(4 * c, 16 * i), true);
            }
        }
    }

    template <class... All> DEVICE void finish_adds(All&... results) {
        commit_products();
        await_products<0>();
        (pin(results), ...);
        release();
    }
};

template <Pass PASS, int DEPTH>
using HopperTiling = Tiling<PASS, DEPTH, PASS == Pass::DKV && DEPTH == 256 ? 128 : DEPTH, 16, 64>;

// The last three arguments are the warpgroups that a multiprocessor has registers for, in each
// pass. src/ops/attention/hopper.rs repeats them.
#define HOPPER_ATTENTION(T, DEPTH, FORWARD_GROUPS, DQ_GROUPS, DKV_GROUPS)                          \
    KERNEL(FORWARD_GROUPS* WARPGROUP, 1)                                                           \
    hopper_attention_forward_##T##_##DEPTH(const Attention p, const Schedule s,                    \
                                           const __grid_constant__ Maps maps) {                    \
        forward<T, HopperTiling<Pass::FORWARD, DEPTH>, HopperEngine>(p, s, maps, s);               \
    }                                                                                              \
    KERNEL(DQ_GROUPS* WARPGROUP, 1)                                                                \
    hopper_attention_dq_##T##_##DEPTH(const Attention p, const Schedule s, const Gradients g,      \
                                      const __grid_constant__ Maps maps) {                         \
        backward<T, HopperTiling<Pass::DQ, DEPTH>, HopperEngine>(p, s, g, maps, s);                \
    }                                                                                              \
    KERNEL(DKV_GROUPS* WARPGROUP, 1)                                                               \
    hopper_attention_dkv_##T##_##DEPTH(const Attention p, const Schedule s, const Gradients g,     \
                                       const __grid_constant__ Maps maps) {                        \
        backward<T, HopperTiling<Pass::DKV, DEPTH>, HopperEngine>(p, s, g, maps, s);               \
    }

HOPPER_ATTENTION(f16, 64, 4, 4, 3)
HOPPER_ATTENTION(f16, 128, 3, 2, 2)
HOPPER_ATTENTION(f16, 256, 2, 2, 2)
HOPPER_ATTENTION(bf16, 64, 4, 4, 3)
HOPPER_ATTENTION(bf16, 128, 3, 2, 2)
HOPPER_ATTENTION(bf16, 256, 2, 2, 2)
