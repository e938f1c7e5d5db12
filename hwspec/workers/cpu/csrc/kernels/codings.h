// How a group of kChunk weights, and a group of a token's inputs, become integers.
//
// A coding has, for the groups of one vector of outputs:
//   kBits, kOffset   the stored integer is the signed one plus kOffset
//   prepare          changes the weights to what is rounded, and returns their bfloat16 step
//   restore          undoes that change
//   limit            holds steps to the integers' range
//   put, get         four inputs of one half of a panel, as a byte each
// And for one token's group:
//   prepare_inputs   the same as `prepare`, with a float step
//
// With kShortSums a group's products go to two 16-bit sums: one for the first two of every four inputs, and one for
// the others. Each coding keeps both in range, by a rule that is the same on every instruction set.

constexpr float kLeastScale = 1e-36f;  // its inverse is finite

// Four neighbouring inputs.
typedef float Quad __attribute__((vector_size(16)));
constexpr int kQuads = kChunk / 4;

// The Walsh-Hadamard transform across vectors. Applied twice, it multiplies by Count.
template <int Bit = 1, class V, int Count>
HWSPEC_INLINE void rotate(V (&values)[Count]) {
    HWSPEC_UNROLL
    for (int pair = 0; pair < Count / 2; ++pair) {
        const int i = pair + pair / Bit * Bit;
        const V low = values[i], high = values[i + Bit];
        values[i] = low + high;
        values[i + Bit] = low - high;
    }
    if constexpr (2 * Bit < Count) rotate<2 * Bit>(values);
}

HWSPEC_INLINE Quad swap_neighbours(Quad v) { return Quad{v[1], v[0], v[3], v[2]}; }
HWSPEC_INLINE Quad swap_pairs(Quad v) { return Quad{v[2], v[3], v[0], v[1]}; }

HWSPEC_INLINE Quad widen(Quad most, Quad v) {
    most = v > most ? v : most;
    return -v > most ? -v : most;
}

HWSPEC_INLINE float largest(Quad v) { return std::max(std::max(v[0], v[1]), std::max(v[2], v[3])); }

// Bytes as [kChunk / 4][kPanel][4].
//
// Sums of plain bytes would need 32 bits, at twice the work. Slightly longer steps keep them in 16, and rotating both
// sides wins the precision back: it spreads an outlier, which would set the step, over its whole group.
struct Int8 {
    static constexpr int kBits = 8, kMostWeight = 112, kOffset = kUnsignedWeights ? kMostWeight : 0;
    // A sum is at most the product of its two vectors' lengths, and 181 * 181 fits. Rounding adds up to 2 to a length.
    static constexpr float kMostLength = 178.9f;
    // Two products with stored weights are added with saturation, and 2 * 112 * 146 fits. Rounding adds up to 1.
    static constexpr float kMostPair = 145;

    static HWSPEC_INLINE Floats prepare(Floats (&weights)[kChunk]) {
        rotate(weights);
        Floats most = splat(kLeastScale), squares[2] = {};
        for (Floats& weight : weights) most = larger(most, magnitude(weight *= 1.0f / kChunk));
        const Floats inverse = 1.0f / most;
        for (int k = 0; k < kChunk; k += 4) {
            HWSPEC_UNROLL
            for (int i = 0; i < 4; ++i) squares[i / 2] += (weights[k + i] * inverse) * (weights[k + i] * inverse);
        }
        Floats length = larger(squares[0], squares[1]);
        for (int lane = 0; lane < kLanes; ++lane) length[lane] = std::sqrt(length[lane]);
        const Floats scale = most * larger(splat(1.0f / kMostWeight), length / kMostLength);
        return up_to_bfloat16(larger(scale, splat(kLeastScale)));
    }

    static HWSPEC_INLINE void restore(Floats (&weights)[kChunk]) { rotate(weights); }

    static HWSPEC_INLINE float prepare_inputs(Quad (&inputs)[kQuads]) {
        HWSPEC_UNROLL
        for (Quad& v : inputs) {
            v = swap_neighbours(v) + v * Quad{1, -1, 1, -1};
            v = swap_pairs(v) + v * Quad{1, 1, -1, -1};
        }
        rotate(inputs);
        Quad extremes = {}, pairs = {}, squares = {};
        HWSPEC_UNROLL
        for (const Quad v : inputs) {
            extremes = widen(extremes, v);
            pairs = widen(pairs, v + swap_neighbours(v));
        }
        const float most = std::max(largest(extremes), kLeastScale), inverse = 1.0f / most;
        HWSPEC_UNROLL
        for (const Quad v : inputs) squares += (v * inverse) * (v * inverse);
        const float length = std::sqrt(largest(squares + swap_neighbours(squares)));
        return std::max(most * std::max(1.0f / 127, length / kMostLength), largest(pairs) / kMostPair);
    }

    static HWSPEC_INLINE Floats limit(Floats steps) { return steps; }
    static HWSPEC_INLINE void put(char* to, int half, Words bytes) { write(to + half * sizeof bytes, bytes); }
    static HWSPEC_INLINE Ints get(const char* from, int half) { return read<Ints>(from + half * sizeof(Ints)); }
};

// Bytes as [kChunk / 4][kLanes][4], with outputs i and i + kLanes in the low and the high four bits.
// A sum is at most 16 * 8 * 127.
struct Int4 {
    static constexpr int kBits = 4, kOffset = 8;

    // The extreme weight goes to the negative end, which has one step more, and stays exact. Scales that give it up for
    // a smaller squared error make a worse model.
    static HWSPEC_INLINE Floats prepare(Floats (&weights)[kChunk]) {
        Floats highest = {}, lowest = {};
        for (const Floats weight : weights) {
            highest = larger(highest, weight);
            lowest = weight < lowest ? weight : lowest;
        }
        const Floats scale = Floats(to_bfloat16((highest > -lowest ? highest : lowest) / -8.0f) << 16);
        return magnitude(scale) > kLeastScale ? scale : splat(0x1p-119f);
    }

    static HWSPEC_INLINE void restore(Floats (&)[kChunk]) {}

    static HWSPEC_INLINE float prepare_inputs(Quad (&inputs)[kQuads]) {
        Quad extremes = {};
        HWSPEC_UNROLL
        for (const Quad v : inputs) extremes = widen(extremes, v);
        return largest(extremes) / 127.0f;
    }

    static HWSPEC_INLINE Floats limit(Floats steps) {
        const Floats low = steps < 7.0f ? steps : splat(7.0f);
        return low > -8.0f ? low : splat(-8.0f);
    }

    static HWSPEC_INLINE void put(char* to, int half, Words bytes) {
        write(to, half ? read<Words>(to) | bytes << 4 : bytes);
    }

    static HWSPEC_INLINE Ints get(const char* from, int half) {
        return Ints(read<Words>(from) >> 4 * half & 0x0F0F0F0F);
    }
};
