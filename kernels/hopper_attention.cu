// Attention on Hopper, for FP16 and BF16 heads of up to 256 elements. attention.cuh has the
// algorithms. A head is padded with zeros to a DEPTH of 64, 128 or 256.
//
// A warpgroup owns 64 rows of scores, and takes 64 columns in each step. It waits for its `wgmma`
// products twice in a step, and meanwhile the other warpgroups on the multiprocessor compute their
// softmax. The launch chooses the number of warpgroups in a block. They share a ring of stages,
// which warp 0 fills with TMA, and each goes through it at its own pace.
//
// Shared memory holds, in this order:
//
//     resident[warpgroups][RESIDENT][64][DEPTH]
//     streamed[stages][2][64][DEPTH]
//     the mbarriers
//     the statistics
#include "attention.cuh"
#include "hopper_cluster.cuh"

// The TMA descriptors of q and dout (`of_queries`), and of k and v (`of_keys`). Their boxes have 64
// rows. The launch in src/ops/attention/ mirrors this struct.
struct Maps {
    TensorMap of_queries[2], of_keys[2];
};

// Returns true in exactly one lane, and the whole warp must call it. Unlike a test of the lane's
// index, it tells the compiler that a single thread starts each copy.
DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(elected));
    return elected;
}

template <class T, class Tiling> struct HopperEngine {
    static constexpr int DEPTH = Tiling::DEPTH;
    static constexpr int WIDTH = Tiling::WIDTH;
    static constexpr int RESIDENT = Tiling::RESIDENT;
    static constexpr int SIDE = 64;
    static constexpr int BARRIER_BYTES = 128;
    // The widest dkv kernel has no registers left for skipping steps. It needs none, because its
    // block is one warpgroup, which needs all of the block's steps.
    static constexpr bool SKIPS = !(Tiling::BY_KEY && DEPTH == 256);
    static_assert(Tiling::ROWS == SIDE && Tiling::STEP == SIDE);
    using Scores = typename Tiling::Scores;
    using Result = typename Tiling::Result;
    using Operand = RoundedScores<T, Tiling>;
    using Tile = SlabTile<SIDE, DEPTH>;

    const Band<Tiling>& band;
    const Maps& maps;
    const u32 stages;
    const u32 key_head;
    // The addresses in shared memory of this warpgroup's resident tiles, the ring and the
    // mbarriers.
    const u32 resident, ring, barriers;
    // This warpgroup skips the other steps, in which its scores are all masked.
    const Steps needed;
    // The stage that the current step reads, and a parity that flips when the ring wraps around.
    u32 stage = 0;
    u32 parity = 0;
    // The step whose tiles are loaded next. Only warp 0 keeps this up to date.
    Step next_fetch;

    static DEVICE u32 base() { return shared_address(shared_memory); }
    DEVICE Tile resident_tile(u32 warpgroup, int i) const {
        return {base() + (warpgroup * RESIDENT + i) * Tile::BYTES};
    }
    DEVICE Tile streamed_tile(u32 stage, int i) const {
        return {ring + (2 * stage + i) * Tile::BYTES};
    }
    // `full` signals that TMA has filled a stage, and `empty` that all warps have released it.
    DEVICE Mbarrier full(u32 stage) const { return {barriers + 16 * stage}; }
    DEVICE Mbarrier empty(u32 stage) const { return {barriers + 16 * stage + 8}; }
    DEVICE u8* spare_memory() const { return shared_memory + (barriers - base()) + BARRIER_BYTES; }

    DEVICE const TensorMap& map(bool of_keys, int i) const {
        return of_keys ? maps.of_keys[i] : maps.of_queries[i];
    }
    DEVICE uint2 matrix(bool of_keys, u32 head_offset) const {
        return {of_keys ? key_head : band.head.number + head_offset, band.head.sequence};
    }

    DEVICE HopperEngine(const Band<Tiling>& band, ScoreInputs<T>, ScoreInputs<T>, const Maps& maps,
                        const Schedule& schedule)
        : band(band), maps(maps), stages(schedule.stages),
          key_head(band.head.number / band.p.group),
          resident(warp_uniform(resident_tile(band.warp / 4, 0).address)),
          ring(warp_uniform(resident_tile(band.warps() / 4, 0).address)),
          barriers(warp_uniform(streamed_tile(stages, 0).address)),
          needed(SKIPS ? band.needed_by(band.top + band.warp / 4 * SIDE, SIDE) : Steps{}),
          next_fetch(band.first()) {
        if (threadIdx.x == 0) {
#pragma unroll 1
            for (u32 i = 0; i < stages; i++) {
                full(i).init(1);
                empty(i).init(band.warps());
            }
            fence_proxy_async();
        }
        __syncthreads();
        if (schedule.overlaps) {
            grid_dependency_sync();
        }
#pragma unroll 1
        for (u32 i = 0; i < stages - 1; i++) {
            fetch(i, 1, i == 0);
        }
    }

    // Loads the tiles of `next_fetch` into a stage, once its `empty` barrier has completed the
    // phase with `empty_parity`. The first call also loads the block's resident tiles.
    DEVICE void fetch(u32 stage, u32 empty_parity, bool is_first) {
        // The whole warp waits, because after a wait by one lane the compiler would treat all the
        // code that follows as divergent.
        if (band.warp == 0 && band.has(next_fetch)) {
            empty(stage).wait(empty_parity);
            if (elect_one()) {
                start_copies(stage, is_first ? band.warps() / 4 : 0);
            }
            next_fetch = band.after(next_fetch);
        }
    }

    DEVICE void start_copies(u32 stage, u32 warpgroups) const {
        full(stage).arrive_expect_tx((2 + RESIDENT * warpgroups) * Tile::BYTES);
#pragma unroll 1
        for (u32 w = 0; w < warpgroups; w++) {
#pragma unroll
            for (int i = 0; i < RESIDENT; i++) {
                resident_tile(w, i).template load<SIDE>(map(Tiling::BY_KEY, i), band.top + w * SIDE,
                                                        0, matrix(Tiling::BY_KEY, 0), full(stage));
            }
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            streamed_tile(stage, i).template load<SIDE>(
                map(!Tiling::BY_KEY, i), next_fetch.column, 0,
                matrix(!Tiling::BY_KEY, next_fetch.head_offset), full(stage));
        }
    }

    // Refills the stage that the previous step used.
    DEVICE void refill() {
        fetch(stage == 0 ? stages - 1 : stage - 1, stage == 0 ? parity ^ 1 : parity, false);
    }

    // Signals that this warp has finished with the current stage, and moves on to the next.
    DEVICE void release() {
        if (elect_one()) {
            empty(stage).arrive();
        }
        if (++stage == stages) {
            stage = 0;
            parity ^= 1;
        }
    }

    // The four warps of a warpgroup run each `wgmma` together, so they skip a step only together.
    DEVICE bool advance(Step step) {
        full(stage).wait(parity);
        if (SKIPS && !needed.has(step)) {
            refill();
            release();
            return false;
        }
        return true;
    }

    template <int I> DEVICE void start_scores(Scores& scores) const {
        // The first product overwrites the scores, so this tells the compiler not to zero them.
        scores.each([](f32& x, int, int) { asm volatile("" : "=f"(x)); });
        add_scores<I, 0, Tiling::SHORT_DEPTH>(scores);
        if (DEPTH > Tiling::SHORT_DEPTH && band.p.head_size > Tiling::SHORT_DEPTH) {
            add_scores<I, Tiling::SHORT_DEPTH, DEPTH>(scores);
        }
    }

    template <int I, int BEGIN, int END> DEVICE void add_scores(Scores& scores) const {
        wgmma_fence();
#pragma unroll
        for (int depth = BEGIN; depth < END; depth += 16) {
            wgmma<T, false, false>(
                scores.at[0], scores.at[1],
                Tile{resident + I * Tile::BYTES}.template operand<false>(0, depth),
                streamed_tile(stage, I).template operand<false>(0, depth), depth > 0);
        }
        wgmma_commit();
    }

    template <class... All> DEVICE void finish_scores(All&... scores) {
        refill();
        wgmma_wait<0>();
        (fence_registers(scores), ...);
    }

    template <int I> DEVICE void start_add(Result& result, Operand weights) const {
        // One `wgmma` covers at most 128 columns here, which is C of a lane's accumulators in each
        // row.
        constexpr int C = WIDTH == 64 ? 16 : 32;
        using Part = f32[C];
        const Tile tile{streamed_tile(stage, I).address + band.slice / 64 * Tile::SLAB_BYTES};
#pragma unroll
        for (auto& operand : weights.operands) {
            fence_registers(operand.fragments[0]);
        }
        fence_registers(result);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < SIDE / 16; i++) {
#pragma unroll
            for (int c = 0; c < Result::C; c += C) {
                wgmma<T>(reinterpret_cast<Part&>(result.at[0][c]),
                         reinterpret_cast<Part&>(result.at[1][c]), weights.operands[i].fragments[0],
                         tile.template operand<true>(4 * c, 16 * i), true);
            }
        }
    }

    template <class... All> DEVICE void finish_adds(All&... results) {
        wgmma_commit();
        wgmma_wait<0>();
        (fence_registers(results), ...);
        release();
    }
};

template <Pass PASS, int DEPTH>
using HopperTiling = Tiling<PASS, DEPTH, PASS == Pass::DKV && DEPTH == 256 ? 128 : DEPTH, 16, 64>;

// Defines the three kernels for one type and head size. The last three arguments are the numbers of
// warpgroups that a multiprocessor has registers for, in each kernel. The launch in
// src/ops/attention/ repeats them.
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
