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

// x * sigmoid(inner).
HWSPEC_INLINE Floats times_sigmoid(Floats x, Floats inner) {
    const Floats decay = exp_nonpositive(-magnitude(inner));
    return (inner < 0.0f ? x * decay : x) / (1.0f + decay);
}

struct Silu {
    HWSPEC_INLINE Floats of(Floats gate, Floats up) const { return times_sigmoid(gate, gate) * up; }
};

// The tanh approximation is x * sigmoid of a cubic in x.
struct Gelu {
    static constexpr float kFactor = 1.59576912f;  // 2 * sqrt(2 / pi)

    HWSPEC_INLINE Floats of(Floats gate, Floats up) const {
        return times_sigmoid(gate, kFactor * (gate + 0.044715f * gate * gate * gate)) * up;
    }
};

// hwspec.ops.experts.Clamp. It keeps NaN.
struct Clamped {
    float alpha, limit;

    HWSPEC_INLINE Floats of(Floats gate, Floats up) const {
        gate = gate > limit ? splat(limit) : gate;
        up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
        return times_sigmoid(gate, gate * alpha) * (up + 1.0f);
    }
};

template <class Formula>
struct Activation {
    static constexpr Index kSpan = 2048;  // elements per task
    Formula formula;
    const float* gate_up;
    Index width, spans;
    float* out;

    void run(Index task, int) const {
        const Index token = task / spans, start = task % spans * kSpan, end = std::min(width, start + kSpan);
        const float *gates = gate_up + 2 * token * width, *ups = gates + width;
        float* row = out + token * width;
        for (Index i = start; i < end; i += kLanes)
            store(row + i, formula.of(load(gates + i, end - i), load(ups + i, end - i)), end - i);
    }
};

template <class Formula>
void activate(int threads, Formula formula, const float* gate_up, Index tokens, Index width, float* out) {
    const Index spans = ceil_div(width, Activation<Formula>::kSpan);
    launch(threads_for(tokens * width, threads), tokens * spans,
           Activation<Formula>{formula, gate_up, width, spans, out});
}

void activation(int threads, Gate gate, const float* gate_up, Index tokens, Index width, float* out) {
    if (gate == Gate::silu) return activate(threads, Silu{}, gate_up, tokens, width, out);
    activate(threads, Gelu{}, gate_up, tokens, width, out);
}

struct AddGated {
    const float *x, *shared, *gate;
    Index width;
    float* out;

    void run(Index token, int) const {
        const Floats weight = times_sigmoid(splat(1.0f), splat(gate[token]));
        for (Index i = token * width, end = i + width; i < end; i += kLanes)
            store(out + i, mul_add(weight, load(shared + i, end - i), load(x + i, end - i)), end - i);
    }
};

void add_gated(int threads, const float* x, const float* shared, const float* gate, Index tokens, Index width,
               float* out) {
    launch(threads_for(tokens * width, threads), tokens, AddGated{x, shared, gate, width, out});
}
