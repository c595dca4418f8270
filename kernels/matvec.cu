// `matvec_*` multiplies a few rows of `x` by a weight, as a linear layer does during generation.
// The weight is dense, or packed (quantized) in 8 or 4 bits. `unpack` dequantizes a packed weight.
//
// A block computes up to 16 outputs (blockIdx.x) for up to 32 rows (blockIdx.y), so it reads its
// part of the weight once for all those rows. Its warps take turns along the inputs, 128 at a time,
// and load them straight from global memory into registers. Lane 4g + t holds the weights of
// outputs 2g and 2g + 1, at inputs 8t to 8t + 7 of every 32.
//
// In 16 bits the products run on tensor cores, with the weight as the 16 × 16 operand and eight
// rows as the other, even if there is only one row. The number of warps depends only on the number
// of inputs, so a row is summed in the same order however many rows there are.
//
// In `matvec_stack_*`, the weight is a stack of experts' matrices. A block then takes one row, and
// the matrix that this row has chosen.
//
// Shared memory holds each warp's partial sums, as packs indexed by [warp][tile of 8 rows][lane].
#include "ptx.cuh"
#include "vector.cuh"

// The launch in src/ops/matvec/ mirrors these constants. A warp takes STEPS steps of STEP inputs at
// a time, and a block takes TILES tiles of TILE_ROWS rows.
constexpr int STEP = 32;
constexpr int STEPS = 4;
constexpr int TILE_ROWS = 8;
constexpr int TILES = 4;
constexpr int UNPACK_WARPS = 4;
template <class T> constexpr int MAX_WARPS = sizeof(T) == 2 ? 16 : 8;

// A dense weight is [outputs, inputs] in `rows`, and [inputs, outputs] in `columns`.
enum class Layout { rows, columns, packed };

// A dense or packed weight. It mirrors `Weight` in src/ops/matvec/. Each row of a dense weight
// consists of whole, aligned vectors.
struct Weight {
    const void* values;
    const f16* scales;
    // The stride counts elements in a dense weight, and groups in a packed one.
    u32 stride;
    u32 bits;
};

// Eight adjacent quantized values of a packed weight, with their scale. Each group of STEP values
// shares one scale.
struct Codes {
    uint2 bytes;
    u32 scale;

    static DEVICE Codes load_if(bool exists, Weight weight, u64 row, u32 column) {
        const u64 group = row * weight.stride + column / STEP;
        const u32 group_bytes = STEP * weight.bits / 8;
        const u8* from = static_cast<const u8*>(weight.values) + group * group_bytes;
        return {::load_if<uint2>(exists, from + (column & (group_bytes - 1))),
                ::load_if<unsigned short>(exists, weight.scales + group)};
    }

    // Decodes the values to integers from -128 to 127, which every float format holds exactly, and
    // returns their scale.
    DEVICE f32 decode(u32 bits, u32 column, f32 (&integers)[VECTOR]) const {
        // A 4-bit code is moved to the top of its byte, and the scale makes up for that. The low
        // nibbles hold the first half of a group.
        const u32 shift = bits == 4 && column % STEP < STEP / 2 ? 4 : 0;
        const u32 mask = bits == 4 ? 0xf0f0f0f0u : 0xffffffffu;
        EACH_OF(i, VECTOR) {
            // Putting the byte in the lowest bits of the float 2^23 gives 2^23 + byte, which avoids
            // a slow conversion instruction.
            const u32 biased = (((i < 4 ? bytes.x : bytes.y) << shift) & mask) ^ 0x80808080u;
            const f32 large = __uint_as_float(__byte_perm(biased, 0x4b000000u, 0x7440 + i % 4));
            integers[i] = large - (8388608.0f + 128.0f);
        }
        return widen(__ushort_as_half(scale)) * (bits == 4 ? 1.0f / 16 : 1.0f);
    }
};

// The arguments other than the weight. It mirrors `Args` in src/ops/matvec/. Each row of `x`
// consists of whole, aligned vectors, with zeros past the last input. The bias, the residual and
// `chosen` may be null.
struct Problem {
    const void* x;
    const f32* bias;
    const i64* chosen; // The index of each row's matrix, if the weight is a stack of matrices.
    FloatArray residual, out;
    u64 x_stride, residual_stride;
    u32 rows;
    u32 inputs;
    u32 outputs;
    u32 block_outputs;

    // Adds the bias and the residual to one sum, and stores it.
    DEVICE void epilogue(u32 row, u32 output, f32 sum) const {
        Pack<f32> result = {};
        result[0] = bias ? sum + bias[output] : sum;
        if (residual.data)
            result[0] += residual.load(row * residual_stride + output, 1)[0];
        out.store(u64(row) * outputs + output, result, 1);
    }
};

