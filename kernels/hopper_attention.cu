// Attention on Hopper, for f16 and bf16 heads of up to 128. attention.cuh has the algorithms and
// the map from work to blocks and warps; a block is one warpgroup. Two blocks share a
// multiprocessor, so one's softmax runs beside the other's products.
//
// Thread 0 has the copy engine fill shared memory, two steps ahead:
//
//     own[OWN][ROWS][WIDTH]    other[3 stages][2][STEP][WIDTH]    barriers
#include "attention.cuh"
#include "hopper.cuh"

// Of the two factors. Their boxes have 32 rows. Mirrors src/ops/attention/hopper.rs.
struct Maps {
    TensorMap own[2], other[2];
};

template <class T, class Tiling, int OWN> struct HopperEngine {
    static constexpr int WIDTH = Tiling::WIDTH, STEP = Tiling::STEP, STAGES = 3, BOX = 32;
    // How many products of 64 rows make the block's.
    static constexpr int STRIPS = Tiling::WARP_ROWS / 16;
    using Scores = typename Tiling::Scores;
    using Own = SlabTile<Tiling::ROWS, WIDTH>;
    using Other = SlabTile<STEP, WIDTH>;
    static constexpr int TILE_BYTES = OWN * Own::BYTES + STAGES * 2 * Other::BYTES;
    static constexpr int SHARED_BYTES = TILE_BYTES + 8 * (STAGES + 1);

    const Band<Tiling>& band;
    const Maps& maps;
    const u32 base = shared_address(shared_memory);
    // Where the next step's factors are, and this one's.
    Cursor<STAGES> next;
    u32 stage = STAGES - 1;

    DEVICE Own own_tile(int i) const { return {base + i * Own::BYTES}; }
    DEVICE Other other_tile(u32 stage, int i) const {
        return {base + OWN * Own::BYTES + (2 * stage + i) * Other::BYTES};
    }
    DEVICE Barrier full(u32 stage) const { return {base + TILE_BYTES + 8 * stage}; }

    DEVICE uint2 matrix(bool of_keys) const {
        const u32 head = band.head.index % band.p.heads;
        return {of_keys ? head / u32(band.p.group) : head, band.head.index / band.p.heads};
    }

    DEVICE HopperEngine(const Band<Tiling>& band, Factors<T>, Factors<T>, const Maps& maps)
        : band(band), maps(maps) {
        const Barrier own = full(STAGES);
        if (threadIdx.x == 0) {
#pragma unroll
            for (int i = 0; i <= STAGES; i++) {
                full(i).init(1);
            }
            publish();
            own.arrive_expecting(OWN * Own::BYTES);
#pragma unroll
            for (int i = 0; i < OWN; i++) {
                own_tile(i).template load<BOX>(maps.own[i], band.top, 0, matrix(Tiling::BY_KEY),
                                               own);
            }
        }
#pragma unroll 1
        for (int ahead = 0; ahead < STAGES - 1; ahead++) {
            fetch(band.begin + ahead * STEP, ahead);
        }
        __syncthreads();
        own.wait(0);
    }

    DEVICE void fetch(int patch, u32 stage) const {
        if (threadIdx.x == 0 && patch < band.end) {
            full(stage).arrive_expecting(2 * Other::BYTES);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                other_tile(stage, i).template load<BOX>(maps.other[i], patch, 0,
                                                        matrix(!Tiling::BY_KEY), full(stage));
            }
        }
    }

    // The four warps multiply together, so none may skip a step.
    DEVICE bool advance(int patch) {
        __syncthreads();
        fetch(patch + (STAGES - 1) * STEP, stage);
        stage = next.stage;
        full(stage).wait(next.parity);
        next.advance();
        return true;
    }

    // wgmma gives each warp two neighbouring groups of eight rows. Where a warp owns four, one
    // product takes the block's even groups and the other its odd ones.
    template <int I> DEVICE Scores scores() const {
        Scores scores;
        pin(scores);
        begin_products();
#pragma unroll
        for (int depth = 0; depth < WIDTH; depth += 16) {
#pragma unroll
            for (int i = 0; i < STRIPS; i++) {
                wgmma<T, false, false>(
                    scores.at[i], scores.at[i + STRIPS],
                    own_tile(I).template operand<false>(8 * i, depth, 8 * STRIPS),
                    other_tile(stage, I).template operand<false>(0, depth), depth > 0);
            }
        }
        commit_products();
        await_products<0>();
        pin(scores);
        return scores;
    }

    template <int I> DEVICE void add(typename Tiling::Result& result, const Scores& weights) const {
        Strip<Side::A, Tiling::WARP_ROWS> strips[STEP / 16];
#pragma unroll
        for (int i = 0; i < STEP / 16; i++) {
            strips[i] = weights.template strip<T>(16 * i);
#pragma unroll
            for (Fragment& fragment : strips[i].fragments) {
                pin(fragment);
            }
        }
        pin(result);
        begin_products();
#pragma unroll
        for (int depth = 0; depth < STEP; depth += 16) {
#pragma unroll
            for (int i = 0; i < STRIPS; i++) {
                wgmma<T>(result.at[2 * i], result.at[2 * i + 1], strips[depth / 16].fragments[i],
                         other_tile(stage, I).template operand<true>(0, depth), true);
            }
        }
        commit_products();
        await_products<0>();
        pin(result);
    }
};

// The last two arguments are the shared bytes that src/ops/attention/hopper.rs launches them with.
#define HOPPER_ATTENTION(T, WIDTH, FORWARD_BYTES, BACKWARD_BYTES)                                  \
    static_assert(HopperEngine<T, ForwardTiling<WIDTH>, 1>::SHARED_BYTES == FORWARD_BYTES);        \
    static_assert(HopperEngine<T, BackwardTiling<WIDTH, true>, 2>::SHARED_BYTES ==                 \
                  BACKWARD_BYTES);                                                                 \
    KERNEL(WARPGROUP, 2)                                                                           \
    hopper_attention_forward_##T##_##WIDTH(const Attention p, const __grid_constant__ Maps maps) { \
        forward<T, ForwardTiling<WIDTH>, HopperEngine>(p, maps);                                   \
    }                                                                                              \
    KERNEL(WARPGROUP, 2)                                                                           \
    hopper_attention_dq_##T##_##WIDTH(const Attention p, const Gradients g,                        \
                                      const __grid_constant__ Maps maps) {                         \
        backward<T, BackwardTiling<WIDTH, false>, HopperEngine>(p, g, maps);                       \
    }                                                                                              \
    KERNEL(WARPGROUP, 2)                                                                           \
    hopper_attention_dkv_##T##_##WIDTH(const Attention p, const Gradients g,                       \
                                       const __grid_constant__ Maps maps) {                        \
        backward<T, BackwardTiling<WIDTH, true>, HopperEngine>(p, g, maps);                        \
    }

HOPPER_ATTENTION(f16, 64, 64 * 1024 + 32, 56 * 1024 + 32)
HOPPER_ATTENTION(f16, 128, 112 * 1024 + 32, 80 * 1024 + 32)
HOPPER_ATTENTION(bf16, 64, 64 * 1024 + 32, 56 * 1024 + 32)
HOPPER_ATTENTION(bf16, 128, 112 * 1024 + 32, 80 * 1024 + 32)
