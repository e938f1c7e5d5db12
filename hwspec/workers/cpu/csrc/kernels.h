// What every instruction set implements. The kernels trust their arguments: program.cpp checks them first.
#pragma once

#include <cstdint>

namespace hwspec {

using Index = std::int64_t;

enum class Type { float32, bfloat16, float16, int8 };  // only a cache can be int8
// clang-format off
enum class Format {
    // These are made from floats. `coded` is bfloat16 in 12 bits.
    float32, bfloat16, float16, coded, int8, int4,
    // These keep a checkpoint's own integers and scales: GGUF's types, and four bits with a scale and a zero for every
    // 32 or 128 inputs.
    q4_0, q5_0, q8_0, q4_k, q5_k, q6_k, zero_32, zero_128
};
// clang-format on
enum class Gate { silu, gelu };

constexpr Index kBiasPadding = 64;

// Some rows of a matrix, all in one format.
struct Matrix {
    Format format;
    Index outputs, inputs;
    char* data;                           // from `Kernels::pack` or `repack`; only the same instruction set can read it
    const float* bias;                    // null, or padded to a multiple of kBiasPadding
    const std::int32_t* order = nullptr;  // the input that each column multiplies, if they are not in order
    const Matrix* below = nullptr;        // the rows that follow, if there are any

    Index all_outputs() const { return outputs + (below ? below->all_outputs() : 0); }
};

// The fields of hwspec.ops.packed.Packed. Each has a row for each output, or is null if the format lacks it.
struct Stored {
    const std::uint8_t* integers;
    const void* scales;
    const std::uint8_t* zeros;
    const std::int8_t* scale_multipliers;
    const void* offsets;
    const std::int8_t* offset_multipliers;
};

// The fields of hwspec.ops.experts.Experts.
struct Experts {
    const Matrix *const *gate_up, *const *down;  // [count]
    Index count, per_token;
    bool renormalize;
    float alpha, limit;  // of the clamped activation, or 0 for SiLU
};

struct Norm {
    const float* weight;  // null for no norm
    float eps;
};

struct Heads {
    Index num_heads, num_kv_heads, head_dim;
    Index sliding_window;  // 0 for none
    Norm q_norm, k_norm;
    float scale;    // of the scores
    float softcap;  // of the scaled scores, or 0 for none
    const float* sinks = nullptr;  // [num_heads]
    bool causal = true;
};

// The fields of hwspec.ops.recurrence.RecurrenceShape.
struct RecurrenceShape {
    static constexpr Index kColumnPadding = 32;  // a state's columns come in whole strips, on every instruction set

    Index num_key_heads, num_value_heads, key_dim, value_dim, conv_size;

    Index group() const { return num_value_heads / num_key_heads; }
    Index key_width() const { return num_key_heads * key_dim; }
    Index value_width() const { return num_value_heads * value_dim; }
    Index channels() const { return 2 * key_width() + value_width(); }
    Index padded_value_dim() const { return (value_dim + kColumnPadding - 1) / kColumnPadding * kColumnPadding; }
};

// The fields of hwspec.ops.recurrence.Recurrence.
struct Recurrence {
    RecurrenceShape shape;
    const float *conv, *decay_rate, *decay_bias;
    Norm norm;
};

// One recurrent layer's states and tails. recurrent_rows.h has the layout of a row.
struct RecurrentRows {
    float* data;
    Index count, max_unsettled;
};

// One layer's KV cache. cache_blocks.h has the layout of a block.
struct Cache {
    Type type;
    Index block_size;
    void* data;
};

// The fields of hwspec.ops.window.Window.
struct Window {
    Index tokens, sequences, table_width, tree_width;
    const Index *token_ids, *positions, *cache_rows, *query_starts, *context_lens, *block_tables;
    const std::uint8_t* tree_mask;  // null for chains
    const Index *recurrent_rows = nullptr, *settled_lens = nullptr;
};

// The methods of hwspec.ops.base.Ops, over contiguous rows. The first argument is the most threads to use.
struct Kernels {
    const char* name;
    bool codes_weights;  // see `Tuning`
    Index (*matrix_bytes)(Format, Index outputs, Index inputs);
    void (*pack)(int, const void* const* rows, Type, const Matrix&);  // a row for each output
    // `pack` for `Format::coded`, with room for bfloat16. Returns the bytes used, or 0 if the weights do not suit it.
    Index (*pack_coded)(int, const void* const* rows, Type, const Matrix&);
    void (*repack)(int, const Stored&, const Matrix&);
    void (*embed)(int, const Matrix&, const Window&, float* out);
    void (*linear)(int, const float* x, Index tokens, const Matrix&, float* out);
    // With `addend`, `x` is first replaced by the sum of both.
    void (*norm)(int, float* x, const float* addend, Index tokens, Index width, const Norm&, float* out);
    void (*activation)(int, Gate, const float* gate_up, Index tokens, Index width, float* out);
    void (*experts)(int, const float* x, const float* router_logits, Index tokens, const Experts&, float* out);
    void (*add_gated)(int, const float* x, const float* shared, const float* gate, Index tokens, Index width,
                      float* out);
    // These four take `count` values, whatever their shape.
    void (*add)(int, const float* x, const float* y, Index count, float* out);
    void (*sigmoid_gate)(int, const float* x, const float* gate, Index count, float* out);
    void (*multiply)(int, const float* x, Index count, float factor, float* out);
    void (*softcap)(int, const float* x, Index count, float cap, float* out);
    void (*rotate_and_cache)(int, const float* qkv, const float* rotary, const Heads&, const Cache&, const Window&,
                             float* q);
    void (*attention)(int, const float* q, const Heads&, const Cache&, const Window&, float* out);
    void (*recurrence)(int, const float* qkvz, const float* gates, const Recurrence&, const RecurrentRows&,
                       const Window&, float* out);
    void (*cutoff)(int, const float* scores, Index rows, Index width, const Index* top_k, const float* top_p,
                   float* out);
    void (*sample)(int, const float* scores, Index rows, Index width, const std::uint8_t* noisy, const Index* seeds,
                   const Index* positions, Index* out);
    // Reads `bytes`, a multiple of 1 MiB, as 1, 2 or 4 interleaved streams per thread. Returns the OR of all words.
    std::uint32_t (*stream)(int, const char* data, Index bytes, int streams, Index prefetch_distance);
};

extern const Kernels avx2_kernels, avx512_kernels, avx512_vnni_kernels, avx512_bf16_kernels, neon_kernels,
    neon_dotprod_kernels, portable_kernels;

}  // namespace hwspec
