// A list of kernel calls over fixed buffers. An eager op is a program of one step; a recorded pass has hundreds.
#pragma once

#include <functional>
#include <limits>
#include <tuple>

#include "matrices.h"
#include "recurrent_layers.h"

namespace hwspec {

using NormArgument = std::tuple<py::array, float>;  // weight, eps
// num_heads, num_kv_heads, head_dim, sliding_window, q_norm, k_norm, scale, softcap, sinks, causal
using HeadsArgument =
    std::tuple<Index, Index, Index, std::optional<Index>, std::optional<NormArgument>, std::optional<NormArgument>,
               std::optional<float>, std::optional<float>, OptionalArray, bool>;
// shape, conv, decay_rate, decay_bias, norm
using RecurrenceArgument = std::tuple<ShapeArgument, py::array, py::array, py::array, NormArgument>;
using Matrices = std::vector<std::shared_ptr<OwnedMatrix>>;
// gate_up, down, per_token, renormalize, and a clamp's alpha and limit
using ExpertsArgument = std::tuple<Matrices, Matrices, Index, bool, std::optional<std::pair<float, float>>>;

// Adding a step checks its shapes and keeps its buffers alive. Activations are float32 [max_tokens, width].
class Program {
public:
    Program(const Device& device, Index max_tokens);

    void embed(const std::shared_ptr<OwnedMatrix>& table, const py::array& out);
    void linear(const py::array& x, const std::shared_ptr<OwnedMatrix>& matrix, const py::array& out);
    void norm(const py::array& x, const std::optional<py::array>& addend, const NormArgument& norm,
              const py::array& out);
    void activation(const py::array& gate_up, bool gelu, const py::array& out);
    void experts(const py::array& x, const py::array& router_logits, const ExpertsArgument& experts,
                 const py::array& out);
    void add_gated(const py::array& x, const py::array& shared, const py::array& gate, const py::array& out);
    void add(const py::array& x, const py::array& y, const py::array& out);
    void concat(const std::vector<py::array>& parts, const py::array& out);
    void sigmoid_gate(const py::array& x, const py::array& gate, const py::array& out);
    void multiply(const py::array& x, float factor, const py::array& out);
    void softcap(const py::array& x, float cap, const py::array& out);
    void rotate_and_cache(const py::array& qkv, const py::array& rotary, const HeadsArgument& heads,
                          const py::array& cache, const py::array& out);
    void attention(const py::array& q, const HeadsArgument& heads, const py::array& cache, const py::array& out);
    void recurrence(const py::array& qkvz, const py::array& gates, const RecurrenceArgument& layer,
                    const py::array& state, const py::array& out);

    // Runs every step on the window's tokens, or without one on all rows. A bad window is refused before any step.
    void run(const CheckedWindow* window);

private:
    using Step = std::function<void(const Kernels&, int threads, const Window&)>;
    static constexpr Index kUnlimited = std::numeric_limits<Index>::max();

    void append(Step step);
    float* keep(const py::array& array, const char* name, std::initializer_list<Index> shape);
    Norm keep(const NormArgument& norm, Index width);
    Heads keep(const HeadsArgument& heads);
    Recurrence keep(const RecurrenceArgument& layer);
    Cache keep(const py::array& cache, const Heads& heads);
    std::vector<const Matrix*> views(const Matrices& matrices, Index outputs, Index inputs) const;
    void check(const CheckedWindow& window) const;

    const Kernels* kernels_;
    int threads_;
    Index max_tokens_;
    std::vector<Step> steps_;
    std::vector<py::array> buffers_;
    std::vector<std::pair<RecurrentRows, RecurrenceShape>> recurrent_layers_;
    bool has_run_ = false, needs_window_ = false, has_block_attention_ = false;
    // The tightest limits that any step puts on a window.
    Index vocabulary_ = kUnlimited, positions_ = kUnlimited, cache_rows_ = kUnlimited, blocks_ = kUnlimited,
          block_size_ = kUnlimited;
};

}  // namespace hwspec
