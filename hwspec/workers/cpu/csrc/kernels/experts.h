// A mixture of experts. Tokens are grouped by expert, so that a pass reads each chosen expert once.
//
// A token's result is the sum over its experts in the order of their numbers, whatever other tokens choose.

// Experts run in waves of about this many choices, so that a wave's activations stay in the CPU's caches.
constexpr Index kWaveChoices = 128;

// One token's choice of one expert.
struct Choice {
    Index expert;
    float weight;
    Index place;  // among all choices, when they are grouped by expert
};

// Writes one token's choices, in the order of their experts. The lower number wins a tie.
inline void route(const float* logits, const Experts& experts, Choice* choices) {
    Index count = 0, weakest = 0;
    for (Index expert = 0; expert < experts.count; ++expert) {
        if (count == experts.per_token) {
            if (!(logits[expert] > logits[choices[weakest].expert])) continue;
            std::copy(choices + weakest + 1, choices + count, choices + weakest);
            --count;
        }
        choices[count++].expert = expert;
        weakest = 0;
        for (Index i = 1; i < count; ++i)
            if (logits[choices[i].expert] <= logits[choices[weakest].expert]) weakest = i;
    }

    const float most = row_max(logits, experts.count);
    float total = 0;
    for (Index i = 0; i < count; ++i) total += choices[i].weight = std::exp(logits[choices[i].expert] - most);
    if (!experts.renormalize) {
        Floats all = {};
        for (Index i = 0; i < experts.count; i += kLanes)
            all += exp_nonpositive(load_padded(logits + i, experts.count - i, -INFINITY) - most);
        total = lane_sum(all);
    }
    // The comparisons above pass over a NaN. It must reach the logits, so that the request ends with an error.
    if (std::any_of(logits, logits + experts.count, [](float logit) { return logit != logit; })) total = NAN;
    for (Index i = 0; i < count; ++i) choices[i].weight /= total;
}

// Which tokens chose which experts.
struct Routing {
    const float* logits;
    const Experts& experts;
    std::vector<Choice> choices;  // [tokens][per_token]
    std::vector<Index> starts;    // [experts + 1]: each expert's first place
    std::vector<Index> tokens;    // at each place

    Routing(int threads, const float* logits, Index count, const Experts& experts)
        : logits(logits),
          experts(experts),
          choices(count * experts.per_token),
          starts(experts.count + 1),
          tokens(choices.size()) {
        launch(threads_for(Index(choices.size()) * experts.count, threads), count, Route{*this});
        for (Choice& choice : choices) choice.place = starts[choice.expert + 1]++;
        for (Index expert = 0; expert < experts.count; ++expert) starts[expert + 1] += starts[expert];
        for (std::size_t i = 0; i < choices.size(); ++i)
            tokens[choices[i].place += starts[choices[i].expert]] = i / experts.per_token;
    }

    Index size(Index expert) const { return starts[expert + 1] - starts[expert]; }

private:
    struct Route {
        Routing& routing;

        void run(Index token, int) const {
            const Experts& experts = routing.experts;
            route(routing.logits + token * experts.count, experts, &routing.choices[token * experts.per_token]);
        }
    };
};

// Adds the weighted outputs at the places from `first` to `end` to their tokens' sums.
struct Combine {
    const Routing& routing;
    Index first, end, width;
    const float* outputs;
    float* sums;

    void run(Index token, int) const {
        const Index per_token = routing.experts.per_token;
        float* sum = sums + token * width;
        for (Index slot = 0; slot < per_token; ++slot) {
            const Choice& choice = routing.choices[token * per_token + slot];
            if (choice.place < first || choice.place >= end) continue;
            const float* output = outputs + (choice.place - first) * width;
            for (Index i = 0; i < width; i += kLanes) {
                const Floats before = slot ? load(sum + i, width - i) : Floats{};
                store(sum + i, mul_add(splat(choice.weight), load(output + i, width - i), before), width - i);
            }
        }
    }
};

// Runs the experts from `first` to `end`.
inline void run_wave(int threads, const float* x, Index tokens, const Routing& routing, Index first, Index end,
                     float* out) {
    const Experts& experts = routing.experts;
    const Index hidden = experts.gate_up[0]->inputs, width = experts.down[0]->inputs;
    const Index start = routing.starts[first], count = routing.starts[end] - start;
    // The outputs take the place of the gate and up projections, which have been used by then.
    const Index activated_floats = round_up(count * width, kLine);
    float* activated =
        static_cast<float*>(outer_scratch((activated_floats + count * std::max(2 * width, hidden)) * sizeof(float)));
    float *gate_up = activated + activated_floats, *outputs = gate_up;

    Multiplier multiplier;
    for (Index expert = first; expert < end; ++expert) {
        const Index place = routing.starts[expert], size = routing.size(expert);
        if (size)
            multiplier.add(*experts.gate_up[expert], x, &routing.tokens[place], size,
                           gate_up + (place - start) * 2 * width);
    }
    multiplier.run(threads);
    if (experts.limit)
        activate(threads, Clamped{experts.alpha, experts.limit}, gate_up, count, width, activated);
    else
        activate(threads, Silu{}, gate_up, count, width, activated);
    for (Index expert = first; expert < end; ++expert) {
        const Index row = routing.starts[expert] - start, size = routing.size(expert);
        if (size) multiplier.add(*experts.down[expert], activated + row * width, nullptr, size, outputs + row * hidden);
    }
    multiplier.run(threads);
    launch(threads_for(count * hidden, threads), tokens, Combine{routing, start, start + count, hidden, outputs, out});
}

void experts(int threads, const float* x, const float* router_logits, Index tokens, const Experts& experts,
             float* out) {
    const Routing routing(threads, router_logits, tokens, experts);
    for (Index first = 0, end = 0; routing.starts[first] < routing.starts.back(); first = end) {
        while (end < experts.count && routing.starts[end] - routing.starts[first] < kWaveChoices * threads) ++end;
        run_wave(threads, x, tokens, routing, first, end, out);
    }
}
