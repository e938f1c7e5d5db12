// Runs one form of the kernels without Python, so that an emulator can. Build it with -DFORM=neon_kernels or the like.
// It prints a line of numbers per result, which test_portability.py compares.
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "kernels.h"

using namespace hwspec;
using Floats = std::vector<float>;
using Indices = std::vector<Index>;

namespace {

const Kernels& kernels = FORM;

// From -1 to 1, and the same on every machine, which the standard's distributions are not.
Floats random_floats(Index count) {
    static std::mt19937 generator;
    Floats values(count);
    for (float& value : values) value = float(generator() >> 8) * 0x1p-23f - 1;
    return values;
}

template <class Values>
void print(const std::string& name, const Values& values) {
    std::printf("%s", name.c_str());
    for (auto value : values) std::printf(" %.9g", double(value));
    std::printf("\n");
}

void run_matrix(const std::string& name, Format format) {
    const Index outputs = 135, inputs = 1100, tokens = 91;
    Floats weight = random_floats(outputs * inputs), bias = random_floats(3 * kBiasPadding);
    Floats x = random_floats(tokens * inputs), out(tokens * outputs), rows(3 * inputs);
    if (format == Format::bfloat16)  // one form rounds these to 8 significant bits
        for (float& value : x) value = std::round(value * 256) / 256;
    x[7 * inputs + 50] = NAN;
    std::vector<char> packed(kernels.matrix_bytes(format, outputs, inputs));
    const Matrix matrix{format, outputs, inputs, packed.data(), bias.data()};
    std::vector<const void*> weight_rows;
    for (Index i = 0; i < outputs; ++i) weight_rows.push_back(&weight[i * inputs]);
    kernels.pack(2, weight_rows.data(), Type::float32, matrix);

    const Indices ids = {0, 57, outputs - 1};
    Window window{};
    window.tokens = 3;
    window.token_ids = ids.data();
    kernels.embed(2, matrix, window, rows.data());
    print("embed-" + name, rows);

    kernels.linear(2, x.data(), tokens, matrix, out.data());
    print("linear-" + name, out);
    out.assign(out.size(), 0);
    for (Index start = 0, size = 1; start < tokens; start += size++)
        kernels.linear(3, &x[start * inputs], size, matrix, &out[start * outputs]);
    print("linear-" + name + "/chunked", out);
}

void run_attention(const std::string& name, Type type, Index sliding_window, float softcap = 0) {
    const Index tokens = 91, dim = 86, num_heads = 2, q_width = num_heads * dim, qkv_width = q_width + 2 * dim;
    const Floats qkv = random_floats(tokens * qkv_width), rotary = random_floats(tokens * dim);
    const Floats weight = random_floats(dim);
    const Heads heads{num_heads, 1, dim, sliding_window, {weight.data(), 1e-5f}, {}, 0.11f, softcap};
    for (const bool chunked : {false, true}) {
        const Index block_size = chunked ? 3 : 32, blocks = tokens / block_size + 1;
        std::vector<std::uint32_t> entries(blocks * block_size * 2 * dim, 0xFFFFFFFF);  // NaN in every type
        const Cache cache{type, block_size, entries.data()};
        Indices table, positions, cache_rows;
        for (Index i = 0; i < blocks; ++i) table.push_back(blocks - 1 - i);
        for (Index i = 0; i < tokens; ++i) {
            positions.push_back(i);
            cache_rows.push_back(table[i / block_size] * block_size + i % block_size);
        }
        Floats q(tokens * q_width), out(q.size());
        for (Index start = 0, size = chunked ? 1 : tokens; start < tokens; start += size++) {
            const Index starts[] = {0, size}, length = start + size;
            const Window window{size,   1,       blocks,       0,      nullptr, &positions[start], &cache_rows[start],
                                starts, &length, table.data(), nullptr};
            float* own_q = &q[start * q_width];
            kernels.rotate_and_cache(2, &qkv[start * qkv_width], rotary.data(), heads, cache, window, own_q);
            kernels.attention(2, own_q, heads, cache, window, &out[start * q_width]);
        }
        print("attention-" + name + (chunked ? "/chunked" : ""), out);
    }
}

void run_rowwise() {
    const Index tokens = 3, width = 77;
    Floats x = random_floats(tokens * width), gate_up = random_floats(2 * tokens * width), out(x.size());
    const Floats addend = random_floats(tokens * width), weight = random_floats(width);
    kernels.norm(2, x.data(), addend.data(), tokens, width, {weight.data(), 1e-5f}, out.data());
    print("sum", x);
    print("norm", out);
    for (float& value : gate_up) value *= 10;
    kernels.activation(2, Gate::silu, gate_up.data(), tokens, width, out.data());
    print("activation", out);
    kernels.activation(2, Gate::gelu, gate_up.data(), tokens, width, out.data());
    print("gelu", out);
    kernels.add(2, x.data(), addend.data(), tokens * width, out.data());
    print("add", out);
    kernels.multiply(2, x.data(), tokens * width, 0.3f, out.data());
    print("multiply", out);
    kernels.softcap(2, gate_up.data(), tokens * width, 5.0f, out.data());
    print("softcap", out);
}

void run_sampling() {
    const Index rows = 40, width = 1003;
    Floats scores = random_floats(rows * width), top_p, cutoffs(rows);
    Indices top_k, seeds, tokens(rows);
    std::vector<std::uint8_t> noisy;
    for (Index row = 0; row < rows; ++row) {
        top_k.push_back(row % 2 ? width : 1 + 20 * row);
        top_p.push_back(row % 3 ? float(row) / 41 : 1);
        seeds.push_back(-7919 * row);
        noisy.push_back(row % 4 != 0);
    }
    kernels.cutoff(2, scores.data(), rows, width, top_k.data(), top_p.data(), cutoffs.data());
    print("cutoff", cutoffs);
    scores[5 * width + 700] = NAN;
    kernels.sample(2, scores.data(), rows, width, noisy.data(), seeds.data(), top_k.data(), tokens.data());
    print("sample", tokens);
}

}  // namespace

int main() {
    run_matrix("float32", Format::float32);
    run_matrix("bfloat16", Format::bfloat16);
    run_matrix("float16", Format::float16);
    run_matrix("int8", Format::int8);
    run_matrix("int4", Format::int4);
    run_attention("float32", Type::float32, 0);
    run_attention("bfloat16", Type::bfloat16, 37);
    run_attention("float16", Type::float16, 0);
    run_attention("capped", Type::float32, 37, 0.5f);
    run_rowwise();
    run_sampling();
}