// A lane's part of 128 inputs of the weight, indexed by [step][output].
template <class T, Layout LAYOUT> struct WeightFragment {
    Vector<T> values[STEPS][2];
    // Only a packed weight has scales. In 16 bits, `values` holds its unscaled integers. In FP32,
    // `values` is scaled already.
    f32 scales[STEPS][2];

    // Loads the fragment that starts at `output` and `input`. Outputs from `end` on become zero.
    // Every load is issued before any is used, so that they are all in flight together.
    DEVICE WeightFragment(Weight weight, u32 output, u32 end, u32 input, u32 inputs) {
        const T* dense = static_cast<const T*>(weight.values);
        if constexpr (LAYOUT == Layout::rows) {
            EACH_OF(s, STEPS) EACH_OF(o, 2) {
                const u32 k = input + s * STEP;
                const T* from = dense + u64(output + o) * weight.stride + k;
                values[s][o] = Vector<T>::load_if(output + o < end && k < inputs, from);
            }
        } else if constexpr (LAYOUT == Layout::columns) {
            uint2 pairs[STEPS][VECTOR];
            EACH_OF(s, STEPS) EACH_OF(i, VECTOR) {
                const u32 k = input + s * STEP + i;
                const T* from = dense + u64(k) * weight.stride + output;
                if constexpr (sizeof(T) == 2) {
                    pairs[s][i].x = load_if<u32>(output < end && k < inputs, from);
                } else {
                    pairs[s][i] = load_if<uint2>(output < end && k < inputs, from);
                }
            }
            EACH_OF(s, STEPS) EACH_OF(o, 2) EACH_OF(i, 2 * sizeof(T)) {
                if constexpr (sizeof(T) == 2) {
                    const u32 halves = o == 0 ? 0x5410 : 0x7632;
                    values[s][o][i] = __byte_perm(pairs[s][2 * i].x, pairs[s][2 * i + 1].x, halves);
                } else {
                    values[s][o][i] = o == 0 ? pairs[s][i].x : pairs[s][i].y;
                }
            }
        } else {
            Codes codes[STEPS][2];
            EACH_OF(s, STEPS) EACH_OF(o, 2) {
                // The padding at the end of the last group is loaded too, because every lane needs
                // the group's scale.
                const u32 k = input + s * STEP;
                const bool exists = output + o < end && k / STEP * STEP < inputs;
                codes[s][o] = Codes::load_if(exists, weight, output + o, k);
            }
            EACH_OF(s, STEPS) EACH_OF(o, 2) {
                f32 integers[VECTOR];
                scales[s][o] = codes[s][o].decode(weight.bits, input, integers);
                EACH_OF(i, 2 * sizeof(T)) {
                    if constexpr (sizeof(T) == 2) {
                        values[s][o][i] = narrow_pair<T>(integers[2 * i], integers[2 * i + 1]);
                    } else {
                        values[s][o][i] = __float_as_uint(integers[i] * scales[s][o]);
                    }
                }
            }
        }
    }

    // Multiplies by the first `rows` rows of `x`, at most eight, and adds the products to `sums`.
    // Lane 4g + t has the sums of rows 2t and 2t + 1 for its first output, and then those for its
    // second output.
    DEVICE void multiply(const Problem& p, const T* x, u32 rows, u32 input, Pack<f32>& sums) {
        const u32 lane = threadIdx.x % WARP;
        Vector<T> x_values[STEPS];
        const auto load_row = [&](u32 row) {
            EACH_OF(s, STEPS) {
                const u32 k = input + s * STEP;
                x_values[s] =
                    Vector<T>::load_if(row < rows && k < p.inputs, x + row * p.x_stride + k);
            }
        };
        if constexpr (sizeof(T) == 2) {
            load_row(lane / 4);
            EACH_OF(s, STEPS) {
                Pack<f32> unscaled = {};
                Pack<f32>& into = LAYOUT == Layout::packed ? unscaled : sums;
                EACH_OF(half, 2) {
                    const int i = 2 * half;
                    const Fragment a = {values[s][0][i], values[s][1][i], values[s][0][i + 1],
                                        values[s][1][i + 1]};
                    const u32 b[2] = {x_values[s][i], x_values[s][i + 1]};
                    mma<T>(into.at, into.at + 2, a, b);
                }
                if constexpr (LAYOUT == Layout::packed) {
                    EACH(i) sums[i] = fmaf(unscaled[i], scales[s][i / 2], sums[i]);
                }
            }
        } else {
#pragma unroll 1
            for (u32 row = 0; row < min(rows, TILE_ROWS); row++) {
                load_row(row);
                EACH_OF(o, 2) {
                    f32 dot = 0;
                    EACH_OF(s, STEPS) EACH_OF(i, VECTOR) {
                        dot = fmaf(x_values[s].widened(i), values[s][o].widened(i), dot);
                    }
                    dot += __shfl_xor_sync(ALL_LANES, dot, 1);
                    dot += __shfl_xor_sync(ALL_LANES, dot, 2);
                    EACH_OF(i, 2) if (row == lane % 4 * 2 + i) sums[2 * o + i] += dot;
                }
            }
        }
    }
};

