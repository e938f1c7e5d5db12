// Top-k and top-p cutoffs, and the keyed argmax that hwspec/ops/noise.py defines.

// Maps the bits of floats to integers in the same order, and back.
constexpr std::int32_t ordered(std::int32_t bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }

// The scores that may still be a row's cutoff, each with a weight. Both arrays are padded to whole steps.
struct Candidates {
    static constexpr int kVectors = 4;
    static constexpr Index kStep = kVectors * kLanes;
    float *scores, *weights;
    Index count;

    void pad() {
        for (; count % kStep; ++count) scores[count] = NAN, weights[count] = 0;
    }

    // Copies the scores from `least` up, with a weight of one.
    void fill(const float* row, Index width, float least) {
        count = 0;
        for (Index i = 0; i < width; i += kLanes) {
            const Floats v = load_padded(row + i, width - i, NAN);
            if (!any(v >= least)) continue;
            store(scores + count, v >= least ? v : splat(NAN));
            store(weights + count, v >= least ? splat(1) : Floats{});
            count += kLanes;
        }
        pad();
    }

    double weight_from(float least) const {
        Floats sums[kVectors] = {};
        for (Index i = 0; i < count; i += kStep) {
            HWSPEC_UNROLL
            for (int v = 0; v < kVectors; ++v)
                sums[v] += Floats(Ints(load(weights + i + v * kLanes)) & (load(scores + i + v * kLanes) >= least));
        }
        double sum = 0;
        for (int v = 0; v < kVectors; ++v)
            for (int lane = 0; lane < kLanes; ++lane) sum += sums[v][lane];
        return sum;
    }

    // Drops the vectors with no score from `least` up to `limit`, and the weights of the others outside it.
    void narrow(float least, float limit) {
        Index kept = 0;
        for (Index i = 0; i < count; i += kLanes) {
            const Floats v = load(scores + i), weight = load(weights + i);
            const Ints inside = (v >= least) & (v < limit);
            store(scores + kept, v);
            store(weights + kept, Floats(Ints(weight) & inside));
            kept += any(inside) ? kLanes : 0;
        }
        count = kept;
        pad();
    }

    // The highest score that, with the larger ones, weighs `target` or more. It bisects over all floats from `least`
    // to `most`: at most 32 vector passes, which shorten as the range closes in.
    float select(double target, float least, float most) {
        Index low = rank(least), high = rank(most) + 1;
        double from_high = 0, dropped = 0;
        for (int pass = 1; high - low > 1; ++pass) {
            const Index middle = low + (high - low) / 2;
            const double weight = dropped + weight_from(value(middle));
            if (weight >= target) {
                low = middle;
            } else {
                high = middle;
                from_high = weight;
            }
            if (pass >= 10 && pass % 4 == 2) {
                narrow(value(low), value(high));
                dropped = from_high;
            }
        }
        return next_score(value(low));
    }

    // Sums round differently after `narrow`, which could leave the answer just below a score and not on it.
    float next_score(float least) const {
        Floats negated = splat(-INFINITY);
        for (Index i = 0; i < count; i += kLanes)
            negated = load(scores + i) >= least ? larger(negated, -load(scores + i)) : negated;
        return lane_max(negated) > -INFINITY ? -lane_max(negated) : least;
    }

    static Index rank(float score) { return ordered(read<std::int32_t>(&score)); }

    static float value(Index rank) {
        const std::int32_t bits = ordered(std::int32_t(rank));
        return read<float>(&bits);
    }
};

struct Cutoff {
    const float* scores;
    Index width;
    const Index* top_k;
    const float* top_p;
    float *out, *temporaries;
    Index stride;

    void run(Index index, int thread) const {
        float* own = temporaries + 2 * thread * stride;
        out[index] = find(scores + index * width, top_k[index], top_p[index], Candidates{own, own + stride, 0});
    }

