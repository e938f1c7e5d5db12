#include "program.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace hwspec {

Program::Program(const Device& device, Index max_tokens)
    : kernels_(device.kernels), threads_(device.threads), max_tokens_(max_tokens) {
    require(max_tokens >= 0, "max_tokens must not be negative");
}

void Program::embed(const std::shared_ptr<OwnedMatrix>& table, const py::array& out) {
    require(table && table->kernels == kernels_, "the matrix was not packed for this instruction set");
    require(!table->matrix.below, "an embedding must have one format");
    float* to = keep(out, "out", {max_tokens_, table->matrix.inputs});
    needs_window_ = true;
    vocabulary_ = std::min(vocabulary_, table->matrix.outputs);
    append([=](const Kernels& k, int threads, const Window& window) { k.embed(threads, table->matrix, window, to); });
}

void Program::linear(const py::array& x, const std::shared_ptr<OwnedMatrix>& matrix, const py::array& out) {
    require(matrix && matrix->kernels == kernels_, "the matrix was not packed for this instruction set");
    const float* from = keep(x, "x", {max_tokens_, matrix->matrix.inputs});
    float* to = keep(out, "out", {max_tokens_, matrix->matrix.all_outputs()});
    append([=](const Kernels& k, int threads, const Window& window) {
        k.linear(threads, from, window.tokens, matrix->matrix, to);
    });
}

void Program::norm(const py::array& x, const std::optional<py::array>& addend, const NormArgument& norm,
                   const py::array& out) {
    float* from = keep(x, "x", {max_tokens_, kAny});
    const Index width = x.shape(1);
    const float* extra = addend ? keep(*addend, "the addend", {max_tokens_, width}) : nullptr;
    const Norm parameters = keep(norm, width);
    float* to = keep(out, "out", {max_tokens_, width});
    append([=](const Kernels& k, int threads, const Window& window) {
        k.norm(threads, from, extra, window.tokens, width, parameters, to);
    });
}

void Program::activation(const py::array& gate_up, bool gelu, const py::array& out) {
    float* to = keep(out, "out", {max_tokens_, kAny});
    const Index width = out.shape(1);
    const float* from = keep(gate_up, "gate_up", {max_tokens_, 2 * width});
    append([=](const Kernels& k, int threads, const Window& window) {
        k.activation(threads, gelu ? Gate::gelu : Gate::silu, from, window.tokens, width, to);
    });
}

void Program::experts(const py::array& x, const py::array& router_logits, const ExpertsArgument& experts,
                      const py::array& out) {
    const auto& [gate_up, down, per_token, renormalize, clamp] = experts;
    const Index count = Index(gate_up.size());
    require(per_token > 0 && per_token <= count, "per_token must be from 1 to the number of experts");
    require(down.size() == gate_up.size() && down[0], "each expert needs both of its matrices");
    const auto [alpha, limit] = clamp.value_or(std::pair(0.0f, 0.0f));
    require(!clamp || limit > 0, "the clamp's limit must be positive");
    const float* from = keep(x, "x", {max_tokens_, kAny});
    const float* logits = keep(router_logits, "router_logits", {max_tokens_, count});
    const Index hidden = x.shape(1), width = down[0]->matrix.inputs;
    float* to = keep(out, "out", {max_tokens_, hidden});
    const Experts settings{nullptr, nullptr, count, per_token, renormalize, alpha, limit};
    append([=, owners = experts, first = views(gate_up, 2 * width, hidden), second = views(down, hidden, width)](
               const Kernels& k, int threads, const Window& window) {
        Experts layer = settings;
        layer.gate_up = first.data();
        layer.down = second.data();
        k.experts(threads, from, logits, window.tokens, layer, to);
    });
}

void Program::add_gated(const py::array& x, const py::array& shared, const py::array& gate, const py::array& out) {
    const float* first = keep(x, "x", {max_tokens_, kAny});
    const Index width = x.shape(1);
    const float* second = keep(shared, "shared", {max_tokens_, width});
    const float* gates = keep(gate, "gate", {max_tokens_, 1});
    float* to = keep(out, "out", {max_tokens_, width});
    append([=](const Kernels& k, int threads, const Window& window) {
        k.add_gated(threads, first, second, gates, window.tokens, width, to);
    });
}

