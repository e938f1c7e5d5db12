// Runs one form of the kernels without Python, so that an emulator can. Link it with a form that was compiled with
// -Dneon_kernels=tested_kernels or the like. It prints a line of numbers per result, for test_portability.py.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "kernels.h"
#include "recurrent_rows.h"

namespace hwspec {
extern const Kernels tested_kernels;
}

using namespace hwspec;
using Floats = std::vector<float>;
using Indices = std::vector<Index>;

namespace {

const Kernels& kernels = tested_kernels;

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

template <class T>
std::vector<T> random_integers(Index count, int low, int end) {
    std::vector<T> values;
    for (const float value : random_floats(count)) values.push_back(T(low + int((value + 1) / 2 * (end - low))));
    return values;
}

void run_products(const std::string& name, const Matrix& matrix, Index tokens) {
    const Index outputs = matrix.outputs, inputs = matrix.inputs;
    Floats x = random_floats(tokens * inputs), out(tokens * outputs), rows(3 * inputs);
    // One form rounds the inputs of bfloat16 weights to 8 significant bits.
    if (matrix.format == Format::bfloat16 || matrix.format == Format::coded)
        for (float& value : x) value = std::round(value * 256) / 256;
    x[7 * inputs + 50] = NAN;

    const Indices ids = {0, 27, outputs - 1};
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

// Random weights, packed into `memory`.
Matrix random_matrix(Format format, Index outputs, Index inputs, std::vector<char>& memory) {
    static const Floats bias = random_floats(3 * kBiasPadding);
    const Floats weight = random_floats(outputs * inputs);
    memory.resize(kernels.matrix_bytes(format, outputs, inputs));
    const Matrix matrix{format, outputs, inputs, memory.data(), bias.data()};
    std::vector<const void*> rows;
    for (Index i = 0; i < outputs; ++i) rows.push_back(&weight[i * inputs]);
    kernels.pack(2, rows.data(), Type::float32, matrix);
    return matrix;
}

template <class T>
Matrix coded_matrix(const std::vector<T>& weight, Type type, Index outputs, Index inputs, std::vector<char>& memory) {
    memory.resize(kernels.matrix_bytes(Format::bfloat16, outputs, inputs));
    const Matrix matrix{Format::coded, outputs, inputs, memory.data(), nullptr};
    std::vector<const void*> rows;
    for (Index i = 0; i < outputs; ++i) rows.push_back(&weight[i * inputs]);
    if (!kernels.pack_coded(2, rows.data(), type, matrix)) std::abort();
    return matrix;
}

// How many of these bfloat16 weights a coded matrix gives back bit for bit.
Index count_exact(const std::vector<std::uint16_t>& weight, Index outputs, Index inputs) {
    std::vector<char> memory;
    Indices ids(outputs);
    std::iota(ids.begin(), ids.end(), 0);
    Window window{};
    window.tokens = outputs;
    window.token_ids = ids.data();
    Floats found(weight.size());
    kernels.embed(2, coded_matrix(weight, Type::bfloat16, outputs, inputs, memory), window, found.data());
    Index exact = 0;
    for (std::size_t i = 0; i < weight.size(); ++i) {
        const std::uint32_t expected = std::uint32_t(weight[i]) << 16;
        exact += std::memcmp(&found[i], &expected, sizeof expected) == 0;
    }
    return exact;
}

void run_matrix(const std::string& name, Format format) {
    std::vector<char> memory;
    run_products(name, random_matrix(format, 135, 1100, memory), 91);
}

// Every bit pattern must come back, first through the table and then as a rare weight among ones. Prints how many do.
void run_coded_patterns() {
    const Index outputs = 32, width = 128;
    Index exact[2] = {};
    for (Index first = 0; first < 65536; first += outputs * width) {
        std::vector<std::uint16_t> weight(outputs * width);
        for (Index i = 0; i < outputs * width; ++i) weight[i] = std::uint16_t(first + i * 77 % (outputs * width));
        exact[0] += count_exact(weight, outputs, width);
    }
    // The rare ones' low bytes take the same way as any other's, so one for each high byte is enough.
    std::vector<std::uint16_t> ones(outputs * 2048, 0x3F80);
    for (Index high = 0; high < 256; ++high) ones[high * 251] = std::uint16_t(high << 8 | (255 - high));
    exact[1] = count_exact(ones, outputs, 2048);
    print("coded-patterns", exact);
}

void run_coded() {
    const Index outputs = 135, inputs = 1100;
    Floats weight = random_floats(outputs * inputs);
    for (Index i = 0; i < outputs * inputs; i += 997) weight[i] *= 1e-9f;
    for (Index i = 5; i < outputs * inputs; i += 2003) weight[i] *= 40;
    std::vector<char> memory;
    run_products("coded", coded_matrix(weight, Type::float32, outputs, inputs, memory), 28);
}

// Each array is long enough for any format, and those that the format lacks go unread.
void run_blocks(const std::string& name, Format format, int bits) {
    const Index outputs = 70, inputs = 512, count = outputs * inputs;
    const auto integers = random_integers<std::uint8_t>(count, 0, 1 << bits);
    const auto zeros = random_integers<std::uint8_t>(count / 32, 0, 16);
    const auto multipliers = random_integers<std::int8_t>(count / 16, -128, 128);
    const auto halves = random_integers<std::uint16_t>(count / 16, 0x2000, 0x3000);
    const Floats floats = random_floats(count / 32);
    const void* scales = format >= Format::zero_32 ? static_cast<const void*>(floats.data()) : halves.data();
    const Stored stored{integers.data(), scales, zeros.data(), multipliers.data(), &halves[9], &multipliers[9]};
    std::vector<char> memory(kernels.matrix_bytes(format, outputs, inputs));
    const Matrix matrix{format, outputs, inputs, memory.data(), nullptr};
    kernels.repack(2, stored, matrix);
    run_products(name, matrix, 21);
}

void run_experts(const std::string& name, bool renormalize, float alpha, float limit) {
    const Index count = 5, hidden = 37, width = 21, tokens = 21;
    std::vector<char> memory[2 * count];
    Matrix matrices[2 * count];
    const Matrix* pointers[2 * count];
    for (Index i = 0; i < 2 * count; ++i) {
        matrices[i] = i < count ? random_matrix(Format::float32, 2 * width, hidden, memory[i])
                                : random_matrix(Format::float32, hidden, width, memory[i]);
        pointers[i] = &matrices[i];
    }
    const Experts experts{pointers, pointers + count, count, 2, renormalize, alpha, limit};
    const Floats x = random_floats(tokens * hidden), logits = random_floats(tokens * count);
    Floats out(x.size());
    kernels.experts(2, x.data(), logits.data(), tokens, experts, out.data());
    print(name, out);
    for (Index start = 0, size = 1; start < tokens; start += size++)
        kernels.experts(3, &x[start * hidden], &logits[start * count], size, experts, &out[start * hidden]);
    print(name + "/chunked", out);
}

void run_attention(const std::string& name, Type type, Index sliding_window, float softcap = 0) {
    const Index tokens = 91, dim = 86, num_heads = 2, q_width = num_heads * dim, qkv_width = q_width + 2 * dim;
    const Floats qkv = random_floats(tokens * qkv_width), rotary = random_floats(tokens * dim);
    const Floats weight = random_floats(dim);
    const Heads heads{num_heads,
                      1,
                      dim,
                      sliding_window,
                      {weight.data(), 1e-5f},
                      {},
                      0.11f,
                      softcap,
                      softcap ? weight.data() : nullptr};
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

void run_block_attention() {
    const Index tokens = 7, length = 29, dim = 22, block_size = 32, starts[] = {0, tokens}, table[] = {0};
    Heads heads{2, 1, dim, 5, {}, {}, 0.11f, 0};
    heads.causal = false;
    Floats entries = random_floats(2 * block_size * dim), q = random_floats(tokens * 2 * dim), out(q.size());
    const Window window{tokens, 1, 1, 0, nullptr, nullptr, nullptr, starts, &length, table, nullptr};
    kernels.attention(2, q.data(), heads, {Type::float32, block_size, entries.data()}, window, out.data());
    print("block-attention", out);
}

// In chunks, each window leaves up to three entries in the tail, and the next computes the last of them again.
void run_recurrence() {
    const RecurrenceShape shape{2, 4, 21, 37, 4};
    const Index tokens = 22, max_unsettled = 3, row = 1, width = shape.channels() + shape.value_width();
    const Floats qkvz = random_floats(tokens * width), gates = random_floats(tokens * 8), bias = random_floats(4);
    const Floats conv = random_floats(4 * shape.channels()), weight = random_floats(37), rates = {0.01f, 0.1f, 0.5f, 2};
    const Recurrence layer{shape, conv.data(), rates.data(), bias.data(), {weight.data(), 1e-3f}};
    for (const bool chunked : {false, true}) {
        Floats memory(2 * RecurrentRow::floats(shape, max_unsettled), NAN), out(tokens * shape.value_width());
        for (Index start = 0, size = chunked ? 2 : tokens; start + size <= tokens; start += size++ - 1) {
            const Index starts[] = {0, size}, end = start + size, settled = end > 3 ? end - 3 : 0;
            Window window{size, 1, 0, 0, nullptr, nullptr, nullptr, starts, &end, nullptr, nullptr};
            window.recurrent_rows = &row;
            window.settled_lens = &settled;
            kernels.recurrence(chunked ? 3 : 2, &qkvz[start * width], &gates[start * 8], layer,
                               {memory.data(), 2, max_unsettled}, window, &out[start * shape.value_width()]);
        }
        print(chunked ? "recurrence/chunked" : "recurrence", out);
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
    kernels.add_gated(2, x.data(), addend.data(), gate_up.data(), tokens, width, out.data());
    print("add_gated", out);
    kernels.add(2, x.data(), addend.data(), tokens * width, out.data());
    print("add", out);
    kernels.sigmoid_gate(2, x.data(), gate_up.data(), tokens * width, out.data());
    print("sigmoid_gate", out);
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
    run_coded();
    run_coded_patterns();
    run_matrix("int8", Format::int8);
    run_matrix("int4", Format::int4);
    run_blocks("q4_0", Format::q4_0, 4);
    run_blocks("q5_0", Format::q5_0, 5);
    run_blocks("q8_0", Format::q8_0, 8);
    run_blocks("q4_k", Format::q4_k, 4);
    run_blocks("q5_k", Format::q5_k, 5);
    run_blocks("q6_k", Format::q6_k, 6);
    run_blocks("zero_32", Format::zero_32, 4);
    run_blocks("zero_128", Format::zero_128, 4);
    run_experts("experts", false, 0, 0);
    run_experts("clamped-experts", true, 1.7f, 2);
    run_attention("float32", Type::float32, 0);
    run_attention("bfloat16", Type::bfloat16, 37);
    run_attention("float16", Type::float16, 0);
    run_attention("int8", Type::int8, 37);
    run_attention("capped-with-sinks", Type::float32, 37, 0.5f);
    run_block_attention();
    run_recurrence();
    run_rowwise();
    run_sampling();
}