template <class T, Layout LAYOUT, bool IS_STACK>
DEVICE void matvec(const Problem& p, Weight weight) {
    extern __shared__ Pack<f32> shared[];
    const u32 lane = threadIdx.x % WARP;
    const u32 warp = threadIdx.x / WARP;
    const u32 warps = blockDim.x / WARP;
    const u32 first_output = blockIdx.x * p.block_outputs;
    const u32 end = min(first_output + p.block_outputs, p.outputs);
    constexpr u32 BLOCK_ROWS = IS_STACK ? 1 : TILES * TILE_ROWS;
    const u32 first_row = blockIdx.y * BLOCK_ROWS;
    const u32 rows = IS_STACK ? 1 : min(p.rows - first_row, BLOCK_ROWS);
    // The matrices of a stack follow each other as rows of one weight.
    const u32 skipped = IS_STACK ? p.chosen[first_row] * p.outputs : 0;
    const u32 tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;

    Pack<f32> sums[TILES] = {};
#pragma unroll 1
    for (u32 start = warp * STEPS * STEP; start < p.inputs; start += warps * STEPS * STEP) {
        const u32 input = start + lane % 4 * VECTOR;
        WeightFragment<T, LAYOUT> fragment(weight, skipped + first_output + lane / 4 * 2,
                                           skipped + end, input, p.inputs);
        EACH_OF(tile, TILES) if (tile == 0 || tile < tiles) {
            const T* x = static_cast<const T*>(p.x) + (first_row + tile * TILE_ROWS) * p.x_stride;
            fragment.multiply(p, x, rows - tile * TILE_ROWS, input, sums[tile]);
        }
    }
    EACH_OF(tile, TILES) if (tile < tiles) shared[(warp * tiles + tile) * WARP + lane] = sums[tile];
    __syncthreads();

    // The threads add up the warps' partial sums, in the order of the warps.
    const u32 per_warp = tiles * WARP * PACK;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < per_warp; i += blockDim.x) {
        const u32 owner = i / PACK % WARP;
        const u32 row = i / (PACK * WARP) * TILE_ROWS + owner % 4 * 2 + i % 2;
        const u32 output = first_output + owner / 4 * 2 + i / 2 % 2;
        if (row >= rows || output >= end)
            continue;
        f32 sum = 0;
#pragma unroll 4
        for (u32 other = 0; other < warps; other++) {
            sum += reinterpret_cast<const f32*>(shared)[other * per_warp + i];
        }
        p.epilogue(first_row + row, output, sum);
    }
}

#define MATVEC(NAME, T, LAYOUT, IS_STACK)                                                          \
    KERNEL(MAX_WARPS<T>* WARP, 1) NAME##_##LAYOUT##_##T(Problem p, Weight weight) {                \
        matvec<T, Layout::LAYOUT, IS_STACK>(p, weight);                                            \
    }
#define MATVECS(T)                                                                                 \
    MATVEC(matvec, T, rows, false)                                                                 \
    MATVEC(matvec, T, columns, false)                                                              \
    MATVEC(matvec, T, packed, false)                                                               \
    MATVEC(matvec_stack, T, rows, true)                                                            \
    MATVEC(matvec_stack, T, packed, true)

MATVECS(f32)
MATVECS(f16)
#if !TURING
MATVECS(bf16)
#endif

// Dequantizes a packed weight. A warp takes one row, and there is no shared memory. `sizes` holds
// the number of rows, the number of columns and the stride of the result.
KERNEL(UNPACK_WARPS* WARP) unpack(Weight weight, FloatArray out, uint3 sizes) {
    const u32 row = blockIdx.x * UNPACK_WARPS + threadIdx.x / WARP;
    if (row >= sizes.x)
        return;
    for (u32 column = threadIdx.x % WARP * VECTOR; column < sizes.y; column += WARP * VECTOR) {
        f32 integers[VECTOR];
        const Codes codes = Codes::load_if(true, weight, row, column);
        const f32 scale = codes.decode(weight.bits, column, integers);
        EACH_OF(half, 2) {
            const u32 at = column + half * PACK;
            Pack<f32> values;
            EACH(i) values[i] = integers[half * PACK + i] * scale;
            out.store(u64(row) * sizes.z + at, values, i64(sizes.y) - at);
        }
    }
}