void Program::add(const py::array& x, const py::array& y, const py::array& out) {
    const float* first = keep(x, "x", {max_tokens_, kAny});
    const Index width = x.shape(1);
    const float* second = keep(y, "the addend", {max_tokens_, width});
    float* to = keep(out, "out", {max_tokens_, width});
    append([=](const Kernels& k, int threads, const Window& window) {
        k.add(threads, first, second, window.tokens * width, to);
    });
}

void Program::concat(const std::vector<py::array>& parts, const py::array& out) {
    std::vector<std::pair<const float*, Index>> sources;  // each with its width
    Index total = 0;
    for (const py::array& part : parts) {
        const float* from = keep(part, "a part", {max_tokens_, kAny});
        total += sources.emplace_back(from, part.shape(1)).second;
    }
    float* const start = keep(out, "out", {max_tokens_, total});
    append([=](const Kernels&, int, const Window& window) {
        float* to = start;
        for (Index token = 0; token < window.tokens; ++token)
            for (const auto& [from, width] : sources) to = std::copy_n(from + token * width, width, to);
    });
}

void Program::sigmoid_gate(const py::array& x, const py::array& gate, const py::array& out) {
    const float* from = keep(x, "x", {max_tokens_, kAny});
    const Index width = x.shape(1);
    const float* gates = keep(gate, "gate", {max_tokens_, width});
    float* to = keep(out, "out", {max_tokens_, width});
    append([=](const Kernels& k, int threads, const Window& window) {
        k.sigmoid_gate(threads, from, gates, window.tokens * width, to);
    });
}

void Program::multiply(const py::array& x, float factor, const py::array& out) {
    const float* from = keep(x, "x", {max_tokens_, kAny});
    const Index width = x.shape(1);
    float* to = keep(out, "out", {max_tokens_, width});
    append([=](const Kernels& k, int threads, const Window& window) {
        k.multiply(threads, from, window.tokens * width, factor, to);
    });
}

void Program::softcap(const py::array& x, float cap, const py::array& out) {
    require(cap > 0, "the soft cap must be positive");
    const float* from = keep(x, "x", {max_tokens_, kAny});
    const Index width = x.shape(1);
    float* to = keep(out, "out", {max_tokens_, width});
    append([=](const Kernels& k, int threads, const Window& window) {
        k.softcap(threads, from, window.tokens * width, cap, to);
    });
}