    float find(const float* row, Index k, float p, Candidates candidates) const {
        const float most = row_max(row, width) + 0.0f;  // never -0, which ranks below 0
        if (!std::isfinite(most)) return -INFINITY;     // keep everything, and `sample` reports the row
        Floats negated = splat(-most);
        for (Index i = 0; i < width; i += kLanes) negated = larger(negated, -load_padded(row + i, width - i, most));
        float least = -lane_max(negated);
        if (k < width) {
            candidates.fill(row, width, least);
            least = candidates.select(double(k), least, most);
        }
        if (p >= 1) return least;
        candidates.fill(row, width, least);
        for (Index i = 0; i < candidates.count; i += kLanes) {
            const Floats v = load(candidates.scores + i);
            store(candidates.weights + i, v == v ? exp_nonpositive(v - most) : Floats{});
        }
        return candidates.select(p * candidates.weight_from(least), least, most);
    }
};

void cutoff(int threads, const float* scores, Index rows, Index width, const Index* top_k, const float* top_p,
            float* out) {
    threads = int(std::min<Index>(rows, threads_for(rows * width, threads)));
    const Index stride = round_up(width, Candidates::kStep) + kLanes;
    float* temporaries = static_cast<float*>(scratch(2 * threads * stride * sizeof(float)));
    launch(threads, rows, Cutoff{scores, width, top_k, top_p, out, temporaries, stride});
}

constexpr std::uint64_t splitmix64(std::uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

HWSPEC_INLINE Words fmix32(Words x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

HWSPEC_INLINE Floats uniform(std::uint64_t key, Index first_token) {
    const Words tokens = Words(lane_numbers()) + std::uint32_t(first_token);
    const Words bits = fmix32(fmix32(tokens ^ std::uint32_t(key)) ^ std::uint32_t(key >> 32));
    const Floats v = (__builtin_convertvector(Ints(bits >> 1), Floats) + 0.5f) * 0x1p-31f;
    return v < 1.0f ? v : splat(1 - 0x1p-24f);
}

// More than the noise that `v` gives, without a logarithm. The noise is at most -ln v, and a float's bits, read as an
// integer, are a piecewise linear function that stays below its log2. The last term covers rounding.
HWSPEC_INLINE Floats noise_bound(Floats v) {
    return __builtin_convertvector(0x3F800000 - Ints(v), Floats) * (0.69314718f * 0x1p-23f) + 0.001f;
}

template <bool Noisy>
Index argmax(const float* row, Index width, std::uint64_t key) {
    float best = -FLT_MAX;
    Index winner = -1;
    for (Index i = 0; i < width; i += kLanes) {
        const Floats scores = load_padded(row + i, width - i, -INFINITY);
        const Floats v = Noisy ? uniform(key, i) : Floats{};
        const Floats bounds = Noisy ? scores + noise_bound(v) : scores;
        if (!any(~(bounds < best))) continue;  // NaN goes on
        for (int lane = 0; lane < kLanes; ++lane) {
            if (bounds[lane] < best) continue;
            const float score = Noisy ? scores[lane] - std::log(-std::log1p(-v[lane])) : scores[lane];
            if (!std::isfinite(score)) return -1;
            if (score > best || winner < 0) best = score, winner = i + lane;
        }
    }
    return winner;
}

struct Sample {
    const float* scores;
    Index width;
    const std::uint8_t* noisy;
    const Index *seeds, *positions;
    Index* out;

    void run(Index index, int) const {
        const float* row = scores + index * width;
        const std::uint64_t key = splitmix64(seeds[index] + std::uint64_t(positions[index]) * 0x9E3779B97F4A7C15);
        out[index] = noisy && noisy[index] ? argmax<true>(row, width, key) : argmax<false>(row, width, key);
    }
};

void sample(int threads, const float* scores, Index rows, Index width, const std::uint8_t* noisy, const Index* seeds,
            const Index* positions, Index* out) {
    launch(threads_for(rows * width, threads), rows, Sample{scores, width, noisy, seeds, positions, out});
}
