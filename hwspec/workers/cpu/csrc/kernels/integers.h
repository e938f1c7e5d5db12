// The quantized formats. A chunk is one group: its integers, then a bfloat16 scale per output.
// A group that is not finite gets NaN as its scale.

// With 32-bit sums, the high four bits of a byte can be multiplied where they stand, which saves a shift in each step.
// That half of the panel then has sums of 16 times their size.
constexpr int high_half_factor(int bits) { return bits == 4 && kUnsignedWeights && !kShortSums ? 16 : 1; }

constexpr int kUnrolledSteps = kTuning.unrolled_steps;  // a pragma takes only a plain name

HWSPEC_INLINE Ints nearest_ints(Floats v) { return Ints(v + kRounder) - Ints(splat(kRounder)); }

// A token's chunk is its bytes, a float scale, and the start of each half's sums, which cancels the weights' offset.
template <class Coding>
struct IntegerFormat {
    static constexpr Index kInputWeights = kPanel * Coding::kBits / 8;  // bytes for one input
    static constexpr Index kScales = kChunk * kInputWeights;
    static constexpr Index kWeightBytes = kScales + kPanel * sizeof(BFloat16);
    static constexpr Index kStart = kChunk + sizeof(float), kHighFactor = high_half_factor(Coding::kBits);
    static constexpr Index kHighStart = kStart + (kHighFactor > 1 ? 4 : 0), kInputBytes = kHighStart + 4;
    static constexpr int kBlockChunks = 1;
    static constexpr int kRows = kRegisters > 16 ? 8 : 6, kTwoPanelRows = kTuning.two_panel_integer_rows;

    static void pack(const float* values, char* chunk) {
        Floats scales[2];
        for (int half = 0; half < 2; ++half) {
            Floats weights[kChunk], most = {}, poison = {};
            for (int k = 0; k < kChunk; ++k) weights[k] = load(values + k * kPanel + half * kLanes);
            const Floats scale = Coding::prepare(weights), inverse = 1.0f / scale;
            for (const Floats weight : weights) {
                most = larger(most, magnitude(weight));
                poison += weight * 0.0f;
            }
            scales[half] = (most != 0.0f ? scale : Floats{}) + poison;
            for (int k = 0; k < kChunk; k += 4) {
                Words bytes = {};
                HWSPEC_UNROLL
                for (int i = 0; i < 4; ++i) {
                    const Ints steps = nearest_ints(Coding::limit(weights[k + i] * inverse));
                    bytes |= ((Words(steps) + Coding::kOffset) & ((1 << Coding::kBits) - 1)) << 8 * i;
                }
                Coding::put(chunk + k * kInputWeights, half, bytes);
            }
        }
        store_pair(reinterpret_cast<BFloat16*>(chunk + kScales), scales[0], scales[1]);
    }

    static void unpack(const char* chunk, int, float* values) {
        Floats scales[2];
        load_pair(reinterpret_cast<const BFloat16*>(chunk + kScales), scales[0], scales[1]);
        for (int half = 0; half < 2; ++half) {
            Floats weights[kChunk];
            for (int k = 0; k < kChunk; ++k) {
                const Words bytes = Words(Coding::get(chunk + k / 4 * 4 * kInputWeights, half));
                const Ints steps = Ints(((bytes >> k % 4 * 8) - Coding::kOffset) << 24) >> 24;
                weights[k] = __builtin_convertvector(steps, Floats);
            }
            Coding::restore(weights);
            for (int k = 0; k < kChunk; ++k) store(values + k * kPanel + half * kLanes, weights[k] * scales[half]);
        }
    }

    static HWSPEC_INLINE void stage(const float* x, Index count, char* staged) {
        Quad inputs[kQuads], poison = {}, sums = {};
        HWSPEC_UNROLL
        for (int i = 0; i < kChunk; i += kLanes) write(inputs + i / 4, load(x + i, count - i));
        const float scale = Coding::prepare_inputs(inputs), inverse = scale < kLeastScale ? 0.0f : 1.0f / scale;
        HWSPEC_UNROLL
        for (Quad& v : inputs) {
            poison += v * 0.0f;
            v = v * inverse + kRounder;
            sums += v - kRounder;
        }
        HWSPEC_UNROLL
        for (int i = 0; i < kChunk; i += kLanes) write(staged + i, low_bytes(read<Words>(inputs + i / 4)));
        const bool finite = poison[0] + poison[1] + poison[2] + poison[3] == 0;
        sums = finite ? (sums + swap_neighbours(sums)) * float(-Coding::kOffset) : Quad{};
        const std::uint32_t first = std::int32_t(sums[0]), second = std::int32_t(sums[2]);
        write(staged + kChunk, finite ? scale : NAN);
        write(staged + kStart, kShortSums ? (first & 0xFFFF) | second << 16 : first + second);
        if (kHighFactor > 1) write(staged + kHighStart, std::uint32_t(kHighFactor * (first + second)));
    }

    template <int Rows, int Panels>
    static HWSPEC_INLINE void accumulate(Floats (&sums)[Rows][2 * Panels], const char* chunk, int, Index second_panel,
                                         const char* staged, Prefetcher ahead) {
        HWSPEC_UNROLL
        for (int p = 0; p < Panels; ++p) {
            const char* weights = chunk + p * second_panel;
            Ints dots[Rows][2];
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const char* own = staged + r * kInputBytes;
                dots[r][0] = Ints{} + (Coding::kOffset ? read<std::int32_t>(own + kStart) : 0);
                dots[r][1] = Ints{} + (Coding::kOffset ? read<std::int32_t>(own + kHighStart) : 0);
            }
            HWSPEC_UNROLL_BY(kUnrolledSteps)
            for (int k = 0; k < kChunk; k += 4) {
                ahead.fetch<kWeightBytes, Panels>(k / 4, p);
                const Ints low = Coding::get(weights + k * kInputWeights, 0);
                const Ints high = kHighFactor > 1 ? Ints(read<Words>(weights + k * kInputWeights) & 0xF0F0F0F0)
                                                  : Coding::get(weights + k * kInputWeights, 1);
                HWSPEC_UNROLL
                for (int r = 0; r < Rows; ++r) {
                    const Ints input = Ints{} + read<std::int32_t>(staged + r * kInputBytes + k);
                    dots[r][0] = dot_bytes(dots[r][0], low, input);
                    dots[r][1] = dot_bytes(dots[r][1], high, input);
                }
            }
            Floats scales[2];
            load_pair(reinterpret_cast<const BFloat16*>(weights + kScales), scales[0], scales[1]);
            if (kHighFactor > 1) scales[1] *= 1.0f / kHighFactor;
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const float scale = read<float>(staged + r * kInputBytes + kChunk);
                HWSPEC_UNROLL
                for (int h = 0; h < 2; ++h) {
                    const Floats dot = __builtin_convertvector(dot_total(dots[r][h]), Floats);
                    sums[r][2 * p + h] = mul_add(dot, scales[h] * scale, sums[r][2 * p + h]);
                }
            }
            // Inputs that the compiler kept for the next panel would only be spilled.
            asm("" : "+r"(staged));
        }
    }
};