void Program::rotate_and_cache(const py::array& qkv, const py::array& rotary, const HeadsArgument& heads,
                               const py::array& cache, const py::array& out) {
    const Heads shape = keep(heads);
    const Cache entries = keep(cache, shape);
    const float* from = keep(qkv, "qkv", {max_tokens_, (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim});
    const float* angles = keep(rotary, "rotary", {kAny, shape.head_dim});
    float* to = keep(out, "out", {max_tokens_, shape.num_heads * shape.head_dim});
    needs_window_ = true;
    positions_ = std::min<Index>(positions_, rotary.shape(0));
    cache_rows_ = std::min<Index>(cache_rows_, cache.shape(0) * entries.block_size);
    append([=](const Kernels& k, int threads, const Window& window) {
        k.rotate_and_cache(threads, from, angles, shape, entries, window, to);
    });
}

void Program::attention(const py::array& q, const HeadsArgument& heads, const py::array& cache, const py::array& out) {
    const Heads shape = keep(heads);
    const Cache entries = keep(cache, shape);
    const float* from = keep(q, "q", {max_tokens_, shape.num_heads * shape.head_dim});
    float* to = keep(out, "out", {max_tokens_, shape.num_heads * shape.head_dim});
    needs_window_ = true;
    has_block_attention_ |= !shape.causal;
    blocks_ = std::min<Index>(blocks_, cache.shape(0));
    block_size_ = std::min(block_size_, entries.block_size);
    append([=](const Kernels& k, int threads, const Window& window) {
        k.attention(threads, from, shape, entries, window, to);
    });
}

void Program::recurrence(const py::array& qkvz, const py::array& gates, const RecurrenceArgument& layer,
                         const py::array& state, const py::array& out) {
    const Recurrence parameters = keep(layer);
    const RecurrenceShape& shape = parameters.shape;
    const RecurrentRows rows = checked_rows(state, shape);
    buffers_.push_back(state);
    const float* from = keep(qkvz, "qkvz", {max_tokens_, shape.channels() + shape.value_width()});
    const float* b_and_a = keep(gates, "gates", {max_tokens_, 2 * shape.num_value_heads});
    float* to = keep(out, "out", {max_tokens_, shape.value_width()});
    needs_window_ = true;
    recurrent_layers_.emplace_back(rows, shape);
    append([=](const Kernels& k, int threads, const Window& window) {
        k.recurrence(threads, from, b_and_a, parameters, rows, window, to);
    });
}

void Program::run(const CheckedWindow* checked) {
    require(checked || !needs_window_, "this program needs a window");
    Window window{};
    window.tokens = max_tokens_;
    if (checked) {
        check(*checked);
        window = checked->view();
    }
    has_run_ = true;
    if (window.tokens == 0) return;
    py::gil_scoped_release unlocked;
    for (const Step& step : steps_) step(*kernels_, threads_, window);
}

std::vector<const Matrix*> Program::views(const Matrices& matrices, Index outputs, Index inputs) const {
    std::vector<const Matrix*> found;
    for (const auto& owned : matrices) {
        require(owned && owned->kernels == kernels_, "the matrix was not packed for this instruction set");
        require(owned->matrix.all_outputs() == outputs && owned->matrix.inputs == inputs,
                "each expert must have the same width, and fit x");
        found.push_back(&owned->matrix);
    }
    return found;
}

void Program::check(const CheckedWindow& checked) const {
    const Window window = checked.view();
    if (window.tokens > max_tokens_)
        throw std::invalid_argument("the window has " + std::to_string(window.tokens) +
                                    " tokens, but there is room for " + std::to_string(max_tokens_));
    require_below(checked.last_token_id, vocabulary_, "token id");
    require_below(checked.last_position, positions_, "position");
    require_below(checked.last_cache_row, cache_rows_, "cache row");
    require_below(checked.last_block, blocks_, "block id");
    if (block_size_ != kUnlimited)
        require(checked.longest_context <= window.table_width * block_size_, "block_tables must cover context_lens");
    require(!has_block_attention_ || !window.tree_mask, "attention that is not causal cannot take a tree_mask");
    for (const auto& [rows, shape] : recurrent_layers_) require_resumable(rows, shape, window);
}

void Program::append(Step step) {
    // Another thread may be walking the steps without the GIL.
    require(!has_run_, "a program cannot grow once it has run");
    steps_.push_back(std::move(step));
}

float* Program::keep(const py::array& array, const char* name, std::initializer_list<Index> shape) {
    float* data = data_of<float>(array, name, shape);
    buffers_.push_back(array);
    return data;
}

Norm Program::keep(const NormArgument& norm, Index width) {
    return {keep(std::get<0>(norm), "the norm's weight", {width}), std::get<1>(norm)};
}

Heads Program::keep(const HeadsArgument& heads) {
    constexpr Index kMost = 1 << 20;  // keeps products of these from overflowing
    const auto& [num_heads, num_kv_heads, head_dim, sliding_window, q_norm, k_norm, scale, softcap, sinks, causal] =
        heads;
    require(num_kv_heads > 0 && num_heads > 0 && num_heads < kMost && num_heads % num_kv_heads == 0,
            "num_heads must be a positive multiple of num_kv_heads");
    require(head_dim > 0 && head_dim < kMost && head_dim % 2 == 0, "head_dim must be positive and even");
    require(sliding_window.value_or(1) > 0, "sliding_window must be positive");
    require(scale.value_or(1) > 0 && softcap.value_or(1) > 0, "the scores' scale and soft cap must be positive");
    return {num_heads,
            num_kv_heads,
            head_dim,
            sliding_window.value_or(0),
            q_norm ? keep(*q_norm, head_dim) : Norm{},
            k_norm ? keep(*k_norm, head_dim) : Norm{},
            scale.value_or(1.0f / std::sqrt(float(head_dim))),
            softcap.value_or(0),
            sinks ? keep(*sinks, "sinks", {num_heads}) : nullptr,
            causal};
}

Recurrence Program::keep(const RecurrenceArgument& layer) {
    const auto& [sizes, conv, decay_rate, decay_bias, norm] = layer;
    const RecurrenceShape shape = checked_shape(sizes);
    return {shape, keep(conv, "conv", {shape.conv_size, shape.channels()}),
            keep(decay_rate, "decay_rate", {shape.num_value_heads}),
            keep(decay_bias, "decay_bias", {shape.num_value_heads}), keep(norm, shape.value_dim)};
}

Cache Program::keep(const py::array& cache, const Heads& heads) {
    const Cache checked = checked_cache(cache, heads.num_kv_heads, heads.head_dim);
    buffers_.push_back(cache);
    return checked;
}

}  // namespace hwspec
