// The ops that take one token's row at a time.

inline void normalize(const float* x, Index width, const Norm& norm, float* out) {
    Floats squares = {};
    for (Index i = 0; i < width; i += kLanes) {
        const Floats v = load(x + i, width - i);
        squares = mul_add(v, v, squares);
    }
    const float scale = 1.0f / std::sqrt(lane_sum(squares) / float(width) + norm.eps);
    for (Index i = 0; i < width; i += kLanes)
        store(out + i, load(x + i, width - i) * scale * load(norm.weight + i, width - i), width - i);
}

struct Normalize {
    float* x;
    const float* addend;
    Index width;
    const Norm& norm;
    float* out;

    void run(Index token, int) const {
        const Index start = token * width, end = start + width;
        for (Index i = start; addend && i < end; i += kLanes)
            store(x + i, load(x + i, end - i) + load(addend + i, end - i), end - i);
        normalize(x + start, width, norm, out + start);
    }
};

void norm(int threads, float* x, const float* addend, Index tokens, Index width, const Norm& norm, float* out) {
    launch(threads_for(tokens * width, threads), tokens, Normalize{x, addend, width, norm, out});
}

// SiLU is x * sigmoid(x). The tanh approximation of GELU is x * sigmoid of a cubic in x.
template <Gate kGate>
struct Activation {
    static constexpr Index kSpan = 2048;  // elements per task
    static constexpr float kGeluFactor = 1.59576912f;  // 2 * sqrt(2 / pi)
    const float* gate_up;
    Index width, spans;
    float* out;

    void run(Index task, int) const {
        const Index token = task / spans, start = task % spans * kSpan, end = std::min(width, start + kSpan);
        const float *gates = gate_up + 2 * token * width, *ups = gates + width;
        float* row = out + token * width;
        for (Index i = start; i < end; i += kLanes) {
            const Floats gate = load(gates + i, end - i);
            const Floats inner = kGate == Gate::silu ? gate : kGeluFactor * (gate + 0.044715f * gate * gate * gate);
            const Floats decay = exp_nonpositive(-magnitude(inner));
            const Floats activated = (gate < 0.0f ? gate * decay : gate) / (1.0f + decay);
            store(row + i, activated * load(ups + i, end - i), end - i);
        }
    }
};

void activation(int threads, Gate gate, const float* gate_up, Index tokens, Index width, float* out) {
    const Index spans = ceil_div(width, Activation<Gate::silu>::kSpan);
    threads = threads_for(tokens * width, threads);
    if (gate == Gate::silu)
        launch(threads, tokens * spans, Activation<Gate::silu>{gate_up, width, spans, out});
    else
        launch(threads, tokens * spans, Activation<Gate::gelu>{gate_up, width, spans, out});
}
